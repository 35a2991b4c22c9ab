"""Convolution units and their epilogues."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import Net, check, check_exact, f32, families, kernels, oracle

import qdq_ep
from qdq_ep.compiler.schedule import tiles
from qdq_ep.compiler.schedule.gemm import Gemm
from qdq_ep.compiler.target import Target


def geometry(rng):
    rank = int(rng.choice([1, 2], p=[0.2, 0.8]))
    kernel, strides, dilations = (rng.choice(v, rank).tolist() for v in ([1, 1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    attributes = {"strides": strides, "dilations": dilations, "pads": rng.integers(0, 3, 2 * rank).tolist()}
    if rng.random() < 0.3:
        attributes = {"strides": strides, "auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    return kernel, rng.integers(9, 15, rank).tolist(), attributes


def channels(rng):
    """Groups, and the inputs and outputs of each."""
    kind = rng.integers(4)
    if kind == 0:
        return int(rng.integers(2, 19)), 1, int(rng.choice([1, 1, 1, 2]))
    return int(rng.choice([2, 3, 4])) if kind == 1 else 1, *rng.choice([1, 2, 3, 4, 6, 8, 16, 19, 32], 2).tolist()


def any_activations(net, *shape):
    dtype = net.rng.choice([np.uint8, np.int8])
    dims = [f"size{axis}" if axis != 1 and net.rng.random() < 0.5 else size for axis, size in enumerate(shape)]
    return net.dq(net.input(net.codes(shape, dtype), dims), 0.02, net.codes((), dtype))


@pytest.mark.parametrize("seed", range(48))
def test_conv(seed):
    net = Net(seed=seed)
    (kernel, size, attributes), (groups, inputs, outputs) = geometry(net.rng), channels(net.rng)
    x = any_activations(net, 2, groups * inputs, *size)
    w = net.weights(groups * outputs, inputs, *kernel, dtype=[np.int8, np.uint8][seed % 2], symmetric=seed % 4 == 0)
    y = net.op("Conv", x, w, net.normal(groups * outputs) if seed % 3 else None, group=groups, **attributes)
    session = check(net.model(net.q(y) if seed % 5 else y), net.feed)
    assert sum(kernel.startswith("conv.") for kernel in kernels(session)) == 1


@pytest.mark.parametrize("seed", range(16))
def test_conv_integer_is_exact(seed):
    net = Net(seed=100 + seed)
    (kernel, size, attributes), (groups, inputs, outputs) = geometry(net.rng), channels(net.rng)
    x, w = net.codes((2, groups * inputs, *size)), net.codes((groups * outputs, inputs, *kernel))
    y = net.op("ConvInteger", net.input(x), w, net.input(np.uint8(77)), np.uint8(140), group=groups, **attributes)
    check_exact(net.model(y), net.feed, net.feed | {"input1": np.array(255, np.uint8)})


@pytest.mark.parametrize("seed", range(20))
def test_conv_transpose(seed):
    net = Net(seed=seed)
    (kernel, size, attributes), (groups, inputs, outputs) = geometry(net.rng), channels(net.rng)
    if "pads" in attributes:
        attributes["output_padding"] = [int(net.rng.integers(stride)) for stride in attributes["strides"]]
    w = net.weights(groups * inputs, outputs, *kernel, axis=1, symmetric=seed % 2)
    x, bias = any_activations(net, 2, groups * inputs, *size), net.normal(groups * outputs)
    y = net.op("ConvTranspose", x, w, bias, group=groups, **attributes)
    assert "conv.transposed" in families(check(net.model(net.q(y)), net.feed))


def test_conv_transpose_output_shape():
    net = Net()
    x, w = net.activations(1, 4, 5, 6), net.weights(4, 3, 4, 4, axis=1)
    check(net.model(net.q(net.op("ConvTranspose", x, w, strides=[2, 2], output_shape=[11, 12]))), net.feed)


TILES = {
    tiles.fitted(choose(1, rows, quads, steps), Target())._replace(branchless=steps > 4)
    for rows in (1, 8, 50, 3000, 200_000)
    for quads in (4, 16, 96)
    for steps in (1, 4, 40, 200)
    for choose in (tiles.for_packed, tiles.for_codes, tiles.for_floats)
}


@pytest.mark.parametrize("tile", sorted(TILES), ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile_on_ragged_shapes(monkeypatch, tile):
    monkeypatch.setattr(Gemm, "default", lambda *_: tile)
    net = Net()
    x, w = net.input(net.codes((3, 22, 9, 7))), net.codes((70, 22, 3, 3))
    y = net.op("ConvInteger", x, w, np.uint8(9), np.uint8(131), pads=[1, 1, 1, 1])
    left, right = net.input(net.codes((2, 131, 75))), net.input(net.codes((2, 75, 69)))
    check_exact(net.model(y, net.op("MatMulInteger", left, right, np.uint8(3), np.uint8(200))), net.feed)


def test_large_depthwise_takes_several_pixels_a_thread():
    net = Net()
    x, w = net.input(net.codes((2, 30, 201, 203))), net.codes((30, 1, 3, 3))
    y = net.op("ConvInteger", x, w, np.uint8(9), np.uint8(131), pads=[1, 1, 1, 1], strides=[2, 2], group=30)
    check_exact(net.model(y), net.feed)


@pytest.mark.parametrize(("channels", "columns", "stride"), [(5, 3, 1), (24, 40, 2), (144, 24, 1), (600, 70, 2)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_small_depthwise_runs_inside_the_next_1x1(channels, columns, stride, dtype):
    net = Net()
    x, w = any_activations(net, 2, channels, 9, 8), net.weights(channels, 1, 3, 3)
    y = net.op("Conv", x, w, net.normal(channels), group=channels, strides=[stride] * 2, pads=[1] * 4)
    y = net.op("Conv", net.qdq(net.op("Relu", y), 0.03, dtype(11)), net.weights(columns, channels, 1, 1))
    assert [k for k in kernels(check(net.model(net.q(y)), net.feed)) if k.startswith("conv")] == ["conv.separable"]


@pytest.mark.parametrize(("channels", "kernel"), [(2048, "conv.separable"), (2049, "conv.depthwise")])
def test_a_depthwise_is_fused_only_while_its_rows_fit_workgroup_memory(net, channels, kernel):
    y = net.op("Conv", net.activations(1, channels, 5, 5), net.weights(channels, 1, 3, 3), group=channels)
    y = net.op("Conv", net.qdq(y), net.weights(8, channels, 1, 1))
    assert kernel in kernels(check(net.model(net.q(y)), net.feed))


def test_every_separable_tile_fits_the_least_workgroup_memory():
    for rows, quads, steps in itertools.product((1, 49, 5000), (1, 5, 9, 80), range(1, tiles.SEPARABLE_STEPS + 1)):
        tile = tiles.for_separable(1, rows, quads, steps)
        assert tile.workgroup_bytes + 16 * steps * tile.rows * tile.row_threads <= Target().workgroup_bytes


def test_batch_norm_activation_and_residual_are_the_epilogue():
    net = Net()
    block_input = net.qdq(net.input(net.normal(2, 16, 9, 9)))
    y = net.qdq(net.op("Conv", block_input, net.weights(16, 16, 3, 3), net.normal(16), pads=[1] * 4))
    y = net.op("BatchNormalization", y, net.normal(16), net.normal(16), net.normal(16), abs(net.normal(16)) + f32(1))
    y = net.qdq(net.op("Clip", y, f32(-1), f32(2)), 0.02, np.uint8(60))
    y = net.qdq(net.op("Relu", net.op("Add", y, block_input)), 0.04, np.uint8(9))
    session = check(net.model(net.q(net.op("HardSwish", y))), net.feed)
    assert [kernel.split(".")[0] for kernel in kernels(session)].count("conv") == 1
    between = ("Conv", "BatchNormalization", "Clip", "Add", "Relu")
    assert {r.kernel.split(".")[0] for r in session.explain() if r.op_type in between} == {"conv"}


def test_four_bit_weights():
    net = Net()
    codes = net.rng.integers(-8, 8, (6, 5, 3, 3)).astype(ml_dtypes.int4)
    w = net.op("DequantizeLinear", codes, f32(net.rng.uniform(0.01, 0.03, 6)), axis=0)
    check(net.model(net.q(net.op("Conv", net.activations(1, 5, 8, 8), w))), net.feed)


def test_weights_that_are_inputs_follow_the_feed():
    net = Net()
    w = net.input(net.codes((4, 4, 1, 1)))
    model = net.model(net.op("ConvInteger", net.input(net.codes((1, 4, 3, 3))), w))
    check_exact(model, net.feed, net.feed | {w: net.codes((4, 4, 1, 1))}, net.feed)


def test_a_sum_that_could_overflow_is_taken_in_float():
    net = Net()
    x = net.dq(net.input(np.full((1, 8000, 3, 3), 255, np.uint8)), 1, np.uint8(0))
    model = net.model(net.op("Conv", x, net.dq(np.full((2, 8000, 3, 3), 127, np.int8), 1, np.int8(0))))
    session = check(model, net.feed)
    assert "conv.float" in kernels(session)
    np.testing.assert_allclose(session.run(None, net.feed)[0], 255 * 127 * 72000, rtol=1e-4)


def test_a_batch_past_the_binding_limit_runs_in_pieces(small_bindings):
    net = Net()
    x = net.input(net.codes((37, 4, 12, 12)), ["batch", 4, 12, 12])
    session = check_exact(net.model(net.op("ConvInteger", x, net.codes((16, 4, 3, 3)))), net.feed)
    assert len(session.engine.latest.steps[0].run.pieces) > 1


def test_a_batch_whose_rows_interact_is_never_cut(small_bindings):
    net = Net()
    x = net.activations(37, 4, 12, 12, dims=["batch", 4, 12, 12])
    model = net.model(net.op("Softmax", net.op("Conv", x, net.weights(16, 4, 3, 3)), axis=0))
    session = qdq_ep.InferenceSession(model, placement="all")
    np.testing.assert_allclose(session.run(None, net.feed)[0], oracle(model, net.feed)[0], atol=1e-5)
    assert "larger than the adapter can bind" in session.explain()[-1].reason


def test_a_batch_whose_size_chooses_the_result_is_never_cut(small_bindings):
    net = Net()
    x = net.input(net.codes((37, 4, 12, 12)), ["batch", 4, 12, 12])
    factor = net.op("Where", net.op("Greater", net.op("Shape", x, end=1), np.int64(30)), np.int32(2), np.int32(1))
    model = net.model(net.op("Mul", net.op("ConvInteger", x, net.codes((16, 4, 3, 3))), factor))
    (ours,) = qdq_ep.InferenceSession(model, placement="all").run(None, net.feed)
    np.testing.assert_array_equal(ours, oracle(model, net.feed)[0])

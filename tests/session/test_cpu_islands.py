"""CPU islands are optimized, but not in the ways that change a quantized model's result."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from support import Net, assert_identical, f32, oracle

import qdq_ep
from qdq_ep import InputError
from qdq_ep.cpu import ort
from qdq_ep.cpu.empties import Empties
from qdq_ep.cpu.float_operands import harmful_optimizers
from qdq_ep.cpu.fusion import misfused_values
from qdq_ep.graph.graph import Graph
from qdq_ep.ort.options import borrowed
from qdq_ep.runtime import cpu_islands
from qdq_ep.runtime.engine import Engine
from qdq_ep.runtime.settings import Settings


@pytest.fixture(params=["default options", "the caller's options"])
def both(request):
    """Gives the outputs of one CPU island, and the oracle's."""

    def run(net, output):
        model, options = net.model(output), None if request.param == "default options" else onnxruntime.SessionOptions()
        (ours,) = Engine(Graph(model), Settings(options=options, cpu_only="under test")).run(net.feed)
        return ours, oracle(model, net.feed)[0]

    return run


def assert_within_a_step(ours, expected):
    assert np.abs(ours.astype(int) - expected).max() <= 1
    assert (ours == expected).mean() > 0.97
    assert len(np.unique(expected)) > 1


def test_pairs_of_different_parameters_are_not_merged(both):
    net = Net()
    x = net.qdq(net.qdq(net.input(net.normal(256)), 0.2, np.uint8(100)), 0.013, np.uint8(128))
    assert_identical(*both(net, net.op("Neg", x)))


def test_int8_keeps_its_sign_where_the_zero_point_is_omitted(both):
    net = Net()
    x = net.dq(net.input(net.codes((4, 8), np.int8)), 0.1, None)
    assert_identical(*both(net, net.op("Neg", net.op("Reshape", net.op("Transpose", x), np.array([2, 16])))))


def test_activations_of_a_4_bit_matmul_are_not_rounded(both):
    net = Net()
    codes = net.rng.integers(-8, 8, (64, 16)).astype(ml_dtypes.int4)
    weights = net.dq(codes, net.rng.uniform(0.5, 1, (2, 16)), None, axis=0, block_size=32)
    x = net.normal(4, 64)
    ours, expected = both(net, net.op("MatMul", net.input(x), weights))
    assert (np.abs(ours - expected) <= 64 * np.finfo(f32).eps * (np.abs(x) @ np.abs(codes.astype(f32)))).all()


def test_a_dead_channels_bias_is_clamped_so_that_its_unit_still_fuses(both):
    net = Net()
    codes, scales = net.codes((8, 8, 1, 1), np.int8), f32([1e-8] * 2 + [0.002] * 6)
    bias = np.int32([2**31 - 100, 100 - 2**31, *range(6)])
    operands = net.dq(codes, scales, np.zeros(8, np.int8), axis=0), net.dq(bias, scales * f32(0.03), None, axis=0)
    y = net.q(net.op("Conv", net.activations(16, 8, 3, 3), *operands))
    graph = Graph(net.model(y))
    assert not list(misfused_values(graph, graph.nodes))
    assert_within_a_step(*both(net, y))


@pytest.mark.parametrize("op_type", ["Gemm", "Conv"])
@pytest.mark.parametrize(("largest", "scale", "output_scale"), [(100, 0.02, 0.05), (2**31 - 1, 0.03 * 0.001, 600)])
def test_a_bias_keeps_its_own_scale_and_does_not_wrap(both, op_type, largest, scale, output_scale):
    net, spatial = Net(), (1, 1) * (op_type == "Conv")
    x = net.activations(16, 8, *spatial)
    weights = net.dq(net.codes((8, 8, *spatial), np.int8), 0.001, np.int8(0))
    bias = net.dq(np.linspace(-largest, largest, 8).astype(np.int32), scale, np.int32(0))
    assert_within_a_step(*both(net, net.q(net.op(op_type, x, weights, bias), output_scale)))


@pytest.mark.parametrize("op_type", ["Gemm", "Conv"])
def test_float_weights_between_dq_and_q_are_not_quantized(both, op_type):
    net, spatial = Net(), (1, 1) * (op_type == "Conv")
    weights = net.normal(32, 32, *spatial) / 20
    weights.flat[0] = 30
    assert_within_a_step(*both(net, net.q(net.op(op_type, net.activations(16, 32, *spatial), weights), 0.02)))


@pytest.mark.parametrize(("scale", "is_harmful"), [(1e-3, False), (1e-10, True)])
def test_a_float_bias_is_quantized_only_where_it_fits(both, scale, is_harmful):
    net = Net()
    weights = net.dq(net.codes((8, 8, 1, 1), np.int8), [scale] + [1e-3] * 7, np.zeros(8, np.int8), axis=0)
    y = net.q(net.op("Conv", net.activations(16, 8, 1, 1), weights, np.linspace(3, -3, 8, dtype=f32)))
    assert_within_a_step(*both(net, y))
    graph = Graph(net.model(y))
    assert bool(harmful_optimizers(graph, graph.nodes)) == is_harmful


@pytest.mark.parametrize("op_type", ["Add", "Mul"])
@pytest.mark.parametrize("per_axis", ["operand", "result"])
def test_binary_units_with_per_axis_scales_run(both, op_type, per_axis):
    net = Net()
    scales, zeros = [0.02, 0.03, 0.05], np.full(3, 128, np.uint8)
    other = net.dq(net.input(net.codes((64, 3))), scales, zeros) if per_axis == "operand" else net.activations(64, 3)
    y = net.op(op_type, net.activations(64, 3), other)
    assert_within_a_step(
        *both(net, net.q(y, np.array(scales) * 2.13, zeros) if per_axis == "result" else net.q(y, 0.0613))
    )


def test_an_average_pool_does_not_count_its_overhang(both):
    net = Net()
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    assert_within_a_step(*both(net, net.q(net.op("AveragePool", net.activations(1, 8, 6, 6), **window), 0.0137)))


@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_sums_do_not_saturate(both, is_constant):
    net, weights = Net(), np.full((64, 16), 127, np.int8)
    x = net.input(np.full((8, 64), 255, np.uint8))
    for result in both(net, net.op("MatMulInteger", x, weights if is_constant else net.input(weights))):
        assert (result == 255 * 127 * 64).all()


def test_the_callers_own_entries_stand():
    net, options = Net(), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_double_qdq_remover", "0")
    model = net.model(net.op("Neg", net.qdq(net.qdq(net.input(net.normal(256)), 0.2, np.uint8(100)), 0.013)))
    (ours,) = Engine(Graph(model), Settings(options=options, cpu_only="under test")).run(net.feed)
    assert_identical(ours, onnxruntime.InferenceSession(model).run(None, net.feed)[0])
    assert (ours != oracle(model, net.feed)[0]).any()


def test_a_model_opens_while_another_holds_its_own_options():
    net = Net()
    engine = Engine(Graph(net.model(net.op("Neg", net.input(f32([1]))))), Settings(cpu_only="under test"))
    with ThreadPoolExecutor() as threads, borrowed(onnxruntime.SessionOptions()):
        threads.submit(engine.open_cpu_islands).result(60)
    assert engine.cpu_islands.opened[0].sessions


@pytest.mark.parametrize("between", [[], ["Identity"], ["Transpose", "Transpose"]])
@pytest.mark.parametrize("beside_a_convolution", [False, True])
def test_a_float_output_that_also_feeds_a_transposed_quantizer_is_not_rounded(between, beside_a_convolution):
    net = Net()
    y = features = net.op("Relu", net.input(net.normal(1, 4, 4, 4) * 9))
    for op_type in [*between, "Transpose"]:
        y = net.op(op_type, y)
    y = net.qdq(y, 1)
    y = net.q(net.op("Conv", y, net.weights(4, 4, 1, 1))) if beside_a_convolution else y
    ours, _ = Engine(Graph(net.model(features, y)), Settings(cpu_only="under test")).run(net.feed)
    assert_identical(ours, np.maximum(net.feed["input0"], 0))


@pytest.mark.parametrize("opset", [None, 11, 13], ids=["unit", "merged axes", "one axis"])
@pytest.mark.parametrize(("length", "scale"), [(1, 1 / 256), (4, 0.001)])
def test_a_softmax_over_a_short_row_does_not_overflow(both, opset, length, scale):
    net, codes = Net(), np.uint8([255, 0, 0, 0][:length]).reshape(1, -1, 1)
    x, result = (net.input(codes, [1, "length", 1]), f32(0.2), np.uint8(0)), (f32(scale), np.uint8(0))
    if opset:
        y = net.op("QLinearSoftmax", *x, *result, axis=1, opset=opset, domain="com.microsoft")
    else:
        y = net.q(net.op("Softmax", net.dq(*x), axis=1), *result)
    for ours in both(net, y):
        assert_identical(ours, codes)


def test_a_zero_point_for_each_row(both):
    net = Net()
    x, w, zeros = net.codes((6, 6)), net.codes((6, 4), np.int8), net.codes(6)
    for result in both(net, net.op("MatMulInteger", net.input(x), w, net.input(zeros))):
        assert_identical(result, (x.astype(np.int32) - zeros[:, None]) @ w)


def test_an_error_keeps_onnxruntimes_explanation(both):
    net = Net()
    x = net.input(net.codes((3, 6)), ["n", 6])
    y = net.op("QGemm", x, f32([1, 2]), np.uint8(0), net.codes((6, 4)), f32(1), np.uint8(0), domain="com.microsoft")
    with pytest.raises(InputError, match="scale of input a must be a scalar or 1D tensor of size 1$") as caught:
        both(net, y)
    assert ".cc" not in str(caught.value) and "OpKernelContext" not in str(caught.value)


PARAMETERS = f32(0.05), np.uint8(128)
ON_CODES = {
    "Add": lambda net, x: net.q(net.op("Add", net.dq(x), net.dq(x))),
    "Mul": lambda net, x: net.q(net.op("Mul", net.op("Transpose", net.dq(x)), net.op("Transpose", net.dq(x)))),
    "Softmax": lambda net, x: net.q(net.op("Softmax", net.dq(x)), 1 / 256, np.uint8(0)),
    "MatMul": lambda net, x: net.q(net.op("MatMul", net.dq(net.op("Transpose", x)), net.dq(x))),
    "Gemm": lambda net, x: net.q(net.op("Gemm", net.dq(x), net.dq(x), transA=1)),
    "QLinearAdd": lambda net, x: net.op("QLinearAdd", *(x, *PARAMETERS) * 2, *PARAMETERS, domain="com.microsoft"),
    "QGemm": lambda net, x: net.op("QGemm", *(x, *PARAMETERS) * 2, None, *PARAMETERS, transA=1, domain="com.microsoft"),
    "MatMulInteger": lambda net, x: net.op("MatMulInteger", net.op("Transpose", x), x, np.uint8(9), np.uint8(7)),
}
EMPTIED = {
    "fed": lambda net, x: x,
    "Compress": lambda net, x: net.op("Compress", x, net.input(np.ones(3, bool), name="kept"), axis=0),
    "Slice": lambda net, x: net.op("Slice", x, [0], net.input([3], name="end"), [0]),
}


@pytest.mark.parametrize("op_type", ON_CODES)
@pytest.mark.parametrize("way", EMPTIED)
@pytest.mark.parametrize("opset", [11, 21])
def test_empty_tensors_do_not_reach_fused_kernels(op_type, way, opset, capfd):
    net = Net(opset)
    model = net.model(ON_CODES[op_type](net, EMPTIED[way](net, net.input(net.codes((3, 1)), ["n", 1]))))
    engine = Engine(Graph(model), Settings(cpu_only="under test"))
    assert np.abs(engine.run(net.feed)[0].astype(int) - oracle(model, net.feed)[0]).max() <= 1
    assert len(engine.cpu_islands.opened[0].sessions) == 1
    emptying = {"fed": {"input0": net.codes((0, 1))}, "Compress": {"kept": np.zeros(3, bool)}, "Slice": {"end": [0]}}
    feed = net.feed | {name: np.asarray(value) for name, value in emptying[way].items()}
    sum_of_nothing = np.int32([[0]]) if op_type == "MatMulInteger" else np.uint8([[128]])
    nothing = np.empty((1, 0) if op_type == "Mul" else (0, 1), np.uint8)
    for result in (*engine.run(feed), *oracle(model, feed)):
        assert_identical(result, sum_of_nothing if "MatMul" in op_type or "Gemm" in op_type else nothing)
    assert capfd.readouterr().err == ""


def test_a_cnn_needs_no_guard_and_an_empty_cache_no_second_session():
    net = Net()
    x = net.activations(1, 8, 6, 6, dims=["n", 8, "height", "width"])
    x = net.qdq(
        net.op("Resize", net.op("Pad", net.op("Slice", x, [0], [4], [1]), [0, 0, 1, 1] * 2), None, f32([1, 1, 2, 2]))
    )
    x = net.qdq(net.op("Concat", net.input(net.normal(0, 4, 16, 16), ["past", 4, 16, 16]), x, axis=0))
    engine = Engine(Graph(net.model(net.q(net.op("Add", x, x)))), Settings(cpu_only="under test"))
    assert not Empties(engine.graph, engine.graph.nodes, fused=True).guarded
    engine.run(net.feed)
    assert len(engine.cpu_islands.opened[0].sessions) == 1


def between_gpu_islands(net, op_type, *inputs, **attributes):
    y = net.op(op_type, net.qdq(net.input(net.normal(1, 3, 4, 4), ["n", 3, "h", "w"], "x")), *inputs, **attributes)
    return qdq_ep.InferenceSession(net.model(y, net.q(y)), placement="all")


def test_an_island_that_takes_long_gets_a_pool_whatever_its_sizes():
    net = Net()
    session = between_gpu_islands(net, "LpPool", kernel_shape=[31, 31], pads=[15] * 4)
    for _ in range(2):
        assert [island.threaded for island in session.engine.cpu_islands.opened] == [False]
        session.run(None, {"x": net.normal(1, 3, 100, 100)})
    assert [island.threaded for island in session.engine.cpu_islands.opened] == [True]


def test_seeded_random_numbers_go_on_from_run_to_run():
    net = Net()
    session = between_gpu_islands(net, "RandomNormalLike", seed=1.0)
    firsts = [session.run(None, {"x": net.normal(1, 3, size, size)})[0].flat[0] for size in (2, 300, 300, 300)]
    assert len(set(firsts)) == 4


def count_threads():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted through /proc")
@pytest.mark.parametrize("options", [None, onnxruntime.SessionOptions()], ids=["default", "given"])
def test_small_islands_start_no_threads_and_heavy_ones_keep_a_pool(options, monkeypatch):
    monkeypatch.setattr(cpu_islands, "_HEAVY_SECONDS", np.inf)
    net = Net()
    x = net.input(net.normal(2, 4), ["n", 4], "x")
    for _ in range(30):
        x = net.op("LpNormalization", net.qdq(x), axis=1)
    wide = net.op("Tile", net.qdq(x), [1, 64])
    model = net.model(net.op("Hardmax", net.qdq(net.op("Einsum", wide, net.normal(256, 256), equation="ab,bc->ac"))))
    qdq_ep.InferenceSession(net.model(x), placement="all").run(None, net.feed)  # the device's own threads
    before = count_threads()
    session = qdq_ep.InferenceSession(model, options, placement="all")
    expected = session.run(None, net.feed)[0]
    assert count_threads() - before < os.cpu_count() + 8

    def with_a_pool():
        return [island.nodes[-1].op_type for island in session.engine.cpu_islands.opened if island.threaded]

    assert with_a_pool() == ["Einsum"]
    assert_identical(session.run(None, {"x": np.tile(net.feed["x"], (300, 1))})[0][:2], expected)
    assert with_a_pool() == ["Einsum", "Hardmax"]
    assert options is None or options.intra_op_num_threads == 0


@pytest.mark.parametrize("form", ["integer", "dynamic", "signed", "unit"])
def test_sums_inside_a_subgraph_do_not_saturate(form, monkeypatch):
    monkeypatch.setattr(ort, "saturates", lambda: True)
    net, weights = Net(), np.full((64, 16), 127, np.int8)
    x, flag = net.input(np.full((4, 64), 255, f32)), net.input(True)

    def product():
        if form == "unit":
            y = net.op("MatMul", net.qdq(x, 1, np.uint8(0)), net.op("DequantizeLinear", weights, np.ones(16, f32)))
            return net.qdq(y, 127 * 64, np.uint8(0))
        if form == "dynamic":
            return net.op("MatMulInteger", net.op("DynamicQuantizeLinear", x, outputs=3)[0], weights)
        zero = np.int8(-128) if form == "signed" else np.uint8(0)
        return net.op("MatMulInteger", net.op("Identity", net.q(x, 1, zero)), weights, zero)

    model = net.model(net.choose(flag, lambda: net.choose(flag, product, product), product))
    for (result,) in (Engine(Graph(model), Settings(cpu_only="under test")).run(net.feed), oracle(model, net.feed)):
        assert (result == 255 * 127 * 64).all()

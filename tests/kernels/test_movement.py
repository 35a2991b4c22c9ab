"""Ops that rearrange elements, on dense inputs and on the channels-last results of a convolution."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import Net, check, check_exact, f32, kernels

import qdq_ep

SHAPE = (2, 6, 5, 7)


@pytest.fixture(params=["dense", "channels_last", "per_axis"])
def source(request):
    """A net, and a dequantized value of SHAPE in it that has the oracle's bits."""
    net, dims = Net(), ["batch", 6, "height", 7]
    if request.param == "channels_last":
        sums = net.op(
            "ConvInteger", net.input(net.codes(SHAPE), dims), net.codes((6, 6, 1, 1)), np.uint8(128), np.uint8(128)
        )
        return net, net.qdq(net.op("Cast", sums, to=1), 300)
    if request.param == "per_axis":
        return net, net.dq(net.input(net.codes(SHAPE), dims), abs(net.normal(6)) / 20, net.codes(6))
    return net, net.activations(*SHAPE, dims=dims)


MOVES = {
    "reshape": lambda net, x: net.op("Reshape", x, [0, 3, 2, -1]),
    "reshape_across": lambda net, x: net.op("Reshape", x, [0, 7, -1, 6]),
    "flatten": lambda net, x: net.op("Flatten", x, axis=2),
    "squeeze": lambda net, x: net.op("Squeeze", net.op("Unsqueeze", x, [0, -1]), [0]),
    "transpose": lambda net, x: net.op("Transpose", x, perm=[3, 0, 2, 1]),
    "shuffle": lambda net, x: net.op(
        "Reshape", net.op("Transpose", net.op("Reshape", x, [0, 2, 3, -1]), perm=[0, 2, 1, 3]), net.op("Shape", x)
    ),
    "slice": lambda net, x: net.op("Slice", x, [1, -4], [5, 99], [1, 2]),
    "slice_backwards": lambda net, x: net.op("Slice", x, [-1, 4], [-99, 0], [1, 3], [-1, -3]),
    "slice_to_nothing": lambda net, x: net.op("Slice", x, [3], [3], [1]),
    "split": lambda net, x: net.op("Sub", *net.op("Split", x, axis=1, num_outputs=2, outputs=2)),
    "split_unevenly": lambda net, x: net.op("Split", x, [4, 2], axis=1, outputs=2)[1],
    "expand": lambda net, x: net.op("Expand", net.op("Unsqueeze", x, [2]), [3, 1, 1]),
    "concat_odd_channels": lambda net, x: net.op("Concat", x, net.op("Relu", x), x, axis=1),
    "concat_quads": lambda net, x: net.op("Concat", net.op("Slice", x, [0], [4], [1]), x, axis=1),
    "concat_rows": lambda net, x: net.op("Concat", x, net.op("Neg", x), axis=2),
    "concat_columns": lambda net, x: net.op("Concat", x, x, axis=-1),
    "concat_nested": lambda net, x: net.op("Concat", net.op("Concat", x, x, axis=0), x, axis=0),
    "concat_many": lambda net, x: net.op(
        "Concat", *[net.op("Add", x, net.input(net.normal(7))) for _ in range(11)], axis=1
    ),
    "pad": lambda net, x: net.op("Pad", x, [0, 1, 2, 0, 0, 2, -1, 3], f32(0.7)),
    "pad_reflect": lambda net, x: net.op("Pad", x, [2, 1, 1, 3], None, [2, 3], mode="reflect"),
    "pad_edge": lambda net, x: net.op("Pad", x, [0, 1, 0, 9, 0, 0, 2, 0], mode="edge"),
    "pad_wrap": lambda net, x: net.op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 0], mode="wrap"),
    "gather_one": lambda net, x: net.op("Gather", x, np.int64(-2), axis=2),
    "gather_channels": lambda net, x: net.op("Gather", x, net.input(np.int64([[5, 0, -1], [2, 2, 3]])), axis=1),
    "gather_columns": lambda net, x: net.op("Gather", x, np.int32([6, 0, 3]), axis=-1),
    "depth_to_space": lambda net, x: net.op("DepthToSpace", net.op("Concat", x, x, axis=1), blocksize=2),
    "max_pool": lambda net, x: net.op(
        "MaxPool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1
    ),
    "global_max_pool": lambda net, x: net.op("GlobalMaxPool", x),
    "upsample": lambda net, x: net.op("Resize", x, None, f32([1, 1, 2, 2])),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_movement_is_exact(source, move):
    net, x = source
    model = net.model(net.q(move(net, x), 0.07), move(net, x))
    check_exact(model, net.feed, net.feed | {"input0": net.codes((3, 6, 8, 7))})


def test_a_convolution_writes_into_its_place_in_a_concat():
    net = Net()
    x = net.qdq(net.op("Conv", net.qdq(net.input(net.normal(1, 3, 6, 6))), net.weights(8, 3, 1, 1)))
    branches = [net.qdq(net.op("Conv", x, net.weights(8, 8, 1, 1)), scale) for scale in (0.05, 0.03)]
    y = net.op("Conv", net.qdq(net.op("Concat", *branches, axis=1)), net.weights(4, 16, 1, 1))
    used = kernels(check(net.model(net.op("GlobalAveragePool", net.qdq(y))), net.feed))
    assert [kernel.split(".")[0] for kernel in used] == ["quantize_linear", *["conv"] * 4, "reduce"]


COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    {"mode": "linear"},
    *({"nearest_mode": m} for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
]


@pytest.mark.parametrize(("coordinates", "mode"), list(itertools.product(COORDINATES, MODES)), ids=str)
def test_resize(coordinates, mode):
    net = Net()
    x, how = net.activations(2, 3, 10, 14), {"coordinate_transformation_mode": coordinates, **mode}
    by_scale = [net.op("Resize", x, None, f32([1, 1, *scales]), **how) for scales in ((2, 2), (0.6, 1.5), (0.5, 3))]
    by_size = [net.op("Resize", x, None, None, [2, 3, *sizes], **how) for sizes in ((23, 1), (4, 21), (10, 6))]
    check(net.model(*by_scale, *map(net.q, by_size)), net.feed)


@pytest.mark.parametrize("order", ["before", "after", "per_row", "blocked", "blocked_rows"])
def test_an_embedding_reads_only_its_rows(order):
    net = Net()
    ids, table = net.input(np.int64([[3, 49, -50], [0, 7, 7]]), ["batch", "length"]), net.codes((50, 24))
    if order == "after":
        y = net.dq(net.op("Gather", table, ids))
    elif order.startswith("blocked"):
        codes, axis = (table % 16).astype(ml_dtypes.uint4), int(order == "blocked")
        scale = net.normal(*((50, 3) if axis else (7, 24)))
        y = net.op("Gather", net.op("DequantizeLinear", codes, scale, axis=axis, block_size=8), ids)
    else:
        y = net.op(
            "Gather", net.dq(table) if order == "before" else net.dq(table, net.normal(50), net.codes(50), axis=0), ids
        )
    session = check_exact(net.model(y), net.feed, {ids: np.int64([[9] * 5])})
    assert len(kernels(session)) == 1
    assert session.engine.gpu_islands[0].runner.memory.activation_bytes < table.size


@pytest.mark.parametrize("index", [50, -51, 2**33])
def test_an_index_out_of_range_is_an_error(index):
    net = Net()
    ids = net.input(np.int64([1, 2, 3]))
    session = check_exact(net.model(net.dq(net.op("Gather", net.codes((50, 6)), ids))), net.feed)
    with pytest.raises(qdq_ep.InputError, match="out of data bounds"):
        session.run(None, {ids: np.int64([1, index, 3])})
    session.run(None, net.feed)
    assert {record.provider for record in session.explain()} == {"wgpu"}


def test_shape_arithmetic_stays_in_the_island():
    net = Net()
    x = net.activations(2, 5, 6, dims=["batch", "length", 6])
    length = net.op("Gather", net.op("Shape", x), np.int64(1))
    positions = net.op("Cast", net.op("Range", np.int64(0), length, np.int64(1)), to=1)
    square = net.op("ConstantOfShape", net.op("Concat", *[net.op("Unsqueeze", length, [0])] * 2, axis=0))
    causal = net.op("Trilu", net.op("Add", square, f32(1)))
    scaled = net.op("Mul", x, net.op("Floor", net.op("Sqrt", net.op("Cast", length, to=1))))
    model = net.model(net.op("Add", scaled, net.op("Unsqueeze", positions, [1])), net.op("Size", x), causal)
    session = check_exact(model, *({"input0": net.codes((2, size, 6))} for size in (5, 9, 1, 5)))
    assert len(session.engine.latest.steps) == 1


def test_a_bias_computed_from_the_shape_follows_it():
    net = Net()
    x = net.activations(3, 8, dims=["rows", 8])
    bias = net.op("Sqrt", net.op("Cast", net.op("Shape", x, end=1), to=1))
    model = net.model(net.op("Gemm", x, net.weights(8, 4, axis=1), bias))
    session = qdq_ep.InferenceSession(model, placement="all")
    for rows in (4, 9, 4):
        assert (session.run(None, {"input0": np.full((rows, 8), 121, np.uint8)})[0] == rows**0.5).all()
        assert "matmul.int8_weights" in kernels(session)[0]

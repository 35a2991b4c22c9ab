"""Fused binary units, tables, BatchNormalization, and float and integer glue."""

import ml_dtypes
import numpy as np
import pytest
from support import Net, assert_identical, check, check_exact, f32, is_one_table, kernels, oracle

import qdq_ep
from qdq_ep.graph.passes.tables import POINTWISE
from qdq_ep.ops.registry import OPS

BINARY = ("Add", "Sub", "Mul")


@pytest.mark.parametrize("op_type", BINARY)
@pytest.mark.parametrize("types", [(np.uint8,) * 3, (np.int8,) * 3, (np.uint8, np.int8, np.uint8)], ids=str)
def test_binary_unit_on_every_pair_of_codes(op_type, types):
    """Row by row the scales change: ordinary ones, some that make many ties, and some that make subnormals."""
    net = Net()
    scales = [
        *net.rng.uniform(0.01, 0.1, (4, 3)),
        (0.1, 0.3, 0.2),
        (0.5, 0.25, 1),
        (1e-41, 3e-41, 4e-41),
        (1e-20, 1e-21, 1e-39),
    ]
    grids = np.meshgrid(*(np.arange(256).astype(dtype) for dtype in types[:2]))
    parameters = [(scale, net.codes(len(scales), dtype)) for scale, dtype in zip(np.transpose(scales), types)]
    operands = [net.dq(net.input(np.stack([grid] * len(scales))), *p, axis=0) for grid, p in zip(grids, parameters)]
    y = net.q(net.op(op_type, *operands), *parameters[2], axis=0)
    assert kernels(check_exact(net.model(y), net.feed)) == ["elementwise.map"]


@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 5), (5,)), ((4, 1, 3), (7, 1)), ((), (9,)), ((2, 8, 4, 4), (2, 8, 1, 1)), ((0, 3), (3,))],
    ids=str,
)
def test_binary_unit_broadcasts(shapes):
    net = Net()
    operands = [net.activations(*shape) for shape in shapes]
    session = check_exact(net.model(net.q(net.op("Sub", *operands))), net.feed)
    assert kernels(session) == ["elementwise.map"] * (0 not in shapes[0])


def test_a_symbolic_axis_broadcasts_only_in_the_runs_where_it_is_one():
    net = Net()
    model = net.model(
        net.q(net.op("Mul", net.activations(3, 5, dims=["a", "b"]), net.activations(3, 5, dims=["c", "d"])))
    )
    pairs = [((3, 5), (3, 5)), ((1, 5), (3, 5)), ((4, 6), (4, 1)), ((1, 1), (1, 1)), ((7, 2), (7, 2)), ((7, 1), (1, 2))]
    check_exact(model, *({"input0": net.codes(a), "input1": net.codes(b)} for a, b in pairs))


TAKES_CONSTANT = ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu", "Pow")


@pytest.mark.parametrize("op_type", sorted(set(POINTWISE) - {"Swish"}))
def test_any_activation_is_an_exact_table(op_type):
    net = Net(opset=21)
    x = net.dq(net.input(np.arange(-128, 128, dtype=np.int8).reshape(2, 128)), 0.03, np.int8(-9))
    domain = "com.microsoft" if op_type in ("FastGelu", "QuickGelu") else ""
    y = net.op(op_type, x, *[f32(1.7)] * (op_type in TAKES_CONSTANT), domain=domain)
    assert is_one_table(check_exact(net.model(net.q(y, 0.02)), net.feed))


def test_silu_with_a_quantized_sigmoid_is_one_table():
    net = Net()
    x = net.activations(3, 300)
    y = net.q(net.op("Mul", x, net.qdq(net.op("Sigmoid", x), 1 / 255, np.uint8(0))))
    assert is_one_table(check_exact(net.model(y), net.feed))


def test_a_table_cannot_pass_through_a_node_on_the_cpu(net, monkeypatch):
    for op_type in ("Sin", "Cos"):
        monkeypatch.delitem(OPS, ("", op_type))
    shared = net.op("Sin", net.activations(3, 30))
    model = net.model(shared, net.q(net.op("Cos", shared)))
    session = qdq_ep.InferenceSession(model, placement="all")
    assert_identical(session.run(None, net.feed)[1], oracle(model, net.feed)[1])
    assert [record.provider for record in session.explain()] == ["wgpu", "cpu", "cpu", "wgpu"]


FLOAT_OPS = """Relu Neg Abs Floor Ceil Round Sqrt Reciprocal Exp Log Sigmoid Tanh Erf HardSwish HardSigmoid LeakyRelu
    Gelu Clip IsNaN""".split()


@pytest.mark.parametrize("op_type", FLOAT_OPS)
def test_float_glue(op_type):
    net = Net()
    values = np.concatenate([net.normal(500) * f32(scale) for scale in (1e-3, 0.3, 3, 20)])
    x = net.op("Mul", net.activations(2000), net.input(values))
    x = net.op("Add", net.op("Abs", x), f32(1e-6)) if op_type in ("Sqrt", "Log", "Reciprocal") else x
    x = net.op("Clip", x, f32(-80), f32(80)) if op_type == "Exp" else x
    assert kernels(check(net.model(net.op(op_type, x)), net.feed)) == ["elementwise.map"]


@pytest.mark.parametrize(
    "op_type", ["Relu", "Clip", "Sigmoid", "Tanh", "Erf", "Exp", "HardSigmoid", "LeakyRelu", "Sqrt", "Log"]
)
def test_float_glue_keeps_nan_and_infinity(op_type):
    net = Net()
    x = net.op(
        "Add", net.dq(net.input(np.full(6, 128, np.uint8))), net.input(f32([np.nan, np.inf, -np.inf, 0, -1, 1e30]))
    )
    check(net.model(net.op(op_type, x, *[f32(-1), f32(1)] * (op_type == "Clip"))), net.feed)


@pytest.mark.parametrize("op_type", ["Div", "Max", "Min", "PRelu", "Sum", "Less", "GreaterOrEqual", "Equal"])
def test_float_glue_of_two(op_type):
    net = Net()
    check(net.model(net.op(op_type, net.activations(7, 9), net.input(net.normal(9)))), net.feed)


def test_masks_and_ids():
    net = Net()
    ids = net.input(np.int64([[5, 1, 0, -3, 1], [1, 1, 7, 2, 9]]))
    padding = net.op("Cast", net.op("Not", net.op("Equal", ids, np.int64(1))), to=7)
    positions = net.op("Add", net.op("Mul", ids, padding), np.int64(4))
    wanted = net.op("And", net.op("Greater", positions, np.int64(2)), net.op("Cast", ids, to=9))
    y = net.op("Where", wanted, net.activations(2, 5), net.op("Cast", positions, to=1))
    check_exact(net.model(y, positions, wanted, net.op("Cast", y, to=6), net.op("Cast", y, to=10)), net.feed)


@pytest.mark.parametrize("value", [2**40, 2**30])
def test_int64_beyond_32_bits_is_computed_on_the_cpu(value):
    net = Net()
    ids = net.input(np.int64([3, 4, 5]))
    product = net.op("Mul", ids, np.int64(8))
    model = net.model(product, net.op("Add", net.op("Cast", product, to=1), net.activations(3)))
    session, feed = check_exact(model, net.feed), net.feed | {ids: np.int64([3, value, 5])}
    assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
    assert "32-bit integers" in session.explain()[0].reason
    session.run(None, net.feed)
    assert session.explain()[0].provider == "wgpu"


def test_a_long_chain_over_many_operands_is_cut_into_kernels():
    net = Net()
    y = net.activations(5, 7)
    for step in range(120):
        y = net.op(BINARY[step % 3], y, net.input(net.normal(7)))
    assert 1 < len(kernels(check_exact(net.model(y), net.feed))) < 40


def statistics(net, shape, dtypes=(f32, f32), given=None):
    arrays = net.normal(*shape), net.normal(*shape), net.normal(*shape), abs(net.normal(*shape)) + f32(0.01)
    return [(given or net.constant)(array.astype(dtypes[index // 2])) for index, array in enumerate(arrays)]


REALS = [f32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("placement", ["all", "qdq"])
@pytest.mark.parametrize("seed", range(27))
def test_batch_normalization(seed, placement):
    net = Net(opset=15, seed=seed)
    shape = net.rng.choice([1, 2, 3, 4, 7, 8], net.rng.integers(2, 6)).tolist()
    is_last, given = net.rng.random() < 0.4, net.input if net.rng.random() < 0.4 else None
    parameters = statistics(net, [shape[-1 if is_last else 1]], (REALS[seed // 3 % 3], REALS[seed // 9]), given)
    x = net.input((10 * net.normal(*shape)).astype(REALS[seed % 3]))
    y = net.op("BatchNormalization", x, *parameters, epsilon=0.01, domain="com.ms.internal.nhwc" if is_last else "")
    (kernel,) = kernels(check(net.model(y), net.feed, placement=placement))
    assert kernel.startswith("batch_normalization.")


@pytest.mark.parametrize("domain", ["", "com.ms.internal.nhwc"])
def test_batch_normalization_of_each_activation(domain):
    net = Net(opset=7)
    y = net.op(
        "BatchNormalization", net.input(net.normal(2, 3, 4, 5)), *statistics(net, (3, 4, 5)), spatial=0, domain=domain
    )
    check(net.model(y), net.feed)


def test_batch_normalization_between_transposes_is_one_dispatch():
    net = Net()
    x = net.op("Transpose", net.input(net.normal(2, 5, 6, 8)), perm=[0, 3, 1, 2])
    y = net.op("Transpose", net.op("BatchNormalization", x, *statistics(net, [8])), perm=[0, 2, 3, 1])
    assert kernels(check(net.model(y), net.feed)) == ["batch_normalization.vec4_channels_last"]


@pytest.mark.parametrize("activation", [None, "Relu", "Clip"])
def test_quantized_batch_normalization_is_one_dispatch(activation):
    net = Net()
    y = net.op("BatchNormalization", net.activations(2, 5, 7, 9), *statistics(net, [5]))
    y = net.op(activation, y, *[f32(0), f32(6)] * (activation == "Clip")) if activation else y
    assert kernels(check(net.model(net.q(y)), net.feed)) == ["batch_normalization.vec4_cross_channel"]


def test_float64_batch_normalization_goes_to_the_cpu():
    net = Net()
    x = net.input(net.normal(2, 3).astype(np.float64))
    model = net.model(net.op("BatchNormalization", x, *statistics(net, [3], [np.float64] * 2)))
    session = qdq_ep.InferenceSession(model, placement="all")
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    assert session.explain()[0].reason == "WGSL has no float64"

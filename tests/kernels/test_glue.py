"""Functions, indexing and reductions that real graphs have between their products."""

import numpy as np
import pytest
from support import assert_identical, check, check_exact, f32, kernels, oracle

import qdq_ep
from qdq_ep.graph.passes.tables import POINTWISE
from qdq_ep.ops.registry import OPS

UNARY = """Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Softplus Softsign Mish Elu Selu Celu Sign Shrink
    ThresholdedRelu IsInf""".split()


def wide_range(net):
    magnitudes = [*10 ** net.rng.uniform(-6, 6, 600), *np.linspace(0, 3, 301), 1 - 2**-24, 88.9, 1e20, 3e38, np.inf]
    return f32([*magnitudes, *np.negative(magnitudes), np.nan])


@pytest.mark.parametrize("op_type", UNARY)
@pytest.mark.parametrize("real", [f32, np.float16])
def test_function(net, op_type, real):
    net.opset = 28 if op_type == "Celu" and real != f32 else 22
    with np.errstate(over="ignore"):
        x = net.input(wide_range(net).astype(real))
    assert kernels(check(net.model(net.op(op_type, x)), net.feed)) == ["elementwise.map"]


def test_sine_is_exact_far_from_zero(net):
    x = f32(10 ** net.rng.uniform(0, 38, 4000))
    (ours,) = check(net.model(net.op("Sin", net.input(x))), net.feed).run(None, net.feed)
    np.testing.assert_allclose(ours, np.sin(x.astype(np.float64)), rtol=0, atol=2e-7)


def test_every_op_of_a_table_has_a_kernel_too():
    assert set(POINTWISE) <= {name for _, name in OPS}


def test_any_power(net):
    values = f32([0, -0.0, 1, -1, 0.3, -0.3, 1.001, 2, -2, 3, -3, 7.5, 1e4, np.inf, -np.inf, np.nan])
    check(net.model(net.op("Pow", net.input(values[:, None]), net.input(values))), net.feed)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_arithmetic(net, dtype):
    x, y = net.input(np.arange(-20, 21, dtype=dtype)[:, None]), net.input(dtype([-7, -1, 1, 3, 40]))
    outputs = [
        net.op("Div", x, y),
        net.op("Mod", x, y),
        net.op("Mod", x, y, fmod=1),
        net.op("Abs", x),
        net.op("Neg", x),
    ]
    check_exact(net.model(*outputs), net.feed)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_integer_clip(net, dtype):
    x = net.input(net.codes(50, np.int8).astype(dtype))
    check_exact(net.model(net.op("Clip", x, dtype(3), dtype(90)), net.op("Clip", x, None, dtype(7))), net.feed)


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("dtype", [f32, np.float16, np.int32, np.uint8])
@pytest.mark.parametrize(("axis", "keep", "last"), [(0, 1, 0), (1, 0, 1), (-1, 0, 0), (2, 1, 1)])
def test_position_of_an_extreme(net, op_type, dtype, axis, keep, last):
    x = net.rng.integers(0, 4, (3, 5, 71)).astype(dtype)
    if x.dtype.kind == "f":
        x[1, 2, 40] = x[1, 2, 9] = np.nan
    check_exact(net.model(net.op(op_type, net.input(x), axis=axis, keepdims=keep, select_last_index=last)), net.feed)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, f32])
def test_reduction_of_whole_numbers(net, op_type, dtype):
    x = net.input(net.rng.integers(-99, 99, (3, 5, 71)).astype(dtype))
    check_exact(net.model(*(net.op(op_type, x, axes, keepdims=0) for axes in ([0], [2], [0, 1, 2]))), net.feed)


@pytest.mark.parametrize("dtype", [f32, np.float16, np.int64])
@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (2, 1, 1)])
def test_cumulative_sum(net, dtype, axis, exclusive, reverse):
    x = net.input((net.normal(2, 5, 703) * 9).astype(dtype))
    y = net.op("CumSum", x, np.int64(axis), exclusive=exclusive, reverse=reverse)
    assert "reduce.running_sum" in kernels(check(net.model(y), net.feed))


@pytest.mark.parametrize("op_type", ["CumSum", "ReduceSum"])
def test_a_sum_past_32_bits_is_right(net, op_type):
    model = net.model(net.op(op_type, net.input(np.full(4, 2**30)), [0]))
    assert qdq_ep.InferenceSession(model, placement="all").run(None, net.feed)[0][-1] == 2**32


@pytest.mark.parametrize("dtype", [f32, np.float16, np.int64, bool])
def test_indexing(net, dtype):
    x = net.input(net.rng.integers(0, 9, (3, 5, 6)).astype(dtype))

    def indices(*shape):
        return net.input(net.rng.integers(-3, 3, shape))

    outputs = [
        net.op("Tile", x, [2, 1, 3]),
        net.op("Trilu", x),
        net.op("Trilu", x, np.int64(-2), upper=0),
        *(net.op("GatherElements", x, indices(2, 5, 5), axis=axis) for axis in (0, 1, -1)),
        *(net.op("GatherND", x, indices(3, 4, count), batch_dims=batch) for count, batch in [(1, 0), (3, 0), (2, 1)]),
    ]
    check_exact(net.model(*outputs), net.feed)


@pytest.mark.parametrize("op_type", ["GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error(net, op_type):
    model = net.model(net.op(op_type, net.input(net.normal(3, 2)), net.input([[0, 3]])))
    with pytest.raises(qdq_ep.InputError):
        qdq_ep.InferenceSession(model, placement="all").run(None, net.feed)


def buckets(net, distance, is_small):
    """As T5 and MPNet bucket relative positions."""
    large = net.op("Add", net.op("Cast", net.op("Log", net.op("Cast", distance, to=1)), to=7), np.int64(2))
    limit = net.op("Expand", np.int64(5), net.op("Shape", large))
    return net.op("Where", is_small, distance, net.op("Min", large, limit))


@pytest.mark.parametrize("is_fed", [False, True])
def test_an_infinity_that_a_where_discards_keeps_the_run_on_the_gpu(net, is_fed):
    distance = x = net.input(np.arange(40), ["n"])
    if not is_fed:
        distance = net.op("Range", np.int64(0), net.op("Squeeze", net.op("Shape", x)), np.int64(1))
    model = net.model(net.op("Add", x, buckets(net, distance, net.op("Less", distance, np.int64(2)))))
    check_exact(model, net.feed, {x: np.arange(23)})
    check(model, net.feed)


def test_an_infinity_that_a_where_keeps_does_not(net):
    distance = net.input(np.arange(40))
    model = net.model(buckets(net, distance, net.op("Greater", distance, np.int64(2))))
    session = qdq_ep.InferenceSession(model, placement="all")
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    assert "does not fit" in session.explain()[-1].reason


def test_cast_like(net):
    x = net.input(net.normal(3, 5) * 9)
    check_exact(net.model(*(net.op("CastLike", x, like) for like in (np.float16(0), np.int32(0)))), net.feed)


@pytest.mark.parametrize("op_type", ["Floor", "Ceil", "Round", "Cast"])
def test_a_quotient_that_is_rounded_has_onnxruntimes_bits(net, op_type):
    divisors = np.arange(1, 200, dtype=f32)
    multiples = net.input(np.arange(-60, 60, 0.5, dtype=f32)[:, None] * divisors)
    quotients = net.op("Div", multiples, net.input(divisors)), net.op("Mul", multiples, net.op("Reciprocal", "input1"))
    rounded = [net.op(op_type, net.op("Add", x, f32(1)), **{"to": 6} if op_type == "Cast" else {}) for x in quotients]
    session = check_exact(net.model(*rounded), net.feed)
    assert all("divide_ieee(v" in dispatch.source for dispatch in session.engine.latest.steps[0].run.dispatches)


def test_logarithmic_buckets_change_where_onnxruntimes_do(net):
    ratio = net.op("Div", net.input(np.arange(8, 600, dtype=f32)), f32(8))
    share = net.op("Div", net.op("Log", ratio), f32(np.log(16)))
    check_exact(net.model(net.op("Cast", net.op("Mul", share, f32(8)), to=7)), net.feed)

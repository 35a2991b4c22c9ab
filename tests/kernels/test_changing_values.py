"""What follows from a shape or a fed value is never reused when that changes, and sizes behave as typed integers."""

import dataclasses

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, check, check_exact, f32, kernels, oracle

import qdq_ep
from qdq_ep.ops.registry import OPS
from qdq_ep.runtime import gpu_island

MS = "com.microsoft"
u8 = np.uint8


def image(net):
    return net.activations(2, 4, 5, 5, dims=["n", 4, 5, 5])


def rows(net):
    return net.input(net.codes((2, 8)), ["n", 8])


# Each uses `part` to take 4 of 12 entries along an axis of one constant operand.
PACKED_OPERANDS = {
    "filters": lambda net, part: net.op("Conv", image(net), part(net.weights(12, 4, 3, 3, symmetric=False))),
    "channels": lambda net, part: net.op("Conv", image(net), part(net.weights(3, 12, 1, 1), 1)),
    "depthwise": lambda net, part: net.op("Conv", image(net), part(net.weights(12, 1, 3, 3)), group=4),
    "transposed": lambda net, part: net.op("ConvTranspose", image(net), part(net.weights(12, 3, 2, 2, axis=1))),
    "conv bias": lambda net, part: net.op("Conv", image(net), net.weights(4, 4, 1, 1), part(net.normal(12))),
    "columns": lambda net, part: net.op("MatMul", net.dq(rows(net)), part(net.weights(8, 12, axis=1), 1)),
    "gemm bias": lambda net, part: net.op("Gemm", net.dq(rows(net)), net.weights(8, 4, axis=1), part(net.normal(12))),
    "integer weights": lambda net, part: net.op("MatMulInteger", rows(net), part(net.codes((8, 12)), 1)),
    "zero points": lambda net, part: net.op("MatMulInteger", rows(net), net.codes((8, 4)), None, part(net.codes(12))),
    "integer bias": lambda net, part: net.op(
        "QGemm", rows(net), f32(0.1), u8(9), net.codes((8, 4)), f32(0.1), u8(9), part(np.arange(12, dtype="i4") * 9999),
        domain=MS,
    ),
    "scales": lambda net, part: net.op(
        "DequantizeLinear", net.input(net.codes((2, 4)), ["n", 4]), part(net.normal(12)), net.codes(4)
    ),
    "statistics": lambda net, part: net.op(
        "BatchNormalization", image(net), *(part(abs(net.normal(12)) + f32(1)) for _ in range(4))
    ),
}  # fmt: skip


@pytest.mark.parametrize("source", ["fed", "shape"])
@pytest.mark.parametrize("operand", PACKED_OPERANDS)
def test_a_moving_slice_of_a_constant(operand, source):
    net = Net()

    def part(values, axis=0):
        if source == "fed":
            bounds = [name if name in net.feed else net.input([0], name=name) for name in ("start", "end")]
        else:
            bounds = [start := batch(net), net.op("Add", start, [4])]
        return net.op("Slice", values, *bounds, [axis])

    model = net.model(PACKED_OPERANDS[operand](net, part))
    session = qdq_ep.InferenceSession(model, placement="all")
    for start in (1, 5, 8, 1):
        feed = {"input0": net.codes((start if source == "shape" else 2, *net.feed["input0"].shape[1:]))}
        feed |= {"start": np.int64([start]), "end": np.int64([start + 4])} if source == "fed" else {}
        np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], rtol=1e-5, atol=1e-4)
        assert_on_gpu(session)


def test_the_first_rows_of_weights_need_one_program_for_similar_lengths():
    net = Net()
    x = net.activations(3, 8, dims=[3, "depth"])
    w = net.op("Slice", net.weights(64, 5, axis=1), [0], net.op("Shape", x, start=1), [0])
    session, programs = qdq_ep.InferenceSession(model := net.model(net.op("MatMul", x, w)), placement="all"), set()
    for depth in (9, 17, 33, 64):
        feed = {"input0": net.codes((3, depth))}
        np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], rtol=1e-5, atol=1e-5)
        programs.add(session.engine.latest.steps[0].run.traced.program)
    assert len(programs) <= 2


def test_constant_weights_are_packed_once_for_all_programs():
    net = Net()
    y = net.op("Conv", image(net), net.weights(4, 4, 1, 1), net.normal(4))
    session = qdq_ep.InferenceSession(net.model(net.op("Squeeze", y)), placement="all")
    programs = []
    for batch in (1, 200):
        session.run(None, {"input0": net.codes((batch, 4, 5, 5))})
        programs.append(session.engine.latest.steps[0].run.traced.program)
    assert programs[0] is not programs[1]
    assert set(programs[0].constants) == set(programs[1].constants)


def batch(net):
    return net.op("Shape", "input0", end=1)


def plus(net, x, number):
    return net.op("Add", x, net.op("Cast", number, to=1))


BATCHES = {
    "plain": (True, lambda net, x: net.op("Softmax", x)),
    "reshaped by its size": (True, lambda net, x: net.op("Reshape", x, net.op("Concat", batch(net), [2, -1], axis=0))),
    "one range": (False, lambda net, x: net.op("DynamicQuantizeMatMul", x, net.codes((8, 4)), f32(0.01), domain=MS)),
    "its size as a number": (False, lambda net, x: plus(net, x, batch(net))),
    "its size compared": (False, lambda net, x: plus(net, x, net.op("Less", net.op("Sub", batch(net), [5]), [0]))),
    "its size as a clamped bound": (False, lambda net, x: net.op("Slice", x, [0], net.op("Add", batch(net), [2]), [1])),
    "along it": (False, lambda net, x: net.op("Softmax", x, axis=0)),
}


@pytest.fixture
def cuts(monkeypatch):
    monkeypatch.setattr(gpu_island, "_overlapped_pieces", lambda *_: 2)


def pieces_of(build):
    net = Net()
    model = net.model(build(net, net.qdq(net.input(net.normal(6, 8) * f32(np.arange(1, 7))[:, None], ["n", 8]))))
    session = qdq_ep.InferenceSession(model, placement="all")
    np.testing.assert_allclose(session.run(None, net.feed)[0], oracle(model, net.feed)[0], rtol=1e-5, atol=1e-5)
    assert_on_gpu(session)
    return len(session.engine.latest.steps[0].run.pieces)


@pytest.mark.parametrize("case", BATCHES)
def test_a_batch_is_cut_only_if_its_rows_stay_apart(cuts, case):
    is_cut, build = BATCHES[case]
    assert pieces_of(build) == 1 + is_cut


def test_an_op_that_does_not_declare_it_keeps_the_batch_whole(cuts, monkeypatch):
    monkeypatch.setitem(OPS, ("", "Softmax"), dataclasses.replace(OPS["", "Softmax"], rows_apart=False))
    assert pieces_of(BATCHES["plain"][1]) == 1


def as_int32(net, n):
    return net.op("Cast", n, to=6)


ARITHMETIC = {
    "int64 product": lambda net, n: net.op("Mul", n, [2**62]),
    "int64 sum": lambda net, n: net.op("Add", n, [2**63 - 3]),
    "narrowing cast": lambda net, n: as_int32(net, net.op("Mul", n, [2**30])),
    "int32 product": lambda net, n: net.op("Mul", as_int32(net, n), np.int32([10**9])),
    "negative quotient": lambda net, n: net.op("Div", net.op("Sub", n, [4]), [-2]),
    "to the start": lambda net, n: net.op("Slice", net.op("Concat", n, [7], axis=0), [1], [2**31 - 1], [0], [-1]),
    "before the start": lambda net, n: net.op("Slice", net.op("Concat", n, [7], axis=0), [-9], [-99], [0], [-1]),
    "one huge step": lambda net, n: net.op("Slice", net.op("Concat", n, [7], axis=0), [0], [9], [0], [2**63 - 1]),
}


@pytest.mark.parametrize("case", ARITHMETIC)
@pytest.mark.parametrize("dims", [["n"], None])
def test_shape_arithmetic_is_typed(case, dims):
    net = Net()
    x = net.activations(3, dims=dims)
    feeds = [{"input0": net.codes(n)} for n in ((1, 2, 3, 5, 1) if dims else (3,))]
    check_exact(net.model(x, ARITHMETIC[case](net, net.op("Shape", x))), *feeds)


@pytest.mark.parametrize("end", [2**31 - 1, 2**31, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("step", [-1, -2, 1, 2**63 - 1, -(2**63)])
def test_slice_clamps_as_onnxruntime_does(end, step):
    net = Net()
    x = net.activations(5, 6, dims=["n", 6])
    check_exact(net.model(x, net.op("Slice", x, [3], [end], [0], [step])), net.feed, {"input0": net.codes((2, 6))})


@pytest.mark.parametrize("count", [1, 2])
def test_a_size_beyond_int32_leaves_the_gpu(count):
    net = Net()
    x = net.activations(1, 1, dims=["n", 1])
    model = net.model(net.op("Max", net.op("Cast", x, to=7), net.op("Mul", batch(net), [10**9] * count)))
    session = qdq_ep.InferenceSession(model, placement="all")
    for n in (2, 3, 1, 5):
        feed = {"input0": net.codes((n, 1))}
        assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
        assert any("int64" in record.reason for record in session.explain() if record.reason) == (n >= 3)
        assert kernels(session) or n >= 3


def test_fed_weights_and_scales_pass_the_verdict_each_time():
    net = Net()
    w = net.op("DequantizeLinear", net.input(net.codes((4, 4, 1, 1))), net.input(f32(0.01)))
    model = net.model(net.op("Conv", image(net), w, net.normal(4)))
    check(model, net.feed, net.feed | {"input1": f32(0.02)}, net.feed | {"input0": net.codes((4, 4, 1, 1))})

"""A fed integer is a size, and so is the size of an image: neither makes a new program or a new shader."""

import numpy as np
import pytest
from support import Net, assert_on_gpu, f32, oracle

import qdq_ep


def programs_and_shaders(model, feeds):
    session, shaders = qdq_ep.InferenceSession(model, placement="all"), set()
    for feed in feeds:
        for ours, expected in zip(session.run(None, feed), oracle(model, feed), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5, strict=True)
        assert_on_gpu(session)
        (step,) = session.engine.latest.steps
        shaders.add(tuple(dispatch.source for dispatch in step.run.dispatches))
    return len(session.engine.gpu_islands[0].programs.traces), len(shaders)


def row(net, x):
    return net.op("Slice", x, "n", net.op("Add", "n", [1]), [0])


def count(net):
    return net.op("Range", np.int64(0), net.op("Squeeze", "n"), np.int64(1))


USES = {
    "two bounds": lambda net: net.op("Slice", net.activations(50, 6), "n", net.input([50], name="end"), [0]),
    "a position": lambda net: net.op("MatMul", row(net, net.activations(50, 6)), net.weights(6, 5, axis=1)),
    "a table's row": lambda net: net.op("Add", row(net, net.normal(50, 6)), row(net, net.activations(50, 6))),
    "a range": lambda net: net.op("Gather", net.activations(50, 6), count(net)),
    "a shape": lambda net: net.op("Expand", net.activations(1, 6), net.op("Concat", "n", [6], axis=0)),
    "padding": lambda net: net.op("Pad", net.activations(50), net.op("Concat", "n", "n", axis=0)),
    "reflection": lambda net: net.op("Pad", net.activations(50), net.op("Concat", "n", "n", axis=0), mode="reflect"),
    "a new size": lambda net: net.op("Resize", net.activations(2, 50), None, None, net.op("Concat", [2], "n", axis=0)),
    "an output too": lambda net: (net.op("Slice", net.activations(50), [0], end := net.op("Mul", "n", [1])), end),
}  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_each_value_runs_the_same_program(use):
    net = Net()
    net.input([2], name="n")
    outputs = USES[use](net)
    model = net.model(*outputs) if isinstance(outputs, tuple) else net.model(outputs)
    assert programs_and_shaders(model, (net.feed | {"n": np.int64([n])} for n in range(5, 45))) == (1, 1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bounds_that_clamp_or_count_from_the_end(dtype):
    net = Net()
    y = net.op("Slice", net.activations(9, 3), net.input(dtype([0]), name="start"), net.input(dtype([0]), name="end"))
    limit = np.iinfo(dtype).max
    bounds = [(start, end) for start in (2, 0, -1, -limit, 9, 3) for end in (5, limit, -2, 0, 4)]
    programs_and_shaders(net.model(y), (net.feed | {"start": dtype([a]), "end": dtype([b])} for a, b in bounds))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [2, 1.7, 0.6])
def test_each_image_size_resizes_with_the_same_program(mode, scale):
    net = Net()
    x = net.activations(1, 3, 8, 8, dims=[1, 3, "height", "width"])
    model = net.model(net.op("Resize", x, None, f32([1, 1, scale, scale]), mode=mode))
    assert programs_and_shaders(model, ({"input0": net.codes((1, 3, n, 51 - n))} for n in range(10, 40))) == (1, 1)


@pytest.mark.parametrize("lengths", [(5, 49, 50), (50, 5, 49)], ids=str)
def test_the_whole_of_a_position_table_needs_no_new_program(lengths):
    net = Net()
    x = net.dq(net.input(net.codes((5, 6), np.uint8), shape=["length", 6], name="x"), 0.1, np.uint8(3))
    positions = net.op("Slice", net.normal(50, 6), [0], net.op("Shape", x, end=1))
    feeds = [{"x": net.codes((length, 6), np.uint8)} for length in lengths]
    assert programs_and_shaders(net.model(net.op("Add", x, positions)), feeds) == (1, 1)

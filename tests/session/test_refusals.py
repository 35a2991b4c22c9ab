"""What no kernel can compute costs its own node, and no other."""

import numpy as np
import pytest
from support import Net, oracle, weight_bytes

import qdq_ep
from qdq_ep.errors import Cause
from qdq_ep.graph.graph import Graph
from qdq_ep.lowering import programs
from qdq_ep.runtime import engine
from qdq_ep.tools.compare.verdict import verify
from qdq_ep.tools.explain.remedies import remedy

MS = "com.microsoft"


def on_cpu(session):
    return [r.op_type for r in session.explain() if r.provider == "cpu" and r.op_type != "DequantizeLinear"]


def run(model, feed):
    session = qdq_ep.InferenceSession(model, placement="all")
    assert verify(session.engine, feed).passed
    for ours, expected in zip(session.run(None, feed), oracle(model, feed), strict=True):
        np.testing.assert_allclose(ours, expected, atol=0.051)
    return session


CONTRIB = {
    "Inverse": lambda net, x: net.op("Inverse", net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1])), domain=MS),
    "ExpandDims": lambda net, x: net.op("ExpandDims", x, np.int32(0), domain=MS),
    "Trilu": lambda net, x: net.op("Trilu", x, domain=MS),
}


@pytest.mark.parametrize("op_type", CONTRIB)
def test_what_follows_an_op_that_only_onnxruntime_knows_stays_on_the_gpu(net, op_type):
    y = net.qdq(net.op("Relu", CONTRIB[op_type](net, net.activations(2, 3, 8))))
    assert on_cpu(run(net.model(y), net.feed)) == [op_type]


def test_each_result_of_such_an_op_has_its_own_type(net):
    ids, table = net.input(np.ones((1, 3), np.int32)), net.normal(5, 8)
    operands = ids, None, table, table, None, net.normal(8), net.normal(8), ids
    graph = Graph(net.model(*net.op("EmbedLayerNormalization", *operands, outputs=2, domain=MS)))
    assert [value.dtype.name for value in graph.outputs] == ["FLOAT", "INT32"]


def convolution(net, x):
    return net.qdq(net.op("Conv", x, net.weights(4, 4, 1, 1)))


def refused(net, x):
    """It crops in edge mode, which only the values of its pads show."""
    return net.qdq(net.op("Pad", x, [0, 0, 0, 0, 0, 0, 0, -1], mode="edge"))


def image(net):
    return net.activations(1, 4, 5, 5, dims=["n", 4, "height", 5])


@pytest.mark.parametrize("count", [1, 3])
def test_a_refusal_that_tracing_finds(net, count):
    x = convolution(net, image(net))
    for _ in range(count):
        x = convolution(net, refused(net, x))
    session = run(net.model(x), net.feed)
    assert on_cpu(session) == ["Pad"] * count
    result = qdq_ep.explain(session, net.feed)
    assert [island.provider for island in result.islands] == ["wgpu", "cpu"] * count + ["wgpu"]
    assert "avoids this cause" in result.refusals[0].remedy and len(result.refusals[0].splits) == count
    assert {kernel.provider for kernel in qdq_ep.profile(session, net.feed, runs=1).kernels} == {"wgpu", "cpu"}


def test_it_is_not_traced_again_for_other_shapes(net, monkeypatch):
    x = refused(net, convolution(net, image(net)))
    shape = net.op("Sub", net.op("Shape", "input0"), [0, 0, 0, 1])
    session = run(model := net.model(net.op("Reshape", convolution(net, x), shape)), net.feed)
    monkeypatch.setattr(programs, "trace", lambda *_: pytest.fail("traced again"))
    feed = {"input0": net.codes((1, 4, 9, 5))}
    np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], atol=0.11)


def test_a_node_returns_to_the_gpu_with_other_shapes_and_weights_stay_single():
    net = Net()
    x = net.qdq(net.op("Conv", net.activations(1, 64, 5, 5, dims=[1, 64, "height", 5]), net.weights(64, 64, 1, 1)))
    window = {"kernel_shape": [2, 1], "dilations": [4, 1], "pads": [1, 0, 1, 0]}
    session = run(net.model(net.q(net.op("MaxPool", x, **window))), net.feed)
    for height, expected in [(5, []), (3, ["MaxPool"]), (6, [])]:
        session.run(None, {"input0": net.codes((1, 64, height, 5))})
        assert on_cpu(session) == expected
    assert weight_bytes(*session.engine.gpu_islands) < 1.5 * 64 * 64


def test_weights_too_large_to_bind_cost_their_reader(net, small_bindings):
    maps = net.op("Conv", net.input(net.normal(1, 64, 3, 3)), net.normal(64, 64, 3, 3))
    assert on_cpu(run(net.model(net.op("Softmax", maps, axis=1)), net.feed)) == ["Conv"]


def test_past_a_limit_the_rest_of_the_island_goes_along(net, monkeypatch):
    monkeypatch.setattr(engine, "_MOST_REFUSALS", 1)
    session = run(net.model(convolution(net, refused(net, refused(net, image(net))))), net.feed)
    assert "which is in its island" in session.explain()[-1].reason


def test_a_view_of_codes_reaches_a_convolution_in_a_later_island(net):
    x = net.op("Transpose", image(net), perm=[0, 1, 3, 2])
    bias = net.op("LpNormalization", net.qdq(net.input(net.normal(4))), axis=0)
    assert on_cpu(run(net.model(net.op("Conv", x, net.weights(4, 4, 1, 1), bias)), net.feed)) == ["LpNormalization"]


def test_every_cause_has_a_remedy():
    assert len({remedy(cause).advice for cause in Cause}) == len(Cause)

import pytest
from support import assert_identical

from qdq_ep import InferenceSession
from qdq_ep.cpu.island import CpuIsland
from qdq_ep.gpu.adapters import find_adapter, open_device
from qdq_ep.graph.graph import Graph


@pytest.fixture
def device():
    return open_device(find_adapter())


@pytest.fixture
def two_islands(net):
    """From `x` of shape [n, 4] to `codes`, made on the GPU, and `flipped`, made from them on the CPU. It is exact."""
    x = net.input(net.normal(3, 4), ["n", 4], "x")
    net.q(net.op("Mul", net.qdq(x), net.weights(1, 4, axis=1)), 0.02)
    net.nodes[-1].output[0] = "codes"
    net.op("BitwiseNot", "codes")
    net.nodes[-1].output[0] = "flipped"
    return net.model("codes", "flipped")


@pytest.fixture
def assert_right(two_islands):
    """Checks outputs of `two_islands` against the oracle's."""
    graph = Graph(two_islands)
    literal = CpuIsland(graph, graph.nodes, graph.outputs)

    def check(outputs, x):
        for ours, expected in zip(outputs, literal.run({graph.inputs[0]: x}), strict=True):
            assert_identical(ours, expected)

    return check


@pytest.fixture
def session(two_islands):
    with InferenceSession(two_islands, placement="all") as opened:
        yield opened

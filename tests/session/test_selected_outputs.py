"""Only the outputs that are asked for are computed and read back."""

import numpy as np
import pytest
from support import assert_identical, assert_on_gpu, kernels, oracle, weight_bytes

import qdq_ep
from qdq_ep.graph import partition


@pytest.fixture
def heads(net):
    """A small result, a large one, and one from the CPU that fails on an index of 9."""
    x = net.op("MatMulInteger", net.input(net.codes((40, 64)), name="x"), net.codes((64, 64)))
    large = net.op("Mul", net.op("Unsqueeze", x, [0]), net.op("Unsqueeze", x, [1]))
    picked = net.op("GatherElements", net.op("Slice", x, [0], [2], [0]), net.input([[1]], name="index"))
    names = x, large, picked, net.op("Neg", net.op("Cast", "index", to=11))
    return net.model(*names), names


@pytest.mark.parametrize("chosen", [[0], [1], [2], [3], [2, 0], [1, 1, 3]])
@pytest.mark.parametrize("placement", ["all", "auto"])
@pytest.mark.filterwarnings("ignore::qdq_ep.FallbackWarning")
def test_any_selection_gives_the_same_values(heads, net, chosen, placement):
    model, names = heads
    results = qdq_ep.InferenceSession(model, placement=placement).run([names[i] for i in chosen], net.feed)
    for index, result in zip(chosen, results, strict=True):
        assert_identical(result, oracle(model, net.feed)[index])


def test_the_rest_is_neither_computed_nor_read_back(heads, net):
    model, (small, *_) = heads
    session, feed = qdq_ep.InferenceSession(model, placement="all"), net.feed | {"index": np.int64([[9]])}
    result = qdq_ep.explain(session, feed, outputs=[small])
    assert_on_gpu(session)
    assert len(kernels(session)) == 1
    assert [crossing.tensor for crossing in result.crossings if crossing.direction == "readback"] == [small]
    assert qdq_ep.profile(session, feed, outputs=[small], runs=1).readback_bytes == 4 * 40 * 64
    with pytest.raises(qdq_ep.InputError, match="[Oo]ut of range"):
        session.run(None, feed)
    assert weight_bytes(*session.engine.gpu_islands) < 1.5 * 64 * 64


@pytest.mark.parametrize(("light", "sessions"), [(1 << 20, 2), (0, 1)])
def test_a_heavy_cpu_island_serves_every_selection(net, monkeypatch, light, sessions):
    monkeypatch.setattr(partition, "_LIGHT_BYTES", light)
    x = net.input(net.normal(2, 8))
    outputs = [net.op("Einsum", x, net.normal(8, 8), equation="ab,bc->ac") for _ in range(2)]
    session = qdq_ep.InferenceSession(net.model(*outputs), placement="all")
    assert_identical(session.run(outputs[1:], net.feed)[0], session.run(None, net.feed)[1])
    assert len(session.engine.cpu_islands.opened) == sessions

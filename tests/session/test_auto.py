"""Placement `auto`, on an adapter whose costs are given, and what a session holds on the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, oracle, weight_bytes

import qdq_ep
from qdq_ep.gpu.adapters import Adapter
from qdq_ep.graph import partition
from qdq_ep.runtime import cost, engine


@pytest.fixture
def costs(monkeypatch):
    """Those of a large GPU, beside four fast cores."""
    given = SimpleNamespace(round_trip=2e-4, dispatch=6e-6, bus_bytes=8e9, quick_operations=100e12)
    monkeypatch.setattr(Adapter, "is_software", False)
    monkeypatch.setattr(cost, "calibration", lambda device: given)
    monkeypatch.setattr(cost, "_slowness", lambda: 1)
    monkeypatch.setattr(cost.os, "cpu_count", lambda: 4)
    return given


def convolutions(net, x, count):
    for _ in range(count):
        x = net.qdq(net.op("Conv", x, net.weights(64, 64, 3, 3), pads=[1] * 4))
    return x


def image(net):
    return net.activations(1, 64, 48, 48, dims=["batch", 64, "height", "width"])


def test_it_decides_for_each_shape(costs):
    net = Net()
    session = qdq_ep.InferenceSession(net.model(convolutions(net, image(net), 4)))
    for _ in range(2):
        session.run(None, net.feed)
        assert_on_gpu(session)
        session.run(None, {"input0": net.codes((1, 64, 2, 2))})
        assert {record.provider for record in session.explain()} == {"cpu"}
        assert "ms on the GPU" in session.explain()[-1].reason


@pytest.mark.parametrize(("name", "value"), [("bus_bytes", 1e8), ("quick_operations", 1e11), ("dispatch", 1e-3)])
def test_a_slow_adapter_is_not_used(costs, name, value):
    setattr(costs, name, value)
    net = Net()
    session = qdq_ep.InferenceSession(net.model(convolutions(net, image(net), 4)))
    session.run(None, net.feed)
    assert {record.provider for record in session.explain()} == {"cpu"}


def test_a_small_float_network_stays_on_many_cores(costs, monkeypatch, net):
    """onnxruntime takes 0.5 ms for it on sixteen, and an H100 0.7 ms."""
    monkeypatch.setattr(cost.os, "cpu_count", lambda: 16)
    x = net.op("Conv", net.input(net.normal(8, 3, 128, 128)), net.normal(32, 3, 3, 3))
    for _ in range(3):
        x = net.op("Relu", net.op("Conv", x, net.normal(32, 32, 3, 3), strides=[2, 2]))
    session = qdq_ep.InferenceSession(net.model(net.op("GlobalAveragePool", x)))
    session.run(None, net.feed)
    assert "ms on the GPU" in session.explain()[-1].reason


def test_a_small_island_joins_the_cpu_islands_around_it(costs):
    net = Net()
    pooled = net.qdq(net.op("GlobalAveragePool", convolutions(net, image(net), 4)))
    small = net.qdq(net.op("Mul", net.qdq(net.op("LRN", pooled, size=3)), pooled))
    model = net.model(net.op("LRN", small, size=3))
    session = qdq_ep.InferenceSession(model)
    for _ in range(2):
        np.testing.assert_allclose(session.run(None, net.feed)[0], oracle(model, net.feed)[0], atol=0.051)
    assert [step.run is not None for step in session.engine.latest.steps] == [True, False]


def test_memory_is_the_weights_and_at_most_twice_the_live_activations():
    net = Net()
    session = qdq_ep.InferenceSession(net.model(net.q(convolutions(net, image(net), 8))), placement="all")
    for size in (40, 44, 48):
        session.run(None, {"input0": net.codes((1, 64, size, size))})
    (island,) = session.engine.gpu_islands
    assert weight_bytes(island) <= 1.05 * 8 * 64 * 64 * 9
    assert island.runner.memory.activation_bytes <= 2 * (2 * 64 * 48 * 48)


def test_a_heavy_model_is_held_once_whichever_way_it_runs(costs, monkeypatch):
    monkeypatch.setattr(engine, "_HEAVY_BYTES", 0)
    net = Net()
    model = net.model(convolutions(net, net.qdq(net.op("LRN", convolutions(net, image(net), 4), size=3)), 4))
    session = qdq_ep.InferenceSession(model)

    def islands_at(size):
        for _ in range(2):
            session.run(None, {"input0": net.codes((1, 64, 2, size) if size < 48 else (1, 64, size, size))})
            held = [
                node for island in session.engine.cpu_islands.opened for node in island.nodes if node.op_type == "Conv"
            ]
            assert len(held) == len(set(held))
        return [step.run is not None for step in session.engine.latest.steps]

    assert islands_at(2) == islands_at(3) == [False]
    assert islands_at(48) == [True, False, True]
    assert islands_at(2) == [False, False, False]
    assert "ms on the GPU" in session.explain()[-1].reason


def test_it_decides_once_for_a_family_of_shapes(costs, monkeypatch):
    net, weighed = Net(), []
    require_gain = cost.require_gain
    monkeypatch.setattr(cost, "require_gain", lambda *given: weighed.append(1) or require_gain(*given))
    session = qdq_ep.InferenceSession(net.model(convolutions(net, image(net), 2)))
    for width in range(33, 65):
        session.run(None, {"input0": net.codes((1, 64, 2, width))})
    assert len(weighed) == 1


def test_resident_values_cost_no_bus_time(costs):
    costs.bus_bytes = 1e8
    net = Net()
    session = qdq_ep.InferenceSession(net.model(y := convolutions(net, image(net), 4)))
    binding = session.io_binding()
    binding.bind_ortvalue_input("input0", qdq_ep.OrtValue.ortvalue_from_numpy(net.feed["input0"], "wgpu"))
    binding.bind_output(y, "wgpu")
    for _ in range(2):
        session.run(None, net.feed)
        assert {record.provider for record in session.explain()} == {"cpu"}
        session.run_with_iobinding(binding)
        assert_on_gpu(session)


def test_an_output_that_is_not_asked_for_costs_none_either(costs):
    net = Net()
    y = net.q(convolutions(net, image(net), 4))
    session = qdq_ep.InferenceSession(net.model(y, net.op("Expand", net.dq(y), [40, 1, 1, 1])))
    session.run(None, net.feed)
    assert "ms on the GPU" in session.explain()[-1].reason
    session.run([y], net.feed)
    assert_on_gpu(session)


def held_convolutions(session):
    islands = {island for engine in session.variants.engines for island in engine.cpu_islands.opened}
    return [node for island in islands for node in island.nodes if node.op_type in ("Conv", "If")]


def test_a_heavy_model_is_held_once_whichever_outputs_are_asked_for(costs, monkeypatch):
    monkeypatch.setattr(engine, "_HEAVY_BYTES", 0)
    monkeypatch.setattr(partition, "_LIGHT_BYTES", 0)
    net = Net()
    trunk = convolutions(net, image(net), 1)
    heads = [convolutions(net, trunk, 1) for _ in range(2)]
    session = qdq_ep.InferenceSession(net.model(*heads))
    for names in (heads[:1], heads[1:], None) * 2:
        session.run(names, {"input0": net.codes((1, 64, 2, 2))})
        assert len(held_convolutions(session)) <= 3
    session.run(heads[:1], {"input0": net.codes((1, 64, 96, 96))})
    assert_on_gpu(session)


def test_heavy_branches_that_go_back_to_the_cpu_share_one_session(costs, monkeypatch):
    monkeypatch.setattr(engine, "_HEAVY_BYTES", 0)
    net = Net()
    x, flag = image(net), net.input(True, name="flag")
    model = net.model(net.choose(flag, lambda: convolutions(net, x, 1), lambda: convolutions(net, x, 2)))
    session = qdq_ep.InferenceSession(model)
    for value in (True, True, False, False, True):
        feed = {"input0": net.codes((1, 64, 2, 2)), "flag": np.array(value)}
        np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], atol=0.11)
    assert [node.op_type for node in held_convolutions(session)] == ["If"]


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-7), None])
@pytest.mark.parametrize("goes_back", [False, True])
def test_a_large_input_crosses_as_codes_with_the_same_result(costs, zero, goes_back):
    costs.round_trip, costs.bus_bytes, costs.dispatch = 9 * goes_back, 1e15, 0
    net = Net()
    x = net.input(net.normal(1, 4, 256, 256), ["n", 4, 256, 256], "x")
    model = net.model(net.op("MaxPool", net.q(x, 0.03, zero), kernel_shape=[1, 1], strides=[1, 2]))
    session = qdq_ep.InferenceSession(model)
    for batch in 1, 3, 3, 3, 3:
        feed = {"x": net.normal(batch, 4, 256, 256).swapaxes(2, 3)}
        feed["x"][0, 0, 0, :10:2] = np.nan, np.inf, -np.inf, 0.045, 1e-42
        assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
        quantize, pool = session.explain()
        assert pool.provider == ("cpu" if goes_back else "wgpu")
        assert goes_back or (quantize.code == "fewer_bytes") == (batch > 1)
    assert goes_back or not qdq_ep.explain(session, feed).blocking
    assert qdq_ep.compare(session, feed).passed


def test_a_large_input_that_is_on_the_gpu_or_has_other_readers_is_quantized_there(costs):
    costs.round_trip, costs.bus_bytes, costs.dispatch = 0, 1e15, 0
    net = Net()
    pool = net.op("MaxPool", net.q(x := net.input(net.normal(3, 4, 256, 256), name="x")), kernel_shape=[2, 2])
    alone = qdq_ep.InferenceSession(net.model(pool))
    alone.run(None, {"x": qdq_ep.OrtValue.ortvalue_from_numpy(net.feed["x"], "wgpu")})
    shared = qdq_ep.InferenceSession(net.model(pool, net.op("Neg", x)))
    shared.run(None, net.feed)
    for session in alone, shared:
        assert_on_gpu(session)

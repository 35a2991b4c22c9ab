import json

import numpy as np
import pytest

import qdq_ep
from qdq_ep.gpu import timing
from qdq_ep.gpu.adapters import find_adapter, open_device
from qdq_ep.gpu.calibration import calibration


@pytest.fixture(scope="module")
def result(split_model):
    return qdq_ep.profile(*split_model(), runs=3)


def test_each_kernel_has_its_node_and_its_work(result):
    by_node = {kernel.node: kernel for kernel in result.kernels}
    product, blocker = by_node["product"], by_node["blocker"]
    assert (product.provider, product.op_type, product.qdq, product.integer) == ("wgpu", "MatMul", "fused", True)
    assert product.operations == 2 * 4 * 32 * 16 and product.bytes >= 32 * 16
    assert product.operations_per_second == pytest.approx(product.operations / max(product.seconds.median, 1e-9))
    assert product.share_of_ceiling > 0 and result.ceilings.integer_operations_per_second
    assert (blocker.provider, blocker.kernel, blocker.island) == ("cpu", "LpNormalization", 1)
    assert all(kernel.seconds.p10 <= kernel.seconds.median <= kernel.seconds.p90 for kernel in result.kernels)


def test_totals_count_each_kernel_once(result):
    medians = [kernel.seconds.median for kernel in result.kernels]
    assert medians == sorted(medians, reverse=True)
    assert sum(total.seconds for total in result.op_types) == pytest.approx(sum(medians))
    assert result.parts["GPU kernels"] + result.parts["CPU nodes"] == pytest.approx(sum(medians))
    lone = [kernel for kernel in result.kernels if kernel.qdq == "lone"]
    assert {kernel.op_type for kernel in lone} <= {"QuantizeLinear", "DequantizeLinear"} and lone
    assert result.lone_qdq_share == pytest.approx(sum(kernel.seconds.median for kernel in lone) / sum(medians))


def test_bytes_and_memory(result):
    assert (result.upload_bytes, result.readback_bytes) == (512 + 256, 256 + 256)
    assert result.weight_bytes >= 32 * 16 and result.activation_bytes >= 512
    assert result.peak_gpu_bytes >= result.weight_bytes + result.activation_bytes


def test_the_trace_follows_the_run(command, saved, split_model, tmp_path):
    assert command("profile", saved(split_model()[0]), "--runs", 2, "--trace", tmp_path / "trace.json").code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    places = {span["name"]: tracks[span["tid"]] for span in spans}
    assert (places["product"], places["blocker"], places["readback"]) == ("GPU kernels", "CPU nodes", "readback")
    assert [span["ts"] for span in spans[1:]] == pytest.approx([span["ts"] + span["dur"] for span in spans[:-1]])


def test_without_timestamps_it_uses_the_host_clock_and_says_so(command, saved, split_model, monkeypatch):
    device = open_device(find_adapter())
    monkeypatch.setattr(device, "target", device.target._replace(features=frozenset()))
    outcome = command("profile", saved(split_model()[0]), "--runs", 1)
    assert outcome.code == 0 and "no usable timestamps" in outcome.out and "product" in outcome.out


def test_a_model_on_the_cpu_has_onnxruntime_nodes_under_their_given_names(cnn):
    session = qdq_ep.InferenceSession(cnn.quantized, providers=["CPUExecutionProvider"])
    result = qdq_ep.profile(session, cnn.feeds[0], runs=2)
    assert (result.clock, result.ceilings, result.peak_gpu_bytes) == (None, None, 0)
    assert {kernel.node for kernel in result.kernels} >= {"conv0", "conv1", "conv2", "conv3"}


@pytest.mark.parametrize(("nanoseconds", "clock"), [(52, "timestamps"), (np.inf, "host")], ids=["ticks", "zeros"])
def test_timestamps_are_checked_against_the_hosts_clock(split_model, monkeypatch, request, nanoseconds, clock):
    """On any adapter: the stamps here are made up from the host's own times."""

    def made_up(device, launches, repeats):
        seconds = np.array([timing._by_host_clock(device, launch, repeats) * repeats for launch in launches])
        return np.rint(seconds * 1e9 / nanoseconds), seconds.sum()

    device = open_device(find_adapter())
    monkeypatch.setattr(device, "target", device.target._replace(features=frozenset({"timestamp-query"})))
    monkeypatch.setattr(timing, "_ticks", made_up)
    calibration.cache_clear()
    request.addfinalizer(calibration.cache_clear)
    result = qdq_ep.profile(*split_model(), runs=2)
    assert result.clock == clock and all(kernel.seconds.median > 0 for kernel in result.kernels if kernel.bytes)
    assert 0 < result.ceilings.bytes_per_second < np.inf
    assert calibration(device).tick == (pytest.approx(52e-9, 1e-3) if clock == "timestamps" else None)


def test_a_kernel_on_the_matrix_units_is_held_to_their_ceiling(command, saved, net, matrix_units):
    model = net.model(net.op("MatMulInteger", net.input(net.codes((64, 64))), net.codes((64, 64), np.int8)))
    result = qdq_ep.profile(model, net.feed, runs=1)
    (kernel,), ceilings = result.kernels, result.ceilings
    assert kernel.on_matrix_units and ceilings.half_matrix_operations_per_second is None
    shares = kernel.operations_per_second / ceilings.integer_matrix_operations_per_second
    assert kernel.share_of_ceiling == pytest.approx(max(shares, kernel.bytes_per_second / ceilings.bytes_per_second))
    assert "int8 matrices" in command("profile", saved(model), "--runs", 1).out

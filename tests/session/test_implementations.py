"""Choosing between wgpu and Dawn, and what must hold on either."""

import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from support import assert_identical, assert_on_gpu, in_a_process

import qdq_ep
from qdq_ep.errors import GpuFault
from qdq_ep.gpu import adapters
from qdq_ep.gpu.adapters import find_adapter, list_adapters, open_device


@pytest.fixture
def dawn(monkeypatch):
    monkeypatch.delenv(adapters.ADAPTER_VARIABLE, raising=False)
    best, *others = list_adapters()
    return next((a for a in others if (a.implementation, a.chip) == ("dawn", best.chip)), None) or pytest.skip(
        "Dawn is not installed, or does not find this GPU"
    )


def run_python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_dawn_is_the_default_and_either_can_be_named(dawn):
    first = list_adapters()[0]
    assert first.implementation == "wgpu" and find_adapter() is dawn
    for wanted in 0, "0", "wgpu", first.name, first.backend, str(first), f"wgpu {first.backend}":
        assert find_adapter(wanted) is first
    for wanted in dawn.index, "dawn", str(dawn), f"Dawn {dawn.backend}":
        assert find_adapter(wanted) is dawn


@pytest.mark.parametrize("fault", ["wrong answer", "no device"])
def test_if_dawn_fails_its_test_wgpu_serves_quietly(dawn, two_islands, net, monkeypatch, request, recwarn, fault):
    def broken(device):
        if fault == "no device":
            raise GpuFault("it does not start")
        return {"anything"}

    monkeypatch.setattr(adapters, "broken_assumptions", broken)
    adapters._is_sound.cache_clear()
    request.addfinalizer(adapters._is_sound.cache_clear)
    session = qdq_ep.InferenceSession(two_islands, placement="all")
    session.run(None, net.feed)
    assert (session.engine.adapter.index, session.explain()[0].provider) == (0, "wgpu")
    assert not recwarn.list


def test_without_the_extra_the_other_adapters_keep_their_indices():
    script = "import sys; sys.modules['wgpudawn'] = None; from qdq_ep.gpu.adapters import *; print(list_adapters())"
    assert run_python(script).stdout.strip() == str([a for a in list_adapters() if a.implementation == "wgpu"])


def test_dawn_says_nothing_and_leaves_wgpu_to_other_libraries(dawn):
    script = """if True:
        from qdq_ep.gpu.adapters import find_adapter
        assert find_adapter().implementation == "dawn"
        import wgpu
        assert type(wgpu.gpu.request_adapter_sync().request_device_sync()).__module__.startswith("wgpu.backends")
    """
    assert "Warning" not in run_python(script).stderr


def test_a_program_that_started_dawn_itself_still_gets_results(dawn):
    script = """if True:
        import wgpudawn, numpy as np, qdq_ep
        wgpudawn.gpu.request_adapter_sync()
        assert qdq_ep.OrtValue.ortvalue_from_numpy(np.arange(99, dtype="f"), "wgpu").numpy().sum() == 4851
    """
    run_python(script)


def test_a_value_crosses_from_one_to_the_other(dawn, two_islands, net, assert_right):
    value = qdq_ep.OrtValue.ortvalue_from_numpy(x := net.normal(40, 4), "wgpu", dawn.index)
    assert_right(qdq_ep.InferenceSession(two_islands, placement="all", adapter=0).run(None, {"x": value}), x)


def test_an_error_stays_in_the_thread_that_caused_it(session, device, net, assert_right):
    stop, refused = threading.Event(), []

    def ask_for_too_much():
        while not stop.is_set():
            try:
                with device.in_use():
                    device.buffer(2**62)
                refused.append(False)
            except GpuFault:
                refused.append(True)

    session.disable_fallback()
    (other := threading.Thread(target=ask_for_too_much)).start()
    try:
        for _ in range(100):
            assert_right(session.run(None, {"x": (x := net.normal(3, 4))}), x)
    finally:
        stop.set()
        other.join()
    assert refused and all(refused)


@pytest.mark.parametrize("host_memory", [True, False])
def test_large_arrays_go_up_and_down_whole(device, net, monkeypatch, host_memory):
    monkeypatch.setattr(device, "has_host_memory", device.has_host_memory and host_memory)
    model = net.model(net.op("Add", net.input(net.normal(3), ["n"], "x"), net.input(net.normal(3), ["n"], "y")))
    session = qdq_ep.InferenceSession(model, placement="all")
    for size in 5_000_001, 700, 700, 700, 690, 4_999_000:
        x, y = net.normal(size), net.normal(2 * size)[::2]
        x.flags.writeable = False
        assert_identical(session.run(None, {"x": x, "y": y})[0], x + y)
    assert_on_gpu(session)


@pytest.fixture
def negation(net):
    model = net.model(net.op("Neg", net.input(net.normal(3), ["n"], "x")))
    return qdq_ep.InferenceSession(model, placement="all")


def test_no_later_run_changes_a_large_result_or_any_view_of_one(negation, net):
    held = []
    for run in range(60):
        x = np.full(600_000 + 10_000 * net.rng.integers(3), run, np.float32)
        (y,) = negation.run(None, {"x": x})
        y += 1
        held.append(([y, y[5:9], memoryview(y), y.view(np.int32)[::2].view(np.float32)][run % 4], 1 - run))
        del y
        held = [pair for pair in held if net.rng.random() < 0.6]
        if run % 25 == 24:
            negation.trim()
        assert all((np.asarray(view) == value).all() for view, value in held)
    assert_on_gpu(negation)
    (y,) = negation.run(None, {"x": x})
    negation.close()
    assert_identical(y, -x)


def test_a_loop_borrows_two_memories_in_turn_and_a_hoard_gets_copies(negation, device):
    if not device.has_host_memory:
        pytest.skip("this adapter maps no host memory")
    feed, addresses = {"x": np.ones(600_000, np.float32)}, set()
    for _ in range(6):
        (y,) = negation.run(None, feed)
        addresses.add(y.ctypes.data)
    del y
    hoard = [negation.run(None, feed)[0] for _ in range(4)]
    assert {y.ctypes.data for y in hoard[:2]} == addresses
    assert [y.flags.owndata for y in hoard] == [False, False, True, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_has_its_own_copy_of_a_large_result(two_islands, tmp_path):
    script = """
        import os, onnx.parser
        text = '<ir_version: 9, opset_import: ["": 19]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
        session = qdq_ep.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), placement="all")
        negated = lambda value: session.run(None, {"x": np.full(600_000, value, "f")})[0]
        y, (wait, go) = negated(1), os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            is_kept, y[:] = (y == -1).all(), 7
            os._exit(0 if is_kept else 1)
        y[:] = 5
        assert (negated(2) == -2).all()
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0 and (y == 5).all()
        del y
        assert (negated(3) == -3).all()
    """
    in_a_process(script, two_islands, tmp_path)


def test_host_memory_is_freed_with_its_session(dawn, two_islands, net, monkeypatch):
    device, held = open_device(dawn), []
    if not device.has_host_memory:
        pytest.skip("this adapter maps no host memory")
    allocate = device.host_buffer

    def watched(*arguments):
        buffer, memory = allocate(*arguments)
        held.append(weakref.ref(memory.base.obj))
        return buffer, memory

    with qdq_ep.InferenceSession(two_islands, placement="all") as session:
        monkeypatch.setattr(device, "host_buffer", watched)
        for rows in 3, 3, 3, 50_000:
            session.run(None, {"x": net.normal(rows, 4)})
    assert held and not any(memory() for memory in held)


def test_a_write_to_a_lost_device_leaves_the_collector_nothing_to_crash_on(two_islands, tmp_path):
    script = """
        import gc
        device = session.engine.device
        buffer = device.buffer(64)
        device.handle.destroy()
        with pytest.raises(qdq_ep.errors.GpuFault), qdq_ep.gpu.implementations.Faults(device.implementation):
            device.write(buffer, np.zeros(64, np.uint8))
        gc.collect()
    """
    in_a_process(script, two_islands, tmp_path)


def test_a_device_that_is_lost_in_a_loop_never_gives_the_last_result_again(two_islands, tmp_path):
    script = """
        for _ in range(3):
            session.run(None, {"x": x})
        session.engine.device.handle.destroy()
        with pytest.warns(qdq_ep.FallbackWarning, match="lost"):
            np.testing.assert_equal(session.run(None, {"x": x[::-1].copy()}), [y[::-1] for y in expected])
    """
    in_a_process(script, two_islands, tmp_path)


def test_the_wait_gives_up_spinning_on_a_long_run(session, device, net, monkeypatch, assert_right):
    monkeypatch.setattr(device, "is_software", False)
    for rows in 3, 2_000_000:
        assert_right(session.run(None, {"x": (x := np.resize(net.normal(997, 4), (rows, 4)))}), x)

"""Loops of short runs, whose commands are finished ahead of time, and every way out of one."""

import gc
import time

import numpy as np
import pytest
from support import assert_identical, assert_on_gpu, in_a_process
from wgpu.backends.wgpu_native import GPUCommandEncoder, GPUQueue

import qdq_ep
from qdq_ep.gpu import next_run

LOOP = next_run._STREAK + 2


@pytest.fixture(autouse=True)
def every_run_is_short(device, monkeypatch):
    if not device.is_threaded or device.checks_bounds or device.implementation.records_on_submit:
        pytest.skip("this device never runs commands for nothing")
    monkeypatch.setattr(next_run, "_SHORT_SECONDS", 60)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(next_run.NextRun, "_has_paused", False)


@pytest.fixture
def unsubmitted(monkeypatch):
    """The command buffers that were finished, and have yet to run."""
    pending, finish, submit = set(), GPUCommandEncoder.finish, GPUQueue.submit

    def finishing(encoder):
        pending.add(commands := finish(encoder))
        return commands

    monkeypatch.setattr(GPUCommandEncoder, "finish", finishing)
    monkeypatch.setattr(GPUQueue, "submit", lambda queue, run: pending.difference_update(run) or submit(queue, run))
    return pending


def loop(session, feed):
    for _ in range(LOOP):
        session.run(None, feed)


def test_every_run_has_its_own_result_whatever_came_before(session, net, assert_right, patient, unsubmitted):
    for rows in 3, 5, 3000, 3:
        for count in range(LOOP + 3):
            x = net.normal(rows, 4)
            assert_right(session.run(None, {"x": x}), x)
            assert len(unsubmitted) == (count >= next_run._STREAK)


@pytest.mark.parametrize("end", [qdq_ep.InferenceSession.trim, qdq_ep.InferenceSession.close])
def test_freeing_memory_leaves_no_commands_to_hold_it(session, net, patient, unsubmitted, end):
    loop(session, net.feed)
    assert unsubmitted
    end(session)
    assert not unsubmitted


def test_nor_does_dropping_the_session(two_islands, net, unsubmitted, monkeypatch):
    session = qdq_ep.InferenceSession(two_islands, placement="all")
    with monkeypatch.context() as patched:
        patched.setattr(next_run.NextRun, "_has_paused", False)
        loop(session, net.feed)
        del session
        gc.collect()
        assert unsubmitted
    deadline = time.monotonic() + 30
    while unsubmitted and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not unsubmitted


def test_a_wasted_run_never_touches_the_callers_values(net, patient, unsubmitted):
    session = qdq_ep.InferenceSession(net.model(net.op("Neg", net.input(net.normal(64), name="x"))), placement="all")
    binding = session.io_binding()
    binding.bind_cpu_input("x", net.feed["x"])
    binding.bind_output(session.get_outputs()[0].name, "wgpu")
    loop(session, net.feed)
    for _ in range(LOOP):
        session.run_with_iobinding(binding)
        assert not unsubmitted
    loop(session, {"x": net.normal(64)})
    session.trim()
    assert_identical(binding.get_outputs()[0].numpy(), -net.feed["x"])


def test_a_bad_index_in_a_loop_is_its_own_runs_error_alone(net, patient, unsubmitted):
    table = net.normal(10, 4)
    gathered = net.op("Gather", table, net.input(np.arange(40) % 10, ["n"], "i"))
    session = qdq_ep.InferenceSession(net.model(net.op("Neg", net.op("Softmax", gathered)), gathered), placement="all")
    loop(session, net.feed)
    with pytest.raises(qdq_ep.InputError):
        session.run(None, {"i": np.arange(40)})
    assert_identical(session.run(None, {"i": np.arange(80) % 10})[1], table[np.arange(80) % 10])
    assert_on_gpu(session)
    assert not unsubmitted


@pytest.mark.parametrize("then", ["session.close()", "time.sleep(0.5)", "run(x)", "run(x[:2])"])
def test_a_device_that_is_lost_after_a_loop_aborts_nothing(two_islands, tmp_path, then):
    script = f"""
        import time
        from qdq_ep.gpu import next_run
        next_run._SHORT_SECONDS = 60
        def run(x):
            np.testing.assert_equal(session.run(None, {{"x": x}}), [y[: len(x)] for y in expected])
        while not session.engine.gpu_islands[0].runner._next_run._commands:
            run(x)
        session.engine.device.handle.destroy()
        {then}
    """
    in_a_process(script, two_islands, tmp_path)

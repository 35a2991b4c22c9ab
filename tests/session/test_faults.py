"""When the GPU fails, or the caller interrupts or forks, the result is right or the error is clear."""

import itertools
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import in_a_process, kernels

import qdq_ep
from qdq_ep import AdapterError, FallbackWarning, InferenceSession


@pytest.fixture(params=["shader", "memory"])
def fault(request, device, monkeypatch):
    """Real errors of the implementation. Returns a word of the reason."""
    if request.param == "shader":
        compile_all = device.compile

        def compile_broken(dispatches):
            return compile_all([SimpleNamespace(kernel=d.kernel, source=d.source + "fn broken( {") for d in dispatches])

        monkeypatch.setattr(device, "compile", compile_broken)
        return "[Ss]hader"
    buffer = device.buffer
    monkeypatch.setattr(device, "buffer", lambda nbytes, *usage: buffer(2**62 if nbytes > 1000 else nbytes, *usage))
    return "[Bb]uffer"


def test_failed_work_moves_to_the_cpu_with_one_warning(session, fault, net, assert_right):
    with pytest.warns(FallbackWarning, match=fault) as said:
        for x in (net.normal(500, 4), net.normal(600, 4)):
            assert_right(session.run(None, {"x": x}), x)
    assert [warning.filename for warning in said] == [__file__]
    assert {record.provider for record in session.explain()} == {"cpu"}
    assert session.explain()[0].reason.startswith("the GPU failed: ")


def test_without_fallback_a_failure_is_an_error(session, fault, net, monkeypatch, assert_right):
    x = net.normal(500, 4)
    session.disable_fallback()
    with pytest.raises(AdapterError, match=fault):
        session.run(None, {"x": x})
    monkeypatch.undo()
    assert_right(session.run(None, {"x": x}), x)
    assert kernels(session)


def test_a_lost_device(two_islands, tmp_path):
    script = """
        other = qdq_ep.InferenceSession(model, placement="all")
        value = qdq_ep.OrtValue.ortvalue_from_numpy(np.tile(x, (9, 1)), "wgpu")
        other.run(None, {"x": value})
        session.engine.device.handle.destroy()
        with pytest.warns(qdq_ep.FallbackWarning, match="lost") as said:
            for _ in range(2):
                np.testing.assert_equal(session.run(None, {"x": x}), expected)
        assert len(said) == 1 and "lost" in session.explain()[0].reason
        with pytest.raises(qdq_ep.AdapterError, match="cannot be read back"):
            other.run(None, {"x": value})
        session.close()
        later = qdq_ep.InferenceSession(model, placement="all")
        np.testing.assert_equal(later.run(None, {"x": x}), expected)
        assert later.explain()[0].provider == "wgpu"
    """
    in_a_process(script, two_islands, tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_use_after_fork_is_an_error_and_the_parent_goes_on(two_islands, tmp_path):
    script = """
        value = qdq_ep.OrtValue.ortvalue_from_numpy(x, "wgpu")
        uses = [
            lambda: session.run(None, {"x": x}),
            lambda: session.run_async(None, {"x": x}, print, None),
            lambda: qdq_ep.InferenceSession(model),
            value.numpy,
            session.trim,
            session.close,
        ]
        if os.fork() == 0:
            try:
                for use in uses:
                    with pytest.raises(qdq_ep.AdapterError, match="'spawn'"):
                        use()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.wait()[1] == 0
        np.testing.assert_equal(session.run(None, {"x": x}), expected)
    """
    in_a_process(script, two_islands, tmp_path)


def interrupted(run, call):
    """Runs with Ctrl-C at the start of the package's `call`th function call. Returns whether it came to that."""
    calls, package = itertools.count(), str(Path(qdq_ep.__file__).parent)

    def trace(frame, event, argument):
        is_a_call = frame.f_code.co_name != "<genexpr>"  # one that is being collected would swallow the exception
        if is_a_call and frame.f_code.co_filename.startswith(package) and next(calls) == call:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_anywhere_in_a_run_leaves_the_session_usable(session, net, assert_right):
    session.run(None, net.feed)
    for call in itertools.count():
        x = net.normal(3, 4)
        if not interrupted(lambda: session.run(None, net.feed), call):
            break
        assert_right(session.run(None, {"x": x}), x)
        assert kernels(session)
    assert call > 20


def test_ctrl_c_waits_until_the_gpu_is_done(session, device, net, monkeypatch, assert_right):
    (work := device.queue.on_submitted_work_done_async()).sync_wait()
    wait, waited = type(work).sync_wait, []

    def wait_through_ctrl_c(promise):
        signal.raise_signal(signal.SIGINT)
        waited.append(wait(promise))

    session.run(None, net.feed)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(type(work), "sync_wait", wait_through_ctrl_c)
            session.run(None, net.feed)
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert waited
    assert_right(session.run(None, net.feed), net.feed["x"])
    assert kernels(session)


def test_ctrl_c_in_a_first_run_leaves_the_session_usable(two_islands, net, assert_right):
    for call in itertools.count(step=97):
        session = InferenceSession(two_islands, placement="all")
        if not interrupted(lambda: session.run(None, net.feed), call):  # noqa: B023
            break
        assert_right(session.run(None, net.feed), net.feed["x"])
        assert kernels(session)
    assert call > 200

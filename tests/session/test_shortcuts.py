"""Calls that go straight to onnxruntime give what the engine would."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, load_from_string
from support import assert_identical, assert_on_gpu, oracle

import qdq_ep
from qdq_ep.gpu.adapters import Adapter
from qdq_ep.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::qdq_ep.FallbackWarning")


@pytest.fixture
def long_ways(monkeypatch):
    """Has an entry for each call that went through an engine."""
    calls, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: calls.append(1) or run(*given))
    return calls


@pytest.fixture(params=["software", "given back"])
def opened(request, monkeypatch):
    """Opens a small model that `auto` leaves on the CPU for either reason, and settles it."""
    monkeypatch.setattr(Adapter, "is_software", request.param == "software")

    def settled(model, feed):
        session = qdq_ep.InferenceSession(model)
        for _ in range(2):
            session.run(None, feed)
        return session

    return settled


@pytest.fixture
def model(net):
    x = net.input(net.normal(3, 4), ["n", 4], "x")
    return net.model(net.op("Relu", x), net.op("Neg", x))


def test_similar_calls_skip_the_engine(model, net, opened, long_ways):
    session = opened(model, net.feed)
    explained = session.explain()
    long_ways.clear()
    for rows, run_options in (3, None), (4, onnxruntime.RunOptions()):
        feed = {"x": net.normal(rows, 8)[:, ::2]}
        for ours, expected in zip(session.run(None, feed, run_options), oracle(model, feed), strict=True):
            assert_identical(ours, expected)
    assert long_ways == []
    assert session.explain() == explained


def test_outputs_come_as_they_were_asked_for(model, net, opened, long_ways):
    session, (relu, negated) = opened(model, net.feed), oracle(model, net.feed)
    first, second = (output.name for output in session.get_outputs())
    asked = [([second, first], [negated, relu]), ([second], [negated]), ([first, first], [relu, relu])]
    for _ in range(3):
        long_ways.clear()
        for names, expected in asked:
            np.testing.assert_array_equal(session.run(names, net.feed), expected)
    assert long_ways == []


def test_other_spellings_of_a_feed_are_still_converted(model, net, opened):
    session, x = opened(model, net.feed), net.feed["x"]
    for given in [x.astype(">f4"), x.tolist(), onnxruntime.OrtValue.ortvalue_from_numpy(x), x[:0]] * 3:
        expected = -x[:0] if getattr(given, "size", 1) == 0 else -x
        assert_identical(session.run(None, {"x": given})[1], expected)


def test_bad_calls_keep_their_errors(model, net, opened):
    session, stop = opened(model, net.feed), onnxruntime.RunOptions()
    stop.terminate = True
    for message, *call in [
        (r"has shape \[3, 3\], but the model takes \[n, 4\]", None, {"x": net.normal(3, 3)}),
        ("has type float64", None, {"x": np.zeros((3, 4))}),
        ("has no input 'y'", None, net.feed | {"y": net.feed["x"]}),
        ("terminate", None, net.feed, stop),
    ]:
        with pytest.raises(qdq_ep.InputError, match=message):
            session.run(*call)
    session.close()
    with pytest.raises(qdq_ep.ClosedError):
        session.run(None, net.feed)


def test_an_output_that_is_an_input_is_still_a_copy(net, opened):
    x = net.input(net.normal(4))
    session = opened(net.model(net.op("Neg", x), x), net.feed)
    assert not np.shares_memory(session.run(None, net.feed)[1], net.feed[x])


def test_a_fed_initializer_counts(net, opened):
    total = net.op("Add", net.input(net.normal(4), name="x"), net.constant(np.ones(4, np.float32), "w"))
    proto = load_from_string(net.model(total))
    proto.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4]))
    session, x = opened(proto, net.feed), net.feed["x"]
    for _ in range(3):
        assert_identical(session.run(None, {"x": x, "w": x})[0], x + x)
        assert_identical(session.run(None, {"x": x})[0], x + 1)


def test_a_branch_on_the_cpu_does_not_keep_the_other_off_the_gpu(net):
    x, flag = net.input(net.normal(1, 4, 2, 2)), net.input(np.array(True))
    model = net.model(net.choose(flag, lambda: net.op("LRN", x, size=3), lambda: net.qdq(x)))
    session = qdq_ep.InferenceSession(model, placement="all")
    for value in True, True, True, False:
        session.run(None, net.feed | {flag: np.array(value)})
    assert_on_gpu(session)


def test_the_same_call_on_the_gpu_skips_the_engine_until_anything_else_runs(model, net, long_ways):
    session = qdq_ep.InferenceSession(model, placement="all")
    second = [session.get_outputs()[1].name]
    calls = [(3, None, 1), (3, None, 1), (3, None, 0), (3, second, 1), (3, second, 1), (3, second, 0), (4, second, 1)]
    for rows, names, engine_runs in calls:
        feed = {"x": net.normal(rows, 8)[:, ::2]}
        long_ways.clear()
        assert_identical(session.run(names, feed)[-1], -feed["x"])
        assert len(long_ways) == engine_runs
        assert_on_gpu(session)


def test_a_repeated_call_still_heeds_values_that_shape_it(net):
    x, shape = net.input(net.normal(12), name="x"), net.input(np.int64([3, 4]), name="shape")
    model = net.model(net.op("Softmax", net.op("Reshape", x, shape)))
    session = qdq_ep.InferenceSession(model, placement="all")
    for sizes in [3, 4], [3, 4], [3, 4], [2, 6]:
        assert session.run(None, net.feed | {"shape": np.int64(sizes)})[0].shape == tuple(sizes)


def test_a_repeated_call_still_heeds_terminate_and_close(model, net):
    session, options = qdq_ep.InferenceSession(model, placement="all"), onnxruntime.RunOptions()
    for _ in range(3):
        session.run(None, net.feed, options)
    options.terminate = True
    with pytest.raises(qdq_ep.InputError, match="terminate"):
        session.run(None, net.feed, options)
    session.close()
    with pytest.raises(qdq_ep.ClosedError):
        session.run(None, net.feed)

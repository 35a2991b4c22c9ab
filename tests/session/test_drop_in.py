"""onnxruntime's API, compared with onnxruntime's own answers where it has them."""

import gc
import json
import queue
from pathlib import Path

import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import assert_identical, f32, kernels, weight_bytes

import qdq_ep
from qdq_ep import InferenceSession, InputError
from qdq_ep.errors import ClosedError
from qdq_ep.gpu.adapters import Adapter

WGPU, CPU = "WgpuExecutionProvider", "CPUExecutionProvider"


def test_outputs_come_by_name_in_the_order_asked_for(session, net, assert_right):
    assert_right(session.run(["flipped", "codes"], net.feed)[::-1], net.feed["x"])
    assert_right(session.run(output_names=[], input_feed=net.feed, run_options=qdq_ep.RunOptions()), net.feed["x"])
    assert kernels(session)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_inputs_outputs_and_metadata_are_described_as_onnxruntime_does(net, ir_version):
    x = net.input(net.normal(1, 2, 3), ["batch", None, 3], "x")
    scale = net.input(f32(0.5), name=net.constant(f32(0.5), "scale"))
    codes = net.op("QuantizeLinear", x, scale)
    model = onnx.load_from_string(net.model(net.op("Shape", x), net.op("SequenceConstruct", x)))
    model.graph.output.append(helper.make_tensor_value_info(codes, TensorProto.UINT8, ["batch", "rows", "columns"]))
    model.ir_version, model.producer_name, model.doc_string, model.domain = ir_version, "maker", "notes", "org.example"
    helper.set_model_props(model, {"labels": "cat, dog"})
    ours, theirs = (cls(model.SerializeToString()) for cls in (opened_on_the_gpu, onnxruntime.InferenceSession))
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        described = [[(arg.name, arg.type, arg.shape) for arg in getattr(s, getter)()] for s in (ours, theirs)]
        assert described[0] == described[1]
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def opened_on_the_gpu(model, *arguments, **keywords):
    return InferenceSession(model, *arguments, placement="all", **keywords)


def test_a_classifier_that_ends_in_maps(net):
    scores = net.op("ZipMap", net.activations(2, 2), domain="ai.onnx.ml", classlabels_strings=["cat", "dog"])
    model = onnx.load_from_string(net.model())
    by_label = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model.graph.output.append(helper.make_value_info(scores, helper.make_sequence_type_proto(by_label)))
    ours, theirs = opened_on_the_gpu(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert ours.run(None, net.feed) == theirs.run(None, net.feed)
    assert ours.get_outputs()[0].type == theirs.get_outputs()[0].type
    assert kernels(ours)


@pytest.mark.parametrize(
    "arguments",
    [
        (None,),
        ([CPU],),
        (("CUDAExecutionProvider", CPU),),
        ([("CUDAExecutionProvider", {"device_id": 0})],),
        (["CUDAExecutionProvider", CPU], [{"device_id": 0}, {}]),
        ([WGPU, CPU], None),
    ],
)
def test_provider_lists_leave_the_gpu_in_use(two_islands, monkeypatch, arguments):
    monkeypatch.setattr(Adapter, "is_software", False)
    session = InferenceSession(two_islands, None, *arguments)
    assert session.get_providers() == [WGPU, CPU]
    assert session.get_provider_options()[WGPU]["placement"] == "auto"
    assert session.explain()[0].provider == "wgpu"


def test_our_provider_takes_placement_and_adapter_as_options(two_islands, net):
    assert qdq_ep.get_available_providers() == [WGPU, *onnxruntime.get_available_providers()]
    session = InferenceSession(two_islands, providers=[WGPU], provider_options=[{"placement": "qdq"}])
    session.run(None, net.feed)
    lone = len(kernels(session))
    session.set_providers([(WGPU, {"placement": "all"})])
    session.run(None, net.feed)
    assert len(kernels(session)) == 1 < lone
    with pytest.raises(qdq_ep.AdapterError, match="no adapter matches '99'"):
        InferenceSession(two_islands, providers=[(WGPU, {"adapter": "99"})])
    with pytest.warns(UserWarning, match="unknown provider 'CpuProvider'"):
        opened_on_the_gpu(two_islands, providers=["CpuProvider"])


def test_the_class_can_stand_in_onnxruntimes_place(two_islands, net, monkeypatch, assert_right):
    with monkeypatch.context() as patched:
        patched.setattr(onnxruntime, "InferenceSession", opened_on_the_gpu)
        session = onnxruntime.InferenceSession(two_islands)
    assert_right(session.run(None, net.feed), net.feed["x"])
    assert kernels(session)


def test_options_reach_the_cpu_islands(two_islands, net):
    options = qdq_ep.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 3, 4
    session = opened_on_the_gpu(two_islands, options, [(CPU, {})], disabled_optimizers=["ConstantFolding"])
    (island,) = session.engine.cpu_islands.opened
    assert island.sessions[0].get_session_options().intra_op_num_threads == 3
    assert session.get_session_options() is options


@pytest.mark.parametrize("op_type", ["QuantizeLinear", "LpNormalization"])
def test_the_terminate_flag_stops_either_kind_of_island(net, op_type):
    y = net.op(op_type, net.input(net.normal(3)), *[f32(1)] * (op_type == "QuantizeLinear"))
    options = qdq_ep.RunOptions()
    options.terminate, options.log_severity_level = True, 4
    with pytest.raises(qdq_ep.QdqError, match="terminate flag"):
        opened_on_the_gpu(net.model(y)).run(None, net.feed, options)


def test_the_saved_optimized_model_is_the_whole_model(two_islands, net, tmp_path, assert_right):
    options = qdq_ep.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    opened_on_the_gpu(two_islands, options).run(None, net.feed)
    saved = onnx.load(options.optimized_model_filepath).graph
    assert [info.name for info in [*saved.input, *saved.output]] == ["x", "codes", "flipped"]


def test_profiling_gives_one_trace_of_every_island(net, tmp_path):
    y = net.op("BitwiseNot", net.q(net.dq(net.op("BitwiseNot", net.input(net.codes(4)), name="first"))), name="last")
    options = qdq_ep.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = opened_on_the_gpu(net.model(y), options)
    session.run(None, net.feed)
    assert session.get_profiling_start_time_ns() > 0
    path = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [path]
    nodes = [event for event in json.loads(path.read_text()) if event["name"].endswith("_kernel_time")]
    assert sorted(event["args"]["provider"] for event in nodes) == [CPU, CPU, WGPU]
    assert {"first_kernel_time", "last_kernel_time"} < {event["name"] for event in nodes}
    assert session.end_profiling() == ""


def test_run_async_reports_results_and_errors(session, net, assert_right):
    calls, feeds = queue.Queue(), [{"x": net.normal(rows, 4)} for rows in range(1, 9)]
    for feed in feeds:
        session.run_async(None, feed, lambda *arguments: calls.put(arguments), feed["x"])
    for _ in feeds:
        outputs, x, error = calls.get(timeout=120)
        assert error == ""
        assert_right(outputs, x)
    session.run_async(None, {}, lambda *arguments: calls.put(arguments), "tag")
    assert calls.get(timeout=120) == ([], "tag", "the feed lacks input 'x'")


def test_outputs_belong_to_the_caller(net):
    x = net.input(net.normal(4), name="x")
    outputs = [net.q(x), x, net.constant(f32([1, 2])), net.op("Neg", f32([3])), net.op("Shape", net.qdq(x))]
    session = opened_on_the_gpu(net.model(*outputs))
    first = session.run(None, net.feed)
    kept = [array.copy() for array in first]
    for array in session.run(None, net.feed) + session.run(None, {"x": net.normal(4)}):
        array[...] = 0
    for results in (first, session.run(None, net.feed)):
        for ours, expected in zip(results, kept):
            assert_identical(ours, expected)


def test_trim_keeps_the_weights_and_close_frees_everything(two_islands, device, net, assert_right):
    gc.collect()
    before, x = device.allocated_bytes, net.normal(50_000, 4)
    with opened_on_the_gpu(two_islands) as session:
        outputs = session.run(None, {"x": x})
        (island,) = session.engine.gpu_islands
        weights = weight_bytes(island)
        assert device.allocated_bytes - before > x.nbytes
        session.trim()
        assert 0 < weights == weight_bytes(island) <= device.allocated_bytes - before < 4096
        del island
        assert_right(session.run(None, {"x": x}), x)
    assert device.allocated_bytes == before
    assert_right(outputs, x)
    assert session.explain()[0].kernel
    session.close()
    for use in (lambda: session.run(None, net.feed), lambda: session.run_async(None, net.feed, print, None)):
        with pytest.raises(ClosedError):
            use()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"placement": "gpu"}, "placement is 'gpu', not one of"),
        ({"providers": CPU}, "providers is a list"),
        ({"providers": [7]}, "a provider is a name"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "differ in length"),
        ({"providers": [(WGPU, {"speed": 1})]}, "no option 'speed'"),
    ],
)
def test_bad_arguments(two_islands, keywords, message):
    with pytest.raises(InputError, match=message):
        InferenceSession(two_islands, **keywords)

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from support import Net, assert_on_gpu, check, f32

from qdq_ep import AdapterError, InputError, backend
from qdq_ep.cpu.ort import OrtSession, literal_options


def arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def failure(case, prepare):
    try:
        run = prepare(case.model)
        for inputs, expected in case.data_sets:
            Runner.assert_similar_outputs(arrays(expected), run(arrays(inputs)), case.rtol, case.atol)
    except Exception as error:
        return error
    return None


def ours(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return backend.prepare(model, placement="all", sess_options=options).run


def theirs(model):
    """onnxruntime at its best: with narrow types passed for it, and an IR version that it accepts."""
    older = onnx.ModelProto()
    older.CopyFrom(model)
    older.ir_version = min(model.ir_version, 10)
    session = OrtSession(older, literal_options(1))
    names = [info.name for info in model.graph.input]
    return lambda inputs: session.run(
        {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in zip(names, inputs)}
    )


def test_onnxs_node_suite_passes_wherever_onnxruntime_passes():
    with warnings.catch_warnings(action="ignore"):
        # Bernoulli's cases expect one random draw, so either side passes them only by chance.
        cases = [case for case in collect_testcases() if "bernoulli" not in case.name]
        failures = {case.name: error for case in cases if (error := failure(case, ours))}
        regressions = {c.name: failures[c.name] for c in cases if c.name in failures and not failure(c, theirs)}
    # onnxruntime passes this one by dropping the float16 roundings that its graph spells out.
    rounded = next(case for case in cases if case.name == "test_attention_4d_causal_fp16_expanded")
    check(rounded.model, dict(zip((x.name for x in rounded.model.graph.input), rounded.data_sets[0][0])))
    regressions.pop(rounded.name, None)
    assert regressions == {}
    assert len(cases) - len(failures) > 1500


def test_inputs_are_a_list_a_dict_or_an_array_and_outputs_have_names():
    net = Net()
    codes = net.q(net.input(f32([0.1, -0.2]), name="x"))
    prepared = backend.prepare(onnx.load_from_string(net.model(codes)), placement="all")
    for inputs in ([net.feed["x"]], net.feed, net.feed["x"]):
        outputs = prepared.run(inputs)
        assert outputs[0].tolist() == outputs[codes].tolist() == [130, 124]
    assert_on_gpu(prepared.session)
    with pytest.raises(InputError, match="2 inputs were given"):
        prepared.run([net.feed["x"]] * 2)
    with pytest.raises(AdapterError, match="CUDA"):
        backend.prepare(net.model(codes), "CUDA")


def test_run_node():
    node = helper.make_node("DequantizeLinear", ["x", "scale"], ["y"])
    (y,) = backend.run_node(node, [np.array([1, -2], np.int8), f32(0.5)], placement="all")
    assert y.tolist() == [0.5, -1]
    (y,) = backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [f32([1, 5]), f32(2)], placement="all")
    assert y.tolist() == [1, 2]

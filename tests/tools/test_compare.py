import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import Net, oracle

import qdq_ep
from qdq_ep import demo
from qdq_ep.compiler.kernel import Kernel


@pytest.fixture
def faulty_int8_quantize(monkeypatch):
    """Element 9 of each lone QuantizeLinear to int8 comes out one step off."""
    render = Kernel.render

    def planted(kernel, context):
        source = render(kernel, context)
        if "-128.0, 127.0" not in source:
            return source
        return source.replace("encode(result(0u, col0))", "encode(result(0u, col0) + vec4i(0, i32(col0 == 8u), 0, 0))")

    monkeypatch.setattr(Kernel, "render", planted)


def chain():
    net = Net()
    x = net.op("LpNormalization", net.qdq(net.input(net.normal(64) / 8, name="x"), 0.01), axis=0)
    x = net.op("Cast", net.q(x, 0.25, np.int8(3), name="victim"), to=onnx.TensorProto.DOUBLE)
    return net.model(net.qdq(net.op("Cast", x, to=onnx.TensorProto.FLOAT), 1.0)), net.feed


def test_a_sound_model_passes_and_has_no_case():
    result = qdq_ep.compare(*chain())
    assert result.passed and result.failing_case is None
    assert "victim" in [check.node for check in result.checks]
    assert all(row.ours.sqnr == np.inf for row in result.drift)


def test_one_step_on_one_element_fails_at_that_node(faulty_int8_quantize):
    result = qdq_ep.compare(*chain())
    assert not result.passed
    (failed,) = [check for check in result.checks if not check.passed]
    assert failed is result.checks[0]
    assert (failed.node, failed.failures, failed.largest) == ("victim", 1, 1)
    bad = failed.first_bad
    assert (bad.index, bad.scale, bad.zero_point) == ((9,), 0.25, 3)
    assert bad.ours - 1 == bad.expected == np.rint(bad.input / 0.25) + 3


def test_the_saved_case_fails_alone(faulty_int8_quantize, command, saved, tmp_path):
    case = tmp_path / "case"
    outcome = command("compare", saved(chain()[0]), "--save-case", case)
    assert outcome.code == 1
    assert "first at victim" in outcome.out and "scale 0.25, zero point 3" in outcome.out

    assert [node.name for node in onnx.load(case / "model.onnx").graph.node] == ["victim"]
    given, expected = (onnx.load_tensor(case / "test_data_set_0" / f"{kind}_0.pb") for kind in ("input", "output"))
    (literal,) = oracle(case / "model.onnx", {given.name: numpy_helper.to_array(given)})
    np.testing.assert_array_equal(numpy_helper.to_array(expected), literal)
    again = command("compare", case / "model.onnx", "--inputs", case / "test_data_set_0", "--json")
    assert again.code == 1 and json.loads(again.out)["checks"][0]["first_bad"]["index"] == [9]


def test_drift_shows_when_onnxruntime_changes_the_result():
    """It merges two Q/DQ pairs of different scales into one."""
    net = Net()
    x = net.op("Abs", net.input(net.normal(256)))
    result = qdq_ep.compare(net.model(net.op("Neg", net.qdq(net.qdq(x, 0.3), 0.02))), net.feed)
    (output,) = [row for row in result.drift if row.is_output]
    assert result.passed and output.ours.differing == 0
    assert output.onnxruntime.differing > 0.5 and output.onnxruntime.sqnr < 40


def test_a_model_that_onnxruntime_cannot_run_is_still_judged():
    net = Net(opset=23)
    zero = np.zeros((), ml_dtypes.float4_e2m1fn)
    result = qdq_ep.compare(net.model(net.q(net.input(net.normal(32)), 0.5, zero, name="narrow")), net.feed)
    assert result.passed and result.checks
    assert result.by_reference == ["narrow"] and result.onnxruntime_error
    assert [(row.ours.differing, row.onnxruntime) for row in result.drift] == [(0, None)]


def test_empty_and_rank_zero_tensors(command, saved):
    net = Net()
    model = net.model(net.qdq(net.input(net.normal(0, 4))), net.qdq(net.input(net.normal())))
    for tool in ("run", "explain", "compare", "profile"):
        assert command(tool, saved(model), "--placement", "all").code == 0


def test_the_demo_reads_digits_and_passes(command):
    outcome = command("demo", "--json")
    result = json.loads(outcome.out)
    assert outcome.code == 0 and result["comparison"]["passed"] and result["comparison"]["checks"]
    assert result["labels"] == np.load(demo.IMAGES_PATH)["label"].tolist()
    assert np.mean(np.equal(result["predictions"], result["labels"])) > 0.95
    assert {node["provider"] for node in result["explanation"]["nodes"]} == {"wgpu", "folded"}
    printed = command("demo").out
    assert all(words in printed for words in ("read as", "on the GPU in 1 island", "PASSED"))

"""Other projects' cases: a WebGPU kernel package's, onnx's node tests, and faults reported against other runtimes."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support import assert_identical, assert_on_gpu, check, check_exact

import qdq_ep
from qdq_ep.tools.compare.verdict import distance, verify
from qdq_ep.tools.kernels.cases import read_cases

NODE_TEST_OPS = """QuantizeLinear DequantizeLinear BatchNormalization DynamicQuantizeLinear MatMulInteger ConvInteger
    QLinearConv QLinearMatMul""".split()
FAULT_CASES = """batchnorm_rank2_float16 batchnorm_spatial0 binary_ties_shared_operand blocked_int4_odd_sizes
    conv_bias_scale_and_range conv_relu_zero_point double_qdq int32_bias_one_element_scale overridable_initializer
    q_float16_rounding q_saturation q_ties_to_even""".split()


@pytest.mark.parametrize("index", range(61))
def test_dequantize_linear_fixture(shared, index):
    cases = read_cases(shared / "dequantize_linear.test.json")
    assert len(cases) == 61
    model, feed = cases[index].build()
    largest = 4 * feed["x"].size
    session = qdq_ep.InferenceSession(model, placement="all")
    if largest >= session.engine.device.target.buffer_bytes:
        session.run(None, feed)
        assert "larger than the adapter can" in session.explain()[0].reason
        return
    (ours,), (listed,) = check_exact(model, feed).run(None, feed), cases[index].expected()
    if listed is not None:
        tolerance = cases[index].spec["outputs"]["y"].get("tolerance", 0)
        # Four cases list 2e-40 for 2 * float32(1e-40). It parses to the float32 beside the product, which the
        # oracle gives and `check_exact` has just required.
        spelling = np.where(np.abs(listed) < np.finfo(np.float32).smallest_normal, 2.0**-149, 0)
        assert (np.abs(ours.astype(np.float64) - listed) <= tolerance + spelling).all()


@functools.cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.xdist_group("node tests")
@pytest.mark.parametrize("op_type", NODE_TEST_OPS)
def test_onnx_node_tests(op_type):
    cases = [case for case in node_tests() if case.model.graph.node[0].op_type == op_type]
    assert cases
    for case in cases:
        session = qdq_ep.InferenceSession(case.model, placement="all")
        for inputs, outputs in case.data_sets:
            results = session.run(None, {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs)})
            for ours, expected in zip(results, map(as_array, outputs), strict=True):
                if op_type == "BatchNormalization":
                    np.testing.assert_allclose(ours, expected, case.rtol, case.atol)
                else:
                    assert_identical(ours, expected)
        if "training" in case.name:
            assert "training mode" in session.explain()[0].reason
        else:
            assert_on_gpu(session)


def read_tensors(folder, prefix):
    return {t.name: numpy_helper.to_array(t) for t in map(onnx.load_tensor, sorted(folder.glob(f"{prefix}_*.pb")))}


@pytest.mark.parametrize("placement", ["all", "qdq"])
@pytest.mark.parametrize("name", FAULT_CASES)
def test_fault_of_another_runtime(shared, name, placement):
    session = qdq_ep.InferenceSession(shared / "cases" / name / "model.onnx", placement=placement)
    data_sets = sorted((shared / "cases" / name).glob("test_data_set_*"))
    assert data_sets
    for folder in data_sets:
        feed, expected = read_tensors(folder, "input"), read_tensors(folder, "output")
        for ours, wanted in zip(session.run(list(expected), feed), expected.values()):
            if name.startswith("batchnorm"):
                assert np.isfinite(ours).all() and ours.dtype == wanted.dtype
                np.testing.assert_allclose(ours, wanted, rtol=0, atol=2 * np.spacing(np.abs(wanted).max()))
            elif name.startswith("conv"):
                assert distance(ours, wanted).max() <= 1
            else:
                assert_identical(ours, wanted)
        assert verify(session.engine_for(feed), feed).passed
        on_cpu = {record.op_type for record in session.explain() if record.provider == "cpu"}
        assert on_cpu <= (set() if placement == "all" else {"Add", "Sub", "Mul", "Conv", "Gemm", "MatMul", "Relu"})


REPORTS = {
    "nbits_float16_partial_sums": 2e-3, "nbits_float_zero_point": 1e-5,
    "gather_block_uint8_odd_blocks": 0, "merged_decoder_if": 1e-5, "clip_between_q_and_dq": 0,
    "conv_transpose_input_axis": 1, "uint16_conv_relu": 1, "matmul_integer_row_zero_points": 0,
}  # fmt: skip


@pytest.mark.parametrize(("name", "tolerance"), REPORTS.items())
def test_public_report(shared, name, tolerance):
    """A whole tolerance counts steps. Another is relative to the largest result."""
    session = qdq_ep.InferenceSession(shared / "reports" / name / "model.onnx", placement="all")
    data_sets = sorted((shared / "reports" / name).glob("test_data_set_*"))
    assert data_sets
    for folder in data_sets:
        feed, expected = read_tensors(folder, "input"), read_tensors(folder, "output")
        for ours, wanted in zip(session.run(list(expected), feed), expected.values()):
            if isinstance(tolerance, int):
                assert ours.shape == wanted.shape and distance(ours, wanted).max(initial=0) <= tolerance
            else:
                np.testing.assert_allclose(ours, wanted, rtol=0, atol=tolerance * float(np.abs(wanted).max()))
        assert qdq_ep.compare(session, folder).passed
        assert_on_gpu(session)


def test_report_on_g_idx(shared):
    """Its stored output is onnxruntime's, which ignores the zero points. So only the model without them gives it."""
    folder = shared / "reports" / "nbits_g_idx"
    feed, expected = (read_tensors(folder / "test_data_set_0", kind) for kind in ("input", "output"))
    model = onnx.load(folder / "model.onnx")
    check(model.SerializeToString(), feed)
    model.graph.node[0].input[3] = ""
    (ours,) = check(model.SerializeToString(), feed).run(None, feed)
    np.testing.assert_allclose(ours, expected["y"], rtol=0, atol=1e-5 * np.abs(expected["y"]).max())

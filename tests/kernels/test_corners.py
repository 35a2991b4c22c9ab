"""Unusual attributes, shapes and values of ops that are right in the usual case."""

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, check, check_exact, f32, kernels, oracle

import qdq_ep

MS = "com.microsoft"
u8, NAN, INFINITY = np.uint8, np.nan, np.inf
HUGE = f32([-3.4e38, -1e36, -1e20, -1000, -90, -20, 20, 1e20, 3.4e38])


def floats(net, values):
    """Any values, beside quantized work so that what reads them is claimed."""
    return net.op("Mul", net.input(f32(values)), net.dq(net.input(u8(1)), 1, None))


def run(net, *outputs):
    session = qdq_ep.InferenceSession(net.model(*outputs), placement="all")
    return session, session.run(None, net.feed)


def assert_declined(net, y, reason):
    session, (ours,) = run(net, y)
    assert_identical(ours, oracle(net.model(y), net.feed)[0])
    assert any(reason in (record.reason or "") for record in session.explain())


@pytest.mark.parametrize("rows", [1, 4, 5])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("varying", ["columns", "row of columns", "rows"])
def test_the_shapes_of_its_scales_decide_which_is_which(rows, swapped, varying):
    net = Net()
    shape = {"columns": 4, "row of columns": (1, 4), "rows": (rows, 1)}[varying]
    scales = [net.input(f32(0.1)), f32(net.rng.uniform(0.01, 0.04, shape))][:: -1 if swapped else 1]
    operands = net.input(net.codes((rows, 8))), net.codes((8, 4))
    bias = net.normal(4) if varying == "columns" else None
    check(net.model(net.op("MatMulIntegerToFloat", *operands, *scales, u8(128), u8(128), bias, domain=MS)), net.feed)


def test_a_bias_that_onnxruntime_would_scale_is_left_to_it():
    net = Net()
    operands = net.input(net.codes((3, 8))), net.codes((8, 4)), f32([[1], [2], [3]]), f32(0.01)
    assert_declined(net, net.op("MatMulIntegerToFloat", *operands, None, None, net.normal(4), domain=MS), "its bias")


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [{}, {"axis": 1}])
def test_the_axis_of_qlinear_softmax(opset, axis):
    net = Net()
    inputs = net.input(net.codes((2, 3, 4))), f32(0.02), u8(128), f32(1 / 256), u8(0)
    check(net.model(net.op("QLinearSoftmax", *inputs, opset=opset, domain=MS, **axis)), net.feed)


def test_a_contrib_op_without_its_required_attribute_is_an_error_of_the_model():
    net = Net()
    y = net.op("QLinearSoftmax", net.input(net.codes((2, 3))), f32(0.02), u8(128), f32(1 / 256), u8(0), domain=MS)
    with pytest.raises(qdq_ep.ModelError, match="opset"):
        run(net, y)


@pytest.mark.parametrize("result", [(f32(0.1),), (None, u8(3))])
def test_qgemm_with_half_of_its_results_parameters(result):
    net = Net()
    inputs = net.input(net.codes((3, 8))), f32(0.02), u8(128), net.codes((8, 4)), f32(0.01), u8(128), None
    assert_declined(net, net.op("QGemm", *inputs, *result, domain=MS), "only one of y_scale and y_zero_point")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("height", [1.19, 1.5])
def test_a_resize_that_keeps_some_or_all_sizes(mode, height):
    net = Net()
    x = net.activations(1, 2, 5, 5)
    model = net.model(net.op("Resize", x, None, f32([1, 1, height, 1.19]), mode=mode, nearest_mode="floor"))
    (check_exact if height == 1.19 else check)(model, net.feed)


@pytest.mark.parametrize("pooled", ["uint8", "int8", "dequantized", "float"])
def test_a_window_wholly_in_the_padding(pooled):
    net, window = Net(), {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}
    x = net.activations(1, 2, 2)
    x = {"uint8": net.q(x), "int8": net.q(x, 0.1, np.int8(3)), "dequantized": x, "float": net.op("Neg", x)}[pooled]
    assert_declined(net, net.op("MaxPool", x, **window), "wholly in the padding")


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("FastGelu", {"domain": MS}), ("QuickGelu", {"domain": MS})],
)
def test_gelu_of_huge_values(op_type, attributes):
    net = Net()
    session, (y,) = run(net, net.op(op_type, floats(net, HUGE), **attributes))
    assert_on_gpu(session)
    np.testing.assert_allclose(y, np.maximum(HUGE, 0), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("op_type", ["Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Erf", "Softmax"])
def test_functions_of_nan_and_infinity(op_type):
    net = Net()
    check(net.model(net.op(op_type, floats(net, [NAN, INFINITY, -INFINITY, 0, -1, *HUGE]))), net.feed)


@pytest.mark.parametrize("size", [4, 7, 5000, 200_000])
@pytest.mark.parametrize("place", [0, 1, -1])
def test_the_dynamic_range_ignores_nan(size, place):
    net, x = Net(), f32(np.resize([1, 0, -2, 3], size + 4))
    x[place] = np.copysign(NAN, place)
    model = net.model(*net.op("DynamicQuantizeLinear", net.input(x), outputs=3))
    codes, scale, zero = check_exact(model, net.feed).run(None, net.feed)
    assert (codes[place], codes[2], codes[3], scale, zero) == (0, 0, 255, f32(5) / 255, 102)


MAXIMA = {
    "rows": ("ReduceMax", [[3]], {}),
    "columns": ("ReduceMax", [[1, 2]], {}),
    "global pool": ("GlobalMaxPool", [], {}),
    "pool": ("MaxPool", [], {"kernel_shape": [3, 9]}),
}


@pytest.mark.parametrize("case", MAXIMA)
@pytest.mark.parametrize("place", [0, 4, 26])
def test_a_maximum_propagates_nan_and_keeps_minus_infinity(case, place):
    net, (op_type, inputs, attributes) = Net(), MAXIMA[case]
    x = net.normal(3, 2, 3, 9)
    x[0].flat[place], x[1] = NAN, -INFINITY
    model = net.model(net.op(op_type, floats(net, x), *inputs, **attributes))
    axes = tuple(inputs[0]) if inputs else (2, 3)
    assert_identical(check_exact(model, net.feed).run(None, net.feed)[0], x.max(axes, keepdims=True))


@pytest.mark.parametrize("blocked", ["DequantizeLinear", "QuantizeLinear"])
def test_one_block_is_no_table(blocked):
    net, block = Net(), {"axis": 1, "block_size": 8}
    codes, scale, zero = net.input(net.codes((1, 8))), [[0.05]], u8([[128]])
    x = net.dq(codes, scale, zero, **block) if blocked == "DequantizeLinear" else net.dq(codes)
    y = net.op("Sigmoid", x)
    check(net.model(net.q(y, scale, zero, **block) if blocked == "QuantizeLinear" else net.q(y)), net.feed)


def test_a_bias_of_one_element_is_no_table():
    net = Net()
    check(net.model(net.q(net.op("FastGelu", net.activations(9, 1), f32([0.5]), domain=MS))), net.feed)


def test_another_companys_op_is_not_taken_for_ours():
    net = Net()
    y = net.q(net.op("Sigmoid", net.activations(8), domain="com.mycorp"))
    with pytest.raises(qdq_ep.ModelError, match="com.mycorp"):
        run(net, y)


def test_matmul_n_bits_with_too_few_zero_points_is_left_to_onnxruntime():
    net = Net()
    inputs = net.input(net.normal(2, 64)), net.codes((3, 4, 8)), net.normal(12), net.codes(5)
    with pytest.raises(qdq_ep.QdqError, match="zero_points"):
        run(net, net.op("MatMulNBits", *inputs, K=64, N=3, block_size=16, domain=MS))


ROW_ZEROS = {
    "MatMulInteger": lambda net, x, z: net.op("MatMulInteger", x, net.codes((6, 4), np.int8), z, np.int8(3)),
    "QLinearMatMul": lambda net, x, z: net.op(
        "QLinearMatMul", x, f32(net.rng.uniform(1, 2, z.shape)), z, net.codes((6, 4)), f32(0.01), u8(3), f32(9), u8(99)
    ),
}


@pytest.mark.parametrize("op_type", ROW_ZEROS)
@pytest.mark.parametrize(("shape", "zeros"), [((6, 6), 6), ((5, 6), 5), ((2, 5, 6), (2, 5, 1))])
def test_a_zero_point_for_each_row(op_type, shape, zeros):
    """onnxruntime has no kernel for it, so the oracle and the kernel vouch for each other."""
    net = Net()
    session = check(net.model(ROW_ZEROS[op_type](net, net.input(net.codes(shape)), net.codes(zeros))), net.feed)
    assert any(kernel.startswith("matmul") for kernel in kernels(session))


def test_integer_convolution_with_a_zero_point_for_each_filter():
    net = Net()
    x, w = net.input(net.codes((2, 4, 5, 5))), net.codes((6, 2, 3, 3))
    check_exact(net.model(net.op("ConvInteger", x, w, u8(7), net.codes(6), pads=[1] * 4, group=2)), net.feed)

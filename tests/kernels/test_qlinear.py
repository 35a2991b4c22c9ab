"""The operator-oriented spellings reach the same kernels as QDQ units."""

import ml_dtypes
import numpy as np
import pytest
from support import Net, check, check_exact, f32, is_one_table, kernels

MS = "com.microsoft"
IMAGE = (2, 5, 8, 8)

pytestmark = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def operand(net, dtype, shape):
    return net.input(net.codes(shape, dtype)), f32(0.03), dtype(107 if dtype == np.uint8 else -7)


def filters(net, *shape):
    """Six of them."""
    return net.codes(shape, np.int8), f32(net.rng.uniform(0.001, 0.002, 6)), np.zeros(6, np.int8)


def result(dtype, scale=0.043):
    return f32(scale), dtype(90 if dtype == np.uint8 else 3)


def assert_runs(net, y, kernel):
    session = check(net.model(y), net.feed)
    assert is_one_table(session) if kernel == "table" else any(name.startswith(kernel) for name in kernels(session))


def test_conv(dtype):
    net = Net()
    bias = np.int32([9000, -9000, 0, 77, 2**31 - 100, 100 - 2**31])
    y = net.op(
        "QLinearConv", *operand(net, dtype, IMAGE), *filters(net, 6, 5, 3, 3), *result(dtype), bias, pads=[1] * 4
    )
    assert_runs(net, y, "conv.")


def test_matmul(dtype):
    net = Net()
    y = net.op("QLinearMatMul", *operand(net, dtype, (2, 9, 20)), *filters(net, 20, 6), *result(dtype))
    assert_runs(net, y, "matmul.int8_weights")


@pytest.mark.parametrize("quantized", [True, False])
def test_gemm(dtype, quantized):
    net = Net()
    inputs = *operand(net, dtype, (9, 20)), *filters(net, 6, 20), np.arange(-3000, 3000, 1000, np.int32)
    y = net.op("QGemm", *inputs, *result(dtype) * quantized, transB=1, alpha=0.5, domain=MS)
    assert_runs(net, y, "matmul.int8_weights")


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary(dtype, op_type):
    net = Net()
    y = net.op(op_type, *operand(net, dtype, IMAGE), *operand(net, dtype, (5, 1, 1)), *result(dtype), domain=MS)
    assert_runs(net, y, "elementwise.map")


@pytest.mark.parametrize(
    ("op_type", "attributes", "kernel"),
    [
        ("QLinearSigmoid", {}, "table"),
        ("QLinearLeakyRelu", {"alpha": 0.2}, "table"),
        ("QLinearSoftmax", {"axis": 1, "opset": 13}, "reduce.rows"),
        ("QLinearGlobalAveragePool", {"channels_last": 0}, "reduce.columns"),
        ("QLinearGlobalAveragePool", {"channels_last": 1}, "reduce.columns"),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4}, "pool.average"),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "channels_last": 1}, "pool.average"),
    ],
)
def test_unary(dtype, op_type, attributes, kernel):
    net = Net()
    scaled = (f32(1 / 256), dtype(np.iinfo(dtype).min)) if op_type == "QLinearSoftmax" else result(dtype)
    assert_runs(net, net.op(op_type, *operand(net, dtype, IMAGE), *scaled, domain=MS, **attributes), kernel)


def test_concat(dtype):
    net = Net()
    y = net.op(
        "QLinearConcat", *result(dtype), *operand(net, dtype, IMAGE), *operand(net, dtype, IMAGE), axis=1, domain=MS
    )
    check_exact(net.model(y), net.feed)


def test_where(dtype):
    net = Net()
    inputs = net.input(net.normal(*IMAGE) > 0), *operand(net, dtype, IMAGE), *operand(net, dtype, IMAGE)
    check(net.model(net.op("QLinearWhere", *inputs, *result(dtype), domain=MS)), net.feed)


def test_quantize_and_dequantize(dtype):
    net = Net()
    codes = net.op("QuantizeLinear", net.input(net.normal(*IMAGE)), *result(dtype), domain=MS)
    check_exact(net.model(codes, net.op("DequantizeLinear", codes, *result(dtype), domain=MS)), net.feed)


def test_gather_block_quantized(dtype):
    net = Net()
    table = (net.codes((20, 32), dtype) >> 4).astype(ml_dtypes.uint4 if dtype == np.uint8 else ml_dtypes.int4)
    inputs = table, net.input(np.int64([[3, 19], [0, 3]])), net.normal(20, 2)
    check_exact(net.model(net.op("GatherBlockQuantized", *inputs, block_size=16, domain=MS)), net.feed)

"""DynamicQuantizeLinear of what another kernel has stored, which with subgroups finds the range on the way."""

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, kernels, oracle

import qdq_ep


def product(net, x):
    return net.op("MatMul", x, net.normal(16, 24))


def norm(net, x):
    return net.op("LayerNormalization", x, net.normal(16))


def convolution(net, x):
    return net.op("Conv", net.op("Reshape", x, np.array([-1, 4, 6, 6])), net.normal(8, 4, 3, 3))


def attention(net, x):
    heads = net.op("Reshape", x, np.array([-1, 2, 9, 8]))
    return net.op("Transpose", net.op("Attention", heads, heads, heads), perm=[0, 2, 1, 3])


def only_positive(net, x):
    return net.op("Relu", product(net, x))


def padded_rows(net, x):
    return net.op("Add", net.op("MatMul", x, net.normal(16, 23)), np.float32(-50))


def a_part(net, x):
    return net.op("Slice", product(net, x), np.array([4]), np.array([8]), np.array([2]))


def a_part_repeated(net, x):
    first = net.op("Slice", product(net, x), np.array([0]), np.array([1]), np.array([2]))
    return net.op("Expand", first, np.array([1, 1, 24]))


def joined(net, x):
    return net.op("Concat", product(net, x), product(net, x), axis=2)


def quantized(x):
    net = Net()
    return oracle(net.model(*net.op("DynamicQuantizeLinear", net.input(x), outputs=3)), net.feed)


def session_of(net, source, times=1):
    y = source(net, net.input(net.normal(2, 9, 16), ["n", 9, 16], "x"))
    results = [result for _ in range(times) for result in net.op("DynamicQuantizeLinear", y, outputs=3)]
    return qdq_ep.InferenceSession(net.model(y, *results), placement="all")


def assert_each_run_has_its_own_range(net, session):
    for rows, size in (2, 100), (2, 1), (2, 0.01), (40, 1), (1, 0):
        y, *results = session.run(None, {"x": net.normal(rows, 9, 16) * np.float32(size)})
        for ours, expected in zip(results, quantized(y) * (len(results) // 3), strict=True):
            assert_identical(ours, expected)
    assert_on_gpu(session)


def scans(session):
    return kernels(session).count("dynamic_quantize_linear.single_pass")


@pytest.mark.parametrize("source", [product, norm, convolution, attention, only_positive])
def test_the_kernel_that_stores_it_finds_the_range(source):
    net = Net(opset=23)
    assert_each_run_has_its_own_range(net, session := session_of(net, source))
    assert scans(session) == (0 if session.engine.device.target.subgroup else 1)


@pytest.mark.parametrize("source", [padded_rows, a_part, a_part_repeated, joined])
def test_what_else_a_kernel_stores_has_no_part_in_the_range(net, source):
    assert_each_run_has_its_own_range(net, session := session_of(net, source))
    assert scans(session) == 1


def test_a_tensor_may_be_quantized_twice(net):
    assert_each_run_has_its_own_range(net, session_of(net, product, times=2))


def test_nan_has_no_part_in_the_range(net):
    session, x = session_of(net, product), net.normal(2, 9, 16)
    x[0, 3, 5], x[1, 0, 0] = np.nan, -np.nan
    y, codes, scale, zero = session.run(None, {"x": x})
    expected_codes, expected_scale, expected_zero = quantized(np.nan_to_num(y))
    assert np.isnan(y).any() and (scale, zero) == (expected_scale, expected_zero)
    assert_identical(codes, np.where(np.isnan(y), np.uint8(0), expected_codes))
    assert_on_gpu(session)

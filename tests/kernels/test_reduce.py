"""Pools, reductions and the normalizations built from them."""

import numpy as np
import pytest
from support import Net, check, f32, kernels


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("seed", range(16))
def test_pool(op_type, seed):
    net = Net(seed=seed)
    rank = 1 if seed % 5 == 0 else 2
    kernel, strides = net.rng.integers(2, 6, rank).tolist(), net.rng.integers(1, 3, rank).tolist()
    attributes = {"kernel_shape": kernel, "strides": strides, "ceil_mode": seed % 2}
    if seed % 4 == 2:
        attributes["auto_pad"] = "SAME_LOWER" if seed % 8 == 2 else "SAME_UPPER"
    else:
        attributes |= {"pads": net.rng.integers(0, 2, 2 * rank).tolist(), "dilations": [1 + (seed % 3 == 0)] * rank}
    if op_type == "AveragePool":
        attributes["count_include_pad"] = int(net.rng.integers(2))
    y = net.op(op_type, net.activations(2, 5, *net.rng.integers(10, 14, rank).tolist()), **attributes)
    assert any(kernel.startswith("pool.") for kernel in kernels(check(net.model(y, net.q(y)), net.feed)))


@pytest.mark.parametrize("op_type", ["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"])
@pytest.mark.parametrize("axes", [[-1], [1], [0, 2], [2, 3], None], ids=str)
def test_reduce(op_type, axes):
    net = Net()
    x = net.activations(3, 6, 9, 11, dims=["batch", 6, 9, "width"])
    model = net.model(*(net.op(op_type, x, axes, keepdims=keep) for keep in (0, 1)))
    check(model, net.feed, {"input0": net.codes((1, 6, 9, 300))})


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize(
    ("shape", "axis"), [((7,), 0), ((3, 5, 130), -1), ((2, 6, 3, 3), 1), ((2, 5003), 1), ((4, 1), 1)]
)
def test_softmax(shape, axis, opset):
    net = Net(opset)
    x = net.op("Mul", net.activations(*shape), f32(9))
    y = net.op("Softmax", x, axis=axis)
    check(
        net.model(net.q(y, 1 / 255, np.uint8(0)), net.op("Softmax", x, axis=axis), net.op("LogSoftmax", x, axis=axis)),
        net.feed,
    )


@pytest.mark.parametrize(("shape", "axis"), [((2, 9, 384), -1), ((5, 33), 1), ((2, 3, 4, 5), 2)])
def test_layer_normalization(shape, axis):
    net = Net()
    y = net.op("LayerNormalization", net.activations(*shape), *(net.normal(*shape[axis:]) for _ in range(2)), axis=axis)
    assert "reduce.rows_and_map" in kernels(check(net.model(y), net.feed))


def test_layer_normalization_and_gelu_as_exporters_spell_them_are_one_kernel():
    net = Net(opset=11)
    x = net.op("Add", net.activations(2, 9, 48), net.input(net.normal(2, 9, 48)))
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, f32(2)), axes=[-1])
    y = net.op("Mul", net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, f32(1e-12)))), net.normal(48))
    gate = net.op("Add", net.op("Erf", net.op("Div", y, f32(2**0.5))), f32(1))
    model = net.model(net.op("Mul", net.op("Mul", y, gate), f32(0.5)))
    assert kernels(check(model, net.feed)) == ["reduce.rows_and_map"]

"""Convolutions of every operand type, in one to three dimensions."""

import ml_dtypes
import numpy as np
import pytest
from support import Net, check, f32, families, kernels, oracle

MS = "com.microsoft"


def quantized(net, array, dtype, axis=None, **attributes):
    """Codes of about unit size, dequantized. The scale follows the type of `array`."""
    is_float = np.dtype(dtype).name.startswith("float")
    info = ml_dtypes.finfo(dtype) if is_float else ml_dtypes.iinfo(dtype)
    shape = () if axis is None else array.shape[axis]
    scale = (net.rng.uniform(4, 8, shape) / (float(info.max) - float(info.min))).astype(array.dtype)
    zero = np.full(shape, 0 if is_float else (int(info.max) + int(info.min)) // 2 + 1 + net.rng.integers(2)).astype(
        dtype
    )
    given = attributes | ({} if axis is None else {"axis": axis})
    source = net.constant(array) if axis is not None else net.input(array)
    return net.op("DequantizeLinear", net.op("QuantizeLinear", source, scale, zero, **given), scale, zero, **given)


# The types of the activations and of the weights; None for floats.
FORMS = {
    "float": (None, None),
    "weights only": (None, np.int8),
    "4-bit weights": (None, ml_dtypes.int4),
    "16-bit activations": (np.uint16, np.uint8),
    "float8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
    "8-bit": (np.uint8, np.int8),
    "8 by 4 bits": (np.int8, ml_dtypes.int4),
}


@pytest.mark.parametrize("seed", range(84))
def test_random_convolution(seed):
    net = Net(seed=seed)
    rng, (x_type, w_type) = net.rng, list(FORMS.values())[seed % len(FORMS)]
    rank, is_transposed, real = seed % 3 + 1, seed // 21 % 2, (f32, np.float16)[seed // 42]
    groups = int(rng.choice([1, 1, 2, 5]))
    channels, columns = (1, 1) if groups == 5 else map(int, rng.choice([1, 3, 4, 16], 2))
    kernel, strides, dilations = (rng.integers(1, most, rank).tolist() for most in (5, 4, 3))
    pads = [int(rng.integers(size)) for size in kernel * 2]
    x = net.normal(2, groups * channels, *rng.integers(7, 10, rank)).astype(real)
    w = net.normal(*((groups * channels, columns) if is_transposed else (groups * columns, channels)), *kernel)
    x = quantized(net, x, x_type) if x_type else net.input(x)
    w = quantized(net, w.astype(real), w_type, is_transposed) if w_type else w.astype(real)
    extra = {"output_padding": [int(rng.integers(step)) for step in strides]} if is_transposed else {}
    y = net.op(
        "ConvTranspose" if is_transposed else "Conv", x, w, net.normal(groups * columns).astype(real), group=groups,
        strides=strides, dilations=dilations, pads=pads, **extra,
    )  # fmt: skip
    ran = [name for name in kernels(check(net.model(net.op("Relu", y)), net.feed)) if name.startswith("conv.")]
    assert len(ran) == 1 and ("float" in ran[0] or "half" in ran[0]) == (x_type not in (np.uint8, np.int8))


@pytest.mark.parametrize(("axis", "kernel"), [(0, "conv.float_transposed"), (1, "conv.transposed")])
def test_transposed_with_scales_on_either_axis(net, axis, kernel):
    y = net.op("ConvTranspose", net.activations(1, 8, 5, 6), net.weights(8, 6, 3, 3, axis=axis), strides=[2, 2])
    assert kernel in families(check(net.model(net.q(y)), net.feed))


@pytest.mark.parametrize("is_float", [False, True])
def test_transposed_does_no_work_on_holes(net, is_float):
    x, w = net.activations(1, 16, 5, 5), net.normal(16, 8, 6, 6) if is_float else net.weights(16, 8, 6, 6, axis=1)
    session = check(net.model(net.op("ConvTranspose", x, w, strides=[3, 3])), net.feed)
    (spec,) = (d.kernel.spec for d in session.engine.latest.steps[0].run.dispatches if "transposed" in d.variant)
    assert spec.sizes["steps"] == 2 * 2 * (4 if is_float else 1)


def test_an_infinity_reaches_only_the_results_that_it_belongs_to(net):
    x = net.normal(1, 3, 6)
    x[0, 1, 2] = np.inf
    model = net.model(net.op("ConvTranspose", net.input(x), net.normal(3, 4, 3), strides=[2]))
    (ours,) = check(model, net.feed).run(None, net.feed)
    assert np.array_equal(np.isfinite(ours), np.isfinite(oracle(model, net.feed)[0]))


@pytest.mark.parametrize("groups", [1, 2])
def test_blocked_and_computed_weights(net, groups):
    codes, scale = net.codes((8, 12, 3, 3), np.int8), np.abs(net.normal(8, 3, 3, 3)) / 99
    blocked = net.op("DequantizeLinear", codes, scale, axis=1, block_size=4)
    computed = net.op("Mul", net.input(net.normal(8, 12, 3, 3)), net.normal(8, 1, 1, 1))
    x = net.activations(2, 12 * groups, 6, 6)
    model = net.model(*(net.op("Conv", x, w, group=groups) for w in (blocked, computed)))
    assert kernels(check(model, net.feed)).count("conv.float") == 2


@pytest.mark.parametrize("op_type", ["ConvInteger", "MaxPool", "AveragePool"])
def test_three_dimensions(net, op_type):
    codes, window = net.input(net.codes((2, 5, 4, 5, 6))), {"kernel_shape": [2, 3, 2], "pads": [1, 0, 1, 0, 1, 1]}
    operands = (codes, net.codes((3, 5, 2, 3, 2))) if op_type == "ConvInteger" else (net.dq(codes),)
    check(net.model(net.op(op_type, *operands, strides=[1, 2, 2], **window)), net.feed)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.1]), ("Clip", [0.0, 6.0]), ("HardSigmoid", [0.2, 0.5])],
)
def test_fused_conv(net, activation, parameters):
    given = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    operands = (
        net.input(net.normal(1, 4, 6, 6)),
        net.normal(8, 4, 3, 3),
        net.normal(8),
        net.input(net.normal(1, 8, 4, 4)),
    )
    assert "conv.float" in kernels(check(net.model(net.op("FusedConv", *operands, domain=MS, **given)), net.feed))

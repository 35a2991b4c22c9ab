"""QuantizeLinear and DequantizeLinear have the oracle's bits for every type, shape and axis."""

import ml_dtypes
import numpy as np
import pytest
from support import Net, assert_identical, check_exact, f32, kernels

from qdq_ep import dtypes

CODES = [dtype.numpy() for dtype in sorted(dtypes.QUANTIZED_INTEGERS | dtypes.MINIFLOATS)]
REALS = [np.dtype(dtype) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)]
SPECIALS = f32(
    [0, -0.0, np.inf, -np.inf, 1e-45, -1e-40, 1.2e-38, 3.4e38, -3e9, 65504, 65520, 6e-8, 448, 464, 480, 61440]
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def any_codes(rng, shape, dtype):
    bits = dtypes.of(dtype).bitwidth
    return np.asarray(rng.integers(0, 2**bits, shape), f"u{dtype.itemsize}").view(dtype)


def any_floats(rng, shape, dtype=REALS[0]):
    """Any bits at all: every exponent, subnormals, infinities and NaN."""
    return any_codes(rng, shape, dtype)


def zero_points(rng, shape, dtype):
    return np.zeros(shape, dtype) if dtype.name.startswith("float8") else any_codes(rng, shape, dtype)


def near_ties(rng, scale, count, code):
    """Values within two ULP of halfway between two results."""
    if "int" in code.name:
        reach = 2 ** dtypes.of(code).bitwidth
        ties = rng.integers(-reach, reach, count) + 0.5
    else:
        values = np.unique(np.arange(2 ** dtypes.of(code).bitwidth, dtype=np.uint8).view(code).astype(np.float64))
        values = values[np.isfinite(values)]
        ties = rng.choice((values[1:] + values[:-1]) / 2, count)
    return ((ties * float(scale)).astype(f32).view(np.int32) + rng.integers(-2, 3, count, np.int32)).view(f32)


def granularity(rng):
    """A random shape, the attributes, and the parameters' shape."""
    shape = tuple(rng.choice([1, 2, 3, 4, 5, 8, 12, 17], rng.integers(1, 5)).tolist())
    axis, kind = int(rng.integers(-len(shape), len(shape))), rng.integers(3)
    block = int(rng.choice([1, 2, 3, 4, 8]))
    blocks = [-(-size // block) if a == axis % len(shape) else size for a, size in enumerate(shape)]
    if kind == 2 and np.prod(blocks) > 1:
        return shape, {"axis": axis, "block_size": block}, tuple(blocks)
    return shape, {"axis": axis}, (shape[axis],) if kind else ()


def has_nan(code):
    """Where a type has none, onnx lets the sign of a NaN choose between the two zeros; we take that of +NaN."""
    return not code.name.startswith(("float4", "float6"))


@pytest.mark.parametrize("real", REALS, ids=str)
@pytest.mark.parametrize("code", CODES, ids=str)
def test_quantize_ties_specials_and_any_scale(code, real):
    net = Net(opset=28)
    scales = np.concatenate([np.exp(net.rng.uniform(-8, 2, 24)), [1, 0.5, -0.3, 1e-39, 1e-45, 2e-38, 1e-33, 3e38]])
    scales = np.where(scales.astype(real) == 0, ml_dtypes.finfo(real).smallest_subnormal, scales).astype(real)
    scales = np.where(np.isfinite(scales), scales, real.type(3))
    rows = [[*near_ties(net.rng, s, 700, code), *SPECIALS, *any_floats(net.rng, 307), np.nan] for s in scales]
    x = f32(rows) if has_nan(code) else np.where(np.isnan(f32(rows)), f32(np.nan), f32(rows))
    inputs = net.input(x.astype(real)), net.input(scales), net.input(zero_points(net.rng, scales.shape, code))
    outputs = [net.op("QuantizeLinear", *inputs, axis=0)]
    if code.name.startswith("float8"):
        outputs.append(net.op("QuantizeLinear", *inputs, axis=0, saturate=0))
    check_exact(net.model(*outputs), net.feed)


@pytest.mark.parametrize("real", REALS, ids=str)
@pytest.mark.parametrize("code", [*CODES, np.dtype(np.int32)], ids=str)
def test_dequantize_any_code_by_any_scale(code, real):
    net = Net(opset=28)
    scales = np.concatenate([any_floats(net.rng, 200, real), SPECIALS.astype(real), f32([1e-41, 3e-39]).astype(real)])
    x, zero = any_codes(net.rng, (scales.size, 260), code), zero_points(net.rng, scales.shape, code)
    y = net.op("DequantizeLinear", net.input(x), net.input(scales), net.input(zero), axis=0)
    check_exact(net.model(y), net.feed)


@pytest.mark.parametrize("seed", range(80))
def test_random_types_shapes_and_axes(seed):
    net = Net(opset=28, seed=seed)
    rng = net.rng
    shape, attributes, parameters = granularity(rng)
    code, real, result = CODES[seed % len(CODES)], REALS[rng.integers(3)], REALS[rng.integers(3)]
    given = net.input if rng.random() < 0.5 else net.constant
    scale_type = [*REALS, np.dtype(ml_dtypes.float8_e8m0fnu)][rng.integers(4)]
    scale = given(np.asarray(rng.uniform(0.02, 0.3, parameters)).astype(scale_type))
    zero = given(zero_points(rng, parameters, code)) if rng.random() < 0.6 else None
    precision = {"precision": dtypes.of(REALS[rng.integers(3)])} if rng.random() < 0.4 else {}
    x = net.input(rng.integers(-40, 40, shape, np.int32) if seed % 7 == 0 else (3 * net.normal(*shape)).astype(real))
    codes = net.op("QuantizeLinear", x, scale, zero, output_dtype=dtypes.of(code), **attributes, **precision)
    y = net.op("DequantizeLinear", codes, scale, zero, output_dtype=dtypes.of(result), **attributes)
    placement = "qdq" if seed % 2 else "all"
    check_exact(net.model(codes, y) if seed % 3 else net.model(y), net.feed, placement=placement)


@pytest.mark.parametrize("opset", [10, 13, 19, 21, 23, 24, 25, 28])
def test_every_opset(opset):
    net = Net(opset)
    x = net.input(near_ties(net.rng, 0.05, 999, np.dtype(np.uint8)))
    session = check_exact(net.model(net.qdq(x)), net.feed, placement="qdq")
    assert kernels(session) == ["quantize_linear.vec4_tail", "dequantize_linear.vec4_tail"]


def test_float16_divides_in_float32_until_opset_23():
    x, scale = np.arange(2**15 - 2**10, dtype=np.uint16).view(np.float16), np.float16(0.0371)
    results = []
    for opset, quotient in ((21, x.astype(f32) / f32(scale)), (23, x / scale)):
        net = Net(opset)
        model = net.model(net.op("QuantizeLinear", net.input(x), scale, np.int16(0)))
        results += check_exact(model, net.feed).run(None, net.feed)
        assert_identical(results[-1], np.rint(quotient.astype(f32)).clip(max=32767).astype(np.int16))
    assert (results[0] != results[1]).any()


def test_int32_scale():
    net = Net(opset=25)
    x = net.input(np.arange(-700, 700, dtype=np.int32))
    check_exact(net.model(net.op("QuantizeLinear", x, np.int32(6), np.int8(-3))), net.feed)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_rank_zero_and_empty(shape):
    net = Net()
    check_exact(net.model(net.qdq(net.input(net.normal(*shape)))), net.feed, placement="qdq")


@pytest.mark.parametrize("code", [np.dtype(np.uint8), np.dtype(ml_dtypes.int4)], ids=str)
@pytest.mark.parametrize(
    ("attributes", "parameters"), [({"axis": 1}, (333,)), ({"axis": 1, "block_size": 2}, (3, 167, 101))]
)
def test_a_tensor_past_the_binding_limit_is_split(small_bindings, attributes, parameters, code):
    net = Net()
    scale, zero = f32(net.rng.uniform(0.1, 1, parameters)), any_codes(net.rng, parameters, code)
    codes = net.op("QuantizeLinear", net.input(net.normal(3, 333, 101)), scale, zero, **attributes)
    y = net.op("DequantizeLinear", codes, scale, zero, **attributes)
    assert len(kernels(check_exact(net.model(codes, y), net.feed))) >= 4


@pytest.mark.parametrize("scale", [1.0, 1e-41, 3e-37, 1e30])
@pytest.mark.parametrize("shape", [(), (5,), (3, 129), (2, 70, 600)])
def test_dynamic_quantize(shape, scale):
    net = Net()
    model = net.model(*net.op("DynamicQuantizeLinear", net.input(net.normal(*shape)), outputs=3))
    x = net.normal(*shape) * f32(scale)
    check_exact(model, *({"input0": np.asarray(values)} for values in (x, abs(x), -abs(x), 0 * x)))

"""Matrix products: static, dynamic, weight-only and float."""

import ml_dtypes
import numpy as np
import pytest
from support import Net, check, check_exact, f32, families, kernels, weight_bytes

MS = "com.microsoft"
SHAPES = [
    ((5, 33), (33, 7)),
    ((2, 3, 9, 20), (20, 16)),
    ((2, 3, 9, 21), (2, 3, 21, 10)),
    ((2, 1, 4, 16), (3, 16, 5)),
    ((6, 8), (2, 8, 3)),
    ((19,), (19, 6)),
    ((3, 4, 19), (19,)),
    ((1, 1), (1, 1)),
]


def assert_sums_in_float(session):
    assert {"matmul.float", "matmul.float_split"}.intersection(kernels(session))


@pytest.mark.parametrize("constant", [True, False], ids=["constant", "varying"])
@pytest.mark.parametrize("dtypes", [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)], ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_eight_bit_products(shapes, dtypes, constant):
    net = Net()
    left = net.input(net.codes(shapes[0], dtypes[0]))
    right = (net.constant if constant else net.input)(net.codes(shapes[1], dtypes[1]))
    zeros = [net.codes((), dtype) for dtype in dtypes]
    real = net.op("MatMul", net.dq(left, 0.02, zeros[0]), net.dq(right, 0.003, zeros[1]))
    session = check(net.model(net.op("MatMulInteger", left, right, *zeros), real, net.q(real)), net.feed)
    is_folded = constant and len(shapes[1]) == 1  # a constant vector is dequantized at load
    assert sum(kernel.startswith("matmul.int8") for kernel in kernels(session)) == 2 - is_folded


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_float_products(shapes):
    net = Net()
    y = net.op("MatMul", net.activations(*shapes[0]), net.input(net.normal(*shapes[1])))
    assert_sums_in_float(check(net.model(y), net.feed))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1500, 1501, 256), (3000, 450, 1024), (3, 100_000, 8)])
def test_a_long_sum_keeps_its_small_terms(rows, depth, columns):
    """As where attention falls on one token: each of the others is under half a rounding of the sum."""
    net = Net()
    attention = np.full((rows, depth), 5e-8, np.float32)
    attention[:, 0] = 1
    ones = net.dq(net.input(np.ones((depth, columns), np.uint8)), 1.0, np.uint8(0))
    session = check(net.model(net.op("MatMul", net.input(attention), ones)), net.feed)
    assert_sums_in_float(session)
    lost = attention[0].sum(dtype=np.float64) - session.run(None, net.feed)[0]
    assert np.abs(lost).max() < 300 * 5e-8


def test_nan_in_one_row_stays_there():
    net = Net()
    x = net.normal(6, 7)
    x[3] = np.nan
    check(net.model(net.op("MatMul", net.input(x), net.weights(7, 5, axis=1))), net.feed)


@pytest.mark.parametrize("seed", range(12))
def test_gemm(seed):
    net = Net(seed=seed)
    flip_left, flip_right = seed % 2, seed // 2 % 2
    x = net.activations(*((21, 6) if flip_left else (6, 21)))
    w = net.weights(*((10, 21) if flip_right else (21, 10)), axis=1 - flip_right, symmetric=seed % 3)
    bias = [None, net.normal(10), net.normal(6, 1), net.normal(6, 10), net.normal(), net.input(net.normal(10))][
        seed % 6
    ]
    factors = {"alpha": 0.5, "beta": 2.0} if seed >= 8 else {}
    y = net.op("Gemm", x, w, bias, transA=flip_left, transB=flip_right, **factors)
    assert any(kernel.startswith("matmul.int8_weights") for kernel in kernels(check(net.model(net.q(y)), net.feed)))


def test_weights_scaled_along_the_depth_are_dequantized_in_the_kernel():
    net = Net()
    y = net.op("MatMul", net.activations(4, 12), net.weights(12, 9, axis=0))
    assert_sums_in_float(check(net.model(y), net.feed))


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("code", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize(("depth", "columns"), [(64, 24), (75, 13)])
def test_blocked_weights(rows, code, depth, columns):
    net = Net()
    blocks = (-(-depth // 16), columns)
    codes, zero = (net.rng.integers(0, 8, shape).astype(code) for shape in ((depth, columns), blocks))
    w = net.op("DequantizeLinear", codes, abs(net.normal(*blocks)) + f32(0.1), zero, axis=0, block_size=16)
    session = check(net.model(net.op("MatMul", net.input(net.normal(rows, depth), ["rows", depth]), w)), net.feed)
    assert_sums_in_float(session)
    assert weight_bytes(session.engine.gpu_islands[0]) < 2 * codes.size


@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits, with_zero):
    net = Net()
    depth, columns, blocks = 80, 13, 3
    packed, scales = net.codes((columns, blocks, 32 * bits // 8)), abs(net.normal(columns, blocks))
    zeros = net.codes((columns, -(-blocks * bits // 8))) if with_zero else None
    inputs = net.input(net.normal(2, 5, depth)), packed, scales, zeros, None, net.normal(columns)
    y = net.op("MatMulNBits", *inputs, K=depth, N=columns, bits=bits, block_size=32, domain=MS)
    assert kernels(check(net.model(y), net.feed))[0] == "matmul_n_bits.float"


def test_dynamic_quantization_follows_each_length_with_one_program():
    net = Net()
    x = net.input(net.normal(2, 9, 48), ["batch", "length", 48])
    codes, scale, zero = net.op("DynamicQuantizeLinear", x, outputs=3)
    sums = net.op("MatMulInteger", codes, net.codes((48, 20), np.int8), zero, np.zeros(20, np.int8))
    y = net.op("Mul", net.op("Cast", sums, to=1), net.op("Mul", scale, abs(net.normal(20))))
    feeds = [{x: net.normal(2, length, 48) * f32(length)} for length in (9, 30, 7, 31, 12, 2)]
    session = check_exact(net.model(net.op("Add", y, net.normal(20))), *feeds)
    program = session.engine.latest.steps[0].run.traced.program
    session.run(None, feeds[1])
    assert session.engine.latest.steps[0].run.traced.program is program
    assert len(kernels(session)) == 2


def test_onnxruntime_dynamic_spellings():
    net = Net()
    x, w, scales, bias = net.input(net.normal(3, 5, 40)), net.codes((40, 9), np.int8), abs(net.normal(9)), net.normal(9)
    whole = net.op("DynamicQuantizeMatMul", x, w, scales, net.codes(9, np.int8), bias, domain=MS)
    codes, scale, zero = net.op("DynamicQuantizeLinear", x, outputs=3)
    half = net.op("MatMulIntegerToFloat", codes, w, scale, scales, zero, None, bias, domain=MS)
    check(net.model(whole, half), net.feed)


def test_a_quantizer_after_reshapes_joins_the_epilogue_before_them():
    net = Net()
    x = net.activations(2, 11, 24, dims=["batch", "length", 24])
    projected = net.op("Add", net.qdq(net.op("MatMul", x, net.weights(24, 24, axis=1))), net.normal(24))
    heads = net.qdq(net.op("Transpose", net.op("Reshape", projected, [0, 0, 3, 8]), perm=[0, 2, 1, 3]))
    y = net.op("GlobalMaxPool", net.op("MatMul", heads, net.op("Transpose", heads, perm=[0, 1, 3, 2])))
    assert families(check(net.model(y), net.feed))[:2] == ["matmul.int8_weights", "matmul.int8"]


def test_attention():
    net = Net()
    dims = ["batch", "length"]
    x, mask = net.activations(2, 11, 24, dims=[*dims, 24]), net.input(np.int64([[1] * 11, [1] * 6 + [0] * 5]), dims)
    heads = [net.op("Reshape", net.op("MatMul", x, net.weights(24, 24, axis=1)), [0, 0, 3, 8]) for _ in range(3)]
    query, key, value = (
        net.op("Transpose", h, perm=p) for h, p in zip(heads, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    visible = net.op("Unsqueeze", net.op("Cast", mask, to=9), [1, 2])
    scores = net.op("Where", visible, net.op("Div", net.op("MatMul", query, key), f32(3)), f32(-np.inf))
    mixed = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), value), perm=[0, 2, 1, 3])
    y = net.op("Reshape", mixed, net.op("Concat", net.op("Shape", mask), [24], axis=0))
    shorter = {name: array[:1, :6] for name, array in net.feed.items()}
    assert len(kernels(check(net.model(y), net.feed, shorter))) == 4


@pytest.mark.parametrize("left_zero", [None, np.uint8(128), np.uint8(7)])
def test_many_rows_meet_a_fed_matrix_with_a_zero_point_for_each_column(net, left_zero):
    x, w = net.input(net.codes((2, 520, 21))), net.input(net.codes((21, 70)))
    zeros = None if left_zero is None else net.input(np.array(left_zero)), net.input(net.codes((70,)))
    assert kernels(check_exact(net.model(net.op("MatMulInteger", x, w, *zeros)), net.feed))[0] == "matmul.pack"

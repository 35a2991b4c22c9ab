"""onnxruntime's fused transformer ops and low-bit weights, and the other normalizations."""

import numpy as np
import pytest
from support import check, check_exact, f32, kernels

import qdq_ep

MS = "com.microsoft"


@pytest.fixture(params=[f32, np.float16])
def normal(request, net):
    return lambda *shape: net.normal(*shape).astype(request.param)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize("skip", [(2, 5, 22), (1, 5, 22), (5, 22)])
def test_skip_normalization(net, normal, op_type, skip):
    vectors = [normal(22) for _ in range(3 - ("Simplified" in op_type))]
    y, *_, total = net.op(
        op_type, net.input(normal(2, 5, 22)), net.input(normal(*skip)), *vectors, outputs=4, domain=MS
    )
    assert kernels(check(net.model(y), net.feed))[0] == "reduce.rows_and_map"
    check(net.model(y, total), net.feed)


@pytest.mark.parametrize("op_type", ["RMSNormalization", "SimplifiedLayerNormalization", "LayerNormalization"])
def test_norm_of_values_whose_squares_pass_float16(net, normal, op_type):
    net.opset = 23
    y = net.op(op_type, net.input(normal(3, 4, 8) * 500), normal(4, 8), axis=1, epsilon=1e-6)
    assert "reduce.rows_and_map" in kernels(check(net.model(y), net.feed))


@pytest.mark.parametrize("by_reciprocal", [False, True])
def test_the_same_spelled_out(net, by_reciprocal):
    values = (net.normal(3, 32) * 500).astype(np.float16)
    x = net.input(values)
    root = net.op("Sqrt", net.op("Add", net.op("ReduceMean", net.op("Pow", x, np.float16(2)), [-1]), np.float16(1e-5)))
    y = net.op("Mul", x, net.op("Reciprocal", root)) if by_reciprocal else net.op("Div", x, root)
    (ours,) = check(net.model(y), net.feed).run(None, net.feed)
    np.testing.assert_allclose(ours, values / np.sqrt((f32(values) ** 2).mean(1, keepdims=True)), rtol=1e-3)


@pytest.mark.parametrize("is_logarithm", [False, True])
def test_a_float16_softmax_spelled_out_sums_in_float32(net, is_logarithm):
    values = np.float16([[0, -10, -11], [12, 12, 11]])
    powers = net.op("Exp", x := net.input(values))
    total = net.op("ReduceSum", powers, [1])
    y = net.op("Sub", x, net.op("Log", total)) if is_logarithm else net.op("Div", powers, total)
    (ours,) = check(net.model(y), net.feed).run(None, net.feed)
    expected = np.exp(f32(values)) / np.exp(f32(values)).sum(1, keepdims=True)
    np.testing.assert_allclose(ours, np.log(expected) if is_logarithm else expected, rtol=3e-3)


@pytest.mark.parametrize("shape", [(2, 6, 9), (2, 6, 5, 7), (1, 6, 2, 3, 4)])
@pytest.mark.parametrize("groups", [None, 1, 3])
def test_instance_and_group_normalization(net, normal, shape, groups):
    given = {"num_groups": groups} if groups else {}
    op_type = "GroupNormalization" if groups else "InstanceNormalization"
    check(net.model(net.op(op_type, net.input(normal(*shape) + 3), normal(6), normal(6), **given)), net.feed)


def tokens(net):
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]])
    return [net.input(np.int32(x)) for x in (net.rng.integers(0, 11, (2, 5)), net.rng.integers(0, 2, (2, 5)), mask)]


@pytest.mark.parametrize("is_full", [False, True])
def test_embedding(net, normal, is_full):
    ids, segments, mask = (name if is_full or not index else None for index, name in enumerate(tokens(net)))
    tables = normal(11, 12), normal(7, 12), normal(2, 12) if is_full else None, normal(12), normal(12)
    places = net.input(np.int32([[6, 2, 1, 0, 3]])) if is_full else None
    outputs = net.op("EmbedLayerNormalization", ids, segments, *tables, mask, places, outputs=3, domain=MS)
    check(net.model(*outputs), net.feed)


def test_quantized_embedding(net):
    ids, segments, mask = tokens(net)
    tables = [net.codes(shape) for shape in [(11, 12), (7, 12), (2, 12), 12, 12]]
    parameters = *net.rng.uniform(0.01, 0.02, 5).astype(f32), *net.codes(5)
    outputs = net.op("QEmbedLayerNormalization", ids, segments, *tables, mask, *parameters, outputs=2, domain=MS)
    check(net.model(*outputs), net.feed)


@pytest.mark.parametrize("domain", ["", MS])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "width", "has_ids"), [((2, 3, 5, 8), 0, 1), ((2, 5, 24), 0, 0), ((2, 5, 24), 6, 1)])
def test_rotary_embedding(net, normal, domain, interleaved, shape, width, has_ids):
    net.opset = 23
    ids = net.input(net.rng.integers(0, 9, (2, 5))) if has_ids else net.input([3]) if domain else None
    tables = [normal(*((9,) if ids else (2, 5)), (width or 8) // 2) for _ in range(2)]
    given = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3, "domain": domain}
    y = net.op("RotaryEmbedding", net.input(normal(*shape)), *((ids, *tables) if domain else (*tables, ids)), **given)
    check(net.model(y), net.feed)


@pytest.mark.parametrize("flag", ["transA", "transB", "transBatchA", "transBatchB"])
def test_fused_matmul(net, normal, flag):
    operands = [net.input(normal(5, 5, 5)) for _ in range(2)]
    check(net.model(net.op("FusedMatMul", *operands, alpha=0.5, domain=MS, **{flag: 1})), net.feed)


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("is_reordered", [False, True])
def test_n_bits(net, normal, zeros, is_reordered):
    zero = {None: None, "packed": net.codes((10, 2)), "float": normal(10, 3) + 8}[zeros]
    order = np.int32(net.rng.permutation(48) // 16) if is_reordered else None
    inputs = net.input(normal(2, 3, 48)), net.codes((10, 3, 8)), normal(10, 3), zero, order, normal(10)
    y = net.op("MatMulNBits", *inputs, K=48, N=10, block_size=16, bits=4, domain=MS)
    assert kernels(check(net.model(y), net.feed))[0].startswith(
        "matmul.float" if is_reordered else "matmul_n_bits.few_rows"
    )


@pytest.mark.parametrize("placement", ["all", "qdq"])
def test_reordered_blocks_keep_their_zero_points(net, normal, placement):
    """onnxruntime's CPU kernel drops them."""
    x, codes, scales, zeros = normal(2, 48), net.codes((10, 3, 8)), normal(10, 3), net.codes((10, 2))
    order = np.int32(net.rng.permutation(48) // 16)
    y = net.op("MatMulNBits", net.input(x), codes, scales, zeros, order, K=48, N=10, block_size=16, domain=MS)
    (ours,) = qdq_ep.InferenceSession(net.model(y), placement=placement).run(None, net.feed)
    codes, zeros = (np.stack([packed & 15, packed >> 4], -1).reshape(10, -1) * 1.0 for packed in (codes, zeros))
    expected = x @ ((codes - zeros[:, order]) * scales[:, order]).T
    np.testing.assert_allclose(ours, expected, rtol=0, atol=8 * np.finfo(x.dtype).eps * np.abs(expected).max())


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("depth", [32, 24, 21])
def test_bnb4(net, normal, quant_type, depth):
    inputs = net.input(normal(3, depth)), net.codes(-(-depth * 7 // 2)), abs(normal(-(-depth * 7 // 16)))
    y = net.op("MatMulBnb4", *inputs, K=depth, N=7, block_size=16, quant_type=quant_type, domain=MS)
    assert kernels(check(net.model(y), net.feed))[0].startswith("matmul.float")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_packed_bytes(net, normal, bits, has_zeros):
    zeros = net.codes((9, -(-3 * bits // 8))) if has_zeros else None
    inputs = net.codes((9, 48 * bits // 8)), net.input([[8, -2], [0, 3]]), normal(9, 3), zeros
    check_exact(net.model(net.op("GatherBlockQuantized", *inputs, block_size=16, bits=bits, domain=MS)), net.feed)

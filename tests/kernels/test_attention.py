"""Attention in each spelling is one kernel."""

import numpy as np
import pytest
from support import Net, check, f32, kernels

import qdq_ep

MS = "com.microsoft"
REALS = pytest.mark.parametrize("real", [f32, np.float16])


def check_fused(net, *outputs):
    session = check(net.model(*outputs), net.feed)
    assert sum(name.startswith("attention.") for name in kernels(session)) == 1
    assert "reduce.rows_and_map" not in kernels(session)
    return session


def flags(net, *shape):
    """The last row is wholly masked."""
    mask = net.rng.random(shape) < 0.7
    mask.reshape(-1, shape[-1])[-1] = False
    return mask


def operands(net, real, rows=9, keys=37, depth=10, width=6, dims=None):
    shapes = (2, 3, rows, depth), (2, 3, depth, keys), (2, 3, keys, width)
    return [net.input(net.normal(*shape).astype(real), dims and dims[index]) for index, shape in enumerate(shapes)]


MASKINGS = {
    "none": lambda net, x, real: x,
    "additive": lambda net, x, real: net.op(
        "Add", net.input(np.where(flags(net, 2, 1, 1, 37), 0, -1e4).astype(real)), x
    ),
    "lowest": lambda net, x, real: net.op("Where", net.input(flags(net, 9, 37)), x, np.finfo(real).min),
    "infinite": lambda net, x, real: net.op("Where", net.input(flags(net, 2, 1, 9, 37)), x, real(-np.inf)),
    "soft cap": lambda net, x, real: net.op("Mul", net.op("Tanh", x), real(5)),
}


@REALS
@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("masking", MASKINGS)
def test_spelled_out(net, masking, zeroes, real):
    q, k, v = operands(net, real)
    weights = net.op("Softmax", MASKINGS[masking](net, net.op("Div", net.op("MatMul", q, k), real(3)), real))
    if zeroes:
        weights = net.op("Where", net.op("IsNaN", weights), real(0), weights)
    (ours,) = check_fused(net, net.op("MatMul", weights, v)).run(None, net.feed)
    assert np.isnan(ours).any() == (masking == "infinite" and not zeroes)


def test_heads_that_are_merged_with_the_batch_but_for_the_mask(net):
    q, k, v = (net.input(net.normal(*shape)) for shape in [(6, 5, 8), (6, 8, 7), (6, 7, 8)])
    masked = net.op("Add", net.op("Reshape", net.op("MatMul", q, k), [2, 3, 5, 7]), net.input(net.normal(2, 1, 5, 7)))
    check_fused(net, net.op("MatMul", net.op("Softmax", net.op("Reshape", masked, [6, 5, 7])), v))


@pytest.mark.parametrize("twist", ["rounding", "axis", "output", "larger mask"])
def test_what_only_looks_like_it_runs_step_by_step(net, twist):
    q, k, v = operands(net, f32)
    scores = net.op("MatMul", q, k)
    if twist == "larger mask":
        scores = net.op("Add", scores, net.input(net.normal(2, 1, 1, 1, 37)))
    weights = net.op("Softmax", net.qdq(scores) if twist == "rounding" else scores, axis=2 if twist == "axis" else -1)
    ran = kernels(check(net.model(net.op("MatMul", weights, v), *[weights] * (twist == "output")), net.feed))
    assert "reduce.rows_and_map" in ran and not any(name.startswith("attention.") for name in ran)


@pytest.mark.parametrize(
    ("rows", "keys", "depth", "width"), [(1, 1, 1, 1), (3, 1100, 64, 64), (70, 70, 128, 5), (9, 9, 260, 260)]
)
def test_sizes(net, rows, keys, depth, width):
    q, k, v = operands(net, f32, rows, keys, depth, width)
    check_fused(net, net.op("MatMul", net.op("Softmax", net.op("Mul", net.op("MatMul", q, k), f32(0.2))), v))


def test_a_nan_spoils_only_its_row(net):
    q, k, v = operands(net, f32)
    net.feed[q][1, 2, 3, 4] = np.nan
    (ours,) = check_fused(net, net.op("MatMul", net.op("Softmax", net.op("MatMul", q, k)), v)).run(None, net.feed)
    assert np.isnan(ours[1, 2, 3]).all() and np.isnan(ours).sum() == 6


@pytest.mark.parametrize("is_one_node", [False, True])
def test_memory_grows_with_the_length_and_not_its_square(is_one_node):
    net = Net(23)
    x = net.input(net.normal(1, 2, 512, 16), [1, 2, "length", 16])
    if is_one_node:
        y = net.op("Attention", x, x, x, is_causal=1)
    else:
        places = net.op("Range", np.int64(0), net.op("Gather", net.op("Shape", x), np.int64(2)), np.int64(1))
        causal = net.op("LessOrEqual", places, net.op("Unsqueeze", places, [1]))
        mask, y = net.op("Where", causal, f32(0), f32(-np.inf)), x
        for _ in range(2):
            scores = net.op("Add", net.op("MatMul", y, net.op("Transpose", x, perm=[0, 1, 3, 2])), mask)
            y = net.op("MatMul", net.op("Softmax", scores), x)
    (island,) = check(net.model(y), net.feed).engine.gpu_islands
    plans = [island.prepare({x: net.normal(1, 2, length, 16)}).pieces[0].plan for length in (512, 8192)]
    short, long = (sum(plan.size(buffer.nbytes) for buffer in plan.program.slots) for plan in plans)
    assert plans[0].program is plans[1].program and long == 16 * short


@pytest.mark.parametrize("seed", range(24))
def test_onnx_attention(seed):
    net = Net(24, seed)
    real, is_flat, form = (f32, np.float16)[seed % 2], seed // 2 % 2, seed // 4 % 3
    rows, new, past = int(net.rng.choice([1, 6])), 6, 5 * (form == 1)
    key_heads = int(net.rng.choice([1, 2, 4]))
    q, k, v = (
        net.input(net.normal(*((2, count, heads * width) if is_flat else (2, heads, count, width))).astype(real))
        for heads, count, width in [(4, rows, 8), (key_heads, new, 8), (key_heads, new, 12)]
    )
    masks = [None, flags(net, rows, past + new), net.normal(2, 1, rows, past + new).astype(real)]
    mask = masks[net.rng.integers(3)]
    cache = [net.input(net.normal(2, key_heads, past, width).astype(real)) if past else None for width in (8, 12)]
    given = {"q_num_heads": 4, "kv_num_heads": key_heads} if is_flat else {}
    given |= {"scale": 0.3, "softcap": 2.0} if net.rng.random() < 0.3 else {}
    inputs = q, k, v, None if mask is None else net.input(mask), *cache, net.input([6, 4]) if form == 2 else None
    y = net.op("Attention", *inputs, is_causal=seed // 12, outputs=3 if past else 1, **given)
    check_fused(net, *(y if past else [y]))


@pytest.mark.parametrize("seed", range(36))
def test_attention_of_onnxruntime(seed):
    net = Net(seed=seed)
    op_type, rng = ("Attention", "MultiHeadAttention", "QAttention")[seed % 3], net.rng
    real = np.float16 if seed % 2 and op_type != "QAttention" else f32
    past, normal = int(rng.choice([0, 4])), lambda *shape: net.normal(*shape).astype(real)
    masks = [None, [5 + past, 2], flags(net, 2, 5 + past), flags(net, 2, 5, 5 + past), [5, 4, 1, 0]]
    mask = masks[seed // 3 % (4 if op_type == "MultiHeadAttention" else 5)]
    mask = None if mask is None else net.input(np.asarray(mask, np.int32))
    given = {"num_heads": 2, "unidirectional": int(rng.integers(2)), "domain": MS}
    given |= {"scale": 0.2, "mask_filter_value": -3.4e38} if rng.random() < 0.5 else {}
    bias = net.input(normal(1, 2, 5, 5 + past)) if rng.random() < 0.4 and (not past or op_type != "Attention") else None
    if op_type == "MultiHeadAttention":
        cache = [net.input(normal(2, 2, past, 8)) if past else None for _ in range(2)]
        inputs = *(net.input(normal(2, 5, 16)) for _ in range(3)), normal(48), mask, bias, *cache
    elif op_type == "Attention":
        cache = [net.input(normal(2, 2, 2, past, 8)) if past else None]
        inputs = net.input(normal(2, 5, 12)), normal(12, 48) / 4, normal(48), mask, *cache, bias
    else:
        cache = [net.input(normal(2, 2, 2, past, 8)) if past else None]
        codes, scales = (net.input(net.codes((2, 5, 12))), net.codes((12, 48), np.int8)), (f32(0.02), f32(0.003))
        inputs = *codes, normal(48), *scales, mask, np.uint8(120), np.int8(0), *cache
    y = net.op(op_type, *inputs, outputs=1 + len(cache) * bool(past), **given)
    check_fused(net, *(y if past else [y]))


def test_the_verdict_catches_a_mask_that_is_ignored(net, monkeypatch):
    monkeypatch.setattr("qdq_ep.ops.multi_head.where", lambda b, condition, x, y: x)
    x = net.input(net.normal(1, 9, 16))
    model = net.model(net.op("MultiHeadAttention", x, x, x, num_heads=2, unidirectional=1, domain=MS))
    assert not qdq_ep.compare(model, net.feed).passed

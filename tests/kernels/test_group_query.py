"""GroupQueryAttention against onnxruntime, with a cache that is copied. tests/session/test_caches.py has the others."""

import numpy as np
import pytest
from support import Net, check, kernels, oracle

import qdq_ep

MS = "com.microsoft"


def attention(
    net, lengths, tokens, past, dtype=np.float32, heads=(4, 2), width=16, packed=True, turning=16, ids=None,
    total=None, further=(), **attributes,
):  # fmt: skip
    """`lengths` are those of the sequences, new tokens included. `past` is the room in the cache, or None."""
    batch, counts = len(lengths), (heads[0], heads[1], heads[1])

    def normal(*shape, dims=None):
        return net.input(net.normal(*shape).astype(dtype), dims)

    operands = [
        normal(batch, tokens, n * width, dims=["batch", "tokens", n * width])
        for n in ([sum(counts)] if packed else counts)
    ]
    shape, dims = (batch, heads[1], past, width), ["batch", heads[1], "past", width]
    caches = [None if past is None else normal(*shape, dims=dims) for _ in range(2)]
    angles = np.arange(max(*lengths, 40))[:, None] * 0.7 ** np.arange(turning // 2)
    tables = [f(angles).astype(dtype) if turning else None for f in (np.cos, np.sin)]
    last = net.input(np.int32(lengths) - 1, ["batch"], "last")
    total = total(last) if total else net.input(np.int32(max(*lengths, tokens)), name="total")
    inputs = (
        *[*operands, None, None][:3],
        *caches,
        last,
        total,
        *tables,
        None if ids is None else net.input(ids),
        *further,
    )
    attributes |= {"num_heads": heads[0], "kv_num_heads": heads[1], "do_rotary": int(turning > 0)}
    return net.model(*net.op("GroupQueryAttention", *inputs, outputs=3, domain=MS, **attributes))


PHASES = {
    "prompt": ([37], 37, 0),
    "prompt without a cache": ([6, 6], 6, None),
    "padded prompt": ([5, 21, 1], 21, 0),
    "prompt into room": ([9, 4], 9, 30),
    "further piece": ([70], 40, 30),
    "few tokens into room": ([12], 3, 30),
    "first token": ([1], 1, 0),
    "step": ([150], 1, 149),
    "padded step": ([3, 20], 1, 19),
    "step into room": ([7, 2], 1, 30),
}
FORMS = {
    "plain": {},
    "float16": {"dtype": np.float16},
    "separate, interleaved": {"packed": False, "rotary_interleaved": 1, "heads": (3, 3)},
    "partly turned, window": {"width": 48, "local_window_size": 5, "heads": (2, 1)},
    "partly turned, interleaved": {"width": 32, "rotary_interleaved": 1, "dtype": np.float16},
    "softcap, unturned": {"turning": 0, "softcap": 1.5, "scale": 0.6, "width": 136, "local_window_size": 9},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("phase", PHASES.values(), ids=PHASES)
def test_each_form_in_each_phase(net, phase, form):
    used = kernels(check(attention(net, *phase, **form), net.feed))
    assert ("attention.one_query" in used) == (phase[1] == 1)


@pytest.mark.parametrize(("lengths", "tokens", "past"), [([4, 4], 4, 0), ([9], 3, 6), ([5, 8], 1, 7)])
def test_position_ids(net, lengths, tokens, past):
    check(attention(net, lengths, tokens, past, ids=net.rng.integers(0, 30, (len(lengths), tokens))), net.feed)


@pytest.mark.parametrize("span", [-1, 300])
def test_a_long_context_is_split(net, span):
    used = kernels(check(attention(net, [1500, 90], 1, 1499, local_window_size=span), net.feed))
    assert used[-2:] == ["attention.one_query_part", "attention.one_query_merge"]


def test_a_total_that_only_the_gpu_knows(net):
    def longest(last):
        return net.op("Add", net.op("ReduceMax", last, keepdims=0), np.int32(1))

    check(attention(net, [7, 3], 1, 12, total=longest), net.feed)


@pytest.mark.parametrize("tokens", [1, 6])
def test_what_lies_past_a_sequence_is_never_read(net, tokens):
    model = attention(net, [9], tokens, 20)
    for name in ("input1", "input2"):
        net.feed[name][:, :, 9 - tokens :] = np.nan
    assert np.isfinite(check(model, net.feed).run(None, net.feed)[0]).all()


@pytest.mark.parametrize("last", [-1, 50])
def test_a_length_out_of_range_gets_onnxruntimes_error(net, last):
    session = qdq_ep.InferenceSession(attention(net, [7], 1, 12), placement="all")
    with pytest.raises(qdq_ep.InputError, match="seqlens_k"):
        session.run(None, net.feed | {"last": np.int32([last])})


@pytest.mark.parametrize(
    ("given", "name"),
    [({"smooth_softmax": 1}, "smooth_softmax"), ({"further": [None, np.ones(4, np.float32)]}, "head_sink")],
)
def test_the_rest_is_declined_by_name(given, name):
    model = attention(net := Net(), [7], 1, 6, **given)
    session = qdq_ep.InferenceSession(model, placement="all")
    np.testing.assert_allclose(session.run(None, net.feed)[0], oracle(model, net.feed)[0], atol=1e-6)
    assert name in session.explain()[-1].reason

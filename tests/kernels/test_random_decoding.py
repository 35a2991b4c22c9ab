"""Seeded histories of one cache: any form of GroupQueryAttention, through prompts, steps and rewinds."""

import os

import numpy as np
import onnxruntime
import pytest
from support import Net, assert_on_gpu
from test_group_query import attention

import qdq_ep

SEEDS = int(os.environ.get("QDQ_EP_RANDOM_GRAPHS", 150)) // 15


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_cache_in_place_follows_onnxruntime(seed):
    net = Net(seed=seed)
    choose, room = net.rng.choice, 1400 if seed % 3 == 0 else 90
    batch, key_heads, width = int(choose([1, 1, 3])), int(choose([1, 2])), int(choose([16, 48, 80, 128, 256]))
    form = {
        "heads": (key_heads * int(choose([1, 3])), key_heads), "width": width, "turning": int(choose([0, 16, width])),
        "packed": choose([True, False]), "rotary_interleaved": int(choose(2)), "softcap": choose([0.0, 3.0]),
        "local_window_size": int(choose([-1, -1, 1, 7, 300])),
    }  # fmt: skip
    model = attention(net, [room] * batch, 1, room, **form)
    session, peer = qdq_ep.InferenceSession(model, placement="all"), onnxruntime.InferenceSession(model)
    *operands, past_key, past_value, _, _ = net.feed
    cache = {name: qdq_ep.OrtValue.ortvalue_from_numpy(net.feed[name], "wgpu") for name in (past_key, past_value)}
    binding, (result, *presents) = session.io_binding(), (output.name for output in session.get_outputs())
    binding.bind_output(result)
    for (name, value), present in zip(cache.items(), presents):
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(present, value)
    for _ in range(6):
        tokens = int(choose([1, 1, 2, 5, 37]))
        is_prompt = tokens > 1 and (batch > 1 or choose(2))
        lengths = net.rng.integers(*((1, tokens + 1) if is_prompt else (tokens + 1, room + 1)), batch)
        feed = {name: net.normal(batch, tokens, net.feed[name].shape[2]) for name in operands}
        feed |= {"last": np.int32(lengths - 1), "total": np.array(max(tokens, *lengths), np.int32)}
        before = {name: value.numpy() for name, value in cache.items()}
        expected, *written = peer.run(None, feed | before)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        assert_on_gpu(session)
        np.testing.assert_allclose(binding.get_outputs()[0].numpy(), expected, atol=2e-5)
        is_kept = np.arange(room)[:, None] >= np.maximum(lengths, tokens).reshape(-1, 1, 1, 1)
        for (name, value), array in zip(cache.items(), written):
            np.testing.assert_allclose(value.numpy(), np.where(is_kept, before[name], array), atol=2e-6)

"""A decoder's cache stays on the GPU: updated in place, or grown without a copy."""

import decoders
import numpy as np
import pytest
from decoders import CACHE, feed, zeros
from support import assert_identical, assert_on_gpu, in_a_process, kernels

import qdq_ep
from qdq_ep import OrtValue
from qdq_ep.gpu.device import Device

PROMPT = [5, 9, 30, 7, 7, 61, 12, 3, 44, 8, 20]
PASTS, PRESENTS = ([f"{kind}.{name}" for name in CACHE] for kind in ("past_key_values", "present"))


def opened(form, dtype=np.float32):
    return qdq_ep.InferenceSession(decoders.model(form, dtype), placement="all")


def on_gpu(arrays):
    return [OrtValue.ortvalue_from_numpy(array, "wgpu") for array in arrays]


def step(session, inputs, cache, in_place=False):
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("logits")
    for past, present, value in zip(PASTS, PRESENTS, cache):
        binding.bind_ortvalue_input(past, value)
        binding.bind_ortvalue_output(present, value) if in_place else binding.bind_output(present, "wgpu")
    session.run_with_iobinding(binding)
    logits, *presents = binding.get_outputs()
    return logits.numpy(), presents


def assert_as_with_copies(session, inputs, cache, in_place=False):
    expected = session.run(None, inputs | {name: value.numpy() for name, value in zip(PASTS, cache)})
    logits, presents = step(session, inputs, cache, in_place)
    assert_on_gpu(session)
    for ours, wanted in zip([logits, *(value.numpy() for value in presents)], expected, strict=True):
        assert_identical(ours, wanted)
    return presents


def storages(cache):
    return [value.array.storage for value in cache]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mask_length", [None, 32])
def test_one_value_for_past_and_present_is_updated_where_it_lies(dtype, mask_length):
    session, cache = opened("genai", dtype), on_gpu(zeros(40, dtype).values())
    memory, context = storages(cache), 0
    for tokens in (PROMPT, [4], [17], [3, 9, 9], [50]):
        assert_as_with_copies(session, feed("genai", tokens, context, mask_length), cache, in_place=True)
        context += len(tokens)
    assert storages(cache) == memory
    assert kernels(session)[-6:-1] == ["matmul_n_bits.few_rows", "attention.one_query", *["matmul_n_bits.few_rows"] * 3]


def test_an_update_keeps_the_rest_of_the_cache_and_spares_a_second_holder():
    session = opened("genai")
    cache = [OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype, "wgpu") for x in zeros(20).values()]
    step(session, feed("genai", PROMPT), cache, in_place=True)
    before, holder = cache[0].numpy(), OrtValue.ortvalue_from_shape_and_type(cache[0].shape(), np.float32, "wgpu")
    holder.update_inplace(cache[0])
    step(session, feed("genai", [1], 4), cache, in_place=True)
    assert_identical(holder.numpy(), before)
    assert np.flatnonzero((cache[0].numpy() != before).any((0, 1, 3))).tolist() == [4]


def test_a_run_that_fails_leaves_the_context_whole():
    session, cache = opened("genai"), on_gpu(zeros(20).values())
    step(session, feed("genai", PROMPT), cache, in_place=True)
    before = cache[-1].numpy()
    with pytest.raises(qdq_ep.InputError, match="out of data bounds"):
        step(session, feed("genai", [decoders.VOCABULARY], len(PROMPT)), cache, in_place=True)
    assert_identical(cache[-1].numpy()[:, :, : len(PROMPT)], before[:, :, : len(PROMPT)])
    assert_as_with_copies(session, feed("genai", [6], len(PROMPT)), cache, in_place=True)


def test_commands_that_were_finished_for_nothing_leave_the_cache_alone(monkeypatch):
    monkeypatch.setattr("qdq_ep.gpu.next_run._STREAK", 0)
    session, caches = opened("genai"), [on_gpu(zeros(32).values()) for _ in range(2)]
    for cache, context in [(caches[0], n) for n in range(4)] + [(caches[1], n) for n in range(4)]:
        before = [value.numpy() for value in caches[0]]
        step(session, feed("genai", [context + 5], context, 32), cache, in_place=True)
    session.trim()
    for first, second, held in zip(*caches, before):
        assert_identical(first.numpy(), held)
        assert_identical(second.numpy(), held)


def test_a_binding_that_runs_again_notices_every_change():
    session, cache = opened("genai"), on_gpu(zeros(32).values())
    binding, holder = session.io_binding(), on_gpu(zeros(32).values())[0]
    binding.bind_output("logits")
    for past, present, value in zip(PASTS, PRESENTS, cache):
        binding.bind_ortvalue_input(past, value)
        binding.bind_ortvalue_output(present, value)
    reference, repeated = opened("genai"), 0
    for context in range(20):
        inputs = feed("genai", [context], context, 32 if context < 16 else 24)
        expected = reference.run(["logits"], inputs | {name: value.numpy() for name, value in zip(PASTS, cache)})
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array.astype(">i8") if context in (9, 10, 11) else array)
        if context == 5:
            holder.update_inplace(cache[0])
        latest = session.engine.latest
        session.run_with_iobinding(binding)
        repeated += session.engine.latest is latest
        assert_identical(binding.get_outputs()[0].numpy(), expected[0])
    assert repeated > 4 and not holder.numpy()[:, :, 5:].any()
    session.set_providers([("WgpuExecutionProvider", {"placement": "qdq"})])
    session.run_with_iobinding(binding)
    assert session.engine.latest and not cache[0].is_resident


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_concatenated_cache_grows_in_its_own_memory(dtype):
    session = opened("optimum", dtype)
    first = cache = assert_as_with_copies(session, feed("optimum", PROMPT), on_gpu(zeros(0, dtype).values()))
    held = first[0].numpy()
    for context in range(len(PROMPT), len(PROMPT) + 3):
        cache = assert_as_with_copies(session, feed("optimum", [context], context), cache)
    assert storages(cache) == storages(first)
    assert_identical(first[0].numpy(), held)


def test_two_continuations_of_one_past_leave_each_other_alone():
    session = opened("optimum")
    _, past = step(session, feed("optimum", PROMPT), on_gpu(zeros(0).values()))
    one = assert_as_with_copies(session, feed("optimum", [1], len(PROMPT)), past)
    held = [value.numpy() for value in one]
    other = assert_as_with_copies(session, feed("optimum", [70, 71], len(PROMPT)), past)
    assert_as_with_copies(session, feed("optimum", [9], len(PROMPT)), [past[0]] * len(past))
    assert set(storages(one)).isdisjoint(storages(other))
    for value, array in zip(one, held):
        assert_identical(value.numpy(), array)


def test_a_grown_cache_outgrows_its_memory_and_serves_any_reader(net, monkeypatch):
    monkeypatch.setattr("qdq_ep.gpu.resident._CACHE_HEADROOM", 0)
    session, cache, memories = opened("optimum"), on_gpu(zeros(0).values()), set()
    for context in range(0, 24, 2):
        cache = assert_as_with_copies(session, feed("optimum", [context, 5], context), cache)
        memories.add(cache[0].array.storage)
    assert 2 < len(memories) < 8
    reader = qdq_ep.InferenceSession(net.model(net.op("Neg", net.input(cache[0].numpy(), name="x"))), placement="all")
    for x in (cache[0], cache[0].numpy(), cache[0]):
        assert_identical(reader.run(None, {"x": x})[0], -cache[0].numpy())


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_no_token_traces_compiles_or_allocates(tmp_path, monkeypatch, form):
    decoders.folder(tmp_path, form)
    generator = qdq_ep.Generator(tmp_path, placement="all")
    stream = generator.stream(PROMPT * 75, 300, stop=[])
    for _ in range(8):
        next(stream)
    (island,) = generator.session.engine.gpu_islands
    programs, pipelines = len(island.programs.traces), island.device._pipeline.cache_info().misses
    allocated, allocate = [], Device.buffer
    monkeypatch.setattr(Device, "buffer", lambda *given: allocated.append(given) or allocate(*given))
    assert len(list(stream)) == 292 and "attention.one_query_merge" in kernels(generator.session)
    assert (len(island.programs.traces), island.device._pipeline.cache_info().misses) == (programs, pipelines)
    assert len(allocated) < 20


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_a_lost_device_is_a_clear_error(tmp_path, net, form):
    decoders.folder(tmp_path, form)
    script = """
        generator = qdq_ep.Generator("..", placement="all")
        stream = generator.stream([5, 6, 7], 9, stop=[])
        next(stream), next(stream)
        generator.session.engine.device.handle.destroy()
        with pytest.warns(qdq_ep.FallbackWarning), pytest.raises(qdq_ep.AdapterError, match="cannot be read back"):
            next(stream)
    """
    (tmp_path / "run").mkdir()
    model = net.model(net.q(net.input(net.normal(3, 4), name="x")))
    in_a_process(script, model, tmp_path / "run")

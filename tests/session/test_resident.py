"""Values on the GPU are bound where they lie."""

import gc
from collections import Counter

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, f32

from qdq_ep import InferenceSession, OrtValue

COUNT = 8


@pytest.fixture
def calls(device, monkeypatch):
    """How often wgpu is asked to submit, allocate, bind and copy."""
    counts, encoder = Counter(), type(device.handle.create_command_encoder())

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or original(*a, **k))

    if device.checks_bounds:
        pytest.skip("the checks read a counter back")
    for owner, name in ((type(device.queue), "submit"), (encoder, "copy_buffer_to_buffer")):
        count(owner, name)
    for name in ("create_buffer", "create_bind_group"):
        count(type(device.handle), name)
    return counts


def counters(count=COUNT):
    """Each output is its input and 1."""
    net = Net()
    one = net.qdq(net.input(f32([1]), name="one"), 1)
    outputs = [net.op("Add", net.input(net.normal(20), ["n"], f"x{i}"), one) for i in range(count)]
    return InferenceSession(net.model(*outputs), placement="all"), outputs


def on_gpu(array):
    return OrtValue.ortvalue_from_numpy(np.asarray(array, f32), "wgpu")


def bound(session, inputs):
    binding = session.io_binding()
    binding.bind_cpu_input("one", f32([1]))
    for index, value in enumerate(inputs):
        binding.bind_ortvalue_input(f"x{index}", value)
    return binding


def test_bound_outputs_take_one_submit_and_no_copy_or_allocation(calls):
    session, names = counters()
    binding, outputs = bound(session, [on_gpu([i] * 20) for i in range(COUNT)]), [on_gpu([0] * 20) for _ in names]
    for name, value in zip(names, outputs):
        binding.bind_ortvalue_output(name, value)
    storages = [value.array.storage for value in outputs]
    session.run_with_iobinding(binding)
    calls.clear()
    session.run_with_iobinding(binding)
    assert calls == {"submit": 1}
    assert_on_gpu(session)
    assert [value.array.storage for value in outputs] == storages
    assert [value.numpy().tolist() for value in outputs] == [[i + 1] * 20 for i in range(COUNT)]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_loop_that_feeds_its_outputs_back_soon_allocates_nothing(calls, in_place):
    session, names = counters()
    values = [on_gpu([0] * 20) for _ in names]
    binding = bound(session, values)
    for step in range(10):
        if step == 6:
            calls.clear()
        for index, (name, value) in enumerate(zip(names, values)):
            binding.bind_ortvalue_input(f"x{index}", value)
            binding.bind_ortvalue_output(name, value) if in_place else binding.bind_output(name, "wgpu")
        session.run_with_iobinding(binding)
        values = binding.get_outputs()
    assert calls == {"submit": 4}
    assert {number for value in values for number in value.numpy()} == {10}


def test_outputs_for_the_host_come_back_in_the_same_submit(calls):
    session, names = counters()
    binding = bound(session, [on_gpu([i] * 20) for i in range(COUNT)])
    for index, name in enumerate(names):
        binding.bind_output(name, "cpu" if index % 2 else "wgpu")
    calls.clear()
    session.run_with_iobinding(binding)
    uploads = session.engine.device.has_host_memory  # the one input on the host is then a copy too
    assert calls["submit"] <= 2  # wgpu's map submits too
    assert calls["copy_buffer_to_buffer"] == COUNT // 2 + uploads
    assert [value.is_resident for value in binding.get_outputs()] == [True, False] * (COUNT // 2)
    assert [array[0] for array in binding.copy_outputs_to_cpu()] == list(range(1, COUNT + 1))


def test_results_that_are_held_never_change():
    session, (name,) = counters(1)
    held = [on_gpu([0] * 20)]
    for _ in range(12):
        binding = bound(session, held[-1:])
        binding.bind_output(name, "wgpu")
        session.run_with_iobinding(binding)
        held += binding.get_outputs()
    assert [value.numpy()[0] for value in held] == list(range(13))


def test_a_copy_of_a_bound_value_keeps_its_content():
    session, (name,) = counters(1)
    output, copy = on_gpu([5] * 20), on_gpu([0] * 20)
    copy.update_inplace(output)
    binding = bound(session, [on_gpu([0] * 20)])
    binding.bind_ortvalue_output(name, output)
    session.run_with_iobinding(binding)
    assert (output.numpy()[0], copy.numpy()[0]) == (1, 5)


def test_outputs_that_no_kernel_writes_and_outputs_that_share_memory(net):
    x = net.input(net.codes((6, 4)), ["n", 4], "x")
    real = net.dq(x)
    names = x, real, net.op("Identity", real), net.op("Flatten", x, axis=0), net.op("Slice", real, [0], [1], [0])
    names += (*net.op("DynamicQuantizeLinear", real, outputs=3), net.op("Shape", real))
    session = InferenceSession(net.model(*names), placement="all")
    binding = session.io_binding()
    for name, example in zip(names, session.run(None, net.feed)):
        binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(example, "wgpu"))
    sources = [net.codes((6, 4)) for _ in range(3)]
    values = [OrtValue.ortvalue_from_numpy(source, "wgpu") for source in sources]
    for source, value in zip(sources, values):
        binding.bind_ortvalue_input("x", value)
        session.run_with_iobinding(binding)
        for ours, expected in zip(binding.copy_outputs_to_cpu(), session.run(None, {"x": source}), strict=True):
            assert_identical(ours, expected)
    for source, value in zip(sources, values):
        assert_identical(value.numpy(), source)


def test_a_growing_cache_needs_one_program_and_few_buffers(net, calls):
    past, new = net.input(net.normal(2, 1, 8), [2, "length", 8], "past"), net.activations(2, 1, 8)
    session = InferenceSession(net.model(present := net.op("Concat", past, new, axis=1)), placement="all")
    binding, cache = session.io_binding(), on_gpu(net.feed["past"])
    binding.bind_cpu_input("input1", net.feed["input1"])
    binding.bind_output(present, "wgpu")
    for _ in range(200):
        binding.bind_ortvalue_input("past", cache)
        session.run_with_iobinding(binding)
        (cache,) = binding.get_outputs()
    assert calls["create_buffer"] < 20 and len(session.engine.gpu_islands[0].programs.traces) == 1
    first, row = np.split(session.run(None, net.feed)[0], 2, axis=1)
    assert_identical(cache.numpy(), np.concatenate([first, *[row] * 200], axis=1))


def test_prepared_commands_do_not_keep_an_input_alive(device):
    session, _ = counters(1)
    value = on_gpu(np.ones(100_000))
    for _ in range(3):
        session.run(None, {"one": f32([1]), "x0": value})
    gc.collect()
    before = device.allocated_bytes
    del value
    assert device.allocated_bytes <= before - 400_000
    runner = session.engine.gpu_islands[0].runner
    assert not any(loaded.prepared._entries or loaded.groups._entries for loaded in runner._loaded.values())

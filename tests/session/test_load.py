"""Many threads, shapes, sessions and nodes."""

import gc
import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir
import pytest
import wgpu
from support import Net, assert_identical, assert_on_gpu, kernels, oracle

from qdq_ep import InferenceSession


def host_growth(work):
    """The bytes that Python and numpy still hold of what `work` allocated."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def native_objects():
    """What wgpu itself holds. A command buffer that it never frees keeps the buffers that it names."""
    counts = wgpu.diagnostics.wgpu_native_counts.get_dict()
    return {kind: counts[kind]["count"] for kind in ("Buffer", "BindGroup", "CommandBuffer")}


def test_eight_threads_with_many_shapes(session, device, assert_right):
    def run(rows):
        x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
        assert_right(session.run(None, {"x": x}), x)

    def run_all(sizes):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, sizes))

    run_all(range(600, 0, -2))
    gc.collect()
    held = device.allocated_bytes
    run_all(range(1, 600, 2))
    assert kernels(session)
    assert device.allocated_bytes <= held + 4096


def test_host_memory_stops_growing_with_the_number_of_shapes(net):
    session = InferenceSession(net.model(net.q(net.input(net.normal(1), ["n"], "x"))), placement="all")

    def run_all(sizes):
        for size in sizes:
            session.run(None, {"x": np.zeros(size, np.float32)})
        gc.collect()
        return len(gc.get_objects())

    full = run_all(range(4000, 2900, -1))
    assert run_all(range(2900, 1900, -1)) - full < 1000
    assert_on_gpu(session)


@pytest.mark.parametrize("closes", [True, False])
def test_sessions_leave_nothing_behind(device, closes):
    def open_many(count):
        for seed in range(count):
            net = Net(seed=seed)
            y = net.op("BitwiseNot", net.q(net.op("Mul", net.activations(256, 256), net.weights(256, 256))))
            session = InferenceSession(net.model(y), placement="all")
            session.run(None, net.feed)
            assert kernels(session)
            if closes:
                session.close()

    open_many(2)
    gc.collect()
    held = device.allocated_bytes, native_objects()
    assert host_growth(lambda: open_many(10)) < 3 * 256 * 256
    assert (device.allocated_bytes, native_objects()) == held


def test_dropped_models_are_freed_though_python_sees_no_need_to_collect(net):
    model = onnx.load_from_string(net.model(net.op("Mul", net.activations(1), net.weights(2048, 4096))))
    model.graph.name = "large"
    gc.disable()
    try:
        for _ in range(8):
            InferenceSession(model, placement="all").close()
        graphs = [item for item in gc.get_objects() if type(item) is onnx_ir.Graph and item.name == "large"]
    finally:
        gc.enable()
    assert 1 <= len(graphs) <= 3


def chain(length, cpu_every=0):
    net = Net()
    x = net.input(net.codes(8))
    for index in range(length // 3):
        x = net.q(net.op("Abs", net.dq(x, 0.05 + index % 7 / 1000)))
        if cpu_every and index % cpu_every == 0:
            x = net.op("BitwiseNot", x)
    return net, x


def calls_in(work):
    """A measure of work that does not depend on the machine's load."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("cpu_every", [0, 10])
def test_loading_is_linear(cpu_every):
    models = [net.model(y) for net, y in (chain(length, cpu_every) for length in (300, 1500))]
    InferenceSession(models[0], placement="all")
    small, large = (calls_in(lambda model=model: InferenceSession(model, placement="all")) for model in models)
    assert large < 5.5 * small


@pytest.mark.parametrize("placement", ["all", "qdq"])
def test_a_graph_deeper_than_the_recursion_limit_loads_in_any_order_and_runs(placement):
    net = Net()
    x = net.activations(8)
    for _ in range(2 * sys.getrecursionlimit()):
        x = net.op("Neg", x)
    y = net.q(x)
    net.nodes.reverse()
    session = InferenceSession(net.model(y), placement=placement)
    assert_identical(session.run(None, net.feed)[0], oracle(net.model(y), net.feed)[0])
    assert session.explain()[0].kernel

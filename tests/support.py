"""Builds small models, and checks that they ran on the GPU and ran right."""

import itertools
import subprocess
import sys
import textwrap

import numpy as np
import onnx
from onnx import helper, numpy_helper

import qdq_ep
from qdq_ep.cpu.island import Oracle
from qdq_ep.graph.graph import Graph
from qdq_ep.graph.passes.tables import LOOKUP
from qdq_ep.tools.compare.verdict import distance, verify

f32 = np.float32


class Net:
    """A model in the making. An op takes value names; any other argument becomes an initializer."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.feed = [], [], [], {}
        self._numbers = itertools.count()

    def input(self, array, shape=None, name=None):
        name, array = name or f"input{len(self.inputs)}", np.asarray(array)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, array.shape if shape is None else shape))
        self.feed[name] = array
        return name

    def constant(self, value, name=None):
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op_type, *inputs, outputs=1, name=None, domain="", **attributes):
        number = next(self._numbers)
        name = f"{op_type}{number}" if name is None else name
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"value{number}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def choose(self, condition, then, otherwise):
        """An If. Each branch is a function that adds nodes, and returns its result."""
        branches = {}
        for name, build in (("then_branch", then), ("else_branch", otherwise)):
            first = len(self.nodes)
            result = onnx.ValueInfoProto(name=build())
            branches[name] = helper.make_graph(self.nodes[first:], name, [], [result])
            del self.nodes[first:]
        return self.op("If", condition, **branches)

    def codes(self, shape, dtype=np.uint8):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), f32)

    def q(self, x, scale=0.05, zero=np.uint8(128), **attributes):  # noqa: B008
        return self.op("QuantizeLinear", x, f32(scale), zero, **attributes)

    def dq(self, x, scale=0.05, zero=np.uint8(128), **attributes):  # noqa: B008
        return self.op("DequantizeLinear", x, f32(scale), zero, **attributes)

    def qdq(self, x, scale=0.05, zero=np.uint8(128)):  # noqa: B008
        return self.dq(self.q(x, scale, zero), scale, zero)

    def activations(self, *shape, dims=None):
        """A uint8 input, dequantized."""
        return self.dq(self.input(self.codes(shape), dims), 0.03, np.uint8(121))

    def weights(self, *shape, axis=0, dtype=np.int8, symmetric=True):
        """Per-channel weights, scaled so that a product with them keeps the size of its input."""
        count = shape[axis]
        scale = self.rng.uniform(0.5, 1.5, count) / (74 * np.sqrt(np.prod(shape) / count))
        zero = np.zeros(count, dtype) if symmetric else self.codes(count, dtype)
        return self.dq(self.codes(shape, dtype), scale, zero, axis=axis)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*item) for item in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def oracle(model, feed):
    graph = Graph(model, feed)
    return Oracle(graph)(graph.ancestors(graph.outputs, bool), {v: feed[v.name] for v in graph.inputs}, graph.outputs)


def kernels(session):
    """The kernel of each dispatch in the latest run."""
    runs = [step.run for step in session.engine.latest.steps if step.run]
    return [dispatch.variant for run in runs for dispatch in run.dispatches]


def families(session):
    """The same, whichever way each kernel multiplies or divides its depth."""
    return [name.removesuffix("_matrix").removesuffix("_split") for name in kernels(session)]


def weight_bytes(*islands):
    return sum(buffer.size for buffer in set().union(*(island.runner.memory.constants.buffers for island in islands)))


def is_one_table(session):
    (island,) = session.engine.gpu_islands
    lookups = [step for step in island.programs.lowering.steps if step.op == LOOKUP]
    return kernels(session) == ["elementwise.map"] and len(lookups) == 1


def assert_on_gpu(session):
    assert [record for record in session.explain() if record.provider == "cpu"] == []
    assert any(record.provider == "wgpu" for record in session.explain())


def assert_identical(ours, expected):
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
    if ours.tobytes() != expected.tobytes():
        with np.errstate(invalid="ignore"):
            wrong = distance(ours, expected) > 0
        assert not wrong.any(), f"at {np.argwhere(wrong)[:4].tolist()}: {ours[wrong][:4]}, not {expected[wrong][:4]}"


def check(model, *feeds, placement="all"):
    """Every node runs on the GPU and every kernel passes the verdict, on each feed. Returns the session."""
    session = qdq_ep.InferenceSession(model, placement=placement)
    for feed in feeds:
        verdict = verify(session.engine_for(feed), feed)
        assert_on_gpu(session)
        assert verdict.checks
        assert [failed for failed in verdict.checks if not failed.passed] == []
    return session


def check_exact(model, *feeds, placement="all"):
    """Every node runs on the GPU, and the outputs have the oracle's bits. Returns the session."""
    session = qdq_ep.InferenceSession(model, placement=placement)
    for feed in feeds:
        outputs = session.run(None, feed)
        assert_on_gpu(session)
        for ours, expected in zip(outputs, oracle(model, feed), strict=True):
            assert_identical(ours, expected)
    return session


def in_a_process(script, model, tmp_path):
    """For what would spoil the device that the other tests share. The script has `model`, `x` and `session`."""
    (tmp_path / "model.onnx").write_bytes(model)
    prologue = """
        import os, warnings, numpy as np, pytest, qdq_ep
        model, x = "model.onnx", np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
        session = qdq_ep.InferenceSession(model, placement="all")
        expected = session.run(None, {"x": x})
        assert session.explain()[0].kernel
    """
    command = [sys.executable, "-c", textwrap.dedent(prologue) + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

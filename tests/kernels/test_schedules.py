"""Kernels as data: every configuration is right, needs no new trace, and has the name of what it renders."""

from unittest import mock

import jinja2.meta
import numpy as np
import pytest
from support import Net, assert_identical, check_exact, kernels, oracle

import qdq_ep
from qdq_ep.compiler import library
from qdq_ep.compiler.schedule.map import Map
from qdq_ep.gpu.runner import Piece
from qdq_ep.gpu.timing import time_dispatches
from qdq_ep.tools.kernels.cases import read_cases
from qdq_ep.tools.kernels.rendering import plan_of

CASES = {
    f"{package}-{case.name}": case
    for package in library.packages()
    for case in read_cases(library.ROOT / package / "test.json")
}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@cases
def test_every_candidate_runs_and_is_timed_from_one_trace(case, adapter_for_case):
    model, feed = case.build()
    session = qdq_ep.InferenceSession(model, placement="all")
    (island,) = map(session.engine.gpu_island, session.engine.islands)
    ((plan, inputs),) = island.prepare(feed).pieces
    expected = island.runner.run([Piece(plan, inputs)])
    index = max(index for index, dispatch in enumerate(plan.dispatches) if dispatch.variant in case.kernels)
    candidates = plan.candidates(index)
    assert len(candidates) > 1 and candidates[0] is plan.dispatches[index]
    for dispatch in candidates[1:]:
        island.trim()  # so that no earlier result can stand in for this one
        piece = Piece(plan.using(index, dispatch), inputs)
        for name, result in island.runner.run([piece]).items():
            if not dispatch.kernel.spec.sums_floats:
                assert_identical(result, expected[name])
            else:  # a float sum in another order
                last_place = np.finfo(np.float16).eps if result.dtype == np.float16 else 1e-7
                np.testing.assert_allclose(result, expected[name], last_place, 1e-5 * np.abs(expected[name]).max())
    assert time_dispatches(island.runner, piece, None, 1)[0, index] > 0
    assert len(island.programs.traces) == 1


@cases
def test_no_two_configurations_render_the_same_shader(case):
    plan = plan_of(case)
    for index in range(len(plan.dispatches)):
        variants = {}
        for dispatch in plan.candidates(index):
            assert variants.setdefault(dispatch.source, dispatch.variant) == dispatch.variant


@pytest.mark.parametrize("package", library.packages())
def test_variants_differ_in_what_their_templates_read(package):
    def read(template):
        return jinja2.meta.find_undeclared_variables(
            library._environment().parse((library.ROOT / template).read_text())
        )

    variants = library.variants(package)
    for position, variant in enumerate(variants):
        assert set(variant.when) <= set().union(*map(read, (*variant.templates, "lib/prelude.wgsl.jinja")))
        for other in variants[:position]:
            is_exclusive = any(other.when.get(key, wanted) != wanted for key, wanted in variant.when.items())
            assert is_exclusive or other.templates[0] != variant.templates[0]


def test_a_batch_size_that_picks_other_kernels_needs_no_trace():
    net = Net()
    x = net.input(net.codes((1, 16, 14, 14)), ["n", 16, 14, 14], "x")
    sums = net.op("ConvInteger", x, net.codes((16, 1, 3, 3), np.int8), group=16, pads=[1] * 4)
    codes = net.q(net.op("Cast", sums, to=1), 300)
    wide = net.op("Cast", net.op("ConvInteger", codes, net.codes((96, 16, 1, 1), np.int8)), to=1)
    model = net.model(net.op("DynamicQuantizeLinear", net.op("Concat", wide, wide, axis=1), outputs=3)[0])
    session, used = check_exact(model, net.feed), set()
    for batch in (1, 90, 2):
        feed = {"x": net.codes((batch, 16, 14, 14))}
        assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
        used.update(kernels(session))
    assert {"conv.separable", "conv.depthwise", "dynamic_quantize_linear.range"} <= used
    assert "dynamic_quantize_linear.single_pass" in used
    assert len(session.engine.gpu_islands[0].programs.traces) == 1


def test_an_interrupted_plan_leaves_nothing_half_done(monkeypatch):
    net = Net()
    model = net.model(net.q(net.input(net.normal(3), ["n"], "x")))
    session, feed = check_exact(model, net.feed), {"x": net.normal(9)}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Map, "workgroups", mock.Mock(side_effect=KeyboardInterrupt))
        session.run(None, feed)
    assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
    assert len(kernels(session)) == 1

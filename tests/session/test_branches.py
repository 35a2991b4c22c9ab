"""An If whose condition the host can know runs its chosen branch inside the island around it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import Net, assert_identical, assert_on_gpu, check, check_exact, f32, oracle, weight_bytes

import qdq_ep
from qdq_ep.lowering import branches, programs


def scaled(net, x, factor):
    return net.qdq(net.op("Mul", x, f32(factor)))


def either(net, condition, x):
    return net.choose(condition, lambda: scaled(net, x, 2), lambda: scaled(net, x, -3))


def is_long(net, x):
    return net.op("Greater", net.op("Shape", x, end=1), [2])


CONDITIONS = {
    "a fed flag": lambda net, x: net.input([True], name="flag"),
    "a negated flag": lambda net, x: net.op("Not", net.input([True], name="flag")),
    "a fed position": lambda net, x: net.op("Equal", net.input(np.int64(0), name="position"), np.int64(0)),
    "a fed float": lambda net, x: net.op("Less", net.input(f32(0), name="level"), f32(0.5)),
    "an input's shape": lambda net, x: is_long(net, "x"),
    "a result's shape": lambda net, x: is_long(net, net.op("Concat", x, x, axis=0)),
    "another If's shape": lambda net, x: is_long(net, either(net, is_long(net, "x"), x)),
}


def feeds(net):
    for rows, number in ((1, 0), (3, 1), (1, 0), (4, 7)):
        given = {"x": net.normal(rows, 4), "flag": np.array([not number]), "position": np.array(number)}
        yield {name: array for name, array in (given | {"level": np.array(number, f32)}).items() if name in net.feed}


def rows(net):
    return net.qdq(net.input(net.normal(1, 4), ["n", 4], "x"))


@pytest.mark.parametrize("condition", CONDITIONS)
def test_the_chosen_branch_joins_the_island(net, condition):
    x = rows(net)
    model = net.model(net.q(net.op("Add", either(net, CONDITIONS[condition](net, x), x), x)))
    session = check_exact(model, *feeds(net))
    assert len(session.engine.latest.steps) == 1
    assert len(session.variants.engines) == 3
    check(model, *feeds(net))


@pytest.mark.parametrize("value", [True, False])
def test_a_constant_condition(net, value):
    check_exact(net.model(either(net, net.op("Not", np.array(value)), rows(net))), net.feed)


def test_nested_ifs_report_the_nodes_that_ran_once(net):
    x, flag = rows(net), net.input([True], name="flag")
    y = net.choose(flag, lambda: net.op("Neg", either(net, is_long(net, x), x)), lambda: net.op("Abs", x))
    session = check_exact(model := net.model(y), *feeds(net))
    assert [r.op_type for r in session.explain()][2:] == ["If", "Abs"]
    feed = {"x": net.normal(3, 4), "flag": np.array([True])}
    records = qdq_ep.explain(session, feed).nodes
    assert [r.op_type for r in records if r.provider == "wgpu"][2:] == [
        "Mul",
        "QuantizeLinear",
        "DequantizeLinear",
        "Neg",
    ]
    assert [r.reason.split()[-5] for r in records if r.op_type == "If"] == ["then_branch"] * 2
    names = [record.name for record in records]
    assert len(names) == len(set(names))
    (product,) = (record.name for record in records if record.op_type == "Mul")
    assert sum(product in kernel.nodes for kernel in qdq_ep.profile(session, feed, runs=1).kernels) == 1
    result = qdq_ep.compare(model, [feed, feed | {"flag": np.array([False])}, feed])
    assert result.passed and any(product in done.nodes for done in result.checks)
    assert (result.accuracy.feeds, len(result.accuracy.tensors)) == (2, 2)


def test_branches_share_their_weights_even_if_each_has_a_copy(net):
    x, codes = net.input(net.codes((2, 256)), name="x"), net.codes((256, 512))

    def branch(name):
        nodes = [helper.make_node("MatMulInteger", [x, "w"], ["sums"]), helper.make_node(name, ["sums"] * 2, ["y"])]
        return helper.make_graph(
            nodes, name, [], [onnx.ValueInfoProto(name="y")], [numpy_helper.from_array(codes, "w")]
        )

    y = net.op("If", net.input(True, name="flag"), then_branch=branch("Add"), else_branch=branch("Max"))
    session = check_exact(net.model(y), net.feed, net.feed | {"flag": np.array(False)})
    islands = [island for engine in session.variants.engines for island in engine.gpu_islands]
    assert len(islands) == 2 and codes.size <= weight_bytes(*islands) < 1.1 * codes.size
    assert not [island for engine in session.variants.engines for island in engine.cpu_islands.opened]


def test_names_that_were_local_to_a_branch_may_clash():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        clash (uint8[4] codes, bool flag) => (float[4] y, float[4] z, float[4] twice, float[4] fixed)
        <float s = {0.5}> {
          x = DequantizeLinear(codes, s)
          first, twice, fixed = If(flag) <
            then_branch = a () => (float[4] y, float[4] y, float[4] k) <float[4] k = {1, 2, 3, 4}> {
              [n] y = Neg(x) },
            else_branch = b () => (float[4] y, float[4] t, float[4] k) {
              t = Abs(x)  [n] y = Add(t, x)  k = Neg(y) }>
          y = If(flag) <
            then_branch = c () => (float[4] u) <float[4] k = {5, 6, 7, 8}> { [n] t = Sin(first)  u = Mul(t, k) },
            else_branch = d () => (float[4] u) { [n] t = Neg(first)  u = Sub(t, x) }>
          [n] z = Add(y, x)
        }
    """)
    session = qdq_ep.InferenceSession(model, placement="all")
    x, k = f32([0.5, 1, 1.5, 4.5]), f32([1, 2, 3, 4])
    sine = np.sin(-x) * (k + 4)
    for flag, expected in ((True, [sine, sine + x, -x, k]), (False, [-3 * x, -2 * x, x, -2 * x])):
        outputs = session.run(None, {"codes": np.uint8([1, 2, 3, 9]), "flag": np.array(flag)})
        np.testing.assert_allclose(outputs, expected, atol=1e-5)
        assert {record.provider for record in session.explain() if record.op_type == "Neg"} == {"wgpu"}


def test_an_if_inside_a_function_and_a_function_inside_an_if():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        calls (uint8[4] codes, bool flag) => (float[4] y) <float s = {0.5}> {
          x = DequantizeLinear(codes, s)
          y = If(flag) <then_branch = a () => (float[4] u) { u = local.Pick(x, flag) },
                        else_branch = b () => (float[4] u) { v = Abs(x)  u = local.Pick(v, flag) }>
        }
        <domain: "local", opset_import: ["": 21]>
        Pick (a, c) => (r) {
          r = If(c) <then_branch = t () => (p) { p = Neg(a) }, else_branch = e () => (q) { q = Add(a, a) }>
        }
    """).SerializeToString()
    session = check_exact(model, *({"codes": np.uint8([1, 2, 3, 9]), "flag": np.array(flag)} for flag in (True, False)))
    assert [(record.name, record.provider) for record in session.explain()][1:] == [
        ("If#1", "folded"),
        ("If#1/else_branch/Abs#0", "wgpu"),
        ("If#1/else_branch/Pick#1", "wgpu"),
    ]


def test_a_condition_on_computed_values_stays_on_the_cpu(net):
    x = rows(net)
    y = either(net, net.op("Greater", net.op("ReduceSum", net.op("Tile", x, [1, 1]), keepdims=0), f32(0)), x)
    session = qdq_ep.InferenceSession(model := net.model(y), placement="all")
    for sign in (1, -1):
        feed = {"x": abs(net.normal(1, 4)) * f32(sign)}
        assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
    assert "does not know its condition" in session.explain()[-1].reason


def test_the_other_branch_may_be_impossible_for_this_feed(net):
    x = rows(net)
    is_single = net.op("Equal", net.op("Shape", x, end=1), [1])
    check_exact(
        net.model(net.q(net.choose(is_single, lambda: net.op("Squeeze", x, [0]), lambda: net.op("Neg", x)))),
        *feeds(net),
    )


def test_a_flag_of_several_elements_is_a_clear_error(net):
    model = net.model(either(net, net.input([True], ["flags"], "flag"), rows(net)))
    session = check_exact(model, net.feed)
    with pytest.raises(qdq_ep.InputError, match="exactly one element"):
        session.run(None, net.feed | {"flag": np.array([True, False])})


def test_a_fed_initializer_can_change_the_branch(net):
    net.input(True, name=net.constant(np.array(True), "flag"))
    model, x = net.model(either(net, "flag", rows(net))), {"x": net.normal(2, 4)}
    check_exact(model, x, x | {"flag": np.array(False)}, x | {"flag": np.array(True)}, x)


def test_threads_take_different_branches_and_close_frees_them_all(net, device):
    model = net.model(either(net, net.input([True], name="flag"), rows(net)))
    given = list(feeds(net)) * 5
    session = qdq_ep.InferenceSession(model, placement="all")
    with ThreadPoolExecutor(4) as threads:
        for feed, (result,) in zip(given, threads.map(lambda feed: session.run(None, feed), given)):
            assert_identical(result, oracle(model, feed)[0])
    before = device.allocated_bytes
    session.close()
    assert_on_gpu(session)
    assert device.allocated_bytes < before and not any(engine.gpu_islands for engine in session.variants.engines)
    with pytest.raises(qdq_ep.ClosedError):
        session.run(None, given[0])


def test_branches_with_no_work_for_the_gpu_share_one_cpu_session():
    net = Net()
    x = net.input(np.ones(3, np.float64), name="x")
    half = net.input(np.ones((1, 16), np.float16))
    operands = half, net.codes((2, 1, 8)), np.ones(2, np.float16)
    product = net.op("MatMulNBits", *operands, K=16, N=2, block_size=16, domain="com.microsoft")
    y = net.choose(net.input(True, name="flag"), lambda: net.op("Neg", x), lambda: net.op("Abs", x))
    session = qdq_ep.InferenceSession(net.model(y, product), placement="qdq")
    assert [session.run([y], net.feed | {"flag": np.array(flag)})[0][0] for flag in (True, False)] == [-1, 1]
    assert len(session.variants.engines) == 1


def test_a_cpu_island_outside_the_ifs_is_opened_once_for_all_branches(net):
    x = net.op("Einsum", net.input(net.normal(1, 256), name="x"), net.normal(256, 256), equation="ab,bc->ac")
    model = net.model(either(net, net.input(True, name="flag"), net.qdq(x)))
    session = qdq_ep.InferenceSession(model, placement="all")
    for flag in (True, False):
        feed = net.feed | {"flag": np.array(flag)}
        np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], atol=0.16)
    assert len({island for engine in session.variants.engines for island in engine.cpu_islands.opened}) == 1


def test_cpu_islands_with_the_same_names_but_other_weights_stay_apart(net):
    x = net.qdq(net.input(net.normal(1, 256), name="x"))

    def branch():
        nodes = [helper.make_node("Einsum", [x, "w"], ["y"], "product", equation="ab,bc->ac")]
        weights = numpy_helper.from_array(net.normal(256, 256), "w")
        return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="y")], [weights])

    model = net.model(net.op("If", net.input(True, name="flag"), then_branch=branch(), else_branch=branch()))
    session = qdq_ep.InferenceSession(model, placement="all")
    for flag in (True, False):
        feed = net.feed | {"flag": np.array(flag)}
        np.testing.assert_allclose(session.run(None, feed)[0], oracle(model, feed)[0], atol=1e-3)


def test_many_choices_free_their_activations_and_past_a_limit_stay_on_the_cpu(net, monkeypatch):
    monkeypatch.setattr(branches, "_MOST_GRAPHS", 7)
    x = rows(net)
    for index in range(3):
        x = either(net, net.input(True, name=f"flag{index}"), x)
    session = qdq_ep.InferenceSession(model := net.model(x), placement="all")
    for choice in range(8):
        feed = net.feed | {f"flag{index}": np.array(bool(choice >> index & 1)) for index in range(3)}
        assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
    islands = [island for engine in session.variants.engines for island in engine.gpu_islands]
    assert len(islands) == 7 and sum(bool(island.runner.memory.activation_bytes) for island in islands) == 3


def test_a_new_fed_float_does_not_trace_the_model_again(net, monkeypatch):
    x = either(net, is_long(net, net.op("Neg", rows(net))), net.qdq("x"))
    session = check_exact(net.model(either(net, CONDITIONS["a fed float"](net, x), x)), net.feed)
    traced, trace = [], programs.trace
    monkeypatch.setattr(
        programs, "trace", lambda lowering, *rest: traced.extend(lowering.steps) or trace(lowering, *rest)
    )
    session.run(None, net.feed | {"level": np.array(0.25, f32)})
    assert [step.op[1] for step in traced] == ["Less"]


def test_a_branch_that_fails_does_so_every_time(net):
    x = rows(net)
    y = net.choose(
        net.input(True, name="flag"),
        lambda: net.op("Add", x, net.op("Gather", f32([1]), [5])),
        lambda: net.op("Neg", x),
    )
    session = check_exact(net.model(y), net.feed | {"flag": np.array(False)})
    for _ in range(2):
        with pytest.raises(qdq_ep.InputError, match="out of data bounds"):
            session.run(None, net.feed)


def test_an_unknown_op_beside_an_if_is_found_at_opening(net):
    y = net.op("NoSuchOp", either(net, net.input(True), rows(net)))
    with pytest.raises(qdq_ep.ModelError, match="NoSuchOp"):
        qdq_ep.InferenceSession(net.model(y), placement="all")


def test_accuracy_looks_into_the_float_models_branch_too():
    def build(round_off):
        net = Net()
        x = net.input(net.normal(8, 4), ["n", 4], "x")
        y = net.choose(net.input(True, name="flag"), lambda: net.op("Neg", round_off(net, x)), lambda: net.op("Abs", x))
        return net.model(y), net.feed

    (quantized, feed), (original, _) = build(lambda net, x: net.qdq(x)), build(lambda net, x: x)
    (tensor,) = qdq_ep.measure_accuracy(quantized, feed, original).tensors
    assert 30 < tensor.accumulated_sqnr < 45

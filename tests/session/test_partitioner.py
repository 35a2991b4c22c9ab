"""Each situation that the partitioner must hold for, under both placements that force work to the GPU."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import Net, assert_identical, check_exact, f32, oracle

import qdq_ep
from qdq_ep.errors import Cause, Declined
from qdq_ep.gpu import adapters
from qdq_ep.runtime import engine
from qdq_ep.runtime.placement import say_once


@pytest.fixture(params=["all", "qdq"])
def placement(request):
    return request.param


def run(model, *feeds, placement):
    """The outputs have the oracle's bits, some kernel ran, and whatever did not has its reason."""
    session = qdq_ep.InferenceSession(model, placement=placement)
    for feed in feeds:
        for ours, expected in zip(session.run(None, feed), oracle(model, feed), strict=True):
            assert_identical(ours, expected)
        records = session.explain()
        assert any(record.kernel for record in records)
        assert all(record.reason for record in records if record.provider != "wgpu")
    return session


def providers(session, op_type):
    return [record.provider for record in session.explain() if record.op_type == op_type]


def on_cpu(net, x):
    """An exact op that has no kernel."""
    return net.op("ReverseSequence", x, np.array([2, 1]), batch_axis=0, time_axis=1)


def hidden(net, flag):
    """The same flag, by way of a value that the host does not plan with."""
    between = net.op("RandomUniform", shape=[1], low=0.1, high=0.9)
    return net.op("Greater", net.op("Cast", flag, to=1), between)


def body(nodes, outputs, inputs=()):
    return helper.make_graph(nodes, "body", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])


def test_symbolic_dimensions_change_between_runs(placement):
    net = Net()
    model = net.model(net.qdq(net.input(net.normal(1, 1, 3), ["batch", None, 3], "x")))
    feeds = [{"x": net.normal(*shape, 3)} for shape in [(2, 5), (1, 1), (7, 64), (0, 4), (2, 5), (3, 3)]]
    check_exact(model, *feeds, placement=placement)


def test_an_input_of_unknown_rank(placement):
    net = Net()
    net.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    feeds = [{"x": net.normal(*shape)} for shape in [(4,), (), (2, 3, 5)]]
    check_exact(net.model(net.qdq("x")), *feeds, placement=placement)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)])
def test_empty_and_rank_0_tensors_cross_every_edge(placement, shape):
    net = Net()
    codes = net.q(net.input(net.normal(*shape)))
    session = run(net.model(net.dq(net.op("BitwiseNot", codes)), codes), net.feed, placement=placement)
    assert [record.provider for record in session.explain()] == ["wgpu", "cpu", "wgpu"]


def test_a_dq_with_several_consumers_that_is_an_output_too(placement):
    net = Net()
    x = net.activations(2, 3, 4)
    outputs = [x, net.q(x, 0.07), net.q(net.op("Add", x, on_cpu(net, x))), net.op("Relu", x)]
    session = run(net.model(*outputs), net.feed, placement=placement)
    assert providers(session, "DequantizeLinear") + providers(session, "QuantizeLinear") == ["wgpu"] * 3


def test_no_path_leaves_an_island_and_comes_back(placement):
    net = Net()
    x = net.activations(2, 3, 4)
    for _ in range(3):
        x = net.qdq(net.op("Add", x, on_cpu(net, net.qdq(x))))
    session = run(net.model(x), net.feed, placement=placement)
    ready = set(session.engine.graph.inputs)
    for island in session.engine.islands:
        assert ready.issuperset(island.inputs)
        ready.update(island.outputs)
    assert [island.on_gpu for island in session.engine.islands] == [True, False] * 3 + [True]
    assert {r.reason for r in session.explain() if r.op_type == "ReverseSequence"} == {
        "ReverseSequence has no kernel"
        if placement == "all"
        else "placement qdq takes only Q, DQ and BatchNormalization"
    }


def test_values_read_only_inside_an_if(placement):
    net = Net()
    x, weights = net.activations(2, 3), net.weights(2, 3)
    folded = net.op("Neg", f32([1, 2, 3]))
    flag = hidden(net, net.input(True, name="flag"))
    inner = helper.make_node(
        "If",
        [flag],
        ["inner"],
        then_branch=body([helper.make_node("Add", [x, folded], ["sum"])], ["sum"]),
        else_branch=body([helper.make_node("Neg", [x], ["negated"])], ["negated"]),
    )
    other = body([helper.make_node("Identity", [weights], ["copy"])], ["copy"])
    y = net.op("If", flag, then_branch=body([inner], ["inner"]), else_branch=other)
    session = run(net.model(net.q(y), y), net.feed, net.feed | {"flag": np.array(False)}, placement=placement)
    assert providers(session, "DequantizeLinear")[0] == providers(session, "QuantizeLinear")[0] == "wgpu"


def test_values_read_only_inside_a_loop(placement):
    net = Net()
    x = net.activations(2, 3)
    inputs = [
        helper.make_tensor_value_info(*info)
        for info in [("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("total", TensorProto.FLOAT, [2, 3])]
    ]
    nodes = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Add", ["total", x], ["next"])]
    trips = net.input(np.int64(3), name="trips")
    y = net.op("Loop", trips, np.array(True), np.ones((2, 3), f32), body=body(nodes, ["again", "next"], inputs))
    session = run(net.model(net.q(y)), net.feed, net.feed | {"trips": np.array(0)}, placement=placement)
    assert [record.provider for record in session.explain()] == ["wgpu", "cpu", "wgpu"]


def test_initializers_obey_the_feed_and_then_return_to_their_defaults(placement, tmp_path):
    net = Net()
    scale, weights = net.constant(f32(0.5), "scale"), net.constant(net.codes(4), "weights")
    net.input(f32(0.5), name=scale), net.input(net.codes(4), name=weights)
    x = net.input(net.normal(4), name="x")
    model = net.model(net.op("QuantizeLinear", x, scale), net.op("DequantizeLinear", weights, scale))
    path = tmp_path / "model.onnx"
    path.write_bytes(model)
    session = qdq_ep.InferenceSession(path, placement=placement)
    path.unlink()
    for overrides in [{}, {"scale": f32(0.01)}, {"scale": f32(0.2)}, {"weights": net.codes(4)}, {}]:
        feed = {name: np.asarray(array) for name, array in overrides.items()} | {"x": net.feed["x"]}
        for ours, expected in zip(session.run(None, feed), oracle(model, feed), strict=True):
            assert_identical(ours, expected)
        assert [record.provider for record in session.explain()] == ["wgpu", "wgpu" if overrides else "folded"]


def test_scales_that_are_inputs_or_computed(placement):
    net = Net()
    x, scale = net.input(net.normal(2, 3), name="x"), net.input(f32([0.1, 0.2, 0.3]), name="scale")
    zero = net.input(net.codes(3), name="zero")
    codes = net.op("QuantizeLinear", x, scale, zero)
    y = net.op("DequantizeLinear", codes, net.op("LpNormalization", scale, axis=0), zero)
    feeds = net.feed, net.feed | {"scale": f32([1, 0.01, 3]), "zero": net.codes(3)}
    session = run(net.model(y), *feeds, placement=placement)
    assert providers(session, "QuantizeLinear") + providers(session, "DequantizeLinear") == ["wgpu"] * 2


def test_scales_that_are_quantized_themselves(placement):
    net = Net()
    scale = net.op("DequantizeLinear", net.input(net.codes(3)), f32(0.001))
    x = net.op("DequantizeLinear", net.input(net.codes((2, 3))), scale)
    run(net.model(net.q(net.op("Add", x, on_cpu(net, x)))), net.feed, placement=placement)


def test_unnamed_nodes_are_reported_by_type_and_position(placement):
    net = Net()
    model = onnx.load_from_string(net.model(net.q(on_cpu(net, net.activations(2, 3)))))
    for node in model.graph.node:
        node.ClearField("name")
    session = run(model, net.feed, placement=placement)
    assert [r.name for r in session.explain()] == ["DequantizeLinear#0", "ReverseSequence#1", "QuantizeLinear#2"]


def test_nodes_out_of_order_keep_their_order_in_the_report(placement):
    net = Net()
    y = net.q(on_cpu(net, net.activations(2, 3)))
    net.nodes.reverse()
    assert [r.island for r in run(net.model(y), net.feed, placement=placement).explain()] == [2, 1, 0]


def test_model_local_functions_are_inlined_and_reported_as_given(placement):
    net, opsets = Net(), [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    pair = [
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"]),
    ]
    for node in pair:
        node.attribute.append(helper.make_attribute_ref("axis", onnx.AttributeProto.INT))
    call = helper.make_node("Round", ["x", "s"], ["y"], domain="local", axis=1)
    x = net.op("Round", net.input(abs(net.normal(2, 3))), f32([0.1, 0.2]), domain="local", axis=0)
    y = net.op("Outer", on_cpu(net, x), f32([0.3, 0.4, 0.5]), domain="local")
    model = onnx.load_from_string(net.model(y))
    model.functions.append(helper.make_function("local", "Round", ["x", "s"], ["y"], pair, opsets[:1], ["axis"]))
    model.functions.append(helper.make_function("local", "Outer", ["x", "s"], ["y"], [call], opsets))
    session = run(model, net.feed, placement=placement)
    assert [(r.op_type, r.provider) for r in session.explain()][::2] == [("Round", "wgpu"), ("Outer", "wgpu")]
    assert_identical(session.run(None, net.feed)[0], literally(model, net.feed)[0])


def literally(model, feed):
    """onnxruntime on the file itself, so that a fault of our loader cannot reach both sides."""
    options = qdq_ep.SessionOptions()
    options.graph_optimization_level = qdq_ep.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_external_data(placement, tmp_path, dtype):
    net = Net()
    weights = net.dq(net.rng.integers(-8, 8, (3, 5)).astype(dtype), 0.1, np.zeros((), dtype))
    offset = net.op("Constant", value=numpy_helper.from_array(net.normal(5)))
    model = net.model(net.q(net.op("Add", net.op("Mul", net.activations(3, 5), weights), offset)))
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert_identical(run(path, net.feed, placement=placement).run(None, net.feed)[0], oracle(model, net.feed)[0])


NARROW = ["int4", "uint4", "int2", "uint2", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("dtype", [getattr(ml_dtypes, name) for name in NARROW])
def test_narrow_types_cross_an_islands_edge_both_ways(placement, dtype):
    net = Net(25)
    zero = np.zeros((), dtype)
    codes = net.q(net.input(net.normal(3, 5)), 0.5, zero)
    branch = body([helper.make_node("Cast", [codes], ["wide"], to=TensorProto.FLOAT)], ["wide"])
    wide = net.op("If", hidden(net, net.input(True)), then_branch=branch, else_branch=branch)
    again = net.op("Cast", wide, to=helper.np_dtype_to_tensor_dtype(zero.dtype))
    session = run(
        net.model(codes, again, net.dq(again, 0.5, zero), net.dq(codes, 0.5, zero)), net.feed, placement=placement
    )
    assert providers(session, "QuantizeLinear") + providers(session, "DequantizeLinear") == ["wgpu"] * 3
    outputs = session.run(None, net.feed)
    assert_identical(*outputs[:2]), assert_identical(*outputs[2:])


def test_bfloat16_crosses_an_edge_beside_strings_and_sequences(placement):
    net = Net(23)
    x = net.op("DequantizeLinear", net.input(net.codes((2, 3))), np.array(0.5, ml_dtypes.bfloat16))
    wide = net.op("Cast", x, to=TensorProto.DOUBLE)
    text = net.op("Identity", net.input(np.array(["a", "é"], object)))
    session = qdq_ep.InferenceSession(net.model(net.op("SequenceConstruct", wide), text), placement=placement)
    (values,), words = session.run(None, net.feed)
    assert_identical(values, net.feed["input0"] / 2)
    assert words.tolist() == ["a", "é"]
    assert providers(session, "DequantizeLinear") == ["wgpu"]


def test_constants_are_folded_and_unused_nodes_do_not_run(placement):
    net = Net()
    x = net.input(net.normal(3))
    on_cpu(net, net.qdq(x))
    y = net.q(net.op("Add", x, net.dq(net.q(net.op("Sqrt", f32([1, 2, 3]))))))
    session = run(net.model(y), net.feed, placement=placement)
    reasons = [record.reason for record in session.explain() if record.provider == "folded"]
    assert reasons == ["no output depends on it"] * 3 + ["it is constant, so it is computed at load"] * 3


def test_random_nodes_are_not_folded(placement):
    net = Net()
    session = qdq_ep.InferenceSession(net.model(net.q(net.op("RandomNormal", shape=[64]))), placement=placement)
    assert (session.run(None, {})[0] != session.run(None, {})[0]).any()
    assert providers(session, "QuantizeLinear") == ["wgpu"]


def test_float_work_needs_no_quantized_neighbour():
    net = Net()
    session = run(net.model(net.op("Relu", net.input(net.normal(3))), net.activations(3)), net.feed, placement="all")
    assert [record.provider for record in session.explain()] == ["wgpu", "wgpu"]


def test_sparse_initializers(placement):
    net = Net()
    model = onnx.load_from_string(net.model(net.q(net.op("Add", net.input(net.normal(2, 3)), "sparse"))))
    parts = numpy_helper.from_array(f32([1, 2]), "sparse"), numpy_helper.from_array(np.array([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_identical(run(model, net.feed, placement=placement).run(None, net.feed)[0], literally(model, net.feed)[0])


@pytest.mark.parametrize("placement", ["auto", "all", "qdq"])
def test_with_no_adapter_everything_runs_on_the_cpu_and_it_says_so_once(placement, monkeypatch):
    monkeypatch.setattr(adapters, "_enumerate", list)
    monkeypatch.delenv(adapters.ADAPTER_VARIABLE, raising=False)
    say_once.cache_clear()
    net = Net()
    model = net.model(net.qdq(net.input(net.normal(5))))
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            session = qdq_ep.InferenceSession(model, placement=placement)
            assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    assert [(w.category, w.filename) for w in said] == [(qdq_ep.FallbackWarning, __file__)]
    assert {(r.provider, r.reason) for r in session.explain()} == {("cpu", "no WebGPU adapter was found")}
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert "WgpuExecutionProvider" not in qdq_ep.get_available_providers()


def test_what_auto_gives_back_joins_the_cpu_islands_around_it(monkeypatch):
    monkeypatch.setattr(adapters.Adapter, "is_software", False)

    def only_large(island, run, kept):
        if run.pieces[0].inputs["x"].size < 100:
            raise Declined("too small", Cause.SLOWER)

    monkeypatch.setattr(engine.cost, "require_gain", only_large)
    net = Net()
    model = net.model(net.op("BitwiseNot", net.q(net.input(net.normal(2), ["n"], "x"))))
    session = qdq_ep.InferenceSession(model)
    for size, expected in [(2, ["cpu"]), (200, ["wgpu", "cpu"]), (2, ["cpu"])]:
        feed = {"x": net.normal(size)}
        for _ in range(2):
            assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
        assert ["wgpu" if step.run else "cpu" for step in session.engine.latest.steps] == expected
    assert session.explain()[0].reason == "too small"

"""What other vendors' GPUs need: no stray access, one packed dot product, and a test of what we assume."""

import numpy as np
import pytest
from support import Net, assert_identical, assert_on_gpu, check, f32, kernels, oracle

import qdq_ep
from qdq_ep.compiler import library
from qdq_ep.compiler.target import Assumption
from qdq_ep.gpu import assumptions, checking
from qdq_ep.gpu.adapters import find_adapter, open_device
from qdq_ep.tools.kernels.rendering import wgsl_of

KERNELS = [variant.full_name for package in library.packages() for variant in library.variants(package)]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_shader_has_one_packed_dot_product(kernel):
    assert wgsl_of(kernel).count("dot4I8Packed(") == 1


def test_no_template_but_one_has_a_packed_dot_product():
    calls = {path.name: path.read_text().count("8Packed(") for path in library.ROOT.glob("*/*.jinja")}
    assert {name: count for name, count in calls.items() if count} == {"numbers.wgsl.jinja": 1}


def plant(monkeypatch, old, new):
    render = library.render
    monkeypatch.setattr(library, "render", lambda *args, **context: render(*args, **context).replace(old, new))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv(checking.VARIABLE, "1")
    assumptions.broken_assumptions(open_device(find_adapter()))  # before any fault is planted


def padded_rows():
    net = Net()
    x = net.op("Pad", net.activations(3, 5, dims=["n", 5]), [2, 1, 2, 1])
    return net.model(net.op("Softmax", net.op("Concat", x, net.activations(7, 30), axis=1))), net.feed


def test_pad_and_concat_stay_in_bounds(checked):
    assert check(*padded_rows()).engine.device.checks_bounds


@pytest.mark.parametrize(
    ("old", "new"),
    [(") - 1u)]", "))]"), ("] = encoded;", " + 1u] = encoded;"), ("[thread] = total;", "[thread + 1u] = total;")],
    ids=["read", "write", "workgroup"],
)
def test_an_access_one_past_the_end_is_found(checked, no_matrix_units, monkeypatch, old, new):
    plant(monkeypatch, old, new)
    model, feed = padded_rows()
    with pytest.raises(AssertionError, match="out of bounds"):
        qdq_ep.InferenceSession(model, placement="all").run(None, feed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<RightMatrix, col_major>(&stage, at", "<RightMatrix, col_major>(&stage, 9999u + at"),
        ("sums, pitch * ITEMS_PER_VECTOR", "sums, 99u * pitch * ITEMS_PER_VECTOR"),
    ],
    ids=["load", "store"],
)
def test_a_matrix_that_reaches_past_the_end_is_found(checked, matrix_units, net, monkeypatch, old, new):
    plant(monkeypatch, old, new)
    model = net.model(net.op("MatMulInteger", net.input(net.codes((20, 40))), net.codes((40, 24), np.int8)))
    with pytest.raises(AssertionError, match="out of bounds"):
        qdq_ep.InferenceSession(model, placement="all").run(None, net.feed)


def test_flawed_matrix_units_are_left_unused(matrix_units, net, monkeypatch, request):
    adapter = find_adapter().index
    plant(monkeypatch, "stage, at * ITEMS_PER_VECTOR, sums,", "stage, at * ITEMS_PER_VECTOR, SumMatrix(),")
    assumptions.broken_assumptions.cache_clear()
    request.addfinalizer(assumptions.broken_assumptions.cache_clear)
    model = net.model(net.op("MatMulInteger", net.input(net.codes((20, 40))), net.codes((40, 24), np.int8)))
    session = qdq_ep.InferenceSession(model, placement="all", adapter=adapter)
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    assert kernels(session) == ["matmul.int8_weights_split"]


def test_this_adapter_passes_the_known_answer_test():
    assert assumptions.broken_assumptions(open_device(find_adapter())) == set()


FLAWS = {
    Assumption.TIES: ("{ return round(x); }", "{ return floor(x + 0.5); }", "QuantizeLinear", "MatMulInteger"),
    Assumption.SUBNORMALS: (
        "+ kept + u32(up)",
        "+ select(kept + u32(up), 0u, exponent < 1)",
        "DequantizeLinear",
        "MatMulInteger",
    ),
    Assumption.NAN: ("> vec4u(INFINITY);", "> vec4u(~0u);", "QuantizeLinear", "MatMulInteger"),
    Assumption.DOT_PRODUCTS: ("dot4I8Packed(a, b)", "i32(dot4U8Packed(a, b))", "MatMulInteger", "QuantizeLinear"),
    Assumption.CONTRACTION: ("subtract(add(x, y), z)", "x", "DequantizeLinear", "MatMulInteger"),
}


@pytest.mark.parametrize("flaw", FLAWS, ids=lambda flaw: flaw.name)
def test_what_rests_on_a_broken_assumption_goes_to_the_cpu(monkeypatch, request, flaw):
    old, new, moved, kept = FLAWS[flaw]
    plant(monkeypatch, old, new)
    assumptions.broken_assumptions.cache_clear()
    request.addfinalizer(assumptions.broken_assumptions.cache_clear)
    net = Net()
    codes = net.q(net.input(f32([[0.025, 0.075, np.nan, 1]])))
    model = net.model(net.op("MatMulInteger", codes, net.codes((4, 3))), net.dq(codes))
    session = qdq_ep.InferenceSession(model, placement="all")
    for ours, expected in zip(session.run(None, net.feed), oracle(model, net.feed)):
        assert_identical(ours, expected)
    records = {record.op_type: record for record in session.explain()}
    assert (records[moved].provider, records[kept].provider) == ("cpu", "wgpu")
    assert f"known-answer test of {flaw.value}" in records[moved].reason


def test_a_gather_checks_its_index_before_it_reads(checked):
    net = Net()
    model = net.model(net.op("Gather", net.activations(5, 3), net.input([4, -5])))
    session = qdq_ep.InferenceSession(model, placement="all")
    session.run(None, net.feed)
    assert_on_gpu(session)
    with pytest.raises(qdq_ep.InputError, match="out of data bounds"):
        session.run(None, net.feed | {"input1": np.int64([10**9, 0])})

"""MatMulNBits: each of its kernels, what is fused to them, and how far they may round."""

import numpy as np
import onnxruntime
import pytest
from support import check, kernels, oracle

import qdq_ep

MS = "com.microsoft"
FEW_ROWS, FLOAT, INT8, HALVES = (f"matmul_n_bits.{name}" for name in ("few_rows", "float", "int8", "half_matrix"))


def product(net, x, depth, columns, dtype=np.float32, bits=4, block=32, zeros=None, level=0):
    blocks = -(-depth // block)
    scales = (net.normal(columns, blocks) / 2**bits / depth**0.5).astype(dtype)
    zero = {
        None: None,
        "packed": net.codes((columns, -(-blocks * bits // 8))),
        "float": (net.normal(columns, blocks) + 2 ** (bits - 1)).astype(dtype),
    }[zeros]
    inputs = x, net.codes((columns, blocks, block * bits // 8)), scales, zero
    return net.op(
        "MatMulNBits", *inputs, K=depth, N=columns, bits=bits, block_size=block, accuracy_level=level, domain=MS
    )


def products(session):
    return [name for name in kernels(session) if name.startswith("matmul")]


FORMS = [(2, 16, None), (2, 64, "packed"), (4, 16, "float"), (4, 32, None), (4, 128, "packed"), (8, 32, "packed")]


@pytest.mark.parametrize(("bits", "block", "zeros"), FORMS)
@pytest.mark.parametrize(("rows", "kernel"), [(1, FEW_ROWS), (8, FEW_ROWS), (9, FLOAT)])
def test_each_form_of_weights(net, bits, block, zeros, rows, kernel):
    y = product(net, net.input(net.normal(1, rows, 150)), 150, 37, bits=bits, block=block, zeros=zeros)
    assert products(check(net.model(y), net.feed)) == [kernel]


@pytest.mark.parametrize(("shape", "columns"), [((8230,), 9), ((1, 1, 16), 1), ((2, 2048), 1100)])
def test_depths_that_take_several_rounds_or_few_threads(net, shape, columns):
    y = product(net, net.input(net.normal(*shape)), shape[-1], columns)
    assert products(check(net.model(y), net.feed)) == [FEW_ROWS]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_token_takes_a_gated_block_in_two_kernels(net, dtype):
    x = net.input(net.normal(1, 2, 96).astype(dtype), ["batch", "length", 96], "x")
    normal = net.op("SimplifiedLayerNormalization", x, net.normal(96).astype(dtype), axis=-1)
    gate, up = (product(net, normal, 96, 160, dtype) for _ in range(2))
    gated = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
    model = net.model(net.op("Add", x, product(net, gated, 160, 96, dtype)))
    assert kernels(check(model, net.feed)) == [FEW_ROWS] * 2
    assert kernels(check(model, {"x": net.normal(1, 20, 96).astype(dtype)})).count("reduce.rows_and_map") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_queries_keys_and_values_of_a_token_take_one_kernel(net, dtype):
    x = net.input(net.normal(2, 1, 96).astype(dtype))
    normal = net.op("SimplifiedLayerNormalization", x, net.normal(96).astype(dtype), axis=-1)
    session = check(net.model(*(product(net, normal, 96, width, dtype) for width in (100, 36, 8))), net.feed)
    has_bindings = session.engine.device.target.storage_bindings > 8
    assert products(session) == [FEW_ROWS] * (1 if has_bindings else 3)
    assert {record.kernel for record in session.explain()} == {FEW_ROWS}


def error_in_decibels(result, exact):
    return 10 * np.log10(np.mean((result.astype(np.float64) - exact) ** 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, None), (4, 64, "packed"), (8, 32, None)])
@pytest.mark.parametrize(("units", "kernel"), [("no_matrix_units", INT8), ("matrix_units", HALVES)])
def test_rounded_rows_are_as_accurate_as_onnxruntime(request, net, dtype, bits, block, zeros, units, kernel):
    request.getfixturevalue(units)
    x = net.normal(33, 192) * 10 ** net.rng.uniform(-2, 1, 192)
    x[3] = 0
    x[4] *= 1e9 if dtype == np.float32 else 1
    model = net.model(product(net, net.input(x.astype(dtype)), 192, 50, dtype, bits, block, zeros, level=4))
    session = check(model, net.feed)
    assert products(session) == [kernel]
    (exact,), rows = oracle(model, net.feed), slice(5, None)
    ours, theirs = (s.run(None, net.feed)[0] for s in (session, onnxruntime.InferenceSession(model)))
    assert error_in_decibels(ours[rows], exact[rows]) <= error_in_decibels(theirs[rows], exact[rows]) + 1


@pytest.mark.parametrize(("bits", "block", "zeros"), [(2, 16, "packed"), (4, 32, None), (8, 32, "packed")])
def test_float16_keeps_whole_weights_on_the_matrix_units(net, matrix_units, bits, block, zeros):
    x = net.normal(20, 104).astype(np.float16)
    x[2, 7] = np.inf
    model = net.model(product(net, net.input(x), 104, 30, np.float16, bits, block, zeros))
    session = qdq_ep.InferenceSession(model, placement="all")
    (ours,), (expected,) = session.run(None, net.feed), oracle(model, net.feed)
    assert products(session) == [HALVES]
    np.testing.assert_array_equal(ours[2], expected[2])
    assert np.mean(ours[3:] != expected[3:]) < 0.02


@pytest.mark.parametrize("rows", [1, 12])
def test_weights_past_the_binding_limit_are_split(net, small_bindings, rows):
    y = product(net, net.input(net.normal(rows, 256)), 256, 1101, zeros="packed")
    assert len(products(check(net.model(y), net.feed))) == 3

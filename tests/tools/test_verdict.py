"""Each rule of the verdict passes a fault just inside its bound, and fails one just past it.

The kernel tests trust these rules. The bounds are worked out here from docs/numerics.md, apart from their code.
"""

import numpy as np
import pytest
from support import Net, f32, oracle

import qdq_ep
from qdq_ep.runtime.gpu_island import GpuIsland
from qdq_ep.tools.compare.verdict import BOUNDED, EXACT, ONE_STEP, STAGED, verify

EPSILON, u8 = float(np.finfo(f32).eps), np.uint8


@pytest.fixture
def failures(monkeypatch):
    """The rules that fail when `spoil` changes a value wherever the GPU gives it, or only in fused kernels."""
    run = GpuIsland.run

    def judge(net, y, spoil, fewest_nodes=1):
        def faulty(island, *arguments):
            results = run(island, *arguments)
            if y in results and len(island.island.nodes) >= fewest_nodes:
                spoil(results[y].reshape(-1))
            return results

        monkeypatch.setattr(GpuIsland, "run", faulty)
        engine = qdq_ep.InferenceSession(net.model(y), placement="all").engine
        return {check.rule: check.failures for check in verify(engine, net.feed).checks if not check.passed}

    return judge


def replacing(index, value):
    def spoil(flat):
        flat[index] = value

    return spoil


def floats(net, x):
    return net.op("Mul", net.input(x), net.dq(net.input(u8(1)), 1, None))


def product(net):
    x, w = net.normal(1, 100), net.normal(100, 3)
    bound = lambda y: (8 + 2 * 100**0.5) * (abs(x[0]) @ abs(w[:, 0]) + y)  # noqa: E731
    return net.op("MatMul", floats(net, x), w), bound


def fused_product(net):
    inputs = net.input(net.codes((1, 100))), net.codes((100, 1)), f32(0.01), f32(0.02)
    return net.op("MatMulIntegerToFloat", *inputs, domain="com.microsoft"), lambda y: (8 + 2 * 100**0.5) * 2 * y


def batch_normalization(net):
    statistics = f32([2]), f32([0.25]), f32([99]), f32([4])
    y = net.op("BatchNormalization", net.input(f32([[100]])), *statistics, epsilon=0.0)
    return y, lambda y: 4 * (100 + 99 + 0.25)


def layer_normalization(net):
    y = net.op("LayerNormalization", floats(net, f32([3, -3, 3, -3])), f32([2] * 4), epsilon=0.0)
    return y, lambda y: 16 * (y + 2 * (3 + 3) / 3)


FLOAT_OPS = {
    "a sum": product,
    "a fused product": fused_product,
    "BatchNormalization": batch_normalization,
    "LayerNormalization": layer_normalization,
    "Softmax": lambda net: (net.op("Softmax", floats(net, f32([0, 3]))), lambda y: 16 * y * (1 - np.log(y))),
    "Sigmoid": lambda net: (net.op("Sigmoid", floats(net, f32([2]))), lambda y: 16 * (1 + 2 + y)),
    "Gelu of a huge value": lambda net: (net.op("Gelu", floats(net, f32([-3e38]))), lambda y: 16 * (1 + 32)),
    "Div": lambda net: (net.op("Div", floats(net, f32([19])), f32(10)), lambda y: 4 * y),
}


@pytest.mark.parametrize("case", FLOAT_OPS)
@pytest.mark.parametrize(("share", "expected"), [(0.85, {}), (1.15, {BOUNDED: 1})])
def test_a_float_result(failures, case, share, expected):
    net = Net()
    y, roundings = FLOAT_OPS[case](net)
    exact = float(oracle(net.model(y), net.feed)[0].flat[0])
    bound = EPSILON * (roundings(abs(exact)) + abs(exact))
    assert failures(net, y, replacing(0, exact + share * bound)) == expected


@pytest.mark.parametrize(
    ("steps", "code", "expected"),
    [
        (10.5 - 0.9 / 64, 11, {}),
        (10.5 - 1.1 / 64, 11, {ONE_STEP: 1}),
        (10.5 - 0.1 / 64, 12, {ONE_STEP: 1}),
    ],
    ids=["near a tie", "not near enough", "two steps"],
)
def test_a_unit_that_ends_in_a_quantizer(failures, steps, code, expected):
    net = Net()
    y = net.q(net.op("Div", net.input(f32([3 * steps])), f32(3)), 1, u8(0))
    assert failures(net, y, replacing(0, code)) == expected


@pytest.mark.parametrize(("count", "step", "expected"), [(11, 1, {}), (12, 1, {ONE_STEP: 12}), (1, 2, {ONE_STEP: 1})])
def test_a_qlinear_product(failures, count, step, expected):
    net, one = Net(), (f32(1), u8(0))
    y = net.op("QLinearMatMul", net.input(np.ones((100, 4), u8)), *one, np.ones((4, 10), u8), *one, *one)
    assert failures(net, y, replacing(slice(count), 4 + step)) == expected


@pytest.mark.parametrize(("value", "expected"), [(0, {}), (np.finfo(f32).smallest_normal * 3, {EXACT: 1})])
def test_exact_float_glue_may_only_flush(failures, value, expected):
    net = Net()
    assert failures(net, net.op("Neg", floats(net, f32([1e-39]))), replacing(0, value)) == expected


def test_a_dequantizer_may_not_be_one_float_off(failures):
    net = Net()
    assert failures(net, net.dq(net.input(u8([3])), 1, None), replacing(0, np.nextafter(f32(3), 4))) == {EXACT: 1}


@pytest.mark.parametrize("is_float", [False, True])
def test_a_fused_kernel_may_not_differ_from_its_stages_at_all(failures, is_float):
    """The least that it can, and where the stage alone would be allowed to."""
    net = Net()
    y = net.op("Div", net.qdq(net.op("Neg", net.qdq(net.input(f32([-21])), 1)), 1), f32(2))
    y = y if is_float else net.q(y, 1, u8(0))

    def spoil(flat):
        flat[0] = np.nextafter(flat[0], 99) if is_float else flat[0] + 1

    assert failures(net, y, spoil, fewest_nodes=len(net.nodes)) == {STAGED: 1}

"""The matrix units' loop gives the bits of the threads' own, in every configuration."""

import os

import numpy as np
import pytest
from support import Net, assert_identical, check, check_exact, kernels

from qdq_ep.compiler.schedule import matrix_tiles
from qdq_ep.compiler.target import MatrixShape, Subgroup
from qdq_ep.gpu.runner import Piece

pytestmark = pytest.mark.usefixtures("matrix_units")

SEEDS = range(int(os.environ.get("QDQ_EP_MATRIX_SEEDS", 6)))


def codes_and_zero(net, shape, is_fed):
    dtype = net.rng.choice([np.uint8, np.int8])
    codes, zero = net.codes(shape, dtype), net.codes((), dtype) if net.rng.random() < 0.7 else None
    return net.input(codes) if is_fed else codes, zero


def result_of(island, plan, inputs):
    island.trim()  # so that no earlier result can stand in for this one
    (result,) = island.runner.run([Piece(plan, inputs)]).values()
    return result


def assert_both_loops_agree(net, y):
    session = check_exact(net.model(y), net.feed)
    (island,) = session.engine.gpu_islands
    ((plan, inputs),) = island.prepare(net.feed).pieces
    (index,) = (index for index, dispatch in enumerate(plan.dispatches) if dispatch.on_matrix_units)
    expected = result_of(island, plan, inputs)
    by_threads = next(other for other in plan.candidates(index) if not other.on_matrix_units)
    on_units = [other for other in plan.candidates(index) if other.on_matrix_units]
    for dispatch in by_threads, on_units[net.rng.integers(len(on_units))]:
        assert_identical(result_of(island, plan.using(index, dispatch), inputs), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_integer_products(seed):
    net = Net(seed=seed)
    rows, depth, columns = net.rng.integers([9, 33, 5], [150, 300, 150])
    (x, x_zero), (w, w_zero) = codes_and_zero(net, (rows, depth), True), codes_and_zero(net, (depth, columns), seed % 2)
    assert_both_loops_agree(net, net.op("MatMulInteger", x, w, x_zero, w_zero))


@pytest.mark.parametrize("seed", SEEDS)
def test_integer_convolutions(seed):
    net = Net(seed=seed)
    channels, groups, size = [3, 16, 64, 20][seed % 4], 1 + seed // 3 % 2, int(net.rng.choice([1, 3]))
    x, x_zero = codes_and_zero(net, (2, groups * channels, 9, 11), True)
    w, w_zero = codes_and_zero(net, (groups * int(net.rng.integers(5, 40)), channels, size, size), False)
    window = {"group": groups, "pads": [size // 2] * 4, "strides": [1, 1 + seed % 2]}
    assert_both_loops_agree(net, net.op("ConvInteger", x, w, x_zero, w_zero, **window))


@pytest.mark.parametrize("numbers", [(3, 2, 1, 2, 4, 16), (3, 2, 2, 4, 1, 4)])
def test_tiles_of_three_rows_with_both_zero_points(net, numbers):
    x, w = net.input(net.codes((1030, 152), np.uint8)), net.input(net.codes((152, 68), np.int8))
    session = check_exact(net.model(net.op("MatMulInteger", x, w, np.uint8(3), np.int8(-5))), net.feed)
    assert kernels(session) == ["matmul.pack", "matmul.int8_weights_split", "matmul.int8_weights_matrix"]
    (island,) = session.engine.gpu_islands
    ((plan, inputs),) = island.prepare(net.feed).pieces
    product = plan.dispatches[2]
    tile = matrix_tiles.MatrixTile(product.config.shape, *numbers)
    expected = result_of(island, plan, inputs)
    assert_identical(result_of(island, plan.using(2, product.kernel.configured(tile)), inputs), expected)


@pytest.mark.parametrize(("rows", "height"), [(6272, 96), (8192, 128)])
def test_a_tile_is_as_low_as_one_wave_allows(rows, height):
    shape = MatrixShape(True, 16, 16, 32, Subgroup(32))
    assert matrix_tiles.default(shape, 48 << 10, 1, rows, 64, 144).height == height


def test_the_largest_sums_wrap_as_int32_does(net):
    x = net.input(np.full((8, 140_000), -128, np.int8))
    session = check_exact(net.model(net.op("MatMulInteger", x, np.full((140_000, 8), -128, np.int8))), net.feed)
    assert kernels(session) == ["matmul.int8_weights_matrix"]


def test_float16_keeps_subnormals_and_confines_nan(net):
    x, w = net.normal(20, 50).astype(np.float16), (100 * net.normal(50, 12)).astype(np.float16)
    x[1] *= np.float16(2**-20)
    x[2, 49], x[3, 0], w[49, 5] = np.nan, np.inf, np.inf
    assert kernels(check(net.model(net.op("MatMul", net.input(x), w)), net.feed))[0] == "matmul.half_matrix"


def test_float32_is_never_rounded_to_suit_them(net):
    model = net.model(net.op("MatMul", net.input(net.normal(64, 64)), net.normal(64, 64)))
    assert not kernels(check(model, net.feed))[0].endswith("_matrix")


def test_attention_keeps_weights_that_float16_would_lose():
    """Each of the many weak keys weighs less than its smallest subnormal, and together they make the result."""
    net = Net(opset=23)
    keys, values = np.zeros((1, 1, 600, 8), np.float16), np.full((1, 1, 600, 8), 1000, np.float16)
    keys[0, 0, 0, 0], values[0, 0, 0] = 18, 0
    inputs = map(net.input, (np.ones((1, 1, 9, 8), np.float16), keys, values))
    session = check(net.model(net.op("Attention", *inputs, scale=1.0)), net.feed)
    assert "attention.half_matrix" in kernels(session)
    np.testing.assert_allclose(session.run(None, net.feed)[0], 599 * 1000 * np.exp(-18), rtol=2e-3)


@pytest.mark.parametrize("lanes", [8, 16, 32, 64])
@pytest.mark.parametrize("sizes", [(8, 8, 8), (16, 16, 16), (16, 16, 32), (8, 16, 32), (16, 8, 32), (32, 32, 16)])
def test_every_tile_suits_the_loop_on_any_units(sizes, lanes):
    rng = np.random.default_rng(0)
    for is_integer in True, False:
        shape = MatrixShape(is_integer, *sizes, Subgroup(lanes))
        for key in np.exp(rng.uniform(0, np.log([4, 1e6, 3000, 1000]), (150, 4))).astype(int).tolist():
            for tile in matrix_tiles.default(shape, 32 << 10, *key), *matrix_tiles.candidates(shape, 32 << 10, *key):
                assert tile.workgroup_bytes <= 32 << 10
                assert tile.threads % tile.vectors == tile.threads % tile.width == 0
                assert tile.rows % tile.round_rows == 0
                assert 16 * tile.vectors % (tile.split * shape.depth_bytes) == 0

"""The unit Q(DQ + DQ), on every pair of codes."""

import numpy as np
import pytest
from support import Net, check_exact


def every_pair(net, op_type, has_relu, dtypes, scales):
    """Returns whether the unit ran in integers."""
    codes = np.arange(256, dtype=np.uint8)
    terms = [
        net.dq(net.input(grid.view(dtype)), scale, net.codes((), dtype))
        for grid, dtype, scale in zip(np.meshgrid(codes, codes), dtypes, scales)
    ]
    total = net.op(op_type, *terms)
    y = net.q(net.op("Relu", total) if has_relu else total, scales[2], net.codes((), dtypes[2]))
    (dispatch,) = check_exact(net.model(y), net.feed).engine.latest.steps[0].run.dispatches
    return "= fixed_point_to_codes(" in dispatch.source


@pytest.mark.parametrize("has_relu", [False, True])
@pytest.mark.parametrize("op_type", ["Add", "Sub"])
def test_most_scales_have_a_formula_and_all_are_exact(op_type, has_relu):
    nets = [Net(seed=seed) for seed in range(12)]
    in_integers = [
        every_pair(net, op_type, has_relu, net.rng.choice([np.uint8, np.int8], 3), net.rng.uniform(0.01, 0.1, 3))
        for net in nets
    ]
    assert sum(in_integers) >= 8


@pytest.mark.parametrize("scales", [(0.25, 0.25, 0.5), (1e4, 0.01, 0.01), (0.02, 0.03, -0.04), (-0.02, 1e-9, 0.03)])
def test_ties_and_odd_scales_are_exact_either_way(net, scales):
    assert every_pair(net, "Add", False, [np.uint8] * 3, scales) == (scales[1] == 1e-9)

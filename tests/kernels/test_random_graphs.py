import os

import pytest
from random_floats import RandomFloatGraph
from random_graphs import check_random_graph
from random_histories import check_random_history
from random_variants import check_random_variants

COUNT = int(os.environ.get("QDQ_EP_RANDOM_GRAPHS", 150))
ONCE_FAILED = (250, 567, 2794, 4020, 10036, 17081, 18431)
HISTORIES_ONCE_FAILED = (36, 349, 382)


@pytest.mark.parametrize("seed", sorted({*range(COUNT), *ONCE_FAILED}))
def test_random_graph(seed):
    check_random_graph(seed, thorough=seed < 40 or seed in ONCE_FAILED)


@pytest.mark.parametrize("seed", range(COUNT // 2))
def test_random_float_graph(seed):
    check_random_graph(seed, thorough=seed < 20, kind=RandomFloatGraph)


@pytest.mark.parametrize("seed", sorted({*range(COUNT), *HISTORIES_ONCE_FAILED}))
def test_random_history(seed):
    check_random_history(seed)


@pytest.mark.parametrize("seed", range(COUNT // 2))
def test_random_variants(seed):
    check_random_variants(seed)

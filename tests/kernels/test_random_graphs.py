import os

import pytest
from random_graphs import check_random_graph


@pytest.mark.parametrize("seed", range(int(os.environ.get("QDQ_EP_RANDOM_GRAPHS", 150))))
def test_random_graph(seed):
    check_random_graph(seed, thorough=seed < 40)

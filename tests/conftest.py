import os
from pathlib import Path

import pytest

from qdq_ep.compiler import tuning
from qdq_ep.gpu.adapters import find_adapter, open_device

pytest.register_assert_rewrite("support", "random_graphs", "random_histories", "random_variants")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party test data, which is not part of the project."""
    folder = Path(os.environ.get("QDQ_EP_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(f"no shared test data in {folder}; set QDQ_EP_SHARED")
    return folder


@pytest.fixture
def small_bindings(monkeypatch):
    """The adapter as if it could bind only 64 KiB."""
    device = open_device(find_adapter())
    monkeypatch.setattr(device, "target", device.target._replace(binding_bytes=64 << 10))


@pytest.fixture
def no_matrix_units(monkeypatch):
    """For a test of the kernels that every adapter has."""
    device = open_device(find_adapter())
    monkeypatch.setattr(device, "target", device.target._replace(matrix_shapes=()))


@pytest.fixture
def matrix_units():
    """Where the variable says that they must be there, their absence is a failure."""
    if len(open_device(find_adapter()).target.matrix_shapes) < 2:
        stop = pytest.fail if os.environ.get("QDQ_EP_EXPECT_MATRIX_UNITS") else pytest.skip
        stop("this adapter lacks int8 or float16 matrix units")


@pytest.fixture
def adapter_for_case(request, case):
    request.getfixturevalue("matrix_units" if case.needs_matrix_units else "no_matrix_units")


@pytest.fixture(scope="session", autouse=True)
def nothing_tuned(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv(tuning.VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def net():
    from support import Net  # only now, so that pytest rewrites its assertions

    return Net()

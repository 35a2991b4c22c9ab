import os
from pathlib import Path

import pytest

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
def net():
    from support import Net  # only now, so that pytest rewrites its assertions

    return Net()

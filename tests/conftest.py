import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party test data, which is not part of the project."""
    folder = Path(os.environ.get("QDQ_EP_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(f"no shared test data in {folder}; set QDQ_EP_SHARED")
    return folder

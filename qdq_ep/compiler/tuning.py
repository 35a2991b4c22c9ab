"""The configurations that `qdq-ep tune` found fastest, in the user's cache folder.

An entry only names one of a kernel's own candidates, so whatever a file holds, the result is right.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

VARIABLE = "QDQ_EP_CACHE"

_LONGEST_ENTRY = 4096  # bytes


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Winners:
    """Those of one adapter and driver, as they are when it is made. Each is a file, so that writers never merge."""

    def __init__(self, *adapter: object) -> None:
        self.folder = Path(
            os.environ.get(VARIABLE) or platformdirs.user_cache_path("qdq_ep"), "tuned", digest(*adapter)
        )
        self.names: frozenset[str] = frozenset()
        with contextlib.suppress(OSError):
            self.names = frozenset(os.listdir(self.folder))

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if name in self.names and (self.folder / name).is_file():
                with open(self.folder / name, "rb") as file:
                    return file.read(_LONGEST_ENTRY)
        return None

    def put(self, name: str, config: tuple | None) -> None:
        """None stands for the default. Raises OSError."""
        if config is None:
            (self.folder / name).unlink(missing_ok=True)
        else:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(spelled(config))


def spelled(config: tuple) -> bytes:
    return repr(config).encode()

"""Results as JSON, and files that appear whole or not at all."""

import contextlib
import dataclasses
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError


def plain(value: Any) -> Any:
    """As JSON's types. JSON has no infinity or NaN, so those become strings that JavaScript and Python both parse."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(plain(value), indent=1)


def check_destinations(*files: Path | None, folder: Path | None = None) -> None:
    """Refuses before the work what would fail after it."""
    paths = [path for path in (*files, folder) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"{paths[-1]}: two outputs cannot have one name")
    for path in paths:
        if not path.resolve().parent.is_dir():
            raise InputError(f"{path}: its folder does not exist")
        if path is folder and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path}: it exists, and is not an empty folder")
        if path is not folder and path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file")


def protect(inputs: Callable[[], Iterable[Path]], *files: Path | None) -> None:
    """Refuses an output that is one of the inputs, under whatever name."""
    existing = [path for path in files if path and path.exists()]
    for source in inputs() if existing else ():
        for path in existing:
            if source.exists() and path.samefile(source):
                raise InputError(f"{path}: it is an input of this command, which an output must not replace")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which takes the name `path` once it is complete."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".qdq-ep-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            yield draft
            if target.is_dir():  # Windows renames nothing onto a folder, even an empty one
                target.rmdir()
            draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, "utf-8")

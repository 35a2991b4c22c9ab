"""The outputs of `run`: a summary of each, and the .npz file."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..cpu.ort import is_narrow
from ..errors import InputError
from . import text
from .output import staged
from .report import Column, Report, Table


@dataclass(frozen=True)
class Summary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    lowest: float | None = None
    mean: float | None = None
    highest: float | None = None


def summarize(name: str, value: Any) -> Summary:
    if not isinstance(value, np.ndarray):
        return Summary(name, type(value).__name__, ())
    if not value.size or value.dtype.kind in "OUSc":
        return Summary(name, value.dtype.name, value.shape)
    numbers = value.astype(np.float32) if is_narrow(value.dtype) else value
    with np.errstate(all="ignore"):
        figures = numbers.min(), numbers.mean(dtype=np.float64), numbers.max()
    return Summary(name, value.dtype.name, value.shape, *map(float, figures))


def report(summaries: list[Summary]) -> Report:
    columns = [Column("output"), Column("type"), *(Column(title, text.number) for title in ("min", "mean", "max"))]
    rows = [(s.name, text.tensor_type(s.dtype, s.shape), s.lowest, s.mean, s.highest) for s in summaries]
    return Report(tables=[Table("Outputs", columns, rows)])


def _storable(name: str, value: Any) -> np.ndarray:
    """Strings as numpy's own, which need no pickle; ml_dtypes' types as bare bytes, which numpy can read back."""
    if not isinstance(value, np.ndarray):
        raise InputError(f"output {name!r} is not a tensor, so an .npz file cannot hold it")
    if value.dtype == object:
        return value.astype(str)
    return value.view(f"V{value.itemsize}") if is_narrow(value.dtype) else value


def save(path: Path, outputs: Mapping[str, Any]) -> None:
    """numpy.savez takes names as keywords, so it would mistake outputs named `file` or `allow_pickle`."""
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _storable(name, value), allow_pickle=False)

"""What a session tells each of its engines."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime

from .profiling import Profiler


@dataclass
class Settings:
    placement: str = "auto"
    adapter: int | str | None = None
    options: onnxruntime.SessionOptions | None = None
    providers: Sequence[Any] = ()  # onnxruntime's, for the CPU islands
    cpu_only: str | None = None  # a reason to leave the GPU alone
    disabled_optimizers: Collection[str] = ()
    fallback: bool = True  # whether work moves to the CPU when the GPU fails
    profiler: Profiler | None = None

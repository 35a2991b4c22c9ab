"""The kinds of GPU memory, by who fills it and how long it lives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .dims import Shape, Size

# A cache that grows, [batch][head][position][width], has its positions outermost. So its past is a prefix of it.
BY_POSITION = (2, 0, 1, 3)


@dataclass(eq=False)
class Buffer:
    nbytes: Size


@dataclass(eq=False)
class Temporary(Buffer):
    """Written by kernels, in memory that others use before and after. An output may be the caller's memory instead."""


@dataclass(eq=False)
class Input(Buffer):
    """The caller's: uploaded for each run, or bound where it lies."""

    name: str
    is_cache: bool = False  # whether the caller keeps the output that continues it, which may then take its memory
    by_position: bool = False  # whether it lies in `BY_POSITION` order


@dataclass(eq=False)
class Constant(Buffer):
    """Uploaded once. A large one is read or packed anew on each call of `read`, so that only the GPU holds it."""

    read: Callable[[], np.ndarray]
    is_scalar: bool = False
    is_gathered: bool = False  # whether some kernel reads it as it is, so that a packed copy would be a second one
    digest: bytes | None = field(default=None, init=False)  # of its content, once that has been uploaded


@dataclass(eq=False)
class Planned(Buffer):
    """A table that follows from sizes. The host fills it for each plan, so that those sizes can vary.

    It is uploaded for every run, so kernels may also write to it.
    """

    fill: Callable[..., np.ndarray]
    arguments: Shape


@dataclass(eq=False)
class State(Buffer):
    """Kept from one run to the next."""


STATUS = State(16)  # a kernel sets its first word to send the run to the CPU

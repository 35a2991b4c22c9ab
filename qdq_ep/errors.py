"""The exceptions and the warning that qdq_ep raises."""

import inspect
import itertools
import traceback
import warnings
from enum import StrEnum, auto
from typing import Any, NamedTuple

_KEPT_ENDS = 300  # characters


class QdqError(Exception):
    """Base of every error that names a fault in what the caller gave."""


class ModelError(QdqError, ValueError):
    """The model cannot be read or run."""


class InputError(QdqError, ValueError):
    """An input or an argument does not fit the model."""


class AdapterError(QdqError, RuntimeError):
    """The adapter that was asked for does not exist, or cannot be used from this process."""


class ClosedError(QdqError, RuntimeError):
    """The session was used after `close()`."""


class OperandError(QdqError, TypeError):
    """A call to the WebNN builder breaks WebNN's rules."""


class FallbackWarning(UserWarning):
    """Work that was meant for the GPU runs on the CPU."""


class Cause(StrEnum):
    """The kind of reason that keeps a node on the CPU."""

    FORM = auto()  # of its attributes or shapes
    NO_KERNEL = auto()
    TYPE = auto()
    OPSET = auto()
    SCHEMA = auto()
    TRAINING = auto()
    GRANULARITY = auto()  # of its scales
    NOT_CONSTANT = auto()
    CONDITION = auto()  # of an If
    SUM_OVERFLOW = auto()
    INT64 = auto()
    TOO_LARGE = auto()
    NEIGHBOUR = auto()
    PLACEMENT = auto()
    SLOWER = auto()
    FEWER_BYTES = auto()  # cross the bus this way
    SOFTWARE_ADAPTER = auto()
    NO_ADAPTER = auto()
    FLAWED_ADAPTER = auto()
    GPU_FAULT = auto()


class Reason(NamedTuple):
    text: str
    code: Cause = Cause.FORM
    node: Any = None  # the one node that it is about, if tracing an island found it


class Declined(Exception):
    """No kernel computes this correctly. The work goes to the CPU."""

    def __init__(self, text: str, code: Cause = Cause.FORM, node: Any = None) -> None:
        super().__init__(text)
        self.reason = Reason(text, code, node)


class GpuFault(Exception):
    """The GPU failed. The work goes to the CPU, with a warning."""


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """At the line that called into this package, however deep it has gone since."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = sum(1 for _ in itertools.takewhile(lambda module: module.partition(".")[0] == __package__, modules))
    warnings.warn(message, category, stacklevel=depth + 1)


def one_line(error: BaseException | str) -> str:
    """A library's message, fit for a report. A long one loses its middle, since the cause often comes last."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 2 * _KEPT_ENDS else f"{text[:_KEPT_ENDS]} ... {text[-_KEPT_ENDS:]}"

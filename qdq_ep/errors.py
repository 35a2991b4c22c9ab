"""The exceptions and the warning that qdq_ep raises."""

import inspect
import itertools
import traceback
import warnings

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


class Declined(Exception):
    """No kernel computes this correctly. The work goes to the CPU, and the message is its reason."""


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

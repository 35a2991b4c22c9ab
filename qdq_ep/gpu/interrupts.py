"""Ctrl-C inside a call to wgpu-py can leave its locks held, or a callback freed before the driver calls it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends. A second does at once, in case the GPU hangs."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    pending: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if pending:
            handler(number, pending.pop())
        else:
            pending.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(signal.SIGINT, pending.pop())

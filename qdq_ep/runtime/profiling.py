"""The trace that `SessionOptions.enable_profiling` asks for: onnxruntime's events, and one for each GPU island."""

import json
import os
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from ..cpu.ort import OrtSession

_MOST_EVENTS = 1_000_000  # onnxruntime's own bound


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def record(self, name: str, start_ns: int, **details: Any) -> None:
        """An event that ends now."""
        if len(self._events) < _MOST_EVENTS:
            times = {"ts": (start_ns - self.start_ns) // 1000, "dur": (time.time_ns() - start_ns) // 1000}
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": "Node", "ph": "X", "name": name, "args": details} | times | where)

    def write(self, sessions: Iterable[OrtSession]) -> str:
        """Ends the sessions' own profiles, and merges them into one Chrome trace. Returns its path."""
        for session in sessions:
            part = Path(session.session.end_profiling())
            delay = (session.opened_ns - self.start_ns) // 1000
            self._events += [event | {"ts": event["ts"] + delay} for event in json.loads(part.read_bytes())]
            part.unlink()
        Path(self._path).write_text(json.dumps(sorted(self._events, key=lambda event: event["ts"])))
        return self._path

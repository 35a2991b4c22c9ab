"""A call that one session of onnxruntime serves alone, or one GPU island, goes straight to it the next time.

The way through the engine takes 10 to 50 us, and ten times as long once a large tensor has swept the CPU's caches.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from ..cpu.segment import OrtSegment
from ..ort.opening import OrtError
from .engine import Engine, Executed, Latest
from .repeats import Repeat
from .routes import size_class

_MOST_SHORTCUTS = 1024


class _Shortcut(NamedTuple):
    segment: OrtSegment
    positions: list[int]  # of the wanted outputs, among the segment's
    latest: Latest


def _kind(names: Sequence[str] | None, feed: Mapping[str, Any]) -> tuple:
    """Calls of one kind take one route, and differ only in sizes, which onnxruntime checks for itself."""
    inputs = [type(x) is np.ndarray and (name, x.dtype, size_class(x.shape)) for name, x in feed.items()]
    return type(names), *(names or ()), *inputs


def _exact_kind(names: Sequence[str] | None, feed: Mapping[str, Any]) -> tuple:
    return (
        type(names),
        *(names or ()),
        *[type(x) is np.ndarray and (name, x.dtype, x.shape) for name, x in feed.items()],
    )


def _is_plain(engine: Engine, feed: Mapping[str, Any]) -> bool:
    are_arrays = all(type(x) is np.ndarray and x.dtype.isnative and x.size for x in feed.values())
    return are_arrays and feed.keys() == {value.name for value in engine.graph.inputs}


def _find(engine: Engine, names: Sequence[str] | None, feed: Mapping[str, Any]) -> _Shortcut | None:
    if not _is_plain(engine, feed):
        return None
    outputs = engine.outputs(names)
    route = engine.lasting_route(outputs, feed)
    if not route or len(route.islands) != 1 or (island := route.islands[0]).on_gpu:
        return None
    opened = engine.cpu_islands.get(island, is_alone=True)
    segment = opened.only_segment if opened.threaded else None  # else it may yet be opened again, with a pool
    if not segment or segment.inputs.keys() != feed.keys() or not set(outputs).issubset(segment.outputs):
        return None
    positions = [segment.outputs.index(value) for value in outputs]
    return _Shortcut(segment, positions, Latest(route, [Executed(island, None, None)], {}))


class Shortcuts:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple, _Shortcut | None] = {}
        self._repeat: tuple[tuple, Repeat | None] = (), None  # for the latest call on the GPU, once it has come twice

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: onnxruntime.RunOptions | None
    ) -> list[Any] | None:
        """None leaves the call to the engine, which also explains or mends whatever onnxruntime refuses."""
        if type(feed) is not dict:
            return None
        call, repeat = self._repeat
        if repeat and call == _exact_kind(names, feed) and not (run_options and run_options.terminate):
            return repeat.run(feed)
        if not self._known or not (shortcut := self._known.get(_kind(names, feed))):
            return None
        self._engine.check_usable()
        try:
            results = shortcut.segment.run_plainly(feed, run_options)
        except OrtError:
            return None
        self._engine.latest = shortcut.latest
        return [results[position] for position in shortcut.positions]

    def learn(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> None:
        """From a call that the engine has just served."""
        latest = self._engine.latest
        if not latest or not latest.steps or type(feed) is not dict:
            return
        if latest.steps[-1].run:
            call = _exact_kind(names, feed)
            is_again = call == self._repeat[0] and _is_plain(self._engine, feed)
            self._repeat = call, Repeat.of(self._engine, latest, names, feed) if is_again else None
        if len(latest.steps) != 1 or latest.steps[0].island.on_gpu:
            return
        if (kind := _kind(names, feed)) not in self._known and len(self._known) < _MOST_SHORTCUTS:
            self._known[kind] = _find(self._engine, names, feed)

    def clear(self) -> None:
        self._known.clear()
        self._repeat = (), None

"""From the input options to feeds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..graph.graph import Graph
from ..tools.inputs.files import Arrays, FeedFiles, feed_files, read_array, retyped
from ..tools.inputs.random import complete_feed
from .terminal import note
from .text import some

_MOST_NAMED = 6  # a decoder has two inputs for each layer


def _size(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(text)
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(_size, text.split(","))) if text else ()


def _assignments[T](texts: list[str] | None, form: str, parse: Callable[[str], T]) -> dict[str, T]:
    parsed = {}
    for text in texts or ():
        try:
            name, value = text.split("=", 1)
            parsed[name] = parse(value)
        except ValueError:
            raise InputError(f"{text!r} does not have the form {form}") from None
    return parsed


class InputOptions(NamedTuple):
    files: list[str] | None
    path: Path | None
    dims: list[str] | None
    shapes: list[str] | None
    context: int | None
    seed: int

    def _named_files(self) -> dict[str, Path]:
        return _assignments(self.files, "--input NAME=FILE", Path)

    def sources(self, graph: Graph) -> list[Path]:
        """Every file that the model and its feeds are read from."""
        return [*graph.files, *self._named_files().values(), *(feed_files(self.path) if self.path else ())]

    def feeds(self, graph: Graph) -> Sequence[Arrays]:
        if self.path:
            if self.files or self.dims or self.shapes or self.context is not None:
                raise InputError(
                    "--inputs gives every input, so it cannot go with --input, --dim, --shape or --context"
                )
            return FeedFiles(self.path, graph)
        files = self._named_files()
        dims = _assignments(self.dims, "--dim NAME=N", _size)
        shapes = _assignments(self.shapes, "--shape NAME=1,3,224,224", _sizes)
        given = retyped({name: read_array(file) for name, file in files.items()}, graph.inputs)
        feed = complete_feed(graph, given, dims, shapes, self.seed, self.context)
        if made := [f"{name} {list(array.shape)}" for name, array in feed.items() if name not in given]:
            note(f"Random inputs: {some(made, _MOST_NAMED)}")
        return [feed]

    def feed(self, graph: Graph) -> Arrays:
        feeds = self.feeds(graph)
        if len(feeds) > 1:
            raise InputError(f"{self.path}: it holds {len(feeds)} feeds, and this command takes one")
        return feeds[0]

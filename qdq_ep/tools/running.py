"""What the tools share: opening a model, running it island by island, and reporting progress."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ..graph.load import ModelSource
from ..runtime.engine import Engine, Executed
from ..runtime.feeds import check_feed
from ..session import InferenceSession

Feed = Mapping[str, Any]
Subject = ModelSource | InferenceSession
# Wraps the items of a long job, given with its description: `tqdm.tqdm` and `rich.progress.track` both fit.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


def quietly(items: Sequence[Any], description: str) -> Iterable[Any]:
    return items


def as_session(model: Subject, placement: str, adapter: int | str | None) -> InferenceSession:
    """A session keeps its own placement and adapter."""
    if isinstance(model, InferenceSession):
        return model
    return InferenceSession(model, placement=placement, adapter=adapter)


def adapter_name(engine: Engine) -> str | None:
    return str(engine.adapter) if engine.device else None


def settled_run(engine: Engine, feed: Feed) -> tuple[list[Executed], dict[ir.Value, Any]]:
    """The islands as later runs will find them, and every value that enters or leaves one."""
    engine.run(feed)
    assert engine.latest
    if not engine.latest[0].is_settled:
        engine.run(feed)
    values = check_feed(engine.inputs, feed)
    return [engine.run_island(step.island, values) for step in engine.latest[1]], values

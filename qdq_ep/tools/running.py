"""What the tools share: opening a model, running it island by island, and reporting progress."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ..graph.graph import is_op
from ..graph.load import ModelSource
from ..ops.registry import Work, does, is_exact
from ..runtime.engine import Engine, Executed, Request
from ..runtime.feeds import check_feed
from ..session import InferenceSession

LONE_QDQ = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")

type Feed = Mapping[str, Any]
type Subject = ModelSource | InferenceSession
# Wraps the items of a long job, given with its description: `tqdm.tqdm` and `rich.progress.track` both fit.
type Track = Callable[[Sequence[Any], str], Iterable[Any]]


def quietly(items: Sequence[Any], description: str) -> Iterable[Any]:
    return items


def as_session(model: Subject, placement: str, adapter: int | str | None) -> InferenceSession:
    """A session keeps its own placement and adapter."""
    if isinstance(model, InferenceSession):
        return model
    return InferenceSession(model, placement=placement, adapter=adapter)


def adapter_name(engine: Engine) -> str | None:
    return str(engine.adapter) if engine.device else None


def settled_run(
    session: InferenceSession, feed: Feed, outputs: Sequence[str] | None = None
) -> tuple[Engine, list[Executed], Request]:
    """The islands as later runs will find them, and every value that enters or leaves one."""
    session.run(outputs, feed)
    engine = session.engine_for(feed)
    assert engine.latest
    if not engine.latest.route.is_settled:
        engine.run(feed, outputs)
    request = Request(check_feed(engine.graph.inputs, feed))
    return engine, [step for ran in engine.latest.steps for step in engine.run_island(ran.island, request)], request


def main_node(nodes: Sequence[ir.Node]) -> ir.Node:
    """Of those that one kernel computes, the one that does the most work."""
    return min(nodes, key=lambda node: (not does(node, Work.MULTIPLIES), is_exact(node), is_op(node, *LONE_QDQ)))

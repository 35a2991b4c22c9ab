"""One contestant of a benchmark. `main` replaces a pickled `Entry` in a file with its result."""

import importlib.util
import pickle
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from ...cpu import peers
from ...errors import FallbackWarning, QdqError
from ...graph.load import ModelSource
from ...ort.opening import cause
from ...session import InferenceSession
from ..stopwatch import WARM_UP_SECONDS, Spread, repeat

OURS, ORT_CPU, ORT_WEBGPU = "qdq_ep", "onnxruntime CPU", "onnxruntime WebGPU"

_FEWEST_RUNS = 3


@dataclass(frozen=True)
class Entry:
    name: str
    model: ModelSource
    feed: Mapping[str, Any]
    outputs: list[str] | None
    placement: str
    adapter: int | str | None
    seconds: float


@dataclass(frozen=True)
class Contestant:
    """Times are in seconds, from numpy to numpy. One that could not run has only its `note`."""

    name: str
    note: str
    median: float | None = None
    p10: float | None = None
    p90: float | None = None
    runs: int = 0
    first_result: float | None = None  # from opening the model


def _open(entry: Entry) -> Any:
    if entry.name == OURS:
        return InferenceSession(entry.model, placement=entry.placement, adapter=entry.adapter)
    return peers.open_on_cpu(entry.model) if entry.name == ORT_CPU else peers.open_on_webgpu(entry.model)


def _where(session: InferenceSession) -> str:
    records = [record for record in session.explain() if record.provider != "folded"]
    on_gpu = sum(record.provider == "wgpu" for record in records)
    reason = session.engine.cpu_reason
    return reason.text if reason else f"{on_gpu} of {len(records)} nodes on {session.engine.adapter}"


def _measure(entry: Entry) -> Contestant:
    start = time.perf_counter()
    session = _open(entry)
    session.run(entry.outputs, entry.feed)
    first_result = time.perf_counter() - start
    warm_up = min(WARM_UP_SECONDS, entry.seconds / 2)
    repeat(lambda: session.run(entry.outputs, entry.feed), 2, warm_up)
    times = repeat(lambda: session.run(entry.outputs, entry.feed), _FEWEST_RUNS, entry.seconds - warm_up)
    spread = Spread.of(times)
    note = _where(session) if entry.name == OURS else f"version {onnxruntime.__version__}, default options"
    return Contestant(entry.name, note, spread.median, spread.p10, spread.p90, len(times), first_result)


def _compete(entry: Entry) -> Contestant | QdqError:
    if entry.name == ORT_WEBGPU and not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        return Contestant(entry.name, "the package onnxruntime-ep-webgpu is not installed")
    try:
        return _measure(entry)
    except QdqError as error:
        return error
    except Exception as error:  # onnxruntime's exceptions have no public base class
        if entry.name == OURS:
            raise
        return Contestant(entry.name, cause(error))


def main() -> None:
    warnings.simplefilter("ignore", FallbackWarning)
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(_compete(pickle.loads(file.read_bytes()))))

"""qdq_ep beside onnxruntime's CPU and WebGPU providers, on one file and one feed.

Each contestant has a process of its own, one after another: no thread pool of one spins while the next is timed, no
cache of one shortens the next one's start, and a peer that crashes takes nothing with it.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import QdqError
from ...graph.load import ModelSource, describe
from ..running import Feed, Track, quietly
from . import contestant
from .contestant import ORT_CPU, ORT_WEBGPU, OURS, Contestant, Entry

_PATIENCE = 600  # seconds that a peer gets beyond its share, before it counts as hung


@dataclass(frozen=True)
class Benchmark:
    model: str
    contestants: list[Contestant]  # qdq_ep first
    fastest_peer: str | None
    speedup: float | None  # that peer's median over qdq_ep's


def _in_own_process(entry: Entry) -> Contestant:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "entry")
        file.write_bytes(pickle.dumps(entry))
        command = [sys.executable, "-c", f"import {contestant.__name__} as contestant; contestant.main()", str(file)]
        timeout = None if entry.name == OURS else entry.seconds + _PATIENCE
        try:
            subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, check=True)
        except subprocess.TimeoutExpired:
            return Contestant(entry.name, f"it gave no result in {timeout:.0f} s")
        except subprocess.CalledProcessError as crash:
            last_words = crash.stderr.strip().rpartition("\n")[2]
            return Contestant(entry.name, f"its process ended with status {crash.returncode}: {last_words}")
        result: Contestant | QdqError = pickle.loads(file.read_bytes())
    if isinstance(result, QdqError):
        raise result
    return result


def bench(
    model: ModelSource,
    feed: Feed,
    *,
    outputs: Sequence[str] | None = None,
    placement: str = "auto",
    adapter: int | str | None = None,
    seconds: float = 3.0,
    webgpu: bool = True,
    progress: Track = quietly,
) -> Benchmark:
    """Each contestant runs for about `seconds` after its first result, warm-up included, and five times at least.

    Each is asked for the same `outputs`, by default all.
    """
    names = [OURS, ORT_CPU, ORT_WEBGPU] if webgpu else [OURS, ORT_CPU]
    ours, *peers = (
        _in_own_process(Entry(name, model, dict(feed), list(outputs) if outputs else None, placement, adapter, seconds))
        for name in progress(names, "Timing")
    )
    medians = {peer.name: peer.median for peer in peers if peer.median}
    fastest = min(medians, key=medians.__getitem__, default=None)
    speedup = medians[fastest] / ours.median if fastest and ours.median else None
    return Benchmark(describe(model), [ours, *peers], fastest, speedup)

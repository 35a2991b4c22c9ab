"""Times models under two versions of qdq_ep, each installed by `pip install --no-deps --target FOLDER`.

    python -m benchmarks.two_versions OLD_FOLDER NEW_FOLDER MODEL.onnx... --batch 32

Two processes of one version can differ by a tenth, and a host drifts as much. So there are several pairs of processes,
which take short turns, and the figure is the median over the pairs. Give one folder twice to see the remaining noise.
"""

# qdq_ep is imported only inside functions, since each process must first be given its own version.
import argparse
import functools
import multiprocessing
import sys
import timeit
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

_RUNS_IN_A_TURN = 25  # the first few are slow, after the wait

_loaded: dict[str, Any] = {}


def _use(folder: str) -> None:
    sys.path.insert(0, folder)
    import qdq_ep

    if not Path(qdq_ep.__file__).is_relative_to(folder):
        raise ImportError(f"{folder} holds no qdq_ep")


def _load(model: str, feed: dict[str, np.ndarray]) -> None:
    import qdq_ep

    _loaded["run"] = functools.partial(qdq_ep.InferenceSession(model).run, None, feed)
    _loaded["run"]()


def _turn() -> float:
    return float(np.median(timeit.repeat(_loaded["run"], number=1, repeat=_RUNS_IN_A_TURN)))


def _feed(model: str, batch: int) -> dict[str, np.ndarray]:
    from qdq_ep.graph.graph import Graph
    from qdq_ep.tools.inputs.random import complete_feed

    feed = complete_feed(Graph(model))
    return {name: np.repeat(array, batch, axis=0) for name, array in feed.items()}


def _seconds(processes: Sequence[ProcessPoolExecutor], model: str, batch: int, turns: int) -> np.ndarray:
    """As [turn][pair][version]."""
    feed = _feed(model, batch)
    # One at a time, since `auto` measures the GPU once in a process, and must find it idle.
    for process in processes:
        process.submit(_load, model, feed).result()
    times = np.zeros((turns, len(processes)))
    for turn, row in enumerate(times):
        for index in range(len(processes))[:: -1 if turn % 2 else 1]:
            row[index] = processes[index].submit(_turn).result()
    return times.reshape(turns, -1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs=2, type=lambda folder: str(Path(folder).resolve()))
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--turns", type=int, default=40)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use, (folder,)))
            for folder in arguments.folders * arguments.pairs
        ]
        for model in arguments.models:
            times = _seconds(processes, model, arguments.batch, arguments.turns)
            old, new = np.median(times, (0, 1)) * 1e3
            changes = np.median(times[..., 1] / times[..., 0], 0) - 1
            spread = f"{changes.min():+.1%} to {changes.max():+.1%}"
            print(f"{model}: {old:.3f} ms, then {new:.3f} ms: {np.median(changes):+.1%} (pairs: {spread})", flush=True)


if __name__ == "__main__":
    main()

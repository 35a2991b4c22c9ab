"""Score a data set with Ray Data: one model for each worker, each on its own adapter.

    python examples/ray_data.py --workers 2

Needs `pip install "qdq-ep[ray]"`. It starts a cluster on this machine, unless RAY_ADDRESS names one.
"""

import argparse
import collections
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

if "RAY_ADDRESS" not in os.environ:  # Ray reads this on import; despite its name, it keeps any system on loopback
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import numpy as np
import ray
from qdq_ep.demo import IMAGES_PATH, MODEL_PATH

import qdq_ep
from qdq_ep.gpu.adapters import list_adapters

BATCH = 60


@ray.remote(num_cpus=0)
class Seats:
    """Numbers the workers of each machine. Ray's own GPU ids reach CUDA, but not Vulkan, Metal or Direct3D."""

    def __init__(self) -> None:
        self._taken: collections.Counter[str] = collections.Counter()

    def take(self, machine: str) -> int:
        self._taken[machine] += 1
        return self._taken[machine] - 1


class Scorer:
    def __init__(self, model: bytes, placement: str, seats: Any) -> None:
        seat = ray.get(seats.take.remote(ray.get_runtime_context().get_node_id()))
        # A GPU is listed once for each back end, so keep those that are like the best. Spare workers share them.
        adapters = list_adapters()
        usable = [a.index for a in adapters if (a.backend, a.kind) == (adapters[0].backend, adapters[0].kind)]
        adapter = usable[seat % len(usable)] if usable else None
        self._session = qdq_ep.InferenceSession(model, placement=placement, adapter=adapter)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        (logits,) = self._session.run(["logits"], {"image": batch["image"]})
        on_gpu = any(record.provider == "wgpu" for record in self._session.explain())
        return {"row": batch["row"], "logits": logits, "on_gpu": np.full(len(logits), on_gpu)}


@contextlib.contextmanager
def cluster(workers: int) -> Iterator[None]:
    """The one that RAY_ADDRESS names, or else a new one that talks to nothing outside this machine."""
    if "RAY_ADDRESS" in os.environ:
        with ray.init():
            yield
        return
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home, RAY_USAGE_STATS_ENABLED="0"):
        # Without this file Ray asks the clouds' metadata servers where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with ray.init("local", num_cpus=workers + 1, include_dashboard=False):
            yield


def score_with_ray(model: bytes, images: np.ndarray, placement: str, workers: int) -> list[dict[str, Any]]:
    rows = ray.data.from_items([{"row": row, "image": image} for row, image in enumerate(images)])
    scored = rows.map_batches(
        Scorer,
        fn_constructor_args=(model, placement, Seats.remote()),  # type: ignore[attr-defined]
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    return sorted(scored.take_all(), key=lambda result: result["row"])


def score_in_a_loop(model: bytes, images: np.ndarray, placement: str) -> np.ndarray:
    with qdq_ep.InferenceSession(model, placement=placement) as session:
        batches = (images[start : start + BATCH] for start in range(0, len(images), BATCH))
        return np.concatenate([session.run(["logits"], {"image": batch})[0] for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    # `auto` would leave so small a model to the CPU.
    parser.add_argument("--placement", choices=["auto", "all", "qdq"], default="all")
    arguments = parser.parse_args()
    model, data = MODEL_PATH.read_bytes(), np.load(IMAGES_PATH)

    with cluster(arguments.workers):
        results = score_with_ray(model, data["image"], arguments.placement, arguments.workers)

    logits = np.stack([result["logits"] for result in results])
    print(f"{sum(result['on_gpu'] for result in results)} of {len(results)} images were scored on the GPU.")
    print(f"Accuracy: {(logits.argmax(axis=1) == data['label']).mean():.1%}")
    if not np.array_equal(logits, score_in_a_loop(model, data["image"], arguments.placement)):
        raise SystemExit("The results differ from a plain loop's.")
    print("The results equal a plain loop's.")


if __name__ == "__main__":
    main()

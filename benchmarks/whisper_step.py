"""Times a decoding step of Whisper for qdq_ep and for onnxruntime's providers, each in a process of its own.

    python -m benchmarks.whisper_step ENCODER.onnx MERGED_DECODER.onnx

A step is that of examples/transcribe.py: bind, run, and read the logits. The cache grows from 4 to 100 tokens.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import qdq_ep
from examples.transcribe import Whisper
from qdq_ep.cpu import peers
from qdq_ep.tools.stopwatch import Spread

CONTESTANTS = {
    "qdq_ep": (qdq_ep.InferenceSession, "wgpu"),
    "onnxruntime CPU": (peers.open_on_cpu, "cpu"),
    "onnxruntime WebGPU, cache on the GPU": (peers.open_on_webgpu, "webgpu"),
    "onnxruntime WebGPU, cache on the host": (peers.open_on_webgpu, "cpu"),
}
PROMPT, STEPS = [50258, 50259, 50359, 50363], 96


def step_seconds(name: str, paths: list[str], seconds: float) -> list[float]:
    """The first sequence is the warm-up."""
    open_session, device = CONTESTANTS[name]
    encoder, decoder = map(open_session, paths)  # type: ignore[call-overload]
    whisper, rng = Whisper(encoder, decoder, device), np.random.default_rng(0)
    times: list[float] = []
    while len(times) <= STEPS or sum(times[STEPS:]) < seconds:
        whisper.listen(rng.standard_normal((1, 80, 3000), np.float32))
        whisper.step(PROMPT)
        for token in rng.integers(50_000, size=STEPS).tolist():
            start = time.perf_counter()
            whisper.step([token])
            times.append(time.perf_counter() - start)
    return times[STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs=2)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    for name in CONTESTANTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timing = process.submit(step_seconds, name, arguments.paths, arguments.seconds)
        if error := timing.exception():
            print(f"{name}: {error}")
        else:
            step = Spread.of(timing.result())
            print(f"{name}: {step.median * 1e3:.2f} ms a step (p10 {step.p10 * 1e3:.2f}, p90 {step.p90 * 1e3:.2f})")


if __name__ == "__main__":
    main()

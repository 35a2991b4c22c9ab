"""Times quantized classifiers beside their float twins in PyTorch: float16, channels last, as one CUDA graph.

    python -m benchmarks.against_cuda resnet50_uint8.onnx=resnet50 resnet18_uint8.onnx=resnet18 --batch 1 32

Each twin is named as timm knows it. Both go from numpy to numpy, each in a process of its own: a CUDA context holds the
GPU at its highest clock, which would flatter qdq_ep.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import qdq_ep
from qdq_ep.tools.stopwatch import WARM_UP_SECONDS, repeat

type Run = Callable[[], object]


class Row(NamedTuple):
    model: str
    twin: str
    batch: int


def _ours(row: Row, images: np.ndarray) -> Run:
    session = qdq_ep.InferenceSession(row.model)
    feed = {session.get_inputs()[0].name: images}
    return lambda: session.run(None, feed)


def _cuda(row: Row, images: np.ndarray) -> Run:
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    network = timm.create_model(row.twin).eval().cuda().half().to(memory_format=torch.channels_last)
    x, graph = torch.from_numpy(images).cuda(), torch.cuda.CUDAGraph()

    def forward() -> torch.Tensor:
        return network(x.half().contiguous(memory_format=torch.channels_last)).float()

    for _ in range(3):
        forward()
    with torch.cuda.graph(graph):
        y = forward()
    # The graph does not keep the network's weights alive.
    return lambda: (network, x.copy_(torch.from_numpy(images)), graph.replay(), y.cpu().numpy())


def _milliseconds(contestant: Callable[[Row, np.ndarray], Run], row: Row, seconds: float, pause: float) -> float:
    run = contestant(row, np.random.default_rng(0).standard_normal((row.batch, 3, 224, 224), np.float32))
    run()
    repeat(run, 2, WARM_UP_SECONDS)
    if not pause:
        return 1e3 * float(np.median(repeat(run, 3, seconds)))
    times = []
    for _ in range(round(seconds / pause)):
        time.sleep(pause)
        times += repeat(run, 1)
    return 1e3 * float(np.median(times[len(times) // 2 :]))  # by when the GPU's clock has fallen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="+", metavar="MODEL=TWIN[=BATCH]")
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--pause", type=float, default=0, help="seconds of rest before each request")
    arguments = parser.parse_args()
    pairs = (pair.split("=") for pair in arguments.pairs)
    rows = [Row(model, twin, int(batch)) for model, twin, *own in pairs for batch in own or arguments.batch]
    times = []
    for contestant in _ours, _cuda:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            how = arguments.seconds, arguments.pause
            times.append([process.submit(_milliseconds, contestant, row, *how).result() for row in rows])
    for row, ours, cuda in zip(rows, *times):
        print(f"{row.model}, batch {row.batch}: {ours:.3f} ms, CUDA {cuda:.3f} ms: {cuda / ours:.2f}x")


if __name__ == "__main__":
    main()

"""Finds the layers that quantization hurts most, keeps them in float, and checks the advice two ways.

    python examples/find_sensitive_layers.py float.onnx quantized.onnx inputs.npz

Each row of the .npz is one input. The float model is quantized again, as uint8 QDQ with per-channel weights, without
the layers that qdq_ep names and without as many random ones. The figures are also set beside those of onnxruntime's
`qdq_loss_debug`, with the time that each tool takes.
"""

import argparse
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug as debug

import qdq_ep

type Feeds = list[dict[str, np.ndarray]]

EXACT = 120  # dB; past this, onnxruntime reports its epsilon and qdq_ep reports infinity


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def onnxruntime_figures(original: Path, quantized: Path, feeds: Feeds, folder: Path) -> dict[str, dict[str, float]]:
    activations = []
    for model in (quantized, original):
        debug.modify_model_output_intermediate_tensors(model, folder / "tapped.onnx")
        activations.append(debug.collect_activations(str(folder / "tapped.onnx"), Reader(feeds)))
    matched = {name: pair for name, pair in debug.create_activation_matching(*activations).items() if "float" in pair}
    errors = debug.compute_activation_error(matched)
    return {
        "local": {name: error["qdq_err"] for name, error in errors.items()},
        "accumulated": {name: error["xmodel_err"] for name, error in errors.items()},
        "weight": debug.compute_weight_error(debug.create_weight_matching(str(original), str(quantized))),
    }


def disagreements(ours: qdq_ep.Accuracy, theirs: dict[str, dict[str, float]]) -> Iterator[tuple[str, list[float]]]:
    figures: dict[str, dict[str, float | None]] = {
        "local": {tensor.tensor: tensor.raw_local_sqnr for tensor in ours.tensors},
        "accumulated": {tensor.tensor: tensor.accumulated_sqnr for tensor in ours.tensors},
        "weight": {weight.tensor: weight.sqnr for weight in ours.weights},
    }
    for kind, by_name in figures.items():
        pairs = [(sqnr, theirs[kind][name]) for name, sqnr in by_name.items() if sqnr and name in theirs[kind]]
        yield kind, [abs(min(left, EXACT) - min(right, EXACT)) for left, right in pairs]


def sqnr_without(excluded: list[str], original: Path, feeds: Feeds, folder: Path) -> float:
    """Of the first output."""
    model = folder / "requantized.onnx"
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(original, model, Reader(feeds), nodes_to_exclude=[*excluded], **options)
    return next(iter(qdq_ep.measure_accuracy(model, feeds, original).output_sqnr.values()))


def random_layers(accuracy: qdq_ep.Accuracy, seed: int) -> list[str]:
    """As many nodes as were named, taken layer by layer as those were."""
    layers = random.Random(seed).sample(accuracy.layers, len(accuracy.layers))
    return list(dict.fromkeys(name for layer in layers for name in layer.exclude))[: len(accuracy.nodes_to_exclude)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("original", "quantized", "inputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--trials", type=int, default=5, help="how many random choices to try")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantizer's advice on preprocessing
    arrays = dict(np.load(arguments.inputs))
    feeds = [{name: row[None] for name, row in zip(arrays, rows)} for rows in zip(*arrays.values())]
    measure_accuracy = qdq_ep.measure_accuracy  # imported before the clock starts, as the other tool is

    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        accuracy = measure_accuracy(arguments.quantized, feeds, arguments.original)
        middle = time.perf_counter()
        theirs = onnxruntime_figures(arguments.original, arguments.quantized, feeds, folder)
        own_time, their_time = middle - start, time.perf_counter() - middle
        print(f"{len(feeds)} inputs: qdq_ep {own_time:.2f} s, qdq_loss_debug {their_time:.2f} s", end="")
        print(f" ({own_time / their_time:.2f} of its time)")
        for kind, gaps in disagreements(accuracy, theirs):
            print(f"{kind} SQNR: {len(gaps)} figures in both, at most {max(gaps, default=0):.4f} dB apart")

        print(f"\nnodes_to_exclude = {accuracy.nodes_to_exclude}\n")
        choices = {"nothing": [], "the named nodes": accuracy.nodes_to_exclude}
        choices |= {f"random nodes, seed {seed}": random_layers(accuracy, seed) for seed in range(arguments.trials)}
        for label, excluded in choices.items():
            print(f"{sqnr_without(excluded, arguments.original, feeds, folder):6.2f} dB excluding {label}")


if __name__ == "__main__":
    main()

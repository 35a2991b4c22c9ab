"""Writes a language model as genai's builder and Optimum write it: OUT_DIR/<name>_<form>, a folder for each form."""

import argparse
import functools
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
from huggingface_hub import snapshot_download
from onnxruntime.quantization import QuantFormat

from models import quantize

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _run_module(*arguments: str | Path) -> None:
    """Away from this repository, whose kernels/ transformers would take for its own optional package."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", *arguments], cwd=scratch, check=True)


def by_genai(provider: str, checkpoint: Path, folder: Path) -> None:
    """Its int4 models compute in float32 for the CPU, and in float16 for WebGPU."""
    _run_module("onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder, "-p", "int4", "-e", provider)


def by_optimum(quantizer: Callable[[onnx.ModelProto], onnx.ModelProto], checkpoint: Path, folder: Path) -> None:
    """Laid out as on the hub, with the model under onnx/."""
    with tempfile.TemporaryDirectory() as exported:
        _run_module("optimum.exporters.onnx", "-m", checkpoint, "--task", "text-generation-with-past", exported)
        shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
        (folder / "onnx").mkdir(exist_ok=True)
        onnx.save(quantizer(onnx.load(Path(exported, "model.onnx"))), folder / "onnx" / "model.onnx")


FORMS: dict[str, Callable[[Path, Path], None]] = {
    "genai_float32": functools.partial(by_genai, "cpu"),
    "genai_float16": functools.partial(by_genai, "webgpu"),
    "optimum_int4": functools.partial(
        by_optimum, functools.partial(quantize.four_bit_weights, quant_format=QuantFormat.QOperator)
    ),
    "optimum_int8": functools.partial(by_optimum, quantize.dynamic),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.decoders", description=__doc__)
    parser.add_argument("folder", metavar="OUT_DIR", type=Path)
    parser.add_argument("--repository", default=SMOLLM2, help=f"on the Hugging Face hub; default: {SMOLLM2}")
    parser.add_argument("--form", nargs="+", action="extend", choices=FORMS, help="default: all")
    arguments = parser.parse_args()

    logging.disable(logging.WARNING)  # The quantizers log a line for every node.
    checkpoint = Path(snapshot_download(arguments.repository, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    for form in arguments.form or FORMS:
        folder = arguments.folder.resolve() / f"{arguments.repository.rpartition('/')[2]}_{form}"
        FORMS[form](checkpoint, folder)
        print(folder, flush=True)


if __name__ == "__main__":
    main()

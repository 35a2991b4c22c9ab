"""The commands. Each imports what it needs when it runs, so that `--help` waits for none of it."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ..errors import QdqError
from .options import Adapter, Dim, Input, Inputs, Json, Model, Placement, Seed, Shape

if TYPE_CHECKING:
    from .report import Report

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Run quantized ONNX models on any GPU through wgpu, checked against onnxruntime."""


def _present(result: Any, report: "Report", as_json: bool, html: Path | None = None, top: int | None = None) -> None:
    from . import output, terminal

    if as_json:
        print(output.to_json(result))
    else:
        terminal.show(report, top)


@app.command()
def bench(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    seed: Seed = 0,
    placement: Placement = "auto",
    adapter: Adapter = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long each contestant runs.")] = 2.0,
    webgpu: Annotated[bool, Option(help="Whether onnxruntime's WebGPU provider competes.")] = True,
    as_json: Json = False,
) -> None:
    """Time a model beside onnxruntime's CPU and WebGPU providers."""
    from ..graph.graph import Graph
    from ..tools.bench import bench
    from . import bench_view, feeds, terminal

    feed = feeds.InputOptions(files, inputs, dim, shape, seed).feed(Graph(model))
    progress = terminal.progress("Timing")
    result = bench(model, feed, placement=placement, adapter=adapter, seconds=seconds, webgpu=webgpu, progress=progress)
    _present(result, bench_view.report(result), as_json)


def _say(message: object, *_: object) -> None:
    from .terminal import note

    note(f"qdq-ep: {message}")


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _say  # type: ignore[assignment]
        try:
            app(arguments, prog_name="qdq-ep")
        except QdqError as error:
            _say(error)
            sys.exit(BAD_INPUT)
        except MemoryError as error:
            _say(f"the machine has too little memory for these inputs: {error}")
            sys.exit(BAD_INPUT)

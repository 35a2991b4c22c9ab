"""The commands. Each imports what it needs when it runs, so that `--help` waits for none of it."""

import contextlib
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ..errors import AdapterError, InputError, QdqError
from .options import (
    Adapter,
    Context,
    Dim,
    Fetch,
    Html,
    Input,
    Inputs,
    Json,
    Model,
    Placement,
    RequireGpu,
    Seed,
    Shape,
    Top,
)

if TYPE_CHECKING:
    from ..session import InferenceSession
    from ..tools.explain.explanation import Explanation
    from .report import Report

FAILED, BAD_INPUT = 1, 2
_TOP = 10

app = typer.Typer(
    help="Run quantized ONNX models on any GPU through wgpu, checked against onnxruntime.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _open(model: Path, placement: str, adapter: str | None) -> InferenceSession:
    from ..session import InferenceSession

    return InferenceSession(model, placement=placement, adapter=adapter)


def _present(result: Any, *reports: Report, as_json: bool, top: int | None = None) -> None:
    from . import output, terminal

    if as_json:
        print(output.to_json(result))
    for report in () if as_json else reports:
        terminal.show(report, top)


def _write_page(path: Path | None, report: Report, command: str) -> None:
    from . import output, page

    if path:
        output.write_text(path, page.render(report, command))


def _require_gpu(explanation: Explanation) -> None:
    from . import explain_view, terminal

    if explanation.blocking:
        terminal.show(explain_view.blocking(explanation), stderr=True)
        raise typer.Exit(FAILED)


@app.command()
def demo(placement: Placement = "all", adapter: Adapter = None, as_json: Json = False) -> None:
    """Read digits with a small quantized CNN, and check the result."""
    from . import demo

    result = demo.run(placement, adapter)
    _present(result, *demo.reports(result), as_json=as_json)
    raise typer.Exit(0 if result.comparison.passed else FAILED)


@app.command()
def run(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    fetch: Fetch = None,
    placement: Placement = "auto",
    adapter: Adapter = None,
    require_gpu: RequireGpu = False,
    npz: Annotated[Path | None, Option("--output", metavar="FILE", help="Write the outputs as .npz.")] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and summarize its outputs."""
    from ..tools.explain.explanation import explain
    from . import feeds, output, results

    output.check_destinations(npz)
    session = _open(model, placement, adapter)
    graph = session.engine.graph
    given = feeds.InputOptions(files, inputs, dim, shape, context, seed)
    output.protect(lambda: given.sources(graph), npz)
    feed = given.feed(graph)
    if require_gpu:
        _require_gpu(explain(session, feed, outputs=fetch))
    outputs = dict(zip(fetch or [str(value.name) for value in graph.outputs], session.run(fetch, feed)))
    if npz:
        results.save(npz, outputs)
    summaries = [results.summarize(*item) for item in outputs.items()]
    _present(summaries, results.report(summaries), as_json=as_json)


@app.command()
def generate(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="From genai's builder or Optimum, or a model in it.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What the user says.")],
    max_new_tokens: Annotated[int, Option(min=0, metavar="N", help="The most tokens to write.")] = 256,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Draw from the likeliest that make up this share.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed of the draws.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    placement: Placement = "auto",
    adapter: Adapter = None,
) -> None:
    """Stream a language model's answer."""
    from ..generation.folder import Folder
    from ..generation.generator import Generator
    from . import generate, terminal

    if not prompt:
        raise InputError("the prompt is empty")
    generator, root = Generator(folder, placement, adapter), Folder.of(folder).root
    tokenizer = generate.open_tokenizer(root)
    ids = generate.prompt_ids(tokenizer, root, prompt, raw)
    terminal.note(
        generate.write(tokenizer, ids, generator.stream(ids, max_new_tokens, temperature, top_k, top_p, seed))
    )


@app.command()
def explain(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    fetch: Fetch = None,
    placement: Placement = "auto",
    adapter: Adapter = None,
    require_gpu: RequireGpu = False,
    nodes: Annotated[bool, Option("--nodes", help="Print every node with its provider and kernel.")] = False,
    top: Top = _TOP,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Show where each node runs, and why."""
    from ..tools.explain.explanation import explain
    from . import explain_view, feeds, output

    output.check_destinations(html)
    session = _open(model, placement, adapter)
    graph, given = session.engine.graph, feeds.InputOptions(files, inputs, dim, shape, context, seed)
    output.protect(lambda: given.sources(graph), html)
    result = explain(session, given.feed(graph), outputs=fetch)
    report = explain_view.report(result, nodes)
    _write_page(html, report, "explain")
    _present(result, report, as_json=as_json, top=top)
    if require_gpu:
        _require_gpu(result)


@app.command()
def profile(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    fetch: Fetch = None,
    placement: Placement = "all",
    adapter: Adapter = None,
    runs: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Samples of each figure, after warm-up.")] = 20,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace, which Perfetto opens.")] = None,
    top: Top = _TOP,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Show where a run's time goes."""
    from ..tools.profile.profiling import profile
    from . import feeds, output, profile_view, terminal

    output.check_destinations(html, trace)
    session = _open(model, placement, adapter)
    graph, given = session.engine.graph, feeds.InputOptions(files, inputs, dim, shape, context, seed)
    output.protect(lambda: given.sources(graph), html, trace)
    result = profile(session, given.feed(graph), outputs=fetch, runs=runs, progress=terminal.progress)
    if trace:
        output.write_text(trace, output.to_json(result.chrome_trace()))
    report = profile_view.report(result)
    _write_page(html, report, "profile")
    _present(result, report, as_json=as_json, top=top)


@app.command()
def compare(
    model: Model,
    files: Input = None,
    inputs: Annotated[
        Path | None, Option(metavar="PATH", help="An .npz, a test_data_set folder, or a folder of those or of .npy.")
    ] = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    placement: Placement = "all",
    adapter: Adapter = None,
    float_model: Annotated[
        Path | None, Option("--float", metavar="MODEL", help="The float original: rank the layers that cost accuracy.")
    ] = None,
    save_case: Annotated[
        Path | None, Option(metavar="DIR", help="Write the first failing unit as a model with its data.")
    ] = None,
    top: Top = _TOP,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Check each kernel against onnxruntime, and find lost accuracy."""
    from ..graph.load import read
    from ..tools.compare.comparison import compare
    from . import compare_view, feeds, output, terminal

    output.check_destinations(html, folder=save_case)
    session = _open(model, placement, adapter)
    graph, given = session.engine.graph, feeds.InputOptions(files, inputs, dim, shape, context, seed)
    output.protect(lambda: given.sources(graph) + (read(float_model).files if float_model else []), html)
    result = compare(session, given.feeds(graph), float_model=float_model, progress=terminal.progress)
    if save_case and result.failing_case:
        with output.staged(save_case) as draft:
            result.failing_case.save(draft)
        terminal.note(f"Saved the unit of {result.checks[0].node} in {save_case}")
    report = compare_view.report(result)
    _write_page(html, report, "compare")
    _present(result, report, as_json=as_json, top=top)
    raise typer.Exit(0 if result.passed else FAILED)


@app.command()
def bench(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    fetch: Fetch = None,
    placement: Placement = "auto",
    adapter: Adapter = None,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="How long each contestant runs.")] = 3.0,
    webgpu: Annotated[bool, Option(help="Whether onnxruntime's WebGPU provider competes.")] = True,
    as_json: Json = False,
) -> None:
    """Time a model beside onnxruntime's CPU and WebGPU providers."""
    from ..graph.graph import Graph
    from ..tools.bench.benchmark import bench
    from . import bench_view, feeds
    from .terminal import progress

    feed = feeds.InputOptions(files, inputs, dim, shape, context, seed).feed(Graph(model))
    result = bench(
        model,
        feed,
        outputs=fetch,
        placement=placement,
        adapter=adapter,
        seconds=seconds,
        webgpu=webgpu,
        progress=progress,
    )
    _present(result, bench_view.report(result), as_json=as_json)
    raise typer.Exit(0 if result.contestants[0].runs else FAILED)


@app.command()
def tune(
    model: Model,
    files: Input = None,
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    context: Context = None,
    seed: Seed = 0,
    fetch: Fetch = None,
    placement: Placement = "all",
    adapter: Adapter = None,
    top: Top = _TOP,
    as_json: Json = False,
) -> None:
    """Find each kernel's fastest configuration here, and keep it."""
    from ..tools.tune import tune
    from . import feeds, terminal, tune_view

    session = _open(model, placement, adapter)
    feed = feeds.InputOptions(files, inputs, dim, shape, context, seed).feed(session.engine.graph)
    result = tune(session, feed, outputs=fetch, progress=terminal.progress)
    _present(result, tune_view.report(result), as_json=as_json, top=top)


@app.command()
def kernels(
    package: Annotated[str | None, Argument(metavar="[PACKAGE]", help="Only this package.")] = None,
    wgsl: Annotated[str | None, Option(metavar="PACKAGE.VARIANT", help="Print a variant's rendered WGSL.")] = None,
    timed: Annotated[bool, Option("--bench", help="Run the packages' benchmarks.")] = False,
    candidates: Annotated[bool, Option("--candidates", help="Run them in every configuration.")] = False,
    adapter: Adapter = None,
    as_json: Json = False,
) -> None:
    """List the kernel packages, their variants and their files."""
    from ..tools.kernels.rendering import wgsl_of
    from ..tools.kernels.timing import bench_kernels
    from . import catalog, terminal

    if wgsl is not None:
        print(wgsl_of(wgsl))
    elif timed or candidates:
        timings = bench_kernels(adapter, package, candidates, lambda cases: terminal.progress(cases, "Timing kernels"))
        _present(timings, catalog.timings_report(timings), as_json=as_json)
    else:
        packages = catalog.packages(package)
        _present(packages, catalog.packages_report(packages), as_json=as_json)


@app.command()
def adapters(as_json: Json = False) -> None:
    """List the adapters that wgpu and Dawn find, with their features."""
    from ..gpu.adapters import find_adapter, list_adapters
    from . import catalog

    found, default = list_adapters(), None
    with contextlib.suppress(AdapterError):  # the variable names none of them, which this list helps to mend
        default = find_adapter()
    _present(found, catalog.adapters_report(found, default), as_json=as_json)


def _say(message: object, *_: object) -> None:
    from .terminal import note

    note(f"qdq-ep: {message}")


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _say  # type: ignore[assignment]
        try:
            app(arguments, prog_name="qdq-ep")
        except (QdqError, OSError) as error:
            _say(error)
            sys.exit(BAD_INPUT)
        except MemoryError as error:
            _say(f"the machine has too little memory for these inputs: {error}")
            sys.exit(BAD_INPUT)

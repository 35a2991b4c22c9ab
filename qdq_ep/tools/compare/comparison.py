"""Whether each kernel is right, how far the results drift, and what quantization itself costs."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ...errors import InputError
from ...graph.load import ModelSource
from ...runtime.engine import Engine
from ..accuracy.measurement import Accuracy, measure_accuracy
from ..inputs.files import Feeds, as_feeds
from ..running import Subject, Track, adapter_name, as_session, quietly
from .drift import Drift, measure_drift
from .units import unit_model
from .verdict import STAGED, Check, Verdict, verify


@dataclass(frozen=True)
class Case:
    """A unit as a model of its own, with its inputs and the oracle's outputs."""

    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]

    def save(self, folder: str | os.PathLike) -> None:
        """In the layout of onnx's tests: `model.onnx` and `test_data_set_0`."""
        if Path(folder, "model.onnx").exists():
            raise InputError(f"{folder}: it already has a model.onnx")
        data = Path(folder, "test_data_set_0")
        data.mkdir(parents=True)
        onnx.save(self.model, Path(folder, "model.onnx"))
        for kind, arrays in (("input", self.inputs), ("output", self.outputs)):
            for index, (name, array) in enumerate(arrays.items()):
                onnx.save_tensor(numpy_helper.from_array(np.asarray(array), name), data / f"{kind}_{index}.pb")


@dataclass(frozen=True)
class Comparison:
    model: str
    adapter: str | None
    placement: str
    passed: bool
    checks: list[Check]  # failures first, in graph order; then the most mismatches
    by_reference: list[str]  # nodes for which onnx.reference stood in as the oracle
    drift: list[Drift]  # in graph order
    onnxruntime_error: str | None  # why onnxruntime alone cannot run the model
    accuracy: Accuracy
    failing_case: Case | None = field(repr=False)  # of the first check that failed


def _case(engine: Engine, verdict: Verdict, check: Check) -> Case:
    unit, values = check.unit, verdict.literal | verdict.ours if check.rule == STAGED else verdict.literal
    inputs = {value: values[value] for value in unit.inputs}
    outputs = engine.oracle(unit.nodes, inputs, unit.outputs)
    return Case(
        unit_model(engine.graph, unit.nodes, inputs, unit.outputs),
        {str(value.name): array for value, array in inputs.items()},
        {str(value.name): array for value, array in zip(unit.outputs, outputs)},
    )


def compare(
    model: Subject,
    feed: Feeds,
    *,
    float_model: ModelSource | None = None,
    placement: str = "all",
    adapter: int | str | None = None,
    progress: Track = quietly,
) -> Comparison:
    """`feed` may be several feeds, or a folder of them. The verdict and the drift use the first, the accuracy all."""
    session = as_session(model, placement, adapter)
    feeds = as_feeds(feed, session.engine.graph)
    first = feeds[0]
    engine = session.engine_for(first)
    accuracy = measure_accuracy(session.variants.branches_for(first), feeds, float_model, progress=progress)
    verdict = verify(engine, first, lambda kernels: progress(kernels, "Checking kernels"))
    failed = [check for check in verdict.checks if not check.passed]
    passed = sorted((check for check in verdict.checks if check.passed), key=lambda check: -check.mismatches)
    drift, refusal = measure_drift(engine.graph, verdict)
    return Comparison(
        engine.graph.label,
        adapter_name(engine),
        engine.settings.placement,
        verdict.passed,
        failed + passed,
        verdict.by_reference,
        drift,
        refusal,
        accuracy,
        _case(engine, verdict, failed[0]) if failed else None,
    )

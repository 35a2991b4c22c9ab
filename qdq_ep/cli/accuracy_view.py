"""The part of `compare`'s report that is about quantization itself."""

import math

from ..tools.accuracy.measurement import Accuracy, TensorAccuracy
from . import text
from .report import Chart, Column, Fact, Report, Table

_PLOTTED_LAYERS = 12


def _badness(tensor: TensorAccuracy) -> tuple[float, float]:
    return math.inf if tensor.local_sqnr is None else tensor.local_sqnr, -tensor.clipped


def _tensors(result: Accuracy) -> Table:
    columns = [
        Column("node"),
        Column("tensor", in_terminal=False),
        Column("type"),
        Column("local SQNR", text.decibels),
        Column("accumulated", text.decibels),
        Column("clipped", text.share),
        Column("range used", text.share),
    ]
    rows = [
        (t.node, t.tensor, t.dtype, t.local_sqnr, t.accumulated_sqnr, t.clipped, t.range_used)
        for t in sorted(result.tensors, key=_badness)
    ]
    caption = "Local is across the tensor's own rounding; accumulated is against the float model."
    return Table("Quantized tensors", columns, rows, caption)


def _layers(result: Accuracy) -> Table:
    columns = [Column("node"), Column("op"), Column("share of noise", text.share)]
    columns += [Column(f"{kind} SQNR", text.decibels) for kind in ("output", "local", "weight")]
    rows = [
        (x.node, x.op_type, x.share, x.output_sqnr, x.local_sqnr, x.weight_sqnr, x.clipped) for x in result.layers
    ]  # fmt: skip
    caption = "Output SQNR is what the model would reach if only this layer were quantized."
    return Table("Layers that cost most", [*columns, Column("clipped", text.share)], rows, caption)


def _weights(result: Accuracy) -> Table:
    columns = [Column("node"), Column("weight"), Column("type"), Column("SQNR", text.decibels)]
    rows = [(w.node, w.tensor, w.dtype, w.sqnr, w.largest_error) for w in result.weights]
    return Table("Weights", [*columns, Column("largest error", text.number)], rows)


def report(result: Accuracy) -> Report:
    bars = [
        {"name": layer.node, "value": layer.share, "label": text.share(layer.share)}
        for layer in result.layers[:_PLOTTED_LAYERS]
    ]
    series = {
        "local": [tensor.local_sqnr for tensor in result.tensors],
        "accumulated": [tensor.accumulated_sqnr for tensor in result.tensors],
    }
    curves = result.tensors and {"names": [tensor.node for tensor in result.tensors], "series": series}
    return Report(
        facts=[
            Fact(f"{name} against float", f"{text.decibels(sqnr)} over {text.plural(result.feeds, 'feed')}")
            for name, sqnr in result.output_sqnr.items()
        ],
        charts=[
            Chart("bars", "Layers that cost most", "Each layer's share of the noise in the outputs.", bars),
            Chart("curves", "Quantization noise along the graph", "SQNR of each tensor. Higher is better.", curves),
        ],
        tables=[_layers(result), _tensors(result), _weights(result)],
        code=f"nodes_to_exclude = {result.nodes_to_exclude!r}" if result.nodes_to_exclude else "",
    )

"""Float ONNX graphs that are ready to quantize, from a PyTorch module or a published file."""

import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
import torch
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

from models import Feed

OPSET = 17


@dataclass(frozen=True)
class Signature:
    """A graph's output name and its symbolic dimensions by axis, besides the batch."""

    input_axes: Mapping[int, str] = field(default_factory=dict)
    output: str = "logits"
    output_axes: Mapping[int, str] = field(default_factory=dict)


def export(network: torch.nn.Module, feed: Feed, signature: Signature, *, fold: bool = True) -> onnx.ModelProto:
    """Trace `network` on the first rows of `feed`. `fold` folds constants, and BatchNormalization into Conv."""
    axes = {**dict.fromkeys(feed, signature.input_axes), signature.output: signature.output_axes}
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The tracer warns of every shape check in the network, and of its own deprecation.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            # Two rows, since code that special-cases a batch of one would be traced as the only path.
            tuple(torch.from_numpy(rows[:2]) for rows in feed.values()),
            file,
            input_names=list(feed),
            output_names=[signature.output],
            dynamic_axes={name: {0: "batch", **symbolic} for name, symbolic in axes.items()},
            opset_version=OPSET,
            do_constant_folding=fold,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    """Bring a published graph to `OPSET`, since it may predate per-axis DequantizeLinear."""
    # Where it does not know the rank, the converter wraps an old Softmax in a Flatten and a Reshape.
    ranked = SymbolicShapeInference.infer_shapes(model, auto_merge=True)
    upgraded = onnx.version_converter.convert_version(ranked, OPSET)
    upgraded.ir_version = onnx.helper.find_min_ir_version_for(upgraded.opset_import)
    del upgraded.graph.value_info[:]
    return upgraded

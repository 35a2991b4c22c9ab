"""From a PyTorch module to an ONNX graph that is ready to quantize."""

import io
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime as ort
import torch

from models import Feed

OPSET = 17

Axes = Mapping[int, str]
"""The names of a tensor's symbolic dimensions, by axis."""

BATCH: Axes = {0: "batch"}


def export(
    network: torch.nn.Module, feed: Feed, input_axes: Axes = BATCH, output: str = "logits", output_axes: Axes = BATCH
) -> onnx.ModelProto:
    """Trace `network` on the first rows of `feed`, leaving its BatchNormalization nodes in place."""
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
            output_names=[output],
            dynamic_axes={**dict.fromkeys(feed, input_axes), output: output_axes},
            opset_version=OPSET,
            do_constant_folding=False,  # PyTorch's folding would absorb BatchNormalization.
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def fold_constants(model: onnx.ModelProto, *, keep_batch_norm: bool = False) -> onnx.ModelProto:
    """Turn constant subgraphs into initializers, the only weights that the quantizers recognize."""
    # These fusions stay off so that the graph keeps the spelling that exporters give it.
    kept = ["MatMulAddFusion", "GeluFusionL1", "LayerNormFusionL1", "ReshapeFusion"]
    if keep_batch_norm:
        kept.append("ConvBNFusion")
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=kept)
        folded = onnx.load(options.optimized_model_filepath)
    # onnxruntime imports every domain that it knows, used or not.
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return folded

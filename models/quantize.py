"""The quantizers of onnxruntime and PyTorch, as functions from one model in memory to another."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from models import Feed

INT4_OPSET = 21


class RowReader(quantization.CalibrationDataReader):
    """Hands the calibrator one row at a time, which bounds its memory."""

    def __init__(self, feed: Feed) -> None:
        self.rows = (
            {name: row[None] for name, row in zip(feed, rows, strict=True)} for rows in zip(*feed.values(), strict=True)
        )

    def get_next(self) -> Feed | None:
        return next(self.rows, None)


def static(
    model: onnx.ModelProto, calibration: Feed, activation_type: QuantType = QuantType.QUInt8, **options: Any
) -> onnx.ModelProto:
    """Per-channel int8 weights and activations with calibrated ranges; QDQ unless `options` say otherwise."""
    options |= {"calibration_data_reader": RowReader(calibration), "activation_type": activation_type}
    return _through_files(quantization.quantize_static, model, per_channel=True, **options)


def dynamic(model: onnx.ModelProto) -> onnx.ModelProto:
    """Per-channel int8 weights, and activations whose range is measured on each run."""
    return _through_files(quantization.quantize_dynamic, model, per_channel=True)


def four_bit_weights(model: onnx.ModelProto, quant_format: QuantFormat) -> onnx.ModelProto:
    """MatMul weights in blocks of 32, as MatMulNBits (QOperator) or as blocked DequantizeLinear (QDQ)."""
    # Imported here because it alone needs onnx-ir, and it switches on the root logger.
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # Left to itself, the quantizer raises the opset's number without converting the nodes.
    converted = onnx.version_converter.convert_version(model, INT4_OPSET)
    converted.ir_version = onnx.helper.find_min_ir_version_for(converted.opset_import)
    quantizer = MatMulNBitsQuantizer(converted, block_size=32, is_symmetric=True, quant_format=quant_format)
    quantizer.process()
    quantized: onnx.ModelProto = quantizer.model.model
    return quantized


def in_pytorch(network: Any, calibration: Feed) -> torch.nn.Module:
    """Convert a quantizable torchvision network in eager mode; PyTorch exports it in its own style of QDQ."""
    network.fuse_model()
    network.qconfig = torch.ao.quantization.get_default_qconfig("x86")
    observed = torch.ao.quantization.prepare(network)
    with torch.no_grad():
        observed(*map(torch.from_numpy, calibration.values()))
    return torch.ao.quantization.convert(observed)


def _through_files(quantizer: Callable[..., None], model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantizer(source, target, **options)
        return onnx.load(target)

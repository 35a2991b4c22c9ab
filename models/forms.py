"""The forms that a model is written in, and how each derives from the float network."""

from collections.abc import Callable
from functools import cached_property

import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantFormat, QuantType

from models import quantize
from models.catalog import Model
from models.export import export, upgrade


class Builder:
    """Builds the forms of one model, keeping what they have in common."""

    def __init__(self, model: Model, seeded: bool) -> None:
        self.model = model
        self.seeded = seeded
        self.calibration = model.calibration(seeded)
        self.published = {} if seeded else model.published

    def build(self, form: str) -> onnx.ModelProto:
        if form in self.published:
            return onnx.load(hf_hub_download(*self.published[form]))
        return FORMS[form](self)

    def network(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return self.model.network(self.seeded)

    def export(self, network: torch.nn.Module, *, fold: bool = True) -> onnx.ModelProto:
        return export(network, self.calibration, self.model.signature, fold=fold)

    @cached_property
    def folded(self) -> onnx.ModelProto:
        return upgrade(self.build("float")) if "float" in self.published else self.export(self.network())


FORMS: dict[str, Callable[[Builder], onnx.ModelProto]] = {
    "float": lambda builder: builder.folded,
    "uint8": lambda builder: quantize.static(builder.folded, builder.calibration),
    "int8": lambda builder: quantize.static(builder.folded, builder.calibration, QuantType.QInt8),
    "bn": lambda builder: quantize.static(builder.export(builder.network(), fold=False), builder.calibration),
    "qoperator": lambda builder: quantize.static(
        builder.folded, builder.calibration, quant_format=QuantFormat.QOperator
    ),
    "torch": lambda builder: builder.export(quantize.in_pytorch(builder.network(), builder.calibration)),
    "dynamic": lambda builder: quantize.dynamic(builder.folded),
    "static": lambda builder: quantize.static(
        builder.folded, builder.calibration, op_types_to_quantize=["MatMul", "Gather"]
    ),
    "int4": lambda builder: quantize.four_bit_weights(builder.folded, QuantFormat.QOperator),
    "int4qdq": lambda builder: quantize.four_bit_weights(builder.folded, QuantFormat.QDQ),
}

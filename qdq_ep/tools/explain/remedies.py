"""What would lift each kind of refusal."""

from typing import NamedTuple

from ...errors import Cause


class Remedy(NamedTuple):
    advice: str
    is_consequence: bool = False  # of another node's refusal


_REMEDIES = {
    Cause.FORM: Remedy("Export the node in a form that avoids this cause."),
    Cause.NO_KERNEL: Remedy("Spell it in ops that have kernels, or move it to the model's start or end."),
    Cause.TYPE: Remedy("Export it with float32, float16, int32 or 8-bit tensors."),
    Cause.OPSET: Remedy("Convert the model with onnx.version_converter."),
    Cause.SCHEMA: Remedy("Repair the node; onnx.checker.check_model says more."),
    Cause.TRAINING: Remedy("Export the model in evaluation mode."),
    Cause.GRANULARITY: Remedy("Quantize activations per tensor, and weights per output channel."),
    Cause.NOT_CONSTANT: Remedy("Make that input an initializer."),
    Cause.CONDITION: Remedy("Feed the condition as an input, or export the branch that you need."),
    Cause.SUM_OVERFLOW: Remedy("Quantize its weights with reduce_range, or split the sum."),
    Cause.INT64: Remedy("Keep int64 values within the range of int32."),
    Cause.TOO_LARGE: Remedy("Use smaller inputs, or an adapter with higher limits."),
    Cause.NEIGHBOUR: Remedy("Lift the refusal of the node beside it.", True),
    Cause.PLACEMENT: Remedy("Use placement 'all' or 'auto'."),
    Cause.SLOWER: Remedy("Use a larger batch, or placement 'all'."),
    Cause.FEWER_BYTES: Remedy("Nothing: this is the faster way. Placement 'all' keeps it on the GPU."),
    Cause.SOFTWARE_ADAPTER: Remedy("Use a GPU, or placement 'all'."),
    Cause.NO_ADAPTER: Remedy("Install the GPU's driver; `qdq-ep adapters` lists what wgpu finds."),
    Cause.FLAWED_ADAPTER: Remedy("Update the GPU's driver, or choose another adapter."),
    Cause.GPU_FAULT: Remedy("Free GPU memory, use a smaller batch, or choose another adapter."),
}


def remedy(code: Cause | None) -> Remedy:
    return _REMEDIES[code or Cause.FORM]

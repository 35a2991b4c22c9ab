"""What would lift each kind of refusal."""

import re
from typing import NamedTuple


class Remedy(NamedTuple):
    advice: str
    is_consequence: bool = False  # of another node's refusal


# The first pattern that a reason matches decides.
_REMEDIES = {
    r"^auto:": Remedy("Use a larger batch, or placement 'all'."),
    r"software adapter": Remedy("Use a GPU, or placement 'all'."),
    r"no WebGPU adapter|cannot be opened": Remedy("Install the GPU's driver; `qdq-ep adapters` lists what wgpu finds."),
    r"^the GPU failed": Remedy("Free GPU memory, use a smaller batch, or choose another adapter."),
    r"known-answer test": Remedy("Update the GPU's driver, or choose another adapter."),
    r"^placement qdq": Remedy("Use placement 'all' or 'auto'."),
    r"^it stays with|dequantized on the CPU": Remedy("Lift the refusal of the node beside it.", True),
    r"^float work is claimed": Remedy("Quantize it, or lift the refusal that parts it from quantized work.", True),
    r"quantize its input|8-bit (integers|codes)|at most 8 bits": Remedy("Quantize its input and weights to 8 bits."),
    r"only from opset": Remedy("Convert the model with onnx.version_converter."),
    r"breaks its schema": Remedy("Repair the node; onnx.checker.check_model says more."),
    r"training mode": Remedy("Export the model in evaluation mode."),
    r"int64 .* does not fit": Remedy("Keep int64 values within the range of int32."),
    r"WGSL has no|has no kernel for|not float32|a Cast from": Remedy("Export it with float32, int32 or 8-bit tensors."),
    r"needed to plan|weights are (not|computed)": Remedy("Make that input an initializer."),
    r"overflow int32": Remedy("Quantize its weights with reduce_range, or split the sum."),
    r"more than one scale|vary along the depth|another axis|in blocks": Remedy(
        "Quantize activations per tensor, and weights per output channel."
    ),
    r"larger than the adapter|storage bindings": Remedy("Use smaller inputs, or an adapter with higher limits."),
    r"^\w+ has no kernel$": Remedy("Spell it in ops that have kernels, or move it to the model's start or end."),
}
_OTHERWISE = Remedy("Export the node in a form that avoids this cause.")


def remedy(reason: str) -> Remedy:
    return next((found for pattern, found in _REMEDIES.items() if re.search(pattern, reason)), _OTHERWISE)

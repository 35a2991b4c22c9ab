"""onnxruntime as its users open it, with default options: what the tools measure qdq_ep against."""

import functools
import os

import onnx
import onnxruntime as ort

from ..graph.load import ModelSource
from ..ort.options import QUIET


def _open(model: ModelSource, options: ort.SessionOptions, providers: list[str] | None) -> ort.InferenceSession:
    options.log_severity_level = QUIET
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers, enable_fallback=False)


def open_on_cpu(model: ModelSource) -> ort.InferenceSession:
    return _open(model, ort.SessionOptions(), ["CPUExecutionProvider"])


@functools.cache
def _webgpu_devices() -> list[ort.OrtEpDevice]:
    import onnxruntime_ep_webgpu as plugin

    # Without this the plugin lists no device in a container whose sysfs shows no GPU.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def open_on_webgpu(model: ModelSource) -> ort.InferenceSession:
    """It changes the process, and may abort it, so call it in a process of its own."""
    devices = _webgpu_devices()
    if not devices:
        raise RuntimeError("it finds no device")
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    return _open(model, options, None)

"""onnx's backend API. The module itself can be handed to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from .errors import AdapterError, InputError
from .session import InferenceSession


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [arg.name for arg in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [arg.name for arg in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array. Outputs are indexed by position or name."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) > len(self._inputs):
                raise InputError(f"{len(listed)} inputs were given, but the model takes {len(self._inputs)}")
            inputs = dict(zip(self._inputs, listed))
        return self._outputs(*self.session.run(None, inputs, kwargs.get("run_options")))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """onnx knows only CPU and CUDA. Inputs and outputs are on the CPU, wherever the kernels run."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Takes InferenceSession's keywords. onnx's test runner adds others, such as its tolerances."""
        if not cls.supports_device(device):
            raise AdapterError(f"device is {device!r}, not 'CPU'; choose a GPU with `adapter`")
        known = ("sess_options", "providers", "provider_options", "placement", "adapter")
        return BackendRep(InferenceSession(model, **{key: kwargs[key] for key in known if key in kwargs}))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """In `opset_version`, or else in the opset of the op's newest definition."""
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        feed = {name: np.asarray(array) for name, array in given.items()}
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        is_defined = onnx.defs.has(node.op_type, node.domain)
        newest = onnx.defs.get_schema(node.op_type, node.domain).since_version if is_defined else 1
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        model = helper.make_model(helper.make_graph([node], "node", infos, outputs), opset_imports=[opset])
        return cls.run_model(model, feed, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

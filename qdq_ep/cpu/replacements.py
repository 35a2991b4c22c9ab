"""Weights that onnxruntime's options replace. The options cannot be read, so onnxruntime is asked.

It gets a model that only returns its initializers, named as those of the real one, with optimizations off.
"""

import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from ..errors import InputError, ModelError
from ..graph.tensors import slots
from ..graph.weights import point_to
from ..ort.opening import OrtError, cause, make_model, open_session
from ..ort.options import DATA_FOLDER, PROBING, entry, without_weights
from . import ort

_UNREPLACED = (0, 1, 0, 2, 0, 3)  # the shape of a stand-in


def _stand_in(name: str, dtype: int = onnx.TensorProto.UINT8) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=dtype, dims=_UNREPLACED)


def _external(name: str, dtype: int, shape: Iterable[int], location: str, offset: int = 0) -> onnx.TensorProto:
    return point_to(onnx.TensorProto(name=name, data_type=dtype, dims=shape), location, offset=offset)


def _returning(initializers: list[onnx.TensorProto], inputs: Iterable[onnx.ValueInfoProto] = ()) -> bytes:
    outputs = [onnx.ValueInfoProto(name=proto.name) for proto in initializers]
    graph = helper.make_graph([], "probe", list(inputs), outputs, initializers)
    return make_model(graph, {"": 21}).SerializeToString()


def _open(model: str | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return open_session(model, options, [], **PROBING)


def _fetch(
    session: onnxruntime.InferenceSession, names: list[str], run_options: onnxruntime.RunOptions | None = None
) -> dict[str, np.ndarray]:
    """Those that are no stand-ins."""
    try:
        values = session.run_with_ort_values(names, {}, run_options) if names else []
    except Exception as error:  # onnxruntime's exceptions have no public base class
        raise OrtError(cause(error)) from error
    return {name: ort.from_ort_value(v) for name, v in zip(names, values) if tuple(v.shape()) != _UNREPLACED}


class Replacements:
    """What the caller's SessionOptions say about weights."""

    def __init__(self, options: onnxruntime.SessionOptions) -> None:
        self._options = options
        self.data_folder = entry(options, DATA_FOLDER) or None
        self._brings_external_data = self._refusal(options) != self._refusal(self._twin())

    def _twin(self) -> onnxruntime.SessionOptions:
        twin = without_weights(self._options)
        if self.data_folder:
            twin.add_session_config_entry(DATA_FOLDER, self.data_folder)
        return twin

    @staticmethod
    def _refusal(options: onnxruntime.SessionOptions) -> str | None:
        """Of a model whose data is nowhere. Options that bring external data of their own fail on it otherwise."""
        try:
            _open(_returning([_external("qdq_ep", onnx.TensorProto.UINT8, [1], "qdq_ep.nowhere")]), options)
        except OrtError as error:
            return str(error)
        return None

    def island_options(self) -> onnxruntime.SessionOptions:
        """External data in the options fits only the whole model, and the caller may free it once that is open."""
        return without_weights(self._options) if self._brings_external_data or self.data_folder else self._options

    def apply(self, model: ir.Model) -> None:
        named = [slot for slot in slots(model) if slot.name]
        tensors = {str(slot.name): slot.tensor for slot in named}
        external = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, ir.ExternalTensor)}
        try:
            new = self._ask(tensors, external) if self._brings_external_data else self._ask_by_name(tensors)
        except OrtError as error:
            raise ModelError(f"onnxruntime refuses it with these options: {error}") from error
        for slot in named:
            if slot.name in new:
                slot.replace(ir.Tensor(new[slot.name], name=slot.tensor.name))

    def _ask_by_name(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return _fetch(_open(_returning([*map(_stand_in, names)]), self._options), list(names)) if names else {}

    def _ask(self, names: Collection[str], external: Mapping[str, ir.ExternalTensor]) -> dict[str, np.ndarray]:
        """onnxruntime takes external data only for a tensor that it holds as external, of the same type and shape."""
        inner = [name for name in names if name not in external]

        def probe(location: str | None, offset: int = 0) -> bytes:
            declared = [
                _external(name, t.dtype, t.shape.numpy(), *((location, offset) if location else _place_of(t)))
                for name, t in external.items()
            ]
            return _returning([*declared, *map(_stand_in, inner), _stand_in("qdq_ep")])

        with tempfile.TemporaryDirectory(prefix="qdq_ep-", ignore_cleanup_errors=True) as folder:
            # What is not replaced reads this sparse file, and so differs between the two probes in its first byte.
            with Path(folder, "blank").open("wb") as file:
                file.write(b"\1")
                file.truncate(64 + max((tensor.nbytes for tensor in external.values()), default=0))
            paths = [Path(folder, f"{offset}.onnx") for offset in (0, 64)]
            for path in paths:
                path.write_bytes(probe("blank", int(path.stem)))
            try:
                sessions = [_open(str(path), self._options) for path in paths]
            except OrtError:  # the options hold whole files, or name their folder: all data comes from there
                return _fetch(_open(probe(None), self._options), list(names))
            new = _fetch(sessions[0], inner)
            for name in external:
                first, second = (_fetch(session, [name])[name] for session in sessions)
                if first.reshape(-1)[:1].tobytes() == second.reshape(-1)[:1].tobytes():
                    new[name] = first
            return new


def _place_of(tensor: ir.ExternalTensor) -> tuple[str, int]:
    return str(tensor.location), tensor.offset or 0


class Adapters:
    """The LoRA adapters of RunOptions, which onnxruntime feeds to initializers that are inputs too."""

    def __init__(self, overridable: Collection[ir.Value]) -> None:
        types = {str(value.name): int(value.dtype or 0) for value in overridable}
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
        self._names = list(types)
        self._echo = _open(
            _returning([_stand_in(*item) for item in types.items()], inputs), onnxruntime.SessionOptions()
        )
        self._inputless = _open(_returning([_stand_in("qdq_ep")]), onnxruntime.SessionOptions())

    def weights(self, run_options: onnxruntime.RunOptions) -> dict[str, np.ndarray]:
        try:
            _fetch(self._inputless, ["qdq_ep"], run_options)  # quick, and fails only if something is fed
            return {}
        except OrtError:
            pass
        try:
            return _fetch(self._echo, self._names, run_options)
        except OrtError as error:
            raise InputError(f"the run options do not fit the model: {error}") from error

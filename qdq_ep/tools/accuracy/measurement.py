"""What quantization costs a model, tensor by tensor and layer by layer, over any number of feeds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ... import dtypes
from ...cpu.island import CpuIsland
from ...errors import InputError, ModelError
from ...graph.graph import Graph
from ...graph.load import ModelSource, read
from ...lowering.branches import Branches
from ...runtime.feeds import check_feed, stated_shape
from ..inputs.files import Feeds, as_feeds
from ..running import Feed, Track, quietly
from . import quantized
from .noise import Noise, TensorTally
from .quantized import Activation, Values, code_range
from .sensitivity import Errors, output_noise
from .twins import Twins, clamp_limits

_NOISE_TO_REMOVE = 0.8  # the share of all layers' noise that `nodes_to_exclude` aims at
_MOST_EXCLUDED = 0.1  # of the layers
_TALLY_THREADS = 6  # more would only queue for the interpreter's lock


@dataclass(frozen=True)
class TensorAccuracy:
    """Of a quantized activation. Every SQNR is in dB."""

    tensor: str  # its name in the float model, where it has a twin there
    node: str  # that computes it
    quantizer: str  # the node that rounds it
    dtype: str
    clipped: float  # the share of its values outside the range
    range_used: float  # from its lowest code to its highest, as a share of the type's range
    local_sqnr: float | None  # across its own rounding and clipping
    raw_local_sqnr: float | None  # the same, but the work of a Relu or Clip that the range stands in for counts too
    accumulated_sqnr: float | None  # against the float model


@dataclass(frozen=True)
class WeightAccuracy:
    tensor: str
    node: str
    dtype: str
    sqnr: float
    largest_error: float


@dataclass(frozen=True)
class LayerCost:
    node: str
    op_type: str
    output_sqnr: float  # of the model's outputs, if only this layer were quantized
    share: float  # of that noise, summed over all layers
    local_sqnr: float | None
    weight_sqnr: float | None
    clipped: float | None
    exclude: list[str]  # the float model's nodes that must stay in float to undo it


@dataclass(frozen=True)
class Accuracy:
    """Without a float model, only `tensors` has entries."""

    model: str
    float_model: str | None
    feeds: int
    output_sqnr: dict[str, float]
    layers: list[LayerCost]  # costliest first
    nodes_to_exclude: list[str]
    tensors: list[TensorAccuracy]  # in graph order
    weights: list[WeightAccuracy]  # worst first


class _Taps:
    """The literal graph, giving its outputs and the values asked for."""

    def __init__(self, graph: Graph, values: Sequence[ir.Value]) -> None:
        self._graph = graph
        wanted = [v for v in dict.fromkeys([*values, *graph.outputs]) if v.producer() and not graph.is_constant(v)]
        nodes = graph.ancestors(wanted, lambda value: not graph.is_constant(value))
        self._island = CpuIsland(graph, nodes, wanted, threaded=True)

    def run(self, feed: Feed) -> dict[ir.Value, Any]:
        inputs = check_feed(self._graph.inputs, feed)
        return inputs | dict(zip(self._island.outputs, self._island.run(inputs)))


def _first_row(graph: Graph, feed: Feed) -> Feed:
    """The whole feed, unless every input starts with a batch axis of free size."""
    leading = [(stated_shape(value) or [0])[0] for value in graph.inputs]
    is_batch = len(set(leading)) == 1 and not isinstance(leading[0], int)
    return {name: array[:1] for name, array in feed.items()} if is_batch else feed


def _suggestion(layers: Sequence[LayerCost]) -> list[str]:
    names: list[str] = []
    removed = 0.0
    for layer in layers[: math.ceil(_MOST_EXCLUDED * len(layers))]:
        if removed < _NOISE_TO_REMOVE and layer.share:
            names, removed = names + layer.exclude, removed + layer.share
    return list(dict.fromkeys(names))


class _Study:
    def __init__(self, graph: Graph, original: Graph | None) -> None:
        self._graph, self._original = graph, original
        self._tallies = {activation: TensorTally() for activation in quantized.activations(graph)}
        self._run = _Taps(graph, [value for activation in self._tallies for value in activation.values]).run
        self.outputs: dict[str, Noise] = defaultdict(Noise)
        self._twins, self._weights = {}, []
        if original:
            twins = Twins(graph, original)
            self._twins = {a: twin for a in self._tallies if (twin := twins.of_activation(a))}
            self._weights = [(w, exact) for w in quantized.weights(graph) if (exact := twins.of_weight(w))]
            self._run_original = _Taps(original, [twin.value for twin in self._twins.values()]).run

    def _both(self, feed: Feed) -> tuple[Values, Values]:
        values = self._run(feed)
        try:
            return values, self._run_original(feed) if self._original else {}
        except InputError as error:
            raise InputError(f"the float model does not take the same inputs: {error}") from error

    def _operands(self, activation: Activation, values: Values, floats: Values) -> tuple:
        """The arguments of `TensorTally.add`."""
        codes, (scale, zero_point) = values[activation.codes], activation.parameters(self._graph, values)
        twin, clamp, reference = self._twins.get(activation), None, None
        if twin and self._original and floats[twin.value].shape == codes.shape:
            reference, clamp = floats[twin.value], twin.clamp and clamp_limits(self._original, twin.clamp)
        elif activation.node.op_type != "DynamicQuantizeLinear" and np.all(zero_point == code_range(codes.dtype)[0]):
            clamp = 0, math.inf  # a range that starts at zero most likely stands in for a Relu
        source = activation.source and values.get(activation.source, self._graph.constant(activation.source))
        return codes, scale, zero_point, source, reference, clamp

    def add(self, feed: Feed, pool: ThreadPoolExecutor) -> None:
        values, floats = self._both(feed)
        list(pool.map(lambda a: self._tallies[a].add(*self._operands(a, values, floats)), self._tallies))
        originals = self._original.outputs if self._original else []
        by_name = {value.name: value for value in originals}
        for value, same_place in zip(self._graph.outputs, originals):
            result, expected = values.get(value), floats.get(by_name.get(value.name, same_place))
            is_float = isinstance(expected, np.ndarray) and dtypes.of(expected.dtype) in dtypes.FLOATS
            if is_float and expected is not None and result is not None and np.shape(result) == expected.shape:
                self.outputs[str(value.name)].add(expected, result)

    def tensors(self) -> dict[Activation, TensorAccuracy]:
        found = {}
        for activation, tally in self._tallies.items():
            source, twin = activation.source, self._twins.get(activation)
            found[activation] = TensorAccuracy(
                str((twin.value if twin else source or activation.codes).name),
                self._graph.names[(source.producer() if source else None) or activation.node],
                self._graph.names[activation.node],
                str(tally.dtype),
                tally.clipped / max(tally.elements, 1),
                tally.range_used,
                tally.local.sqnr if source else None,
                tally.raw_local.sqnr if source else None,
                tally.accumulated.sqnr if tally.has_twin else None,
            )
        return found

    def weights(self) -> list[WeightAccuracy]:
        found = []
        for weight, twin in self._weights:
            assert self._original
            exact = np.asarray(self._original.constant(twin))
            reader = next(iter(self._graph.users.get(weight.holder, ())), weight.holder.producer())
            assert reader
            sqnr = Noise().add(exact, weight.dequantized).sqnr
            largest = float(np.abs(exact - weight.dequantized).max(initial=0))
            found.append(WeightAccuracy(str(twin.name), self._graph.names[reader], weight.dtype, sqnr, largest))
        return found

    def _rounding_error(self, activation: Activation, values: Values, floats: Values) -> np.ndarray | None:
        codes, scale, zero_point, source, reference, clamp = self._operands(activation, values, floats)
        if reference is None:
            return None
        if source is None:
            steps = (np.rint(reference / scale) + zero_point).clip(*code_range(codes.dtype))
            error = (steps - zero_point) * scale - reference
        else:
            error = activation.dequantized(self._graph, values) - (source.clip(*clamp) if clamp else source)
        return np.asarray(np.nan_to_num(error, posinf=0, neginf=0), reference.dtype)

    def layers(
        self,
        feed: Feed,
        tensors: Mapping[Activation, TensorAccuracy],
        weights: Sequence[WeightAccuracy],
        progress: Track,
    ) -> list[LayerCost]:
        """A layer is a node of the float model, with its weights and the rounding of its result."""
        original = self._original
        assert original
        values, floats = self._both(_first_row(self._graph, feed))
        errors: dict[ir.Node, Errors] = defaultdict(Errors)
        involved: dict[ir.Node, list[ir.Node | None]] = defaultdict(list)
        own_tensor, own_weights = {}, defaultdict(list)
        for activation, twin in self._twins.items():
            if (error := self._rounding_error(activation, values, floats)) is not None:
                layer = twin.layer or activation.node
                errors[layer].added[twin.value], own_tensor[layer] = error, tensors[activation]
                # A quantizer rounds a tensor if its producer or any of its readers is quantized.
                involved[layer] += [twin.layer, twin.clamp, *original.users.get(twin.value, ())]
        for (weight, value), row in zip(self._weights, weights):
            layer = original.users[value][0]
            errors[layer].replaced[value] = weight.dequantized.astype(np.asarray(original.constant(value)).dtype)
            involved[layer] += original.users[value]
            own_weights[layer].append(row.sqnr)
        if not errors:
            return []

        noises = output_noise(original, {v: floats[v] for v in original.inputs}, [*errors.values()], progress)
        total = sum(noise.noise for noise in noises if math.isfinite(noise.noise)) or 1
        names, costs = self._graph.names | original.names, []
        for layer, noise in zip(errors, noises):
            tensor = own_tensor.get(layer)
            costs.append(
                LayerCost(
                    names[layer],
                    layer.op_type,
                    noise.sqnr,
                    noise.noise / total if math.isfinite(noise.noise) else 1,
                    tensor.local_sqnr if tensor else None,
                    min(own_weights[layer], default=None),
                    tensor.clipped if tensor else None,
                    list(dict.fromkeys(node.name for node in involved[layer] if node and node.name)),
                )
            )
        return sorted(costs, key=lambda cost: cost.output_sqnr)


def _graph_for(branches: Branches, feed: Feed) -> Graph:
    inputs = check_feed(branches.graph.inputs, feed)
    return branches.graph_for({str(value.name): array for value, array in inputs.items()})


def _float_graph(model: ModelSource, feed: Feed) -> Graph:
    try:
        return _graph_for(Branches(read(model)), feed)
    except InputError as error:
        raise InputError(f"the float model does not take the same inputs: {error}") from error


def measure_accuracy(
    model: ModelSource | Branches, feeds: Feeds, float_model: ModelSource | None = None, *, progress: Track = quietly
) -> Accuracy:
    """Both models run literally, one feed at a time. Layers are weighed on the first row of the first feed.

    Where the host can know the condition of an If, only the feeds that take the first one's branches count.
    """
    branches = model if isinstance(model, Branches) else Branches(read(model))
    sequence = as_feeds(feeds, branches.graph)
    graph = _graph_for(branches, first := sequence[0])
    original = None if float_model is None else _float_graph(float_model, first)
    study, counted = _Study(graph, original), 0
    with ThreadPoolExecutor(_TALLY_THREADS) as pool:
        for index in progress(range(len(sequence)), "Measuring tensors"):
            if _graph_for(branches, feed := sequence[index]) is graph:
                study.add(feed, pool)
                counted += 1
    if original and not study.outputs:
        raise ModelError(f"{original.label}: none of its float outputs matches an output of {graph.label}")
    tensors, weights = study.tensors(), study.weights()
    layers = study.layers(first, tensors, weights, progress) if original else []
    return Accuracy(
        graph.label,
        original.label if original else None,
        counted,
        {name: noise.sqnr for name, noise in study.outputs.items()},
        layers,
        _suggestion(layers),
        list(tensors.values()),
        sorted(weights, key=lambda weight: weight.sqnr),
    )

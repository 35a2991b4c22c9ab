"""Seeded inputs that a model accepts: token ids inside the vocabulary, masks that hide nothing, positive scales."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ... import dtypes
from ...errors import InputError, ModelError
from ...generation.decoder import MASK, TOKENS, Decoder
from ...graph.graph import Graph, attributes, is_op
from ...runtime.feeds import require_memory, stated_shape, unknown_name
from .files import Arrays, check_arrays

_IMAGE_SIDE, _CHANNELS, _LENGTH = 224, 3, 128
_KEEP_VALUES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Expand", "Transpose")


def _usual_size(axis: int, rank: int) -> int:
    if axis == 0:
        return 1
    return _LENGTH if rank != 4 else _CHANNELS if axis == 1 else _IMAGE_SIDE


def _shape(value: ir.Value, dims: dict[str, int]) -> tuple[int, ...]:
    """Adds the sizes that it chooses to `dims`, so that inputs which share a name agree."""
    stated = stated_shape(value)
    if stated is None:
        raise InputError(f"input {value.name!r} has no stated shape; give it with --shape or --input")
    sizes = []
    for axis, size in enumerate(stated):
        usual = _usual_size(axis, len(stated))
        sizes.append(usual if size is None else dims.setdefault(size, usual) if isinstance(size, str) else size)
    return tuple(sizes)


def _index_limit(graph: Graph, value: ir.Value) -> int:
    """The fewest rows of the tables that it indexes. With no table, 0 and 1 are the values most likely to be valid."""
    limits, pending = [], [value]
    while pending:
        index = pending.pop()
        for node in graph.users.get(index, ()):
            first = node.inputs[0] if node.inputs else None
            if is_op(node, *_KEEP_VALUES) and first is index:
                pending.append(node.outputs[0])
            elif is_op(node, "Gather", "GatherBlockQuantized") and node.inputs[1] is index and first and first.shape:
                limits.append(first.shape[attributes(node).get("axis", 0)])
    return min((limit for limit in limits if isinstance(limit, int)), default=2)


def _is_scale(graph: Graph, value: ir.Value) -> bool:
    users = graph.users.get(value, ())
    return any(is_op(node, "QuantizeLinear", "DequantizeLinear") and node.inputs[1] is value for node in users)


def _values(graph: Graph, value: ir.Value, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    name, dtype = str(value.name).lower(), value.dtype
    assert dtype
    if "mask" in name:
        return np.ones(shape, dtype.numpy())
    if "token_type" in name or "segment" in name:
        return np.zeros(shape, dtype.numpy())
    if dtype in dtypes.QUANTIZED_INTEGERS:
        drawn = dtype.numpy() if dtype.bitwidth >= 8 else np.dtype(np.int8)
        return rng.integers(*dtypes.integer_range(dtype), shape, drawn, endpoint=True)
    if dtype == dtypes.BOOL or dtype.is_integer():
        return rng.integers(0, _index_limit(graph, value), shape, dtype.numpy())
    return rng.uniform(0.01, 0.1, shape) if _is_scale(graph, value) else rng.standard_normal(shape, np.float32)


def _generate(graph: Graph, value: ir.Value, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise InputError(f"input {value.name!r} is not a tensor of numbers, so it cannot be made at random")
    dtype = value.type.dtype.numpy()
    require_memory(f"input {value.name!r}", shape, dtype)
    return np.asarray(_values(graph, value, shape, rng)).astype(dtype, copy=False)


def _for_decoder(
    graph: Graph, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int], context: int | None,
    rng: np.random.Generator,
) -> Arrays:  # fmt: skip
    """A prompt, or one token after `context` others. Its mask and positions agree with that. Empty for other models."""
    try:
        decoder = Decoder.of(graph)
    except ModelError:
        if context is None:
            return {}
        raise
    inputs = {str(value.name): value for value in graph.inputs}

    def size(name: str, axis: int, usual: int) -> int:
        stated = dict(enumerate(shapes.get(name) or stated_shape(inputs[name]) or ())).get(axis)
        return stated if isinstance(stated, int) else dims.get(str(stated), usual)

    context = size(decoder.cache[0].past, 2, 0) if context is None else context
    batch, length = size(TOKENS, 0, 1), size(TOKENS, 1, 1 if context else _LENGTH)
    if decoder.longest and context + length > decoder.longest:
        raise InputError(f"a context of {context + length:,} tokens is past the model's limit of {decoder.longest:,}")
    cache = {part.past: _generate(graph, inputs[part.past], part.shape(context, batch), rng) for part in decoder.cache}
    total = size(MASK, 1, context + length) if MASK in inputs else context + length  # less, in a cache with room
    return decoder.feed(_generate(graph, inputs[TOKENS], (batch, length), rng), total - length, total) | cache


def complete_feed(
    graph: Graph,
    given: Mapping[str, np.ndarray] = {},
    dims: Mapping[str, int] = {},
    shapes: Mapping[str, Sequence[int]] = {},
    seed: int = 0,
    context: int | None = None,
) -> Arrays:
    """`given`, and random data for each other input. `dims` sizes symbolic dimensions, and `shapes` whole inputs."""
    inputs = {str(value.name): value for value in graph.inputs}
    stated = {name: stated_shape(value) or [] for name, value in inputs.items()}
    symbols = dict.fromkeys(size for shape in stated.values() for size in shape if isinstance(size, str))
    for kind, names, known in (("dimension", dims, symbols), ("input", shapes, inputs)):
        for name in names:
            if name not in known:
                raise unknown_name(kind, name, known)

    fixed = {**shapes, **{name: array.shape for name, array in given.items() if name in inputs}}
    sizes = {s: size for name in fixed for s, size in zip(stated[name], fixed[name]) if isinstance(s, str)} | {**dims}
    rng = np.random.default_rng(seed)
    agreeing = _for_decoder(graph, fixed, sizes, context, rng)
    feed = {name: array for name, array in agreeing.items() if array.shape == tuple(shapes.get(name, array.shape))}
    feed |= given
    for name, value in inputs.items():
        if name not in feed:
            feed[name] = _generate(graph, value, tuple(shapes[name]) if name in shapes else _shape(value, sizes), rng)
    check_arrays(graph, feed)
    return feed

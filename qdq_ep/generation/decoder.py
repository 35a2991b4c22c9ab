"""What makes a model a decoder: its tokens, its cache and its logits, as exporters name them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graph.declared import stated_shape
from ..graph.graph import Graph, input_at, is_op

TOKENS, MASK, LOGITS = "input_ids", "attention_mask", "logits"
_OPTIONAL = (MASK, "position_ids", "cache_position", "use_cache_branch", "num_logits_to_keep")
_ATTENTION = "GroupQueryAttention"
_COUNTING = ("Cast", "ReduceMax", "Sub", "Gather", "Squeeze", "Unsqueeze", "Reshape")
_LAST, _TOTAL, _COSINES = 5, 6, 7  # inputs of that attention


class CachePart(NamedTuple):
    """The keys or the values of one layer, [batch][head][position][width]."""

    past: str
    present: str
    dtype: np.dtype
    heads: int
    width: int

    def shape(self, positions: int, batch: int = 1) -> tuple[int, ...]:
        return batch, self.heads, positions, self.width


def _attention_of(past: ir.Value) -> ir.Node | None:
    return next((node for node in past.consumers() if is_op(node, _ATTENTION)), None)


def _width(value: ir.Value | None) -> int | None:
    """Of its last axis, as the value or the projection before it states that."""
    node, stated = value and value.producer(), (value and stated_shape(value) or [None])[-1]
    if isinstance(stated, int) or not node:
        return stated if isinstance(stated, int) else None
    return node.attributes.get_int("N") or _width(input_at(node, 1 if is_op(node, "MatMul") else 0))


def _head_width(past: ir.Value) -> int | None:
    """genai's builder leaves it symbolic in the cache."""
    if not (attention := _attention_of(past)):
        return None
    values, heads = input_at(attention, 2), attention.attributes.get_int("kv_num_heads", 1)
    joined = _width(values or attention.inputs[0])
    return joined and joined // (heads if values else attention.attributes.get_int("num_heads", 1) + 2 * heads)


def _final_uses(value: ir.Value, through: Collection[str]) -> list[tuple[ir.Node, int]]:
    """Of the value, or of what these ops make of it."""
    return [
        use
        for node, index in value.uses()
        for use in (_final_uses(node.outputs[0], through) if is_op(node, *through) else [(node, index)])
    ]


def _takes_room(mask: ir.Value, pasts: list[ir.Value]) -> bool:
    """Whether the context's length is the mask's sum, and the lengths of mask and cache only bound that."""
    attentions = {node for past in pasts for node in past.consumers()}
    told: set[ir.Node] = set()
    for reader, _ in _final_uses(mask, ["Cast"]):
        allowed = {"ReduceSum": (_LAST, _TOTAL), "Shape": (_TOTAL,)}.get(reader.op_type, ())
        uses = _final_uses(reader.outputs[0], _COUNTING)
        if not allowed or not all(node in attentions and index in allowed for node, index in uses):
            return False
        told.update(node for node, index in uses if index == _LAST)
    return told == attentions and all(is_op(node, _ATTENTION) for node in attentions)


def _cache_parts(graph: Graph) -> Iterator[CachePart]:
    outputs = {value.name for value in graph.outputs}
    for past in graph.inputs:
        name = str(past.name)
        if name == TOKENS or name in _OPTIONAL:
            continue
        present = name.replace("past_key_values", "present", 1).replace("past", "present", 1)
        if present == name or present not in outputs:
            raise ModelError(f"its input {name!r} is neither tokens nor a cache")
        shape = stated_shape(past) or []
        _, heads, positions, width = shape if len(shape) == 4 else [None] * 4
        width = width if isinstance(width, int) else _head_width(past)
        if not (past.dtype and isinstance(heads, int) and width) or isinstance(positions, int):
            raise ModelError(f"its cache {name!r} is not [batch, heads, any length, head size]")
        yield CachePart(name, present, past.dtype.numpy(), heads, width)


@dataclass(frozen=True)
class Decoder:
    types: dict[str, np.dtype]  # of the inputs that are no cache
    cache: tuple[CachePart, ...]
    vocabulary: int | None
    longest: int | None  # context that its tables of angles allow
    takes_room: bool  # whether its cache and its mask may be longer than the context

    @classmethod
    def of(cls, graph: Graph) -> Decoder:
        """Raises ModelError, with the cause, for any other model."""
        inputs, logits = {value.name: value for value in graph.inputs}, [y for y in graph.outputs if y.name == LOGITS]
        try:
            if TOKENS not in inputs or not logits:
                raise ModelError(f"it lacks the input {TOKENS!r} or the output {LOGITS!r}")
            if not (cache := tuple(_cache_parts(graph))):
                raise ModelError("it has no cache; export it with the task text-generation-with-past")
        except ModelError as error:
            raise ModelError(f"{graph.label}: not a decoder that can generate text: {error}") from None
        types = {name: x.dtype.numpy() for name in (TOKENS, *_OPTIONAL) if (x := inputs.get(name)) and x.dtype}
        attentions = [_attention_of(inputs[part.past]) for part in cache]
        tables = (stated_shape(cos) for node in attentions if node and (cos := input_at(node, _COSINES)))
        longest = min((shape[0] for shape in tables if shape and isinstance(shape[0], int)), default=None)
        vocabulary = (graph.declared.node_arg(logits[0]).shape or [None])[-1]
        takes_room = MASK in inputs and _takes_room(inputs[MASK], [inputs[part.past] for part in cache])
        return cls(types, cache, vocabulary if isinstance(vocabulary, int) else None, longest, takes_room)

    def feed(self, tokens: np.ndarray, context: int, mask_length: int) -> dict[str, np.ndarray]:
        """All but the cache, for [batch][token] that follow `context` others."""
        end, types = context + tokens.shape[1], self.types
        feed = {TOKENS: tokens.astype(types[TOKENS])}
        if MASK in types:
            feed[MASK] = np.zeros((len(tokens), mask_length), types[MASK])
            feed[MASK][:, :end] = 1
        if len(types) > len(feed):
            positions = np.arange(context, end)
            rest = np.tile(positions, (len(tokens), 1)), positions, [context > 0], 1
            feed |= {name: np.array(x, types[name]) for name, x in zip(_OPTIONAL[1:], rest) if name in types}
        return feed

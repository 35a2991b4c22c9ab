"""Generator: a language model's tokens, one after the other."""

import os
from collections.abc import Collection, Iterable, Iterator
from numbers import Integral
from typing import Self

import numpy as np

from ..errors import InputError
from ..graph.load import Loaded, read
from ..session import InferenceSession
from .context import Context
from .decoder import Decoder
from .folder import Folder
from .last_position import for_generation
from .sampling import Sampler

_PIECE = 1024  # tokens of a prompt in one run, which bounds the memory of the activations


class _Session(InferenceSession):
    def _read(self) -> Loaded:
        return read(self._source, edit=for_generation)


def _as_ids(what: str, tokens: Iterable[int]) -> list[int]:
    ids = list(tokens) if isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes) else None
    if ids is None or not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"{what} is not a flat list of token ids")
    return [*map(int, ids)]


class Generator:
    """Runs a decoder from genai's builder or from Optimum. Each stream has a cache of its own."""

    def __init__(
        self, folder_or_file: str | os.PathLike, placement: str = "auto", adapter: int | str | None = None
    ) -> None:
        folder = Folder.of(folder_or_file)
        self.session: InferenceSession = _Session(folder.model, placement=placement, adapter=adapter)
        self._decoder = Decoder.of(self.session.engine.graph)
        self.end_tokens = folder.end_tokens
        self.context_length = min(filter(None, [folder.longest, self._decoder.longest]), default=None)
        self._spare: dict[None, Context] = {}  # that of the latest stream, whose memory the next one takes

    def stream(
        self, token_ids: Iterable[int], max_new_tokens: int = 256, temperature: float = 0, top_k: int | None = None,
        top_p: float | None = None, seed: int | None = None, stop: Iterable[int] | None = None,
    ) -> Iterator[int]:  # fmt: skip
        """The tokens that follow, up to one of `stop`, which is left out. None stands for the model's end tokens."""
        prompt, vocabulary = _as_ids("the prompt", token_ids), self._decoder.vocabulary
        if not prompt:
            raise InputError("the prompt is empty")
        if outside := [token for token in prompt if not 0 <= token < (vocabulary or 2**31)]:
            size = f" of {vocabulary:,}" if vocabulary else ""
            raise InputError(f"token id {outside[0]} is outside the model's vocabulary{size}")
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
            raise InputError(f"max_new_tokens is {max_new_tokens}, not a whole number from 0 on")
        self._require_context(len(prompt))
        ends = self.end_tokens if stop is None else frozenset(_as_ids("stop", stop))
        return self._tokens(np.array(prompt), max_new_tokens, Sampler(temperature, top_k, top_p, seed), ends)

    def _require_context(self, length: int) -> None:
        if self.context_length and length > self.context_length:
            raise InputError(f"a context of {length:,} tokens is past the model's limit of {self.context_length:,}")

    def _tokens(self, unread: np.ndarray, count: int, choose: Sampler, ends: Collection[int]) -> Iterator[int]:
        context = self._spare.pop(None, None) or Context(self.session, self._decoder, self.context_length)
        context.restart(len(unread), count)
        try:
            for _ in range(count):
                self._require_context(context.length + len(unread))
                for start in range(0, len(unread), _PIECE):
                    logits = context.extend(unread[start : start + _PIECE])
                if (token := choose(logits)) in ends:
                    break
                yield token
                unread = np.array([token])
        except GeneratorExit:
            pass
        self._spare[None] = context  # but not after an error, which may have cost it its memory

    def close(self) -> None:
        self._spare.clear()
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

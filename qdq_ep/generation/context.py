"""One sequence in progress: its cache, and the binding that carries that from run to run."""

import numpy as np

from ..binding import GPU, OrtValue
from ..runtime.providers import PROVIDER
from ..session import InferenceSession
from .decoder import LOGITS, Decoder

_BUCKET = 256  # positions; for so many tokens the inputs keep their shapes, and so their plan
_MOST_AHEAD = 8192  # positions that are set aside for tokens that may never come


class Context:
    """Where the decoder allows, the cache has room to spare and is updated in place. Else each run lengthens it."""

    def __init__(self, session: InferenceSession, decoder: Decoder, longest: int | None) -> None:
        self._session, self._decoder, self._longest = session, decoder, longest
        self._binding = session.io_binding()
        self._has_room = decoder.takes_room and PROVIDER in session.get_providers()
        self._cache: list[OrtValue] = []
        self.length = self._room = 0

    def restart(self, prompt: int, further: int) -> None:
        """For a new sequence, with so many tokens at once and up to so many later."""
        self.length, room = 0, self._padded(prompt + min(further, _MOST_AHEAD))
        if not self._has_room or self._room < room:
            self._resize(room if self._has_room else 0)

    def _padded(self, length: int) -> int:
        padded = length + -length % _BUCKET
        return min(padded, self._longest or padded)

    def _resize(self, room: int) -> None:
        arrays = [np.zeros(part.shape(room), part.dtype) for part in self._decoder.cache]
        for array, value in zip(arrays, self._cache if self.length else ()):
            array[:, :, : self.length] = value.numpy()[:, :, : self.length]
        self._room = room
        self._binding.clear_binding_outputs()
        self._binding.bind_output(LOGITS)
        self._bind_past([OrtValue(array, on_gpu=True) for array in arrays])
        for part, value in zip(self._decoder.cache, self._cache):
            if self._has_room:
                self._binding.bind_ortvalue_output(part.present, value)
            else:
                self._binding.bind_output(part.present, GPU)

    def _bind_past(self, cache: list[OrtValue]) -> None:
        self._cache = cache
        for part, value in zip(self._decoder.cache, cache):
            self._binding.bind_ortvalue_input(part.past, value)

    def extend(self, tokens: np.ndarray) -> np.ndarray:
        """Gives the logits of the token that would follow."""
        binding, end = self._binding, self.length + len(tokens)
        if self._has_room and end > self._room:
            self._resize(self._padded(max(end, 2 * self._room)))
        mask_length = self._padded(end) if self._has_room else end
        for name, array in self._decoder.feed(tokens[None], self.length, mask_length).items():
            binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        self.length = end
        if not self._has_room:
            self._bind_past(presents)
        elif not presents[0].is_resident:  # the CPU would copy all the room for every token
            self._has_room = False
            self._resize(end)
        scores = logits.numpy()
        return scores.reshape(-1, scores.shape[-1])[-1]

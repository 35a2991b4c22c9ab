"""Weights on the GPU. Equal bytes lie there once, whichever node, branch or session they belong to."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import wgpu

from .. import dtypes
from ..compiler.buffers import Buffer, Constant
from .device import Device

_MOST_STAGED = 64 << 20  # bytes; wgpu keeps a copy of what is written until the queue has run
_MOST_AHEAD = 128 << 20
_READERS = 6


class Constants:
    """One runner's hold on them. A weight is freed when the last hold goes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: weakref.WeakKeyDictionary[Buffer, wgpu.GPUBuffer] = weakref.WeakKeyDictionary()

    def __getitem__(self, constant: Buffer) -> wgpu.GPUBuffer:
        return self._held[constant]

    @property
    def buffers(self) -> set[wgpu.GPUBuffer]:
        return set(self._held.values())

    def _read(self, constant: Constant) -> np.ndarray:
        data = dtypes.to_storage(constant.read())
        constant.digest = self._device.digest(data)
        return data

    def _read_ahead(self, constants: list[Constant]) -> Iterator[tuple[Constant, np.ndarray]]:
        """Reading, checking and packing take longer than uploading, so threads do that for a large model."""
        if sum(constant.nbytes for constant in constants) <= _MOST_AHEAD:
            yield from ((constant, self._read(constant)) for constant in constants)
            return
        pending: deque[tuple[Constant, Future[np.ndarray]]] = deque()
        with ThreadPoolExecutor(_READERS) as readers:
            for constant in [*constants, None]:
                while pending and (not constant or sum(c.nbytes for c, _ in pending) > _MOST_AHEAD):
                    yield pending[0][0], pending.popleft()[1].result()
                if constant:
                    pending.append((constant, readers.submit(self._read, constant)))

    def upload(self, constants: Sequence[Constant]) -> None:
        device, staged = self._device, 0
        self._held.update({c: buffer for c in constants if (buffer := device.constants.get(c.digest or b""))})
        for constant, data in self._read_ahead([constant for constant in constants if constant not in self._held]):
            assert constant.digest
            if (buffer := device.constants.get(constant.digest)) is None:
                device.write(buffer := device.buffer(data.size), data)
                device.constants[constant.digest] = buffer
                staged += data.size
            self._held[constant] = buffer
            if staged > _MOST_STAGED:
                device.wait()
                staged = 0

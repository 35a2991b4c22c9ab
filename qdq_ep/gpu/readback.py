"""The arrays that a run returns, filled from the outlet of each of its pieces in turn."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from .. import dtypes
from ..compiler.program import Plan
from ..errors import Cause, Declined
from .device import Device
from .host_threads import LARGE_BYTES


def _allocate(name: str, plans: Sequence[Plan]) -> np.ndarray:
    shape = plans[0].output_shapes[name]
    if len(plans) > 1:
        shape = (sum(plan.output_shapes[name][0] for plan in plans), *shape[1:])
    return np.empty(shape, plans[0].program.outputs[name].dtype.numpy())


class Readback:
    def __init__(self, device: Device, plans: Sequence[Plan], names: Iterable[str]) -> None:
        self._device, self._gave_up, self._is_whole = device, False, len(plans) == 1
        self._arrays = {name: _allocate(name, plans) for name in names}
        self._unfilled = {name: array.reshape(-1) for name, array in self._arrays.items()}

    def collect(self, plan: Plan, data: np.ndarray, regions: Mapping[str, slice], may_borrow: bool) -> None:
        self._gave_up |= plan.program.has_status and bool(data[0])
        for name, region in regions.items():
            count, array, unfilled = prod(plan.output_shapes[name]), self._arrays[name], self._unfilled[name]
            values = dtypes.from_storage(data[region], plan.program.outputs[name].dtype, count)
            if may_borrow and self._is_whole and values.nbytes >= LARGE_BYTES and values.dtype == array.dtype:
                self._arrays[name] = values.reshape(array.shape)
            else:
                self._device.copy(unfilled[:count], values)
            self._unfilled[name] = unfilled[count:]

    def results(self) -> dict[str, np.ndarray]:
        if self._gave_up:
            reason = "an index is out of range, or an int64 result does not fit the 32-bit integers of WGSL"
            raise Declined(reason, Cause.INT64)
        return self._arrays

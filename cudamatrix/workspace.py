"""Scratch memory for short work that may come again, so that a GPU can replay it with little host time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cudamatrix.device import Array, Device, Shape

_ALIGNMENT = 256


@dataclass(eq=False)
class Need:
    """Stands for one kind of work, and keeps how many bytes it took when it first ran."""

    size: int | None = None


class Workspace:
    """For one piece of work. Once its need is known, all its arrays are parts of one from `allocate`."""

    def __init__(self, device: Device, need: Need, allocate: Callable[..., Array]) -> None:
        self._device, self._need, self._allocate, self._used = device, need, allocate, 0
        self._memory = None if need.size is None else allocate(need.size, np.uint8)

    def allocate(self, shape: Shape, dtype: type) -> Array:
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        start, size = self._used, count * np.dtype(dtype).itemsize
        self._used += size + -size % _ALIGNMENT
        if self._memory is None:
            return self._allocate(shape, dtype)
        return self._memory[start : start + size].view(dtype).reshape(shape)

    def repeat(self, function: Callable[[], object], *given: Array | float | None) -> None:
        """`Device.repeat`, for a function that the need fixes, with the `given` arrays and numbers."""
        if self._memory is not None:
            array = self._device.xp.ndarray
            addresses = [
                each.data.ptr if isinstance(each, array) else each for each in (self._memory, *given)
            ]
            self._device.repeat((self._need, *addresses), function)
            return
        function()
        if self._device.is_gpu:
            self._need.size = max(self._used, 1)  # so that there is an address

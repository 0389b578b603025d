"""Scratch memory for short work that may come again, so that a GPU can replay it with little host time."""

from __future__ import annotations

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
    """For one piece of work. Its arrays are parts of `memory`, which has the need's size.

    Until that is known there is none, and they come from `allocate`.
    """

    def __init__(
        self, device: Device, need: Need, memory: Array | None, allocate: Callable[..., Array]
    ) -> None:
        self._device, self._need, self._memory = device, need, memory
        self._allocate, self._used = allocate, 0

    @classmethod
    def on(cls, device: Device, need: Need) -> Workspace:
        memory = None if need.size is None else device.empty(need.size, np.uint8)
        return cls(device, need, memory, device.empty)

    def allocate(self, shape: Shape, dtype: type) -> Array:
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        start, size = self._used, count * np.dtype(dtype).itemsize
        self._used += size + -size % _ALIGNMENT
        if self._memory is None:
            return self._allocate(shape, dtype)
        return self._memory[start : start + size].view(dtype).reshape(shape)

    def run(self, function: Callable[[], object]) -> None:
        """Do the work now, and learn its need."""
        function()
        self._need.size = self._used

    def repeat(self, function: Callable[[], object], *given: Array | float | None) -> None:
        """`Device.repeat`, for a function that the need fixes, with the `given` arrays and numbers."""
        if not (device := self._device).is_gpu:
            function()
        elif self._memory is None:
            self.run(function)
        else:
            array = device.xp.ndarray
            addresses = [x.data.ptr if isinstance(x, array) else x for x in (self._memory, *given)]
            device.repeat((self._need, *addresses), function)

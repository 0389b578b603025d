"""Kernel launches that are recorded once, and queued again over other memory with almost no Python.

A CUDA graph freezes its addresses, so it cannot serve a caller whose arrays are new at every call. A tape
runs the function once on arrays at made-up addresses, and keeps the launches' arguments in one buffer. The
words that hold such an address are known by their top bits, which as a float or a double would be a NaN, and
as an integer more than any size. A replay rewrites those words.

    made-up address = TAG [16 bits] | number of the operand [8 bits] | offset in it [40 bits]
"""

import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cudamatrix.device import Array, Device, Shape
from cudamatrix.kernel import RECORDING, Launch, ceil_div

_TAG, _OFFSET_BITS, _ALIGNMENT = 0x7FF7, 40, 256


class Tape:
    """The launches of `function(allocate, *operands)`, which must do nothing else on the GPU.

    operands: the shape and type of each contiguous array, or None to pass None. They must be aligned as fresh
    allocations are, if the function's choice of kernel depends on that. What it takes from
    `allocate(shape, dtype)` lies in `scratch_bytes` of memory that each replay is given. Any other array that
    it uses must outlive the tape.
    """

    def __init__(
        self, gpu: Device, function: Callable[..., object], operands: Sequence[tuple[Shape, DTypeLike] | None]
    ) -> None:
        self.scratch_bytes = 0

        def allocate(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
            array = _placeholder(gpu, 0, self.scratch_bytes, shape, dtype)
            self.scratch_bytes += ceil_div(array.nbytes, _ALIGNMENT) * _ALIGNMENT
            return array

        arrays = [form and _placeholder(gpu, number, 0, *form) for number, form in enumerate(operands, 1)]
        launches: list[Launch] = []
        token = RECORDING.set(launches)
        try:
            function(allocate, *arrays)
        finally:
            RECORDING.reset(token)

        self._words, self._launches = _in_one_buffer(launches)
        self._slots = np.flatnonzero(self._words >> 48 == _TAG)
        self._numbers, self._offsets = np.divmod(self._words[self._slots] - (_TAG << 48), 1 << _OFFSET_BITS)
        self._lock = threading.Lock()

    def __call__(self, scratch: int, *operands: int) -> None:
        """Queue the launches on the current stream, over the memory at these addresses."""
        with self._lock:
            self._words[self._slots] = np.array((scratch, *operands))[self._numbers] + self._offsets
            for function, grid, block, arguments, shared_bytes in self._launches:
                function(grid, block, arguments, shared_mem=shared_bytes)


def _placeholder(gpu: Any, number: int, offset: int, shape: Shape, dtype: DTypeLike) -> Array:
    cuda, start = gpu.xp.cuda, _TAG << 48 | number << _OFFSET_BITS
    memory = cuda.UnownedMemory(start, 1 << _OFFSET_BITS, None, gpu.index)
    return gpu.xp.ndarray(shape, dtype, cuda.MemoryPointer(memory, offset))


def _in_one_buffer(launches: list[Launch]) -> tuple[np.ndarray, list[Launch]]:
    """An int64 buffer of the distinct arguments, and the launches with views of it in their place."""

    def bits(argument: Any) -> tuple[np.dtype, bytes]:
        value = argument if isinstance(argument, np.generic | np.ndarray) else np.uint64(argument.data.ptr)
        return value.dtype, value.tobytes()

    by_launch = [tuple(map(bits, launch.arguments)) for launch in launches]
    distinct = dict.fromkeys(value for values in by_launch for value in values)
    padded = [data + bytes(-len(data) % 8) for _, data in distinct]
    buffer = bytearray().join(padded)
    starts = accumulate(map(len, padded), initial=0)
    views = {value: np.frombuffer(buffer, value[0], 1, next(starts)) for value in distinct}
    return np.frombuffer(buffer, np.int64), [
        launch._replace(arguments=tuple(map(views.get, values)))
        for launch, values in zip(launches, by_launch, strict=True)
    ]

"""Kernel launches that are recorded once, and queued again over other memory with almost no Python.

A CUDA graph freezes its addresses, so it cannot serve a caller whose arrays are new at every call. A tape
runs the function once on arrays at made-up addresses, and keeps the launches' arguments in one buffer. The
words that hold such an address are known by their top bits, which as a float or a double would be a NaN, and
as an integer more than any size. A replay rewrites those words, and hands the buffer to the driver.

    made-up address = TAG [16 bits] | number of the operand [8 bits] | offset in it [40 bits]
"""

import threading
from array import array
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
        self._gpu: Any = gpu
        self.scratch_bytes = 0

        def allocate(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
            scratch = _placeholder(gpu, 0, self.scratch_bytes, shape, dtype)
            self.scratch_bytes += ceil_div(scratch.nbytes, _ALIGNMENT) * _ALIGNMENT
            return scratch

        arrays = [form and _placeholder(gpu, number, 0, *form) for number, form in enumerate(operands, 1)]
        launches: list[Launch] = []
        token = RECORDING.set(launches)
        try:
            with gpu.selected():
                function(allocate, *arrays)
                self._load(launches)
        finally:
            RECORDING.reset(token)

    def _load(self, launches: list[Launch]) -> None:
        self._lock = threading.Lock()
        self._words, places = _in_one_buffer(launches)
        self._slots = [
            (slot, *divmod(word - (_TAG << 48), 1 << _OFFSET_BITS))
            for slot, word in enumerate(self._words)
            if word >> 48 == _TAG
        ]
        # The driver takes a list of pointers to a launch's arguments.
        self._pointers = array("Q", (_address(self._words) + place for own in places for place in own))
        lists = accumulate((8 * len(own) for own in places), initial=_address(self._pointers))
        self._launches = [
            (function.kernel.ptr, *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_bytes, next(lists))
            for function, grid, block, _, shared_bytes in launches
        ]

    def __call__(self, stream: int, *addresses: int) -> None:
        """Queue the launches on a CUDA stream. addresses: of the scratch memory, then of each operand."""
        cuda, words = self._gpu.xp.cuda, self._words
        previous, launch = cuda.runtime.getDevice(), cuda.driver.launchKernel
        cuda.runtime.setDevice(self._gpu.index)  # even if it is the same: a new thread has no context yet
        try:
            with self._lock:
                for slot, number, offset in self._slots:
                    words[slot] = addresses[number] + offset
                for *settings, pointers in self._launches:
                    launch(*settings, stream, pointers, 0)
        finally:
            cuda.runtime.setDevice(previous)


def _placeholder(gpu: Any, number: int, offset: int, shape: Shape, dtype: DTypeLike) -> Array:
    cuda, start = gpu.xp.cuda, _TAG << 48 | number << _OFFSET_BITS
    memory = cuda.UnownedMemory(start, 1 << _OFFSET_BITS, None, gpu.index)
    return gpu.xp.ndarray(shape, dtype, cuda.MemoryPointer(memory, offset))


def _in_one_buffer(launches: list[Launch]) -> tuple[array, list[list[int]]]:
    """The distinct arguments as 64-bit words, and the byte at which each of each launch's starts."""
    words = array("Q")
    places: dict[bytes, int] = {}

    def place(argument: Any) -> int:
        value = argument if isinstance(argument, np.generic | np.ndarray) else np.uint64(argument.data.ptr)
        if (data := value.tobytes()) not in places:
            places[data] = 8 * len(words)
            words.frombytes(data + bytes(-len(data) % 8))
        return places[data]

    return words, [list(map(place, launch.arguments)) for launch in launches]


def _address(words: array) -> int:
    return words.buffer_info()[0]

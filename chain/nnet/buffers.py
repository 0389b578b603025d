"""The matrices of a plan, before and after they have memory.

Row `frame * num_sequences + n` of a buffer is sequence n at that buffer's `frame`-th time, so a run of frames
is a run of rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from cudamatrix.device import Array, Device, Shape

FLOAT32 = np.dtype(np.float32)
VECTOR = 8  # elements; tensor cores and 16-byte loads want rows that start on a multiple of this


def padded(size: int, multiple: int = VECTOR) -> int:
    return size + -size % multiple


def row_stride(cols: int) -> int:
    """All but narrow rows start on a cache line."""
    return padded(cols, 64 if cols > 64 else VECTOR)


@dataclass(eq=False)
class Buffer:
    rows: int
    cols: int
    dtype: np.dtype
    needs_deriv: bool = False
    dense: bool = False  # no gap between rows
    home: View | None = None  # set if this lies inside another buffer

    @property
    def whole(self) -> View:
        return View(self, 0, self.rows, 0, self.cols)

    @property
    def stride(self) -> int:
        return self.cols if self.dense else row_stride(self.cols)


@dataclass(frozen=True)
class View:
    """A block of a buffer. With `fold` > 1, each row is seen as that many shorter rows."""

    buffer: Buffer
    row: int
    rows: int
    col: int
    cols: int
    fold: int = 1

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def has_whole_rows(self) -> bool:
        return self.cols == self.buffer.cols

    def row_range(self, start: int, count: int) -> View:
        return replace(self, row=self.row + start, rows=count)

    def col_range(self, start: int, count: int) -> View:
        return replace(self, col=self.col + start, cols=count)

    def folded(self, fold: int) -> View:
        """Needs whole rows, and makes the buffer dense."""
        self.buffer.dense |= fold > 1
        return replace(self, fold=fold)


class Arena:
    """Scratch memory that all plans share, since only one runs at a time. It grows and never moves."""

    ALIGNMENT = 512
    CHUNK_BYTES = 1 << 26

    def __init__(self, device: Device) -> None:
        self._device = device
        self._chunks: list[Array] = []
        self._used: list[int] = []

    def rewind(self) -> None:
        """Hand out the same memory again, for the next plan."""
        self._used = [0] * len(self._chunks)

    def release(self) -> None:
        """Let go of all memory, which returns to the device once no plan uses it."""
        self._chunks, self._used = [], []

    def allocate(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
        reserved = padded(size, self.ALIGNMENT)
        free = [chunk.size - used for chunk, used in zip(self._chunks, self._used, strict=True)]
        fits = [index for index, room in enumerate(free) if room >= reserved]
        if not fits:
            # Growing by a share of the total keeps plans of slowly growing size from piling up chunks.
            total = sum(chunk.size for chunk in self._chunks)
            chunk_bytes = max(reserved, self.CHUNK_BYTES, padded(total // 4, self.ALIGNMENT))
            self._chunks.append(self._device.empty(chunk_bytes, np.uint8))
            self._used.append(0)
        index = min(fits, key=free.__getitem__, default=len(self._chunks) - 1)
        start = self._used[index]
        self._used[index] += reserved
        return self._chunks[index][start : start + size].view(dtype).reshape(shape)

"""Giving a plan's operations their memory, and running them in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chain.nnet.buffers import Arena, Buffer, View
from cudamatrix.device import Array, Device
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import one_blas_thread

KERNELS = Path(__file__).parent / "kernels"
NUM_SIDE_STREAMS = 4

Launch = Callable[[], object]


@dataclass(eq=False)
class Op:
    """One step of a plan.

    On a side `stream` it sees all that came before it on the main stream and on its own, and nothing may
    overwrite its operands until the sequence ends.
    """

    stream: int | None = field(default=None, kw_only=True)

    def sources(self) -> list[View]:
        """What an operation of the forward pass reads."""
        raise NotImplementedError

    def bind(self, executor: Executor) -> Launch:
        """Do all the work that depends on the shapes alone. The launch neither allocates nor waits."""
        raise NotImplementedError


class Executor:
    """Binds the operations of one plan. `tf32` lets float32 products use tensor cores."""

    def __init__(self, device: Device, arena: Arena, *, tf32: bool) -> None:
        arena.rewind()
        self.device = device
        self.tf32 = tf32
        self.allocate = arena.allocate
        self._arrays: dict[Buffer, Array] = {}

    def array(self, view: View | Array) -> Array:
        """The memory of a view. Arrays that live outside the plan, such as weights, pass through."""
        if not isinstance(view, View):
            return view
        array = self._memory(view.buffer)[view.row : view.row + view.rows, view.col : view.col + view.cols]
        return array.reshape(-1, view.cols // view.fold) if view.fold > 1 else array

    def matrix(self, view: View | Array) -> CuMatrix:
        return CuMatrix(self.array(view))

    def bind(self, ops: Iterable[Op]) -> Launch:
        """All of `ops`, ending with the side streams joined."""
        device = self.device
        launches = [(op.stream, op.bind(self)) for op in ops]
        streams = sorted({stream for stream, _ in launches if stream is not None})

        def run() -> None:
            for stream, launch in launches:
                if stream is None:
                    launch()
                else:
                    with device.side_stream(stream):
                        launch()
            for stream in streams:
                device.join(stream)

        return run if device.is_gpu else one_blas_thread(run)

    def _memory(self, buffer: Buffer) -> Array:
        if buffer not in self._arrays:
            if buffer.home is None:
                self._arrays[buffer] = self.allocate((buffer.rows, buffer.stride), buffer.dtype)
            else:
                self._arrays[buffer] = self.array(buffer.home)
        return self._arrays[buffer]


def in_turn(*launches: Launch) -> Launch:
    def run() -> None:
        for launch in launches:
            launch()

    return run


def upload_records(device: Device, records: np.ndarray) -> Array:
    """A record array as a kernel's table of structs."""
    return device.array(np.ascontiguousarray(records).reshape(-1).view(np.uint8))


def address(matrix: CuMatrix | None) -> int:
    return 0 if matrix is None else matrix.array.data.ptr


def flat(matrix: CuMatrix | None) -> tuple[np.ndarray, int]:
    """A host matrix as contiguous memory and a row stride, the form in which Numba vectorises its rows."""
    if matrix is None:
        return np.empty(0, np.float32), 0
    size = (matrix.num_rows - 1) * matrix.stride + matrix.num_cols
    return np.lib.stride_tricks.as_strided(matrix.array, (size,), (matrix.dtype.itemsize,)), matrix.stride

"""Which row of a minibatch's matrices is which frame, and the structs that tell a kernel such things."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cudamatrix.device import Array
from cudamatrix.matrix import CuMatrix


class BatchShape(NamedTuple):
    """Frame t of sequence n is row t * N + n, as in Kaldi; or, if `batch_major`, row n * T + t."""

    num_sequences: int
    num_frames: int
    batch_major: bool = False

    @property
    def steps(self) -> tuple[int, int]:
        """How many rows apart frames lie, and sequences."""
        return (1, self.num_frames) if self.batch_major else (self.num_sequences, 1)

    def frames(self, matrix: CuMatrix, sequence: int) -> np.ndarray:
        """A view [T, pdfs] of one sequence."""
        frame_step, sequence_step = self.steps
        return matrix.array[sequence * sequence_step :: frame_step][: self.num_frames]

    def struct(self, output: CuMatrix, lengths: Array) -> np.void:
        """`Minibatch` of kernels/minibatch.cuh."""
        return struct(
            output, lengths, output.stride, output.num_cols, self.num_sequences, self.num_frames, *self.steps
        )


def struct(*members: Any) -> np.void:
    """A C struct to pass to a kernel: of int, float, other structs, and device arrays or None as pointers."""
    kinds, values = zip(*map(_member, members), strict=True)
    return np.array([values], _struct_type(kinds))[0]


def _member(value: Any) -> tuple[Any, Any]:
    if isinstance(value, np.void):
        return value.dtype, value
    if isinstance(value, float):
        return np.float32, value
    if isinstance(value, int | np.integer):
        return np.int32, value
    return np.uint64, 0 if value is None else getattr(value, "array", value).data.ptr


@functools.cache
def _struct_type(kinds: tuple[Any, ...]) -> np.dtype:
    return np.dtype([("", kind) for kind in kinds], align=True)

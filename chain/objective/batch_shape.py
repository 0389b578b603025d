"""Which row of a minibatch's matrices is which frame."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cudamatrix.device import Array
from cudamatrix.kernel import Struct, struct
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

    def struct(self, output: CuMatrix, lengths: Array) -> Struct:
        """`Minibatch` of kernels/minibatch.cuh."""
        return _struct(self, output.array.data.ptr, lengths.data.ptr, output.stride, output.num_cols)


@lru_cache(64)  # an idle GPU waits for this
def _struct(shape: BatchShape, output: int, lengths: int, stride: int, num_pdfs: int) -> Struct:
    return struct(np.uint64(output), np.uint64(lengths), stride, num_pdfs, *shape[:2], *shape.steps)

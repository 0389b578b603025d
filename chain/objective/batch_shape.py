"""Which row of a minibatch's matrices is which frame."""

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
        return struct(
            output, lengths, output.stride, output.num_cols, self.num_sequences, self.num_frames, *self.steps
        )

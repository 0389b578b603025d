"""What a denominator pass is given and what it writes, on any back end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from chain.objective.numerator import NumeratorComputation
from cudamatrix.device import Array
from cudamatrix.kernel import Struct, struct
from cudamatrix.matrix import CuMatrix


@dataclass(frozen=True)
class Derivative:
    """For frame t of sequence n, with y the output and `num` and `den` the two occupancies:

        deriv = row_weights[t * N + n] * (s * (num - den - l2 * y) - penalty * (y - clamped y))

    where s = factor * scales[n]. It is zero on padded rows and where the scale is zero. Without a numerator,
    `num` is zero. To `accumulate` is to add only the part from `den` to `deriv`, and leave those rows alone.
    """

    deriv: CuMatrix
    scales: Array  # float32 [N]
    numerator: NumeratorComputation | None = None
    row_weights: Array | None = None
    l2: float = 0.0
    penalty: float = 0.0
    factor: float = 1.0
    accumulate: bool = False

    def struct(self) -> Struct:
        """`Derivative` of kernels/derivative.cuh."""
        numerator = (self.numerator.data, self.numerator.occupancy) if self.numerator else (None, None)
        arrays = self.deriv, self.scales, self.row_weights, *numerator
        numbers = map(float, (self.l2, self.penalty, self.factor))
        return struct(*arrays, self.deriv.stride, *numbers, self.accumulate)


class DenominatorPass(Protocol):
    """One back end's forward-backward, for one shape of minibatch. `lengths` is int32 [N], on the device."""

    def load_kernels(self, deriv: np.dtype) -> None:
        """Start to compile what `forward` needs, and `backward` for a derivative of that type."""

    def forward(self, output: CuMatrix, lengths: Array) -> None:
        """Fill the `sums` that it was made with."""

    def backward(self, output: CuMatrix, lengths: Array, target: Derivative) -> None:
        """Write the derivative. It may be called again."""

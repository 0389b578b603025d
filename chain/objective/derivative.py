"""What a denominator pass is given and what it writes, and their structs in kernels/derivative.cuh."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from chain.objective.numerator import NumeratorComputation
from cudamatrix.device import Array
from cudamatrix.matrix import CuMatrix


@dataclass(frozen=True)
class Derivative:
    """For frame t of sequence n, with y the output and `num` and `den` the two occupancies:

        deriv      = row_weights[t * N + n] * (scales[n] * (num - den - l2 * y) - penalty * (y - clamped y))
        posteriors = scales[n] * num

    Both are zero on padded rows and where the scale is zero. Without a numerator, `deriv` is added to.
    """

    deriv: CuMatrix
    scales: Array  # float32 [N]
    numerator: NumeratorComputation | None = None
    posteriors: CuMatrix | None = None
    row_weights: Array | None = None
    l2: float = 0.0
    penalty: float = 0.0

    def struct(self) -> np.void:
        numerator = (self.numerator.data, self.numerator.occupancy) if self.numerator else (None, None)
        strides = self.deriv.stride, self.posteriors.stride if self.posteriors else 0
        arrays = self.deriv, self.posteriors, self.scales, self.row_weights, *numerator
        return struct(*arrays, *strides, float(self.l2), float(self.penalty))


class DenominatorPass(Protocol):
    """One back end's forward-backward, for one shape of minibatch. `lengths` is int32 [N], on the device."""

    log_probs: Array  # float64 [N]
    squares: Array  # float64 [N]: the sum of the squared outputs, so not finite if one of them is not

    def forward(self, output: CuMatrix, lengths: Array) -> None:
        """Fill `log_probs` and `squares`."""

    def backward(self, output: CuMatrix, lengths: Array, target: Derivative) -> None:
        """Write the derivative. It may be called again."""


def minibatch_struct(output: CuMatrix, lengths: Array) -> np.void:
    return struct(
        output, lengths, output.stride, output.num_cols, len(lengths), output.num_rows // len(lengths)
    )


def struct(*members: Any) -> np.void:
    """A C struct to pass to a kernel: of int, float, other structs, and device arrays or None as pointers."""
    kinds, values = zip(*map(_member, members), strict=True)
    return np.array([values], _struct_type(kinds))[0]


def _member(value: Any) -> tuple[Any, Any]:
    if isinstance(value, np.void):
        return value.dtype, value
    if isinstance(value, int | float):
        return np.int32 if isinstance(value, int) else np.float32, value
    return np.uint64, 0 if value is None else getattr(value, "array", value).data.ptr


@functools.cache
def _struct_type(kinds: tuple[Any, ...]) -> np.dtype:
    return np.dtype([("", kind) for kind in kinds], align=True)

"""The objective as a loss to minimise, in the two passes that automatic differentiation asks for.

Scaling the derivatives in the backward pass would read and write them once more. So the forward pass writes
them for the usual case, in which no sequence is dropped and the loss's own gradient is 1, and the backward
pass touches them only if that was wrong.

The forward pass has two steps, which take an allocator and flat arrays. All that differs between minibatches
of one shape is in those arrays, so that a GPU can replay a step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.eager import EagerObjective, Head, make_head
from chain.objective.numerator import KERNELS
from chain.objective.numerator_batch import Capacity
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, device_of
from cudamatrix.kernel import load_kernel
from cudamatrix.matrix import CuMatrix

SOURCE = KERNELS / "loss.cu"


def loss_head(
    lengths: np.ndarray, frames: int, weight: float, mean: bool, empty: Callable[..., Array]
) -> np.ndarray:
    """Every row's weight is the loss's derivative by the objective, should no sequence be dropped."""
    expected = mean and float(np.float32(weight)) * sum(lengths.tolist())
    return make_head(lengths, frames, weight, -1 / (expected or 1), empty)


class Loss(NamedTuple):
    """-(objf + l2_term + xent_regularize * xent_objf), over the weight if it is a `mean`."""

    opts: ChainTrainingOptions
    graph: DenominatorGraph
    shape: BatchShape
    mean: bool

    def start(self, allocate: Callable[..., Array], *shared: Array | None) -> None:
        """Queue the denominator.

        shared: room for the sums, float64 [2 N]; a `loss_head`; the output; and the two outputs' derivatives.
        """
        self._objective(*shared).run_denominator(allocate)

    def finish(
        self,
        capacity: Capacity,
        allocate: Callable[..., Array],
        numerators: Array,
        xent_output: Array | None,
        value: Array,
        totals: Array,
        sums: Array,
        *shared: Array | None,
    ) -> None:
        """Fill `value`, float32 [1]; `totals`, float64 [4]; and the derivatives.

        The first of the `sums` becomes what those must still be multiplied by.
        """
        objective, xent_regularize = self._objective(sums, *shared), self.opts.xent_regularize
        scales, numerator = objective.run_numerators(
            numerators, capacity, totals, allocate, xent_factor=xent_regularize
        )
        objfs, factor = None, objective.head.row_weights
        if xent_output is not None:
            numerator.dot(scales, self._matrix(xent_output), objfs := allocate(len(scales), np.float64))
        if objective.output.device.is_gpu:
            numbers = len(scales), np.float64(xent_regularize), self.mean
            load_kernel(SOURCE, "loss_value")(1, 128, totals, objfs, *numbers, value, factor, sums)
        else:
            weight, xent = (self.mean and totals[2]) or 1, 0 if objfs is None else objfs.sum()
            value[0] = -(totals[0] + totals[1] + xent_regularize * xent) / weight
            sums[0] = np.float32(-1 / weight) / factor[0]

    def backward(self, gradient: Array, sums: Array, *derivs: Array | None) -> None:
        """Finish the two derivatives in place. gradient: float32 [1], by the loss."""
        device = device_of(sums)
        if device.is_gpu:
            size = np.int64(self.shape.num_sequences * self.shape.num_frames * self.graph.num_pdfs)
            grid = 4 * device.num_multiprocessors, 2
            load_kernel(SOURCE, "loss_rescale")(grid, 256, *derivs, size, gradient, sums)
        elif (scale := gradient[0] * np.float32(sums[0])) != 1:
            for deriv in derivs:
                if deriv is not None:
                    deriv *= scale

    def _objective(self, sums: Array, head: Array, output: Array, *derivs: Array | None) -> EagerObjective:
        deriv, xent_deriv = (None if array is None else self._matrix(array) for array in derivs)
        arrays = (
            Head.of(head, self.shape.num_sequences),
            sums.reshape(2, -1),
            self._matrix(output),
            deriv,
            xent_deriv,
        )
        return EagerObjective(self.opts, self.graph, self.shape, *arrays)

    def _matrix(self, array: Array) -> CuMatrix:
        return CuMatrix(array.reshape(self.shape.num_sequences * self.shape.num_frames, self.graph.num_pdfs))

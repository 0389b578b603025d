"""The objective as a loss to minimise, in the two passes that automatic differentiation asks for.

Scaling the derivatives in the backward pass would read and write them once more. So the forward pass writes
them for the usual case, in which no sequence is dropped and the loss's own gradient is 1, and the backward
pass touches them only if that was wrong.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chain.graph.supervision import Supervision
from chain.objective.den_graph import DenominatorGraph
from chain.objective.eager import Target, score
from chain.objective.numerator import KERNELS
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, device_of
from cudamatrix.kernel import load_kernel
from cudamatrix.matrix import CuMatrix

SOURCE = KERNELS / "loss.cu"


class Loss(NamedTuple):
    """-(objf + l2_term + xent_regularize * xent_objf), over the weight if it is a `mean`."""

    opts: ChainTrainingOptions
    graph: DenominatorGraph
    supervision: Supervision
    mean: bool
    batch_major: bool

    def forward(
        self,
        output: CuMatrix,
        xent_output: CuMatrix | None,
        derivs: Sequence[CuMatrix | None],
        value: Array,
        totals: Array,
    ) -> Array:
        """Fill `value`, float32 [1]; `totals`, float64 [4]; and `derivs`, by the two outputs.

        Returns the correction that those still need, for `backward`.
        """
        device, supervision, xent_regularize = output.device, self.supervision, self.opts.xent_regularize
        expected = supervision.weight * int(supervision.lengths.sum()) * self.mean
        factor = -1 / (expected or 1)
        targets = Target(derivs[0], factor), Target(derivs[1], factor * xent_regularize)
        scales, numerator = score(
            self.opts, self.graph, supervision, output, *targets, totals, batch_major=self.batch_major
        )
        objfs, correction = None, device.empty(1)
        if xent_output is not None:
            numerator.dot(scales, xent_output, objfs := device.empty(len(scales), np.float64))
        if device.is_gpu:
            numbers = len(scales), np.float64(xent_regularize), np.float64(expected)
            load_kernel(SOURCE, "loss_value")(1, 128, totals, objfs, *numbers, value, correction)
        else:
            weight, xent = (expected and totals[2]) or 1, 0 if objfs is None else objfs.sum()
            value[0] = -(totals[0] + totals[1] + xent_regularize * xent) / weight
            correction[0] = expected / weight or 1
        return correction


def backward(derivs: Sequence[CuMatrix | None], gradient: Array, correction: Array) -> None:
    """Finish the two dense `derivs` in place. gradient: float32 [1], by the loss."""
    device, arrays = device_of(correction), [deriv.array for deriv in derivs if deriv is not None]
    if device.is_gpu:
        grid, size = (4 * device.num_multiprocessors, 2), np.int64(arrays[0].size)
        load_kernel(SOURCE, "loss_rescale")(grid, 256, *derivs, size, gradient, correction)
    elif (scale := gradient[0] * correction[0]) != 1:
        for array in arrays:
            array *= scale

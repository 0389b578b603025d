"""The whole chain objective: numerator less denominator, the penalties on the output, and the derivatives.

`chain.objective.reference` states the maths. A sequence with no path through its numerator, or with an output
that is not finite, is dropped: it adds nothing to any total or derivative, and is counted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.denominator import count_frames, denominator_pass
from chain.objective.derivative import Derivative
from chain.objective.numerator import KERNELS, NumeratorComputation
from chain.objective.numerator_batch import Capacity, sections
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, Device, describe, device_of
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import load_kernel
from cudamatrix.matrix import CuMatrix

SOURCE = KERNELS / "totals.cu"


class ChainObjective:
    """The objective for minibatches of one shape, whose numerators fit `capacity`.

    All workspace comes from `allocate(shape, dtype)`, here, and holds nothing from one `run` to the next.
    Frame t of sequence n is row t * N + n.
    """

    def __init__(
        self,
        opts: ChainTrainingOptions,
        graph: DenominatorGraph,
        device: Device,
        num_sequences: int,
        num_frames: int,
        capacity: Capacity,
        allocate: Callable[..., Any] | None = None,
    ) -> None:
        allocate = allocate or device.empty
        self._opts, self._graph, self._device = opts, graph, device
        self._shape = batch = BatchShape(num_sequences, num_frames)
        self._sums = allocate((2, num_sequences), np.float64)
        self._denominator = denominator_pass(
            graph, float(opts.leaky_hmm_coefficient), device, batch, self._sums, allocate
        )
        self._numerator = NumeratorComputation(device, batch, capacity, allocate)
        self.scales = allocate(num_sequences, np.float32)  # each sequence's weight; 0 if it was dropped
        self.totals = allocate(4, np.float64)  # objf, l2_term, weight, dropped sequences

    def load_kernels(self, deriv: np.dtype, logits: CuMatrix | None, xent_deriv: CuMatrix | None) -> None:
        """Start to compile what `run` needs for a derivative of that type, and `run_xent` for these."""
        if self._device.is_gpu:
            self._denominator.load_kernels(deriv)
            self._numerator.load_kernels(logits, xent_deriv)
            load_kernel(SOURCE, "chain_totals")

    def run(
        self, numerators: Array, output: CuMatrix, deriv: CuMatrix | None, *beside: Callable[[], object]
    ) -> None:
        """Fill `totals`, and overwrite `deriv`. On a GPU it neither allocates nor waits.

        numerators: a `NumeratorBatch`'s array, on the device. output: float32 [T * N, pdfs].
        deriv: of objf + l2_term, with the penalty and derivative weights; float32, or bfloat16 on a GPU.
        beside: calls of the methods below. Like the numerators, they get the multiprocessors that the
        denominator leaves.
        """
        check_matrices(self._graph, self._shape, output, deriv)
        parts = sections(numerators, *self._shape[:2])
        with self._device.side_stream("numerators"):
            self._numerator.run(numerators, parts.lengths, output, crowded=True)
        self._denominator.forward(output, parts.lengths)
        self._device.join("numerators")
        add_up(self._numerator, self._sums, self._opts.l2_regularize, self.scales, self.totals)
        scaled = self._device.event()
        if deriv is not None:
            penalties = self._opts.l2_regularize, self._opts.out_of_range_regularize
            target = Derivative(deriv, self.scales, self._numerator, parts.deriv_weights, *penalties)
            self._denominator.backward(output, parts.lengths, target)
        with self._device.side_stream("numerators", after=scaled):  # queued later, so as to start later
            for work in beside:
                work()
        self._device.join("numerators")

    def write_posteriors(self, posteriors: CuMatrix) -> None:
        """The numerators' occupancies times the weight, without derivative weights; float32."""
        check_matrices(self._graph, self._shape, posteriors)
        self._numerator.write_posteriors(self.scales, posteriors)

    def run_xent(self, logits: CuMatrix, deriv: CuMatrix | None, losses: Array) -> None:
        """Each row's cross-entropy, float32 [T * N], and the derivative of the xent objective.

        That has `xent_regularize` and the derivative weights.
        """
        check_matrices(self._graph, self._shape, logits, deriv)
        weights = sections(self._numerator.data, *self._shape[:2]).deriv_weights
        self._numerator.cross_entropy(self.scales, logits, losses, self._opts.xent_regularize, weights, deriv)


def check_matrices(
    graph: DenominatorGraph, shape: BatchShape, output: CuMatrix, *results: CuMatrix | None
) -> None:
    count, frames, _ = shape
    if count_frames(output, graph, count) != frames:
        raise ShapeError(
            f"the network's output has {output.num_rows} rows, but the supervision has {count} "
            f"sequences of {frames} frames"
        )
    for result in results:
        if result is not None and (result.shape != output.shape or result.device is not output.device):
            raise ShapeError(f"cannot write the derivative of {output} into {result}")
        if result is not None and result.dtype != np.float32 and not output.device.is_gpu:
            raise ShapeError(f"derivatives are float32 on the CPU, not {describe(result.array)}")


def add_up(num: NumeratorComputation, den_sums: Array, l2: float, scales: Array, totals: Array) -> None:
    """Decide which sequences to keep, and fill `scales` and `totals` as `ChainObjective` describes them."""
    den_log_probs, squares = den_sums[0], den_sums[1]
    if device_of(scales).is_gpu:
        by_sequence = num.log_probs, den_log_probs, squares
        kernel = load_kernel(SOURCE, "chain_totals")
        kernel(1, 128, len(scales), num.data, np.float64(l2), *by_sequence, scales, totals)
        return
    parts = sections(num.data, len(scales), 0)
    present, weight = parts.lengths > 0, float(parts.weight[0])
    kept = present & np.isfinite(num.log_probs) & np.isfinite(den_log_probs)
    scales[:] = weight * kept
    objf = (num.log_probs[kept] - den_log_probs[kept]).sum()
    totals[:3] = weight * np.array([objf, -0.5 * l2 * squares[kept].sum(), parts.lengths[kept].sum()])
    totals[3] = (present & ~kept).sum()

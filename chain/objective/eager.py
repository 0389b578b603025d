"""The objective for a supervision that has not been packed ahead of time.

Packing the numerators takes the host a good part of the time that the denominator takes a GPU. So all of that
is queued first, as if no sequence will be dropped, and the host packs meanwhile. A last kernel adds the
numerators' few occupancies, and clears the sequences that were dropped after all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.denominator import denominator_pass
from chain.objective.derivative import Derivative
from chain.objective.numerator import NumeratorComputation
from chain.objective.numerator_batch import Capacity, NumeratorBatch, checked_deriv_weights
from chain.objective.objective import add_up, check_matrices
from chain.objective.options import ChainTrainingOptions
from chain.supervision.supervision import Supervision
from cudamatrix.device import Array, device_of
from cudamatrix.matrix import CuMatrix
from cudamatrix.workspace import Workspace


class Head(NamedTuple):
    """Views of one small array: what the denominator needs of a supervision."""

    lengths: Array  # int32 [N]
    weights: Array  # float32 [N]: the supervision's
    row_weights: Array  # float32 [T * N]

    @classmethod
    def of(cls, array: Array, count: int) -> Head:
        return cls(array[:count].view(np.int32), array[count : 2 * count], array[2 * count :])


def make_head(
    lengths: np.ndarray,
    frames: int,
    weight: float,
    row_weights: np.ndarray | float,
    empty: Callable[..., Array],
) -> np.ndarray:
    """The float32 array of a `Head`, on the host."""
    count = len(lengths)
    head = empty((2 + frames) * count, np.float32)
    head[:count], head[count : 2 * count], head[2 * count :] = lengths.view(np.float32), weight, row_weights
    return head


class EagerObjective(NamedTuple):
    """The two halves. They share only these arrays, and queue work on the current device without waiting.

    The derivatives are float32, and are overwritten.
    """

    opts: ChainTrainingOptions
    graph: DenominatorGraph
    shape: BatchShape
    head: Head
    sums: Array  # float64 [2, N]; see `denominator_pass`
    output: CuMatrix
    deriv: CuMatrix | None
    xent_deriv: CuMatrix | None

    def run_denominator(self, allocate: Callable[..., Array]) -> None:
        opts, output, (lengths, weights, row_weights) = self.opts, self.output, self.head
        leak = float(opts.leaky_hmm_coefficient)
        denominator = denominator_pass(self.graph, leak, output.device, self.shape, self.sums, allocate)
        denominator.forward(output, lengths)
        if self.deriv is not None:
            penalties = opts.l2_regularize, opts.out_of_range_regularize
            target = Derivative(self.deriv, weights, None, row_weights, *penalties)
            denominator.backward(output, lengths, target)
        if self.xent_deriv is not None:
            self.xent_deriv.set_zero()

    def run_numerators(
        self,
        data: Array,
        capacity: Capacity,
        totals: Array,
        allocate: Callable[..., Array],
        *,
        xent_factor: float = 1.0,
    ) -> tuple[Array, NumeratorComputation]:
        """Finish the derivatives, and fill `totals` as `ChainObjective` does. data: a `NumeratorBatch`'s.

        Returns each sequence's weight, which is 0 if it was dropped, and the numerators' occupancies.
        """
        (lengths, _, row_weights), scales = self.head, allocate(self.shape.num_sequences, np.float32)
        numerator = NumeratorComputation(self.output.device, self.shape, capacity, allocate)
        numerator.run(data, lengths, self.output)
        add_up(numerator, self.sums, self.opts.l2_regularize, scales, totals)
        for matrix, factor in ((self.deriv, 1.0), (self.xent_deriv, xent_factor)):
            if matrix is not None:
                numerator.add_occupancy(factor, scales, row_weights, matrix)
        return scales, numerator


@dataclass(frozen=True)
class ChainResult:
    """Totals over the minibatch, as scalars on the output's device, and matrices of the output's kind."""

    objf: Array  # numerator less denominator, times the supervision's weight
    l2_term: Array
    weight: Array  # the supervision's weight times the frames used: what to divide by
    num_dropped: Array
    deriv: Array  # of objf + l2_term, with the out-of-range penalty
    xent_deriv: Array  # the numerator's occupancies times the weight


def compute_chain_objf_and_deriv(
    opts: ChainTrainingOptions,
    graph: DenominatorGraph,
    supervision: Supervision,
    nnet_output: Array,
    *,
    deriv_weights: ArrayLike | None = None,
) -> ChainResult:
    """Kaldi's objective, to be maximised, on the device that holds `nnet_output`.

    nnet_output: float32 [T * N, pdfs], whose row t * N + n is frame t of sequence n.
    deriv_weights: [T * N], which multiply the rows of both derivatives and leave the totals alone.
    """
    output = CuMatrix(nnet_output)
    if hasattr(deriv_weights, "__cuda_array_interface__"):
        deriv_weights = device_of(deriv_weights).to_host(deriv_weights)
    device, shape = output.device, BatchShape(supervision.num_sequences, supervision.frames_per_sequence)
    check_matrices(graph, shape, output)
    row_weights = checked_deriv_weights(deriv_weights, supervision)
    by_row = 1.0 if row_weights is None else row_weights
    head = make_head(supervision.lengths, shape.num_frames, supervision.weight, by_row, device.pinned)
    with device.selected():
        matrices = [CuMatrix(device.empty(output.shape)) for _ in range(2)]
        sent, count = device.xp.asarray(head), shape.num_sequences
        sums, totals = device.empty((2, count), np.float64), device.empty(4, np.float64)
        objective = EagerObjective(opts, graph, shape, Head.of(sent, count), sums, output, *matrices)
        _repeat_denominator(objective, sent, sums, *(matrix.array for matrix in matrices))
        batch = NumeratorBatch.from_supervision(supervision, empty=device.pinned)
        graph.check(batch)
        objective.run_numerators(device.xp.asarray(batch.data), batch.capacity, totals, device.empty)
    results = (matrix if isinstance(nnet_output, CuMatrix) else matrix.array for matrix in matrices)
    return ChainResult(totals[0], totals[1], totals[2], totals[3], *results)


def _repeat_denominator(objective: EagerObjective, *arrays: Array) -> None:
    """Its workspace is then free for the numerators. arrays: all of the objective's but the output."""
    output, device = objective.output, objective.output.device
    workspace = Workspace.on(device, objective.graph.need(device, objective.opts, objective.shape))
    work = partial(objective.run_denominator, workspace.allocate)
    workspace.repeat(work, output.array, output.stride, *arrays)

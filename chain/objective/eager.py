"""The objective for a supervision that has not been packed ahead of time.

Packing the numerators takes the host about as long as the denominator takes a GPU. So the whole denominator
is queued first, as if no sequence will be dropped, and the host packs meanwhile. A last kernel adds the
numerators' few occupancies, and clears the sequences that were dropped after all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chain.graph.supervision import Supervision
from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.denominator import denominator_pass
from chain.objective.derivative import Derivative
from chain.objective.numerator import NumeratorComputation
from chain.objective.numerator_batch import NumeratorBatch, checked_deriv_weights
from chain.objective.objective import add_up, check_matrices
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, device_of
from cudamatrix.matrix import CuMatrix


class Target(NamedTuple):
    """A float32 matrix to overwrite with `factor` times a derivative, or None if that is not wanted."""

    matrix: CuMatrix | None
    factor: float = 1.0


def score(
    opts: ChainTrainingOptions,
    graph: DenominatorGraph,
    supervision: Supervision,
    output: CuMatrix,
    deriv: Target,
    xent_deriv: Target,
    totals: Array,
    *,
    deriv_weights: ArrayLike | None = None,
    batch_major: bool = False,
) -> tuple[Array, NumeratorComputation]:
    """Fill the targets, and `totals` as `ChainObjective` does, on the current device and without waiting.

    Returns each sequence's weight, which is 0 if it was dropped, and the numerators' occupancies.
    """
    device, count = output.device, supervision.num_sequences
    shape = BatchShape(count, supervision.frames_per_sequence, batch_major)
    check_matrices(graph, shape, output, deriv.matrix, xent_deriv.matrix)
    row_weights = checked_deriv_weights(deriv_weights, supervision)

    head = np.full((2, count), deriv.factor * supervision.weight, np.float32)
    head.view(np.int32)[0] = supervision.lengths
    head = device.xp.asarray(head)
    lengths = head[0].view(np.int32)
    denominator = denominator_pass(graph, float(opts.leaky_hmm_coefficient), device, shape, device.empty)
    denominator.forward(output, lengths)
    row_weights = None if row_weights is None else device.xp.asarray(row_weights)
    if deriv.matrix is not None:
        penalties = opts.l2_regularize, deriv.factor * opts.out_of_range_regularize
        target = Derivative(deriv.matrix, head[1], None, xent_deriv.matrix, row_weights, *penalties)
        denominator.backward(output, lengths, target)
    elif xent_deriv.matrix is not None:
        xent_deriv.matrix.set_zero()

    batch = NumeratorBatch.from_supervision(supervision, empty=device.pinned)
    graph.check(batch)
    data = device.xp.asarray(batch.data)
    numerator = NumeratorComputation(device, shape, batch.capacity, device.empty)
    numerator.run(data, lengths, output)
    add_up(numerator, denominator, opts.l2_regularize, scales := device.empty(count), totals)
    for matrix, factor in (deriv, xent_deriv):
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
    with output.device.selected():
        matrices = [CuMatrix(output.device.empty(output.shape)) for _ in range(2)]
        deriv, xent_deriv, totals = *map(Target, matrices), output.device.empty(4, np.float64)
        score(opts, graph, supervision, output, deriv, xent_deriv, totals, deriv_weights=deriv_weights)
    results = (matrix if isinstance(nnet_output, CuMatrix) else matrix.array for matrix in matrices)
    return ChainResult(totals[0], totals[1], totals[2], totals[3], *results)

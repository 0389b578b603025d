"""A loss's three steps against the float64 reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from chain import ChainTrainingOptions, DenominatorGraph
from chain.objective.batch_shape import BatchShape
from chain.objective.loss import Loss, loss_head
from chain.objective.numerator_batch import NumeratorBatch
from support.objective import expected_objective, random_den_fst, random_output, random_supervision

PDFS, SEQUENCES, FRAMES = 23, 2, 4
OPTS = ChainTrainingOptions(l2_regularize=1e-3, leaky_hmm_coefficient=0.1, xent_regularize=0.25)
GRAPH = DenominatorGraph(random_den_fst(np.random.default_rng(0), 40, PDFS), PDFS)
ATOL = 1e-5  # as for the denominator alone


class Steps:
    def __init__(self, device, mean, batch_major=False, wanted=(True, True)):
        self.device, self.wanted = device, wanted
        self.loss = Loss(OPTS, GRAPH, BatchShape(SEQUENCES, FRAMES, batch_major), mean)
        rows = np.arange(FRAMES * SEQUENCES)
        self.rows = rows.reshape(FRAMES, SEQUENCES).T.ravel() if batch_major else rows

    def check(self, seed, lengths, weight, gradient=1, dropped=False, deviation=2):
        rng, device, loss = np.random.default_rng(seed), self.device, self.loss
        supervision = random_supervision(rng, lengths, PDFS, weight=weight)
        output, xent = random_output(rng, 2 * len(self.rows), PDFS, deviation).reshape(2, -1, PDFS)
        output[1, 0] = np.nan if dropped else 0
        kept = [lengths[0], 0 if dropped else lengths[1]]
        expected = expected_objective(OPTS, GRAPH.fst, supervision.e2e_fsts, kept, output, weight)

        head = device.array(loss_head(supervision.lengths, FRAMES, weight, loss.mean, np.empty))
        sums = device.empty(2 * SEQUENCES, np.float64)
        outputs = [device.array(matrix[self.rows].ravel()) for matrix in (output, xent)]
        derivs = [device.array(xent.ravel()) if want else None for want in self.wanted]
        batch = NumeratorBatch.from_supervision(supervision)
        results = value, _ = device.empty(1), device.empty(4, np.float64)
        shared = sums, head, outputs[0], *derivs
        loss.start(device.empty, *shared)
        loss.finish(batch.capacity, device.empty, device.array(batch.data), outputs[1], *results, *shared)
        loss.backward(device.array(np.float32([gradient])), sums, *derivs)

        scale, xent_deriv = -1 / expected.weight if loss.mean else -1, 0.25 * expected.xent_deriv
        total = expected.objf + expected.l2_term + (xent_deriv * xent).sum()
        assert float(value[0]) == pytest.approx(scale * total, rel=1e-5)
        assert (float(sums[0]) == 1) == (not (dropped and loss.mean))  # so that no pass is wasted
        for actual, deriv in zip(derivs, (expected.deriv, xent_deriv), strict=True):
            if actual is not None:
                assert_allclose(
                    device.to_host(actual), gradient * scale * deriv[self.rows].ravel(), atol=ATOL
                )


@pytest.mark.parametrize("batch_major", [False, True])
@pytest.mark.parametrize("mean", [False, True])
def test_minibatches_of_one_shape_in_turn(back_end, mean, batch_major):
    steps = Steps(back_end, mean, batch_major)
    steps.check(0, [4, 3], 0.5)
    steps.check(1, [2, 4], 0.3, gradient=-3)
    steps.check(2, [4, 4], 1.0, dropped=True)


@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
def test_the_mean_scales_the_penalty_too_and_either_derivative_may_be_left_out(back_end, wanted):
    Steps(back_end, True, wanted=wanted).check(3, [4, 3], 1.0, deviation=20)

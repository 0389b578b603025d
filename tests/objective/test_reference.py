"""The float64 reference, against sums over every path and against finite differences."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from chain.io.fst import Fst
from chain.objective import reference
from chain.objective.options import ChainTrainingOptions
from support.objective import random_den_fst, random_numerator

PDFS, FRAMES = 4, 3


def sum_over_paths(fst, scores, path_weight):
    """path_weight(states left, states entered) gives all that a sequence of arcs weighs beyond the arcs."""
    arcs, total, occupancy = fst.arcs, 0.0, np.zeros(scores.shape)
    for path in map(list, itertools.product(range(fst.num_arcs), repeat=len(scores))):
        cells = np.arange(len(scores)), arcs["ilabel"][path] - 1
        weight = np.exp(scores[cells].sum() - arcs["weight"][path].sum(dtype=np.float64))
        weight *= path_weight(fst.sources[path], arcs["nextstate"][path])
        total += weight
        occupancy[cells] += weight
    return np.log(total), occupancy / total


def test_denominator_is_the_sum_over_paths_with_leaks():
    rng, leak = np.random.default_rng(0), 0.1
    fst, scores = random_den_fst(rng, 4, PDFS, degree=2), rng.normal(size=(FRAMES, PDFS))
    initial = reference.initial_probs(fst)

    def path_weight(left, entered):
        jumps = (entered[:-1] == left[1:]) + leak * initial[left[1:]]
        return initial[left[0]] * (1 + leak) * jumps.prod() * (1 + leak)

    log_prob, occupancy = sum_over_paths(fst, scores, path_weight)
    actual = reference.denominator(fst, initial, scores, leak)
    assert actual.log_prob == pytest.approx(log_prob, abs=1e-12)
    assert_allclose(actual.occupancy, occupancy, atol=1e-12)


def test_numerator_is_the_sum_over_paths():
    rng = np.random.default_rng(1)
    fst, scores = random_numerator(rng, 6, PDFS), rng.normal(size=(FRAMES, PDFS))

    def path_weight(left, entered):
        return (left[0] == 0 and (entered[:-1] == left[1:]).all()) * np.exp(-float(fst.final[entered[-1]]))

    log_prob, occupancy = sum_over_paths(fst, scores, path_weight)
    actual = reference.numerator(fst, scores)
    assert actual.log_prob == pytest.approx(log_prob, abs=1e-12)
    assert_allclose(actual.occupancy, occupancy, atol=1e-12)


def test_derivative_matches_finite_differences():
    rng, step = np.random.default_rng(2), 1e-5
    opts = ChainTrainingOptions(l2_regularize=0.01, leaky_hmm_coefficient=0.1)
    den, num, scores = (
        random_den_fst(rng, 9, PDFS),
        random_numerator(rng, 6, PDFS),
        rng.normal(size=(6, PDFS)),
    )

    def value(shift):
        result = reference.objective(opts, den, num, scores + shift.reshape(scores.shape), weight=0.7)
        return result.objf + result.l2_term

    slopes = [(value(shift) - value(-shift)) / (2 * step) for shift in step * np.eye(scores.size)]
    assert_allclose(reference.objective(opts, den, num, scores, weight=0.7).deriv.ravel(), slopes, atol=1e-8)


def test_only_the_denominator_clamps_and_the_penalty_pulls_back():
    fst = Fst.from_arcs([0], [0], 1, 1, 0.0, [0.0])
    opts = ChainTrainingOptions(leaky_hmm_coefficient=0.5, out_of_range_regularize=0.01)
    result = reference.objective(opts, fst, fst, np.array([[40.0], [-35.0]]))
    assert result.objf == pytest.approx((40 - 35) - (30 - 30) - 3 * np.log(1.5))
    assert_allclose(result.deriv, [[-0.1], [0.05]], atol=1e-12)

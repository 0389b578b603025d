"""The chain objective in plain float64 NumPy, one sequence at a time. The fast paths are tested against it.

An arc s -> d has probability w and emits a pdf; y[t, pdf] is the network's output. Over T frames,

    alpha[t + 1, d] = sum over arcs into d of   alpha[t, s] * w * exp(y[t, pdf])
    beta[t, s]      = sum over arcs out of s of w * exp(y[t, pdf]) * beta[t + 1, d]

Z is the sum of alpha[T] * beta[T]. The occupancy of a pdf, which is d log Z / d y[t, pdf], is the sum of
alpha[t, s] * w * exp(y[t, pdf]) * beta[t + 1, d] / Z over its arcs.

A numerator starts in its start state and ends with its final weights. The denominator starts from
`initial_probs`, ends anywhere, sees y clamped to [-30, 30], and leaks: at every t from 0 to T,
alpha[t] gains leak * initial_probs * sum(alpha[t]). The objective is log Z(numerator) - log Z(denominator).
"""

from typing import NamedTuple

import numpy as np

from chain.io.fst import Fst
from chain.objective.options import OUTPUT_LIMIT, ChainTrainingOptions


class Posteriors(NamedTuple):
    log_prob: float
    occupancy: np.ndarray  # [T, pdfs]; each row sums to 1, or to 0 where there is no path


class SequenceObjective(NamedTuple):
    objf: float
    l2_term: float
    deriv: np.ndarray
    xent_deriv: np.ndarray


def initial_probs(fst: Fst) -> np.ndarray:
    """The mean of the first 100 distributions of a random walk from the start state, [states]."""
    source, dest, _, log_weight = _arcs(fst)
    weight = np.exp(log_weight)
    mass = np.bincount(source, weight, fst.num_states) + np.exp(-fst.final.astype(np.float64))
    current = (np.arange(fst.num_states) == fst.start).astype(np.float64)
    mean = np.zeros(fst.num_states)
    for _ in range(100):
        mean += current / 100
        current = np.bincount(dest, current[source] * weight / mass[source], fst.num_states)
        current = current / current.sum()
    return mean


def denominator(fst: Fst, initial: np.ndarray, scores: np.ndarray, leak: float) -> Posteriors:
    """scores: [T, pdfs]. Each frame's alphas and betas are divided by the sum of its alphas, for range."""
    source, dest, pdf, log_weight = _arcs(fst)
    probs = np.exp(np.clip(scores.astype(np.float64), -OUTPUT_LIMIT, OUTPUT_LIMIT))
    weight, initial = np.exp(log_weight), initial.astype(np.float64)
    alphas, totals = [initial + leak * initial], []
    for frame in probs:
        alpha = np.bincount(dest, alphas[-1][source] * weight * frame[pdf], fst.num_states)
        totals.append(alpha.sum())
        alphas.append(alpha / totals[-1] + leak * initial)

    beta = np.full(fst.num_states, 1 / alphas[-1].sum())
    occupancy = np.zeros(probs.shape)
    for t in reversed(range(len(probs))):
        beta = (beta + leak * (initial @ beta)) / totals[t]
        onward = weight * probs[t, pdf] * beta[dest]
        occupancy[t] = np.bincount(pdf, alphas[t][source] * onward, probs.shape[1])
        beta = np.bincount(source, onward, fst.num_states)
    return Posteriors(float(np.log(totals).sum() + np.log(alphas[-1].sum())), occupancy)


def numerator(fst: Fst, scores: np.ndarray) -> Posteriors:
    """scores: [T, pdfs]. With no leak to bound their range, alphas and betas are kept as logs."""
    source, dest, pdf, log_weight = _arcs(fst)
    arc_scores = log_weight + scores.astype(np.float64)[:, pdf]
    alpha, beta = np.full((2, len(scores) + 1, fst.num_states), -np.inf)
    alpha[0, fst.start], beta[-1] = 0, -fst.final
    for t in range(len(scores)):
        np.logaddexp.at(alpha[t + 1], dest, alpha[t, source] + arc_scores[t])
    for t in reversed(range(len(scores))):
        np.logaddexp.at(beta[t], source, arc_scores[t] + beta[t + 1, dest])

    log_prob, occupancy = float(beta[0, fst.start]), np.zeros(scores.shape)
    if np.isfinite(log_prob):
        arc_posteriors = np.exp(alpha[:-1, source] + arc_scores + beta[1:, dest] - log_prob)
        np.add.at(occupancy.T, pdf, arc_posteriors.T)
    return Posteriors(log_prob, occupancy)


def objective(
    opts: ChainTrainingOptions, den_fst: Fst, num_fst: Fst, scores: np.ndarray, weight: float = 1.0
) -> SequenceObjective:
    """scores: [T, pdfs]. As in Kaldi, the out-of-range penalty is unweighted and changes only `deriv`."""
    scores = scores.astype(np.float64)
    num = numerator(num_fst, scores)
    den = denominator(den_fst, initial_probs(den_fst), scores, opts.leaky_hmm_coefficient)
    excess = scores - np.clip(scores, -OUTPUT_LIMIT, OUTPUT_LIMIT)
    deriv = weight * (num.occupancy - den.occupancy - opts.l2_regularize * scores)
    return SequenceObjective(
        objf=weight * (num.log_prob - den.log_prob),
        l2_term=-0.5 * weight * opts.l2_regularize * float(np.square(scores).sum()),
        deriv=deriv - opts.out_of_range_regularize * excess,
        xent_deriv=weight * num.occupancy,
    )


def _arcs(fst: Fst) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    arcs = fst.arcs
    return fst.sources, arcs["nextstate"], arcs["ilabel"] - 1, -arcs["weight"].astype(np.float64)

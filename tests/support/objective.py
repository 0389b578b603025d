"""Random graphs for the objective's tests, and the objective of a minibatch by the float64 reference."""

from typing import NamedTuple

import numpy as np

from chain.io.fst import Fst
from chain.objective import reference
from chain.supervision.supervision import Supervision


def random_den_fst(rng, num_states=40, num_pdfs=23, degree=4):
    """Mostly like a chain graph, with one entry pdf and one self-loop a state, but with every exception."""
    source = np.repeat(np.arange(num_states), rng.integers(1, 2 * degree, num_states))
    dest = (num_states * rng.random(len(source)) ** 2).astype(int)  # low states are entered by very many arcs
    entry_pdf = rng.integers(num_pdfs, size=num_states)
    pdf = np.where(rng.random(len(source)) < 0.1, rng.integers(num_pdfs, size=len(source)), entry_pdf[dest])
    loops = np.flatnonzero(rng.random(num_states) < 0.8)
    source, dest = np.r_[source, loops], np.r_[dest, loops]
    labels = np.r_[pdf, rng.integers(num_pdfs, size=len(loops))] + 1
    final = np.where(rng.random(num_states) < 0.3, 2.0, np.inf)
    return Fst.from_arcs(
        source, dest, labels, labels, rng.uniform(0.5, 5, len(source)), final, num_states // 2
    )


def random_numerator(rng, length, num_pdfs):
    """A left-to-right graph with self-loops, skips and two final states, with paths of `length` frames."""
    size = max(length // 2, 1) + 1
    states = np.arange(size)
    source, dest = np.r_[states[:-1], states[1:], states[:-2]], np.r_[states[1:], states[1:], states[2:]]
    labels = rng.integers(num_pdfs, size=len(source)) + 1
    final = np.where(states >= max(size - 2, 1), rng.uniform(0, 2, size), np.inf)
    return Fst.from_arcs(source, dest, labels, labels, rng.uniform(0, 3, len(source)), final)


def random_constrained(rng, length, num_pdfs):
    """An acyclic graph with one to three states at each time, and weighted final states."""
    times = np.repeat(np.arange(length + 1), np.r_[1, rng.integers(1, 4, length)])
    source, dest = np.nonzero(times[:, None] + 1 == times)
    labels = rng.integers(num_pdfs, size=len(source)) + 1
    final = np.where(times == length, rng.uniform(0, 3, len(times)), np.inf)
    return Fst.from_arcs(source, dest, labels, labels, rng.uniform(0, 3, len(source)), final)


def random_supervision(rng, lengths, num_pdfs, **options):
    fsts = [random_numerator(rng, length, num_pdfs) for length in lengths]
    return Supervision.per_sequence(fsts, lengths, num_pdfs, **options)


def random_output(rng, num_rows, num_pdfs, deviation=2.0):
    return (deviation * rng.standard_normal((num_rows, num_pdfs))).astype(np.float32)


class Expected(NamedTuple):
    objf: float
    l2_term: float
    weight: float
    deriv: np.ndarray
    xent_deriv: np.ndarray


def expected_objective(opts, den_fst, fsts, lengths, output, weight=1.0):
    """Sequences of length 0 add nothing."""
    objf = l2_term = 0.0
    deriv, xent_deriv = np.zeros((2, *output.shape))
    for sequence in np.flatnonzero(lengths):
        rows = slice(sequence, lengths[sequence] * len(lengths), len(lengths))
        result = reference.objective(opts, den_fst, fsts[sequence], output[rows], weight)
        objf, l2_term = objf + result.objf, l2_term + result.l2_term
        deriv[rows], xent_deriv[rows] = result.deriv, result.xent_deriv
    return Expected(objf, l2_term, weight * sum(lengths), deriv, xent_deriv)

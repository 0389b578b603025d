"""Whether an FST is the denominator graph that some examples were made for.

Examples are intersected with that graph as they are made, so it has each of their pdf sequences, from some
state. Kaldi keeps the few examples for which that fails, so the check asks only that some fit.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from chain.errors import DataError
from chain.io.fst import Fst
from chain.objective.den_graph import DenominatorGraph
from chain.supervision.supervision import Supervision

_FEWEST, _MOST, _ENOUGH = 3, 16, 2  # sequences to judge by, and how many of them must fit


def check_denominator(graph: DenominatorGraph, supervisions: Iterable[Supervision]) -> None:
    """Raise DataError if the first few sequences show that `graph` is not theirs."""
    fst = graph.fst
    remedy = "give the den.fst that was made with the examples' tree and normalization.fst"
    if not np.delete(fst.final, fst.start).any() and not (fst.arcs["nextstate"] == fst.start).any():
        raise DataError(f"{graph.name} is a normalization FST, not a denominator graph; {remedy}")
    seen = fitting = 0
    for labels in itertools.islice(_sequences(supervisions, graph.num_pdfs), _MOST):
        seen, fitting = seen + 1, fitting + _has_path(fst, labels)
        if fitting == _ENOUGH:
            return
    if seen == _MOST or (seen >= _FEWEST and not fitting):
        raise DataError(
            f"{graph.name} has no path for {seen - fitting} of the first {seen} examples; {remedy}"
        )


def _sequences(supervisions: Iterable[Supervision], num_pdfs: int) -> Iterator[list[int]]:
    """The labels of one path through each sequence."""
    for supervision in itertools.islice(supervisions, _MOST):
        if supervision.label_dim != num_pdfs:
            return  # the objective has a more exact message
        for index in range(len(supervision.graphs)):
            labels = _some_path(supervision.graphs[index])
            length = supervision.frames_per_sequence
            yield from (labels[start : start + length] for start in range(0, len(labels), length))


def _some_path(fst: Fst) -> list[int]:
    """By a depth-first search; empty if there is none."""
    came_by, pending = {fst.start: (-1, 0)}, [fst.start] * (fst.start >= 0)
    while pending:
        state = pending.pop()
        if fst.final[state] < np.inf:
            labels = []
            while state != fst.start:
                state, label = came_by[state]
                labels.append(label)
            return labels[::-1]
        arcs = fst.arcs[fst.offsets[state] : fst.offsets[state + 1]]
        for target, label in zip(arcs["nextstate"].tolist(), arcs["ilabel"].tolist(), strict=True):
            if target not in came_by:
                came_by[target] = state, label
                pending.append(target)
    return []


def _has_path(fst: Fst, labels: list[int]) -> bool:
    arc_labels, active = np.ascontiguousarray(fst.arcs["ilabel"]), np.ones(fst.num_states, bool)
    for label in labels:
        arcs = np.flatnonzero(arc_labels == label)
        arcs = arcs[active[np.searchsorted(fst.offsets, arcs, side="right") - 1]]
        active[:] = False
        active[fst.arcs["nextstate"][arcs]] = True
    return bool(active.any())

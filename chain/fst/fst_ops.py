"""FST algorithms, from `Fst` to `Fst`. This is the only module that imports kaldifst.

Graphs cross to and from kaldifst as const FST files, which is a hundred times faster than moving arcs as
Python objects. Weights are negated logs, and no function changes its argument.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import kaldifst
import numpy as np

from chain.errors import DataError
from chain.io.fst import Fst, read_fst, write_fst

DELTA = 1 / 1024  # OpenFst's default tolerance for equal weights
MAX_COST = 1e5  # Beyond this, float32 sums lose that tolerance, and OpenFst's algorithms may never end.


def compose(left: Fst, right: Fst) -> Fst:
    """The trimmed composition. Neither side need be sorted."""
    first, second = _to_library(left), _to_library(right)
    kaldifst.arcsort(first, "olabel")  # unsorted input loses arcs silently
    kaldifst.arcsort(second, "ilabel")
    return _from_library(kaldifst.compose(first, second))


def compose_context(
    fst: Fst, context_width: int, central_position: int, disambig_phones: Sequence[int] = ()
) -> tuple[Fst, list[list[int]]]:
    """Replace the phones on the input side by phones in context.

    Also returns each new label's meaning: a window of phones, [] for epsilon, [-k] for disambiguation
    symbol k, or [0] for the symbol that stands in at the start while right context is awaited.
    """
    result, labels = kaldifst.compose_context(
        list(disambig_phones), context_width, central_position, _to_library(fst)
    )
    return _from_library(result), labels


def determinize(fst: Fst) -> Fst:
    """Remove input epsilons and determinize. Paths that merge add their probabilities.

    A graph that has no deterministic form shows as growth without end.
    """
    result = _to_library(fst)
    try:
        kaldifst.determinize_star(result, max_states=4 * fst.num_states + 5000, use_log=True)
    except RuntimeError:
        raise DataError(
            "the graph cannot be determinized; remove the grammar's epsilon loops and ambiguous cycles, "
            "and give each word sequence one output"
        ) from None
    return _from_library(result)


def minimize_encoded(fst: Fst, delta: float = DELTA) -> Fst:
    """Merge states whose futures have equal labels and weights, with weights rounded to `delta`."""
    result = _to_library(fst)
    kaldifst.minimize_encoded(result, delta)
    return _from_library(result)


def remove_epsilons(fst: Fst) -> Fst:
    """Remove arcs with epsilon on both sides. Of paths that merge, only the cheapest is kept."""
    result = _to_library(fst)
    kaldifst.rmepsilon(result)
    return _from_library(result)


def connect(fst: Fst) -> Fst:
    """Keep the states that lie on a complete path."""
    result = _to_library(fst)
    kaldifst.connect(result)
    return _from_library(result)


def reverse(fst: Fst) -> Fst:
    """The reversed paths, from a new start state 0 with an epsilon arc to each former final state."""
    finals = np.flatnonzero(np.isfinite(fst.final))
    zeros = np.zeros_like(finals)
    final = np.full(fst.num_states + 1, np.inf, np.float32)
    final[fst.start + 1] = 0
    return Fst.from_arcs(
        np.append(zeros, fst.arcs["nextstate"] + 1),
        np.append(finals, fst.sources) + 1,
        np.append(zeros, fst.arcs["ilabel"]),
        np.append(zeros, fst.arcs["olabel"]),
        np.append(fst.final[finals], fst.arcs["weight"]),
        final,
    )


def arc_sort(fst: Fst, by: str = "ilabel") -> Fst:
    """Sort each state's arcs by "ilabel" or "olabel"."""
    return Fst(fst.start, fst.offsets, fst.arcs[np.lexsort((fst.arcs[by], fst.sources))], fst.final)


def with_arcs(fst: Fst, **fields: np.ndarray) -> Fst:
    """A copy with new values for some of ilabel, olabel, weight and nextstate."""
    arcs = fst.arcs.copy()
    for name, values in fields.items():
        arcs[name] = values
    return Fst(fst.start, fst.offsets, arcs, fst.final)


def keep_arcs(fst: Fst, keep: np.ndarray) -> Fst:
    """The same states, with the arcs that the mask `keep` selects."""
    offsets = np.append(0, np.cumsum(keep))[fst.offsets].astype(fst.offsets.dtype)
    return Fst(fst.start, offsets, fst.arcs[keep], fst.final)


def push_special(fst: Fst, delta: float = DELTA, max_iterations: int = 200) -> Fst:
    """Reweight a trimmed FST so that every state's probabilities, the final one included, have one sum.

    Let M[s, t] be the probability from s to t, with a final probability counted as an arc to the start, and
    v the leading eigenvector of M. Scaling M[s, t] by v[t] / v[s] makes each row sum to the eigenvalue, and
    leaves the weight of a complete path as it was. Unlike ordinary pushing, this works when the total
    probability is infinite. The power method finds v, on M + 0.1 I so that it converges for periodic graphs,
    and stops when the log sums are within `delta` of one another.
    """
    sources, targets = fst.sources.astype(np.intp), fst.arcs["nextstate"].astype(np.intp)
    probability, final_probability = (  # any v keeps the paths' weights, so extremes may be cut off
        np.exp(-np.maximum(costs, -100, dtype=np.float64)) for costs in (fst.arcs["weight"], fst.final)
    )
    v = np.ones(fst.num_states)
    for _ in range(max_iterations):
        product = np.bincount(sources, probability * v[targets], fst.num_states)
        product = product + final_probability * v[fst.start]
        sums = product / v
        if sums.max() <= sums.min() * np.exp(delta):
            break
        v = product + 0.1 * v
        v = np.maximum(v / v.max(), 1e-200)
    potential = -np.log(v)
    pushed = with_arcs(fst, weight=fst.arcs["weight"] + potential[targets] - potential[sources])
    final = fst.final + potential[fst.start] - potential
    return Fst(fst.start, fst.offsets, pushed.arcs, final.astype(np.float32))


def remove_local_epsilons(fst: Fst) -> Fst:
    """Remove those input-epsilon arcs that can go without adding an arc: the only arcs out of their states.

    The arcs into such a state take over its arc's destination, weight and output label, unless both arcs
    have an output label. Each round shortens every chain of such arcs by one.
    """
    while True:
        only = fst.offsets[:-1][(np.diff(fst.offsets) == 1) & np.isinf(fst.final)]
        only = only[fst.arcs["ilabel"][only] == 0]
        way_out = np.full(fst.num_states, -1)
        way_out[fst.sources[only]] = only
        targets = fst.arcs["nextstate"]
        first = np.flatnonzero((way_out[targets] >= 0) & (targets != fst.sources))
        second = fst.arcs[way_out[targets[first]]]
        mergeable = (fst.arcs["olabel"][first] == 0) | (second["olabel"] == 0)
        first, second = first[mergeable], second[mergeable]
        if not first.size:
            return connect(fst)
        fst = with_arcs(fst)
        fst.arcs["olabel"][first] += second["olabel"]
        fst.arcs["weight"][first] += second["weight"]
        fst.arcs["nextstate"][first] = second["nextstate"]


def _to_library(fst: Fst) -> kaldifst.StdVectorFst:
    for costs in (fst.arcs["weight"], fst.final):
        if (extreme := costs[~(np.abs(costs) <= MAX_COST) & (costs != np.inf)]).size:
            raise DataError(
                f"has a cost of {extreme[0]:g}, and the limit is {MAX_COST:g}; correct its weights"
            )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.fst")
        write_fst(path, fst, "const")
        return kaldifst.StdVectorFst(kaldifst.StdFst.read(str(path)))


def _from_library(fst: kaldifst.StdFst) -> Fst:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.fst")
        if not kaldifst.StdConstFst(fst).write(str(path)):
            raise OSError(f"{path}: cannot write a temporary graph; set TMPDIR to a folder with free space")
        return read_fst(path)

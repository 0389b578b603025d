"""Splitting a merged constrained supervision back into its sequences, so that they can run in parallel.

Merging joins the graphs end to end and removes the epsilons between them. That leaves each final state f of
one sequence with a copy of the next sequence's start arcs, whose costs are raised by f's final cost. So any
one of those states can serve as the next start state, and what the others' arcs cost beyond its own is their
final cost. Every path keeps its total cost.
"""

import numba
import numpy as np

from chain.errors import DataError
from chain.graph.fst_batch import FstBatch, ranges
from chain.graph.supervision import Supervision
from chain.io.fst import ARC, Fst, offsets_of

TOLERANCE = 1e-2  # between copies of a cost; OpenFst's epsilon removal rounds to 1/1024


def sequence_graphs(supervision: Supervision) -> FstBatch:
    """One graph for each sequence, of either kind of supervision."""
    if supervision.is_end_to_end or supervision.num_sequences == 1:
        return supervision.graphs
    fst, count = supervision.graphs[0], supervision.num_sequences
    problem = DataError(
        f"{supervision.source}: the numerator is not {count} graphs of {supervision.frames_per_sequence} "
        "frames joined end to end, with states in order of time; merge the examples again"
    )
    times = np.zeros(fst.num_states, np.int64)
    joints = np.arange(count + 1) * supervision.frames_per_sequence
    if fst.num_arcs == 0 or not _find_times(fst.offsets, words_of(fst.arcs), times):
        raise problem
    begins, ends = np.searchsorted(times, joints), np.searchsorted(times, joints, "right")
    if times[-1] != joints[-1] or (costs := _joint_costs(fst, begins[:-1], ends[:-1])) is None:
        raise problem

    # A sequence takes the last state of the joint before it, and all states to the end of the next joint.
    starts, sizes = ends[:-1] - 1, np.diff(ends) + 1
    costs[begins[-1] :] = fst.final[begins[-1] :]
    state_offsets, num_arcs = offsets_of(sizes), int((fst.offsets[begins[1:]] - fst.offsets[starts]).sum())
    size = state_offsets[-1]
    batch = FstBatch(
        state_offsets,
        np.zeros(size + 1, np.int64),
        np.empty(num_arcs, ARC),
        np.full(size, np.inf, np.float32),
    )
    parts = batch.offsets, words_of(batch.arcs), batch.final
    _copy_sequences(fst.offsets, words_of(fst.arcs), costs, starts, begins[1:], ends[1:], *parts)
    return batch


def words_of(arcs: np.ndarray) -> np.ndarray:
    """`ARC` [A] as int32 [A, 4]; a view, if they are contiguous."""
    return np.ascontiguousarray(arcs).view(np.int32).reshape(-1, 4)


@numba.njit(cache=True, nogil=True)
def _find_times(offsets: np.ndarray, arcs: np.ndarray, times: np.ndarray) -> bool:
    """Fill in each state's time. False unless it has exactly one, and times never fall."""
    advances, state = np.zeros(len(arcs) + 1, np.uint32), 0
    for start in offsets[1:]:
        advances[np.uint64(start)] += 1
    for arc in range(len(arcs)):
        state += advances[arc]
        dest, time = np.uint32(arcs[arc, 3]), times[np.uint32(state)] + 1
        if (dest <= state) | ((times[dest] != 0) & (times[dest] != time)):
            return False
        times[dest] = time
    falls = False
    for state in range(1, len(times)):
        falls |= times[state] < max(times[state - 1], 1)
    return not falls


@numba.njit(cache=True, nogil=True)
def _copy_sequences(
    offsets: np.ndarray,
    arcs: np.ndarray,
    costs: np.ndarray,
    starts: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    new_offsets: np.ndarray,
    new_arcs: np.ndarray,
    final: np.ndarray,
) -> None:
    """Sequence n has the states from starts[n] up to ends[n]; from begins[n], final and with no arcs."""
    first = 0
    for n in range(len(starts)):
        own, done = arcs[offsets[starts[n]] : offsets[begins[n]]], new_offsets[first]
        copy, old_ends, new_ends = (
            new_arcs[done:],
            offsets[starts[n] + 1 : ends[n] + 1],
            new_offsets[first + 1 :],
        )
        for arc in range(len(own)):
            for word in range(4):
                copy[arc, word] = own[arc, word] - (word == 3) * starts[n]
        for state in range(len(old_ends)):
            new_ends[state] = done + min(old_ends[state] - offsets[starts[n]], len(own))
        for state in range(begins[n], ends[n]):
            final[first + state - starts[n]] = costs[state]
        first += len(old_ends)


def _joint_costs(fst: Fst, begins: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
    """[states]: for each state at a joint, what its arcs cost beyond those of the joint's last state.

    None if the arcs at a joint are not such copies.
    """
    states, last = ranges(begins, ends - begins), np.repeat(ends - 1, ends - begins)
    degrees = np.diff(fst.offsets)
    if (degrees[states] != degrees[last]).any():
        return None
    owners = np.repeat(states, degrees[states])

    def sorted_arcs(of: np.ndarray) -> np.ndarray:
        arcs = fst.arcs.take(ranges(fst.offsets[of], degrees[of]))
        return arcs.take(np.lexsort((arcs["weight"], arcs["ilabel"], arcs["nextstate"], owners)))

    own, model = sorted_arcs(states), sorted_arcs(last)
    extra, costs = own["weight"] - model["weight"], np.zeros(fst.num_states, np.float32)
    costs[owners] = extra
    same = all((own[field] == model[field]).all() for field in ("ilabel", "nextstate"))
    return costs if same and (np.abs(extra - costs[owners]) < TOLERANCE).all() else None

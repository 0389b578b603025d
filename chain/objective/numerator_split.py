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
from chain.io.fst import Fst, offsets_of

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
    if fst.num_arcs == 0 or not _find_times(fst.offsets, fst.arcs["nextstate"].copy(), times):
        raise problem
    begins, ends = np.searchsorted(times, joints), np.searchsorted(times, joints, "right")
    if times[-1] != joints[-1] or (costs := _joint_costs(fst, begins[:-1], ends[:-1])) is None:
        raise problem

    # A sequence takes the last state of the joint before it, and all states to the end of the next joint.
    starts, sizes = ends[:-1] - 1, np.diff(ends) + 1
    states, state_offsets = ranges(starts, sizes), offsets_of(sizes)
    is_last = times[states] == np.repeat(joints[1:], sizes)
    costs[begins[-1] :] = fst.final[begins[-1] :]
    degrees = np.where(is_last, 0, np.diff(fst.offsets)[states])
    arcs = fst.arcs.take(ranges(fst.offsets[states], degrees))
    batch = FstBatch(
        state_offsets, offsets_of(degrees), arcs, np.where(is_last, costs[states], np.float32("inf"))
    )
    arcs["nextstate"] -= batch.for_arcs(starts).astype(np.int32)
    return batch


@numba.njit(cache=True, nogil=True)
def _find_times(offsets: np.ndarray, nextstate: np.ndarray, times: np.ndarray) -> bool:
    """Fill in each state's time. False unless it has exactly one, and times never fall."""
    for state in range(len(times)):
        if state > 0 and times[state] < max(times[state - 1], 1):
            return False
        for dest in nextstate[offsets[state] : offsets[state + 1]]:
            if dest <= state or (times[dest] != 0 and times[dest] != times[state] + 1):
                return False
            times[dest] = times[state] + 1
    return True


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

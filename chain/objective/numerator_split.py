"""Splitting a merged constrained supervision back into its sequences, so that they can run in parallel.

Merging joins the graphs end to end and removes the epsilons between them. That leaves each final state f of
one sequence with a copy of the next sequence's start arcs, whose costs are raised by f's final cost. So any
one of those states can serve as the next start state, and what the others' arcs cost beyond its own is their
final cost. Every path keeps its total cost.
"""

import numba
import numpy as np

from chain.errors import DataError
from chain.fst.fst_batch import FstBatch
from chain.io.fst import ARC, Fst, split_compact
from chain.supervision.supervision import Supervision
from cudamatrix.jit import jit

TOLERANCE = 1e-2  # between copies of a cost; OpenFst's epsilon removal rounds to 1/1024
_MIXER = 0x2545F4914F6CDD1D


def sequence_graphs(supervision: Supervision) -> FstBatch:
    """One graph for each sequence, of either kind of supervision."""
    if supervision.is_end_to_end or supervision.num_sequences == 1:
        return supervision.graphs
    fst, count = _merged_graph(supervision), supervision.num_sequences
    arcs, times = words_of(fst.arcs), np.zeros(fst.num_states, np.int32)
    joints = np.arange(count + 1, dtype=np.int32) * supervision.frames_per_sequence
    is_timed = len(arcs) > 0 and _find_times(fst.offsets, arcs, times) and times[-1] == joints[-1]
    begins, ends, costs = times.searchsorted(joints), times.searchsorted(joints, "right"), fst.final.copy()
    if not (is_timed and _find_joint_costs(fst.offsets, arcs, begins[:-1], ends[:-1], costs)):
        raise DataError(
            f"{supervision.source}: the numerator is not {count} graphs of {supervision.frames_per_sequence} "
            "frames joined end to end, with states in order of time; merge the examples again"
        )
    # A sequence takes the last state of the joint before it, and all states to the end of the next joint.
    parts = _copy_sequences(fst.offsets, arcs, costs, ends[:-1] - 1, begins[1:], ends[1:])
    return FstBatch(parts[0], parts[1], parts[2].ravel().view(ARC), parts[3])


def _merged_graph(supervision: Supervision) -> Fst:
    """`supervision.fst`, in one call where all is well.

    Its own parser must do without Numba. That takes dozens of NumPy's calls, and threads that hand the GIL
    over at each cannot keep up with a small network's steps.
    """
    for file in supervision.unparsed:
        start, size, rest = split_compact(file)
        body = np.frombuffer(rest, np.int32)
        offsets, final = np.empty(size + 1, np.int64), np.empty(size, np.float32)
        arcs = np.empty((len(body) - size - 1) // 3, ARC)
        if start == 0 < size and _unpack(body, supervision.label_dim, offsets, words_of(arcs), final):
            return Fst(0, offsets, arcs[: offsets[-1]], final)
    return supervision.graphs[0]


def words_of(arcs: np.ndarray) -> np.ndarray:
    """`ARC` [A] as int32 [A, 4]; a view, if they are contiguous."""
    return np.ascontiguousarray(arcs).view(np.int32).reshape(-1, 4)


@jit()
def _unpack(
    body: np.ndarray, label_dim: int, offsets: np.ndarray, arcs: np.ndarray, final: np.ndarray
) -> bool:
    """Fill in an `Fst`'s arrays from a compact acceptor's body. False if anything is amiss."""
    size, count = len(final), 0
    elements, costs = body[size + 1 :], body[size + 1 :].view(np.float32)
    is_sound = body[0] == 0
    for state in range(size):
        offsets[state], final[state] = count, np.inf
        if not (is_sound and body[state] <= body[state + 1] <= len(arcs)):
            return False
        for at in range(3 * body[state], 3 * body[state + 1], 3):
            label, dest = elements[at], elements[at + 2]
            is_sound &= costs[at + 1] > -np.inf
            if label == -1:
                final[state] = costs[at + 1]
                continue
            is_sound &= (label >= 0) & (label <= label_dim) & (dest >= 0) & (dest < size)
            arcs[count, 0], arcs[count, 1], arcs[count, 2], arcs[count, 3] = (
                label,
                label,
                elements[at + 1],
                dest,
            )
            count += 1
    offsets[size] = count
    return is_sound


@jit()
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


@jit()
def _find_joint_costs(
    offsets: np.ndarray, arcs: np.ndarray, begins: np.ndarray, ends: np.ndarray, costs: np.ndarray
) -> bool:
    """For each state at a joint, what its arcs cost beyond those of the joint's last state.

    False if they are not such copies. Their order may differ, so they are compared by sums of hashes.
    """
    weights = arcs.view(np.float32)
    for joint in range(len(begins)):
        degree, hashes, total, mixed, _ = _summary(offsets, arcs, weights, ends[joint] - 1)
        for state in range(begins[joint], ends[joint]):
            own_degree, own_hashes, own_total, own_mixed, shares = _summary(offsets, arcs, weights, state)
            costs[state] = cost = (own_total - total) / max(degree, 1)
            fits = abs(own_mixed - cost * shares - mixed) <= TOLERANCE * degree**0.5
            if not (own_degree == degree and own_hashes == hashes and fits):
                return False
    return True


@numba.njit(inline="always")
def _summary(
    offsets: np.ndarray, arcs: np.ndarray, weights: np.ndarray, state: int
) -> tuple[int, int, float, float, float]:
    """Sums over a state's arcs: of 1, a hash, the cost, the cost times a share (by the hash), the share."""
    hashes, total, mixed, shares = 0, 0.0, 0.0, 0.0
    for arc in range(offsets[state], offsets[state + 1]):
        key = (arcs[arc, 0] << 32 | arcs[arc, 3]) * _MIXER
        key = (key ^ key >> 32) * _MIXER
        share, cost = key / 2.0**63, weights[arc, 2]
        hashes, total, mixed, shares = hashes + key, total + cost, mixed + share * cost, shares + share
    return offsets[state + 1] - offsets[state], hashes, total, mixed, shares


@jit()
def _copy_sequences(
    offsets: np.ndarray,
    arcs: np.ndarray,
    costs: np.ndarray,
    starts: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Sequence n has the states from starts[n] up to ends[n]; from begins[n], final and with no arcs."""
    state_offsets, num_arcs = np.zeros(len(starts) + 1, np.int64), 0
    for n in range(len(starts)):
        state_offsets[n + 1] = state_offsets[n] + ends[n] - starts[n]
        num_arcs += offsets[begins[n]] - offsets[starts[n]]
    new_offsets, final = (
        np.zeros(state_offsets[-1] + 1, np.int64),
        np.full(state_offsets[-1], np.inf, np.float32),
    )
    new_arcs = np.empty((num_arcs, 4), np.int32)
    for n in range(len(starts)):
        first, start = state_offsets[n], starts[n]
        own, done, skipped = arcs[offsets[start] : offsets[begins[n]]], new_offsets[first], offsets[start]
        copy, old_ends, new_ends = new_arcs[done:], offsets[start + 1 : ends[n] + 1], new_offsets[first + 1 :]
        for arc in range(len(own)):
            for word in range(4):
                copy[arc, word] = own[arc, word] - (word == 3) * start
        for state in range(len(old_ends)):
            new_ends[state] = done + min(old_ends[state] - skipped, len(own))
        for state in range(begins[n], ends[n]):
            final[first + state - start] = costs[state]
    return state_offsets, new_offsets, new_arcs, final

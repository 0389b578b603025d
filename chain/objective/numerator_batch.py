"""A minibatch's numerators in one flat int32 array: one upload, and a captured step can read any such batch.

    headers [N, 6]   lengths [N]   weight   derivative weights [T * N]   a record for each sequence

A header holds where the record starts; its numbers of pdfs U, states S and arcs A; and where the sequence's
cells and scores start in the workspace. The record of a sequence of L frames is

    pdfs [U]         the pdfs that it uses; its arcs carry places in this list
    final [S]        log-probabilities; state 0 is the start
    lowest [L + 1]   at time t only the states from lowest[t] on can be reached,
    cells [L + 2]    and cells[t + 1] - cells[t] of them. A constrained graph thus costs no more than its size
    offsets [S + 1], arcs [A, 3]    the arcs into each state, as (other state, place of pdf, log-probability)
    offsets [S + 1], arcs [A, 3]    the arcs out of each state

Floats are stored as their bits. kernels/numerator.cu reads the same layout.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike

from chain.errors import DataError
from chain.objective.numerator_split import sequence_graphs, words_of
from chain.supervision.supervision import Supervision
from cudamatrix.device import Array
from cudamatrix.jit import jit

HEADER_WORDS = 6
MAX_CELLS = 1 << 30
_SIGN = -(1 << 31)  # of a float32, as an int32
_FEW_STATES = 16
_MIN_CELLS = 1 << 20  # ordinary minibatches fit, and so share one capacity


class Capacity(NamedTuple):
    """Bounds on the size of a batch. `cells` bounds both its (time, state) and its (frame, pdf) pairs."""

    words: int
    cells: int
    is_narrow: bool  # whether, on average, a frame has only a few states


LEAST_CAPACITY = Capacity(_MIN_CELLS // 4, _MIN_CELLS, is_narrow=True)


class Sections(NamedTuple):
    """Views of a batch's array, on its device."""

    lengths: Array  # int32 [N]
    weight: Array  # float32 [1]
    deriv_weights: Array  # float32 [T * N]


class Record(NamedTuple):
    pdfs: np.ndarray
    final: np.ndarray
    lowest: np.ndarray
    cells: np.ndarray
    incoming: np.ndarray
    arcs_in: np.ndarray
    outgoing: np.ndarray
    arcs_out: np.ndarray


@dataclass(frozen=True, eq=False)
class NumeratorBatch:
    data: np.ndarray
    capacity: Capacity
    num_sequences: int
    num_frames: int
    used_pdfs: np.ndarray  # bool [pdfs]

    @property
    def num_pdfs(self) -> int:
        return len(self.used_pdfs)

    @classmethod
    def from_supervision(
        cls,
        supervision: Supervision,
        deriv_weights: ArrayLike | None = None,
        *,
        empty: Callable[[int, type], np.ndarray] = np.empty,
    ) -> NumeratorBatch:
        """deriv_weights: [T * N], time-major; None or empty means ones. A sequence of length 0 is ignored."""
        graphs, lengths, num_pdfs = sequence_graphs(supervision), supervision.lengths, supervision.label_dim
        count, frames = supervision.num_sequences, supervision.frames_per_sequence
        offsets, arcs = (graphs.state_offsets, graphs.offsets), words_of(graphs.arcs)
        words, lowest, highest = _plan_records(*offsets, arcs, lengths, frames, num_pdfs)
        if lowest < 1 or highest > num_pdfs:
            raise DataError(
                f"{supervision.source}: the numerator's labels run from {lowest} to {highest}, but must be "
                f"pdf + 1, from 1 to {num_pdfs}; make the examples again"
            )
        _check_size(4 * words, supervision)

        data, weights = empty(words, np.int32), checked_deriv_weights(deriv_weights, supervision)
        used_pdfs, weight = np.zeros(num_pdfs, np.bool_), float(supervision.weight)
        pairs = _write_batch(data, *offsets, graphs.final, arcs, lengths, frames, weight, used_pdfs)
        if weights is not None:
            sections(data, count, frames).deriv_weights[:] = weights
        needed = max(pairs, 4 * words, _MIN_CELLS)
        _check_size(needed, supervision)
        cells = 1 << (needed - 1).bit_length()
        cells_before_last = int(data[HEADER_WORDS * count - 2])
        is_narrow = cells_before_last < _FEW_STATES * frames * (count - 1)
        return cls(data, Capacity(cells // 4, cells, is_narrow), count, frames, used_pdfs)

    def copy(self, weight: float, empty: Callable[[int, type], np.ndarray]) -> NumeratorBatch:
        """In an array from `empty`, and with this weight."""
        data = empty(len(self.data), np.int32)
        data[:] = self.data
        sections(data, self.num_sequences, self.num_frames).weight[0] = weight
        return replace(self, data=data)


def sections(data: Array, num_sequences: int, num_frames: int) -> Sections:
    weight = (HEADER_WORDS + 1) * num_sequences
    floats = data[weight : weight + 1 + num_frames * num_sequences].view(np.float32)
    return Sections(data[weight - num_sequences : weight], floats[:1], floats[1:])


def _check_size(cells: int, supervision: Supervision) -> None:
    if cells > MAX_CELLS:
        raise DataError(
            f"{supervision.source}: the numerators need {cells} (frame, state) pairs, and the limit is "
            f"{MAX_CELLS}; use a smaller minibatch, or cut the longest utterances into segments"
        )


def checked_deriv_weights(deriv_weights: ArrayLike | None, supervision: Supervision) -> np.ndarray | None:
    """float32 [T * N], or None for all ones."""
    if deriv_weights is None:
        return None
    weights = np.asarray(deriv_weights, np.float32).ravel()
    rows = supervision.num_sequences * supervision.frames_per_sequence
    if weights.size not in (0, rows) or not np.isfinite(weights).all():
        raise DataError(
            f"{supervision.source}: expected {rows} finite derivative weights, one for each output row, "
            f"but {np.isfinite(weights).sum()} of the {weights.size} given are finite"
        )
    return weights if weights.size else None


@numba.njit(inline="always")
def read_record(data: np.ndarray, num_sequences: int, sequence: int) -> Record:
    """Views of a sequence's record. The arcs stay flat, and floats stay bits."""
    header, length = data[HEADER_WORDS * sequence :], data[HEADER_WORDS * num_sequences + sequence]
    pdfs, states, arc_words = header[0], header[2], 3 * header[3]
    final = pdfs + header[1]
    lowest = final + states
    cells = lowest + length + 1
    incoming = cells + length + 2
    arcs_in = incoming + states + 1
    outgoing = arcs_in + arc_words
    arcs_out = outgoing + states + 1
    return Record(
        data[pdfs:final],
        data[final:lowest],
        data[lowest:cells],
        data[cells:incoming],
        data[incoming:arcs_in],
        data[arcs_in:outgoing],
        data[outgoing:arcs_out],
        data[arcs_out : arcs_out + arc_words],
    )


@jit()
def _plan_records(
    state_offsets: np.ndarray,
    offsets: np.ndarray,
    arcs: np.ndarray,
    lengths: np.ndarray,
    num_frames: int,
    num_pdfs: int,
) -> tuple[int, int, int]:
    """The size of the batch, and the lowest and highest labels."""
    words = (HEADER_WORDS + 1 + num_frames) * len(lengths) + 1
    for n in range(len(lengths)):
        first, last = state_offsets[n], state_offsets[n + 1]
        words += _record_words(last - first, offsets[last] - offsets[first], lengths[n], num_pdfs)
    lowest = highest = arcs[0, 0] if len(arcs) else 1
    for arc in range(len(arcs)):
        lowest, highest = min(lowest, arcs[arc, 0]), max(highest, arcs[arc, 0])
    return words, lowest, highest


@numba.njit(inline="always")
def _record_words(num_states: int, num_arcs: int, length: int, num_pdfs: int) -> int:
    return min(num_arcs, num_pdfs) + 3 * num_states + 6 * num_arcs + 2 * length + 5


@jit()
def _write_batch(
    data: np.ndarray,
    state_offsets: np.ndarray,
    offsets: np.ndarray,
    final: np.ndarray,
    arcs: np.ndarray,
    lengths: np.ndarray,
    num_frames: int,
    weight: float,
    used_pdfs: np.ndarray,
) -> int:
    """Fill `data`, with derivative weights of 1. Returns the larger of the numbers of cells and scores.

    arcs [A, 4] are (label, label, bits of the cost, next state). States have a few arcs each, so loops over
    one state's arcs would spend their time on mispredicted branches; there is one flat loop each way.
    """
    count, cells, scores, final_bits = len(lengths), 0, 0, final.view(np.int32)
    start = (HEADER_WORDS + 1 + num_frames) * count + 1
    floats = data[(HEADER_WORDS + 1) * count : start].view(np.float32)
    floats[:] = 1
    floats[0] = weight
    most_states = most_arcs = 0
    for n in range(count):  # NumPy's functions would take Numba longer to compile than all the rest
        first, last = state_offsets[n], state_offsets[n + 1]
        most_states = max(most_states, last - first)
        most_arcs = max(most_arcs, offsets[last] - offsets[first])
    place, source = np.full(len(used_pdfs), -1, np.int32), np.empty(most_arcs + 1, np.uint32)
    bounds, slots = np.empty((most_states + 1, 2), np.int32), np.empty(most_states, np.uint32)

    for n in range(count):
        first, last, header = state_offsets[n], state_offsets[n + 1], HEADER_WORDS * n
        states, skipped, ends = last - first, offsets[first], offsets[first + 1 : last + 1]
        own = arcs[skipped : offsets[last]]
        source[: len(own)] = 0
        for state in range(states):  # `source` begins as the number of states that end before each arc
            source[np.uint64(ends[state] - skipped)] += 1
            slots[state], bounds[state, 0], bounds[state + 1, 1] = 0, states, 0

        listed, used, leaving, end = data[start:], np.uint32(0), np.uint32(0), 0
        for arc in range(len(own)):
            source[arc] = leaving = np.uint32(leaving + source[arc])
            pdf, dest = np.uint32(own[arc, 0] - 1), own[arc, 3]
            is_new = place[pdf] < 0
            listed[used], place[pdf] = pdf, used if is_new else place[pdf]
            used = np.uint32(used + is_new)
            slots[np.uint32(dest)] += 1
            bounds[np.uint32(leaving + 1), 1] = end = max(end, dest + 1)

        data[header], data[header + 1], data[header + 2], data[header + 3] = start, used, states, len(own)
        data[header + 4], data[header + 5], data[HEADER_WORDS * count + n] = cells, scores, lengths[n]
        record = read_record(data, count, n)
        pdfs, log_final, lowest, own_cells, incoming, arcs_in, outgoing, arcs_out = record
        incoming[0] = outgoing[0] = total = 0
        for state in range(states):  # `slots` turns from the number of arcs in to where the next one goes
            log_final[state] = final_bits[np.uint64(first + state)] ^ _SIGN
            slots[state], total = total, total + slots[state]
            incoming[state + 1], outgoing[state + 1] = total, ends[state] - skipped

        low = states
        for done in range(len(own)):
            back = np.uint32(len(own) - 1 - done)
            dest, at, cost = own[back, 3], place[np.uint32(own[back, 0] - 1)], own[back, 2]
            _put_arc(arcs_out, back, dest, at, cost)
            _put_arc(arcs_in, slots[np.uint32(dest)], source[back], at, cost)
            slots[np.uint32(dest)] += 1
            bounds[source[back], 0] = low = min(low, dest)
        for pdf in pdfs:
            place[np.uint32(pdf)], used_pdfs[np.uint32(pdf)] = -1, True

        cells += _bound_states(bounds, states, lowest, own_cells)
        scores += used * np.int64(lengths[n])
        start += _record_words(states, len(own), lengths[n], len(used_pdfs))
    return max(cells, scores)


@numba.njit(inline="always")
def _put_arc(arcs: np.ndarray, arc: np.uint32, state: int, place: int, cost_bits: int) -> None:
    word = 3 * np.int64(arc)
    arcs[word], arcs[word + 1], arcs[word + 2] = state, place, cost_bits ^ _SIGN


@numba.njit(inline="always")
def _bound_states(bounds: np.ndarray, states: int, lowest: np.ndarray, cells: np.ndarray) -> int:
    """Fill in a record's `lowest` and `cells`, and return the number of cells.

    bounds [S + 1, 2]: the lowest state that the states from each one on lead to, and one past the highest for
    those before it. So far they have been found only for the states with arcs.
    """
    bounds[states, 0], bounds[0, 1] = states, 0
    low, end = states, 0
    for state in range(states):
        back = np.uint32(states - 1 - state)
        low, end = min(low, bounds[back, 0]), max(end, bounds[state + 1, 1])
        bounds[back, 0], bounds[state + 1, 1] = low, end
    low, end, total, cells[0] = 0, min(states, 1), 0, 0
    for t in range(len(lowest)):
        total += max(end - low, 0)
        lowest[t], cells[t + 1] = low, total
        low, end = bounds[np.uint32(low), 0], bounds[np.uint32(end), 1]
    return total

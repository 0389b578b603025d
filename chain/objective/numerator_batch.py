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
from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike

from chain.errors import DataError
from chain.graph.supervision import Supervision
from chain.objective.numerator_split import sequence_graphs, words_of
from cudamatrix.device import Array

HEADER_WORDS = 6
MAX_CELLS = 1 << 30
_SIGN = -(1 << 31)  # of a float32, as an int32
_MIN_CELLS = 1 << 20  # ordinary minibatches fit, and so share one capacity


class Capacity(NamedTuple):
    """Bounds on the size of a batch. `cells` bounds both its (time, state) and its (frame, pdf) pairs."""

    words: int
    cells: int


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
        count, frames, arcs = (
            supervision.num_sequences,
            supervision.frames_per_sequence,
            words_of(graphs.arcs),
        )
        offsets = np.asarray(graphs.state_offsets, np.int64), np.asarray(graphs.offsets, np.int64)
        headers = np.zeros((count, HEADER_WORDS), np.int64)
        words, lowest, highest = _plan_records(headers, *offsets, arcs, lengths, frames, num_pdfs)
        if lowest < 1 or highest > num_pdfs:
            raise DataError(
                f"{supervision.source}: the numerator's labels run from {lowest} to {highest}, but must be "
                f"pdf + 1, from 1 to {num_pdfs}; make the examples again"
            )
        _check_size(4 * words, supervision)

        data, weights = empty(words, np.int32), checked_deriv_weights(deriv_weights, supervision)
        data[: headers.size] = headers.ravel()
        parts, used_pdfs = sections(data, count, frames), np.zeros(num_pdfs, np.bool_)
        parts.lengths[:], parts.weight[:] = lengths, supervision.weight
        parts.deriv_weights[:] = 1 if weights is None else weights
        pairs = _write_records(data, *offsets, graphs.final.view(np.int32), arcs, used_pdfs)
        needed = max(pairs, 4 * words, _MIN_CELLS)
        _check_size(needed, supervision)
        cells = 1 << (needed - 1).bit_length()
        return cls(data, Capacity(cells // 4, cells), count, frames, used_pdfs)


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


@numba.njit(cache=True, nogil=True)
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


@numba.njit(cache=True, nogil=True)
def _plan_records(
    headers: np.ndarray,
    state_offsets: np.ndarray,
    offsets: np.ndarray,
    arcs: np.ndarray,
    lengths: np.ndarray,
    num_frames: int,
    num_pdfs: int,
) -> tuple[int, int, int]:
    """Begin the headers. Returns the size of the batch, and the lowest and highest labels."""
    words = (HEADER_WORDS + 1 + num_frames) * len(headers) + 1
    for n in range(len(headers)):
        first, last = state_offsets[n], state_offsets[n + 1]
        states, num_arcs = last - first, offsets[last] - offsets[first]
        headers[n, 0], headers[n, 2], headers[n, 3] = words, states, num_arcs
        words += min(num_arcs, num_pdfs) + 3 * states + 6 * num_arcs + 2 * lengths[n] + 5
    lowest = highest = arcs[0, 0] if len(arcs) else 1
    for arc in range(len(arcs)):
        lowest, highest = min(lowest, arcs[arc, 0]), max(highest, arcs[arc, 0])
    return words, lowest, highest


@numba.njit(cache=True, nogil=True)
def _write_records(
    data: np.ndarray,
    state_offsets: np.ndarray,
    offsets: np.ndarray,
    final: np.ndarray,
    arcs: np.ndarray,
    used_pdfs: np.ndarray,
) -> int:
    """Complete the headers and write the records. Returns the larger of the numbers of cells and scores.

    final, and arcs [A, 4] as (label, label, cost, next state), hold the bits of costs. States have a few arcs
    each, so loops over one state's arcs would spend their time on mispredicted branches; these are flat.
    """
    count, cells, scores = len(state_offsets) - 1, 0, 0
    place, sources = np.full(len(used_pdfs), -1, np.int32), np.zeros(len(arcs) + 1, np.uint32)
    bounds = np.empty((len(final) + 1, 2), np.int32)
    for start in offsets[1:]:
        sources[np.uint64(start)] += 1
    state = 0
    for arc in range(len(arcs)):
        sources[arc] = state = state + sources[arc]
    for sequence in range(count):
        header, first, last = HEADER_WORDS * sequence, state_offsets[sequence], state_offsets[sequence + 1]
        own, source = arcs[offsets[first] : offsets[last]], sources[offsets[first] : offsets[last]]
        listed, used = data[data[header] :], 0
        for arc in range(len(own)):
            pdf = np.uint32(own[arc, 0] - 1)
            is_new = place[pdf] < 0
            listed[np.uint32(used)], place[pdf] = pdf, used if is_new else place[pdf]
            used += is_new
            source[arc] -= first
        data[header + 1] = used

        pdfs, log_final, lowest, own_cells, incoming, arcs_in, outgoing, arcs_out = read_record(
            data, count, sequence
        )
        own_final, ends, skipped = final[first:last], offsets[first + 1 : last + 1], offsets[first]
        incoming[:] = outgoing[0] = own_cells[0] = 0
        for arc in range(len(own)):
            incoming[np.uint32(own[arc, 3])] += 1
        for state in range(len(ends)):
            log_final[state], outgoing[state + 1] = own_final[state] ^ _SIGN, ends[state] - skipped
        total = 0
        for state in range(len(incoming)):  # these are the lists' ends, and move back as arcs are added
            incoming[state] = total = total + incoming[state]
        for arc in range(len(own)):
            dest, at, weight = np.uint32(own[arc, 3]), place[np.uint32(own[arc, 0] - 1)], own[arc, 2] ^ _SIGN
            incoming[dest] = slot = incoming[dest] - 1
            into, out = np.uint32(3 * slot), np.uint32(3 * arc)
            arcs_in[into], arcs_in[into + 1], arcs_in[into + 2] = source[arc], at, weight
            arcs_out[out], arcs_out[out + 1], arcs_out[out + 2] = dest, at, weight
        for pdf in pdfs:
            place[np.uint32(pdf)], used_pdfs[np.uint32(pdf)] = -1, True

        data[header + 4], data[header + 5] = cells, scores
        cells += _bound_states(own, source, bounds[: last - first + 1], lowest, own_cells)
        scores += used * (len(lowest) - 1)
    return max(cells, scores)


@numba.njit(cache=True, nogil=True)
def _bound_states(
    arcs: np.ndarray, source: np.ndarray, bounds: np.ndarray, lowest: np.ndarray, cells: np.ndarray
) -> int:
    """Fill in a record's `lowest` and `cells`, and return the number of cells.

    bounds: scratch [S + 1, 2], for the lowest state that the states from each one on lead to, and one past
    the highest for those before it.
    """
    states = len(bounds) - 1
    for state in range(len(bounds)):
        bounds[state, 0], bounds[state, 1] = states, 0
    low, end = states, 0
    for arc in range(len(arcs)):
        back = np.uint32(len(arcs) - 1 - arc)
        low, end = min(low, arcs[back, 3]), max(end, arcs[arc, 3] + 1)
        bounds[source[back], 0], bounds[source[arc] + 1, 1] = low, end
    low, end = states, 0
    for state in range(states):  # for the states with no arcs
        back = np.uint32(states - 1 - state)
        low, end = min(low, bounds[back, 0]), max(end, bounds[state + 1, 1])
        bounds[back, 0], bounds[state + 1, 1] = low, end
    low, end, total = 0, min(states, 1), 0
    for t in range(len(lowest)):
        total += max(end - low, 0)
        lowest[t], cells[t + 1] = low, total
        low, end = bounds[np.uint32(low), 0], bounds[np.uint32(end), 1]
    return total

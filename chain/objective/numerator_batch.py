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

from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike

from chain.errors import DataError
from chain.graph.supervision import Supervision
from chain.io.fst import offsets_of
from chain.objective.numerator_split import sequence_graphs
from cudamatrix.device import Array

HEADER_WORDS = 6
MAX_CELLS = 1 << 30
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
        cls, supervision: Supervision, deriv_weights: ArrayLike | None = None
    ) -> NumeratorBatch:
        """deriv_weights: [T * N], time-major; None or empty means ones. A sequence of length 0 is ignored."""
        graphs, lengths, source = sequence_graphs(supervision), supervision.lengths, supervision.source
        count, frames, labels = (
            supervision.num_sequences,
            supervision.frames_per_sequence,
            graphs.arcs["ilabel"],
        )
        if labels.size and not 1 <= labels.min() <= labels.max() <= supervision.label_dim:
            raise DataError(
                f"{source}: the numerator's labels run from {labels.min()} to {labels.max()}, but must be "
                f"pdf + 1, from 1 to {supervision.label_dim}; make the examples again"
            )
        states, arcs = np.diff(graphs.state_offsets), np.diff(graphs.offsets[graphs.state_offsets])
        words = (
            np.minimum(arcs, supervision.label_dim) + 3 * states + 6 * arcs + 2 * lengths.astype(np.int64) + 5
        )
        starts = offsets_of(words) + (HEADER_WORDS + 1 + frames) * count + 1
        _check_size(4 * starts[-1], supervision)

        data = np.zeros(starts[-1], np.int32)
        parts = sections(data, count, frames)
        parts.lengths[:], parts.weight[:] = lengths, supervision.weight
        weights = checked_deriv_weights(deriv_weights, supervision)
        parts.deriv_weights[:] = 1 if weights is None else weights
        headers = data[: HEADER_WORDS * count].reshape(count, HEADER_WORDS)
        headers[:, 0], headers[:, 2], headers[:, 3] = starts[:-1], states, arcs
        used_pdfs = np.zeros(supervision.label_dim, np.bool_)
        columns = labels - 1, graphs.arcs["nextstate"].copy(), (-graphs.arcs["weight"]).view(np.int32)
        arrays = graphs.state_offsets.astype(np.int64), graphs.offsets.astype(np.int64), -graphs.final
        needed = max(_write_records(data, *arrays, *columns, used_pdfs), 4 * len(data), _MIN_CELLS)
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
def _write_records(
    data: np.ndarray,
    state_offsets: np.ndarray,
    offsets: np.ndarray,
    final: np.ndarray,
    pdf: np.ndarray,
    dest: np.ndarray,
    weight: np.ndarray,
    used_pdfs: np.ndarray,
) -> int:
    """Complete the headers and write the records. Returns the larger of the numbers of cells and scores."""
    count, cells, scores = len(state_offsets) - 1, 0, 0
    place, final_bits = np.zeros(len(used_pdfs), np.int64), final.view(np.int32)
    for sequence in range(count):
        header, first = data[HEADER_WORDS * sequence :], state_offsets[sequence]
        pdfs, own = data[header[0] :], offsets[first : state_offsets[sequence + 1] + 1]
        for label in pdf[own[0] : own[-1]]:
            if place[label] >= header[1] or pdfs[place[label]] != label:
                place[label], pdfs[header[1]], used_pdfs[label] = header[1], label, True
                header[1] += 1

        record = read_record(data, count, sequence)
        for arc in range(own[0], own[-1]):
            record.incoming[dest[arc]] += 1
        for state in range(len(own) - 1):  # these are the lists' ends, and move back as arcs are added
            record.incoming[state + 1] += record.incoming[state]
        for state in range(len(own) - 1):
            record.final[state], record.outgoing[state + 1] = (
                final_bits[first + state],
                own[state + 1] - own[0],
            )
            for arc in range(own[state], own[state + 1]):
                record.incoming[dest[arc]] -= 1
                into, out = (
                    record.arcs_in[3 * record.incoming[dest[arc]] :],
                    record.arcs_out[3 * (arc - own[0]) :],
                )
                into[0], into[1], into[2] = state, place[pdf[arc]], weight[arc]
                out[0], out[1], out[2] = dest[arc], place[pdf[arc]], weight[arc]

        header[4], header[5] = cells, scores
        cells += _bound_states(record)
        scores += len(record.pdfs) * (len(record.lowest) - 1)
    return max(cells, scores)


@numba.njit(cache=True, nogil=True)
def _bound_states(record: Record) -> int:
    """Fill in `lowest` and `cells`, and return the number of cells."""
    states = len(record.final)
    lowest_from, end_before = np.zeros(states + 1, np.int64), np.zeros(states + 1, np.int64)
    lowest_from[states] = states
    for state in range(states):  # one past the highest state that the states up to this one lead to
        end_before[state + 1] = end_before[state]
        for arc in range(record.outgoing[state], record.outgoing[state + 1]):
            end_before[state + 1] = max(end_before[state + 1], record.arcs_out[3 * arc] + 1)
    for state in range(states - 1, -1, -1):  # the lowest that the states from this one on lead to
        lowest_from[state] = lowest_from[state + 1]
        for arc in range(record.outgoing[state], record.outgoing[state + 1]):
            lowest_from[state] = min(lowest_from[state], record.arcs_out[3 * arc])
    lowest, end, cells = 0, min(states, 1), 0
    for t in range(len(record.lowest)):
        cells += max(end - lowest, 0)
        record.lowest[t], record.cells[t + 1] = lowest, cells
        lowest, end = lowest_from[lowest], end_before[end]
    return cells

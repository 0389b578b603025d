"""A sparse matrix as one stream of words for each warp, for kernels/arc_stream.cuh.

A block reads the whole matrix at every frame, and the path from the L2 cache to a multiprocessor bounds how fast.
So the stream is as short as it can be made. Rows go in pairs that share their columns (see `row_blocks`), and an
entry is 64 bits: a 16-bit column and two 24-bit weights, whose 19-bit mantissas are within 1e-6 of the graph's.

A slice gives each lane of a warp one pair of rows, or a part of a long pair. It is an odd number of entries and
a closing one: (NONE, lanes to a pair, first row, second row). A lane loads two entries at a step. Slices are dealt
to the warps so that all finish together, and each lane's entries are ordered to avoid bank conflicts.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from chain.io.fst import offsets_of
from chain.objective.banks import WARP
from chain.objective.row_blocks import RowBlocks

STEP_BYTES = 16 * WARP
NONE = 0xFFFF
WEIGHT_RANGE = 2.0**29  # the largest weight over the smallest that five bits of exponent are sure to hold


class ArcStream(NamedTuple):
    words: np.ndarray  # uint64 [steps, WARP, 2]
    offsets: np.ndarray  # int32 [warps + 1]: each warp's first step
    unit: float  # a weight is this times the float32 whose bits are its own, shifted left by four


def arc_stream(matrix: RowBlocks, num_warps: int, banks: int) -> ArcStream:
    """`matrix` has blocks of two rows. Runs of `banks` lanes gather together, from that many banks."""
    unit = 2.0 ** (math.frexp(float(matrix.weights.max(initial=2.0**-20)) * 1.0001)[1] + 95)
    codes = ((matrix.weights.astype(np.float64) / unit).astype(np.float32).view(np.uint32) + 8 >> 4).astype(
        np.uint64
    )
    entries = matrix.columns.astype(np.uint64) | codes[:, 0] << 16 | codes[:, 1] << 40

    slices = _slices(matrix, num_warps)
    starts, offsets = _deal(slices[:, 2], num_warps)
    slots = np.zeros((2 * offsets[-1], WARP), np.uint64)
    closers = (matrix.rows.astype(np.uint64) << np.array([32, 48], np.uint64)).sum(axis=1)
    for (first, lanes, steps), start in zip(slices.tolist(), starts.tolist(), strict=True):
        own, pairs = slots[2 * start : 2 * (start + steps)], slice(first, first + WARP // lanes)
        own[-1] = NONE << 32
        own[-1, ::lanes][: len(closers[pairs])] = closers[pairs]
        own[-1] |= np.uint64(NONE | lanes << 16)
        _schedule(entries, matrix.offsets[first : pairs.stop + 1], lanes, banks, own[:-1])
    return ArcStream(slots.reshape(-1, 2, WARP).transpose(0, 2, 1).copy(), offsets.astype(np.int32), unit)


def _deal(steps: np.ndarray, num_warps: int) -> tuple[np.ndarray, np.ndarray]:
    """The first step of each slice and of each warp. Longest first, a slice goes to the least loaded warp."""
    loads, warps, starts = np.zeros(num_warps, np.int64), np.zeros_like(steps), np.zeros_like(steps)
    for index in np.argsort(-steps, kind="stable"):
        warps[index] = warp = np.argmin(loads)
        starts[index] = loads[warp]
        loads[warp] += steps[index]
    offsets = offsets_of(loads)
    return offsets[warps] + starts, offsets


def accesses(matrix: RowBlocks, num_warps: int, banks: int) -> tuple[np.ndarray, np.ndarray]:
    """The states that the product reads and writes, and for each a number for the accesses that it competes with."""
    firsts, lanes, _ = _slices(matrix, num_warps).T
    owner = np.searchsorted(firsts, np.arange(len(matrix.rows)), "right") - 1
    run = (owner * WARP + (np.arange(len(matrix.rows)) - firsts[owner]) * lanes[owner]) // banks
    groups = np.repeat(3 * run, np.diff(matrix.offsets)), 3 * run + 1, 3 * run + 2
    return np.concatenate([matrix.columns, *matrix.rows.T]), np.concatenate(groups)


def _slices(matrix: RowBlocks, num_warps: int) -> np.ndarray:
    """[slices, 3]: first pair, lanes to a pair, steps. No slice is longer than half a warp's share."""
    lengths, longest = np.diff(matrix.offsets), max(len(matrix.columns) // (2 * WARP * num_warps), 15)
    slices, first = [], 0
    while first < len(lengths):
        lanes = 1
        while lanes < WARP and lengths[first] > longest * lanes:
            lanes *= 2
        slices.append((first, lanes, -(-int(lengths[first]) // lanes) // 2 + 1))
        first += WARP // lanes
    return np.array(slices)


@numba.njit(cache=True, nogil=True)
def _schedule(entries: np.ndarray, offsets: np.ndarray, lanes: int, banks: int, slots: np.ndarray) -> None:
    """Place the pairs' entries in `slots` [turns, WARP], so that a turn's columns are equal or in different banks.

    Greedily: a lane takes a column that is being read anyway, or else one from the free bank that has most left.
    Failing that it waits, if it has turns to spare. `entries` is reordered.
    """
    turns, mask = len(slots), np.uint64(NONE)
    taken, left = offsets.copy(), np.zeros((WARP // banks, banks), np.int64)
    for pair in range(len(offsets) - 1):
        for entry in range(offsets[pair], offsets[pair + 1]):
            left[pair * lanes // banks, np.int64(entries[entry] & mask) % banks] += 1
    readers, reading = np.zeros(banks, np.int64), np.zeros(banks, np.int64)
    for turn in range(turns):
        for run in range(WARP // banks):
            for bank in range(banks):
                readers[bank], reading[bank] = 0, -1
            ways, any_column = 1, 0
            for lane in range(run * banks, (run + 1) * banks):
                pair, best, best_cost = lane // lanes, -1, 1 << 40
                slots[turn, lane] = mask
                if pair >= len(offsets) - 1:
                    continue
                for entry in range(taken[pair], offsets[pair + 1]):
                    column = np.int64(entries[entry] & mask)
                    cost = -1 if reading[column % banks] == column else readers[column % banks]
                    cost = (cost << 24) - left[pair * lanes // banks, column % banks]
                    if cost < best_cost:
                        best, best_cost = entry, cost
                if best < 0:
                    continue
                column = np.int64(entries[best] & mask)
                bank, spare = (
                    column % banks,
                    (turns - turn) * lanes - lane % lanes > offsets[pair + 1] - taken[pair],
                )
                if reading[bank] != column:
                    if readers[bank] >= ways and spare:
                        continue
                    readers[bank], reading[bank] = readers[bank] + 1, column
                ways, any_column = max(ways, readers[bank]), column
                slots[turn, lane], entries[best] = entries[best], entries[taken[pair]]
                taken[pair] += 1
                left[pair * lanes // banks, bank] -= 1
            for lane in range(run * banks, (run + 1) * banks):
                if slots[turn, lane] == mask:
                    slots[turn, lane] = any_column

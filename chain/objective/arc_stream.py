"""A sparse matrix as one stream of words for each warp, for kernels/arc_stream.cuh.

A block reads the whole matrix at every frame, and the path from the L2 cache to a multiprocessor bounds how
fast. So the stream is as short as it can be made. Rows go in pairs that share their columns (see
`row_blocks`), and an entry is two words, each with 24 bits of one row's weight and a byte of the column. The
weights have 19 bits of mantissa, so are within 1e-6 of the graph's. A zero is read as a subnormal number,
which the GPU flushes.

A slice gives each lane of a warp one pair of rows, or a part of a long pair. It is an odd number of entries
and a closing one, whose weights are subnormal too: their bits are the two rows (NONE on all but a pair's
first lane) and, above the first, the bit length of the number of lanes to a pair. A lane loads two entries a
step. Slices are dealt to the warps so that all finish together, and each lane's entries are ordered to avoid
bank conflicts.
"""

import math
from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.banks import WARP
from chain.objective.row_blocks import RowBlocks, deal
from cudamatrix.jit import jit

STEP_BYTES = 16 * WARP
NONE = 0xFFFF
WEIGHT_RANGE = 2.0**29  # the largest weight over the smallest that five bits of exponent are sure to hold
_DESCRIBING_STEPS = 10  # the last warp has other work, which takes as long as so many


class ArcStream(NamedTuple):
    words: np.ndarray  # uint32 [steps, WARP, 2 entries, 2]
    offsets: np.ndarray  # int32 [warps + 1]: each warp's first step
    unit: float  # a weight is this times the float32 whose bits are its word shifted right by four


def arc_stream(matrix: RowBlocks, num_warps: int, banks: int) -> ArcStream:
    """`matrix` has blocks of two rows. Runs of `banks` lanes gather together, from that many banks."""
    slices = _slices(matrix, num_warps)
    starts, offsets = _deal(slices[:, 2], num_warps)
    entries, columns = np.full((2 * offsets[-1], WARP), -1), np.zeros((2 * offsets[-1], WARP), np.int64)
    closers, order = np.full((len(slices), WARP, 2), NONE), np.arange(len(matrix.columns))
    for closer, (first, lanes, steps), start in zip(closers, slices.tolist(), starts.tolist(), strict=True):
        turns, pairs = slice(2 * start, 2 * (start + steps) - 1), slice(first, first + WARP // lanes)
        own = matrix.offsets[first : pairs.stop + 1]
        _schedule(matrix.columns, own, order, lanes, banks, entries[turns], columns[turns])
        closer[: lanes * (len(own) - 1) : lanes] = matrix.rows[pairs]
        closer[:, 0] |= lanes.bit_length() << 16

    unit = 2.0 ** (math.frexp(float(matrix.weights.max(initial=2.0**-20)) * 1.0001)[1] + 95)
    bits = (
        np.pad(matrix.weights / np.float64(unit), ((0, 1), (0, 0))).astype(np.float32).view(np.int32)[entries]
    )
    low_bytes = np.stack([columns & 0xFF, columns >> 8], axis=-1)
    words = np.maximum(bits - (low_bytes >> 4) + 8, 0) >> 4 << 8 | low_bytes
    words[2 * (starts + slices[:, 2]) - 1] = closers << 8
    words = words.reshape(-1, 2, WARP, 2).transpose(0, 2, 1, 3).astype(np.uint32, order="C")
    return ArcStream(words, offsets.astype(np.int32), unit)


def _deal(steps: np.ndarray, num_warps: int) -> tuple[np.ndarray, np.ndarray]:
    """The first step of each slice and of each warp."""
    warps = deal(steps, np.where(np.arange(num_warps) == num_warps - 1, _DESCRIBING_STEPS, 0))
    order, starts = np.argsort(warps, kind="stable"), np.empty_like(steps)
    starts[order] = offsets_of(steps[order])[:-1]
    return starts, offsets_of(np.bincount(warps, steps, num_warps).astype(np.int64))


def accesses(matrix: RowBlocks, num_warps: int, banks: int) -> tuple[np.ndarray, np.ndarray]:
    """The states that the product reads and writes, each with the number of the group that it competes in."""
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


@jit()
def _schedule(
    column_of: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    lanes: int,
    banks: int,
    entries: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Fill a slice's `entries` and `columns` [turns, WARP], so that a turn's columns seldom share a bank.

    Greedily: a lane takes a column that is being read anyway, or else one from the free bank with most left.
    If that would slow the turn, it waits if it can. A pair's part of `order` starts with what it has taken.
    """
    taken, left = offsets.copy(), np.zeros(banks, np.int64)
    readers, reading = np.zeros(banks, np.int64), np.zeros(banks, np.int64)
    for first in range(0, min(WARP, lanes * (len(offsets) - 1)), banks):
        end = min(first + banks, lanes * (len(offsets) - 1))
        for place in range(taken[first // lanes], offsets[(end - 1) // lanes + 1]):
            left[column_of[order[place]] % banks] += 1
        for turn in range(len(entries)):
            for bank in range(banks):
                readers[bank], reading[bank] = 0, -1
            ways, any_column = 1, 0
            for lane in range(first, end):
                pair, best, best_cost = lane // lanes, -1, 1 << 60
                for place in range(taken[pair], offsets[pair + 1]):
                    bank = column_of[order[place]] % banks
                    cost = ((-1 if reading[bank] == column_of[order[place]] else readers[bank]) << 24) - left[
                        bank
                    ]
                    if cost < best_cost:
                        best, best_cost = place, cost
                if best < 0:
                    continue
                entry, column = order[best], column_of[order[best]]
                later = (len(entries) - turn - 1) * min(lanes, banks) + (pair + 1) * lanes - lane - 1
                if reading[column % banks] != column:
                    if readers[column % banks] >= ways and later >= offsets[pair + 1] - taken[pair]:
                        continue
                    readers[column % banks], reading[column % banks] = readers[column % banks] + 1, column
                ways, any_column = max(ways, readers[column % banks]), column
                entries[turn, lane], columns[turn, lane] = entry, column
                order[best] = order[taken[pair]]
                taken[pair] += 1
                left[column % banks] -= 1
            for lane in range(first, first + banks):
                if entries[turn, lane] < 0:
                    columns[turn, lane] = any_column

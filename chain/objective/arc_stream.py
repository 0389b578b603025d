"""A sparse matrix as one stream of words for each warp, for kernels/arc_stream.cuh.

A block reads the whole matrix at every frame, and its path to the L1 cache and shared memory bounds how
fast. So the stream is as short as it can be made. Rows go in pairs that share their columns (see
`row_blocks`), and an entry is two words, each with 24 bits of one row's weight and a byte of the column. The
weights have 19 bits of mantissa, so are within 1e-6 of the graph's. ZERO is read as a subnormal number,
which the GPU flushes.

A slice gives each lane of a warp one pair of rows, or a part of a long pair. It is an odd number of entries
and a closing one, whose words are below ZERO: its weights are the two rows (NONE on all but a pair's first
lane), and its column is half the number of lanes to a pair. A lane loads two entries a step. Slices are dealt
to the warps so that all finish together. Pairs and their entries are ordered to avoid bank conflicts.
"""

import math
from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.banks import WARP, even_groups, turns_by_banks
from chain.objective.row_blocks import RowBlocks, deal

STEP_BYTES = 16 * WARP
NONE, ZERO = 0xFFFF, 7 << 24
WEIGHT_RANGE = 2.0**29  # the largest weight over the smallest that five bits of exponent are sure to hold
_DESCRIBING_STEPS = 12  # the last warp has other work, which takes as long as so many


class ArcStream(NamedTuple):
    words: np.ndarray  # uint32 [steps, WARP, 2 entries, 2]
    offsets: np.ndarray  # int32 [warps + 1]: each warp's first step
    unit: float  # a weight is this times the float32 whose bits are its word shifted right by four


def arc_stream(matrix: RowBlocks, num_warps: int, banks: int, depth: int) -> ArcStream:
    """`matrix` has blocks of two rows. Runs of `banks` lanes gather together, from that many banks.

    Each warp gets whole batches of `depth` steps.
    """
    slices = _slices(matrix, num_warps)
    starts, offsets = _deal(slices[:, 2], num_warps, depth)
    slice_of, lane_of = (place[_seats(matrix, slices, banks)] for place in _places(matrix, slices))
    lanes, last = slices[slice_of, 1], 2 * (starts + slices[:, 2]) - 1
    pair = np.repeat(np.arange(len(lanes)), np.diff(matrix.offsets))
    by_bank = np.lexsort((matrix.columns % banks, pair))  # so that a long pair's lanes get like shares
    lane = lane_of[pair] + np.arange(len(pair)) % lanes[pair]
    turns = np.repeat(2 * slices[:, 2] - 1, WARP // banks)
    turn = turns_by_banks(slice_of[pair] * WARP + lane, matrix.columns[by_bank] % banks, turns, banks)
    entries = np.full((2 * offsets[-1], WARP), -1)
    entries[2 * starts[slice_of[pair]] + turn, lane] = by_bank
    # A lane with no entry reads what another reads, which costs nothing.
    runs = entries.reshape(-1, banks)
    read = np.where(runs < 0, runs.max(axis=1, keepdims=True), runs).reshape(entries.shape)
    columns = np.append(matrix.columns, 0)[read]
    closers = np.full((len(slices), WARP, 2), NONE)
    closers[slice_of, lane_of] = matrix.rows

    unit = 2.0 ** (math.frexp(float(matrix.weights.max(initial=2.0**-20)) * 1.0001)[1] + 95)
    bits = (
        np.pad(matrix.weights / np.float64(unit), ((0, 1), (0, 0))).astype(np.float32).view(np.int32)[entries]
    )
    low_bytes = np.stack([columns & 0xFF, columns >> 8], axis=-1)
    words = np.maximum(bits - (low_bytes >> 4) + 8 >> 4 << 8, ZERO) | low_bytes
    words[last] = closers << 8
    words[last, :, 0] |= slices[:, 1:2] // 2
    words = words.reshape(-1, 2, WARP, 2).transpose(0, 2, 1, 3).astype(np.uint32, order="C")
    return ArcStream(words, offsets.astype(np.int32), unit)


def _deal(steps: np.ndarray, num_warps: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The first step of each slice and of each warp."""
    other_work = _DESCRIBING_STEPS * (np.arange(num_warps) == num_warps - 1)
    batches = deal(np.full(-(-steps.sum() // depth), depth), other_work)
    warps = deal(steps, -depth * np.bincount(batches, minlength=num_warps))
    used = np.bincount(warps, steps, num_warps).astype(np.int64)
    offsets = offsets_of(np.maximum(used + -used % depth, depth))
    order, starts = np.argsort(warps, kind="stable"), np.empty_like(steps)
    starts[order] = offsets_of(steps[order])[:-1]
    return starts + (offsets - offsets_of(used))[warps], offsets


def accesses(matrix: RowBlocks, num_warps: int, banks: int) -> tuple[np.ndarray, np.ndarray]:
    """The states that the product reads and writes, each with the number of the group that it competes in."""
    slice_of, lane_of = _places(matrix, _slices(matrix, num_warps))
    run = (slice_of * WARP + lane_of) // banks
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


def _places(matrix: RowBlocks, slices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's slice, and its first lane there."""
    pairs = np.arange(len(matrix.rows))
    slice_of = np.searchsorted(slices[:, 0], pairs, "right") - 1
    return slice_of, (pairs - slices[slice_of, 0]) * slices[slice_of, 1]


def _seats(matrix: RowBlocks, slices: np.ndarray, banks: int) -> np.ndarray:
    """Whose place each pair takes, among those of like slices, to spread their accesses over the banks."""
    count = len(matrix.rows)
    reads, seats = np.zeros((count, banks), int), np.empty(count, int)
    np.add.at(reads, (np.repeat(np.arange(count), np.diff(matrix.offsets)), matrix.columns % banks), 1)
    writes = (matrix.rows[:, :, None] % banks == np.arange(banks)).reshape(count, -1)
    kinds = slices[np.diff(slices[:, 1:], axis=0, prepend=0).any(axis=1)]
    for (first, lanes, steps), end in zip(kinds.tolist(), [*kinds[1:, 0], count], strict=True):
        # Uneven reads matter less in a long slice, whose turns have more room to part them.
        loads = np.hstack([round(14 / steps**0.25) * reads[first:end], 10 * writes[first:end]])
        seats[first + even_groups(loads, max(1, banks // lanes))] = np.arange(first, end)
    return seats

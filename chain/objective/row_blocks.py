"""A sparse matrix as blocks of rows that share their gathers.

In an n-gram graph the states (b, c, d), for all d, are entered from much the same states (a, b, c). So rows
of W, and of its transpose, fall into families with nearly the same columns. A block lists the union of its
rows' columns, with a weight for each row, which is zero where the row lacks the column. One gather then
serves all.
"""

from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.den_graph import FactoredGraph
from cudamatrix.jit import jit

MAX_SHARERS = 1024  # a column in more rows than this says little, and searching it would take quadratic time
_ROUNDS = 4


class RowBlocks(NamedTuple):
    """Block b owns the entries `offsets[b]` to `offsets[b + 1]`. Longer blocks come first."""

    rows: np.ndarray  # int32 [B, R]; the matrix's size stands for no row
    offsets: np.ndarray  # int32 [B + 1]
    columns: np.ndarray  # int32 [E]
    weights: np.ndarray  # float32 [E, R]


class BlockedGraph(NamedTuple):
    """A factored graph, numbered so that block b of W is the states from b * R."""

    forward: RowBlocks  # W
    backward: RowBlocks  # its transpose
    pdfs: np.ndarray  # int32 [S, 2]: entry, self-loop
    weights: np.ndarray  # float32 [S, 4]: loop weight, initial, W initial, unused


def blocked_graph(graph: FactoredGraph, block_rows: int) -> BlockedGraph:
    forward = row_blocks(graph.dest, graph.source, graph.weight, graph.num_states, block_rows)
    order = forward.rows.ravel()
    graph, size = graph.reordered(order), len(order)
    forward = forward._replace(
        rows=np.arange(size, dtype=np.int32).reshape(forward.rows.shape),
        columns=np.argsort(order).astype(np.int32)[forward.columns],
    )
    return BlockedGraph(
        forward,
        row_blocks(graph.source, graph.dest, graph.weight, size, block_rows),
        np.stack([graph.entry_pdf, graph.loop_pdf], axis=1),
        np.stack(
            [graph.loop_weight, graph.initial, graph.entering, np.zeros(size)], axis=1, dtype=np.float32
        ),
    )


def row_blocks(
    row: np.ndarray, column: np.ndarray, weight: np.ndarray, size: int, block_rows: int
) -> RowBlocks:
    """The matrix of `size` rows with the given elements; repeated ones are summed."""
    rows = choose_blocks(row, column, size, block_rows)
    place, width = np.argsort(rows.ravel())[row], int(column.max(initial=0)) + 1
    entries, entry = np.unique(place // block_rows * width + column, return_inverse=True)
    weights = np.bincount(entry * block_rows + place % block_rows, weight, len(entries) * block_rows)
    lengths = np.bincount(entries // width, minlength=len(rows))
    order = np.argsort(-lengths, kind="stable")
    moved = np.argsort(np.argsort(order)[entries // width], kind="stable")
    return RowBlocks(
        rows[order],
        offsets_of(lengths[order]).astype(np.int32),
        (entries % width).astype(np.int32)[moved],
        weights.astype(np.float32).reshape(-1, block_rows)[moved],
    )


def choose_blocks(row: np.ndarray, column: np.ndarray, size: int, block_rows: int) -> np.ndarray:
    """`RowBlocks.rows`, in no order, for a matrix of `size` rows with elements at those places."""
    by_row = offsets_of(np.bincount(row, minlength=size + 1))
    by_column, seeds = offsets_of(np.bincount(column)), np.argsort(-np.diff(by_row[:-1]), kind="stable")
    lists = by_row, _grouped(column, row, by_row), by_column, _grouped(row, column, by_column)
    rows = np.full((-(-size // block_rows), block_rows), size, np.int32)
    _choose_blocks(*lists, seeds, rows)
    if block_rows == 2:
        _swap_partners(*lists, rows.ravel())
    return rows


def deal(costs: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Each piece of work's warp, given their `loads`. The costliest first, each goes to the least loaded."""
    loads, warps = loads.copy(), np.zeros(len(costs), np.int64)
    for index in np.argsort(-costs, kind="stable"):
        warps[index] = warp = np.argmin(loads)
        loads[warp] += costs[index]
    return warps


@jit()
def _grouped(values: np.ndarray, keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`values` in the order of their keys, given where each key's run starts."""
    grouped, cursor = values.copy(), offsets.copy()
    for i in range(len(keys)):
        grouped[cursor[keys[i]]] = values[i]
        cursor[keys[i]] += 1
    return grouped


@jit()
def _choose_blocks(
    by_row: np.ndarray,
    columns: np.ndarray,
    by_column: np.ndarray,
    sharers: np.ndarray,
    seeds: np.ndarray,
    blocks: np.ndarray,
) -> None:
    """Start a block with the longest free row, then keep adding the row that best fits its columns."""
    size, seed = len(seeds), 0
    taken, shared = np.zeros(size, np.int64), np.zeros(size, np.int64)
    candidates, column_used_by = np.zeros(size, np.int64), np.zeros(len(by_column), np.int64)
    for block in range(len(blocks)):
        count = 0
        for place in range(min(blocks.shape[1], size - block * blocks.shape[1])):
            while taken[seeds[seed]]:
                seed += 1
            best, best_fit = seeds[seed], -(1 << 62)
            for row in candidates[:count]:
                # Thrice the shared columns, less the new ones.
                fit = 4 * shared[row] - (by_row[row + 1] - by_row[row])
                if not taken[row] and fit > best_fit:
                    best, best_fit = row, fit
            blocks[block, place], taken[best] = best, 1
            for column in columns[by_row[best] : by_row[best + 1]]:
                if (
                    column_used_by[column] <= block
                    and by_column[column + 1] - by_column[column] <= MAX_SHARERS
                ):
                    column_used_by[column] = block + 1
                    for row in sharers[by_column[column] : by_column[column + 1]]:
                        if shared[row] == 0:
                            candidates[count] = row
                            count += 1
                        shared[row] += 1
        for row in candidates[:count]:
            shared[row] = 0


@jit()
def _swap_partners(
    by_row: np.ndarray, columns: np.ndarray, by_column: np.ndarray, sharers: np.ndarray, rows: np.ndarray
) -> None:
    """Let pairs of `rows` trade a row wherever their entries get fewer, as `arc_stream` pads them."""
    place, costs = np.zeros(len(by_row), np.int64), np.zeros(len(rows), np.int64)
    shared, seen = np.zeros((2, len(by_row)), np.int64), np.zeros(2 * len(by_row), np.uint32)
    for first in range(len(rows)):
        place[rows[first]] = first
    for turn in range(_ROUNDS * len(rows)):
        here, count = turn % len(rows), np.uint32(0)
        for side in range(2):
            for column in columns[by_row[rows[here ^ side]] : by_row[rows[here ^ side] + 1]]:
                if by_column[column + 1] - by_column[column] <= MAX_SHARERS:
                    for row in sharers[by_column[column] : by_column[column + 1]]:
                        seen[count] = row  # with no branch, which would often be mispredicted
                        count = np.uint32(count + (shared[side, np.uint32(row)] == 0))
                        shared[side, np.uint32(row)] += 1

        def cost(side: int, row: int, here: int) -> int:
            own = rows[here ^ side]
            return by_row[own + 1] - by_row[own] + by_row[row + 1] - by_row[row] - shared[side, row] | 1

        costs[here] = costs[here ^ 1] = cost(0, rows[here ^ 1], here)
        best, most = -1, -1
        for row in seen[:count]:
            there = int(place[row])
            gain = costs[here] + costs[there] - cost(0, row, here) - cost(1, rows[there ^ 1], here)
            if gain > most and there // 2 != here // 2:
                best, most = there, gain
        if best >= 0:
            costs[here] = costs[here ^ 1] = cost(0, rows[best], here)
            costs[best] = costs[best ^ 1] = cost(1, rows[best ^ 1], here)
            rows[here ^ 1], rows[best] = rows[best], rows[here ^ 1]
            place[rows[here ^ 1]], place[rows[best]] = here ^ 1, best
        for row in seen[:count]:
            shared[0, row] = shared[1, row] = 0

"""A blocked matrix as one list of records for each warp, for kernels/den_tiled.cu.

A record has ROWS heads of two numbers, and ROWS words for each. A block is some records whose heads say where
its columns lie and whose words are their weights. Then one closes it: its heads say where the rows lie, with
the first number inverted, and its words are their `Row`s.

Blocks that share columns are put side by side, and that order is cut into parts of equal cost, one for each
thread block. Its warps first share each long block of their part. The others are dealt out whole.
"""

from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.row_blocks import RowBlocks, choose_blocks, deal

ROWS = 8
ALONE, TAKES_SHARES, GIVES_SHARE = range(3)
_CLOSING_COST, _LONG = 2, 18  # in records of entries
_NEIGHBOURS = 128  # blocks are grouped by so many


class Records(NamedTuple):
    offsets: np.ndarray  # int32 [parts * warps + 1]
    heads: np.ndarray  # int32 [records + 1, ROWS, 2]; the last is fetched but not used
    bodies: np.ndarray  # int32 [records + 1, ROWS, ROWS]


class Rows(NamedTuple):
    """What the kernels need of each row of a matrix, and last of no row."""

    heads: np.ndarray  # int32 [S + 1, 2]
    pdfs: np.ndarray  # int32 [S + 1, 2]: entry, self-loop
    weights: np.ndarray  # float32 [S + 1, 3]: loop weight, initial, W initial


def block_records(matrix: RowBlocks, column_heads: np.ndarray, rows: Rows, parts: int, warps: int) -> Records:
    lengths = -(-np.diff(matrix.offsets) // ROWS)
    starts, is_long = offsets_of(lengths + 1), lengths > _LONG
    heads, bodies = _by_block(matrix, column_heads, rows, starts, np.where(is_long, TAKES_SHARES, ALONE))
    costs = np.where(is_long, lengths + warps * (_CLOSING_COST + 1), lengths + _CLOSING_COST)
    order = _by_columns(matrix)
    cuts = np.searchsorted(np.cumsum(costs[order]), np.arange(1, parts) * costs.sum() / parts)
    lists: list[np.ndarray] = []
    for blocks in np.split(order, cuts):
        runs: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in range(warps)]
        for block in blocks[is_long[blocks]]:
            closer = starts[block + 1] - 1
            for warp, run in enumerate(runs):
                share = np.arange(starts[block] + warp, closer, warps)
                run.append(np.append(share, closer if warp == warps - 1 else -1))
        short = blocks[~is_long[blocks]]
        for block, warp in zip(short, deal(costs[short], np.zeros(warps, np.int64)), strict=True):
            runs[warp].append(np.arange(starts[block], starts[block + 1]))
        lists += map(np.concatenate, runs)
    chosen = np.concatenate([*lists, [-1]])
    return Records(offsets_of(np.array([*map(len, lists)])).astype(np.int32), heads[chosen], bodies[chosen])


def _by_columns(matrix: RowBlocks) -> np.ndarray:
    """An order of the blocks in which neighbours share columns."""
    count = len(matrix.rows)
    owners = np.repeat(np.arange(count, dtype=np.int32), np.diff(matrix.offsets))
    groups = choose_blocks(owners, matrix.columns, count, _NEIGHBOURS).ravel()
    return groups[groups < count]


def _by_block(
    matrix: RowBlocks, column_heads: np.ndarray, rows: Rows, starts: np.ndarray, roles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each block's records from its start, and last the one that closes a share of a long block."""
    sizes, closers, count = np.diff(matrix.offsets), starts[1:] - 1, starts[-1] + 1
    heads, bodies = np.full((count, ROWS, 2), -1, np.int32), np.zeros((count, ROWS, ROWS), np.int32)
    # Rows that share an entry pdf go side by side.
    order = np.argsort(rows.pdfs[matrix.rows, 0], axis=1, kind="stable")
    closed = np.take_along_axis(matrix.rows, order, axis=1)
    weights = np.take_along_axis(matrix.weights, order.repeat(sizes, axis=0), axis=1)
    places = np.arange(len(weights)) + (starts[:-1] * ROWS - matrix.offsets[:-1]).repeat(sizes)
    heads.reshape(-1, 2)[places] = column_heads[matrix.columns]
    bodies.reshape(-1, ROWS)[places] = weights.view(np.int32)
    heads = np.where(heads < 0, heads[:, :1], heads)  # entries that only pad repeat a column

    heads[closers], pdfs = rows.heads[closed] ^ [-1, 0], rows.pdfs[closed]
    bodies[closers, :, :2], bodies[closers, :, 4:7] = pdfs, rows.weights[closed].view(np.int32)
    bodies[closers, :, 2] = np.diff(pdfs[:, :, 0], append=-1) != 0
    bodies[closers, 0, 3], bodies[-1, 0, 3] = roles, GIVES_SHARE
    return heads, bodies

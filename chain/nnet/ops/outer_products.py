"""All of a step's products that sum over its frames, A' B. On Hopper they are one launch.

One such product has too few tiles to fill a card, unless they are so small that fetching bounds them. Those
of all layers together fill it with large tiles. Long tiles are cut into runs of rows and go first, so that
the multiprocessors finish together.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import FLOAT32, VECTOR, Buffer, View, padded
from chain.nnet.executor import KERNELS, Executor, Launch, Op, address, in_turn, upload_records
from chain.nnet.ops.basic import Copies, Copy, Product, Together, suits_tensor_cores
from cudamatrix.boxes import BOX, TENSOR_MAP, most_boxes, shared_bytes, tensor_map
from cudamatrix.device import Array
from cudamatrix.kernel import ceil_div, load_kernel
from cudamatrix.matrix import CuMatrix

# As in kernels/outer_products.cu
_THREADS, _HEIGHT, _MAX_BOXES = 384, 4 * BOX, 5
_TILE = np.dtype([("pointers", "u8", 5), ("steps", "i4", 5), ("place", "i4", 3), ("sizes", "i4", 6)])
_ROWS_TO_START = 400  # what a tile costs besides its rows, and again if it has partials
_MOST_PADDING = 0.01  # of all the work, for one width


class _Tile(NamedTuple):
    """`maps` are the places of A and B in a list."""

    maps: tuple[int, int]
    c: int
    c_steps: tuple[int, ...]  # and the periods and the jump
    first_cols: tuple[int, int]
    rows: int
    a_cols: int
    b_cols: int
    width: int

    @property
    def row_cost(self) -> float:
        return max(self.width, 6)  # below that, fetching A takes longer

    def runs(self, most_cost: float) -> range:
        """Their first rows."""
        count = ceil_div(int(self.rows * self.row_cost), int(most_cost) + 1)
        return range(0, self.rows, padded(ceil_div(self.rows, count), BOX))


class Stack(NamedTuple):
    """a' b, whose rows go to these evenly spaced `parts`. Each takes an equal share, less its padding."""

    parts: Sequence[Array]
    a: View | Array
    b: View | Array


@dataclass(eq=False)
class OuterProducts(Op):
    """`products` are independent, and have float32 targets. Those that are not plain a' b go to BLAS."""

    products: Sequence[Product | Stack]

    def bind(self, executor: Executor) -> Launch:
        tiles, others, copies = [], [], list[Copy]()
        factors: list[CuMatrix] = []
        for given in self.products:
            a, b = map(executor.matrix, (given.a, given.b))
            is_own = executor.device.has_boxes and all(map(suits_tensor_cores, (a, b)))
            if is_own and isinstance(given, Stack) and sum(map(len, given.parts)) == a.num_cols:
                tiles += _tiles([*map(CuMatrix, given.parts)], a, b, factors)
                continue
            product = _as_one(given, a.num_cols, copies) if isinstance(given, Stack) else given
            if is_own and product.transpose_a and not product.transpose_b:
                tiles += _tiles([executor.matrix(product.target)], a, b, factors)
            else:
                others.append(product)
        own = [_launch(executor, tiles, factors)] if tiles else []
        return in_turn(*own, Together(others).bind(executor), Copies(copies).bind(executor))


def _as_one(stack: Stack, rows: int, copies: list[Copy]) -> Product:
    """The product of that many rows. `copies` gets those that then bring them to the parts."""
    whole, share = stack.parts[0], rows // len(stack.parts)
    if len(whole) < rows:
        whole = Buffer(rows, whole.shape[1], FLOAT32).whole
        copies += [Copy(part, whole.row_range(k * share, len(part))) for k, part in enumerate(stack.parts)]
    return Product(whole, stack.a, stack.b, transpose_a=True)


def _tiles(parts: list[CuMatrix], a: CuMatrix, b: CuMatrix, factors: list[CuMatrix]) -> list[_Tile]:
    """Of C or of its transpose, so that the wider operand is the one that is read only once."""
    c, order = parts[0], 1 if a.num_cols >= b.num_cols else -1
    jump = (address(parts[:2][-1]) - address(c)) // 4
    (a, b), steps = (a, b)[::order], (*(c.stride, 1)[::order], *c.shape[::order], jump)
    factors += a, b
    boxes = max(1, ceil_div(b.num_cols - VECTOR, BOX))
    span = BOX * ceil_div(boxes, ceil_div(boxes, _MAX_BOXES))
    starts = range(0, boxes * BOX, span)
    return [
        _Tile(
            (len(factors) - 2, len(factors) - 1),
            address(c),
            steps,
            (i, j),
            a.num_rows,
            min(_HEIGHT, a.num_cols - i),
            end - j,
            2 * (span // BOX) + (end - j > span),
        )
        for j, end in zip(starts, [*starts[1:], b.num_cols], strict=True)
        for i in range(0, a.num_cols, _HEIGHT)
    ]


def _launch(executor: Executor, tiles: list[_Tile], factors: list[CuMatrix]) -> Launch:
    tiles = _with_few_widths(tiles)
    device, widths = executor.device, {tile.width for tile in tiles}
    most_cost = _best_cut(tiles, ceil_div(device.num_multiprocessors, 2))
    maps = upload_records(device, np.concatenate([*map(tensor_map, factors)]))
    arrivals, records = device.zeros((len(tiles), 2), np.uint32), []
    for index, tile in enumerate(tiles):
        runs, cols = tile.runs(most_cost), tile.width // 2 * BOX + VECTOR
        partials = executor.allocate(len(runs) * _HEIGHT * cols).data.ptr if len(runs) > 1 else 0
        a, b = (maps.data.ptr + TENSOR_MAP.itemsize * number for number in tile.maps)
        for run, row in enumerate(runs):
            sizes = min(runs.step, tile.rows - row), tile.a_cols, tile.b_cols, tile.width, run, len(runs)
            pointers = a, b, tile.c, partials, arrivals.data.ptr + 8 * index
            record = pointers, tile.c_steps, (row, *tile.first_cols), sizes
            # Tiles that read the same rows stay together, and share them in the cache.
            records.append((-runs.step * tile.row_cost, b, row, record))
    table = upload_records(device, np.array([record for *_, record in sorted(records)], _TILE))
    defines = {"WIDTHS": sum(1 << width for width in widths), "WIDEST": max(widths)}
    boxes = most_boxes(device)
    kernel = load_kernel(KERNELS / "outer_products.cu", "outer_products", MOST_BOXES=boxes, **defines)

    def launch(_keep_alive: object = (arrivals, maps)) -> None:
        kernel(2 * len(records), _THREADS, table, shared_bytes=shared_bytes(boxes))

    return launch


def _with_few_widths(tiles: list[_Tile]) -> list[_Tile]:
    """Each width takes a second to compile, so it gives way to the next larger where that costs little."""
    rows = Counter[int]()
    for tile in tiles:
        rows[tile.width] += tile.rows
    kept, total = [max(rows)], sum(width * count for width, count in rows.items())
    for width in sorted(rows, reverse=True):
        if (kept[-1] - width) * rows[width] > _MOST_PADDING * total:
            kept.append(width)
    return [tile._replace(width=min(width for width in kept if width >= tile.width)) for tile in tiles]


def _best_cut(tiles: list[_Tile], workers: int) -> float:
    """The largest cost of a run with which the last worker finishes soonest."""

    def finish(most_cost: float) -> float:
        costs, loads = [], [0.0] * workers
        for tile in tiles:
            runs = tile.runs(most_cost)
            costs += [(runs.step + _ROWS_TO_START * min(len(runs), 2)) * tile.row_cost] * len(runs)
        for cost in sorted(costs, reverse=True):
            heapq.heapreplace(loads, loads[0] + cost)
        return max(loads)

    share = sum(tile.rows * tile.row_cost for tile in tiles) / workers
    return min((max(share * part, 4 * _ROWS_TO_START) for part in (1, 0.7, 0.5, 0.35, 0.25)), key=finish)

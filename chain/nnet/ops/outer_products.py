"""All of a step's products that sum over its frames, A' B, in one launch.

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

from chain.nnet.buffers import VECTOR, padded
from chain.nnet.executor import KERNELS, Executor, Launch, Op, address, in_turn, upload_records
from chain.nnet.ops.basic import Product, Together, suits_tensor_cores
from cudamatrix.kernel import ceil_div, load_kernel
from cudamatrix.matrix import CuMatrix

# As in kernels/outer_products.cu. A width counts columns in 32s.
_THREADS, _STAGES, _HEIGHT, _MAX_WIDTH = 256, 3, 128, 11
_TILE = np.dtype([("pointers", "u8", 5), ("strides", "i4", 4), ("sizes", "i4", 6)])
_ROWS_TO_START = 300  # what a tile costs besides its rows, and again if it has partials


class _Tile(NamedTuple):
    pointers: tuple[int, int, int]
    strides: tuple[int, int, int, int]
    rows: int
    a_cols: int
    b_cols: int
    width: int

    @property
    def row_cost(self) -> float:
        return self.width + 2  # fetching A is about two widths' work

    def runs(self, most_cost: float) -> range:
        """Their first rows."""
        count = ceil_div(int(self.rows * self.row_cost), int(most_cost) + 1)
        return range(0, self.rows, padded(ceil_div(self.rows, count), 64))


@dataclass(eq=False)
class OuterProducts(Op):
    """`products` are independent, and have float32 targets. Those that are not plain a' b go to BLAS."""

    products: Sequence[Product]

    def bind(self, executor: Executor) -> Launch:
        tiles, others = [], []
        for product in self.products:
            c, a, b = map(executor.matrix, (product.target, product.a, product.b))
            if product.transpose_a and not product.transpose_b and all(map(suits_tensor_cores, (a, b))):
                tiles += _tiles(c, a, b)
            else:
                others.append(product)
        return in_turn(*([_launch(executor, tiles)] if tiles else []), Together(others).bind(executor))


def _tiles(c: CuMatrix, a: CuMatrix, b: CuMatrix) -> list[_Tile]:
    """Of C or of its transpose, so that the wider operand is the one that is read only once."""
    a, b, steps = (a, b, (c.stride, 1)) if a.num_cols >= b.num_cols else (b, a, (1, c.stride))
    width = ceil_div(b.num_cols, 32 * ceil_div(b.num_cols, 32 * _MAX_WIDTH))
    return [
        _Tile(
            (address(a) + 2 * i, address(b) + 2 * j, address(c) + 4 * (i * steps[0] + j * steps[1])),
            (a.stride, b.stride, *steps),
            a.num_rows,
            min(_HEIGHT, a.num_cols - i),
            min(32 * width, b.num_cols - j),
            width,
        )
        for j in range(0, b.num_cols, 32 * width)
        for i in range(0, a.num_cols, _HEIGHT)
    ]


def _launch(executor: Executor, tiles: list[_Tile]) -> Launch:
    tiles = _with_few_widths(tiles)
    device, widths = executor.device, {tile.width for tile in tiles}
    step_bytes = 2 * 16 * _STAGES * (_HEIGHT + 32 * max(widths) + 2 * VECTOR)
    blocks = 2 if max(widths) <= 3 else 1
    steps = max(1, min(4, (device.shared_memory_per_block // blocks - 1024) // step_bytes))
    most_cost = _best_cut(tiles, blocks * device.num_multiprocessors)

    arrivals, records = device.zeros(len(tiles), np.uint32), []
    for index, tile in enumerate(tiles):
        runs, (a, b, c) = tile.runs(most_cost), tile.pointers
        partials = executor.allocate(len(runs) * _HEIGHT * 32 * tile.width).data.ptr if len(runs) > 1 else 0
        for run, row in enumerate(runs):
            starts = a + 2 * row * tile.strides[0], b + 2 * row * tile.strides[1]
            rows = min(runs.step, tile.rows - row)
            sizes = rows, tile.a_cols, tile.b_cols, tile.width, run, len(runs)
            record = (*starts, c, partials, arrivals.data.ptr + 4 * index), tile.strides, sizes
            # Tiles that read the same rows stay together, and share them in the cache.
            records.append((-runs.step * tile.row_cost, starts[1], record))
    table = upload_records(device, np.array([record for *_, record in sorted(records)], _TILE))
    defines = {"WIDTHS": sum(1 << width for width in widths), "WIDEST": max(widths)}
    kernel = load_kernel(
        KERNELS / "outer_products.cu", "outer_products", STEPS=steps, BLOCKS=blocks, **defines
    )

    def launch(_keep_alive: object = arrivals) -> None:
        kernel(len(records), _THREADS, table, shared_bytes=steps * step_bytes)

    return launch


def _with_few_widths(tiles: list[_Tile]) -> list[_Tile]:
    """Each width takes a second to compile, so those of few tiles give way to the next larger."""
    counts = Counter(tile.width for tile in tiles)
    kept = [width for width, count in counts.items() if 8 * count > len(tiles) or width == max(counts)]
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

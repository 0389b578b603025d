"""G -> (I - W_out' W_out) G (I - W_in' W_in) for all layers, by kernels/precondition.cu or else by BLAS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import padded
from chain.nnet.executor import KERNELS, NUM_SIDE_STREAMS, Executor, Launch, Op, upload_records
from chain.nnet.ops.basic import Product
from chain.nnet.parameters import Group
from cudamatrix.device import Array, Device
from cudamatrix.kernel import ceil_div, load_kernel

# As in the kernel
_THREADS, _VECTORS, _DEPTH, _RANK, _SHARED_BYTES = 128, 64, 32, 80, 3 * (64 + 80) * 40 * 4
_PROJECT, _SUBTRACT = 1, 2
_JOB = np.dtype([("pointers", "u8", 3), ("sizes", "i4", 10)])
_PART_LENGTH, _MOST_PARTS = 384, 8

_Jobs = list[tuple[tuple[int, ...], tuple[int, ...]]]


@dataclass(eq=False)
class Precondition(Op):
    groups: Sequence[Group]

    def bind(self, executor: Executor) -> Launch:
        if not (executor.tf32 and self.groups):
            return executor.bind(self._products(executor.device))
        device, kept = executor.device, list[Array]()
        layers = [_turns(device, sides, kept) for group in self.groups for sides in _sides(group)]
        # The nth launch does the nth turn of each layer, the longest jobs first.
        turns = [[job for jobs in turn for job in jobs] for turn in zip_longest(*layers, fillvalue=[])]
        tables = [
            np.array(sorted(jobs, key=lambda job: -job[1][3] * (_VECTORS + job[1][4])), _JOB)
            for jobs in turns
        ]
        launches = [(len(table), upload_records(device, table)) for table in tables]
        kernel = load_kernel(KERNELS / "precondition.cu", "precondition")

        def launch(_keep_alive: object = kept) -> None:
            for blocks, table in launches:
                kernel(blocks, _THREADS, table, shared_bytes=_SHARED_BYTES)

        return launch

    def _products(self, device: Device) -> Iterator[Op]:
        """A group at a time, largest first."""
        for index, group in enumerate(sorted(self.groups, key=lambda group: -group.weights.size)):
            shape, layers, stream = group.shape, len(group.names), index % NUM_SIDE_STREAMS
            gradient, inward = group.gradient, group.directions_in
            outward = group.directions_out[:, :, : shape.rows]
            right = device.empty((layers, shape.rows, shape.rank_in))
            left = device.empty((layers, shape.rank_out, shape.stride))
            yield Product(right, gradient, inward, transpose_b=True, stream=stream)
            yield Product(gradient, right, inward, alpha=-1, beta=1, stream=stream)
            yield Product(left, outward, gradient, stream=stream)
            yield Product(gradient, outward, left, transpose_a=True, alpha=-1, beta=1, stream=stream)


class _Side(NamedTuple):
    gradient: Array
    directions: Array
    by_rows: bool


def _sides(group: Group) -> Iterator[list[_Side]]:
    """Those of each layer. Directions are orthogonal, so many can be taken out a few at a time."""
    assert group.gradient is not None
    for gradient, *pair in zip(group.gradient, group.directions_out, group.directions_in, strict=True):
        sides = [
            _Side(gradient, directions[first : first + _RANK], bool(by_rows))
            for by_rows, directions in enumerate(pair)
            for first in range(0, len(directions), _RANK)
        ]
        yield sorted(sides, key=lambda side: -side.gradient.shape[side.by_rows])


def _turns(device: Device, sides: list[_Side], kept: list[Array]) -> list[_Jobs]:
    """A layer's jobs, for one launch after another. The memory that they need goes into `kept`."""
    turns = []
    for gradient, directions, by_rows in sides:
        (rank, width), (rows, cols) = directions.shape, gradient.shape
        vectors, length, across, along = (rows, cols, cols, 1) if by_rows else (cols, rows, 1, cols)
        parts = min(ceil_div(length, _PART_LENGTH), _MOST_PARTS)
        starts = range(0, length, padded(ceil_div(length, parts), _DEPTH))
        firsts, is_cut = range(0, vectors, _VECTORS), len(starts) > 1
        kept.append(sums := device.empty((len(firsts), is_cut * len(starts) * _VECTORS * _RANK)))
        for sweeps in (_PROJECT, _SUBTRACT) if is_cut else (_PROJECT | _SUBTRACT,):
            turns.append(jobs := _Jobs())
            for (block, first), (part, start) in product(enumerate(firsts), enumerate(starts)):
                pointers = (
                    gradient.data.ptr + 4 * (first * across + start * along),
                    directions.data.ptr + 4 * start,
                    sums.data.ptr + 4 * block * sums.shape[1],
                )
                sizes = cols, width, vectors - first, min(starts.step, length - start), rank, by_rows
                jobs.append((pointers, (*sizes, sweeps, part, len(starts), 0)))
    return turns

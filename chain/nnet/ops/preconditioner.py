"""The natural gradient's scales and refresh. `chain.nnet.natural_gradient` has the formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import isqrt
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import View
from chain.nnet.executor import KERNELS, Executor, Launch, Op, in_turn, upload_records
from chain.nnet.ops.basic import BLOCK, block_record
from cudamatrix.device import Array, Device
from cudamatrix.kernel import ceil_div, load_kernel

# Neither d nor rho falls below EPSILON, or below DELTA times the largest eigenvalue.
EPSILON, DELTA = 1e-10, 5e-4
ENERGY_PARTS = 128
ROWS, ENERGY, GAMMA, TRACE = range(SUMMARY_SIZE := 4)

_SOURCE = KERNELS / "natural_gradient.cu"
_SIDE = np.dtype([("pointers", "u8", 7), ("sizes", "i4", 4), ("settings", "f8", 3)])
_TERM = np.dtype([("block", BLOCK), ("weights", "u8")])
_ENERGY = np.dtype([("pointers", "u8", 2), ("sizes", "i4", 4)])
_GRAM_TILE = 8


@dataclass(frozen=True, eq=False)
class Side:
    """One preconditioner. Its arrays are on the device, and zero in the rows and columns that only pad."""

    index: int
    dim: int
    rank: int
    alpha: float
    update_period: int
    num_samples_history: float
    num_minibatches_history: float
    directions: Array  # W
    correlation: Array  # J
    weights: Array  # 2 - e
    spectrum: Array  # d, then rho
    summary: Array  # of the latest minibatch
    energies: Array  # partial sums of |X|^2, and of what preconditioning removes from it

    def shrinkage(self, d: np.ndarray, rho: float) -> np.ndarray:
        """e"""
        return d / (d + (1 + self.alpha) * rho + self.alpha * d.sum() / self.dim)


class Samples(NamedTuple):
    """A side's minibatch: matrices whose squares add up to |X|^2, and H."""

    side: Side
    values: Sequence[View | Array]
    projection: View


@dataclass(eq=False)
class MeasureEnergies(Op):
    samples: Sequence[Samples]

    def bind(self, executor: Executor) -> Launch:
        if executor.device.is_gpu:
            return self._on_gpu(executor)
        bound = [(side, [*map(executor.array, x)], executor.array(h)) for side, x, h in self.samples]

        def run() -> None:
            for side, values, h in bound:
                side.summary[ROWS] = len(h)
                side.energies[0, 0] = sum(np.vecdot(x, x).sum(dtype=np.float64) for x in values)
                side.energies[1, 0] = np.vecdot(h * side.weights, h).sum(dtype=np.float64)

        return run

    def _on_gpu(self, executor: Executor) -> Launch:
        terms: list[tuple[tuple[int, ...], int]] = []
        energies = []
        for side, values, h in self.samples:
            for parts, views, weights in (
                (side.energies[0], values, 0),
                (side.energies[1], [h], side.weights.data.ptr),
            ):
                pointers = parts.data.ptr, side.summary[ROWS:].data.ptr
                energies.append((pointers, (h.rows, len(terms), len(terms) + len(views), 0)))
                terms += [(block_record(executor.matrix(view)), weights) for view in views]
        tables = [
            upload_records(executor.device, np.array(*table))
            for table in ((energies, _ENERGY), (terms, _TERM))
        ]
        return partial(load_kernel(_SOURCE, "measure_energies"), (ENERGY_PARTS, len(energies)), 256, *tables)


@dataclass(eq=False)
class FindScales(Op):
    """Sets each side's ENERGY and GAMMA from its energies."""

    sides: Sequence[Side]

    def bind(self, executor: Executor) -> Launch:
        if executor.device.is_gpu and self.sides:
            table = _side_table(executor.device, self.sides, [0] * len(self.sides))
            return partial(load_kernel(_SOURCE, "find_scales"), len(self.sides), 32, table)
        return in_turn(*(partial(_find_scale, side) for side in self.sides))


@dataclass(eq=False)
class Refresh(Op):
    """Moves each side towards its minibatch, given J, if it is `due` and its rows are finite."""

    sides: Sequence[Side]
    due: Array

    def bind(self, executor: Executor) -> Launch:
        device, sides = executor.device, self.sides
        if not (device.is_gpu and sides):
            return in_turn(*(partial(_refresh, side, self.due) for side in sides))
        rank, dim = max(side.rank for side in sides), max(side.dim for side in sides)
        scratch = device.empty((len(sides), (2 * rank + 1) * rank), np.float64)
        args = _side_table(device, sides, [scratch[index].data.ptr for index in range(len(sides))]), self.due
        shared_rank = min(rank, isqrt((device.shared_memory_per_block - 1024) // 8))
        tiles, count = ceil_div(rank, _GRAM_TILE), len(sides)
        threads = min(512, 32 * ceil_div(rank, 8))

        def run(_keep_alive: Array = scratch) -> None:
            load_kernel(_SOURCE, "blend")((rank, count), 256, *args)
            load_kernel(_SOURCE, "form_gram")((tiles, tiles, count), (32, _GRAM_TILE), *args)
            load_kernel(_SOURCE, "diagonalize")(
                count, threads, *args, shared_rank, shared_bytes=8 * shared_rank**2
            )
            load_kernel(_SOURCE, "rotate")((ceil_div(dim, 256), tiles, count), 256, *args)

        return run


def _side_table(device: Device, sides: Sequence[Side], scratch: Sequence[int]) -> Array:
    records = []
    for side, gram in zip(sides, scratch, strict=True):
        arrays = side.directions, side.correlation, side.weights, side.spectrum, side.summary, side.energies
        sizes = side.dim, side.rank, side.directions.shape[1], 0
        settings = side.alpha, side.num_samples_history, side.num_minibatches_history
        records.append(([*(array.data.ptr for array in arrays), gram], sizes, settings))
    return upload_records(device, np.array(records, _SIDE))


def _find_scale(side: Side) -> None:
    total, removed = side.energies[:, 0].tolist()
    least_kept = float(side.weights.min()) - 1  # bounds what cancellation can do
    side.summary[ENERGY] = total
    side.summary[GAMMA] = (total / max(total - removed, total * least_kept**2)) ** 0.5 if total > 0 else 1


def _refresh(side: Side, due: np.ndarray) -> None:
    rows, energy = side.summary[ROWS], side.summary[ENERGY]
    if not (due[side.index] and np.isfinite(energy)):
        return
    if side.num_minibatches_history > 0:
        eta = 1 / side.num_minibatches_history
    else:
        eta = min(0.9, 1 - np.exp(-rows / side.num_samples_history))
    w, j = side.directions[: side.rank], side.correlation[: side.rank]
    d, rho = side.spectrum[:-1], side.spectrum[-1]
    trace = eta / rows * energy + (1 - eta) * (side.dim * rho + d.sum())
    y = (eta / rows * j + ((1 - eta) * (d + rho))[:, None] * w) / np.sqrt(side.shrinkage(d, rho))[:, None]
    squares, u = np.linalg.eigh(y @ y.T)
    singular = np.sqrt(np.maximum(squares, 1e-14 * squares[-1]))
    s = np.maximum(singular, (1 - eta) * rho)
    rest, floor = (trace - s.sum()) / (side.dim - side.rank), max(EPSILON, DELTA * s[-1])
    d[:] = np.maximum(s - rest, floor)
    side.spectrum[-1] = max(rest, floor)
    e = side.shrinkage(d, side.spectrum[-1])
    side.weights[: side.rank] = 2 - e
    w[:] = (u * (np.sqrt(e) / singular)).T @ y

"""The natural gradient's scales and refresh. `chain.nnet.natural_gradient` has the formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import VECTOR, View, padded
from chain.nnet.executor import KERNELS, Executor, Launch, Op, address, in_turn, upload_records
from chain.nnet.ops.basic import BLOCK, Product, Together, block_record, suits_tensor_cores
from cudamatrix.device import Array, Device
from cudamatrix.kernel import Kernel, ceil_div, load_kernel
from cudamatrix.threads import one_blas_thread

# Neither d nor rho falls below EPSILON, or below DELTA times the largest eigenvalue.
EPSILON, DELTA = 1e-10, 5e-4
ENERGY_PARTS = 128
ROWS, ENERGY, GAMMA, TRACE = range(SUMMARY_SIZE := 4)

_SOURCE = KERNELS / "natural_gradient.cu"
_SIDE = np.dtype([("pointers", "u8", 7), ("sizes", "i4", 4), ("settings", "f8", 3)])
_TERM = np.dtype([("block", BLOCK), ("weights", "u8"), ("parts", "i8")])
_ENERGY = np.dtype([("pointers", "u8", 2), ("sizes", "i4", 4)])
_PROJECTION = np.dtype([("pointers", "u8", 6), ("sizes", "i4", 6)])
_ELEMENTS_PER_PART = 1 << 15
_GRAM_TILE, _USUAL_RANK = 8, 80
_PROJECTED_ROWS, _PROJECT_SHARED_BYTES = 128, 3 * (128 + 80) * 72 * 2  # as in project.cu


class Kind(Enum):
    """What a side takes as its samples: the rows or columns of a convolution's gradient, or else frames."""

    GRADIENT, FRAMES = range(2)


@dataclass(frozen=True, eq=False)
class Side:
    """One preconditioner. Its arrays are on the device, and zero in the rows and columns that only pad."""

    index: int
    kind: Kind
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
    """A side's minibatch: matrices whose squares add up to |X|^2, and matrices that add up to H.

    With `factors`, which are X and W, H is one matrix and has yet to be computed.
    """

    side: Side
    values: Sequence[View | Array]
    projection: Sequence[View]
    factors: tuple[View | Array, Array] | None = None


@dataclass(eq=False)
class MeasureEnergies(Op):
    samples: Sequence[Samples]
    keeps_projections: bool = True  # those that it computes, which a refresh needs

    def bind(self, executor: Executor) -> Launch:
        in_one_pass, products, rest = [], [], []
        for samples in self.samples:
            if samples.factors:
                x = executor.matrix(samples.factors[0])
                if suits_tensor_cores(x) and x.num_cols % VECTOR == 0:
                    in_one_pass.append(samples)
                    continue
                products.append(Product(samples.projection[0], *samples.factors, transpose_b=True))
            rest.append(samples)
        measure = _measure_on_gpu if executor.device.is_gpu and rest else _measure_on_cpu
        project = [_project(executor, in_one_pass, self.keeps_projections)] if in_one_pass else []
        return in_turn(*project, Together(products).bind(executor), measure(executor, rest))


def _measure_on_cpu(executor: Executor, samples: list[Samples]) -> Launch:
    bound = [(side, [*map(executor.array, x)], [*map(executor.array, h)]) for side, x, h, _ in samples]

    def run() -> None:
        for side, values, parts in bound:
            h = sum(parts[1:], parts[0])
            side.summary[ROWS] = len(h)
            side.energies[0, 0] = sum(np.vecdot(x, x).sum(dtype=np.float64) for x in values)
            side.energies[1, 0] = np.vecdot(h * side.weights, h).sum(dtype=np.float64)

    return run


def _measure_on_gpu(executor: Executor, samples: list[Samples]) -> Launch:
    terms: list[tuple[tuple[int, ...], int, int]] = []
    energies, blocks = [], []
    for side, values, h, _ in samples:
        for row, (views, weights, parts) in enumerate([(values, 0, 1), (h, side.weights.data.ptr, len(h))]):
            pointers = side.energies[row].data.ptr, side.summary[ROWS:].data.ptr
            energies.append((pointers, (h[0].rows, len(terms), len(terms) + len(views), 0)))
            matrices = [*map(executor.matrix, views)]
            terms += [(block_record(matrix), weights, parts) for matrix in matrices]
            blocks.append(ceil_div(sum(matrix.array.size for matrix in matrices), _ELEMENTS_PER_PART))
    tables = _parts(blocks), np.array(energies, _ENERGY), np.array(terms, _TERM)
    arguments = (upload_records(executor.device, table) for table in tables)
    return partial(_kernel("measure_energies"), len(tables[0]), 256, *arguments)


def _project(executor: Executor, samples: list[Samples], keep: bool) -> Launch:
    records = []
    for side, _, projection, factors in samples:
        x, w, h = [*map(executor.matrix, (*(factors or ()), *projection))]
        own = (array.data.ptr for array in (side.weights, side.energies, side.summary[ROWS:]))
        records.append(
            (
                (address(x), address(w), address(h if keep else None), *own),
                (x.stride, w.stride, h.stride, *x.shape, h.num_cols),
            )
        )
    tiles = [ceil_div(h.rows, _PROJECTED_ROWS) for _, _, (h,), _ in samples]
    share = max(1, sum(tiles) // (8 * executor.device.num_multiprocessors))
    tables = _parts([ceil_div(count, share) for count in tiles]), np.array(records, _PROJECTION)
    arguments = (upload_records(executor.device, table) for table in tables)
    kernel = load_kernel(KERNELS / "project.cu", "project")
    return partial(kernel, len(tables[0]), 256, *arguments, shared_bytes=_PROJECT_SHARED_BYTES)


def _parts(wanted: list[int]) -> np.ndarray:
    """Each block's `Part`, given how many each job could use. The longest come first."""
    counts = {job: min(wanted[job], ENERGY_PARTS) for job in np.argsort(wanted, kind="stable")[::-1].tolist()}
    return np.array(
        [(job, index, count) for job, count in counts.items() for index in range(count)], np.int32
    )


@dataclass(eq=False)
class FindScales(Op):
    """Sets each side's ENERGY and GAMMA from its energies."""

    sides: Sequence[Side]

    def bind(self, executor: Executor) -> Launch:
        if executor.device.is_gpu and self.sides:
            table = _side_table(executor.device, self.sides, [0] * len(self.sides))
            return partial(_kernel("find_scales"), len(self.sides), 32, table)
        return in_turn(*(partial(_find_scale, side) for side in self.sides))


class Refresh(NamedTuple):
    """Moves each side towards its minibatch, given J, if it is due and its rows are finite.

    `solve` takes long on few multiprocessors, and leaves W alone, so the update can run meanwhile.
    """

    prepare: Launch
    solve: Launch
    install: Launch

    @classmethod
    def bind(cls, device: Device, sides: Sequence[Side], due: Array) -> Refresh:
        if not (device.is_gpu and sides):
            return cls(in_turn(), in_turn(), in_turn(*(partial(_refresh, side, due) for side in sides)))
        rank, dim = max(side.rank for side in sides), max(side.dim for side in sides)
        tiles, count = ceil_div(rank, _GRAM_TILE), len(sides)
        most = padded(max(rank, _USUAL_RANK), 16)
        scratch = device.empty((count, 2, most, most), np.float64)
        args = _side_table(device, sides, [scratch[index].data.ptr for index in range(count)]), due
        lanes = min(8, 1 << (2048 // most).bit_length() - 1)  # to a pair of columns
        defines, shared_bytes = {"MAX_RANK": most, "PAIR_LANES": lanes}, 8 * rank * most
        if shared_bytes + 32 * most + 1024 > device.shared_memory_per_block:
            defines["IN_GLOBAL_MEMORY"], shared_bytes = 1, 0
        diagonalize = load_kernel(_SOURCE, "diagonalize", **defines)

        def prepare(_keep_alive: Array = scratch) -> None:
            _kernel("blend")((tiles, count), 32 * _GRAM_TILE, *args)
            _kernel("form_gram")((tiles, tiles, count), 128, *args)

        solve = partial(diagonalize, count, padded(most // 2 * lanes, 32), *args, shared_bytes=shared_bytes)
        grid = ceil_div(dim, 4 * 128), tiles, count
        return cls(
            prepare, solve, partial(_kernel("rotate"), grid, 128, *args, shared_bytes=8 * _GRAM_TILE * rank)
        )


def _kernel(name: str) -> Kernel:
    return load_kernel(_SOURCE, name, MAX_RANK=_USUAL_RANK, PAIR_LANES=8)


def _side_table(device: Device, sides: Sequence[Side], scratch: Sequence[int]) -> Array:
    records = []
    for side, gram in zip(sides, scratch, strict=True):
        arrays = side.directions, side.correlation, side.weights, side.spectrum, side.summary, side.energies
        sizes = side.dim, side.rank, side.directions.shape[1], side.index
        settings = side.alpha, side.num_samples_history, side.num_minibatches_history
        records.append(([*(array.data.ptr for array in arrays), gram], sizes, settings))
    return upload_records(device, np.array(records, _SIDE))


def _find_scale(side: Side) -> None:
    total, removed = side.energies[:, 0].tolist()
    least_kept = float(side.weights.min()) - 1  # bounds what cancellation can do
    side.summary[ENERGY] = total
    side.summary[GAMMA] = (total / max(total - removed, total * least_kept**2)) ** 0.5 if total > 0 else 1


@one_blas_thread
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

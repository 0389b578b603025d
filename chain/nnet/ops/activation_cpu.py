"""The fused activation on the CPU. Sums are kept by frame, so they do not depend on the number of threads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from chain.nnet.executor import Executor, Launch, flat
from chain.nnet.ops.activation_operands import (
    INVERSE_VARIANCE,
    MEAN,
    MEAN_DERIV,
    REPAIR,
    SCALE,
    SLOPE,
    Operands,
)
from chain.nnet.ops.combine import ELEMENTS_PER_THREAD
from cudamatrix.jit import jit
from cudamatrix.kernel import ceil_div
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import parallel_for

Flat = tuple[np.ndarray, int]  # memory and row stride
Masking = tuple[np.ndarray, int, np.ndarray, int]  # memory, row stride, frame map and fold

_compiled = jit(fastmath={"reassoc", "contract"})


def forward(
    executor: Executor,
    operands: Operands,
    bypass: CuMatrix | None,
    bypass_frames: np.ndarray,
    bypass_scale: float,
) -> Launch:
    sums = executor.allocate((operands.num_frames, 3, operands.source.num_cols))
    gather = _over_frames(_gather_statistics, operands, sums)
    shortcut = flat(bypass), bypass_frames, np.float32(bypass_scale)
    activate = _over_frames(_activate, operands, _masking(operands), *shortcut, *_results(operands))

    def run() -> None:
        totals = np.zeros(sums.shape[1:])
        if operands.gathers_statistics:
            gather()
            sums.sum(axis=0, dtype=np.float64, out=totals)
        _set_coefficients(operands, *totals)
        activate()

    return run


def backward(executor: Executor, operands: Operands, deriv: CuMatrix) -> Launch:
    sums = executor.allocate((operands.num_frames, 2, operands.source.num_cols))
    gather = _over_frames(_gather_derivs, operands, _masking(operands), flat(deriv), sums)
    backpropagate = _over_frames(
        _backpropagate, operands, _masking(operands), flat(deriv), *_results(operands)
    )
    coefficients = operands.coefficients

    def run() -> None:
        if operands.uses_batch_statistics:
            gather()
            coefficients[[MEAN_DERIV, SLOPE]] = sums.sum(axis=0, dtype=np.float64) / deriv.num_rows
            coefficients[SLOPE] *= coefficients[INVERSE_VARIANCE]
        backpropagate()

    return run


def _over_frames(function: Callable[..., None], operands: Operands, *args: Any) -> Launch:
    common = flat(operands.source), operands.rows_per_frame, np.float32(operands.floor), operands.coefficients
    grain = ceil_div(ELEMENTS_PER_THREAD, operands.rows_per_frame * operands.source.num_cols)
    return partial(parallel_for, operands.num_frames, partial(function, *common, *args), grain=grain)


def _masking(operands: Operands) -> Masking:
    """Without a mask, every row reads the same row of ones."""
    if operands.mask is None:
        return np.ones(operands.source.num_cols, np.float32), 0, np.zeros(operands.num_frames, int), 1
    return *flat(operands.mask), operands.mask_frames, operands.fold


def _results(operands: Operands) -> tuple[Flat, np.ndarray]:
    norms = (
        np.empty((operands.num_frames, 2), np.float32)[:, :1]
        if operands.norms is None
        else operands.norms.array
    )
    return flat(operands.target), norms


def _set_coefficients(operands: Operands, total: np.ndarray, squares: np.ndarray, active: np.ndarray) -> None:
    coefficients, relu, norm = operands.coefficients, operands.relu, operands.batchnorm
    rows = np.full_like(total, operands.source.num_rows)
    coefficients[:] = 0
    coefficients[[SCALE, INVERSE_VARIANCE]] = 1
    if relu and relu.batch is not None:
        relu.batch[:] = rows, total, active
        count, _, active = relu.batch + relu.running
        rare, constant = active <= relu.lower_threshold * count, active > relu.upper_threshold * count
        coefficients[REPAIR] = relu.repair_scale * (1.0 * rare - constant)
    if norm is None:
        return
    if norm.batch is not None:
        norm.batch[:] = rows, total, squares
    count, total, squares = norm.running if norm.batch is None else norm.batch
    if count[0] > 0:
        coefficients[MEAN] = mean = total / count
        coefficients[INVERSE_VARIANCE] = 1 / (np.maximum(squares / count - mean * mean, 0) + norm.epsilon)
    coefficients[SCALE] = norm.target_rms * np.sqrt(coefficients[INVERSE_VARIANCE])


@_compiled
def _row(matrix: Flat, row: int) -> np.ndarray:
    return matrix[0][row * matrix[1] :]


@_compiled
def _mask_row(mask: Masking, rows_per_frame: int, frame: int, n: int) -> np.ndarray:
    memory, stride, frames, fold = mask
    return memory[(frames[frame] * rows_per_frame + n) // fold * stride :]


@_compiled
def _gather_statistics(
    source: Flat,
    rows_per_frame: int,
    floor: float,
    coefficients: np.ndarray,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for frame in range(start, stop):
        sums[frame].fill(0)
        total, squares, active = sums[frame, 0], sums[frame, 1], sums[frame, 2]
        for row in range(frame * rows_per_frame, (frame + 1) * rows_per_frame):
            x = _row(source, row)
            for c in range(coefficients.shape[1]):
                r = floor if x[c] < floor else x[c]
                total[c] += r
                squares[c] += r * r
                active[c] += np.float32(r > 0)


@_compiled
def _activate(
    source: Flat,
    rows_per_frame: int,
    floor: float,
    coefficients: np.ndarray,
    mask: Masking,
    bypass: Flat,
    bypass_frames: np.ndarray,
    bypass_scale: float,
    target: Flat,
    norms: np.ndarray,
    start: int,
    stop: int,
) -> None:
    mean, scale = coefficients[MEAN], coefficients[SCALE]
    for frame in range(start, stop):
        squares = np.float32(0)
        for n in range(rows_per_frame):
            x, y = _row(source, frame * rows_per_frame + n), _row(target, frame * rows_per_frame + n)
            m = _mask_row(mask, rows_per_frame, frame, n)
            for c in range(len(mean)):
                y[c] = ((floor if x[c] < floor else x[c]) - mean[c]) * scale[c] * m[c]
            if bypass[0].size:
                b = _row(bypass, bypass_frames[frame] * rows_per_frame + n)
                for c in range(len(mean)):
                    y[c] += bypass_scale * b[c]
            for c in range(len(mean)):
                squares += y[c] * y[c]
        norms[frame].fill(np.sqrt(squares / norms.shape[1]))


@_compiled
def _gather_derivs(
    source: Flat,
    rows_per_frame: int,
    floor: float,
    coefficients: np.ndarray,
    mask: Masking,
    deriv: Flat,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    mean = coefficients[MEAN]
    for frame in range(start, stop):
        sums[frame].fill(0)
        total, centred = sums[frame, 0], sums[frame, 1]
        for n in range(rows_per_frame):
            x, d = _row(source, frame * rows_per_frame + n), _row(deriv, frame * rows_per_frame + n)
            m = _mask_row(mask, rows_per_frame, frame, n)
            for c in range(len(mean)):
                g = d[c] * m[c]
                total[c] += g
                centred[c] += g * ((floor if x[c] < floor else x[c]) - mean[c])


@_compiled
def _backpropagate(
    source: Flat,
    rows_per_frame: int,
    floor: float,
    coefficients: np.ndarray,
    mask: Masking,
    deriv: Flat,
    target: Flat,
    norms: np.ndarray,
    start: int,
    stop: int,
) -> None:
    mean, scale, repair = coefficients[MEAN], coefficients[SCALE], coefficients[REPAIR]
    mean_deriv, slope = coefficients[MEAN_DERIV], coefficients[SLOPE]
    result = np.empty_like(
        mean
    )  # apart from the target, which may be the source, so that the loop vectorises
    for frame in range(start, stop):
        squares = np.float32(0)
        for n in range(rows_per_frame):
            x, d = _row(source, frame * rows_per_frame + n), _row(deriv, frame * rows_per_frame + n)
            m = _mask_row(mask, rows_per_frame, frame, n)
            for c in range(len(mean)):
                active = scale[c] * (d[c] * m[c] - mean_deriv[c] - (x[c] - mean[c]) * slope[c])
                result[c] = repair[c] + (np.float32(0) if x[c] <= floor else active)
            dx = _row(target, frame * rows_per_frame + n)
            for c in range(len(mean)):
                dx[c] = result[c]
                squares += result[c] * result[c]
        norms[frame].fill(np.sqrt(squares / norms.shape[1]))

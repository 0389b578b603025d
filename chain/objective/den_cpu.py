"""The denominator on the CPU: 16 sequences side by side in vector lanes, and one such group a task.

Lanes never mix, so a sequence's result depends neither on its neighbours nor on the number of threads.

The leak is linear, so it needs no pass of its own. With n[t] the alphas before the leak and A[t] their sum,

    a        = n[t] / A[t] + leak * initial
    n[t + 1] = p[entry] * ((W n[t]) / A[t] + leak * (W initial)) + p[loop] * loop_weight * a
    log Z    = sum of log A[t] + log(1 + leak)

The betas b are scaled so that n[t] . b[t] = 1. Then n[t + 1] * b[t + 1] is a state's occupancy at frame t, of
which a * p[loop] * loop_weight * b[t + 1] came by the self-loop, and

    beta = W' (p[entry] * b[t + 1]) + p[loop] * loop_weight * b[t + 1]
    b[t] = (beta + leak * initial . beta) / A[t]

where initial . beta is found a step early, from W initial.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.derivative import Derivative
from chain.objective.lanes import (
    FLUSH_SUBNORMALS,
    LANES,
    aligned,
    equal,
    exp,
    load,
    load_part,
    maximum,
    minimum,
    set_float_mode,
    store,
    store_part,
    transpose,
    zero,
)
from chain.objective.options import OUTPUT_LIMIT
from chain.objective.row_blocks import BlockedGraph, RowBlocks, blocked_graph
from cudamatrix.jit import jit
from cudamatrix.kernel import ceil_div
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import parallel_for

BLOCK_ROWS = 4
RUN = 64  # states are summed in runs of this many, so that float32 does not lose the small ones
MAX_BETA = 2.0**60  # binds only for states with no initial probability, whose betas could overflow

# A matrix: its memory, then the strides of a frame and a sequence, and pdfs.
Flat = tuple[np.ndarray, int, int, int]

_compiled = jit(error_model="numpy")


class CpuDenominator:
    """A `DenominatorPass`."""

    def __init__(
        self,
        graph: DenominatorGraph,
        leak: float,
        batch: BatchShape,
        sums: np.ndarray,
        allocate: Callable[..., Any],
    ) -> None:
        self._batch, (num_sequences, num_frames, _) = batch, batch
        self._graph, self._leak = graph.layout(blocked_graph, BLOCK_ROWS), leak
        self._groups, states = ceil_div(num_sequences, LANES), len(self._graph.pdfs)
        self._alphas = aligned(allocate, self._groups, num_frames + 1, states)
        self._totals = aligned(allocate, self._groups, num_frames + 1)
        self._padded_pdfs = ceil_div(graph.num_pdfs, LANES) * LANES
        self._log_probs, self._squares = sums

    def load_kernels(self, deriv: np.dtype) -> None:
        pass

    def forward(self, output: CuMatrix, lengths: np.ndarray) -> None:
        def run(start: int, stop: int) -> None:
            probs = aligned(np.empty, self._padded_pdfs)
            for group in range(start, stop):
                sequences = slice(group * LANES, (group + 1) * LANES)
                ends, totals = _padded(lengths[sequences]), self._totals[group]
                squares = np.zeros((int(ends.max()), LANES), np.float32)
                rows = _flat(output, self._batch, sequences.start)
                _forward(self._graph, self._leak, rows, ends, self._alphas[group], totals, probs, squares)
                with np.errstate(divide="ignore", invalid="ignore"):
                    logs = np.log(totals[1 : len(squares) + 1], dtype=np.float64)
                sums = logs.sum(axis=0, where=np.arange(len(squares))[:, None] < ends) + np.log1p(self._leak)
                count = len(lengths[sequences])
                self._squares[sequences] = squares.sum(axis=0, dtype=np.float64)[:count]
                self._log_probs[sequences] = np.where(ends > 0, sums, 0)[:count]

        parallel_for(self._groups, run)
        self._log_probs[~np.isfinite(self._squares)] = np.nan

    def backward(self, output: CuMatrix, lengths: np.ndarray, target: Derivative) -> None:
        count, accumulate = len(lengths), target.accumulate
        lengths = np.where(np.isfinite(self._log_probs) & (target.scales != 0), lengths, 0)
        row_weights = (
            np.ones(output.num_rows, np.float32) if target.row_weights is None else target.row_weights
        )
        row_weights = row_weights.reshape(-1, count)
        for sequence in () if accumulate else np.flatnonzero(lengths < len(row_weights)).tolist():
            self._batch.frames(target.deriv, sequence)[lengths[sequence] :] = 0

        def run(start: int, stop: int) -> None:
            by_pdf, by_state = (
                aligned(np.empty, 2, self._padded_pdfs),
                aligned(np.empty, 2, len(self._graph.pdfs)),
            )
            for group in range(start, stop):
                sequences = slice(group * LANES, (group + 1) * LANES)
                rows, deriv = (
                    _flat(matrix, self._batch, sequences.start) for matrix in (output, target.deriv)
                )
                weights = row_weights[:, sequences].copy()
                terms = (
                    target.scales[sequences] * np.float32(target.factor),
                    weights,
                    float(target.l2),
                    float(target.penalty),
                    accumulate,
                )
                saved = _padded(lengths[sequences]), self._alphas[group], self._totals[group]
                _backward(self._graph, self._leak, rows, *saved, by_pdf, by_state, deriv, terms)

        parallel_for(self._groups, run)
        if target.numerator is not None:
            target.numerator.add_occupancy(target.factor, target.scales, target.row_weights, target.deriv)


def _padded(lengths: np.ndarray) -> np.ndarray:
    ends = np.zeros(LANES, np.float32)
    ends[: len(lengths)] = lengths
    return ends


def _flat(matrix: CuMatrix, batch: BatchShape, first_sequence: int) -> Flat:
    frame_step, sequence_step = batch.steps
    rows = matrix.array[first_sequence * sequence_step :]
    memory = np.lib.stride_tricks.as_strided(rows, ((len(rows) - 1) * matrix.stride + matrix.num_cols,), (4,))
    return memory, frame_step * matrix.stride, sequence_step * matrix.stride, matrix.num_cols


@_compiled
def _exponentiate(output: Flat, ends: np.ndarray, t: int, probs: np.ndarray) -> Any:
    """probs[pdf, lane] = exp(frame t), or 1 past a lane's end. Returns the sum of the frame's squares."""
    memory, frame_stride, stride, num_pdfs = output
    squares = zero()
    for first in range(0, num_pdfs, LANES):
        for lane in range(LANES):
            count = num_pdfs - first if t < ends[lane] else 0
            store(probs, first + lane, load_part(memory, t * frame_stride + lane * stride + first, count))
        transpose(probs, first)
        partial = zero()
        for pdf in range(first, first + LANES):
            y = load(probs, pdf)
            partial += y * y
            store(probs, pdf, exp(minimum(maximum(y, -OUTPUT_LIMIT), OUTPUT_LIMIT)))
        squares += partial
    return squares


@numba.njit(inline="always")
def _block_product(matrix: RowBlocks, block: int, vector: np.ndarray) -> tuple[Any, Any, Any, Any]:
    x0, x1, x2, x3 = zero(), zero(), zero(), zero()
    columns, weights = matrix.columns, matrix.weights
    for entry in range(np.uint32(matrix.offsets[block]), np.uint32(matrix.offsets[block + 1])):
        value = load(vector, columns[entry])
        x0 += value * weights[entry, 0]
        x1 += value * weights[entry, 1]
        x2 += value * weights[entry, 2]
        x3 += value * weights[entry, 3]
    return x0, x1, x2, x3


@_compiled
def _forward(
    graph: BlockedGraph,
    leak: float,
    output: Flat,
    ends: np.ndarray,
    alphas: np.ndarray,
    totals: np.ndarray,
    probs: np.ndarray,
    squares: np.ndarray,
) -> None:
    mode = set_float_mode(FLUSH_SUBNORMALS)
    matrix, pdfs, weights, leaks = graph.forward, graph.pdfs, graph.weights, zero() + leak
    for row in range(len(pdfs)):
        store(alphas, row, weights[row, 1])
    store(totals, 0, 1.0)
    for t in range(len(squares)):
        store(squares, t, _exponentiate(output, ends, t, probs))
        before, after, scale, total = alphas[t], alphas[t + 1], 1.0 / load(totals, t), zero()
        for run in range(0, len(pdfs), RUN):
            partial = zero()
            for block in range(run // BLOCK_ROWS, min(run + RUN, len(pdfs)) // BLOCK_ROWS):
                state = np.uint64(block * BLOCK_ROWS)
                for product in _block_product(matrix, block, before):
                    a = load(before, state) * scale + leaks * weights[state, 1]
                    entered = load(probs, pdfs[state, 0]) * (product * scale + leaks * weights[state, 2])
                    alpha = entered + load(probs, pdfs[state, 1]) * weights[state, 0] * a
                    store(after, state, alpha)
                    partial += alpha
                    state += np.uint64(1)
            total += partial
        store(totals, t + 1, total)
    set_float_mode(mode)


@_compiled
def _backward(
    graph: BlockedGraph,
    leak: float,
    output: Flat,
    ends: np.ndarray,
    alphas: np.ndarray,
    totals: np.ndarray,
    by_pdf: np.ndarray,
    by_state: np.ndarray,
    deriv: Flat,
    terms: tuple[np.ndarray, np.ndarray, float, float, bool],
) -> None:
    mode = set_float_mode(FLUSH_SUBNORMALS)
    matrix, pdfs, weights, leaks = graph.backward, graph.pdfs, graph.weights, zero() + leak
    probs, occupancy, betas, entered = by_pdf[0], by_pdf[1], by_state[0], by_state[1]
    for state in range(len(pdfs)):
        store(betas, state, 0.0)
    for pdf in range(len(occupancy)):
        store(occupancy, pdf, 0.0)
    leaked, longest = zero(), 0
    for lane in range(LANES):
        longest = max(longest, int(ends[lane]))
    for t in range(longest - 1, -1, -1):
        _exponentiate(output, ends, t, probs)
        before, after, scale, next_scale = (
            alphas[t],
            alphas[t + 1],
            1.0 / load(totals, t),
            1.0 / load(totals, t + 1),
        )
        shift, leaked = leaks * leaked + equal(load(ends, 0), t + 1), zero()
        for run in range(0, len(pdfs), RUN):
            partial = zero()
            for state in range(np.uint32(run), np.uint32(min(run + RUN, len(pdfs)))):
                entry_pdf, loop_pdf, initial = pdfs[state, 0], pdfs[state, 1], weights[state, 1]
                b = minimum(load(betas, state) + shift, MAX_BETA) * next_scale
                by_entry, by_loop = load(probs, entry_pdf) * b, load(probs, loop_pdf) * weights[state, 0] * b
                looped = (load(before, state) * scale + leaks * initial) * by_loop
                partial += by_entry * weights[state, 2] + by_loop * initial
                store(entered, state, by_entry)
                store(betas, state, by_loop)
                store(occupancy, entry_pdf, load(occupancy, entry_pdf) + (load(after, state) * b - looped))
                store(occupancy, loop_pdf, load(occupancy, loop_pdf) + looped)
            leaked += partial
        _write_frame(occupancy, output, ends, t, deriv, terms)
        for block in range(len(matrix.rows) if t else 0):
            products = _block_product(matrix, block, entered)
            for place in range(BLOCK_ROWS):
                state = matrix.rows[block, place]
                store(betas, state, load(betas, state) + products[place])
    set_float_mode(mode)


@_compiled
def _write_frame(
    occupancy: np.ndarray,
    output: Flat,
    ends: np.ndarray,
    t: int,
    deriv: Flat,
    terms: tuple[np.ndarray, np.ndarray, float, float, bool],
) -> None:
    """All of `Derivative` but the numerator's part. Leaves `occupancy` cleared."""
    scales, row_weights, l2, penalty, accumulate = terms
    source, source_frame, source_stride, num_pdfs = output
    memory, frame_stride, stride, _ = deriv
    for first in range(0, num_pdfs, LANES):
        transpose(occupancy, first)
        for lane in range(LANES):
            if t < ends[lane]:
                at, count = t * frame_stride + lane * stride + first, num_pdfs - first
                y = load_part(source, t * source_frame + lane * source_stride + first, count)
                excess = y - minimum(maximum(y, -OUTPUT_LIMIT), OUTPUT_LIMIT)
                loss = (load(occupancy, first + lane) + y * l2) * scales[lane] + excess * penalty
                old = load_part(memory, at, count if accumulate else 0)
                store_part(memory, at, count, old - loss * row_weights[t, lane])
            store(occupancy, first + lane, 0.0)

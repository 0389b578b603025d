"""Forward-backward over the numerators, each sequence on its own: a task on the CPU, a block on a GPU.

A numerator has no leak, and the states that are likeliest so far may be unable to finish in time. So no scale
for a whole frame keeps the states that matter in range, and alphas and betas are float64 logs.

Occupancies are kept only for the pdfs that a sequence uses, as [frame, place of pdf] in units of 2^-30. Sums
of integers do not depend on their order, so a GPU may add them atomically and still repeat bit for bit.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from chain.objective.batch_shape import BatchShape
from chain.objective.numerator_batch import HEADER_WORDS, Capacity, read_record
from cudamatrix.device import Array, Device
from cudamatrix.jit import jit
from cudamatrix.kernel import Kernel, c_type, load_kernel, vector_width
from cudamatrix.loss import cross_entropy_on_cpu
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import parallel_for

KERNELS = Path(__file__).parent / "kernels"
SOURCE = KERNELS / "numerator.cu"
ONE = 2.0**30
NEGLIGIBLE = -25.0  # the log of a ratio that changes neither a sum in float32 nor an occupancy


class NumeratorComputation:
    """For batches of one shape and capacity. The other methods speak of the batch that `run` last had."""

    def __init__(
        self, device: Device, shape: BatchShape, capacity: Capacity, allocate: Callable[..., Any]
    ) -> None:
        self._device, self._shape, self._is_narrow = device, shape, capacity.is_narrow
        self._threads = 1024 if capacity.cells > 256 * shape.num_sequences * shape.num_frames else 512
        self.log_probs = allocate(shape.num_sequences, np.float64)
        self.occupancy = allocate(capacity.cells, np.int32)
        if device.is_gpu:
            self._workspace = allocate(5 * capacity.cells, np.float32)
            starts = (self._workspace.data.ptr + 4 * words * capacity.cells for words in (4, 0, 2))
            self._parts = tuple(map(np.uint64, starts))  # float32 scores, and float64 alphas and betas

    def load_kernels(self, logits: CuMatrix | None, deriv: CuMatrix | None) -> None:
        """Start to compile what a GPU needs for `run`, and for the `cross_entropy` of any logits."""
        load_kernel(SOURCE, "numerator_forward_backward")
        if logits is not None:
            _xent_kernel(logits, deriv)

    def run(self, data: Array, lengths: Array, output: CuMatrix, *, crowded: bool = False) -> None:
        """Fill `log_probs` and `occupancy`. `data` is a `NumeratorBatch`'s array, on the device.

        crowded: other work has most of the GPU. It starts while `occupancy` is cleared.
        """
        self.data, self._lengths, count = data, lengths, len(lengths)
        if self._device.is_gpu:
            self._batch = self._shape.struct(output, lengths)
            kernel = load_kernel(SOURCE, "numerator_forward_backward")
            threads = 64 if crowded and self._is_narrow else self._threads
            self._device.fill_zero(self.occupancy)
            kernel(count, threads, self._batch, data, *self._parts, self.occupancy, self.log_probs)
            return

        def run_sequences(start: int, stop: int) -> None:
            for sequence in range(start, stop):
                pdfs, occupancy = self._sequence(sequence)
                scores = np.ascontiguousarray(self._shape.frames(output, sequence)[: len(occupancy), pdfs])
                self.log_probs[sequence] = _forward_backward(data, count, sequence, scores, occupancy)

        parallel_for(count, run_sequences, grain=4)

    def write_posteriors(self, scales: Array, posteriors: CuMatrix) -> None:
        """posteriors = scales[n] * occupancy."""
        if self._device.is_gpu:
            kernel = load_kernel(SOURCE, "numerator_posteriors")
            kernel(
                posteriors.num_rows,
                128,
                self._batch,
                self.data,
                self.occupancy,
                scales,
                posteriors,
                posteriors.stride,
            )
        else:
            posteriors.set_zero()
            self.add_occupancy(1.0, scales, None, posteriors)

    def dot(self, scales: Array, matrix: CuMatrix, sums: Array) -> None:
        """sums[n] = scales[n] * (occupancy . matrix). Elements with no occupancy are ignored, even NaN."""
        if self._device.is_gpu:
            kernel = load_kernel(SOURCE, "numerator_dot")
            batch = self._shape.struct(matrix, self._lengths)
            kernel(len(sums), 1024, batch, self.data, self.occupancy, scales, sums)
            return
        sums[:] = 0
        for sequence in np.flatnonzero(scales).tolist():
            pdfs, occupancy = self._sequence(sequence)
            frames, places = np.nonzero(occupancy)
            values = self._shape.frames(matrix, sequence)[frames, pdfs[places]]
            sums[sequence] = scales[sequence] * (occupancy[frames, places] / ONE @ values)

    def cross_entropy(
        self,
        scales: Array,
        logits: CuMatrix,
        losses: Array,
        factor: float,
        row_weights: Array,
        deriv: CuMatrix | None,
    ) -> None:
        """Each row's loss against the posteriors, and deriv = -factor * row_weights * its derivative."""
        if self._device.is_gpu:
            kernel = _xent_kernel(logits, deriv)
            given = self._shape.struct(logits, self._lengths), self.data, self.occupancy, scales, row_weights
            kernel(logits.num_rows, 256, *given, float(factor), deriv, deriv.stride if deriv else 0, losses)
            return
        posteriors = deriv or CuMatrix(np.empty(logits.shape, np.float32))
        self.write_posteriors(scales, posteriors)
        cross_entropy_on_cpu(
            logits.array, posteriors.array, deriv and deriv.array, losses, weights=-factor * row_weights
        )

    def add_occupancy(
        self, factor: float, scales: Array, row_weights: Array | None, matrix: CuMatrix
    ) -> None:
        """matrix += factor * row_weights[t * N + n] * scales[n] * occupancy; a scale of 0 clears the rows."""
        if self._device.is_gpu:
            kernel = load_kernel(SOURCE, "numerator_add")
            terms = self.occupancy, float(factor), scales, row_weights
            kernel(matrix.num_rows, 64, self._batch, self.data, *terms, matrix, matrix.stride)
            return
        weights = np.ones(matrix.num_rows) if row_weights is None else row_weights
        for sequence, scale in enumerate(scales.tolist()):
            pdfs, occupancy = self._sequence(sequence)
            rows = self._shape.frames(matrix, sequence)[: len(occupancy)]
            if scale:
                by_frame = weights[sequence :: len(scales)][: len(rows), None] * (factor * scale / ONE)
                rows[:, pdfs] += by_frame * occupancy
            else:
                rows[:] = 0

    def _sequence(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's pdfs [U] and its occupancies [L, U]."""
        start, num_pdfs, *_, first = self.data[HEADER_WORDS * sequence :][:HEADER_WORDS].tolist()
        length = int(self._lengths[sequence])
        occupancy = self.occupancy[first : first + length * num_pdfs].reshape(length, num_pdfs)
        return self.data[start : start + num_pdfs], occupancy


@numba.njit(inline="always")
def _log_add(best: float, total: float, term: float) -> tuple[float, float]:
    """Add exp(term) to the sum total * exp(best)."""
    if term > best:
        return term, (total * math.exp(best - term) + 1 if best - term > NEGLIGIBLE else 1.0)
    return best, (total + math.exp(term - best) if term - best > NEGLIGIBLE else total)


@jit(error_model="numpy")
def _forward_backward(
    data: np.ndarray, num_sequences: int, sequence: int, scores: np.ndarray, occupancy: np.ndarray
) -> float:
    """scores, occupancy: [L, U]. The betas replace the alphas as they go."""
    _, final, lowest, cells, incoming, arcs_in, outgoing, arcs_out = read_record(
        data, num_sequences, sequence
    )
    weights_in, weights_out = arcs_in.view(np.float32), arcs_out.view(np.float32)
    length, values = len(scores), np.zeros(cells[-1], np.float64)
    for t in range(length):
        for cell in range(cells[t + 1], cells[t + 2]):
            state, best, total = cell - cells[t + 1] + lowest[t + 1], -math.inf, 1.0
            for arc in range(3 * incoming[state], 3 * incoming[state + 1], 3):
                other = arcs_in[arc] - lowest[t] + cells[t]
                if cells[t] <= other < cells[t + 1]:
                    term = values[other] + weights_in[arc + 2] + scores[t, arcs_in[arc + 1]]
                    best, total = _log_add(best, total, term)
            values[cell] = best if total == 1 else best + math.log(total)

    best, total, final_weights = -math.inf, 1.0, final.view(np.float32)
    for cell in range(cells[length], cells[length + 1]):
        beta = final_weights[cell - cells[length] + lowest[length]]
        best, total = _log_add(best, total, values[cell] + beta)
        values[cell] = beta
    log_prob = best + math.log(total)

    for t in range(length - 1, -1, -1):
        for place in range(occupancy.shape[1]):
            occupancy[t, place] = 0
        for cell in range(cells[t], cells[t + 1]):
            state, best, total, alpha = cell - cells[t] + lowest[t], -math.inf, 1.0, values[cell] - log_prob
            for arc in range(3 * outgoing[state], 3 * outgoing[state + 1], 3):
                place, other = arcs_out[arc + 1], arcs_out[arc] - lowest[t + 1] + cells[t + 1]
                term = values[other] + weights_out[arc + 2] + scores[t, place]
                best, total = _log_add(best, total, term)
                if NEGLIGIBLE < alpha + term < 1:
                    occupancy[t, place] += int(math.exp(alpha + term) * ONE + 0.5)
            values[cell] = best if total == 1 else best + math.log(total)
    return log_prob


def _xent_kernel(logits: CuMatrix, deriv: CuMatrix | None) -> Kernel:
    kind = c_type(np.float32 if deriv is None else deriv.dtype)
    return load_kernel(KERNELS / "xent.cu", "xent", DERIV=kind, WIDTH=vector_width(logits, deriv))

"""The denominator of the chain objective: the log-probability of all paths, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chain.objective.batch_shape import BatchShape
from chain.objective.den_cpu import CpuDenominator
from chain.objective.den_graph import DenominatorGraph
from chain.objective.den_shared import SharedDenominator, choose_shape
from chain.objective.den_tiled import TiledDenominator
from chain.objective.derivative import DenominatorPass, Derivative
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, Device, common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.matrix import CuMatrix
from cudamatrix.workspace import Workspace


def denominator_pass(
    graph: DenominatorGraph,
    leak: float,
    device: Device,
    batch: BatchShape,
    sums: Array,
    allocate: Callable[..., Any],
) -> DenominatorPass:
    """The fastest back end for this graph, minibatch and device.

    sums: float64 [2, N], for each sequence's log-probability, and the sum of its squared outputs, which is
    not finite if one of them is not.
    """
    if not device.is_gpu:
        return CpuDenominator(graph, leak, batch, sums, allocate)
    if shape := choose_shape(graph, device, batch.num_sequences):
        return SharedDenominator(graph, leak, device, shape, batch, sums, allocate)
    return TiledDenominator(graph, leak, device, batch, sums, allocate)


class DenominatorComputation:
    """Forward-backward with a leaky HMM, on the device that holds `nnet_output`.

    nnet_output: float32 [T * num_sequences, pdfs], whose row t * num_sequences + n is frame t of sequence n.
    lengths: the frames of each sequence, on the host; by default T. Later rows are ignored.
    """

    def __init__(
        self,
        opts: ChainTrainingOptions,
        graph: DenominatorGraph,
        num_sequences: int,
        nnet_output: Array,
        *,
        lengths: ArrayLike | None = None,
    ) -> None:
        self._output = output = CuMatrix(nnet_output)
        self._device = device = output.device
        frames = count_frames(output, graph, num_sequences)
        if lengths is None:
            self._lengths = _filled(device, num_sequences, frames, np.int32)
        else:
            self._lengths = device.array(_checked_lengths(lengths, num_sequences, frames))
        self._work = work = float(opts.leaky_hmm_coefficient), num_sequences, frames
        self._graph, self._has_run, need = graph, False, graph.need(device, *work)
        self._workspace = Workspace.on(device, need)
        if need.size is None:
            _ = self._pass  # which may upload the graph, and so cannot be made during a capture

    @functools.cached_property
    def _pass(self) -> tuple[DenominatorPass, Array]:
        """And its sums. A `forward` that is replayed starts without them."""
        (leak, num_sequences, frames), allocate = self._work, self._workspace.allocate
        batch, sums = BatchShape(num_sequences, frames), allocate((2, num_sequences), np.float64)
        return denominator_pass(self._graph, leak, self._device, batch, sums, allocate), sums

    def forward(self) -> Array:
        """The log-probability, summed over sequences: a float64 scalar on the device. NaN if an output is."""
        with self._device.selected():
            self._repeat(lambda: self._pass[0].forward(self._output, self._lengths))
            self._has_run = True
            return self._pass[1][0].sum()

    def backward(self, weight: float, nnet_output_deriv: Array) -> None:
        """nnet_output_deriv += weight * occupancies. A sequence with a non-finite output adds nothing."""
        deriv = CuMatrix(nnet_output_deriv)
        if deriv.shape != self._output.shape or deriv.dtype != np.float32:
            raise ShapeError(
                f"the derivative is {describe(deriv.array)}, but must be {describe(self._output.array)}"
            )
        if not self._has_run:
            self.forward()
        with common_device(deriv, self._output).selected():
            ones = _filled(self._device, len(self._lengths), 1, np.float32)
            target = Derivative(deriv, ones, factor=-float(weight), accumulate=True)
            work = functools.partial(self._pass[0].backward, self._output, self._lengths, target)
            self._repeat(work, deriv.array, deriv.stride, ones, target.factor)

    def _repeat(self, work: Callable[[], None], *given: Array | float) -> None:
        output = self._output
        self._workspace.repeat(work, output.array, output.stride, self._lengths, *given)


def count_frames(output: CuMatrix, graph: DenominatorGraph, num_sequences: int) -> int:
    """T, once it is known that `output` is float32 [T * num_sequences, pdfs]."""
    graph.check_outputs(output.num_cols)
    if (
        output.dtype != np.float32
        or not 0 < num_sequences <= output.num_rows
        or output.num_rows % num_sequences
    ):
        raise ShapeError(
            f"the network's output is {describe(output.array)}, but must be float32, with the same number "
            f"of rows for each of {num_sequences} sequences"
        )
    return output.num_rows // num_sequences


@functools.lru_cache(64)
def _filled(device: Device, size: int, value: int, dtype: type) -> Array:
    return device.array(np.full(size, value, dtype))


def _checked_lengths(lengths: ArrayLike, num_sequences: int, frames: int) -> np.ndarray:
    lengths = np.asarray(lengths)
    if lengths.shape != (num_sequences,) or not np.isin(lengths, np.arange(frames + 1)).all():
        raise ShapeError(
            f"lengths must be {num_sequences} whole numbers from 0 to {frames}, one for each sequence"
        )
    return lengths.astype(np.int32)

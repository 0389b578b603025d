"""The denominator on a GPU, for any graph and any card: kernels/den_tiled.cu, derived in `den_cpu`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph, FactoredGraph
from chain.objective.derivative import Derivative
from chain.objective.numerator import KERNELS
from chain.objective.row_blocks import RowBlocks, blocked_graph
from cudamatrix.device import Array, Device
from cudamatrix.kernel import Kernel, Struct, c_type, ceil_div, load_kernel, struct
from cudamatrix.matrix import CuMatrix

ROWS, LANES, THREADS, TILE, PDFS_PER_BLOCK = 8, 4, 256, 32, 256  # as in the kernels
LONG_BLOCK = 128  # entries; a longer block of rows is shared among a whole thread block
MAX_VECTOR = 2**30  # states or pdfs times sequences, which the kernels index with 32 bits
SOURCE = KERNELS / "den_tiled.cu"


class Matrix(NamedTuple):
    arrays: list[Array]
    num_blocks: int
    num_long: int

    def thread_blocks(self, height: int) -> int:
        return self.num_long + ceil_div(self.num_blocks - self.num_long, height)

    def struct(self) -> Struct:
        return struct(*self.arrays, self.num_blocks, self.num_long)


class TiledDenominator:
    """A `DenominatorPass`."""

    def __init__(
        self,
        graph: DenominatorGraph,
        leak: float,
        device: Device,
        batch: BatchShape,
        sums: Array,
        allocate: Callable[..., Any],
    ) -> None:
        self._batch, (num_sequences, num_frames, _) = batch, batch
        self._device, self._num_frames = device, num_frames
        self._forward, self._backward = graph.layout(_layout, device)
        across = next((x for x in (32, 16, 8) if -num_sequences % (LANES * x) <= num_sequences // 4), 4)
        self._block, self._tiles = (across, THREADS // across), ceil_div(num_sequences, LANES * across)
        self._width = width = LANES * across * self._tiles
        self._num_states = states = self._forward.num_blocks * ROWS
        if max(states, graph.num_pdfs) * width > MAX_VECTOR:
            raise MemoryError(f"{num_sequences} sequences are too many for {graph.name}; use fewer")
        chunks = ceil_div(graph.num_pdfs, PDFS_PER_BLOCK)
        self._transposition = (num_frames, chunks, ceil_div(width, TILE)), (TILE, 8)

        heights = {
            "emissions": num_frames * graph.num_pdfs,
            "alphas": (num_frames + 1) * states,
            "totals": num_frames + 1,
            "partial": max(
                matrix.thread_blocks(self._block[1]) for matrix in (self._forward, self._backward)
            ),
            "squares": num_frames * chunks,
            "entered": 2 * states,
            "leaked": 2,
            "counts": num_frames * graph.num_pdfs,
            "tickets": 1,
        }
        self._arrays = {name: allocate(height * width, np.float32) for name, height in heights.items()}
        self._common = (
            struct(states, graph.num_pdfs, width, leak),
            struct(*self._arrays.values()),
        )
        self._log_probs, self._squares = sums[0], sums[1]

    def load_kernels(self, deriv: np.dtype) -> None:
        _kernel("den_forward")
        _kernel("den_derivative", c_type(deriv))

    def forward(self, output: CuMatrix, lengths: Array) -> None:
        batch = self._batch.struct(output, lengths)
        _kernel("den_emissions")(*self._transposition, *self._common, batch)
        _kernel("den_start")(
            ceil_div(self._num_states * self._width, THREADS), THREADS, self._forward.struct(), *self._common
        )
        parts = self._run_frames("den_forward", self._forward, range(self._num_frames))
        _kernel("den_last_totals")((1, self._tiles), self._block, *self._common, parts, self._num_frames)
        _kernel("den_log_probs")(len(lengths), THREADS, *self._common, batch, self._log_probs, self._squares)

    def backward(self, output: CuMatrix, lengths: Array, target: Derivative) -> None:
        batch = self._batch.struct(output, lengths)
        self._device.fill_zero(self._arrays["counts"])
        self._run_frames("den_backward", self._backward, range(self._num_frames)[::-1], batch)
        if target.numerator is not None:
            _kernel("den_subtract_numerators")(output.num_rows, 64, *self._common, batch, target.struct())
        target.write_posteriors()
        kernel = _kernel("den_derivative", c_type(target.deriv.dtype))
        kernel(*self._transposition, *self._common, batch, self._log_probs, target.struct())

    def _run_frames(self, name: str, matrix: Matrix, frames: range, *more: Struct) -> int:
        """Returns the number of parts in which the last frame has left its sums."""
        kernel, parts = _kernel(name), matrix.thread_blocks(self._block[1])
        arguments = matrix.struct(), *self._common, *more
        for t in frames:
            kernel((1 + parts, self._tiles), self._block, *arguments, t)
        return parts


def _kernel(name: str, deriv: str = "float") -> Kernel:
    return load_kernel(SOURCE, name, DERIV=deriv)


def _layout(graph: FactoredGraph, device: Device) -> tuple[Matrix, Matrix]:
    def upload(blocks: RowBlocks) -> Matrix:
        arrays = *blocks, blocked.pdfs[blocks.rows], blocked.weights[blocks.rows]
        num_long = int((np.diff(blocks.offsets) > LONG_BLOCK).sum())
        return Matrix([device.array(array) for array in arrays], len(blocks.rows), num_long)

    blocked = blocked_graph(graph, ROWS)
    return upload(blocked.forward), upload(_sorted_within_blocks(blocked.backward, blocked.pdfs[:, 1]))


def _sorted_within_blocks(blocks: RowBlocks, keys: np.ndarray) -> RowBlocks:
    order = np.argsort(keys[blocks.rows], axis=1, kind="stable")
    weights = np.take_along_axis(blocks.weights, order.repeat(np.diff(blocks.offsets), axis=0), axis=1)
    return blocks._replace(rows=np.take_along_axis(blocks.rows, order, axis=1), weights=weights)

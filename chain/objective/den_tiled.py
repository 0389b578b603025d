"""The denominator on a GPU, for any graph and any card: kernels/den_tiled.cu.

Traffic through the L2 cache bounds it, so it takes the order that moves least. The backward recursion of
`den_shared` comes first. All copies of a state have the same beta, so it runs on the states themselves, and
their betas are the only history. With r[t] = D[t] beta[t] as it is stored,

    r[t] = W' (p[entry] * b) + p[loop] * loop_weight * b        b = r[t + 1] / D[t + 1] + leak
    log Z = sum of log D[t] + log(1 + leak)

The forward recursion is that of `den_cpu`. It has both terms of n[t + 1] in hand, and each is an occupancy
once it is multiplied by b / y[t + 1], where

    y[t + 1] = n[t + 1] . b = y[t] D[t] / A[t],        y[0] = 1 + leak
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from chain.objective.banks import WARP
from chain.objective.batch_shape import BatchShape
from chain.objective.block_records import ROWS, Rows, block_records
from chain.objective.den_graph import DenominatorGraph, FactoredGraph
from chain.objective.derivative import Derivative
from chain.objective.numerator import KERNELS
from chain.objective.row_blocks import row_blocks
from cudamatrix.device import Array, Device
from cudamatrix.kernel import Kernel, Struct, c_type, ceil_div, load_kernel, struct
from cudamatrix.matrix import CuMatrix

LANES, WARPS, TILE, PDFS_PER_BLOCK = 2, 12, 32, 128  # as in the kernels
THREADS, RESIDENT = WARPS * WARP, 2  # thread blocks to a multiprocessor
MAX_VECTOR = 2**30  # states or pdfs times sequences, which the kernels index with 32 bits
SOURCE = KERNELS / "den_tiled.cu"


class Layout(NamedTuple):
    """The two matrices as the kernels' `Records`."""

    backward: list[Array]
    forward: list[Array]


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
        self._device, self._sums = device, sums
        width, tiles = num_sequences + -num_sequences % 16, ceil_div(num_sequences, LANES * WARP)
        states, copies = graph.num_states + 1, graph.factored.num_states + 1  # the last is for no row
        if max(copies, graph.num_pdfs) * width > MAX_VECTOR:
            raise MemoryError(f"{num_sequences} sequences are too many for {graph.name}; use fewer")
        parts = min(max(1, RESIDENT * device.num_multiprocessors // tiles), ceil_div(copies, ROWS * WARPS))
        self._layout, self._grid = graph.layout(_layout, device, parts), (parts, tiles)
        chunks = ceil_div(graph.num_pdfs, PDFS_PER_BLOCK)
        self._transposition = (num_frames * ceil_div(width, TILE), chunks), (TILE, 8)

        shapes = {
            "betas": (num_frames + 1, states),
            "alphas": (2, copies),
            "totals": (num_frames + 1, 1),
            "overlaps": (2, 1),
            "partial": (2, parts),
            "counts": (num_frames, graph.num_pdfs),
            "emissions": (num_frames, graph.num_pdfs),
            "squares": (num_frames, chunks),
        }
        self._arrays = {name: allocate((*shape, width), np.float32) for name, shape in shapes.items()}
        whole = (self._arrays[name] for name in ("emissions", "totals", "squares", "counts"))
        self._common = struct(graph.num_pdfs, width, leak), struct(*whole)  # `Graph` and `Workspace`

    def load_kernels(self, deriv: np.dtype) -> None:
        _kernel("den_betas")
        _kernel("den_derivative", c_type(deriv))

    def forward(self, output: CuMatrix, lengths: Array) -> None:
        batch, (parts, tiles) = self._batch.struct(output, lengths), self._grid
        _kernel("den_emissions")(*self._transposition, *self._common, batch)
        self._device.fill_zero(self._arrays["betas"][-1])
        launches = self._launches(self._layout.backward, batch)
        self._run("den_betas", launches[::-1])
        _kernel("den_first_totals")((1, tiles), THREADS, launches[0], parts)
        sums = self._sums[0], self._sums[1]
        _kernel("den_log_probs")(self._batch.num_sequences, THREADS, *self._common, batch, *sums)

    def backward(self, output: CuMatrix, lengths: Array, target: Derivative) -> None:
        batch = self._batch.struct(output, lengths)
        for name in ("alphas", "counts"):
            self._device.fill_zero(self._arrays[name][0])
        self._run("den_alphas", self._launches(self._layout.forward, batch))
        if target.numerator is not None:
            _kernel("den_subtract_numerators")(
                target.deriv.num_rows, 64, *self._common, batch, target.struct()
            )
        kernel = _kernel("den_derivative", c_type(target.deriv.dtype))
        kernel(*self._transposition, *self._common, batch, self._sums[0], target.struct())

    def _launches(self, records: list[Array], batch: Struct) -> np.ndarray:
        """Each frame's `Launch`, with the addresses of its planes. A stack that is too short goes round."""
        stacks = np.array([(x.data.ptr, len(x), x.nbytes // len(x)) for x in self._arrays.values()], np.int64)
        starts, counts, steps = stacks[:-1].repeat(2, axis=0)[:-1].T
        times = np.arange(self._batch.num_frames)[:, None]
        planes = starts + (times + np.arange(len(starts)) % 2) % counts * steps
        common = struct(*records, self._common[0], batch).view(np.int64)
        words = np.hstack([planes, times, np.tile(common, (len(times), 1))])
        return words.view((np.void, words[0].nbytes))

    def _run(self, name: str, launches: np.ndarray) -> None:
        kernel = _kernel(name)
        for launch in launches:
            kernel(self._grid, THREADS, launch)


def _kernel(name: str, deriv: str = "float") -> Kernel:
    return load_kernel(SOURCE, name, DERIV=deriv)


def _layout(graph: FactoredGraph, device: Device, parts: int) -> Layout:
    size = graph.num_states
    graph = graph.reordered(np.arange(size + 1))
    copies = Rows(
        np.stack([np.arange(size + 1), graph.original], axis=1),
        np.stack([graph.entry_pdf, graph.loop_pdf], axis=1),
        np.stack([graph.loop_weight, graph.initial, graph.entering], axis=1, dtype=np.float32),
    )
    forward = row_blocks(graph.dest, graph.source, graph.weight, size, ROWS)

    # A state's first copy has its initial probability, and stands for it.
    firsts = np.append(np.unique(graph.original[:size], return_index=True)[1], size)
    states = Rows(
        np.arange(len(firsts))[:, None].repeat(2, axis=1), copies.pdfs[firsts], copies.weights[firsts]
    )
    own = firsts[graph.original[graph.source]] == graph.source
    backward = row_blocks(
        graph.original[graph.source[own]], graph.dest[own], graph.weight[own], len(firsts) - 1, ROWS
    )
    entered = np.stack([graph.original, graph.entry_pdf], axis=1)
    records = (
        [*map(device.array, block_records(*given, parts, WARPS))]
        for given in ((backward, entered, states), (forward, copies.heads, copies))
    )
    return Layout(*records)

"""The denominator on a GPU, for graphs whose vectors fit in shared memory: kernels/den_shared.cu.

Reading the arcs is the main cost, so a block runs two sequences on one reading. That would idle half the
card, but the forward and backward recursions need nothing from each other once each has its own scale:

    a = alpha[t] + leak * initial     A[t + 1] alpha[t + 1] = p[entry] * (W a) + p[loop] * loop_weight * a
    b = beta[t + 1] + leak            D[t] beta[t] = W' (p[entry] * b) + p[loop] * loop_weight * b

with A and D such that sum(alpha) = initial . beta = 1. So they run at once, from the two ends. The first
launch stops both in the middle, m, and saves their values. With the overlap z[t] = alpha[t] . (beta[t] +
leak),

    log Z = sum of log A[t <= m] + sum of log D[t >= m] + log z[m],      A[t + 1] z[t + 1] = D[t] z[t].

In the second launch each goes on through the other's half, where it has both factors of every occupancy, and
writes the finished derivative. Each time is saved once and read once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from chain.io.background import ordered_map
from chain.objective.arc_stream import NONE, STEP_BYTES, WEIGHT_RANGE, accesses, arc_stream
from chain.objective.banks import WARP, lanes_by_accesses, order_in_runs
from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph, FactoredGraph
from chain.objective.derivative import Derivative
from chain.objective.numerator import KERNELS
from chain.objective.row_blocks import RowBlocks, row_blocks
from cudamatrix.device import Array, Device
from cudamatrix.kernel import Kernel, Struct, c_type, ceil_div, load_kernel, struct
from cudamatrix.matrix import CuMatrix

STATIC_SHARED_BYTES = 2048
L1_BYTES = 32 * 1024  # arcs kept in shared memory leave this much to the cache, which loads in flight need
PAIRED_BYTES = 512 * 1024  # with fewer arcs to fetch in a frame, keeping step costs more than it gains
PADDING = 128


class Shape(NamedTuple):
    """How a graph is laid over a block. The kernels are compiled for it."""

    sequences: int
    threads: int
    depth: int
    states: int
    pdfs: int

    @property
    def shared_bytes(self) -> int:
        return 2 * 4 * self.sequences * max(self.states, 2 * self.pdfs)


class Traits(NamedTuple):
    """What else they are compiled for, once the graph is arranged. The kernels explain each."""

    followers: int
    varied: int
    paired: bool


class Layout(NamedTuple):
    graph: Struct  # as in the kernels
    shared_bytes: int
    kernel: Callable[..., Kernel]  # by name, and the type of the derivative
    arrays: list[Array]  # what `graph` points to


def choose_shape(graph: DenominatorGraph, device: Device, num_sequences: int) -> Shape | None:
    """Two sequences a block if one would need more blocks than multiprocessors. None if nothing fits."""
    most = 1 + (2 * num_sequences > device.num_multiprocessors)
    return graph.layout(_shape, graph.num_pdfs, most, device.shared_memory_per_block)


class SharedDenominator:
    """A `DenominatorPass`."""

    def __init__(
        self,
        graph: DenominatorGraph,
        leak: float,
        device: Device,
        shape: Shape,
        batch: BatchShape,
        sums: Array,
        allocate: Callable[..., Any],
    ) -> None:
        self._batch, (num_sequences, num_frames, _) = batch, batch
        self._layout = graph.layout(_layout, device, shape, device.shared_memory_per_block)
        self._leak, self._threads = leak, shape.threads
        self._grid = 2 * ceil_div(num_sequences, 2 * shape.sequences), 2  # whole pairs of blocks
        values = self._grid[0] * shape.sequences * (num_frames + 2) * shape.states
        notes = num_sequences * (num_frames + 1 + 2 * shape.threads // WARP)
        self._history = allocate(values + notes, np.float32), sums

    def load_kernels(self, deriv: np.dtype) -> None:
        self._layout.kernel("den_to_middle")
        self._layout.kernel("den_from_middle", c_type(deriv))

    def forward(self, output: CuMatrix, lengths: Array) -> None:
        graph, shared_bytes, kernel, _ = self._layout
        arguments = self._batch.struct(output, lengths), *self._history, self._leak
        kernel("den_to_middle")(self._grid, self._threads, graph, *arguments, shared_bytes=shared_bytes)
        kernel("den_meet")(len(lengths), self._threads, *arguments)

    def backward(self, output: CuMatrix, lengths: Array, target: Derivative) -> None:
        graph, shared_bytes, kernel, _ = self._layout
        arguments = graph, self._batch.struct(output, lengths), *self._history, self._leak, target.struct()
        second = kernel("den_from_middle", c_type(target.deriv.dtype))
        second(self._grid, self._threads, *arguments, shared_bytes=shared_bytes)


@cache
def _kernel(shape: Shape, traits: Traits, name: str, deriv: str = "float") -> Kernel:
    defines = {field.upper(): value for field, value in (shape._asdict() | traits._asdict()).items()}
    defines["ONLY_SECOND_HALF" if name == "den_from_middle" else "ONLY_FIRST_HALF"] = 1
    return load_kernel(KERNELS / "den_shared.cu", name, DERIV=deriv, **defines)


def _shape(graph: FactoredGraph, num_pdfs: int, most_sequences: int, shared_limit: int) -> Shape | None:
    states, pdfs = (ceil_div(size, PADDING) * PADDING for size in (graph.num_states, num_pdfs))
    work = max(states, pdfs, len(graph.weight) // 4)
    if states >= NONE or not _weights_fit(graph):
        return None
    for sequences in range(most_sequences, 0, -1):
        # Half the threads have twice the registers, and can keep twice as many loads in flight.
        is_wide = sequences == 1 and max(states, pdfs) > 4096
        threads, depth = (1024, 2) if is_wide else (512, 4) if work > 512 else (128, 2)
        shape = Shape(sequences, threads, depth, states, pdfs)
        if shape.shared_bytes + STATIC_SHARED_BYTES <= shared_limit:
            return shape
    return None


def _weights_fit(graph: FactoredGraph) -> bool:
    """Whether a stream can hold the weights, and the sums of repeated arcs."""
    if not len(graph.weight):
        return True
    largest = max(np.bincount(graph.source, graph.weight).max(), 2.0**-20)
    return bool(largest < min(WEIGHT_RANGE * float(graph.weight.min()), 2.0**30))


def _arrange(graph: FactoredGraph, shape: Shape) -> tuple[FactoredGraph, list[RowBlocks], int]:
    """The graph numbered for the banks, its two matrices as pairs of rows, and the kernels' FOLLOWERS."""
    size, banks = shape.states, WARP // shape.sequences
    order, places = order_in_runs(graph, shape.threads)
    graph = graph.reordered(np.pad(order, (0, size - len(order)), constant_values=len(order)))
    ends = (graph.dest, graph.source), (graph.source, graph.dest)
    matrices = [*ordered_map(lambda end: row_blocks(*end, graph.weight, size, 2), ends, 2, 2)]
    states, groups = zip(
        *(accesses(matrix, shape.threads // WARP, banks) for matrix in matrices), strict=True
    )
    leaders = np.arange(size) - shape.threads * places.repeat(shape.threads)[:size]
    numbers = lanes_by_accesses(
        np.concatenate(states), np.concatenate([2 * groups[0], 2 * groups[1] + 1]), leaders, banks
    )
    renumbered = [
        matrix._replace(rows=numbers[matrix.rows], columns=numbers[matrix.columns]) for matrix in matrices
    ]
    return graph.reordered(np.argsort(numbers)), renumbered, _bits(np.flatnonzero(places))


def _bits(places: np.ndarray) -> int:
    return sum(1 << k for k in set(places.tolist()))


def _layout(graph: FactoredGraph, device: Device, shape: Shape, shared_limit: int) -> Layout:
    graph, by_pairs, followers = _arrange(graph, shape)
    room = shared_limit - L1_BYTES - STATIC_SHARED_BYTES - shape.shared_bytes
    matrices, arrays, resident_bytes = [], [], 0
    warps, banks = shape.threads // WARP, WARP // shape.sequences
    for stream in ordered_map(lambda pairs: arc_stream(pairs, warps, banks, shape.depth), by_pairs, 2, 2):
        resident_warps = int((stream.offsets[1:] * STEP_BYTES <= room).sum())
        resident_bytes = max(resident_bytes, int(stream.offsets[resident_warps]) * STEP_BYTES)
        arrays += [device.array(stream.words), device.array(stream.offsets)]
        matrices.append(struct(*arrays[-2:], stream.unit, resident_warps))
    pdfs = (graph.entry_pdf | graph.loop_pdf << 16).view(np.float32)
    arrays.append(device.array(np.stack([graph.initial, graph.loop_weight, pdfs])))
    usual = float(np.median(graph.loop_weight))
    varied = _bits(np.flatnonzero(graph.loop_weight != usual) // shape.threads)
    paired = device.has_boxes and arrays[0].nbytes - resident_bytes > PAIRED_BYTES
    kernel = partial(_kernel, shape, Traits(followers, varied, paired))
    return Layout(struct(*matrices, arrays[-1], usual), shape.shared_bytes + resident_bytes, kernel, arrays)

"""Convolution on tensor cores: launches kernels/convolve.cu and kernels/correlate.cu.

They take bfloat16, and filters whose WIDTH height offsets, from FIRST_OFFSET on, are consecutive and the same
at all TIMES. Each function returns None for a layer that it cannot take.

The transpose of a convolution with a STRIDE is STRIDE plain ones, its phases, which write every STRIDE-th
height and each have some of the TAPS.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import NamedTuple

from chain.nnet.buffers import VECTOR, padded
from chain.nnet.components.convolution import TimeHeightConvolutionComponent
from chain.nnet.executor import KERNELS, Executor, Launch
from cudamatrix.device import BFLOAT16, Array
from cudamatrix.kernel import Struct, ceil_div, load_kernel, struct, vector_width
from cudamatrix.matrix import CuMatrix

_SIDE = 16  # of a tensor-core tile
_MAX_TILES = 160  # whose sums a block's registers hold
_RESERVED_BYTES = 1024  # of shared memory, for each block
_STAGES = 2
_CHUNKS = 64, 48, 32, 16  # the most source filters to a stage


class Image(NamedTuple):
    matrix: CuMatrix
    height: int
    filters: int

    def struct(self) -> Struct:
        return struct(self.matrix, self.matrix.num_rows, self.matrix.stride)

    def defines(self, name: str) -> dict[str, int]:
        aligned = self.filters % VECTOR == 0 and vector_width(self.matrix, limit=VECTOR) == VECTOR
        return {f"{name}_HEIGHT": self.height, f"{name}_FILTERS": self.filters, f"{name}_ALIGNED": aligned}


def convolve(
    executor: Executor,
    c: TimeHeightConvolutionComponent,
    x: CuMatrix,
    y: CuMatrix,
    row_step: int,
    weights: CuMatrix,
    *,
    transpose: bool,
) -> Launch | None:
    """y from x, or the transpose, from y to x."""
    if not (common := _filter(c, x)):
        return None
    source, target = _images(c, x, y)
    step, phases, low, taps = c.height_subsample_out, 1, common["FIRST_OFFSET"], common["WIDTH"]
    if transpose:
        source, target, row_step, step, phases = target, source, -row_step, 1, step
        low, high = ceil_div(1 - low - taps, phases), (phases - 1 - low) // phases
        taps = high + 1 - low
    points, tile = ceil_div(target.height, phases), _part(target.filters, 64)
    warps, depths = 4, (4, 3, 2, 1) if source.filters % VECTOR == 0 else (2, 1)
    for depth, most in product(depths, _CHUNKS):
        rows, chunk = _SIDE * warps * depth // points, _part(source.filters, most)
        covered = padded(rows * points, _SIDE * warps)
        slots = _slots(rows, points, step, taps, covered)
        outs, ins = (chunk, tile) if transpose else (tile, chunk)
        stage = slots * (chunk + VECTOR) + taps * outs * (ins + VECTOR)
        shared_bytes = 2 * max(_STAGES * stage, covered * (tile + VECTOR))
        # Two blocks share a multiprocessor, so that one multiplies while the other starts or ends.
        if rows and _fits(executor, shared_bytes, 2):
            break
    else:
        return None
    defines = common | source.defines("SOURCE") | target.defines("TARGET")
    defines |= {"TRANSPOSE": transpose, "LOW": low, "TAPS": taps, "ROWS": rows, "SLOTS": slots}
    defines |= {"CHUNK": chunk, "TILE": tile, "WARPS": warps, "STAGES": _STAGES}
    defines["SPREAD"] = max(1, taps * chunk // _SIDE // 2)
    grid = ceil_div(target.matrix.num_rows, rows) * ceil_div(target.filters, tile) * phases
    arguments = target.struct(), source.struct(), row_step, weights, weights.stride
    kernel = load_kernel(KERNELS / "convolve.cu", "convolve", **defines)
    return partial(kernel, grid, 32 * warps, *arguments, shared_bytes=shared_bytes)


def correlate(
    executor: Executor, c: TimeHeightConvolutionComponent, x: CuMatrix, dy: CuMatrix, row_step: int
) -> tuple[Launch, Array] | None:
    """A launch, and the parts (count, output filters, padded columns) whose sum it makes the gradient."""
    if not (common := _filter(c, x)):
        return None
    device, (source, deriv) = executor.device, _images(c, x, dy)
    tile = _part(deriv.filters, 64)
    blocks = 1 if source.filters % VECTOR == 0 else 3  # unaligned loads wait, so others must run meanwhile
    for most in _CHUNKS:
        chunk, choices = _part(source.filters, most), []
        for rows in range(1, ceil_div(256, deriv.height) + 1):
            covered = padded(rows * deriv.height, _SIDE)
            slots = _slots(rows, deriv.height, c.height_subsample_out, common["WIDTH"], covered)
            stage = common["TIMES"] * slots * (chunk + VECTOR) + covered * (tile + VECTOR)
            if _fits(executor, 2 * _STAGES * stage, blocks):
                useful = rows * deriv.height / (covered + _SIDE)  # a stage's barrier costs about one step
                choices.append((useful, rows, slots, 2 * _STAGES * stage))
        units = len(c.offsets) * chunk // _SIDE
        warps = 12 if units % 12 == 0 else units if 4 <= units < 12 else 8
        if choices and padded(units, warps) * tile // _SIDE <= _MAX_TILES:
            break
    else:
        return None
    _, rows, slots, shared_bytes = max(choices)
    defines = common | source.defines("SOURCE") | deriv.defines("TARGET")
    defines |= {"ROWS": rows, "SLOTS": slots, "CHUNK": chunk, "TILE": tile, "WARPS": warps, "STAGES": _STAGES}
    defines["SPREAD"] = max(1, rows * deriv.height // _SIDE // 2 // blocks)
    jobs = ceil_div(source.filters, chunk) * ceil_div(deriv.filters, tile)
    count = max(1, min(blocks * device.num_multiprocessors // jobs, dy.num_rows // rows))
    parts = executor.allocate((count, deriv.filters, padded(c.linear_params.shape[1] + 1)))
    kernel = load_kernel(KERNELS / "correlate.cu", "correlate", **defines)
    arguments = deriv.struct(), source.struct(), row_step, parts
    return partial(kernel, (jobs, count), 32 * warps, *arguments, shared_bytes=shared_bytes), parts


def _fits(executor: Executor, shared_bytes: int, blocks: int) -> bool:
    return blocks * (shared_bytes + _RESERVED_BYTES) <= executor.device.shared_memory_per_block


def _filter(c: TimeHeightConvolutionComponent, x: CuMatrix) -> dict[str, int]:
    """Its defines, or none if the kernels cannot take it."""
    times, first = len(c.time_offsets), c.offsets[0][1]
    width = len(c.offsets) // times
    if x.dtype != BFLOAT16 or c.offsets != tuple(product(c.time_offsets, range(first, first + width))):
        return {}
    return {"TIMES": times, "WIDTH": width, "FIRST_OFFSET": first, "STRIDE": c.height_subsample_out}


def _images(c: TimeHeightConvolutionComponent, x: CuMatrix, y: CuMatrix) -> tuple[Image, Image]:
    return Image(x, c.height_in, c.num_filters_in), Image(y, c.height_out, c.num_filters_out)


def _part(filters: int, most: int) -> int:
    """The size, in whole tiles, of the fewest equal parts of at most `most` filters."""
    return padded(ceil_div(filters, ceil_div(filters, most)), _SIDE)


def _slots(rows: int, points: int, step: int, taps: int, covered: int) -> int:
    """Of a `Slab`, with room for products that run on to `covered` outputs."""
    return step * ceil_div((points - 1) * step + taps, step) * rows + covered - rows * points

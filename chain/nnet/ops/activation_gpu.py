"""Launches kernels/activation.cu."""

from functools import partial
from typing import Any

import numpy as np

from chain.nnet.buffers import VECTOR, padded
from chain.nnet.executor import KERNELS, Executor, Launch, address, in_turn
from chain.nnet.ops import wide_product
from chain.nnet.ops.activation_operands import BatchNorm, Operands, Rectifier
from cudamatrix.device import Array
from cudamatrix.kernel import Kernel, c_type, ceil_div, load_kernel, vector_width
from cudamatrix.matrix import CuMatrix

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 3  # for the sums: enough loads in flight, and few partial sums to add up
_ACTIVATION = np.dtype([("pointers", "u8", 4), ("sizes", "i4", 6), ("floor", "f4"), ("unused", "i4")])
_STATISTICS = np.dtype([("pointers", "u8", 4), ("settings", "f4", 5), ("unused", "i4")])


def patches_per_frame(rows_per_frame: int, cols: int) -> int:
    rows, tile = _patch(cols)
    return ceil_div(rows_per_frame, rows) * ceil_div(cols, tile)


def _patch(cols: int) -> tuple[int, int]:
    """The rows and columns of a block: eight vectors a thread. A convolution's few filters make it tall."""
    tile = min(128, padded(cols, 16))
    return 8 * (_THREADS * VECTOR // tile), tile


def forward(
    executor: Executor,
    operands: Operands,
    bypass: CuMatrix | None,
    bypass_frames: np.ndarray,
    bypass_scale: float,
) -> Launch:
    launcher = _Launcher(executor, operands, bypass)
    relu = operands.relu or Rectifier(None, None, 0, 0, 0)
    norm = operands.batchnorm or BatchNorm(None, None, 0, 1)
    pointers = [_pointer(array) for array in (relu.batch, norm.batch, relu.running, norm.running)]
    settings = norm.epsilon, norm.target_rms, relu.lower_threshold, relu.upper_threshold, relu.repair_scale
    rows = operands.source.num_rows if operands.gathers_statistics else 0
    frames = executor.device.array(bypass_frames.astype(np.int32))
    statistics = np.array((pointers, settings, 0), _STATISTICS)
    return in_turn(
        wide_product.bind(executor, operands, statistics)
        if operands.product
        else launcher.sums("gather_statistics", rows, statistics, rows),
        launcher.elementwise("activate", *_strided(bypass), frames, float(bypass_scale)),
    )


def backward(executor: Executor, operands: Operands, deriv: CuMatrix) -> Launch:
    launcher = _Launcher(executor, operands, deriv)
    elementwise = launcher.elementwise("backpropagate", *_strided(deriv))
    if operands.product:
        return in_turn(wide_product.bind(executor, operands), elementwise)
    if not operands.uses_batch_statistics:
        return elementwise
    return in_turn(launcher.sums("gather_derivs", deriv.num_rows, *_strided(deriv)), elementwise)


class _Launcher:
    def __init__(self, executor: Executor, operands: Operands, other: CuMatrix | None) -> None:
        self._executor, self._operands = executor, operands
        source, mask = operands.source, operands.mask
        widest = 16 // source.dtype.itemsize
        aligned = vector_width(source, operands.target, mask, other, limit=widest) == widest
        rows, self._tile = _patch(source.num_cols)
        self._defines = {
            "TILE": self._tile,
            "ROWS_PER_BLOCK": rows,
            "ELEMENT": c_type(source.dtype),
            "WIDTH": widest if aligned else 1,
            "MASKED": mask is not None,
        }
        self._mask_frames = executor.device.array(operands.mask_frames.astype(np.int32)) if mask else None
        pointers = (
            address(source),
            address(mask),
            _pointer(self._mask_frames),
            _pointer(operands.coefficients),
        )
        sizes = source.stride, _strided(mask)[1], *source.shape, operands.rows_per_frame, operands.fold
        self._activation = np.array((pointers, sizes, operands.floor, 0), _ACTIVATION)

    def sums(self, name: str, rows: int, *args: Any) -> Launch:
        device, cols = self._executor.device, self._operands.source.num_cols
        tiles = ceil_div(cols, self._tile)
        slabs = max(1, min(_BLOCKS_PER_MULTIPROCESSOR * device.num_multiprocessors // tiles, rows // 128))
        partials, arrivals = (
            self._executor.allocate((tiles, slabs, 3, self._tile)),
            device.zeros(tiles, np.uint32),
        )
        return partial(self._launch, self._kernel(name), (tiles, slabs), *args, partials, arrivals)

    def elementwise(self, name: str, *args: Any) -> Launch:
        operands = self._operands
        blocks = operands.num_frames * patches_per_frame(operands.rows_per_frame, operands.source.num_cols)
        results = *_strided(operands.target), *_strided(operands.norms)
        return partial(self._launch, self._kernel(name), blocks, *args, *results)

    def _kernel(self, name: str) -> Kernel:
        return load_kernel(KERNELS / "activation.cu", name, **self._defines)

    def _launch(self, kernel: Kernel, grid: int | tuple[int, int], *args: Any) -> None:
        kernel(grid, _THREADS, self._activation, *args)


def _pointer(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr


def _strided(matrix: CuMatrix | None) -> tuple[CuMatrix | None, int]:
    return matrix, 0 if matrix is None else matrix.stride

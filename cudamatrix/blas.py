"""Matrix products on strided views, in place, on either device.

Both BLAS libraries are called through ctypes. CuPy's matmul refuses stream capture, and NumPy's has no beta.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudamatrix.device import BFLOAT16, Array, as_array, common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.threads import one_blas_thread, parallel_for

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_INPUT_AND_OUTPUT_TYPES = {(_FLOAT32,) * 2, (_FLOAT64,) * 2, (BFLOAT16,) * 2, (BFLOAT16, _FLOAT32)}
_MULTIPLIES_PER_THREAD = 1 << 22  # about twice the work that it takes to wake one
_ROW_MAJOR, _NO_TRANSPOSE = 101, 111  # CBLAS; a transpose is 112
# NumPy's BLAS: as bundled in its wheels, Apple's, and a system library. Each with its integer type.
_SGEMM_SYMBOLS = {
    "scipy_cblas_sgemm64_": ctypes.c_int64,
    "cblas_sgemm$NEWLAPACK$ILP64": ctypes.c_int64,
    "cblas_sgemm": ctypes.c_int,
}


class Operand(NamedTuple):
    """A batch of matrices as BLAS sees it. Sizes are after the transpose, and strides count elements."""

    address: int
    dtype: np.dtype
    transpose: bool
    rows: int
    cols: int
    row_stride: int
    batch_stride: int


def gemm(
    c: Array,
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    tf32: bool = False,
) -> None:
    """c = alpha * op(a) @ op(b) + beta * c, where op transposes on request. With beta = 0, c is not read.

    Each is (rows, cols) or (batch, rows, cols), with contiguous rows that do not overlap; a 2-D `a` or `b`
    serves the whole batch. a and b are both float32, float64 or bfloat16, and c is the same, or float32 for
    bfloat16. Sums are float32 or better, and repeatable. `tf32` lets a GPU round float32 inputs to 11 bits.
    Capturable. On the CPU, float32 takes no temporaries.
    """
    c, a, b = as_array(c), as_array(a), as_array(b)
    device = common_device(c, a, b)
    out, left, right = _operand(c, False), _operand(a, transpose_a), _operand(b, transpose_b)
    batch = c.shape[0] if c.ndim == 3 else 1
    batches_agree = all(x.ndim == 2 or (c.ndim == 3 and x.shape[0] == batch) for x in (a, b))
    if (left.rows, left.cols, right.cols) != (out.rows, right.rows, out.cols) or not batches_agree:
        product = f"{describe(a)}{'.T' * transpose_a} @ {describe(b)}{'.T' * transpose_b}"
        raise ShapeError(f"{product} does not give {describe(c)}")
    if a.dtype != b.dtype or (a.dtype, c.dtype) not in _INPUT_AND_OUTPUT_TYPES:
        raise ShapeError(f"there is no product of {a.dtype} and {b.dtype} into {c.dtype}; convert them first")
    if c.size == 0:
        return
    if device.is_gpu:
        from cudamatrix import cublas

        with device.selected():
            cublas.gemm(out, left, right, batch, alpha, beta, tf32)
    elif a.dtype == _FLOAT32 and c.flags.writeable and (sgemm := _find_sgemm()):
        with one_blas_thread:
            _cblas_gemm(sgemm, out, left, right, batch, alpha, beta)
    else:
        _numpy_gemm(c, a.mT if transpose_a else a, b.mT if transpose_b else b, alpha, beta)


def _operand(array: Array, transpose: bool) -> Operand:
    if array.ndim not in (2, 3):
        raise ShapeError(f"a matrix product takes 2-D or 3-D arrays, not {describe(array)}")
    rows, cols = array.shape[-2:]
    strides = [stride // array.itemsize for stride in array.strides]
    row_stride = strides[-2] if rows > 1 and array.size else max(cols, 1)
    if array.size and (row_stride < cols or (cols > 1 and strides[-1] != 1)):
        raise ShapeError(f"the rows of {describe(array)} overlap or are not contiguous; copy it first")
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    if transpose:
        rows, cols = cols, rows
    return Operand(address, array.dtype, transpose, rows, cols, row_stride, strides[0] * (array.ndim == 3))


@functools.cache
def _find_sgemm() -> Callable[..., None] | None:
    """The sgemm that NumPy links to."""
    library = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    for symbol, integer in _SGEMM_SYMBOLS.items():
        if sgemm := getattr(library, symbol, None):
            matrix, scalar = (ctypes.c_void_p, integer), ctypes.c_float
            sgemm.argtypes = (*[ctypes.c_int] * 3, *[integer] * 3, scalar, *matrix, *matrix, scalar, *matrix)
            sgemm.restype = None
            return sgemm
    return None


def _cblas_gemm(
    sgemm: Callable[..., None], c: Operand, a: Operand, b: Operand, batch: int, alpha: float, beta: float
) -> None:
    """Threads share out the batch, or else the longer side of c."""

    def at(x: Operand, item: int, row: int, col: int) -> tuple[int, int]:
        offset = col * x.row_stride + row if x.transpose else row * x.row_stride + col
        return x.address + 4 * (item * x.batch_stride + offset), x.row_stride

    def block(item: int, row: int, rows: int, col: int, cols: int) -> None:
        layout = _ROW_MAJOR, _NO_TRANSPOSE + a.transpose, _NO_TRANSPOSE + b.transpose, rows, cols, a.cols
        sgemm(*layout, alpha, *at(a, item, row, 0), *at(b, item, 0, col), beta, *at(c, item, row, col))

    def some_items(start: int, stop: int) -> None:
        for item in range(start, stop):
            block(item, 0, c.rows, 0, c.cols)

    def some_rows(start: int, stop: int) -> None:
        block(0, start, stop - start, 0, c.cols)

    def some_cols(start: int, stop: int) -> None:
        block(0, 0, c.rows, start, stop - start)

    if batch > 1:
        count, part = batch, some_items
    else:
        count, part = (c.rows, some_rows) if c.rows >= c.cols else (c.cols, some_cols)
    parallel_for(
        count, part, grain=1 + _MULTIPLIES_PER_THREAD * count // max(1, batch * c.rows * c.cols * a.cols)
    )


def _numpy_gemm(c: np.ndarray, a: np.ndarray, b: np.ndarray, alpha: float, beta: float) -> None:
    wide = np.promote_types(c.dtype, np.float32)
    product = alpha * (a.astype(wide, copy=False) @ b.astype(wide, copy=False))
    c[...] = product + beta * c.astype(wide, copy=False) if beta else product

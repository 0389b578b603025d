"""`CuMatrix`: a row-major matrix with a row stride, on either device, over memory that it may share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cudamatrix.blas import gemm
from cudamatrix.device import BFLOAT16, Array, Device, as_array, common_device, describe, device_of
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, c_type, ceil_div, load_kernel, vector_width

FLOAT_TYPES = (np.dtype(np.float32), BFLOAT16)


class CuMatrix:
    """Wraps a 2-D NumPy, CuPy or DLPack array whose rows are contiguous, without copying it.

    Element (r, c) lies `r * stride + c` elements from the first. Every method is capturable.
    """

    __slots__ = ("array", "device", "dtype", "num_cols", "num_rows", "stride")

    def __init__(self, array: Any) -> None:
        array = as_array(array)
        if array.ndim != 2:
            raise ShapeError(f"a matrix has two axes, but this is {describe(array)}")
        if not has_contiguous_rows(array):
            raise ShapeError(f"the rows of {describe(array)} are not contiguous; copy it to C order first")
        self.array: Array = array
        self.device: Device = device_of(array)
        self.dtype: np.dtype = array.dtype
        self.num_rows: int = array.shape[0]
        self.num_cols: int = array.shape[1]
        self.stride: int = array.strides[0] // array.itemsize

    @classmethod
    def zeros(cls, device: Device, num_rows: int, num_cols: int, dtype: DTypeLike = np.float32) -> CuMatrix:
        return cls(device.zeros((num_rows, num_cols), dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_cols

    def __repr__(self) -> str:
        return f"CuMatrix({describe(self.array)}, stride {self.stride}, on {self.device.name})"

    def row_range(self, start: int, count: int) -> CuMatrix:
        """A view of `count` rows from `start`."""
        return CuMatrix(self.array[_checked_range(start, count, self.num_rows, "rows")])

    def col_range(self, start: int, count: int) -> CuMatrix:
        """A view of `count` columns from `start`."""
        return CuMatrix(self.array[:, _checked_range(start, count, self.num_cols, "columns")])

    def set_zero(self) -> None:
        with self.device.selected():
            self.device.fill_zero(self.array)

    def copy_from(self, source: CuMatrix) -> None:
        """Copy a matrix of the same shape and device. Each is float32 or bfloat16; rounding is to nearest."""
        if source.shape != self.shape or self.dtype not in FLOAT_TYPES or source.dtype not in FLOAT_TYPES:
            raise ShapeError(f"cannot copy {describe(source.array)} into {describe(self.array)}")
        if not common_device(self, source).is_gpu:
            np.copyto(self.array, source.array, casting="unsafe")
            return
        width = vector_width(self, source)
        types = {"SOURCE": c_type(source.dtype), "DESTINATION": c_type(self.dtype)}
        with self.device.selected():
            kernel = load_kernel(KERNELS / "copy.cu", "copy_matrix", WIDTH=width, **types)
            launch = tile_launch(self.num_rows, self.num_cols // width)
            kernel(*launch, self, np.int64(self.stride), source, np.int64(source.stride), *self.shape)

    def add_mat_mat(
        self,
        alpha: float,
        a: CuMatrix,
        b: CuMatrix,
        beta: float,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        tf32: bool = False,
    ) -> None:
        """self = alpha * op(a) @ op(b) + beta * self. See `cudamatrix.blas.gemm`."""
        gemm(self, a, b, alpha=alpha, beta=beta, transpose_a=transpose_a, transpose_b=transpose_b, tf32=tf32)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """A view for NumPy. A matrix on a GPU refuses, as CuPy's arrays do: use `device.to_host`."""
        return np.asarray(self.array, dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self.array.__cuda_array_interface__

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def has_contiguous_rows(array: Array) -> bool:
    return array.strides[-1] == array.itemsize or array.size == 0 or array.shape[-1] == 1


def tile_launch(rows: int, cols: int, threads: int = 256) -> tuple[tuple[int, int], tuple[int, int]]:
    """Grid and block for one thread an item, in blocks no wider than a row needs.

    Rows go to (blockIdx.x, threadIdx.y). Columns go to (blockIdx.y, threadIdx.x), and the kernel loops over
    them by the grid's width, which CUDA limits.
    """
    across = min(threads, 1 << max(cols - 1, 0).bit_length())
    while across > 32 and -cols % across > cols // 8:  # leave at most an eighth of the threads idle
        across //= 2
    down = threads // across
    return (ceil_div(rows, down), min(ceil_div(cols, across), 65535)), (across, down)


def _checked_range(start: int, count: int, size: int, what: str) -> slice:
    if not 0 <= start <= start + count <= size:
        raise ShapeError(f"cannot take {count} {what} from {start} of a matrix that has {size}")
    return slice(start, start + count)

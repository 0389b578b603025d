"""cuBLAS through ctypes, which behaves the same under every CuPy and CUDA release that we support.

Each stream has its own handle and workspace. So cuBLAS never allocates, which lets a product be captured, and
products on different streams neither share scratch memory nor change their algorithm from run to run.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from cudamatrix.device import BFLOAT16
from cudamatrix.errors import DeviceError

if TYPE_CHECKING:
    from cudamatrix.blas import Operand

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper and later
_TALL = 4096  # rows
_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float64): 1, BFLOAT16: 14}  # cudaDataType_t
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOC_FAILED = 3


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except RuntimeError:
        raise DeviceError("cuBLAS was not found; install this package's [cuda12] or [cuda13] extra") from None
    head: tuple[Any, ...] = (c_void_p, *[c_int] * 5, c_void_p)
    matrix: tuple[Any, ...] = (c_void_p, c_int, c_int)
    batched = (*matrix, c_longlong)
    library.cublasGemmEx.argtypes = (*head, *matrix, *matrix, c_void_p, *matrix, c_int, c_int)
    library.cublasGemmStridedBatchedEx.argtypes = (
        *head,
        *batched,
        *batched,
        c_void_p,
        *batched,
        *[c_int] * 3,
    )
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status == _ALLOC_FAILED:
        raise MemoryError("cuBLAS ran out of GPU memory")
    if status:
        raise DeviceError(f"cuBLAS failed: {_library().cublasGetStatusString(status).decode()}")


class _Handle:
    def __init__(self, stream: int, workspace_bytes: int) -> None:
        library = _library()
        self.lock = threading.Lock()
        self.pointer = c_void_p()
        self._workspace = cupy.empty(max(workspace_bytes, 1), np.uint8)
        workspace = c_void_p(self._workspace.data.ptr), c_size_t(workspace_bytes)
        _check(library.cublasCreate_v2(byref(self.pointer)))
        _check(library.cublasSetStream_v2(self.pointer, c_void_p(stream)))  # first: it resets the workspace
        _check(library.cublasSetWorkspace_v2(self.pointer, *workspace))
        _check(library.cublasSetMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION))


@functools.cache
def _handle(gpu: int, stream: int, workspace_bytes: int) -> _Handle:
    return _Handle(stream, workspace_bytes)


def gemm(c: Operand, a: Operand, b: Operand, batch: int, alpha: float, beta: float, tf32: bool) -> None:
    """Queue c = alpha * a @ b + beta * c. cuBLAS is column-major, so it is asked for c' = b' @ a'."""
    library = _library()
    # Such a product fills the card without splitting its sums. With a workspace, cuBLAS would first clear it.
    workspace_bytes = 0 if a.dtype == BFLOAT16 and c.rows >= _TALL and not a.transpose else _WORKSPACE_BYTES
    handle = _handle(cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr, workspace_bytes)
    if a.dtype == np.float64:
        compute, scalars = _COMPUTE_64F, (byref(ctypes.c_double(alpha)), byref(ctypes.c_double(beta)))
    else:
        compute = _COMPUTE_32F_FAST_TF32 if tf32 and a.dtype == np.float32 else _COMPUTE_32F
        scalars = byref(ctypes.c_float(alpha)), byref(ctypes.c_float(beta))

    def matrix(x: Operand) -> tuple[int, ...]:
        single = x.address, _DATA_TYPES[x.dtype], x.row_stride
        return single if batch == 1 else (*single, x.batch_stride)

    sizes = b.transpose, a.transpose, c.cols, c.rows, a.cols
    arguments = handle.pointer, *sizes, scalars[0], *matrix(b), *matrix(a), scalars[1], *matrix(c)
    with handle.lock:
        if batch == 1:
            _check(library.cublasGemmEx(*arguments, compute, _DEFAULT_ALGORITHM))
        else:
            _check(library.cublasGemmStridedBatchedEx(*arguments, batch, compute, _DEFAULT_ALGORITHM))

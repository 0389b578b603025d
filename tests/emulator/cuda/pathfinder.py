"""Finds the stand-in cuBLAS, whose products NumPy computes."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from cupy.cuda import Stream
from emulator_build import runtime

_TYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float64), 14: np.dtype(ml_dtypes.bfloat16)}
_COMPUTE_64F, _COMPUTE_TF32, _INVALID_VALUE = 70, 77, 7


def _matrices(batch, rows, cols, address, data_type, leading, stride, transpose):
    """A view of column-major matrices, or None where cuBLAS would refuse."""
    dtype = _TYPES[data_type]
    rows, cols = (cols, rows) if transpose else (rows, cols)
    if leading < max(rows, 1):
        return None
    if rows * cols == 0:
        view = np.empty((batch, rows, cols), dtype)
    else:
        span = (batch - 1) * stride + (cols - 1) * leading + rows
        flat = np.frombuffer((ctypes.c_char * (span * dtype.itemsize)).from_address(address), dtype)
        strides = [step * dtype.itemsize for step in (stride, 1, leading)]
        view = np.ndarray((batch, rows, cols), dtype, flat, strides=strides)
    return view.mT if transpose else view


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_long))
def _gemm(values):
    stream, workspace, m, n, k, batch, compute, *scalars = values[:9]
    a, b, c = (
        _matrices(batch, *size, *values[i : i + 5]) for i, *size in [(9, m, k), (14, k, n), (19, m, n)]
    )
    if a is None or b is None or c is None or not workspace:
        return _INVALID_VALUE
    wide = np.dtype(np.float64 if compute == _COMPUTE_64F else np.float32)
    alpha, beta = (np.frombuffer(ctypes.string_at(address, wide.itemsize), wide)[0] for address in scalars)

    def widen(x):
        x = x.astype(wide)
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(wide) if compute == _COMPUTE_TF32 else x

    def multiply():
        with np.errstate(all="ignore"):
            c[...] = alpha * (widen(a) @ widen(b)) + (beta * c.astype(wide) if beta else 0)

    Stream.by_pointer[stream].submit(multiply)
    return 0


def load_nvidia_dynamic_lib(name):
    assert name == "cublas"
    ctypes.c_void_p.in_dll(runtime(), "emulator_gemm").value = ctypes.cast(_gemm, ctypes.c_void_p).value
    return SimpleNamespace(abs_path=runtime()._name)

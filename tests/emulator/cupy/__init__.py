"""Stands in for CuPy: see ../README.md. Functions that are not defined here are NumPy's, on device arrays."""

import functools
from types import SimpleNamespace

import numpy as np

from cupy import cuda
from cupy.arrays import asarray, asnumpy, compute, empty, from_dlpack, ndarray, zeros
from cupy.kernels import RawModule

__all__ = ["RawModule", "asarray", "asnumpy", "cuda", "empty", "from_dlpack", "ndarray", "zeros"]
__version__ = "emulated"


def _as_strided(array, shape, strides):
    return ndarray.over(np.ndarray(shape, array.dtype, *_place(array), strides), array.allocation)


def _place(array):
    buffer = array.allocation.buffer
    return buffer, array.data.ptr - buffer.ctypes.data


lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))


def __getattr__(name):
    value = getattr(np, name)
    return functools.partial(compute, value) if callable(value) and not isinstance(value, type) else value

"""Stands in for CuPy: see ../README.md. Functions that are not defined here are NumPy's, on device arrays."""

import functools

import numpy as np

from cupy import cuda
from cupy.arrays import asarray, asnumpy, compute, empty, from_dlpack, ndarray, zeros
from cupy.kernels import RawModule, driver

__all__ = ["RawModule", "asarray", "asnumpy", "cuda", "empty", "from_dlpack", "ndarray", "zeros"]
__version__ = "emulated"

cuda.driver = driver


def __getattr__(name):
    value = getattr(np, name)
    return functools.partial(compute, value) if callable(value) and not isinstance(value, type) else value

"""What CuPy does not offer of the CUDA driver, through ctypes."""

import ctypes
import functools
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

import numpy as np

from cudamatrix.errors import DeviceError

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_EARLY_LAUNCHES = (9, 0), 12030  # the compute capability, and the driver that can capture them


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("extents", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("num_attributes", c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Raises `OSError` if there is no driver."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def can_launch_early(gpu: int) -> bool:
    from cudamatrix.gpu import open_gpu, runtime

    capability, version = _EARLY_LAUNCHES
    return open_gpu(gpu).compute_capability >= capability and runtime.driverGetVersion() >= version


def launch_early(
    function: int,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    arguments: tuple[Any, ...],
    shared_bytes: int,
) -> None:
    """Queue a kernel that may start before the previous one of the current stream has ended."""
    from cudamatrix.gpu import cupy

    values = [np.array(x if isinstance(x, np.generic | np.ndarray) else x.data.ptr) for x in arguments]
    pointers = (c_void_p * len(values))(*(value.ctypes.data for value in values))
    attribute = (c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
    extents, stream = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]), cupy.cuda.get_current_stream().ptr
    config = _LaunchConfig(extents, shared_bytes, stream, ctypes.addressof(attribute), 1)
    if status := library().cuLaunchKernelEx(byref(config), c_void_p(function), pointers, None):
        raise DeviceError(f"a kernel could not be launched (CUDA error {status})")

"""The host's side of kernels/boxes.cuh, for a device that `has_boxes`."""

import ctypes
import functools
from ctypes import c_uint32, c_uint64, c_void_p

import numpy as np

from cudamatrix.device import Device
from cudamatrix.errors import DeviceError
from cudamatrix.kernel import Struct
from cudamatrix.matrix import CuMatrix

BOX = 64
TENSOR_MAP = np.dtype((np.void, 128))

_BOX_BYTES, _ALIGNMENT, _STATIC_BYTES = 2 * BOX * BOX, 1024, 1024
_BFLOAT16, _SWIZZLE_128, _FETCH_256 = 9, 3, 3  # the driver's codes


def most_boxes(device: Device) -> int:
    return (device.shared_memory_per_block - _ALIGNMENT - _STATIC_BYTES) // _BOX_BYTES


def shared_bytes(boxes: int) -> int:
    return boxes * _BOX_BYTES + _ALIGNMENT


def tensor_map(matrix: CuMatrix) -> Struct:
    """Of a bfloat16 matrix whose rows start on multiples of 16 bytes."""
    memory = np.zeros(2 * TENSOR_MAP.itemsize, np.uint8)
    result = memory[-memory.ctypes.data % TENSOR_MAP.itemsize :][: TENSOR_MAP.itemsize]
    row_bytes = 2 * matrix.stride + -2 * matrix.stride % 16  # a lone row may have any stride
    status = _driver().cuTensorMapEncodeTiled(
        *(c_void_p(result.ctypes.data), _BFLOAT16, 2, c_void_p(matrix.array.data.ptr)),
        *((c_uint64 * 2)(matrix.num_cols, matrix.num_rows), (c_uint64 * 1)(row_bytes)),
        *((c_uint32 * 2)(BOX, BOX), (c_uint32 * 2)(1, 1), 0, _SWIZZLE_128, _FETCH_256, 0),
    )
    if status:
        raise DeviceError(f"the driver cannot map {matrix} for bulk copies (error {status})")
    return result.view(TENSOR_MAP)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")

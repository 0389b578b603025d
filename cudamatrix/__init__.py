"""Matrices and memory-bound operations on the CPU (NumPy, Numba) and on CUDA GPUs (CuPy).

The public names are imported on first use, so that importing the package costs nothing.
"""

import importlib
from typing import Any

_HOMES = {
    "ColorOptions": "cudamatrix.color",
    "CuMatrix": "cudamatrix.matrix",
    "add_maximum_grad": "cudamatrix.maximum_grad",
    "avg_pool2d": "cudamatrix.pooling",
    "avg_pool2d_backward": "cudamatrix.pooling",
    "color_matrix": "cudamatrix.color",
    "max_pool2d": "cudamatrix.pooling",
    "max_pool2d_backward": "cudamatrix.pooling",
    "select_device": "cudamatrix.device",
    "softmax_cross_entropy": "cudamatrix.loss",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cudamatrix' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

"""The backward pass of a leaky ReLU whose output has two consumers, in one pass over memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudamatrix.device import Array, as_array, common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, c_type, load_kernel, vector_width
from cudamatrix.matrix import FLOAT_TYPES, has_contiguous_rows, tile_launch
from cudamatrix.threads import for_each_chunk


def add_maximum_grad(a: Any, b: Any, c: Any, d: Any, *, slope: float = 0.2, out: Any = None) -> Array:
    """slope * (a + b) where d <= c, and a + b elsewhere, NaN in c or d included.

    This is the gradient of max(c, d) with c = slope * x and d = x, given two incoming gradients a and b.
    All have one shape, and are all float32 or all bfloat16. c may be None, for zero. A slope of 0 gives 0
    even for an infinite gradient. `out` is contiguous or a matrix with contiguous rows, and may be an input.
    The call is capturable if `out` is given and the inputs are laid out so too.
    """
    arrays: list[Array] = [None if x is None else as_array(x) for x in (a, b, c, d, out)]
    device, first = common_device(*arrays), arrays[0]
    if first.dtype not in FLOAT_TYPES:
        raise ShapeError(f"add_maximum_grad takes float32 or bfloat16, not {first.dtype}")
    for x in arrays:
        if x is not None and (x.shape, x.dtype) != (first.shape, first.dtype):
            raise ShapeError(
                f"add_maximum_grad takes arrays of one kind, not {describe(first)} and {describe(x)}"
            )
    result = arrays[4] = device.empty(first.shape, first.dtype) if out is None else arrays[4]
    if not (result.flags.c_contiguous or (result.ndim == 2 and has_contiguous_rows(result))):
        raise ShapeError("out must be contiguous, or a matrix with contiguous rows")
    if result.size:
        with device.selected():
            (_on_gpu if device.is_gpu else _on_cpu)(*_as_matrices(arrays), slope=float(slope))
    return result


def _as_matrices(arrays: list[Array]) -> list[Array]:
    """One long row each if all are contiguous. An input that fits neither layout is copied."""
    if arrays[0].ndim != 2 or all(x is None or x.flags.c_contiguous for x in arrays):
        arrays = [None if x is None else x.reshape(1, -1) for x in arrays]
    return [x if x is None or has_contiguous_rows(x) else x.copy() for x in arrays]


def _on_gpu(*matrices: Array, slope: float) -> None:
    out = matrices[-1]
    rows, cols = out.shape
    width = vector_width(*matrices, limit=16 // out.itemsize)
    kernel = load_kernel(
        KERNELS / "maximum_grad.cu", "add_maximum_grad", ELEMENT=c_type(out.dtype), WIDTH=width
    )
    strides = [0 if x is None else x.strides[0] // x.itemsize for x in matrices]
    kernel(*tile_launch(rows, cols // width), *matrices, *map(np.int64, (*strides, rows, cols)), slope)


def _on_cpu(*matrices: Array, slope: float) -> None:
    a, b, c, d, out = (x[0] if x is not None and len(x) == 1 else x for x in matrices)

    def some(part: slice) -> None:
        g = np.add(a[part], b[part], dtype=np.float32)
        out[part] = np.where(d[part] <= (0 if c is None else c[part]), slope * g if slope else 0, g)

    for_each_chunk(len(out), out.size // len(out), some)

"""Max and average pooling of float32 NCHW images, forward and backward.

Output (i, j) scans, row by row, the window of size `kernel` whose corner is (i, j) * stride - padding, and
skips the taps outside the image. An axis of n inputs has (n + 2 * padding - kernel) // stride + 1 outputs.
Each setting is a number or a (height, width) pair, and the stride defaults to the kernel.

The backward passes add each input's terms in the scan order of the outputs, so they repeat bit for bit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudamatrix.device import Array, Device, as_array, common_device, describe, device_of
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, Kernel, ceil_div, load_kernel, vector_width
from cudamatrix.threads import parallel_for

Pair = int | Sequence[int]

_MAX_INDEX = 2**31 - 1024  # pixels in a plane, and threads in a launch
_THREADS = 128
_BACKWARD_ROWS = 4


class _Window(NamedTuple):
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    count_include_pad: bool


def max_pool2d(x: Any, *, kernel: Pair, stride: Pair | None = None, padding: Pair = 0) -> tuple[Array, Array]:
    """Returns each window's maximum, and its int32 position `row * width + col` within its plane.

    The first of a tie wins, and NaN beats every number. A window that is all padding gives -inf and -1.
    """
    return _forward(x, _window(kernel, stride, padding, False), average=False)


def max_pool2d_backward(
    dy: Any,
    index: Any,
    input_shape: Sequence[int],
    *,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
) -> Array:
    """The gradient of x, given that of the maxima, and `index` from `max_pool2d` with the same settings."""
    return _backward(
        dy, _images(index, "index", np.int32), input_shape, _window(kernel, stride, padding, False)
    )


def avg_pool2d(
    x: Any, *, kernel: Pair, stride: Pair | None = None, padding: Pair = 0, count_include_pad: bool = False
) -> Array:
    """Each window's sum over its number of taps: those inside the image, or all. All padding gives 0."""
    return _forward(x, _window(kernel, stride, padding, count_include_pad), average=True)[0]


def avg_pool2d_backward(
    dy: Any,
    input_shape: Sequence[int],
    *,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    count_include_pad: bool = False,
) -> Array:
    """The gradient of x, given that of the result of `avg_pool2d` with the same settings."""
    return _backward(dy, None, input_shape, _window(kernel, stride, padding, count_include_pad))


def _forward(x: Any, window: _Window, average: bool) -> tuple[Array, Array]:
    x = _images(x, "x", np.float32)
    device, shape = device_of(x), _output_shape(x.shape, window)
    y, index = device.empty(shape), None if average else device.empty(shape, np.int32)
    _run(device, "pool_forward", window, x, y, index)
    return y, index


def _backward(dy: Any, index: Array | None, input_shape: Sequence[int], window: _Window) -> Array:
    dy = _images(dy, "dy", np.float32)
    device, shape = common_device(dy, index), _output_shape(tuple(input_shape), window)
    for array in (dy,) if index is None else (dy, index):
        if array.shape != shape:
            raise ShapeError(f"pooling {list(input_shape)} gives {list(shape)}, not {list(array.shape)}")
    dx = device.empty(tuple(input_shape))
    _run(device, "pool_backward", window, dy, dx, index)
    return dx


def _run(device: Device, name: str, window: _Window, *arrays: Array) -> None:
    """Run the kernel or CPU function `name` on a source, a result and an index (None for averages)."""
    if arrays[1].size == 0:
        return
    with device.selected():
        arrays = tuple(x if x is None or x.flags.c_contiguous else x.copy() for x in arrays)
        if device.is_gpu:
            _launch(name, window, *arrays)
            return
    from cudamatrix import pooling_cpu

    function, planes = getattr(pooling_cpu, name), math.prod(arrays[1].shape[:2])
    parallel_for(planes, lambda start, stop: function(*window, *_some_planes(arrays, start, stop)))


def _launch(name: str, window: _Window, source: Array, result: Array, index: Array | None) -> None:
    forward = name == "pool_forward"
    inputs, outputs = (source, result) if forward else (result, source)
    width = vector_width(source if forward else None, result)
    kernel = _kernel(name, window, width, index is None)
    sizes = *inputs.shape[2:], *outputs.shape[2:], window.count_include_pad
    batch, channels, rows, cols = result.shape
    planes, tiles = batch * channels, ceil_div(rows, 1 if forward else _BACKWARD_ROWS) * (cols // width)
    step, arrays = _MAX_INDEX // tiles, (source, result, index)
    for start in range(0, planes, step):
        count = min(step, planes - start)
        part = arrays if count == planes else _some_planes(arrays, start, start + count)
        kernel(ceil_div(count * tiles, _THREADS), _THREADS, *sizes, count, *part)


@functools.cache
def _kernel(name: str, window: _Window, width: int, average: bool) -> Kernel:
    settings = (*window.kernel, *window.stride, *window.padding)
    defines = dict(zip(("KH", "KW", "SH", "SW", "PH", "PW"), settings, strict=True))
    return load_kernel(
        KERNELS / "pooling.cu", name, **defines, WIDTH=width, ROWS=_BACKWARD_ROWS, AVERAGE=average
    )


def _some_planes(arrays: Sequence[Array], start: int, stop: int) -> Sequence[Array]:
    return [None if x is None else x.reshape(len(x) * x.shape[1], *x.shape[2:])[start:stop] for x in arrays]


def _images(data: Any, name: str, dtype: type) -> Array:
    array = as_array(data)
    if array.ndim != 4 or array.dtype != dtype:
        raise ShapeError(
            f"{name} must be {np.dtype(dtype)} (batch, channels, height, width), not {describe(array)}"
        )
    return array


def _window(kernel: Pair, stride: Pair | None, padding: Pair, count_include_pad: bool) -> _Window:
    sizes = _pair(kernel, "kernel", 1)
    steps = sizes if stride is None else _pair(stride, "stride", 1)
    return _Window(sizes, steps, _pair(padding, "padding", 0), bool(count_include_pad))


def _pair(value: Pair, name: str, least: int) -> tuple[int, int]:
    try:
        height, width = map(operator.index, value if isinstance(value, Sequence) else (value, value))
        if least <= height < 2**28 and least <= width < 2**28:
            return height, width
    except (TypeError, ValueError):
        pass
    raise ShapeError(f"{name} must be one or two integers from {least} to 2^28, not {value!r}")


@functools.lru_cache
def _output_shape(shape: tuple[int, ...], window: _Window) -> tuple[int, ...]:
    if len(shape) != 4 or min(shape) < 0:
        raise ShapeError(f"the input's shape must be (batch, channels, height, width), not {shape}")
    padded = [size + 2 * padding for size, padding in zip(shape[2:], window.padding, strict=True)]
    if padded[0] * padded[1] > _MAX_INDEX:
        raise ShapeError(f"a padded plane of {padded[0]} by {padded[1]} is too large for int32 positions")
    if padded[0] < window.kernel[0] or padded[1] < window.kernel[1]:
        raise ShapeError(f"a kernel of {window.kernel} does not fit a padded image of {tuple(padded)}")
    axes = zip(padded, window.kernel, window.stride, strict=True)
    return *shape[:2], *((size - kernel) // stride + 1 for size, kernel, stride in axes)

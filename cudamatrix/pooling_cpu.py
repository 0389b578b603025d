"""The CPU back end of `cudamatrix.pooling`, on (planes, height, width). With no index, pooling averages."""

from __future__ import annotations

import numpy as np

from cudamatrix.jit import jit

Pair = tuple[int, int]


@jit()
def _inside(position: int, axis: int, kernel: Pair, stride: Pair, padding: Pair, size: int) -> Pair:
    """The half-open range of a window's taps that lie in the image, along one axis."""
    start = position * stride[axis] - padding[axis]
    return max(start, 0), max(start, 0, min(start + kernel[axis], size))


@jit()
def pool_forward(
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    include_pad: bool,
    x: np.ndarray,
    y: np.ndarray,
    index: np.ndarray | None,
) -> None:
    _, height, width = x.shape
    for plane, i in np.ndindex(y.shape[:2]):
        top, bottom = _inside(i, 0, kernel, stride, padding, height)
        for j in range(y.shape[2]):
            left, right = _inside(j, 1, kernel, stride, padding, width)
            total, best, at = np.float32(0), np.float32(-np.inf), -1
            for row in range(top, bottom):
                for col in range(left, right):
                    value = x[plane, row, col]
                    total += value
                    wins = (value > best) | (value != value) | (at < 0)
                    best, at = value if wins else best, row * width + col if wins else at
            if index is None:
                taps = kernel[0] * kernel[1] if include_pad else max(1, (bottom - top) * (right - left))
                y[plane, i, j] = total / np.float32(taps)
            else:
                y[plane, i, j], index[plane, i, j] = best, at


@jit()
def pool_backward(
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    include_pad: bool,
    dy: np.ndarray,
    dx: np.ndarray,
    index: np.ndarray | None,
) -> None:
    _, height, width = dx.shape
    for plane in range(len(dx)):
        dx[plane] = 0
        for i, j in np.ndindex(dy.shape[1:]):
            top, bottom = _inside(i, 0, kernel, stride, padding, height)
            left, right = _inside(j, 1, kernel, stride, padding, width)
            if index is None:
                taps = kernel[0] * kernel[1] if include_pad else max(1, (bottom - top) * (right - left))
                share = dy[plane, i, j] / np.float32(taps)
                for row in range(top, bottom):
                    for col in range(left, right):
                        dx[plane, row, col] += share
            else:
                row, col = divmod(index[plane, i, j], max(width, 1))
                if top <= row < bottom and left <= col < right:
                    dx[plane, row, col] += dy[plane, i, j]

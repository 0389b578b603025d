"""Max pooling as Kaldi's MaxpoolingComponent does it with pool-z-size=1.

Each row of a matrix is an (x, y, z) image with z fastest, and so is each row of the result. There is no
padding. Every input that ties for a pool's maximum gets that pool's whole gradient, so the backward pass
compares values instead of keeping indices.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudamatrix.device import common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, c_type, load_kernel, vector_width
from cudamatrix.matrix import FLOAT_TYPES, CuMatrix, tile_launch
from cudamatrix.threads import for_each_chunk

_GEOMETRY = np.dtype([("outer", "i4", 4), ("inner", "i4", 4), ("channels", "i4")])


@dataclass(frozen=True)
class RowPooling:
    """Both passes are capturable, and take matrices that are each float32 or bfloat16."""

    image: tuple[int, int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int]

    def __post_init__(self) -> None:
        if min(*self.image, *self.kernel, *self.stride) < 1 or min(self.pooled) < 1:
            raise ShapeError(f"sizes must be positive and the kernel must fit the image: {self}")

    @property
    def pooled(self) -> tuple[int, ...]:
        """The shape of the image in a row of the result."""
        axes = zip(self.image, self.kernel, self.stride, strict=False)
        return *((size - kernel) // stride + 1 for size, kernel, stride in axes), self.image[2]

    def forward(self, x: CuMatrix, y: CuMatrix) -> None:
        """y = the maximum of each pool of x, or NaN if it holds one."""
        self._check([x], [y])
        if x.device.is_gpu:
            self._launch("max_pool_rows", X=x, Y=y)
            return

        def some_rows(rows: slice) -> None:
            image = self._images(x, rows, self.image)
            best = np.full((len(image), *self.pooled), -np.inf, np.float32)
            for tap in self._taps():
                np.maximum(best, image[tap], out=best)
            y.array[rows] = best.reshape(len(image), -1)

        for_each_chunk(x.num_rows, x.num_cols, some_rows)

    def backward(self, x: CuMatrix, y: CuMatrix, dy: CuMatrix, dx: CuMatrix) -> None:
        """dx = the sum of dy over the pools whose maximum y equals x."""
        self._check([x, dx], [y, dy])
        if y.dtype.itemsize < x.dtype.itemsize:
            raise ShapeError("maxima rounded to bfloat16 cannot be matched with float32 inputs")
        if x.device.is_gpu:
            self._launch("max_pool_rows_backward", X=x, Y=y, DY=dy, DX=dx)
            return

        def some_rows(rows: slice) -> None:
            image = self._images(x, rows, self.image)
            best, gradient = self._images(y, rows, self.pooled), self._images(dy, rows, self.pooled)
            total = np.zeros_like(image)
            for tap in self._taps():
                total[tap] += np.where(image[tap] == best, gradient, 0)
            dx.array[rows] = total.reshape(len(image), -1)

        for_each_chunk(x.num_rows, x.num_cols, some_rows)

    def _check(self, inputs: list[CuMatrix], outputs: list[CuMatrix]) -> None:
        common_device(*inputs, *outputs)
        for matrices, image in (inputs, self.image), (outputs, self.pooled):
            shape = inputs[0].num_rows, math.prod(image)
            for matrix in matrices:
                if matrix.shape != shape or matrix.dtype not in FLOAT_TYPES:
                    raise ShapeError(
                        f"{self} needs float32 or bfloat16{list(shape)}, not {describe(matrix.array)}"
                    )

    def _taps(self) -> Iterator[tuple[slice, ...]]:
        """For each position in the kernel, the slice of the images that every pool has there."""
        axes = [
            [slice(tap, tap + (pools - 1) * stride + 1, stride) for tap in range(kernel)]
            for kernel, stride, pools in zip(self.kernel, self.stride, self.pooled, strict=False)
        ]
        return itertools.product([slice(None)], *axes)

    @staticmethod
    def _images(matrix: CuMatrix, rows: slice, shape: tuple[int, ...]) -> np.ndarray:
        return matrix.array[rows].astype(np.float32, copy=False).reshape(-1, *shape)

    def _launch(self, name: str, **matrices: CuMatrix) -> None:
        """One thread a vector of the last matrix. The keywords name the kernel's element types."""
        *_, result = matrices.values()
        width = math.gcd(self.image[2], vector_width(*matrices.values()))
        types = {key: c_type(matrix.dtype) for key, matrix in matrices.items()}
        axes = zip(self.image, self.kernel, self.stride, self.pooled, strict=False)
        arguments: list[Any] = [np.array((*axes, self.image[2]), _GEOMETRY), result.num_rows]
        for matrix in matrices.values():
            arguments += matrix, np.int64(matrix.stride)
        with result.device.selected():
            kernel = load_kernel(KERNELS / "row_pooling.cu", name, WIDTH=width, **types)
            kernel(*tile_launch(result.num_rows, result.num_cols // width), *arguments)

"""Convolution over time and height, its transpose and its gradient, with no copied patches.

The k-th time offset of output row r reads row r + k * row_step of the source. Within a row, the inputs of
consecutive height offsets lie side by side, and so do their weights. So the part of an output height that
comes from one time is a plain product with a window of the source's columns, and heights whose windows are
alike make one batch. That is the general path. On tensor cores, `convolution_gpu` has a kernel each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import VECTOR, View
from chain.nnet.components.convolution import TimeHeightConvolutionComponent
from chain.nnet.executor import Executor, Launch, Op, in_turn
from chain.nnet.ops import convolution_gpu
from chain.nnet.ops.basic import Clear, Product, Together
from chain.nnet.parameters import Layer
from cudamatrix.device import Array
from cudamatrix.kernel import ceil_div


class Windows(NamedTuple):
    """Output `heights` that read a run of offsets, the first of them from column `col` of the source."""

    time: int
    heights: range
    col: int
    weights: slice


@dataclass(eq=False)
class Convolution(Op):
    target: View
    source: View
    layer: Layer
    row_step: int

    @property
    def component(self) -> TimeHeightConvolutionComponent:
        assert isinstance(self.layer.component, TimeHeightConvolutionComponent)
        return self.layer.component

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        c, w = self.component, self.layer.operand
        operands = (
            executor.matrix(self.source),
            executor.matrix(self.target),
            self.row_step,
            executor.matrix(w),
        )
        if launch := convolution_gpu.convolve(executor, c, *operands, transpose=False):
            return launch
        y = self.by_height(executor, self.target)
        bias = w[:, self.layer.shape.linear_cols :][:, :1]
        products = [Product(y, _ones(executor, self.target.rows, w.dtype), bias, transpose_b=True)]
        for heights, x, cols in self.windows(executor, self.source):
            products.append(Product(y[heights], x, w[:, cols], transpose_b=True, beta=1))
        return executor.bind(products)

    def by_height(self, executor: Executor, y: View) -> Array:
        """A view (heights, rows, filters) of a matrix like the target."""
        return executor.array(y).reshape(y.rows, self.component.height_out, -1).transpose(1, 0, 2)

    def windows(
        self, executor: Executor, x: View, *, disjoint: bool = False
    ) -> Iterator[tuple[slice, Array, slice]]:
        """Each batch's output heights, its view (heights, rows, columns) of `x`, and its weights' columns."""
        c, matrix = self.component, executor.array(x)
        for time, heights, col, cols in _windows(c):
            width, pitch = cols.stop - cols.start, c.height_subsample_out * c.num_filters_in
            apart = min(ceil_div(width, pitch), len(heights)) if disjoint else 1
            for phase in range(apart):
                view = executor.device.xp.lib.stride_tricks.as_strided(
                    matrix[time * self.row_step :, col + phase * pitch :],
                    (len(heights[phase::apart]), self.target.rows, width),
                    (apart * pitch * matrix.itemsize, *matrix.strides),
                )
                yield slice(heights[phase], heights.stop, apart), view, cols


@dataclass(eq=False)
class ConvolutionBackward(Op):
    """target = the derivative of the forward pass's source."""

    target: View
    deriv: View
    forward: Convolution

    def bind(self, executor: Executor) -> Launch:
        op, w = self.forward, self.forward.layer.operand
        operands = executor.matrix(self.target), executor.matrix(self.deriv), op.row_step, executor.matrix(w)
        if launch := convolution_gpu.convolve(executor, op.component, *operands, transpose=True):
            return launch
        dy, windows = op.by_height(executor, self.deriv), op.windows(executor, self.target, disjoint=True)
        products = [Product(dx, dy[heights], w[:, cols], beta=1) for heights, dx, cols in windows]
        return executor.bind([Clear(self.target), *products])


@dataclass(eq=False)
class ConvolutionGradient(Op):
    """Sets the layer's gradient, as a sum of parts in a fixed order."""

    deriv: View
    forward: Convolution

    def bind(self, executor: Executor) -> Launch:
        op, gradient = self.forward, self.forward.layer.gradient
        operands = executor.matrix(op.source), executor.matrix(self.deriv), op.row_step
        launch, parts = convolution_gpu.correlate(executor, op.component, *operands) or self._parts(executor)
        ones = executor.device.array(np.ones((1, len(parts)), np.float32))
        total = Product(gradient.reshape(1, -1), ones, parts.reshape(len(parts), -1))
        return in_turn(launch, total.bind(executor))

    def _parts(self, executor: Executor) -> tuple[Launch, Array]:
        """One for each output height."""
        op, shape = self.forward, self.forward.layer.shape
        dy = op.by_height(executor, self.deriv)
        parts = executor.allocate((len(dy), shape.rows, shape.stride))
        ones = _ones(executor, self.deriv.rows, dy.dtype)
        products = [Product(parts[:, :, shape.linear_cols : shape.cols], dy, ones, transpose_a=True)]
        for heights, x, cols in op.windows(executor, op.source):
            products.append(Product(parts[heights, :, cols], dy[heights], x, transpose_a=True))
        return executor.bind([Clear(parts.reshape(len(dy), -1)), Together(products)]), parts


def _windows(c: TimeHeightConvolutionComponent) -> Iterator[Windows]:
    batches: dict[tuple[int, int], list[int]] = defaultdict(list)  # by the run's first and last offset
    for height in range(c.height_out):
        runs: list[list[int]] = []
        for index, (dt, dh) in enumerate(c.offsets):
            if not 0 <= height * c.height_subsample_out + dh < c.height_in:
                continue
            if runs and c.offsets[runs[-1][1]] == (dt, dh - 1):
                runs[-1][1] = index
            else:
                runs.append([index, index])
        for first, last in runs:
            batches[first, last].append(height)
    for (first, last), heights in batches.items():
        (dt, dh), filters = c.offsets[first], c.num_filters_in
        col = (heights[0] * c.height_subsample_out + dh) * filters
        cols = slice(first * filters, (last + 1) * filters)
        yield Windows(c.time_offsets.index(dt), range(heights[0], heights[-1] + 1), col, cols)


def _ones(executor: Executor, rows: int, dtype: np.dtype) -> Array:
    return executor.device.array(np.ones((rows, VECTOR), dtype))[:, :1]

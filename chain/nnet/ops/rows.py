"""Components that reduce over each row: log-softmax and normalisation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from chain.nnet.buffers import View
from chain.nnet.executor import KERNELS, Executor, Launch, Op
from chain.nnet.ops.basic import BLOCK, block_record
from cudamatrix.kernel import ceil_div, load_kernel
from cudamatrix.matrix import CuMatrix

_SMALLEST_MEAN_SQUARE = 2.0**-66


@dataclass(eq=False)
class LogSoftmax(Op):
    """Forward only: training takes the logits, and fuses the softmax into the cross-entropy."""

    target: View
    source: View

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        target, source = executor.matrix(self.target), executor.matrix(self.source)
        if executor.device.is_gpu:
            return _launch("log_softmax", [target, source])

        def run() -> None:
            y = np.subtract(source.array, source.array.max(axis=1, keepdims=True), out=target.array)
            y -= np.log(np.exp(y).sum(axis=1, keepdims=True))

        return run


@dataclass(eq=False)
class Normalize(Op):
    """y = scale * x, with scale = target_rms / rms(x).

    Given `deriv` = dy, it writes dx = scale * (dy - x * (x . dy) / (x . x)) instead.
    """

    target: View
    source: View
    target_rms: float
    deriv: View | None = None

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        target, source = executor.matrix(self.target), executor.matrix(self.source)
        deriv = executor.matrix(self.deriv) if self.deriv else None
        if executor.device.is_gpu:
            return _launch("normalize", [target, source, deriv or source.row_range(0, 0)], self.target_rms)

        def run() -> None:
            x = source.array
            squares = np.vecdot(x, x)[:, None]
            mean_square = squares / (source.num_cols * self.target_rms**2)
            if deriv is not None:
                squares[mean_square <= _SMALLEST_MEAN_SQUARE] = np.inf
                x = deriv.array - x * (np.vecdot(x, deriv.array)[:, None] / squares)
            np.divide(x, np.sqrt(np.maximum(mean_square, _SMALLEST_MEAN_SQUARE)), out=target.array)

        return run


def _launch(name: str, matrices: list[CuMatrix], *args: Any) -> Launch:
    blocks = [np.array(block_record(matrix), BLOCK) for matrix in matrices]
    rows = 8
    kernel = load_kernel(KERNELS / "rows.cu", name)
    return partial(kernel, ceil_div(matrices[0].num_rows, rows), (32, rows), *blocks, *args)

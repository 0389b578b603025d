"""Products and copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import VECTOR, View
from chain.nnet.executor import (
    KERNELS,
    NUM_SIDE_STREAMS,
    Executor,
    Launch,
    Op,
    address,
    in_turn,
    upload_records,
)
from cudamatrix.blas import gemm
from cudamatrix.device import BFLOAT16, Array
from cudamatrix.kernel import ceil_div, load_kernel, vector_width
from cudamatrix.matrix import CuMatrix

# `Block` in kernels/block.cuh
BLOCK = np.dtype(
    [
        ("data", "u8"),
        ("rows", "i4"),
        ("cols", "i4"),
        ("stride", "i4"),
        ("is_bf16", "i2"),
        ("is_aligned", "i2"),
    ]
)
_COPY = np.dtype([("target", BLOCK), ("source", BLOCK), ("transpose", "i8")])


def block_record(matrix: CuMatrix) -> tuple[int, ...]:
    aligned = vector_width(matrix, limit=VECTOR) == VECTOR
    return address(matrix), *matrix.shape, matrix.stride, matrix.dtype == BFLOAT16, aligned


def suits_tensor_cores(matrix: CuMatrix) -> bool:
    """Whether our kernels can take it: bfloat16, in rows that start on a vector."""
    return matrix.dtype == BFLOAT16 and matrix.stride % VECTOR == 0 and address(matrix) % (2 * VECTOR) == 0


@dataclass(eq=False)
class Product(Op):
    """target = alpha * op(a) @ op(b) + beta * target, on matrices or on batches of them."""

    target: View | Array
    a: View | Array
    b: View | Array
    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float = 0.0

    def bind(self, executor: Executor) -> Launch:
        return partial(
            gemm,
            *map(executor.array, (self.target, self.a, self.b)),
            alpha=self.alpha,
            beta=self.beta,
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            tf32=executor.tf32,
        )


@dataclass(eq=False)
class Together(Op):
    """Independent operations, side by side."""

    ops: Sequence[Op]

    def bind(self, executor: Executor) -> Launch:
        return executor.bind(replace(op, stream=i % NUM_SIDE_STREAMS) for i, op in enumerate(self.ops))


@dataclass(eq=False)
class Clear(Op):
    target: View | Array

    def bind(self, executor: Executor) -> Launch:
        return executor.matrix(self.target).set_zero


class Copy(NamedTuple):
    target: View | Array
    source: View | Array
    transpose: bool = False


@dataclass(eq=False)
class Copies(Op):
    """Many copies between float32 and bfloat16 matrices, in one launch."""

    copies: Sequence[Copy]

    def bind(self, executor: Executor) -> Launch:
        copies = [(executor.matrix(c.target), executor.matrix(c.source), c.transpose) for c in self.copies]
        if not (executor.device.is_gpu and copies):
            return in_turn(
                *(partial(np.copyto, t.array, s.array.T if flip else s.array) for t, s, flip in copies)
            )
        records = np.array([(block_record(t), block_record(s), flip) for t, s, flip in copies], _COPY)
        threads = 256
        largest = max(target.array.size for target, _, _ in copies)
        grid = min(ceil_div(largest, 2 * VECTOR * threads), 128), len(copies)
        kernel = load_kernel(KERNELS / "copies.cu", "copy_blocks")
        return partial(kernel, grid, threads, upload_records(executor.device, records))

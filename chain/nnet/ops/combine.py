"""Writing out an expression: splices, sums and permutations, and their derivatives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from chain.nnet.buffers import VECTOR, View
from chain.nnet.executor import KERNELS, Executor, Launch, Op, address, flat, upload_records
from chain.nnet.expression import Expression
from chain.nnet.ops.basic import BLOCK, block_record
from cudamatrix.device import BFLOAT16, Device
from cudamatrix.jit import jit
from cudamatrix.kernel import ceil_div, load_kernel, vector_width
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import parallel_for

ELEMENTS_PER_THREAD = 1 << 17  # of CPU work: below this, waking another thread does not pay

# `Term` and `ROWS` in kernels/combine.cu
_TERM = np.dtype([("source", "u8"), ("stride", "i4"), ("is_bf16", "i4"), ("frames", "i4"), ("scale", "f4")])
_ROWS = 4


@dataclass(eq=False)
class Combine(Op):
    """target = expression. The derivative is multiplied by `backprop_scale` on its way back."""

    target: View
    expression: Expression
    backprop_scale: float = 1.0

    def sources(self) -> list[View]:
        return [piece.source for piece in self.expression.pieces]

    def bind(self, executor: Executor) -> Launch:
        target, sources = executor.matrix(self.target), [executor.matrix(view) for view in self.sources()]
        if executor.device.is_gpu:
            return _on_gpu(executor.device, target, sources, self.expression)
        return _on_cpu(target, sources, self.expression)


def _on_gpu(device: Device, target: CuMatrix, sources: list[CuMatrix], expression: Expression) -> Launch:
    pieces = expression.pieces
    aligned = vector_width(target, *sources, limit=VECTOR) == VECTOR and all(
        p.col % VECTOR == 0 for p in pieces
    )
    width = VECTOR if aligned else 1
    groups = target.num_cols // width
    spans = [np.arange(piece.col // width, (piece.col + piece.source.cols) // width) for piece in pieces]
    depth = int(np.bincount(np.concatenate([[0], *spans])).max())
    terms, filled = np.zeros((depth, groups), _TERM), np.zeros(groups, int)
    for index, (piece, source, span) in enumerate(zip(pieces, sources, spans, strict=True)):
        record = 0, source.stride, source.dtype == BFLOAT16, index * expression.num_frames, piece.scale
        terms[filled[span], span] = record
        terms["source"][filled[span], span] = (
            address(source) + (span - span[0]) * width * source.dtype.itemsize
        )
        filled[span] += 1
    maps = np.concatenate([*(piece.frames for piece in pieces), [0]]).astype(np.int32)
    threads = 128
    return partial(
        load_kernel(KERNELS / "combine.cu", "combine", WIDTH=width),
        (expression.num_frames, ceil_div(groups * ceil_div(expression.num_sequences, _ROWS), threads)),
        threads,
        np.array(block_record(target), BLOCK),
        expression.num_sequences,
        device.array(expression.constant),
        upload_records(device, terms),
        int(filled.max()),
        device.array(maps),
    )


def _on_cpu(target: CuMatrix, sources: list[CuMatrix], expression: Expression) -> Launch:
    n = expression.num_sequences
    terms = [
        (
            *flat(target.col_range(p.col, source.num_cols)),
            *flat(source),
            p.frames,
            n,
            source.num_cols,
            p.scale,
        )
        for p, source in zip(expression.pieces, sources, strict=True)
    ]

    def some_frames(start: int, stop: int) -> None:
        target.array[start * n : stop * n] = expression.constant
        for term in terms:
            _add_piece(*term, start, stop)

    grain = ceil_div(ELEMENTS_PER_THREAD, n * target.num_cols)
    return partial(parallel_for, expression.num_frames, some_frames, grain=grain)


@jit()
def _add_piece(
    target: np.ndarray,
    target_stride: int,
    source: np.ndarray,
    source_stride: int,
    frames: np.ndarray,
    num_sequences: int,
    cols: int,
    scale: float,
    start: int,
    stop: int,
) -> None:
    factor = np.float32(scale)
    for frame in range(start, stop):
        if frames[frame] >= 0:
            for n in range(num_sequences):
                into = target[(frame * num_sequences + n) * target_stride :]
                row = source[(frames[frame] * num_sequences + n) * source_stride :]
                for c in range(cols):
                    into[c] += factor * row[c]

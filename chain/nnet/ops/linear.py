"""A layer's forward product, in either of the forms that `chain.nnet.parameters` describes."""

from __future__ import annotations

from dataclasses import dataclass

from chain.nnet.buffers import View, padded
from chain.nnet.executor import Executor, Launch, Op
from chain.nnet.expression import Expression
from chain.nnet.ops.basic import Product
from chain.nnet.parameters import Layer


@dataclass(eq=False)
class SplicedProduct(Op):
    """target = S W'"""

    target: View
    source: View
    layer: Layer

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        return self.as_product().bind(executor)

    def as_product(self) -> Product:
        weights = self.layer.operand[:, : self.layer.shape.stride]
        return Product(self.target, self.source, weights, transpose_b=True)


@dataclass(eq=False)
class PartialProducts(Op):
    """target = [P_1, ..., P_K], each padded, and in training the K parts of the input's projection.

    `runs[k]` is the rows of the source that the k-th time offset reads.
    """

    target: View
    source: View
    layer: Layer
    runs: list[range]

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        weights = self.layer.operand[: self.target.cols]
        return Product(self.target, self.source, weights, transpose_b=True).bind(executor)

    @property
    def partial_cols(self) -> int:
        return len(self.runs) * padded(self.layer.shape.rows)

    def output(self, num_sequences: int) -> Expression:
        return Expression.sum_of(self._parts(0, self.layer.shape.rows), num_sequences)

    def projection_parts(self) -> list[View]:
        return self._parts(self.partial_cols, self.layer.shape.rank_in)

    def _parts(self, first_col: int, cols: int) -> list[View]:
        return [
            self.target.row_range(run.start, len(run)).col_range(first_col + k * padded(cols), cols)
            for k, run in enumerate(self.runs)
        ]

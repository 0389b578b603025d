"""The derivatives of a plan's buffers, while the backward pass is being compiled.

Each reader of a buffer sends it a term of its derivative, as pieces of an expression. A lone term is used
where it lies. Several are added up when the buffer's writer asks for them, or by a product that accumulates.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from chain.nnet.buffers import Buffer, View
from chain.nnet.expression import Expression, Piece
from chain.nnet.ops.basic import Clear, Product
from chain.nnet.plan import OpList
from cudamatrix.device import Array


class Derivs:
    def __init__(self, ops: OpList, num_sequences: int, dtype: np.dtype) -> None:
        self._ops, self._n, self._dtype = ops, num_sequences, dtype
        self._terms: dict[Buffer, list[Piece]] = defaultdict(list)
        self._spent: set[Buffer] = set()  # derivatives that nothing reads once they have been sent on
        self._products: set[Buffer] = set()
        self._written: dict[
            Buffer, View
        ] = {}  # for each shared matrix, the rows that its first product writes

    def new(self, like: View, extra_cols: int = 0) -> View:
        return Buffer(like.rows, like.cols + extra_cols, self._dtype).whole

    def send(self, source: View, deriv: View) -> None:
        """`source` was read as it is, and `deriv` is the derivative of what was read."""
        self.send_piece(Expression.of(source, self._n).pieces[0], deriv)

    def send_piece(self, piece: Piece, deriv: View, scale: float = 1.0) -> None:
        """`piece` was part of an expression whose derivative is `deriv`."""
        buffer = piece.source.buffer
        if buffer.needs_deriv:
            term = (
                Expression.of(deriv, self._n)
                .columns(piece.col, piece.source.cols)
                .scaled(scale * piece.scale)
            )
            for frames in piece.inverse_frames(buffer.rows // self._n):
                self._terms[buffer].append(replace(term.take(frames).pieces[0], col=piece.source.col))

    def send_bypass(self, piece: Piece, deriv: View) -> None:
        """The same, for a derivative that its owner has finished with."""
        self.send_piece(piece, deriv)
        if deriv.buffer in self._products:
            self._spent.add(deriv.buffer)

    def send_product(self, source: View, a: View, b: Array) -> None:
        """`source` was read as it is, and a @ b is the derivative of what was read."""
        target, beta = self.new(source), 0.0
        if source == source.buffer.whole and self._terms[source.buffer]:
            target, beta = self._accumulator(self.take(source))
        self._ops.ops.append(Product(target, a, b, beta=beta))
        self._products.add(target.buffer)
        self.send(source, target)

    def take(self, target: View) -> Expression:
        """The whole derivative of the first columns of a buffer, once all its readers have sent theirs."""
        zero = np.zeros(target.buffer.cols, np.float32)
        terms = Expression(target.rows // self._n, self._n, zero, tuple(self._terms.pop(target.buffer)))
        return terms.columns(0, target.cols)

    def matrix(self, target: View, fold: int = 1) -> View:
        """The same as a matrix. The caller may keep it, or send it on more than once."""
        deriv = self._ops.view(self.take(target), self._dtype, fold=fold)
        self._products.discard(deriv.buffer)
        return deriv

    def clearing(self, stream: int) -> list[Clear]:
        """What must run before the backward pass."""
        margins = []
        for buffer, written in self._written.items():
            end = written.row + written.rows
            margins += [
                buffer.whole.row_range(0, written.row),
                buffer.whole.row_range(end, buffer.rows - end),
            ]
        return [Clear(margin, stream=stream) for margin in margins if margin.rows]

    def _accumulator(self, terms: Expression) -> tuple[View, float]:
        """A matrix M and a factor such that factor * M is `terms`, and M may be overwritten.

        Through a stack of bypassed layers each derivative is a scaled copy of the next one, with a few more
        frames. So all of them share one matrix, whose margins start as zero.
        """
        piece = terms.pieces[0]
        inner, run = piece.source.buffer, piece.run
        whole = (
            piece.source.has_whole_rows and inner.cols == terms.dim and run and run[2] * self._n == inner.rows
        )
        if len(terms.pieces) > 1 or inner not in self._spent or not whole or run is None:
            return self._ops.write(terms, self._dtype), 1.0
        outer = Buffer(terms.rows, terms.dim, self._dtype, dense=inner.dense)
        inner.home = outer.whole.row_range(run[0] * self._n, inner.rows)
        written = self._written.pop(inner, inner.whole)
        self._written[outer] = inner.home.row_range(written.row, written.rows)
        return outer.whole, piece.scale

"""Matrices that are sums of pieces of buffers, and that cost nothing until an operation needs them.

Descriptors, splicing and dimension ranges only rearrange such pieces. A matrix that turns out to be one
unscaled run of frames is a view, and anything else is written once, by a `Combine`. The derivative of an
expression is an expression again, so the same algebra serves the backward pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chain.nnet.buffers import View

ABSENT = -1  # a frame that reads as zero


@dataclass(frozen=True, eq=False)
class Piece:
    """Adds `scale * source[frames[f]]` to frame f, from column `col` on. `source` has whole columns."""

    source: View
    frames: np.ndarray
    col: int = 0
    scale: float = 1.0

    @property
    def run(self) -> tuple[int, int, int] | None:
        """(first frame, first source frame, count), if the frames present are consecutive on both sides."""
        (present,) = np.nonzero(self.frames != ABSENT)
        if len(present) and is_run(present) and is_run(self.frames[present]):
            return int(present[0]), int(self.frames[present[0]]), len(present)
        return None

    def inverse_frames(self, num_source_frames: int) -> Iterator[np.ndarray]:
        """Maps from each source frame to a frame that reads it: one map, unless some are read repeatedly."""
        (readers,) = np.nonzero(self.frames != ABSENT)
        while len(readers):
            sources, first = np.unique(self.frames[readers], return_index=True)
            inverse = np.full(num_source_frames, ABSENT)
            inverse[sources] = readers[first]
            yield inverse
            readers = np.delete(readers, first)


@dataclass(frozen=True, eq=False)
class Expression:
    """The sum of `pieces`, plus `constant`, float32 (dim,), in every row."""

    num_frames: int
    num_sequences: int
    constant: np.ndarray
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def of(cls, view: View, num_sequences: int) -> Expression:
        frames = np.arange(view.row // num_sequences, (view.row + view.rows) // num_sequences)
        piece = Piece(view.buffer.whole.col_range(view.col, view.cols), frames)
        return cls(len(frames), num_sequences, np.zeros(view.cols, np.float32), (piece,))

    @classmethod
    def sum_of(cls, views: Sequence[View], num_sequences: int) -> Expression:
        first, *rest = (cls.of(view, num_sequences) for view in views)
        return sum(rest, first)

    @staticmethod
    def append(parts: Sequence[Expression]) -> Expression:
        starts = np.cumsum([0] + [part.dim for part in parts]).tolist()
        pieces = [
            replace(piece, col=start + piece.col)
            for part, start in zip(parts, starts, strict=False)
            for piece in part.pieces
        ]
        return replace(
            parts[0], constant=np.concatenate([part.constant for part in parts]), pieces=tuple(pieces)
        )

    @property
    def dim(self) -> int:
        return len(self.constant)

    @property
    def rows(self) -> int:
        return self.num_frames * self.num_sequences

    @property
    def needs_deriv(self) -> bool:
        return any(piece.source.buffer.needs_deriv for piece in self.pieces)

    def like(self, constant: np.ndarray) -> Expression:
        """As many rows, each equal to `constant`."""
        return Expression(self.num_frames, self.num_sequences, np.asarray(constant, np.float32))

    def __add__(self, other: Expression) -> Expression:
        return replace(self, constant=self.constant + other.constant, pieces=self.pieces + other.pieces)

    def scaled(self, scale: float) -> Expression:
        pieces = tuple(replace(piece, scale=scale * piece.scale) for piece in self.pieces)
        return replace(self, constant=np.float32(scale) * self.constant, pieces=pieces)

    def take(self, frames: np.ndarray) -> Expression:
        """Frame f of the result is frame `frames[f]` of this."""
        pieces = tuple(
            replace(piece, frames=np.where(frames == ABSENT, ABSENT, piece.frames[frames]))
            for piece in self.pieces
        )
        return replace(self, num_frames=len(frames), pieces=pieces)

    def columns(self, start: int, count: int) -> Expression:
        pieces = []
        for piece in self.pieces:
            first, end = max(start, piece.col), min(start + count, piece.col + piece.source.cols)
            if first < end:
                source = piece.source.col_range(first - piece.col, end - first)
                pieces.append(replace(piece, source=source, col=first - start))
        return replace(self, constant=self.constant[start : start + count], pieces=tuple(pieces))

    def as_view(self) -> View | None:
        if len(self.pieces) != 1 or self.constant.any():
            return None
        (piece,) = self.pieces
        if (
            piece.scale != 1
            or piece.source.cols != self.dim
            or piece.frames[0] == ABSENT
            or not is_run(piece.frames)
        ):
            return None
        return piece.source.row_range(int(piece.frames[0]) * self.num_sequences, self.rows)


def is_run(frames: np.ndarray) -> bool:
    return bool((frames[1:] - frames[:-1] == 1).all())


def frames_at(available: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Where each of `times` stands in the ascending `available`, or ABSENT."""
    frames = np.minimum(np.searchsorted(available, times), len(available) - 1)
    return np.where(available[frames] == times, frames, ABSENT)

"""Gaussian statistics of aligned frames, by left phone, phone and pdf-class of the chain topology."""

from __future__ import annotations

import numpy as np

from chain.errors import DataError
from chain.lang.topology import MAX_PHONE

_SHAPE = (MAX_PHONE + 1, MAX_PHONE + 1, 2)
_BATCH_ROWS = 50_000


class TreeStats:
    """Memory grows with the number of distinct biphones, not with the corpus."""

    def __init__(self) -> None:
        self._codes: list[np.ndarray] = []
        self._sums: list[np.ndarray] = []  # each [1 + 2 dim, len(codes)]
        self._new_rows = 0

    def add(self, phones: np.ndarray, durations: np.ndarray, features: np.ndarray) -> None:
        """Add an utterance: phones [k], durations [k] in frames, and features [sum of durations, dim]."""
        if np.sum(durations) != len(features) or np.any(np.less(durations, 1)):
            raise DataError(
                f"an alignment of {np.sum(durations)} frames does not fit {len(features)} of features"
            )
        pdf_class = np.ones(len(features), np.intp)
        pdf_class[np.cumsum(durations) - durations] = 0
        left, central = np.repeat(np.append(0, phones)[:-1], durations), np.repeat(phones, durations)
        values = features.T.astype(np.float64, order="C")
        sums = np.vstack([np.ones(len(features)), values, values**2])
        self._append(np.ravel_multi_index((left, central, pdf_class), _SHAPE), sums)

    def merge(self, other: TreeStats) -> None:
        for codes, sums in zip(other._codes, other._sums, strict=True):
            self._append(codes, sums)

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Events [n, 3] (left phone or 0, phone, pdf-class) and their sums [n, 1 + 2 dim] of 1, x and x^2."""
        if not self._codes:
            raise DataError("no utterance was aligned, so there is nothing to build a tree from")
        self._reduce()
        return np.column_stack(np.unravel_index(self._codes[0], _SHAPE)), np.ascontiguousarray(
            self._sums[0].T
        )

    def _append(self, codes: np.ndarray, sums: np.ndarray) -> None:
        self._codes.append(codes)
        self._sums.append(sums)
        self._new_rows += len(codes)
        if self._new_rows > max(_BATCH_ROWS, len(self._codes[0])):
            self._reduce()

    def _reduce(self) -> None:
        distinct, inverse = np.unique(np.concatenate(self._codes), return_inverse=True)
        sums = [np.bincount(inverse, np.concatenate(rows)) for rows in zip(*self._sums, strict=True)]
        self._codes, self._sums = [distinct], [np.array(sums)]
        self._new_rows = 0

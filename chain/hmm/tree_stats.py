"""Gaussian statistics of aligned frames, by pdf-class and window: the left phone, its own, and any right."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from chain.errors import DataError
from chain.lang.topology import MAX_PHONE
from cudamatrix.jit import jit

_MAX_CLASSES = 8


class TreeStats:
    """Memory grows with the number of distinct windows, not with the corpus."""

    def __init__(self, context_width: int = 2) -> None:
        self.context_width, self.num_classes = context_width, 0
        self._shape = (*[MAX_PHONE + 1] * context_width, _MAX_CLASSES)
        self._rows: dict[int, int] = {}  # of `_sums`, by the code of a window and pdf-class
        self._sums = np.zeros((0, 0))

    def add(self, phones: np.ndarray, durations: np.ndarray, features: np.ndarray) -> None:
        """Add an utterance: phones [k], the frames [k, pdf-classes] of each, and features [frames, dim]."""
        if durations.sum() != len(features) or durations.min() < 0:
            raise DataError(
                f"an alignment of {durations.sum()} frames does not fit {len(features)} of features"
            )
        self.num_classes = durations.shape[1]
        padded = np.concatenate([[0], phones, [0]])
        window = [padded[key : key + len(phones), None] for key in range(self.context_width)]
        codes = np.ravel_multi_index((*window, np.arange(self.num_classes)), self._shape)[durations > 0]
        rows = self._find_rows(codes.tolist(), 1 + 2 * features.shape[1])
        lengths = durations[durations > 0].astype(np.int64)
        _add_runs(np.ascontiguousarray(features, np.float32), lengths, rows, self._sums)

    def merge(self, other: TreeStats) -> None:
        """Add all the utterances of `other`, which has some."""
        self.num_classes, rows = other.num_classes, self._find_rows(other._rows, other._sums.shape[1])
        self._sums[rows] += other._sums[: len(rows)]

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Events [n, width + 1], phones or 0 and then the pdf-class; sums [n, 1 + 2 dim] of 1, x, x^2."""
        if not self._rows:
            raise DataError("no utterance was aligned, so there is nothing to build a tree from")
        order = np.argsort(codes := np.array(list(self._rows)))
        return np.column_stack(np.unravel_index(codes[order], self._shape)), self._sums[order]

    def _find_rows(self, codes: Iterable[int], width: int) -> np.ndarray:
        """New codes get rows of zeros."""
        rows = [self._rows.setdefault(code, len(self._rows)) for code in codes]
        if len(self._rows) > len(self._sums):
            more = np.zeros((len(self._rows) * 3 // 2 - len(self._sums), width))
            self._sums = np.concatenate([self._sums.reshape(-1, width), more])
        return np.array(rows, np.int64)


@jit()
def _add_runs(features: np.ndarray, lengths: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> None:
    dim, t = features.shape[1], 0
    for run in range(len(lengths)):
        row = sums[rows[run]]
        row[0] += lengths[run]
        values, squares = row[1 : 1 + dim], row[1 + dim :]
        for _ in range(lengths[run]):
            for d in range(dim):
                value = np.float64(features[t, d])
                values[d] += value
                squares[d] += value * value
            t += 1

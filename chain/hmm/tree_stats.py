"""Gaussian statistics of aligned frames, by pdf-class and window: the left phone, its own, and any right."""

from __future__ import annotations

import numpy as np

from chain.errors import DataError
from chain.lang.topology import MAX_PHONE
from cudamatrix.jit import jit

_MAX_CLASSES = 8
_BATCH_ROWS = 50_000


class TreeStats:
    """Memory grows with the number of distinct windows, not with the corpus."""

    def __init__(self, context_width: int = 2) -> None:
        self.context_width, self.num_classes = context_width, 0
        self._shape = (*[MAX_PHONE + 1] * context_width, _MAX_CLASSES)
        self._codes: list[np.ndarray] = []
        self._sums: list[np.ndarray] = []  # each [len(codes), 1 + 2 dim]
        self._new_rows = 0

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
        sums = np.zeros((len(codes), 1 + 2 * features.shape[1]))
        _add_runs(np.ascontiguousarray(features, np.float32), durations[durations > 0].astype(np.int64), sums)
        self._codes.append(codes)
        self._sums.append(sums)
        self._new_rows += len(codes)
        if self._new_rows > max(_BATCH_ROWS, len(self._codes[0])):
            self._reduce()

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Events [n, width + 1], phones or 0 and then the pdf-class; sums [n, 1 + 2 dim] of 1, x, x^2."""
        if not self._codes:
            raise DataError("no utterance was aligned, so there is nothing to build a tree from")
        self._reduce()
        return np.column_stack(np.unravel_index(self._codes[0], self._shape)), self._sums[0]

    def _reduce(self) -> None:
        distinct, inverse = np.unique(np.concatenate(self._codes), return_inverse=True)
        sums = np.concatenate(self._sums)
        self._codes, self._sums = [distinct], [sum_rows(sums, np.arange(len(sums)), inverse, len(distinct))]
        self._new_rows = 0


def sum_rows(matrix: np.ndarray, rows: np.ndarray, groups: np.ndarray, num_groups: int) -> np.ndarray:
    """[num_groups, columns]: row `rows[i]` of the matrix is added to row `groups[i]`."""
    sums = np.zeros((num_groups, matrix.shape[1]))
    _add_rows(matrix, rows, groups, sums)
    return sums


@jit()
def _add_rows(matrix: np.ndarray, rows: np.ndarray, groups: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(rows)):
        for column in range(matrix.shape[1]):
            sums[groups[i], column] += matrix[rows[i], column]


@jit()
def _add_runs(features: np.ndarray, lengths: np.ndarray, sums: np.ndarray) -> None:
    dim, t = features.shape[1], 0
    for run in range(len(lengths)):
        sums[run, 0] = lengths[run]
        for _ in range(lengths[run]):
            for d in range(dim):
                value = np.float64(features[t, d])
                sums[run, 1 + d] += value
                sums[run, 1 + dim + d] += value * value
            t += 1

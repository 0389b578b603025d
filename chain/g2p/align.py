"""Which phones each letter of a lexicon's words stands for.

A letter with the phones that it gives, which may be none, is a graphone. EM finds the probabilities
p(phones | letter) under which the lexicon is likeliest, summing over the ways to part each pronunciation
among its letters. Each entry then takes its likeliest way.

An entry of L letters and P phones has a cell [i, j, k] for letter i giving the k phones from j on.
"""

from typing import NamedTuple

import numpy as np

from cudamatrix.jit import jit

_ITERATIONS = 10
_FIRST_WEIGHT = 0.1  # of a graphone that has not exactly one phone


class Sequences(NamedTuple):
    """Sequence i is `values[offsets[i] : offsets[i + 1]]`. values: int32. offsets: int64."""

    values: np.ndarray
    offsets: np.ndarray


def align(letters: Sequences, phones: Sequences, most: int) -> np.ndarray:
    """How many phones, up to `most`, each of `letters.values` gives. Every entry must allow that."""
    cells, letter, size = _graphones(letters, phones, most)
    weights = np.where(size == 1, 1, _FIRST_WEIGHT)
    for _ in range(_ITERATIONS):
        counts = _expected_counts(letters.offsets, phones.offsets, most, cells, weights) + 1e-6
        weights = counts / np.bincount(letter, counts)[letter]
    costs = np.rint(-1000 * np.log(weights)).astype(np.int64)  # whole, so that a tie always falls one way
    return _best_sizes(letters.offsets, phones.offsets, most, cells, costs)


@jit()
def _graphones(letters: Sequences, phones: Sequences, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The graphone of every cell, or -1 where no way passes; and each one's letter and number of phones."""
    total = 0
    for e in range(len(letters.offsets) - 1):
        total += (letters.offsets[e + 1] - letters.offsets[e]) * (
            phones.offsets[e + 1] - phones.offsets[e] + 1
        )
    cells = np.full(total * (most + 1), -1, np.int32)
    letter, size = np.empty(len(cells), np.int32), np.empty(len(cells), np.int32)
    ids, at = {-1: -1}, 0
    for e in range(len(letters.offsets) - 1):
        spelled = letters.values[letters.offsets[e] : letters.offsets[e + 1]]
        spoken = phones.values[phones.offsets[e] : phones.offsets[e + 1]]
        for i in range(len(spelled)):
            for j in range(len(spoken) + 1):
                key = np.int64(spelled[i]) + 1
                for k in range(min(most, len(spoken) - j) + 1):
                    if k:
                        key = key * 1_000_003 + spoken[j + k - 1] + 1
                    if j <= i * most and len(spoken) - j - k <= (len(spelled) - i - 1) * most:
                        cells[at + k] = graphone = ids.setdefault(int(key), len(ids) - 1)
                        letter[graphone], size[graphone] = spelled[i], k
                at += most + 1
    return cells, letter[: len(ids) - 1], size[: len(ids) - 1]


@jit()
def _expected_counts(
    letters: np.ndarray, phones: np.ndarray, most: int, cells: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    counts, at = np.zeros(len(weights)), 0
    for e in range(len(letters) - 1):
        rows, columns = letters[e + 1] - letters[e], phones[e + 1] - phones[e] + 1
        own = cells[at : at + rows * columns * (most + 1)].reshape((rows, columns, most + 1))
        at += own.size
        alpha, beta = np.zeros((rows + 1, columns)), np.zeros((rows + 1, columns))
        alpha[0, 0] = 1
        for i in range(rows):
            for j in range(columns):
                for k in range(most + 1):
                    if own[i, j, k] >= 0:
                        alpha[i + 1, j + k] += alpha[i, j] * weights[own[i, j, k]]
        beta[-1, -1] = 1 / max(alpha[-1, -1], 1e-300)
        for i in range(rows - 1, -1, -1):
            for j in range(columns):
                for k in range(most + 1):
                    if own[i, j, k] >= 0:
                        onward = weights[own[i, j, k]] * beta[i + 1, j + k]
                        beta[i, j] += onward
                        counts[own[i, j, k]] += alpha[i, j] * onward
    return counts


@jit()
def _best_sizes(
    letters: np.ndarray, phones: np.ndarray, most: int, cells: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    sizes, at = np.empty(letters[-1], np.int32), 0
    for e in range(len(letters) - 1):
        rows, columns = letters[e + 1] - letters[e], phones[e + 1] - phones[e] + 1
        own = cells[at : at + rows * columns * (most + 1)].reshape((rows, columns, most + 1))
        at += own.size
        best, taken = np.full((rows + 1, columns), 1 << 60), np.zeros((rows + 1, columns), np.int32)
        best[0, 0] = 0
        for i in range(rows):
            for j in range(columns):
                for k in range(most + 1):
                    if own[i, j, k] >= 0 and best[i, j] + costs[own[i, j, k]] < best[i + 1, j + k]:
                        best[i + 1, j + k], taken[i + 1, j + k] = best[i, j] + costs[own[i, j, k]], k
        j = columns - 1
        for i in range(rows, 0, -1):
            sizes[letters[e] + i - 1] = taken[i, j]
            j -= taken[i, j]
    return sizes

"""A mixture of diagonal Gaussians for each pdf, fitted to aligned frames. It serves only to align.

With z = (x, x^2, 1), a Gaussian's weighted log-likelihood is the dot product of z with
(mean / var, -1 / (2 var), constant), and the sum of z over its frames is all that fitting it needs.
z is padded with zeros to a width that the compiler knows, which makes those products three times as fast.
A mixture scores a frame by its best Gaussian, and fitting gives each frame to that one.

A mixture is fitted afresh from its frames: one Gaussian, then rounds that split the largest in two and refit.
So a model depends on the alignment alone, and the pdfs are fitted side by side.
"""

from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from cudamatrix.jit import jit
from cudamatrix.threads import for_each

WIDTH = 80  # of z, for frames of up to 39 values

_VARIANCE_FLOOR = 0.01  # of the variance over all frames
_FEWEST_FRAMES, _MOST_FRAMES = 30, 400  # for each Gaussian; more are thinned out
_PRIOR_FRAMES = 2.0  # of the overall distribution in each Gaussian, which is all that an unseen pdf has
_SIZE_POWER = 0.25
_SPLIT_DISTANCE = 0.2  # standard deviations
_REFITS = 3

compiled = jit(fastmath={"reassoc", "contract"}, error_model="numpy", _nrt=False)


class Mixtures(NamedTuple):
    """Pdf p has the rows from `offsets[p]` to `offsets[p + 1]` of `gaussians`, float32 [n, WIDTH]."""

    offsets: np.ndarray
    gaussians: np.ndarray


def overall_moments(frames: np.ndarray) -> np.ndarray:
    """The mean of z over frames [n, dim], with no variance of 0."""
    mean = frames.mean(axis=0, dtype=np.float64)
    variance = np.maximum(frames.var(axis=0, dtype=np.float64), 1e-6)
    return np.concatenate([mean, variance + mean**2, [1]])


def fit_mixtures(
    frames: np.ndarray, pdfs: np.ndarray, num_pdfs: int, overall: np.ndarray, growth: float = 1.0
) -> Mixtures:
    """frames: float32 [n, dim]. pdfs: [n], with -1 for a frame to ignore. `growth` scales the sizes."""
    assert len(overall) <= WIDTH
    order = np.argsort(pdfs.astype(np.int16 if num_pdfs < 2**15 else np.int32), kind="stable")
    starts = np.searchsorted(pdfs[order], np.arange(num_pdfs + 1))
    counts = np.diff(starts)
    sizes = np.minimum(growth * counts**_SIZE_POWER, counts / _FEWEST_FRAMES).astype(np.int64).clip(min=1)
    model = Mixtures(offsets_of(sizes), np.zeros((sizes.sum(), WIDTH), np.float32))

    def fit(pdf: int) -> None:
        rows = order[starts[pdf] : starts[pdf + 1] : 1 + counts[pdf] // (_MOST_FRAMES * sizes[pdf])]
        gaussians = model.gaussians[model.offsets[pdf] : model.offsets[pdf + 1]]
        sums, z = np.zeros(gaussians.shape), np.zeros(WIDTH, np.float32)
        _fit(frames.take(rows, axis=0), overall, gaussians, sums, z)

    for_each(num_pdfs, fit)
    return model


@compiled
def extend(frame: np.ndarray, z: np.ndarray) -> None:
    dim = len(frame)
    for d in range(dim):
        z[d], z[dim + d] = frame[d], frame[d] * frame[d]
    z[2 * dim] = 1


@compiled
def best_gaussian(gaussians: np.ndarray, first: int, end: int, z: np.ndarray) -> tuple[int, float]:
    """Among these rows, and its log-likelihood."""
    best, highest = first, np.float32(-np.inf)
    for row in range(first, end):
        score = np.float32(0)
        for d in range(WIDTH):
            score += gaussians[row, d] * z[d]
        if score > highest:
            best, highest = row, score
    return best, float(highest)


@compiled
def _fit(frames: np.ndarray, overall: np.ndarray, out: np.ndarray, sums: np.ndarray, z: np.ndarray) -> None:
    size, dim = min(1, len(out)), frames.shape[1]  # a literal 1 would be compiled as a type of its own
    while True:
        for _ in range(_REFITS if size > 1 else 1):
            for row in range(size):
                for d in range(len(overall)):
                    sums[row, d] = _PRIOR_FRAMES * overall[d]
            for frame in frames:
                extend(frame, z)
                row = best_gaussian(out, np.int64(0), size, z)[0] if size > 1 else 0
                for d in range(WIDTH):
                    sums[row, d] += z[d]
            for row in range(size):
                _set_gaussian(sums[row], overall, len(frames) + size * _PRIOR_FRAMES, 0.0, out[row])
        if size == len(out):
            return
        for new in range(size, min(2 * size, len(out))):
            largest = 0
            for row in range(size):
                if sums[row, 2 * dim] > sums[largest, 2 * dim]:
                    largest = row
            total = len(frames) + size * _PRIOR_FRAMES
            _set_gaussian(sums[largest], overall, total, _SPLIT_DISTANCE, out[largest])
            _set_gaussian(sums[largest], overall, total, -_SPLIT_DISTANCE, out[new])
            sums[largest, 2 * dim] = 0
        size = min(2 * size, len(out))


@compiled
def _set_gaussian(sums: np.ndarray, overall: np.ndarray, total: float, shift: float, out: np.ndarray) -> None:
    """From the sums of z over its frames, of `total` in the mixture. The mean moves `shift` deviations."""
    dim = len(overall) // 2
    count = sums[2 * dim]
    constant = np.log(count / total)
    for d in range(dim):
        mean = sums[d] / count
        floor = _VARIANCE_FLOOR * (overall[dim + d] - overall[d] ** 2)
        variance = max(sums[dim + d] / count - mean**2, floor)
        mean += shift * np.sqrt(variance)
        out[d], out[dim + d] = mean / variance, -0.5 / variance
        constant -= 0.5 * (np.log(variance) + mean**2 / variance)
    out[2 * dim] = constant

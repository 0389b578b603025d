"""Training an online i-vector extractor, in the notation of `chain.feat.ivector`.

1. A sample of the utterances gives the global CMVN statistics, and a PCA transform that whitens the spliced,
   normalised features.
2. The UBM is trained on that sample by EM. It starts with half of its Gaussians, and splits the heaviest.
3. The UBM's posteriors give each utterance u its n_ug and f_ug, and each Gaussian the scatter S_g of x.
4. EM trains the rest. Given M and P, an utterance's w is Gaussian, with mean w_u and second moment W_u. Then

       M_g = Y_g (sum_u n_ug W_u)^-1,  P_g^-1 = (S_g - Y_g M_g') / sum_u n_ug,  where Y_g = sum_u f_ug w_u'

   and w is transformed so that, over the utterances, it has unit covariance and a mean along the first axis.

Threads share out blocks whose bounds depend only on the data, and sums over blocks have a fixed order, so the
result is the same, bit for bit, with any number of threads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvn, OnlineCmvnOptions, cmvn_stats
from chain.feat.ivector import POSTERIOR_SCALE
from chain.feat.ivector_model import IvectorModel, SpliceOptions, project
from chain.feat.ivector_ubm import Ubm
from cudamatrix.jit import jit
from cudamatrix.threads import for_each, one_blas_thread

_SPLICE, _CMVN = SpliceOptions(3, 3), OnlineCmvnOptions()
_PCA_DIM, _SUBSAMPLE = 40, 2
_MAX_GAUSSIANS, _FRAMES_PER_GAUSSIAN = 512, 3000
_MAX_DIM, _UTTERANCES_PER_DIM = 100, 20
_UBM_FRAMES, _MAX_FRAMES, _MAX_UTTERANCES = 700_000, 5_000_000, 4000
_UBM_ITERATIONS, _ITERATIONS = 20, 10
_MIN_GAUSSIAN_FRAMES, _VARIANCE_FLOOR = 10, 1e-3
_SMOOTHING_COUNT = 10.0  # of the mean covariance, in each Gaussian's
_BLOCKS = 32


class _Statistics(NamedTuple):
    """n (utterances, Gaussians), f (utterances, Gaussians, features) and S (Gaussians, features, features)"""

    counts: np.ndarray
    sums: np.ndarray
    scatter: np.ndarray


def train_ivector_extractor(
    utterances: Sequence[np.ndarray], *, seed: int = 0, dim: int | None = None
) -> IvectorModel:
    """From raw features, (frames, dim) each. Only a random sample is read, by several threads at once.

    The number of Gaussians and, by default, `dim` follow the amount of data, up to Kaldi's 512 and 100.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(utterances))[:_MAX_UTTERANCES].tolist()
    sample: list[np.ndarray] = []
    frames = 0
    while frames < _UBM_FRAMES and len(sample) < len(order):
        sample.append(utterances[order[len(sample)]])
        frames += len(sample[-1])
    if not frames:
        raise DataError("there are no frames to train an i-vector extractor on")
    order = order[: max(len(sample), _MAX_FRAMES * len(sample) // frames)]
    num_gaussians = min(_MAX_GAUSSIANS, 1 + frames * len(order) // len(sample) // _FRAMES_PER_GAUSSIAN)
    sample = [features for features in sample if len(features)]

    with one_blas_thread:
        global_stats = _sum_blocks(len(sample), lambda block: sum(map(cmvn_stats, sample[block])))
        transform, projected = _whiten(sample, global_stats)
        ubm = _train_ubm(projected, num_gaussians, rng)
        stats = _gather(lambda index: utterances[order[index]], len(order), global_stats, transform, ubm)
        dim = dim or min(_MAX_DIM, 2 + len(order) // _UTTERANCES_PER_DIM)
        return IvectorModel(_SPLICE, _CMVN, global_stats, transform, ubm, *_train(stats, ubm, dim, rng))


def _in_blocks(size: int, function: Callable[[slice], Any]) -> list[Any]:
    """The results of `function` on slices that tile `range(size)`."""
    count = min(size, _BLOCKS)
    results: list[Any] = [None] * count

    def one(block: int) -> None:
        results[block] = function(slice(size * block // count, size * (block + 1) // count))

    for_each(count, one)
    return results


def _sum_blocks(size: int, function: Callable[[slice], Any]) -> np.ndarray:
    return functools.reduce(np.add, _in_blocks(size, function))


def _splice(features: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_SPLICE.windows(_SPLICE.pad(features))[::_SUBSAMPLE], np.float32)


def _whiten(sample: list[np.ndarray], global_stats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The PCA transform, and the normalised sample after it."""
    normalised: list[Any] = [None] * len(sample)

    def moments(block: slice) -> np.ndarray:
        normalised[block] = [OnlineCmvn(global_stats, _CMVN).accept(features) for features in sample[block]]
        rows = (
            np.pad(_splice(features), ((0, 0), (0, 1)), constant_values=1) for features in normalised[block]
        )
        return functools.reduce(np.add, ((x.T @ x).astype(np.float64) for x in rows))

    total = _sum_blocks(len(sample), moments)
    mean = total[-1, :-1] / total[-1, -1]
    variances, axes = np.linalg.eigh(total[:-1, :-1] / total[-1, -1] - np.outer(mean, mean))
    linear = (axes / np.sqrt(np.maximum(variances, _VARIANCE_FLOOR))).T[::-1][:_PCA_DIM]
    transform = np.column_stack([linear, -linear @ mean]).astype(np.float32)
    blocks = _in_blocks(
        len(sample), lambda block: [project(_splice(x), transform) for x in normalised[block]]
    )
    return transform, np.concatenate([features for block in blocks for features in block])


def _train_ubm(features: np.ndarray, num_gaussians: int, rng: np.random.Generator) -> Ubm:
    def moments(ubm: Ubm, block: slice) -> np.ndarray:
        x = features[block]
        powers = np.hstack([x, x**2, np.ones((len(x), 1), np.float32)])
        return _weighted_sums(powers, *ubm.posteriors(x), len(ubm.weights))

    means = features[rng.choice(len(features), -(-num_gaussians // 2), replace=False)].astype(np.float64)
    counts, variances = np.ones(len(means)), np.ones_like(means)
    for iteration in range(_UBM_ITERATIONS):
        target = min(
            num_gaussians, num_gaussians * (_UBM_ITERATIONS + 2 * iteration) // (2 * _UBM_ITERATIONS)
        )
        heaviest = np.argsort(-counts, kind="stable")[: max(0, target - len(counts))]
        shifts = 0.1 * np.sqrt(variances[heaviest]) * rng.standard_normal(variances[heaviest].shape)
        counts[heaviest] /= 2
        means[heaviest] += shifts
        means = np.concatenate([means, means[heaviest] - 2 * shifts])
        counts, variances = (np.concatenate([values, values[heaviest]]) for values in (counts, variances))
        ubm = Ubm(counts / counts.sum(), means / variances, 1 / variances)
        total = _sum_blocks(len(features), functools.partial(moments, ubm))
        total = total[total[:, -1] >= min(_MIN_GAUSSIAN_FRAMES, total[:, -1].max())]
        counts = total[:, -1].copy()
        means, squares = np.hsplit(total[:, :-1] / counts[:, None], 2)
        variances = np.maximum(squares - means**2, _VARIANCE_FLOOR)
    return Ubm(counts / counts.sum(), means / variances, 1 / variances)


def _gather(
    load: Callable[[int], np.ndarray], count: int, global_stats: np.ndarray, transform: np.ndarray, ubm: Ubm
) -> _Statistics:
    num_gaussians, size = ubm.scaled_means.shape
    counts = np.zeros((count, num_gaussians), np.float32)
    sums = np.zeros((count, num_gaussians, size), np.float32)

    def gather(block: slice) -> np.ndarray:
        scatter = np.zeros((num_gaussians, size, size))
        for index in range(count)[block]:
            if len(raw := load(index)):
                normalised = project(_splice(OnlineCmvn(global_stats, _CMVN).accept(raw)), transform)
                gaussians, weights = ubm.posteriors(normalised)
                weights *= POSTERIOR_SCALE * _SUBSAMPLE
                features = project(_splice(raw), transform)
                _accumulate(features, gaussians, weights, counts[index], sums[index], scatter)
        return scatter

    return _Statistics(counts, sums, _sum_blocks(count, gather))


@jit()
def _weighted_sums(values: np.ndarray, gaussians: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    sums = np.zeros((size, values.shape[1]))
    for t in range(len(values)):
        for k in range(weights.shape[1]):
            weight = weights[t, k]
            if weight:
                total = sums[gaussians[t, k]]
                for d in range(values.shape[1]):
                    total[d] += weight * values[t, d]
    return sums


@jit()
def _accumulate(
    features: np.ndarray,
    gaussians: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    scatter: np.ndarray,
) -> None:
    for t in range(len(features)):
        x = features[t]
        for k in range(weights.shape[1]):
            weight = weights[t, k]
            if weight:
                g = gaussians[t, k]
                counts[g] += weight
                for i in range(len(x)):
                    scaled, row = np.float64(weight) * x[i], scatter[g, i]
                    sums[g, i] += scaled
                    for j in range(len(x)):
                        row[j] += scaled * x[j]


def _train(
    stats: _Statistics, ubm: Ubm, dim: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """M, P and the prior's offset."""
    num_utterances, num_gaussians, size = stats.sums.shape
    offset, totals = 100.0, stats.counts.sum(axis=0, dtype=np.float64)
    projections = 0.1 * rng.standard_normal((num_gaussians, size, dim))
    projections[:, :, 0] = ubm.scaled_means / ubm.inverse_variances / offset
    precisions = ubm.inverse_variances[:, :, None] * np.eye(size)
    basis, residuals = np.eye(dim), np.empty_like(precisions)
    weighted = np.empty(projections.shape, np.float32)
    squares = np.empty((num_gaussians, dim * dim), np.float32)
    means = np.empty((num_utterances, dim), np.float32)
    moments = np.empty((num_utterances, dim * dim), np.float32)

    def prepare(block: slice) -> None:
        projections[block] = projections[block] @ basis
        weighted[block] = product = precisions[block] @ projections[block]
        squares[block] = (projections[block].swapaxes(1, 2) @ product).reshape(-1, dim * dim)

    def expect(block: slice) -> np.ndarray:
        covariances = np.linalg.inv((stats.counts[block] @ squares).reshape(-1, dim, dim) + np.eye(dim))
        right = stats.sums[block].reshape(len(covariances), -1) @ weighted.reshape(-1, dim)
        right[:, 0] += offset
        mean = covariances @ right[:, :, None]
        means[block] = mean[:, :, 0]
        moments[block] = (covariances + mean * mean.swapaxes(1, 2)).reshape(-1, dim * dim)
        return covariances.sum(axis=0)

    def maximise(block: slice) -> None:
        left = (stats.counts[:, block].T @ moments).reshape(-1, dim, dim) + 1e-3 * np.eye(dim)
        right = (stats.sums[:, block].reshape(num_utterances, -1).T @ means).reshape(-1, size, dim)
        solution = np.linalg.solve(left, right.swapaxes(1, 2))
        projections[block], residuals[block] = (
            solution.swapaxes(1, 2),
            stats.scatter[block] - right @ solution,
        )

    def invert(average: np.ndarray, block: slice) -> None:
        smoothed = (residuals[block] + _SMOOTHING_COUNT * average) / (
            totals[block, None, None] + _SMOOTHING_COUNT
        )
        precisions[block] = np.linalg.inv((smoothed + smoothed.swapaxes(1, 2)) / 2)

    for _ in range(_ITERATIONS):
        _in_blocks(num_gaussians, prepare)
        uncertainty = _sum_blocks(num_utterances, expect) / num_utterances
        _in_blocks(num_gaussians, maximise)
        average = residuals.sum(axis=0) / totals.sum() + _VARIANCE_FLOOR * np.eye(size)
        _in_blocks(num_gaussians, functools.partial(invert, average))
        basis, offset = _standardise(means.astype(np.float64), uncertainty)
    return projections @ basis, precisions, offset


def _standardise(means: np.ndarray, uncertainty: np.ndarray) -> tuple[np.ndarray, float]:
    """B and the offset such that w = B v, where v has unit covariance around (offset, 0, ..., 0)."""
    root = np.linalg.cholesky(np.cov(means.T, bias=True) + uncertainty)
    rotation, length = np.linalg.qr(np.linalg.solve(root, means.mean(axis=0))[:, None], mode="complete")
    return root @ rotation * np.copysign(1, length[0, 0]), float(abs(length[0, 0]))

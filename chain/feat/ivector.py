"""Online i-vectors: every `PERIOD` frames, an estimate of the speaker from the utterance so far.

Features are spliced and projected by a matrix to x_t. A diagonal GMM (the UBM), which sees them after
online mean normalisation, gives each frame's posteriors p_tg over its Gaussians g, pruned and scaled down.
The extractor models x_t as Gaussian with mean M_g w and precision P_g, where the i-vector w has a unit
Gaussian prior around (offset, 0, ..., 0). With the counts n_g = sum_t p_tg and sums f_g = sum_t p_tg x_t up
to the present frame, the most likely w solves

    (s I + sum_g n_g M_g' P_g M_g) w = s (offset, 0, ..., 0) + sum_g M_g' P_g f_g

where s = max(1, sum_g n_g / MAX_COUNT) keeps the prior's weight in long utterances. The network gets w less
the prior's mean. Kaldi approaches the solution by conjugate gradients; here it is exact. The constants are
those that Vosk uses, and an utterance starts from the prior, as a new Vosk recogniser does, unless it is
given the `Adaptation` of the speaker's last one.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvn
from chain.feat.ivector_model import IvectorModel, project
from cudamatrix.jit import jit
from cudamatrix.threads import one_blas_thread

PERIOD = 10
POSTERIOR_SCALE, MAX_COUNT, MAX_REMEMBERED_FRAMES = 0.1, 100.0, 1000


@dataclass(frozen=True)
class Adaptation:
    """What is known of a speaker after an utterance.

    `ivector_stats` has the total count, then what the frames add to the right of the equation for w less the
    prior's mean, and then the lower triangle of what they add to the left.
    """

    cmvn_stats: np.ndarray
    ivector_stats: np.ndarray


class IvectorExtractor:
    """The extractor in a folder: Vosk's ivector/, or what Kaldi's train_ivector_extractor.sh leaves."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, IvectorModel.read(folder)
        self.feature_dim, self.dim = self.model.feature_dim, self.model.dim
        self.models_normalised_features = self.model.models_normalised_features

    def write(self, folder: Path) -> None:
        """Copy the extractor into a folder, with the names that Vosk reads."""
        if not (folder.exists() and folder.samefile(self.folder)):
            self.model.write(folder)

    def stream(self, adaptation: Adaptation | None = None, period: int = PERIOD) -> "IvectorStream":
        return IvectorStream(self, adaptation, period)

    def extract(self, features: np.ndarray, period: int = PERIOD) -> np.ndarray:
        """float32 (ceil(frames / period), dim) from raw features; row i uses frames 0 to i * period."""
        return self.stream(period=period).accept(features, last=True)


class IvectorStream:
    """The i-vectors of one utterance, from chunks of its features, in constant memory."""

    def __init__(self, extractor: IvectorExtractor, adaptation: Adaptation | None, period: int) -> None:
        self._folder, self._model, self._period = extractor.folder, extractor.model, period
        model, dim = extractor.model, extractor.dim
        self._cmvn = OnlineCmvn(model.global_stats, model.cmvn, adaptation.cmvn_stats if adaptation else None)
        self._stats = adaptation.ivector_stats.copy() if adaptation else np.zeros((dim + 1) * (dim + 2) // 2)
        self._pending = np.zeros((2, 0, model.feature_dim), np.float32)  # normalised and raw, with context
        self._due = 1  # frames that the next i-vector waits for

    def accept(self, features: np.ndarray, *, last: bool = False) -> np.ndarray:
        """The rows of `IvectorExtractor.extract` that these raw features complete. `last` gives the rest."""
        model, splice = self._model, self._model.splice
        new = np.stack([self._cmvn.accept(features), features], dtype=np.float32)
        left = 0 if self._pending.size else splice.left_context
        pending = np.concatenate([new[:, :1].repeat(left, axis=1), self._pending, new], axis=1)
        if last:
            pending = np.concatenate([pending, pending[:, -1:].repeat(splice.right_context, axis=1)], axis=1)
        ends = np.arange(self._due, pending.shape[1] - splice.width + 2, self._period)
        ivectors, self._pending = np.empty((len(ends), model.dim), np.float32), pending
        if not len(ends):
            return ivectors
        self._pending, self._due = pending[:, ends[-1] :], self._period
        with np.errstate(all="ignore"), one_blas_thread:
            modelled = project(splice.windows(pending[0])[: ends[-1]], model.transform)
            posteriors = model.ubm.posteriors(modelled)
            if not model.models_normalised_features:
                modelled = project(splice.windows(pending[1])[: ends[-1]], model.transform)
            _estimate(modelled, *posteriors, ends, *model.terms, self._stats, ivectors)
        if not np.isfinite(ivectors).all():
            raise DataError(f"{self._folder}: gives i-vectors that are not finite; copy the extractor again")
        return ivectors

    @property
    def adaptation(self) -> Adaptation:
        """For the speaker's next utterance: all so far, scaled down to MAX_REMEMBERED_FRAMES."""
        cmvn, stats = self._cmvn.stats, self._stats
        return Adaptation(
            cmvn / max(1, cmvn[0, -1] / MAX_REMEMBERED_FRAMES),
            stats / max(1, stats[0] / (POSTERIOR_SCALE * MAX_REMEMBERED_FRAMES)),
        )


@jit(fastmath={"reassoc", "contract"}, error_model="numpy")
def _estimate(
    features: np.ndarray,
    gaussians: np.ndarray,
    weights: np.ndarray,
    ends: np.ndarray,
    means: np.ndarray,
    weighted: np.ndarray,
    squares: np.ndarray,
    stats: np.ndarray,
    ivectors: np.ndarray,
) -> None:
    """Add the frames before each of `ends` to `stats`, and solve. A period meets few of the Gaussians."""
    dim = ivectors.shape[1]
    counts, sums = np.zeros(len(means), np.float32), np.zeros_like(means)
    linear, triangle = np.zeros(dim, np.float32), np.zeros(squares.shape[1], np.float32)
    for row in range(len(ends)):
        for t in range(ends[row - 1] if row else 0, ends[row]):
            for k in range(weights.shape[1]):
                g, weight = gaussians[t, k], np.float32(POSTERIOR_SCALE * weights[t, k])
                if weight:
                    counts[g] += weight
                    for d in range(features.shape[1]):
                        sums[g, d] += weight * (features[t, d] - means[g, d])
        for g in range(len(counts)):
            if counts[g]:
                stats[0] += counts[g]
                _add_scaled(triangle, counts[g], squares[g])
                for d in range(features.shape[1]):
                    _add_scaled(linear, sums[g, d], weighted[g, d])
                counts[g], sums[g] = 0, 0
        _add_scaled(stats[1:], 1.0, linear)
        _add_scaled(stats[1 + dim :], 1.0, triangle)
        linear[:], triangle[:] = 0, 0
        ivectors[row] = _solve(stats[1 + dim :], max(1.0, stats[0] / MAX_COUNT), stats[1 : 1 + dim])


@jit(fastmath={"reassoc", "contract"}, inline="always")
def _add_scaled(total: np.ndarray, scale: float, values: np.ndarray) -> None:
    for i in range(len(values)):
        total[i] += scale * values[i]


@jit(fastmath={"reassoc", "contract"}, error_model="numpy")
def _solve(triangle: np.ndarray, diagonal: float, right: np.ndarray) -> np.ndarray:
    """(A + diagonal I)^-1 right, by Cholesky's method, given the rows of A's lower triangle.

    `right` is factorised as one more row, which substitutes forwards.
    """
    dim = len(right)
    factor = np.empty((dim + 1, dim))
    for j in range(dim):
        inverse = 1.0
        for i in range(j, dim + 1):
            value = triangle[i * (i + 1) // 2 + j] if i < dim else right[j]
            for k in range(j):
                value -= factor[i, k] * factor[j, k]
            if i == j:
                value += diagonal
                inverse = 1 / np.sqrt(value)
            factor[i, j] = value * inverse
    solution = factor[dim]
    for i in range(dim - 1, -1, -1):
        solution[i] /= factor[i, i]
        _add_scaled(solution, -solution[i], factor[i, :i])
    return solution

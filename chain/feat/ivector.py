"""Online i-vectors: every `PERIOD` frames, an estimate of the speaker from the utterance so far.

Features are spliced and projected by an LDA matrix to x_t. A diagonal GMM (the UBM), which sees them after
online mean normalisation, gives each frame's posteriors p_tg over its Gaussians g, pruned and scaled down.
The extractor models x_t as Gaussian with mean M_g w and precision P_g, where the i-vector w has a unit
Gaussian prior around (offset, 0, ..., 0). With the counts n_g = sum_t p_tg and sums f_g = sum_t p_tg x_t up
to the present frame, the most likely w solves

    (s I + sum_g n_g M_g' P_g M_g) w = s (offset, 0, ..., 0) + sum_g M_g' P_g f_g

where s = max(1, sum_g n_g / MAX_COUNT) keeps the prior's weight in long utterances. The network gets w less
the prior's mean. Kaldi approaches the solution by conjugate gradients; here it is exact. The constants are
those that Vosk uses, and each utterance starts from the prior, as a new Vosk recogniser does.
"""

import functools
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvnOptions, apply_online_cmvn, read_cmvn_stats
from chain.io.conf import read_conf, write_conf
from chain.io.stream import Reader, read_object
from chain.options import option

PERIOD = 10
NUM_GSELECT, MIN_POSTERIOR, POSTERIOR_SCALE, MAX_COUNT = 5, 0.025, 0.1, 100.0
MAX_DIM, MAX_GAUSSIANS = 1000, 1 << 14

_MODEL_FILES = ("final.ie", "final.dubm", "final.mat", "global_cmvn.stats")
_NORMALISED_MARKER = "online_cmvn_iextractor"
_BLOCK_PERIODS = 64


@dataclass(frozen=True)
class SpliceOptions:
    left_context: int = option(4, "Frames spliced before the present one", minimum=0, maximum=100)
    right_context: int = option(4, "Frames spliced after it", minimum=0, maximum=100)


class IvectorExtractor:
    """An extractor's folder: Vosk's ivector/, or what Kaldi's train_ivector_extractor.sh leaves."""

    def __init__(self, folder: Path) -> None:
        splice_conf = _first(folder, "splice.conf", "splice_opts")
        cmvn_conf = folder / "online_cmvn.conf"
        needed = [*(folder / name for name in _MODEL_FILES), splice_conf, cmvn_conf]
        if missing := [path.name for path in needed if not path.is_file()]:
            raise DataError(
                f"{folder}: the i-vector extractor lacks {', '.join(missing)}; copy its whole folder"
            )
        self.folder = folder
        self.splice = read_conf(splice_conf, SpliceOptions())
        self.cmvn = OnlineCmvnOptions.read(cmvn_conf)
        self.models_normalised_features = (folder / _NORMALISED_MARKER).exists()
        self.global_stats = read_cmvn_stats(folder / "global_cmvn.stats")
        self.lda = read_object(folder / "final.mat", Reader.matrix)
        self.ubm = read_object(folder / "final.dubm", _Ubm.read)
        self.projections, self.precisions, self.prior_offset = read_object(folder / "final.ie", _read_model)
        self.feature_dim = self.global_stats.shape[1] - 1
        self.dim = self.projections.shape[2]
        self._spliced_dim = self.feature_dim * (self.splice.left_context + 1 + self.splice.right_context)
        if not (
            self.lda.shape[1] - self._spliced_dim in (0, 1)
            and self.projections.shape[:2] == self.ubm.inverse_variances.shape
            and self.projections.shape[1] == len(self.lda)
        ):
            raise DataError(
                f"{folder}: the sizes in its files do not agree; take them all from one extractor"
            )

    def write(self, folder: Path) -> None:
        """Copy the extractor into a folder, with the names that Vosk reads."""
        if folder.exists() and folder.samefile(self.folder):
            return
        folder.mkdir(parents=True, exist_ok=True)
        for name in _MODEL_FILES + (_NORMALISED_MARKER,) * self.models_normalised_features:
            shutil.copyfile(self.folder / name, folder / name)
        write_conf(folder / "splice.conf", self.splice)
        write_conf(folder / "online_cmvn.conf", self.cmvn)

    def extract(self, features: np.ndarray) -> np.ndarray:
        """float32 (ceil(frames / PERIOD), dim) from raw features; row i uses frames 0 to i * PERIOD."""
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            if np.isfinite(ivectors := self._extract(features)).all():
                return ivectors
        raise DataError(f"{self.folder}: gives i-vectors that are not finite; copy the extractor again")

    def _extract(self, features: np.ndarray) -> np.ndarray:
        count = -(-len(features) // PERIOD)
        ivectors = np.empty((count, self.dim), np.float32)
        if not count:
            return ivectors
        normalised = self._project(apply_online_cmvn(features, self.global_stats, self.cmvn))
        modelled = normalised if self.models_normalised_features else self._project(features)
        totals = np.zeros(1)
        for first in range(0, count, _BLOCK_PERIODS):
            rows = np.arange(first, min(first + _BLOCK_PERIODS, count))
            frames = rows[:, None] * PERIOD + np.arange(1 - PERIOD, 1)
            exists, frames = frames >= 0, frames.clip(min=0)
            posteriors = self.ubm.posteriors(normalised[frames]) * (POSTERIOR_SCALE * exists[:, :, None])
            running = totals + np.cumsum(self._statistics(posteriors, modelled[frames]), axis=0)
            ivectors[rows], totals = self._solve(running), running[-1]
        return ivectors

    def _project(self, features: np.ndarray) -> np.ndarray:
        padded = np.pad(
            features, ((self.splice.left_context, self.splice.right_context), (0, 0)), mode="edge"
        )
        spliced = np.lib.stride_tricks.sliding_window_view(padded.ravel(), self._spliced_dim)[
            :: self.feature_dim
        ]
        linear, offset = np.split(self.lda, [self._spliced_dim], axis=1)
        return np.ascontiguousarray(spliced) @ linear.T + offset.sum(axis=1)

    @functools.cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray]:
        """P_g M_g as (Gaussians * features, dim), and the lower triangle of M_g' P_g M_g for each g."""
        weighted = self.precisions @ self.projections
        rows, columns = np.tril_indices(self.dim)
        return weighted.reshape(-1, self.dim), (self.projections.swapaxes(1, 2) @ weighted)[:, rows, columns]

    def _statistics(self, posteriors: np.ndarray, features: np.ndarray) -> np.ndarray:
        """For each period: its count, and what it adds to the right and to the left of the equation."""
        linear, quadratic = self._terms
        counts = posteriors.sum(axis=1)
        sums = (posteriors.swapaxes(1, 2) @ features).reshape(len(features), -1)
        return np.column_stack([counts.sum(axis=1), sums @ linear, counts @ quadratic])

    def _solve(self, statistics: np.ndarray) -> np.ndarray:
        count, linear, triangle = np.split(statistics, [1, 1 + self.dim], axis=1)
        rows, columns = np.tril_indices(self.dim)
        quadratic = np.empty((len(statistics), self.dim, self.dim))
        quadratic[:, rows, columns] = quadratic[:, columns, rows] = triangle
        linear = linear - self.prior_offset * quadratic[:, 0]  # solve for w less the prior's mean
        quadratic += np.maximum(1, count / MAX_COUNT)[:, :, None] * np.eye(self.dim)
        return np.linalg.solve(quadratic, linear[:, :, None])[:, :, 0]


@dataclass(frozen=True)
class _Ubm:
    """Arrays by Gaussian. `constants` are the log-likelihoods of a zero vector, up to a common term."""

    constants: np.ndarray
    scaled_means: np.ndarray
    inverse_variances: np.ndarray

    @classmethod
    def read(cls, reader: Reader) -> "_Ubm":
        reader.expect("<DiagGMM>")
        if reader.accept("<GCONSTS>"):
            reader.vector()
        reader.expect("<WEIGHTS>")
        weights = reader.vector(np.float64)
        reader.expect("<MEANS_INVVARS>")
        scaled_means = reader.matrix(np.float64)
        reader.expect("<INV_VARS>")
        inverse = reader.matrix(np.float64)
        reader.expect("</DiagGMM>")
        if inverse.shape != scaled_means.shape or len(weights) != len(inverse) or not inverse.size:
            raise reader.error("the GMM's weights, means and variances differ in size")
        with np.errstate(all="ignore"):
            constants = np.log(weights) + 0.5 * (np.log(inverse) - scaled_means**2 / inverse).sum(axis=1)
        if not np.isfinite(constants).all():
            raise reader.error("the GMM has a weight or a variance that is not a positive number")
        return cls(constants, scaled_means, inverse)

    def posteriors(self, features: np.ndarray) -> np.ndarray:
        """(..., Gaussians): the best few, less those under MIN_POSTERIOR of the best and then of the sum."""
        scores = (
            self.constants + features @ self.scaled_means.T - 0.5 * features**2 @ self.inverse_variances.T
        )
        keep = min(NUM_GSELECT, scores.shape[-1])
        best = np.argpartition(-scores, np.arange(keep))[..., :keep]
        best_scores = np.take_along_axis(scores, best, axis=-1)
        shares = np.exp(best_scores - best_scores[..., :1])
        shares *= shares > MIN_POSTERIOR
        shares *= shares >= MIN_POSTERIOR * shares.sum(axis=-1, keepdims=True)
        posteriors = np.zeros_like(scores)
        np.put_along_axis(posteriors, best, shares / shares.sum(axis=-1, keepdims=True), axis=-1)
        return posteriors


def _first(folder: Path, *names: str) -> Path:
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def _read_model(reader: Reader) -> tuple[np.ndarray, np.ndarray, float]:
    """final.ie: M (Gaussians, features, dim), P (Gaussians, features, features) and the prior's offset."""
    reader.expect("<IvectorExtractor>", "<w>")
    if reader.matrix().size:
        raise reader.error("its weights depend on the i-vector, so it cannot give online i-vectors")
    reader.expect("<w_vec>")
    reader.vector()
    reader.expect("<M>")
    projections = [reader.matrix(np.float64) for _ in range(reader.count("Gaussians", MAX_GAUSSIANS))]
    shapes = {matrix.shape for matrix in projections}
    if len(shapes) != 1 or not all(0 < size <= MAX_DIM for size in projections[0].shape):
        raise reader.error(f"its projections must all have one shape, of at most {MAX_DIM} by {MAX_DIM}")
    reader.expect("<SigmaInv>")
    precisions = [_read_symmetric(reader, len(projections[0])) for _ in projections]
    reader.expect("<IvectorOffset>")
    offset = reader.float64()
    reader.expect("</IvectorExtractor>")
    if not (np.isfinite(offset) and all(np.isfinite(values).all() for values in projections + precisions)):
        raise reader.error("it holds values that are NaN or infinite")
    return np.stack(projections), np.stack(precisions), offset


def _read_symmetric(reader: Reader, size: int) -> np.ndarray:
    """A symmetric matrix, which Kaldi stores as the rows of its lower triangle."""
    rows, columns = np.tril_indices(size)
    if reader.binary:
        reader.expect("DP")
        values = reader.array(np.float64, len(rows)) if reader.int32() == size else np.zeros(0)
    else:
        values = reader.vector(np.float64)
    if len(values) != len(rows):
        raise reader.error(f"expected a symmetric matrix of size {size}")
    matrix = np.empty((size, size))
    matrix[rows, columns] = matrix[columns, rows] = values
    return matrix

"""The universal background model (UBM) of an i-vector extractor: a GMM with diagonal covariances."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.io.stream import Reader, Writer
from cudamatrix.jit import jit

NUM_GSELECT, MIN_POSTERIOR = 5, 0.025

_BLOCK_FRAMES = 256  # so that their scores stay in the cache


class Posteriors(NamedTuple):
    """(frames, NUM_GSELECT) each, best first. A frame's weights sum to 1, and the unused ones are 0."""

    gaussians: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Ubm:
    """Kaldi's DiagGmm. Arrays have a row for each Gaussian; `scaled_means` are means over variances."""

    weights: np.ndarray
    scaled_means: np.ndarray
    inverse_variances: np.ndarray

    @classmethod
    def read(cls, reader: Reader) -> "Ubm":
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
        ubm = cls(weights, scaled_means, inverse)
        with np.errstate(all="ignore"):
            if not np.isfinite(ubm._coefficients).all():
                raise reader.error("the GMM has a weight or a variance that is not a positive number")
        return ubm

    def write(self, writer: Writer) -> None:
        writer.token("<DiagGMM>", "<GCONSTS>")
        writer.vector(self._coefficients[-1])
        writer.token("<WEIGHTS>")
        writer.vector(self.weights)
        writer.token("<MEANS_INVVARS>")
        writer.matrix(self.scaled_means)
        writer.token("<INV_VARS>")
        writer.matrix(self.inverse_variances)
        writer.token("</DiagGMM>")

    @functools.cached_property
    def _coefficients(self) -> np.ndarray:
        """(2 * dim + 1, Gaussians): what x, its square and 1 add to the log-likelihoods."""
        inverse, scaled = self.inverse_variances, self.scaled_means
        terms = np.log(inverse / (2 * np.pi)) - scaled**2 / inverse
        constants = np.log(self.weights) + 0.5 * terms.sum(axis=1)
        return np.vstack([scaled.T, -0.5 * inverse.T, constants]).astype(np.float32, order="C")

    def posteriors(self, features: np.ndarray) -> Posteriors:
        """The best few Gaussians, less those under MIN_POSTERIOR of the best and then of the sum."""
        shape = len(features), NUM_GSELECT
        result = Posteriors(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        powers = np.hstack([features, features**2, np.ones((len(features), 1), np.float32)], dtype=np.float32)
        for first in range(0, len(features), _BLOCK_FRAMES):
            block = slice(first, first + _BLOCK_FRAMES)
            _select(powers[block] @ self._coefficients, result.gaussians[block], result.weights[block])
        return result


@jit(error_model="numpy")
def _select(scores: np.ndarray, gaussians: np.ndarray, weights: np.ndarray) -> None:
    margin, previous = np.float32(np.log(MIN_POSTERIOR)), 0
    for t in range(len(scores)):
        row, chosen, shares, count = scores[t], gaussians[t], weights[t], 0
        floor = row[previous] + margin  # the last frame's best is a good guess, so that few pass
        for g in range(len(row)):
            if row[g] >= floor:
                place = min(count, NUM_GSELECT - 1)
                while place and shares[place - 1] < row[g]:
                    chosen[place], shares[place] = chosen[place - 1], shares[place - 1]
                    place -= 1
                chosen[place], shares[place], count = g, row[g], min(count + 1, NUM_GSELECT)
                floor = max(floor, shares[0] + margin, shares[-1] if count == NUM_GSELECT else floor)
        previous, best, total, kept = chosen[0], shares[0], 0.0, 0.0
        for k in range(count):
            shares[k] = np.exp(shares[k] - best) if shares[k] - best > margin else 0
            total += shares[k]
        for k in range(count):
            shares[k] *= shares[k] >= MIN_POSTERIOR * total
            kept += shares[k]
        for k in range(NUM_GSELECT):
            shares[k] /= kept  # NaN if no score was finite

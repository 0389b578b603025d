"""Cepstral mean and variance normalisation.

Statistics have Kaldi's layout, float64 (2, dim + 1): the sums and then the count in the first row, the sums
of squares in the second. Online normalisation takes, for each frame, those of the `cmn_window` frames that
end with it. While there are fewer, it fills up from the speaker's earlier utterances, if it is given any, and
then with at most `global_frames` frames' worth of the training set's.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import FormatError
from chain.io.conf import read_conf
from chain.io.stream import read_object
from chain.options import option
from cudamatrix.jit import jit

_VARIANCE_FLOOR = 1e-20
_MAX_MEAN = 1e10  # of features, or of their squares


@dataclass(frozen=True)
class CmvnOptions:
    """The settings of cmvn_opts."""

    norm_means: bool = option(True, "Subtract the mean")
    norm_vars: bool = option(False, "Divide by the standard deviation")


@dataclass(frozen=True)
class OnlineCmvnOptions(CmvnOptions):
    """The settings of online_cmvn.conf."""

    cmn_window: int = option(600, "Frames in the sliding window", minimum=1, maximum=1e9)
    global_frames: int = option(200, "Frames' worth of global statistics that fill the window", minimum=0)

    @classmethod
    def read(cls, path: Path) -> "OnlineCmvnOptions":
        return read_conf(path, cls(), ignored=("speaker-frames",))


def read_cmvn_stats(path: Path) -> np.ndarray:
    stats = read_object(path, lambda reader: reader.matrix(np.float64))
    if len(stats) != 2 or stats.shape[1] < 2 or not 1e-10 < stats[0, -1] < 1e20:
        raise FormatError(f"{path}: expected CMVN statistics: two rows, the first ending in a positive count")
    if not (np.abs(stats) <= _MAX_MEAN * stats[0, -1]).all():
        raise FormatError(f"{path}: has sums that are NaN or far too large for their count; compute it again")
    return stats


def cmvn_stats(features: np.ndarray) -> np.ndarray:
    stats, values = np.zeros((2, features.shape[1] + 1)), features.astype(np.float64)
    stats[:, :-1] = np.einsum("td->d", values), np.einsum("td,td->d", values, values)
    stats[0, -1] = len(features)
    return stats


def apply_cmvn(features: np.ndarray, stats: np.ndarray, opts: CmvnOptions) -> np.ndarray:
    """Normalise (frames, dim) by statistics (2, dim + 1)."""
    if not opts.norm_means or not len(features):
        return features
    count = stats[0, -1]
    mean = stats[0, :-1] / count
    normalised = features - mean
    if opts.norm_vars:
        normalised /= np.sqrt(np.maximum(stats[1, :-1] / count - mean**2, _VARIANCE_FLOOR))
    return normalised.astype(np.float32)


class OnlineCmvn:
    """One utterance's normaliser. The result does not depend on how the frames are cut into chunks.

    `speaker_stats` are those of the speaker's earlier utterances; `stats` are those and this one's so far.
    """

    def __init__(
        self, global_stats: np.ndarray, opts: OnlineCmvnOptions, speaker_stats: np.ndarray | None = None
    ) -> None:
        self._opts, self._global = opts, global_stats / global_stats[0, -1]
        self._speaker = np.zeros_like(self._global) if speaker_stats is None else speaker_stats
        self.stats = self._speaker.copy()
        self._window_stats = np.zeros_like(self._global)
        self._window = np.zeros((0, global_stats.shape[1] - 1), np.float32)

    def accept(self, features: np.ndarray) -> np.ndarray:
        """The next (frames, dim) features, normalised, as float32."""
        opts, frames = self._opts, np.concatenate([self._window, features], dtype=np.float32)
        normalised = frames[len(self._window) :].copy()
        if opts.norm_means:
            sums = self._window_stats, self.stats, self._speaker, self._global
            _normalise(frames, normalised, *sums, opts.cmn_window, opts.global_frames, opts.norm_vars)
        self._window = frames[-opts.cmn_window :]
        return normalised


def apply_online_cmvn(features: np.ndarray, global_stats: np.ndarray, opts: OnlineCmvnOptions) -> np.ndarray:
    return OnlineCmvn(global_stats, opts).accept(features)


@jit(error_model="numpy")
def _normalise(
    frames: np.ndarray,
    out: np.ndarray,
    window: np.ndarray,
    total: np.ndarray,
    speaker: np.ndarray,
    prior: np.ndarray,
    size: int,
    global_frames: int,
    norm_vars: bool,
) -> None:
    """Normalise `out`, the last rows of `frames`, in place. `window` and `total` are kept up to date."""
    first, dim = len(frames) - len(out), frames.shape[1]
    for t in range(first, len(frames)):
        _add(window, frames[t], 1.0)
        _add(total, frames[t], 1.0)
        if t >= size:
            _add(window, frames[t - size], -1.0)
        from_speaker = min(size - window[0, dim], speaker[0, dim])
        from_prior = min(size - window[0, dim] - from_speaker, global_frames)
        share = from_speaker / speaker[0, dim] if from_speaker else 0.0
        scale, row = 1 / (window[0, dim] + from_speaker + from_prior), out[t - first]
        for d in range(dim):
            mean = (window[0, d] + share * speaker[0, d] + from_prior * prior[0, d]) * scale
            value = row[d] - mean
            if norm_vars:
                square = (window[1, d] + share * speaker[1, d] + from_prior * prior[1, d]) * scale
                value /= np.sqrt(max(square - mean * mean, _VARIANCE_FLOOR))
            row[d] = value


@jit(inline="always")
def _add(stats: np.ndarray, frame: np.ndarray, weight: float) -> None:
    for d in range(len(frame)):
        stats[0, d] += weight * frame[d]
        stats[1, d] += weight * frame[d] * frame[d]
    stats[0, len(frame)] += weight

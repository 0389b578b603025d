"""Cepstral mean and variance normalisation.

Statistics have Kaldi's layout, float64 (2, dim + 1): the sums and then the count in the first row, the sums
of squares in the second. Online normalisation takes, for each frame, those of the `cmn_window` frames that
end with it. While there are fewer, it fills up with at most `global_frames` frames' worth of the training
set's.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import FormatError
from chain.io.conf import read_conf
from chain.io.stream import read_object
from chain.options import option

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
    stats = np.zeros((2, features.shape[1] + 1))
    stats[0, :-1] = features.sum(axis=0, dtype=np.float64)
    stats[1, :-1] = np.square(features, dtype=np.float64).sum(axis=0)
    stats[0, -1] = len(features)
    return stats


def apply_cmvn(features: np.ndarray, stats: np.ndarray, opts: CmvnOptions) -> np.ndarray:
    """Normalise (frames, dim) by statistics (2, dim + 1), or frame by frame with (frames, 2, dim + 1)."""
    if not opts.norm_means or not len(features):
        return features
    count = stats[..., 0, -1:]
    mean = stats[..., 0, :-1] / count
    normalised = features - mean
    if opts.norm_vars:
        normalised /= np.sqrt(np.maximum(stats[..., 1, :-1] / count - mean**2, _VARIANCE_FLOOR))
    return normalised.astype(np.float32)


class OnlineCmvn:
    """Online normalisation of a stream, which may come in pieces of any size."""

    def __init__(self, global_stats: np.ndarray, opts: OnlineCmvnOptions) -> None:
        self._opts, self._global_frame = opts, global_stats / global_stats[0, -1]
        self._sums = np.zeros((1, *global_stats.shape))  # running totals: the newest, and a window before it

    def accept(self, features: np.ndarray) -> np.ndarray:
        window, known = self._opts.cmn_window, len(self._sums)
        sums = np.concatenate([self._sums, np.zeros((len(features), *self._global_frame.shape))])
        new = sums[known:]
        new[:, 0, :-1], new[:, 1, :-1], new[:, 0, -1] = features, np.square(features, dtype=np.float64), 1
        np.cumsum(sums[known - 1 :], axis=0, out=sums[known - 1 :])
        self._sums = sums[-window:]
        stats = new - sums.take(np.arange(known, len(sums)) - window, axis=0, mode="clip")
        borrowed = np.minimum(window - stats[:, 0, -1], self._opts.global_frames)
        stats += borrowed[:, None, None] * self._global_frame
        return apply_cmvn(features, stats, self._opts)


def apply_online_cmvn(features: np.ndarray, global_stats: np.ndarray, opts: OnlineCmvnOptions) -> np.ndarray:
    return OnlineCmvn(global_stats, opts).accept(features)

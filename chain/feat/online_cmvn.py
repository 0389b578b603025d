"""Online cepstral normalisation, a chunk of frames at a time.

Each frame is normalised by the statistics of the `cmn_window` frames that end with it. While there are fewer,
the window is filled up from the speaker's earlier utterances, and then with at most `global_frames` frames'
worth of the training set's statistics.
"""

import numpy as np

from chain.feat.cmvn import OnlineCmvnOptions
from cudamatrix.jit import jit

_VARIANCE_FLOOR = 1e-20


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

"""The network's outputs for audio that comes in pieces, in constant memory.

All work is done in chunks whose bounds and shapes are fixed, so that not even rounding depends on how the
audio was cut. As in Vosk, a chunk gets the newest i-vector that its input frames allow.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from chain.decode.model import Model
from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvn, apply_cmvn, cmvn_stats
from chain.feat.ivector import IvectorExtractor
from chain.feat.mfcc import MfccOptions, compute_mfcc

_GPU_BATCH = 32
_FORGET_FRAMES = 3000  # how often an i-vector's past is scaled down, so that it follows a new speaker


class MfccStream:
    def __init__(self, opts: MfccOptions) -> None:
        self._opts, self._rng = opts, np.random.default_rng(0)
        self._snipped = dataclasses.replace(opts, snip_edges=True)
        self._lead = 0 if opts.snip_edges else opts.window_size // 2 - opts.window_shift // 2
        self._samples, self._dropped = np.zeros(0, np.float32), 0
        self.num_samples = self.num_read = 0

    def accept(self, samples: np.ndarray) -> None:
        self._samples = np.concatenate([self._samples, samples])
        self.num_samples += len(samples)

    def num_frames(self, is_over: bool) -> int:
        """All that there are, or while more may come, those whose samples are all here."""
        if is_over:
            return self._opts.num_frames(self.num_samples)
        return self._snipped.num_frames(self.num_samples + self._lead)

    def read_until(self, end: int) -> np.ndarray:
        """The frames from the last that were read up to `end`."""
        size, shift = self._opts.window_size, self._opts.window_shift
        if end <= self.num_read:
            return np.zeros((0, self._opts.num_ceps), np.float32)
        places = (np.arange(self.num_read * shift, (end - 1) * shift + size) - self._lead) % (
            2 * self.num_samples
        )
        places = np.minimum(places, 2 * self.num_samples - 1 - places)  # reflected at both ends
        features = compute_mfcc(self._samples[places - self._dropped], self._snipped, self._rng)
        needed = max(0, (end - 1) * shift - size)
        self._samples, self._dropped, self.num_read = self._samples[needed - self._dropped :], needed, end
        return features


class ScoreStream:
    """`stats` are the whole recording's, for a model that normalises by speaker or by utterance."""

    def __init__(self, model: Model, stats: np.ndarray | None = None) -> None:
        self._model, self._mfcc, self._normalise = model, MfccStream(model.mfcc), _normaliser(model, stats)
        self._times, self._step = model.outputs.input_times, model.outputs.width * model.factor
        self._first = 0  # the next chunk's first frame
        self._features = np.zeros((0, model.mfcc.num_ceps), np.float32)  # the newest, normalised
        extractor = model.front_end.ivectors
        self._extractor = extractor if isinstance(extractor, IvectorExtractor) else None
        self._ivectors = self._extractor.stream() if self._extractor else None
        self._ivector = np.zeros(model.front_end.ivector_dim, np.float32)

    def accept(self, samples: np.ndarray, *, last: bool = False) -> Iterator[np.ndarray]:
        """float32 (output frames, pdfs) for each chunk that these samples, at the model's rate, complete."""
        self._mfcc.accept(samples)
        chunks, size = self._chunks(last), _GPU_BATCH if self._model.device.is_gpu else 1
        while batch := list(itertools.islice(chunks, size)):
            features, ivectors, lengths = zip(*batch, strict=True)
            for scores, length in zip(
                self._model.outputs.run(features, ivectors, size), lengths, strict=True
            ):
                if not np.isfinite(scores).all():
                    path = self._model.experiment.path("model")
                    raise DataError(f"{path}: its outputs are NaN or infinite; the model is damaged")
                yield scores[:length]

    def _chunks(self, last: bool) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each one's features, its i-vector and the number of its output frames that exist."""
        total = self._mfcc.num_frames(last)
        while self._first + (0 if last else max(self._times[-1], self._step - 1)) < total:
            end = min(total, self._first + max(self._times[-1] + 1, self._step))
            raw = self._mfcc.read_until(end)
            self._adapt(raw, end)
            self._features = np.concatenate([self._features[-len(self._times) :], self._normalise(raw)])
            frames = (self._first + self._times).clip(0, end - 1) - (end - len(self._features))
            length = -(-min(self._step, total - self._first) // self._model.factor)
            self._first += self._step
            yield self._features[frames], self._ivector, length

    def _adapt(self, raw: np.ndarray, end: int) -> None:
        if self._extractor is None or self._ivectors is None:
            return
        if len(rows := self._ivectors.accept(raw)):
            self._ivector = rows[-1]
        if end % _FORGET_FRAMES < len(raw):
            self._ivectors = self._extractor.stream(self._ivectors.adaptation)


def _normaliser(model: Model, stats: np.ndarray | None) -> Callable[[np.ndarray], np.ndarray]:
    cmvn = model.front_end.cmvn
    if cmvn.mode == "none":
        return np.asarray
    if cmvn.mode == "online" and cmvn.global_stats is not None:
        return OnlineCmvn(cmvn.global_stats, cmvn.opts).accept
    if stats is None:
        raise DataError(
            f"{model.experiment.directory}: the model subtracts each {cmvn.mode}'s mean, which a stream does "
            "not know; give it whole files, or fine-tune it with --cmvn=online"
        )
    return functools.partial(apply_cmvn, stats=stats, opts=cmvn.opts)


def recording_stats(blocks: Iterable[np.ndarray], opts: MfccOptions) -> np.ndarray:
    """The CMVN statistics of samples at the model's rate."""
    stream, stats = MfccStream(opts), np.zeros((2, opts.num_ceps + 1))
    for block in blocks:
        stream.accept(block)
        stats += cmvn_stats(stream.read_until(stream.num_frames(False)))
    return stats + cmvn_stats(stream.read_until(stream.num_frames(True)))

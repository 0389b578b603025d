"""From the raw features that the check gives to the network's input."""

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from chain.data.corruption import Sounds
from chain.data.data_dir import DataDir, Utterance
from chain.data.reading import AudioReader, AudioTask, copy_features, read_features
from chain.errors import ChainError, DataError
from chain.feat.audio import Audio
from chain.feat.cmvn import apply_cmvn, apply_online_cmvn, cmvn_stats
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.ivector import PERIOD, IvectorExtractor
from chain.feat.mfcc import MfccOptions
from chain.io.background import ordered_map
from cudamatrix.threads import num_threads

T = TypeVar("T")


@dataclass(frozen=True)
class NetworkInput:
    """features: float32 (frames, dim), normalised. ivectors: float32, a row every `ivector_period` frames."""

    utterance: Utterance
    features: np.ndarray
    ivectors: np.ndarray | None = None
    ivector_period: int = PERIOD

    def ivector_at(self, frame: int) -> np.ndarray:
        assert self.ivectors is not None
        return self.ivectors[min(frame // self.ivector_period, len(self.ivectors) - 1)]


class RawFeatures:
    """Features before any normalisation, which `check_data(keep=raw.add)` gathers. Threads may read them.

    They take 58 MB an hour, in a nameless file that goes with this object. `folder` chooses its disk.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.utterances: list[Utterance] = []
        self._folder = folder or tempfile.gettempdir()
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._descriptor, name = tempfile.mkstemp(dir=folder)
        os.unlink(name)
        weakref.finalize(self, os.close, self._descriptor)

    def add(self, utterance: Utterance, features: np.ndarray) -> None:
        self.utterances.append(utterance)
        try:
            with open(self._descriptor, "wb", closefd=False) as file:
                self._places[utterance.key] = file.tell(), features.shape
                file.write(np.ascontiguousarray(features, np.float32).data)
        except OSError as error:
            raise ChainError(f"{self._folder}: cannot keep the features: {error.strerror}") from None

    def __getitem__(self, key: str) -> np.ndarray:
        offset, shape = self._places[key]
        features = np.empty(shape, np.float32)
        os.preadv(self._descriptor, [features.data], offset)
        return features

    def map(self, function: Callable[[Utterance, np.ndarray], T]) -> Iterator[T]:
        """On all cores, in the order of `utterances`."""
        return ordered_map(
            lambda u: function(u, self[u.key]), self.utterances, num_threads(), 2 * num_threads()
        )

    def speaker_stats(self) -> dict[str, np.ndarray]:
        return _totals(self.map(lambda u, features: (u.speaker, cmvn_stats(features))))

    def with_global_stats(self, front_end: FrontEnd) -> FrontEnd:
        """The front end, with statistics from this training set if it normalises online and has none yet."""
        if front_end.cmvn.mode != "online" or front_end.cmvn.global_stats is not None:
            return front_end
        stats = np.sum(list(self.speaker_stats().values()), axis=0)
        return dataclasses.replace(front_end, cmvn=dataclasses.replace(front_end.cmvn, global_stats=stats))

    def network_inputs(self, front_end: FrontEnd) -> Iterator[NetworkInput]:
        stats = self.speaker_stats() if front_end.cmvn.mode == "speaker" else {}
        inputs = self.map(lambda u, features: network_input(u, features, front_end, stats.get(u.speaker)))
        if not isinstance(archive := front_end.ivectors, IvectorArchive):
            yield from inputs
            return
        with archive.open() as table:
            for item in inputs:
                ivectors = table[item.utterance.key]
                yield dataclasses.replace(item, ivectors=ivectors, ivector_period=archive.period)


def network_input(
    utterance: Utterance, features: np.ndarray, front_end: FrontEnd, speaker_stats: np.ndarray | None = None
) -> NetworkInput:
    """From raw features. Without `speaker_stats`, the utterance is all that is known of its speaker."""
    cmvn, extractor = front_end.cmvn, front_end.ivectors
    ivectors = extractor.extract(features) if isinstance(extractor, IvectorExtractor) else None
    if cmvn.mode == "online":
        if cmvn.global_stats is None:
            raise DataError("--cmvn=online needs the training set's global_cmvn.stats in the model's folder")
        features = apply_online_cmvn(features, cmvn.global_stats, cmvn.opts)
    elif cmvn.mode != "none":
        features = apply_cmvn(
            features, cmvn_stats(features) if speaker_stats is None else speaker_stats, cmvn.opts
        )
    return NetworkInput(utterance, features, ivectors)


def _totals(entries: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    totals: dict[str, np.ndarray] = {}
    for speaker, stats in entries:
        totals[speaker] = stats + totals.get(speaker, 0)
    return totals


# The functions below read the data a second time. They go once their callers take features from the check.


def _read_again(data: DataDir, mfcc: MfccOptions | None, seed: int) -> RawFeatures:
    raw, copies = RawFeatures(), {u.key: u for u in data.utterances}
    if data.has_features or mfcc is None:
        for utterance in data.utterances:
            raw.add(utterance, read_features(utterance))
        return raw
    with closing(AudioReader(data)) as reader:
        for reading in reader.read(data, AudioTask(mfcc, seed, may_upsample=True)):
            if not reading.is_usable:
                raise DataError(f"{reading.key}: {reading.problems[0].detail}")
            for key, features in reading.features.items():
                raw.add(copies[key], features)
    return raw


def map_features(
    function: Callable[[Utterance, np.ndarray], T], data: DataDir, mfcc: MfccOptions | None, seed: int
) -> Iterator[T]:
    return _read_again(data, mfcc, seed).map(function)


def network_inputs(data: DataDir, front_end: FrontEnd, seed: int = 0) -> Iterator[NetworkInput]:
    return _read_again(data, front_end.mfcc, seed).network_inputs(front_end)


def speaker_stats(data: DataDir, mfcc: MfccOptions | None, seed: int) -> dict[str, np.ndarray]:
    return _read_again(data, mfcc, seed).speaker_stats()


def with_global_stats(data: DataDir, front_end: FrontEnd, seed: int = 0) -> FrontEnd:
    if front_end.cmvn.mode != "online" or front_end.cmvn.global_stats is not None:
        return front_end
    return _read_again(data, front_end.mfcc, seed).with_global_stats(front_end)


def features_from_audio(utterance: Utterance, audio: Audio, mfcc: MfccOptions, seed: int) -> np.ndarray:
    segment = Audio(audio.segment(utterance.start, utterance.end), audio.rate)
    return copy_features([utterance], segment, mfcc, seed, Sounds())[utterance.key]

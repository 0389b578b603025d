"""A data folder's features, computed or read on all cores and streamed in a fixed order.

The order is that of the keys, except that the segments and perturbed copies of one recording come together,
so that each recording is read once. Dither follows from the seed and the key alone.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from chain.data.augment import keyed_generator
from chain.data.corruption import Sounds, corrupt, read_noises, telephone
from chain.data.data_dir import DataDir, Utterance
from chain.errors import DataError
from chain.feat.audio import Audio, read_audio, resample
from chain.feat.cmvn import apply_cmvn, apply_online_cmvn, cmvn_stats
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.ivector import PERIOD, IvectorExtractor
from chain.feat.mfcc import MfccOptions, compute_mfcc
from chain.io.background import ordered_map
from chain.io.holders import MATRIX
from chain.io.table import EntryLoader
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


def map_sources(function: Callable[[list[Utterance]], list[T]], data: DataDir) -> Iterator[T]:
    """Call `function`, on all cores, with each group of utterances that come from one file or pipe."""
    groups = defaultdict(list)
    for utterance in data.utterances:
        groups[utterance.features if data.has_features else utterance.audio].append(utterance)
    for results in ordered_map(function, groups.values(), num_threads(), 2 * num_threads()):
        yield from results


def map_features(
    function: Callable[[Utterance, np.ndarray], T], data: DataDir, mfcc: MfccOptions | None, seed: int
) -> Iterator[T]:
    """Call `function`, on all cores, with each utterance of checked data and its raw features."""

    sounds = Sounds() if mfcc is None else _sounds(data, mfcc.sample_frequency, seed)

    def process(group: list[Utterance]) -> list[T]:
        if data.has_features:
            return [function(u, read_features(u)) for u in group]
        assert mfcc is not None and group[0].audio is not None
        audio = read_audio(group[0].audio)
        return [function(u, features_from_audio(u, audio, mfcc, seed, sounds)) for u in group]

    threadpool_limits(1, "blas")  # our threads divide the work, and results do not depend on their number
    return map_sources(process, data)


def _sounds(data: DataDir, rate: float, seed: int) -> Sounds:
    if not (noisy := [u for u in data.utterances if u.perturbation.is_noisy]):
        return Sounds()

    def voice(group: list[Utterance]) -> list[np.ndarray]:
        audio = read_audio(f"{group[0].audio}")
        return [resample(audio.segment(u.start, u.end)[: 15 * audio.rate], audio.rate, rate) for u in group]

    chosen = keyed_generator(seed, "babble", "").permutation(len(noisy))[:100]
    voices = map_sources(voice, data.subset(noisy[number].key for number in chosen))
    folder = noisy[0].perturbation.noise_dir
    noises = read_noises(folder, rate, keyed_generator(seed, "noises", "")) if folder else ()
    return Sounds(tuple(voices), noises)


def read_features(utterance: Utterance) -> np.ndarray:
    assert utterance.features is not None
    with closing(EntryLoader(MATRIX)) as loader:
        return loader.load(utterance.features)


def features_from_audio(
    utterance: Utterance, audio: Audio, mfcc: MfccOptions, seed: int, sounds: Sounds | None = None
) -> np.ndarray:
    """Speed s plays the samples s times as fast, which changes tempo and pitch alike."""
    change, key, rate = utterance.perturbation, utterance.key, mfcc.sample_frequency
    samples = resample(audio.segment(utterance.start, utterance.end), audio.rate * change.speed, rate)
    if change.is_noisy:
        samples = corrupt(samples, rate, sounds or Sounds(), keyed_generator(seed, "noise", key))
    if change.is_telephone:
        samples = telephone(samples, rate, keyed_generator(seed, "telephone", key))
    return compute_mfcc(samples * np.float32(change.volume), mfcc, keyed_generator(seed, "dither", key))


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


def network_inputs(data: DataDir, front_end: FrontEnd, seed: int = 0) -> Iterator[NetworkInput]:
    """What the network sees of each utterance of checked data. Per-speaker CMVN takes two passes."""
    stats = speaker_stats(data, front_end.mfcc, seed) if front_end.cmvn.mode == "speaker" else {}

    def prepare(utterance: Utterance, features: np.ndarray) -> NetworkInput:
        return network_input(utterance, features, front_end, stats.get(utterance.speaker))

    inputs = map_features(prepare, data, front_end.mfcc, seed)
    if not isinstance(archive := front_end.ivectors, IvectorArchive):
        yield from inputs
        return
    with archive.open() as table:
        for item in inputs:
            yield dataclasses.replace(item, ivectors=table[item.utterance.key], ivector_period=archive.period)


def speaker_stats(data: DataDir, mfcc: MfccOptions | None, seed: int) -> dict[str, np.ndarray]:
    totals: dict[str, np.ndarray] = {}
    for speaker, stats in map_features(
        lambda u, features: (u.speaker, cmvn_stats(features)), data, mfcc, seed
    ):
        totals[speaker] = stats + totals.get(speaker, 0)
    return totals


def with_global_stats(data: DataDir, front_end: FrontEnd, seed: int = 0) -> FrontEnd:
    """The front end, with statistics from this training set if it normalises online and has none yet."""
    if front_end.cmvn.mode != "online" or front_end.cmvn.global_stats is not None:
        return front_end
    stats = np.sum(list(speaker_stats(data, front_end.mfcc, seed).values()), axis=0)
    return dataclasses.replace(front_end, cmvn=dataclasses.replace(front_end.cmvn, global_stats=stats))

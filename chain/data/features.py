"""From the raw features that the check gives to the network's input."""

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.data_dir import Utterance
from chain.errors import ChainError, DataError
from chain.feat.cmvn import apply_cmvn, apply_online_cmvn, cmvn_stats
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.ivector import PERIOD, IvectorExtractor
from chain.io.background import ordered_map
from cudamatrix.threads import num_threads

_NORMALISERS = 2  # more threads would only queue for the interpreter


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
        self._speaker_stats: dict[str, np.ndarray] = {}
        self._folder = folder or tempfile.gettempdir()
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._descriptor, name = tempfile.mkstemp(dir=folder)
        os.unlink(name)
        weakref.finalize(self, os.close, self._descriptor)

    def add(self, utterance: Utterance, features: np.ndarray) -> None:
        self.utterances.append(utterance)
        stats = self._speaker_stats
        stats[utterance.speaker] = cmvn_stats(features) + stats.get(utterance.speaker, 0)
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

    def with_global_stats(self, front_end: FrontEnd) -> FrontEnd:
        """The front end, with statistics from this training set if it normalises online and has none yet."""
        if front_end.cmvn.mode != "online" or front_end.cmvn.global_stats is not None:
            return front_end
        stats = np.sum(list(self._speaker_stats.values()), axis=0)
        return dataclasses.replace(front_end, cmvn=dataclasses.replace(front_end.cmvn, global_stats=stats))

    def network_inputs(self, front_end: FrontEnd) -> Iterator[NetworkInput]:
        """In the order of `utterances`."""
        stats = self._speaker_stats if front_end.cmvn.mode == "speaker" else {}
        extracts = isinstance(front_end.ivectors, IvectorExtractor)
        threads = num_threads() if extracts else min(num_threads(), _NORMALISERS)

        def make(u: Utterance) -> NetworkInput:
            return network_input(u, self[u.key], front_end, stats.get(u.speaker))

        inputs = ordered_map(make, self.utterances, threads, 2 * threads + 2)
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

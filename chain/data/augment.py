"""Speed and volume perturbation. Copies only describe the change; it is made when features are computed."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from chain.data.data_dir import DataDir, Utterance
from chain.errors import DataError

VOLUME_RANGE = (0.125, 2.0)


def keyed_generator(seed: int, purpose: str, key: str) -> np.random.Generator:
    """Random numbers that depend on an utterance's key, and not on its place in the data or on a thread."""
    return np.random.default_rng([seed % 2**32, zlib.crc32(f"{purpose} {key}".encode())])


def perturb(
    data: DataDir, *, speeds: Sequence[float] = (0.9, 1.0, 1.1), volume: bool = True, seed: int = 0
) -> DataDir:
    """One copy of each utterance a speed. As in Kaldi, the copy at 0.9 of speaker S is a new one, sp0.9-S."""
    if data.has_features:
        raise DataError(f"{data.path}: perturbation needs audio, but the features come from feats.scp")

    def copy(utterance: Utterance, speed: float) -> Utterance:
        prefix = "" if speed == 1 else f"sp{speed:g}-"
        key, speaker = prefix + utterance.key, prefix + utterance.speaker
        gain = keyed_generator(seed, "volume", key).uniform(*VOLUME_RANGE) if volume else 1.0
        return dataclasses.replace(
            utterance, key=key, speaker=speaker, speed=speed, volume=gain, prefix=prefix
        )

    copies = {u.key: u for u in (copy(utterance, speed) for speed in speeds for utterance in data.utterances)}
    if len(copies) < len(speeds) * len(data):
        raise DataError(f"{data.path}: its keys show that it is speed-perturbed already; use a single speed")
    return dataclasses.replace(data, utterances=tuple(copies[key] for key in sorted(copies)))

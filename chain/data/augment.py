"""Perturbed copies of utterances. They only describe the change, which is made along with their features."""

import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.data_dir import DataDir, Perturbation, Utterance
from chain.errors import DataError, OptionError
from chain.options import option

VOLUME_RANGE = (0.125, 2.0)


@dataclass(frozen=True)
class AugmentOptions:
    noisy_copies: int = option(
        0, "Copies of each utterance with added noise and reverberation", minimum=0, maximum=30
    )
    noise_dir: Path | None = option(None, "Recordings of noise or music, for half of the noisy copies")
    telephone: bool = option(False, "Add a copy of each utterance as it sounds over a telephone")

    def __post_init__(self) -> None:
        if self.noise_dir and not self.noisy_copies:
            raise OptionError("--noise-dir is not used with --noisy-copies=0; give --noisy-copies=1 or more")


def keyed_generator(seed: int, purpose: str, key: str) -> np.random.Generator:
    """Random numbers that depend on an utterance's key, and not on its place in the data or on a thread."""
    return np.random.default_rng([seed % 2**32, zlib.crc32(f"{purpose} {key}".encode())])


def perturb(
    data: DataDir,
    *,
    speeds: Sequence[float] = (0.9, 1.0, 1.1),
    volume: bool = True,
    seed: int = 0,
    augment: AugmentOptions | None = None,
) -> DataDir:
    """A clean copy of each utterance at each speed, and corrupted copies that take the speeds in turn.

    As in Kaldi, the copy at 0.9 of speaker S is a new one, sp0.9-S. A corrupted copy is its own speaker,
    since no other has its room and noise.
    """
    if data.has_features:
        raise DataError(f"{data.path}: perturbation needs audio, but the features come from feats.scp")

    def copy(utterance: Utterance, change: Perturbation) -> Utterance:
        key = change.prefix + utterance.key
        speaker = change.prefix + utterance.speaker if change.prefix == change.clean_prefix else key
        if volume:
            gain = keyed_generator(seed, "volume", key).uniform(*VOLUME_RANGE)
            change = dataclasses.replace(change, volume=gain)
        return dataclasses.replace(utterance, key=key, speaker=speaker, perturbation=change)

    opts = augment or AugmentOptions()
    copies = [copy(u, change) for u in data.utterances for change in _changes(u.key, speeds, opts, seed)]
    if len({u.key for u in copies}) < len(copies):
        raise DataError(f"{data.path}: its keys show that it is perturbed already; use a single speed")
    return dataclasses.replace(data, utterances=tuple(sorted(copies, key=lambda u: u.key)))


def _changes(key: str, speeds: Sequence[float], opts: AugmentOptions, seed: int) -> Iterator[Perturbation]:
    prefixes = ["" if speed == 1 else f"sp{speed:g}-" for speed in speeds]
    clean = [Perturbation(prefix, prefix, speed) for prefix, speed in zip(prefixes, speeds, strict=True)]
    yield from clean
    if not (count := opts.noisy_copies + opts.telephone):
        return
    rng = keyed_generator(seed, "copies", key)
    first = rng.integers(len(clean))
    for number in range(count):
        base, is_telephone = clean[(first + number) % len(clean)], number == opts.noisy_copies
        yield dataclasses.replace(
            base,
            prefix=("tel-" if is_telephone else f"noisy{number + 1}-") + base.prefix,
            is_noisy=not is_telephone or (opts.noisy_copies > 0 and rng.random() < 0.5),
            is_telephone=is_telephone,
            noise_dir=opts.noise_dir,
        )

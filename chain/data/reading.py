"""One pass over a data folder, which reads each recording once for the check and for all its features.

The order is that of the keys, except that the segments and copies of one recording come together. Dither and
noise follow from the seed and the key alone. Decoding takes the interpreter for each packet, so all but a
small folder is shared among processes. They import this module, so it stays clear of slow imports.
"""

import dataclasses
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from chain.data.augment import keyed_generator
from chain.data.corruption import Sounds, compact, corrupt, read_noises, telephone
from chain.data.data_dir import DataDir, Utterance
from chain.data.problems import Kind, Problem, Severity
from chain.errors import ChainError
from chain.feat.audio import Audio, audio_seconds, read_audio, read_content, resample
from chain.feat.mfcc import MfccOptions, compute_mfcc
from chain.io.background import ordered_map
from chain.io.holders import MATRIX
from chain.io.table import EntryLoader
from chain.io.workers import Workers
from cudamatrix.threads import num_threads

MAX_OVERSHOOT = 0.5  # seconds by which a segment may pass its recording's end, as in Kaldi
SAMPLE_SIZE = 64  # utterances that decide the sample rate, and that babble is made of

_BABBLE_SECONDS = 8
_SAMPLE_STEP, _MAX_SAMPLE_BYTES = 16, 1 << 28
MAX_WORKERS, _BYTES_PER_WORKER, _BYTES_OF_A_PIPE = 32, 1 << 20, 1 << 16

UNREADABLE = Kind("unreadable utterances", "correct or remove them")
DAMAGED = Kind(
    "utterances in a missing, cut-off or damaged archive",
    "compute them again, or remove them from feats.scp; relative paths start at the current folder",
    Severity.FATAL,
)
LOW_RATE = Kind("utterances at a lower sample rate", "they lack a band; pass --resample=true to use them")
UPSAMPLED = Kind("utterances at a lower sample rate", "they are resampled", Severity.NOTE)
CHANNELS = Kind(
    "utterances with several channels", "those that are silent or repeat another are left out", Severity.NOTE
)
CUT_OFF = Kind("utterances in cut-off or damaged audio files", "copy or save the files again")
PAST_END = Kind("segments past the end of their recording", "correct their times")
SILENT = Kind("utterances without sound", "check their recordings, and the scale of float samples")
EMPTY = Kind("utterances shorter than one frame", "remove them")
NON_FINITE = Kind("utterances with NaN or infinite features", "compute them again")
WRONG_DIM = Kind("utterances with features of another size", "compute them with the model's conf/mfcc.conf")


@dataclass
class Reading:
    """What was found of one utterance. `checksum` is that of its samples or of its given features."""

    key: str
    problems: list[Problem] = field(default_factory=list)
    num_frames: int = 0
    checksum: int = 0
    features: dict[str, np.ndarray] = field(default_factory=dict)  # raw, by each copy's key

    def report(self, kind: Kind, detail: str) -> "Reading":
        self.problems.append(Problem(kind, self.key, detail))
        return self

    @property
    def is_usable(self) -> bool:
        return all(problem.kind.severity is Severity.NOTE for problem in self.problems)


@dataclass(frozen=True)
class AudioTask:
    """`needs_sound` makes digital silence a problem, as it is where words are to be found in it."""

    mfcc: MfccOptions
    seed: int = 0
    may_upsample: bool = False
    needs_sound: bool = False
    wants_features: bool = True


@dataclass(frozen=True)
class _Recording:
    name: str
    channel: int | None
    content: bytes | None
    utterances: list[Utterance]

    def __str__(self) -> str:
        return self.name

    def read(self, start: float = 0.0, end: float | None = None) -> Audio:
        return read_audio(self.name, start, end, channel=self.channel, content=self.content)


class AudioReader:
    """The audio of a folder. What a pipe gave to `sample` is kept for `read`, so no command runs twice."""

    def __init__(self, data: DataDir) -> None:
        self._utterances = [u for u in data.utterances if u.audio is not None]
        self._contents: dict[str, bytes | None] = {}
        self._workers: Workers | None = None

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def sample(self, seconds: float = 0) -> list[Audio]:
        """The first seconds of some random utterances, of those that can be read."""
        chosen, clips, size = random_sample(self._utterances), [], 0
        for first in range(0, len(chosen), _SAMPLE_STEP):
            recordings = self._recordings(chosen[first : first + _SAMPLE_STEP])
            for name, content, found in self.workers().map(
                partial(_clips, seconds), recordings, _SAMPLE_STEP
            ):
                self._contents[name] = content
                size += len(content or b"")
                clips += found
            if size > _MAX_SAMPLE_BYTES:
                break
        return clips

    def read(self, copies: DataDir, task: AudioTask) -> Generator[Reading, None, None]:
        """`copies` has the folder's utterances, perturbed or not."""
        utterances = [u for u in copies.utterances if u.audio is not None]
        sounds = self._sounds(utterances, task) if task.wants_features else Sounds()
        recordings, self._contents = self._recordings(utterances), {}
        are_short = len(self._utterances) < 4 * len(recordings)
        depth = self.workers().count * (4 if are_short else 1) + 1
        for readings in self.workers().map(partial(_read_recording, task, sounds), recordings, depth):
            yield from readings

    def workers(self) -> Workers:
        """The first call starts them. A process takes a while to start, so each must have some work."""
        if self._workers is None:
            most, names = min(num_threads(), MAX_WORKERS), {f"{u.audio}" for u in self._utterances}
            size = 0
            for name in names:
                size += os.path.getsize(name) if os.path.isfile(name) else _BYTES_OF_A_PIPE
                if size >= most * _BYTES_PER_WORKER:
                    break
            count = min(most, len(names), size // _BYTES_PER_WORKER)
            self._workers = Workers(count if count > 1 else 0, __name__)
        return self._workers

    def _recordings(self, utterances: list[Utterance]) -> list[_Recording]:
        return [
            _Recording(name := f"{group[0].audio}", group[0].channel, self._contents.get(name), group)
            for group in _grouped(utterances, lambda u: (u.audio, u.channel))
        ]

    def _sounds(self, utterances: list[Utterance], task: AudioTask) -> Sounds:
        noisy = next((u.perturbation for u in utterances if u.perturbation.is_noisy), None)
        if noisy is None:
            return Sounds()
        rate, rng = task.mfcc.sample_frequency, keyed_generator(task.seed, "noises", "")
        noises = read_noises(noisy.noise_dir, rate, rng, self.workers()) if noisy.noise_dir else ()
        voices = (resample(clip.samples, clip.rate, rate) for clip in self.sample(_BABBLE_SECONDS))
        return Sounds(tuple(map(compact, voices)), noises)


def measure(name: str) -> float | str:
    """A file's seconds, or why it cannot be read."""
    try:
        return audio_seconds(Path(name)) or "it holds no samples"
    except ChainError as error:
        return str(error)


def random_sample(utterances: list[Utterance]) -> list[Utterance]:
    order = keyed_generator(0, "sample", "").permutation(len(utterances))
    return [utterances[number] for number in order[:SAMPLE_SIZE]]


def read_given_features(data: DataDir, dim: int) -> Generator[Reading, None, None]:
    def inspect(group: list[Utterance]) -> list[Reading]:
        try:
            features = read_features(group[0])
        except ChainError as error:
            return [Reading(u.key).report(DAMAGED, str(error)) for u in group]
        return [_inspect_features(u, features, dim) for u in group]

    groups = _grouped((u for u in data.utterances if u.features), lambda u: u.features)
    for readings in ordered_map(inspect, groups, num_threads(), 2 * num_threads()):
        yield from readings


def read_features(utterance: Utterance) -> np.ndarray:
    assert utterance.features is not None
    with closing(EntryLoader(MATRIX)) as loader:
        return loader.load(utterance.features)


def features_checksum(features: np.ndarray) -> int:
    return zlib.crc32(features.tobytes())


def compute_features(utterance: Utterance, mfcc: MfccOptions, seed: int) -> np.ndarray:
    """The raw features of one checked utterance on its own. Only its range of the recording is read."""
    audio = read_audio(f"{utterance.audio}", utterance.start, utterance.end, channel=utterance.channel)
    return _copy_features([utterance], audio, mfcc, seed, Sounds())[utterance.key]


def _copy_features(
    copies: list[Utterance], audio: Audio, mfcc: MfccOptions, seed: int, sounds: Sounds
) -> dict[str, np.ndarray]:
    """Of the copies of the utterance that is `audio`. Speed s plays the samples s times as fast."""
    rate, features = mfcc.sample_frequency, {}
    at_speed = {
        speed: resample(audio.samples, audio.rate * speed, rate) for speed in {u.speed for u in copies}
    }
    for key, change in ((u.key, u.perturbation) for u in copies):
        samples = at_speed[change.speed]
        if change.is_noisy:
            samples = corrupt(samples, rate, sounds, keyed_generator(seed, "noise", key))
        if change.is_telephone:
            samples = telephone(samples, rate, keyed_generator(seed, "telephone", key))
        samples = samples * np.float32(change.volume)
        features[key] = compute_mfcc(samples, mfcc, keyed_generator(seed, "dither", key))
    return features


def _grouped(utterances: Iterable[Utterance], by: Callable[[Utterance], Hashable]) -> list[list[Utterance]]:
    groups = defaultdict(list)
    for utterance in utterances:
        groups[by(utterance)].append(utterance)
    return list(groups.values())


def _clips(seconds: float, recording: _Recording) -> tuple[str, bytes | None, list[Audio]]:
    spans = [
        (u.start, min(u.start + seconds, u.end or np.inf)) if seconds else (0, 0)
        for u in recording.utterances
    ]
    try:
        recording = dataclasses.replace(recording, content=recording.content or read_content(recording.name))
        return recording.name, recording.content, [recording.read(*span) for span in spans]
    except ChainError:
        return recording.name, recording.content, []


def _read_recording(task: AudioTask, sounds: Sounds, recording: _Recording) -> list[Reading]:
    groups, readings = _grouped(recording.utterances, lambda u: u.source_key), []
    try:
        audio = recording.read()
    except ChainError as error:
        is_named = recording.name.endswith("|") or os.path.exists(recording.name)
        hint = "" if is_named else "; relative paths start at the current folder, and a command ends in |"
        return [Reading(copies[0].source_key).report(UNREADABLE, f"{error}{hint}") for copies in groups]
    for copies in groups:
        readings.append(reading := _inspect_audio(copies, audio, task))
        if task.wants_features and reading.is_usable:
            segment = Audio(audio.segment(copies[0].start, copies[0].end), audio.rate)
            reading.features = _copy_features(copies, segment, task.mfcc, task.seed, sounds)
    return readings


def _inspect_audio(copies: list[Utterance], audio: Audio, task: AudioTask) -> Reading:
    utterance, mfcc = copies[0], task.mfcc
    samples, reading = audio.segment(utterance.start, utterance.end), Reading(utterance.source_key)
    length = len(samples) * mfcc.sample_frequency / audio.rate
    reading.num_frames, reading.checksum = mfcc.num_frames(round(length)), zlib.crc32(samples.data)
    if audio.intact_seconds is not None and (utterance.end or np.inf) > audio.intact_seconds:
        return reading.report(CUT_OFF, f"{utterance.audio} is intact up to {audio.intact_seconds:.2f} s")
    if (last := utterance.end or utterance.start) > audio.seconds + MAX_OVERSHOOT:
        return reading.report(PAST_END, f"reaches {last:g} s of {audio.seconds:.2f} s")
    if not mfcc.num_frames(int(length / max(u.speed for u in copies))) or not reading.num_frames:
        return reading.report(EMPTY, "no frames when sped up" if reading.num_frames else "no frames")
    if (peak := max(samples.max(), -samples.min())) < 1 and (peak or task.needs_sound):
        return reading.report(SILENT, "no sample reaches one step of 16 bits")
    if audio.rate < mfcc.sample_frequency:
        kind = UPSAMPLED if task.may_upsample or mfcc.accepts(audio.rate) else LOW_RATE
        reading.report(kind, f"{audio.rate} Hz, not {mfcc.sample_frequency:g}")
    if audio.num_channels > 1 and utterance.channel is None:
        reading.report(CHANNELS, f"{audio.num_channels} channels")
    return reading


def _inspect_features(utterance: Utterance, features: np.ndarray, dim: int) -> Reading:
    reading = Reading(utterance.key)
    if not features.size:
        return reading.report(EMPTY, "no frames")
    if not np.isfinite(features).all():
        return reading.report(NON_FINITE, f"{utterance.features}")
    if features.shape[1] != dim:
        return reading.report(WRONG_DIM, f"{features.shape[1]} columns, not {dim}")
    return Reading(utterance.key, [], len(features), features_checksum(features), {utterance.key: features})

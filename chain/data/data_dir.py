"""Kaldi's data folder. Each file has one line a key, in any order:

wav.scp         RECORDING  path, or a command that ends in |
segments        UTTERANCE  RECORDING START END [CHANNEL]     in seconds; without it, recordings are utterances
feats.scp       UTTERANCE  archive:offset
text            UTTERANCE  WORD ...
utt2spk         UTTERANCE  SPEAKER                  without it, each utterance is its own speaker
conf/mfcc.conf  the settings that feats.scp was made with
"""

import dataclasses
import math
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from chain.data.problems import Kind, Problem, Severity
from chain.errors import DataError
from chain.feat.mfcc import MfccOptions
from chain.io.text import read_lines, split_fields, write_lines

_SOURCES = ("wav.scp", "segments", "feats.scp")

DUPLICATE = Kind("duplicate keys", "give each key one line", Severity.FATAL)
BAD_SEGMENT = Kind("bad segments", "write UTTERANCE RECORDING START END, with a recording of wav.scp")
NO_SPEAKER = Kind(
    "utterances without a speaker", "each counts as its own; add them to utt2spk", Severity.NOTE
)


@dataclass(frozen=True, slots=True)
class Perturbation:
    """How a copy differs from its original. Its key is `prefix` and then the original's.

    A noisy or telephone copy has the frames and the timing of the clean one whose prefix is `clean_prefix`.
    """

    prefix: str = ""
    clean_prefix: str = ""
    speed: float = 1.0
    volume: float = 1.0
    is_noisy: bool = False
    is_telephone: bool = False
    noise_dir: Path | None = None


@dataclass(frozen=True, slots=True)
class Utterance:
    """`audio` and `features` are Kaldi's extended file names. `end` is None for the end of the recording."""

    key: str
    speaker: str
    words: tuple[str, ...] | None = None
    audio: str | None = None
    features: str | None = None
    recording: str | None = None
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    perturbation: Perturbation = Perturbation()

    @property
    def source_key(self) -> str:
        """That of the utterance in the data folder."""
        return self.key.removeprefix(self.perturbation.prefix)

    @property
    def clean_key(self) -> str:
        """That of the copy whose alignment fits this one: its own, unless it is corrupted."""
        return self.perturbation.clean_prefix + self.source_key

    @property
    def is_original(self) -> bool:
        """Whether it differs from the recording in volume at most."""
        return not self.perturbation.prefix

    @property
    def speed(self) -> float:
        return self.perturbation.speed


@dataclass(frozen=True)
class DataDir:
    """Every utterance that any of the files names, sorted by key. `check_data` finds the usable ones.

    Where `has_features` is set, features are read and the audio is left alone. `problems` are those that
    show in the files' text.
    """

    path: Path
    utterances: tuple[Utterance, ...]
    has_audio: bool
    has_features: bool
    has_text: bool
    mfcc: MfccOptions | None = None
    problems: tuple[Problem, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "DataDir":
        if not path.is_dir():
            raise DataError(f"{path}: is not a folder; expected a data folder with wav.scp or feats.scp")
        problems: list[Problem] = []
        wavs, segments, features = (_read_file(path / name, problems) for name in _SOURCES)
        keys = {*(segments or wavs), *features}
        text, speakers = (_read_file(path / name, problems, keys) for name in ("text", "utt2spk"))
        sources = _audio_sources(wavs, segments, problems)
        utterances = []
        for key in sorted({*keys, *text}):
            if speakers and not speakers.get(key):
                problems.append(Problem(NO_SPEAKER, key, "not in utt2spk"))
            words = tuple(map(sys.intern, split_fields(text[key]))) if key in text else None
            recording, start, end, channel = sources.get(key, (None, 0.0, None, None))
            audio = wavs[recording] if recording else None
            speaker = speakers.get(key) or key
            utterances.append(
                Utterance(key, speaker, words, audio, features.get(key), recording, start, end, channel)
            )
        if not utterances:
            raise DataError(f"{path}: no utterances; a data folder needs lines in wav.scp or feats.scp")
        conf = path / "conf/mfcc.conf"
        mfcc = MfccOptions.read(conf) if features and conf.exists() else None
        return cls(path, tuple(utterances), bool(wavs), bool(features), bool(text), mfcc, tuple(problems))

    def __len__(self) -> int:
        return len(self.utterances)

    def subset(self, keys: Iterable[str]) -> "DataDir":
        wanted = set(keys)
        return dataclasses.replace(self, utterances=tuple(u for u in self.utterances if u.key in wanted))

    def with_channel(self, channel: int) -> "DataDir":
        """For the utterances whose segment names none."""
        changed = (
            u if u.channel is not None else dataclasses.replace(u, channel=channel) for u in self.utterances
        )
        return dataclasses.replace(self, utterances=tuple(changed))

    def write(self, folder: Path) -> None:
        """Write the text files that describe the audio, transcripts and speakers into a new folder."""
        spk2utt: dict[str, list[str]] = {}
        for utterance in self.utterances:
            spk2utt.setdefault(utterance.speaker, []).append(utterance.key)
        with_audio = [u for u in self.utterances if u.audio is not None]
        files = {
            "wav.scp": {f"{u.recording}": f"{u.audio}" for u in with_audio},
            "text": {u.key: " ".join(u.words) for u in self.utterances if u.words is not None},
            "utt2spk": {u.key: u.speaker for u in self.utterances},
            "spk2utt": {speaker: " ".join(keys) for speaker, keys in spk2utt.items()},
        }
        if any((u.recording, u.start, u.end, u.channel) != (u.key, 0.0, None, None) for u in with_audio):
            files["segments"] = {
                u.key: f"{u.recording} {u.start} {u.end or -1} {'' if u.channel is None else u.channel}"
                for u in with_audio
            }
        for name, entries in files.items():
            if entries:
                write_lines(folder / name, (f"{key} {entries[key]}".rstrip(" ") for key in sorted(entries)))


def fits_on_a_line(path: str) -> bool:
    """Whether a path can stand in wav.scp or feats.scp, which are UTF-8."""
    return not re.search("[\n\r\udc80-\udcff]", path)


def _read_file(path: Path, problems: list[Problem], keys: Collection[str] = ()) -> dict[str, str]:
    """The rest of each line by its key, and nothing if the file is absent. Any space ends one of `keys`."""
    entries: dict[str, str] = {}
    for number, (key, *rest) in read_lines(path, maxsplit=1) if path.exists() else ():
        if key not in keys and (parts := key.split(maxsplit=1)) and parts[0] in keys:
            key, rest = parts[0], [" ".join(parts[1:] + rest)]
        if key in entries:
            problems.append(Problem(DUPLICATE, key, f"{path}:{number}"))
        entries.setdefault(key, "".join(rest))
    return entries


def _audio_sources(
    wavs: dict[str, str], segments: dict[str, str], problems: list[Problem]
) -> dict[str, tuple[str, float, float | None, int | None]]:
    """The recording, start, end and channel of each utterance."""
    if not segments or not wavs:
        return {key: (key, 0.0, None, None) for key, name in wavs.items() if name}
    sources = {}
    for key, rest in sorted(segments.items()):
        try:
            recording, start_text, end_text, *channels = split_fields(rest, maxsplit=3)
            channel = int(channels[0]) if channels else -1
            start, end = float(start_text), float(end_text)
        except ValueError:
            problems.append(Problem(BAD_SEGMENT, key, f"found {rest[:60]!r}"))
            continue
        if not wavs.get(recording):
            problems.append(Problem(BAD_SEGMENT, key, f"{recording} is not in wav.scp"))
        elif not (math.isfinite(start + end) and start >= 0 and (end > start or end == -1)):
            problems.append(Problem(BAD_SEGMENT, key, f"from {start_text} to {end_text} s"))
        else:
            sources[key] = (recording, start, None if end == -1 else end, None if channel < 0 else channel)
    return sources

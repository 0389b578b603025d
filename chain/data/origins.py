"""Whether stored features are still those of their audio.

`chain-compute-feats` writes a line for each utterance to feats.origin, of checksums:

    UTTERANCE  FEATS.SCP-ENTRY  FEATURES  WAV.SCP-ENTRY-AND-TIMES  SIZE-AND-DATE-OF-AN-AUDIO-FILE ...

Features with no such line, as Kaldi's are, count as stale when their audio is newer than their archive.
"""

import dataclasses
import functools
import os
import shlex
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from chain.data.data_dir import DataDir, Utterance
from chain.errors import ChainError
from chain.io.files import locate
from chain.io.text import read_keyed

ARCHIVE, ORIGINS = "feats.ark", "feats.origin"


def audio_stamps(utterance: Utterance) -> list[str]:
    """Files that are gone leave no stamp, so features may travel without their audio."""
    entry = _checksum(utterance.audio, utterance.start, utterance.end, utterance.channel)
    return [entry, *(_checksum(file.st_size, file.st_mtime_ns) for file in _files(utterance.audio or ""))]


def origin_line(key: str, entry: str | None, checksum: int, stamps: list[str]) -> str:
    return " ".join([key, _checksum(entry), f"{checksum:08x}", *stamps])


@dataclasses.dataclass(frozen=True)
class Origins:
    """The lines of feats.origin, but for utterances whose entry in feats.scp has since been changed."""

    lines: Mapping[str, list[str]]

    @classmethod
    def read(cls, data: DataDir) -> "Origins":
        lines = read_keyed(data.path / ORIGINS) if (data.path / ORIGINS).is_file() else {}
        fields = ((u, lines.get(u.key, "").split()) for u in data.utterances)
        return cls({u.key: line for u, line in fields if len(line) > 2 and line[0] == _checksum(u.features)})

    def with_own_archive(self, data: DataDir) -> DataDir:
        """A folder that was copied or moved reads the archive that came with it."""
        if not self.lines or not (archive := data.path.absolute() / ARCHIVE).is_file():
            return data
        utterances = (
            dataclasses.replace(u, features=f"{archive}:{u.features.rpartition(':')[2]}")
            if u.features and u.key in self.lines
            else u
            for u in data.utterances
        )
        return dataclasses.replace(data, utterances=tuple(utterances))

    def are_other_features(self, key: str, checksum: int) -> bool:
        return key in self.lines and self.lines[key][1] != f"{checksum:08x}"

    def first_stale(self, data: DataDir) -> Utterance | None:
        @functools.cache
        def date(archive: str) -> float:
            return min((file.st_mtime for file in _files(archive)), default=float("inf"))

        def is_stale(u: Utterance) -> bool:
            if u.key in self.lines:
                return not set(audio_stamps(u)) <= set(self.lines[u.key][2:])
            if not u.features:
                return bool(self.lines)
            return any(file.st_mtime > date(u.features.rpartition(":")[0]) for file in _files(f"{u.audio}"))

        return next((u for u in data.utterances if u.audio and is_stale(u)), None)


def _checksum(*values: object) -> str:
    return f"{zlib.crc32(ascii(values).encode()):08x}"


def _files(entry: str) -> list[os.stat_result]:
    """The file of an entry, or those that its command names, programs aside."""
    with suppress(ChainError, ValueError, OSError):
        if location := locate(entry):
            return [location[0].stat()]
        words = shlex.split(entry.replace("|", " "))
        return [Path(word).stat() for word in words if os.path.isfile(word) and not os.access(word, os.X_OK)]
    return []

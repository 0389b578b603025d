"""Layouts whose utterances have keys of their own: Kaldi's, LibriSpeech's and Lhotse's."""

import os
from collections.abc import Iterator
from pathlib import Path

from chain.data.data_dir import DataDir
from chain.data.importers.entries import Entry, Files, part_of
from chain.data.importers.lists import read_json
from chain.data.problems import Severity, by_kind, describe
from chain.errors import DataError, FormatError
from chain.io.files import locate
from chain.io.text import read_lines


def read_kaldi(folder: Path, part: str | None) -> Iterator[Entry]:
    data = DataDir.read(folder)
    for kind, problems in by_kind(list(data.problems)).items():
        if kind.severity is Severity.FATAL:
            raise DataError(f"{folder}: {describe(kind, problems)}")
    faults = {
        problem.key: problem.detail for problem in data.problems if problem.kind.severity is Severity.SKIP
    }
    for u in data.utterances:
        audio, text = (
            u.audio and _from_recipe(u.audio, folder),
            None if u.words is None else " ".join(u.words),
        )
        speaker, name = None if u.speaker == u.key else u.speaker, u.audio or u.key
        place = u.start, u.end, u.channel
        yield Entry(f"{folder}: {u.key}", name, audio, text, speaker, *place, u.key, part, faults.get(u.key))


def read_librispeech(path: Path, files: Files) -> Iterator[Entry]:
    lines = [(n, fields) for n, (line,) in read_lines(path, -1) if (fields := line.split(maxsplit=1))]
    found, part = (
        files.find_audio((key for _, (key, *_) in lines), path.parent),
        part_of(path.parent, files.root),
    )
    for number, (key, *text) in lines:
        audio = str(found[key]) if key in found else None
        yield Entry(f"{path}:{number}", key, audio, "".join(text), key.partition("-")[0], key=key, part=part)


def is_lhotse(path: Path) -> bool:
    return any(word in path.name for word in ("supervisions", "recordings", "cuts")) and any(
        value.keys() & {"sources", "recording_id", "supervisions"} for _, value in read_json(path)
    )


def read_lhotse(path: Path, part: str | None) -> Iterator[Entry]:
    """Cuts, or supervisions with the recordings of the same name."""
    path = path.with_name(path.name.replace("recordings", "supervisions"))
    objects, recordings = read_json(path), {}
    if any("recording_id" in value for _, value in objects):
        listed = read_json(path.with_name(path.name.replace("supervisions", "recordings")))
        recordings = {value.get("id"): value for _, value in listed}
    for number, value in objects:
        try:
            if "recording_id" in value:
                value = {"recording": recordings.get(value["recording_id"]), "supervisions": [value]}
            yield from _cut(f"{path}:{number}", value, path.parent, part)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"{path}:{number}: is not a Lhotse cut or supervision ({error!r})") from None


def _cut(origin: str, cut: dict, folder: Path, part: str | None) -> Iterator[Entry]:
    recording = cut.get("recording") or {"sources": []}
    if "tracks" in cut or recording.get("transforms"):
        yield Entry(
            origin, cut.get("id", ""), None, "", fault="mixed or perturbed audio; import the original"
        )
        return
    for supervision in cut["supervisions"]:
        key, channel = str(supervision["id"]), supervision.get("channel", 0)
        channels = channel if isinstance(channel, list) else [channel]
        source = next((s for s in recording["sources"] if set(channels) & set(s["channels"])), None)
        if source is None or source["type"] not in ("file", "command"):
            yield Entry(origin, str(supervision.get("recording_id", key)), None, "")
            continue
        name = source["source"] + " |" * (source["type"] == "command")
        is_one_of_several = len(channels) == 1 < len(source["channels"])
        start = round(float(cut.get("start", 0)) + float(supervision["start"]), 6)
        yield Entry(
            *(origin, name, _from_recipe(name, folder), str(supervision.get("text") or "")),
            speaker=supervision.get("speaker") and str(supervision["speaker"]),
            start=start,
            end=round(start + float(supervision["duration"]), 6),
            channel=source["channels"].index(channels[0]) if is_one_of_several else None,
            key=key,
            part=part,
        )


def _from_recipe(entry: str, folder: Path) -> str | None:
    """A relative path starts at the current folder, or at that of the recipe, which is above `folder`."""
    if (location := locate(entry)) is None:
        return entry
    starts = (Path.cwd(), folder, *folder.parents)
    return next((os.path.join(start, entry) for start in starts if os.path.isfile(start / location[0])), None)

"""Whether a command is the one that began a folder, so that it may go on with it.

Inputs are compared by what they say, not by their paths, times or line order.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from chain.data.check import CheckedData
from chain.errors import ChainError
from chain.experiment.record import read_settings, write_settings
from chain.feat.front_end import FrontEnd
from chain.feat.ivector import IvectorExtractor
from chain.io.text import read_keyed, write_lines
from chain.lang.lang import Lang
from chain.options import format_value, list_options
from chain.pipeline.options import FREE_OPTIONS, TrainOptions

UTTERANCES = "utterances.txt"

_NOT_OURS = ("final.mdl", "0.mdl", "am", "tree", "phones.txt", "wav.scp", "feats.scp", "info", "work")
_SHOWN = 3


def check_folder_is_free(directory: Path) -> None:
    """A folder that holds a model, data or a lang of its own is an input, and is never written to."""
    if read_settings(directory) is None:
        for name in _NOT_OURS:
            if (directory / name).exists():
                raise ChainError(
                    f"{directory}: has {name}, but chain-train did not make it; name a new folder"
                )


def option_settings(opts: TrainOptions) -> dict[str, str]:
    """Of an option that names an input, only that it is given; the input is described by its content."""
    return {
        f"--{entry.name}": "given" if isinstance(entry.value, Path) else format_value(entry.value)
        for entry in list_options(opts)
        if entry.name not in FREE_OPTIONS
    }


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def file_digest(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return digest(digests)


def lang_digest(lang: Lang) -> str:
    tables = (sorted(table.items()) for table in (lang.phones, lang.words, lang.pronunciations))
    return digest(*tables, lang.phone_sets, lang.optional_silence, lang.silence_probability, lang.oov)


def front_end_digest(front_end: FrontEnd) -> str:
    extractor = front_end.ivectors
    models = [extractor.folder / "final.ie"] if isinstance(extractor, IvectorExtractor) else []
    return digest(front_end.mfcc, front_end.cmvn.mode, front_end.cmvn.opts, file_digest(models))


def utterance_settings(checked: CheckedData) -> dict[str, str]:
    """By key: checksums of its speaker, its words, and its audio or features."""
    return {
        u.key: f"{_checksum(u.speaker)} {_checksum(' '.join(u.words or ()))} {checked.checksums[u.key]:08x}"
        for u in checked.data.utterances
    }


def check_unchanged(
    directory: Path, settings: Mapping[str, str], utterances: Mapping[str, str] | None = None
) -> None:
    """Raise, with every difference, if the folder was begun with other values of these."""
    if (saved := read_settings(directory)) is None:
        return
    differences = [
        f"{name} was {_shown(saved.get(name))} and is {_shown(value)}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if utterances is not None:
        differences += _utterance_differences(read_keyed(directory / UTTERANCES), utterances)
    if differences:
        raise ChainError(
            f"{directory}: was begun with other settings or data: {'; '.join(differences)}. "
            "Undo that to resume, or name a new folder"
        )


def record(directory: Path, settings: Mapping[str, str], utterances: Mapping[str, str]) -> None:
    check_unchanged(directory, settings, utterances)
    if read_settings(directory) is None:
        write_lines(directory / UTTERANCES, (f"{key} {value}" for key, value in utterances.items()))
        write_settings(directory, settings)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _shown(value: str | None) -> str:
    return "unset" if value in (None, "None", "") else f"{value}"


def _utterance_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    groups = {"gone or unusable": old.keys() - new.keys(), "new": new.keys() - old.keys()}
    changed = [key for key in old.keys() & new.keys() if old[key] != new[key]]
    for column, what in enumerate(("another speaker", "other words", "other audio or features")):
        groups[f"with {what}"] = {
            key for key in changed if old[key].split()[column:][:1] != [new[key].split()[column]]
        }
    return [
        f"{len(keys)} utterances {what} ({', '.join(sorted(keys)[:_SHOWN])}{', ...' * (len(keys) > _SHOWN)})"
        for what, keys in groups.items()
        if keys
    ]

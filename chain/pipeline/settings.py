"""What a folder was begun with: whether a command may go on with it, and with which values.

A resumed run keeps every value that it began with, whatever the defaults have become. Inputs are compared by
what they say, not by their paths, times or line order.
"""

import dataclasses
import hashlib
import logging
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from chain.data.check import CheckedData
from chain.errors import ChainError, FormatError, OptionError
from chain.experiment.record import MANIFEST, Record
from chain.io.collector import many_objects
from chain.io.folders import check_output_folder
from chain.io.text import read_keyed
from chain.lang.lang import Lang
from chain.options import format_value, list_options, with_options
from chain.pipeline.options import FREE_OPTIONS, TrainOptions
from chain.pipeline.recipe import Recipe

logger = logging.getLogger(__name__)

UTTERANCES, NETWORK = "utterances.txt", "network.xconfig"

# Once a folder has its record, these names are the experiment's.
_OUR_NAMES = [
    *("final.mdl", "0.trans_mdl", "tree", "phones.txt", "frame_subsampling_factor", "weights.conf"),
    *("conf/mfcc.conf", "cmvn_opts", "utterance_cmvn", "online_cmvn", "global_cmvn.stats", "ivector"),
    *("phone_lm.fst", "den.fst", "normalization.fst", "pronunciations.txt", NETWORK, UTTERANCES),
    *("metrics.jsonl", "skipped.txt", "skipped_*.txt", "work"),
]
_SHOWN = 3


def check_folder_is_free(directory: Path) -> None:
    check_output_folder(directory, "model", maybe=[*_OUR_NAMES, "0.mdl", "info"])


def resumed_options(directory: Path, record: Record, opts: TrainOptions) -> TrainOptions:
    """The command's options, with the record's values in place of defaults. Raise if the command differs."""
    now, defaults, kept, differences = _option_settings(opts), _option_settings(TrainOptions()), {}, []
    for name, value in now.items():
        is_given, before = value != defaults[name], record.settings.get(name, defaults[name])
        if value == before:
            continue
        if is_given or name in record.given:
            differences.append(f"{name} was {_shown(before)} and is {_shown(value)}")
        elif name not in _RECIPE_OPTIONS:
            kept[name[2:]] = before
            if value != "None":
                logger.info("%s goes on with %s=%s, with which it was begun", directory, name, before)
    _refuse(directory, differences)
    return _parsed(directory, opts, kept)


def resumed_recipe(directory: Path, record: Record, recipe: Recipe) -> Recipe:
    values = {}
    for name in _RECIPE_OPTIONS & record.settings.keys():
        field = name[2:].replace("-", "_")
        values[field] = getattr(_parsed(directory, TrainOptions(), {name[2:]: record.settings[name]}), field)
    return dataclasses.replace(recipe, **values)


def recipe_settings(values: Mapping[str, object]) -> dict[str, str]:
    return {f"--{name.replace('_', '-')}": format_value(value) for name, value in values.items()}


def begin(directory: Path, opts: TrainOptions, recipe: Recipe, inputs: Mapping[str, str]) -> None:
    """Write the record of a new folder."""
    options, defaults = _option_settings(opts), _option_settings(TrainOptions())
    given = frozenset(name for name, value in options.items() if value != defaults[name])
    options["--cmvn"] = format_value(opts.cmvn)
    Record({**options, **recipe_settings(vars(recipe)), **inputs}, given).write(directory)


def check_inputs(
    directory: Path,
    record: Record,
    inputs: Mapping[str, str],
    utterances: Mapping[str, str],
    any_audio: set[str],
) -> None:
    """Raise, with every difference, if the folder was begun with other inputs.

    any_audio: the utterances whose audio cannot be compared.
    """
    differences = [
        f"{name} has changed" for name, value in inputs.items() if record.settings.get(name, value) != value
    ]
    if (directory / UTTERANCES).exists():
        before = read_keyed(directory / UTTERANCES)
        for key in any_audio & before.keys():
            before[key] = " ".join(before[key].split()[:2] + utterances[key].split()[2:])
        differences += _utterance_differences(before, utterances)
    _refuse(directory, differences)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def file_digest(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return digest(digests)


@many_objects()
def lang_digest(directory: Path) -> str:
    lang = Lang.read(directory)
    tables = (sorted(table.items()) for table in (lang.phones, lang.words, lang.pronunciations))
    return digest(*tables, lang.phone_sets, lang.optional_silence, lang.silence_probability, lang.oov)


def utterance_settings(checked: CheckedData) -> dict[str, str]:
    """By key: checksums of its speaker, its words, and its audio or features."""
    return {
        u.key: f"{_checksum(u.speaker)} {_checksum(' '.join(u.words or ()))} {checked.checksums[u.key]:08x}"
        for u in checked.data.utterances
    }


_RECIPE_OPTIONS = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Recipe)}


def _option_settings(opts: TrainOptions) -> dict[str, str]:
    """Of an option that names an input, only that it is given; the input is described by its content."""
    return {
        f"--{entry.name}": "given" if isinstance(entry.value, Path) else format_value(entry.value)
        for entry in list_options(opts)
        if entry.name not in FREE_OPTIONS
    }


def _parsed(directory: Path, opts: TrainOptions, values: Mapping[str, str]) -> TrainOptions:
    try:
        return with_options(opts, values)
    except OptionError as error:
        raise FormatError(f"{directory / MANIFEST}: {error}; restore the file") from None


def _refuse(directory: Path, differences: list[str]) -> None:
    if differences:
        raise ChainError(
            f"{directory}: was begun with other settings or data: {'; '.join(differences)}. "
            "Undo that to resume, or name a new folder"
        )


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

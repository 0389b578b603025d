"""What a lang folder is made from: a lexicon and its phones, read from a Kaldi dict folder or inferred."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, FormatError
from chain.io.text import read_lines
from chain.lang.lexicon import Entry, read_lexicon

logger = logging.getLogger(__name__)

POSITION = re.compile(r"_[BEIS]$")

_UNKNOWN_WORDS = ("<unk>", "<UNK>", "[unk]", "<SPOKEN_NOISE>")
_SILENCES = ("SIL", "sil")
_SPOKEN_NOISES = ("SPN", "spn", "GBG")
_NON_SPEECH = {*_SILENCES, *_SPOKEN_NOISES, "NSN", "nsn"}

Groups = list[list[str]]


@dataclass(frozen=True)
class Dictionary:
    """Phones have no word positions here. The phones of one group share the root of a tree."""

    entries: list[Entry]
    silence: Groups
    nonsilence: Groups
    optional_silence: str
    extra_questions: Groups
    oov: str


def read_dictionary(
    source: Path, oov: str | None = None, model_phones: list[str] | None = None
) -> Dictionary:
    """Read a lexicon file or a dict folder, adding a silence phone and an unknown word if it has none.

    With `model_phones`, the symbols of an existing model's phones.txt, the dictionary has those phones.
    """
    entries = read_lexicon(_lexicon_file(source))
    used = {phone for entry in entries for phone in entry.phones}
    silence, nonsilence, optional, questions = (
        _read_groups(source / f"{name}.txt")
        for name in ("silence_phones", "nonsilence_phones", "optional_silence", "extra_questions")
    )
    listed = _listed_phones(source, silence + nonsilence)
    if nonsilence:
        _require(used, listed, f"{source}: the lexicon uses phones that the phone lists lack", "list them")
    inventory = sorted(used | listed)
    if model_phones is not None:
        inventory = list(dict.fromkeys(POSITION.sub("", phone) for phone in model_phones))
        remedy = f"use the model's phones: {_some(inventory, 100)}"
        _require(used | listed, inventory, f"{source}: has phones that the model lacks", remedy)
    # Only silence keeps a bare name among phones with word positions.
    bare = {phone for phone in model_phones or () if f"{phone}_B" in (model_phones or ())}
    for phone in inventory:
        if phone not in listed:
            (silence if phone in _NON_SPEECH | bare else nonsilence).append([phone])

    def silence_phone(names: tuple[str, ...]) -> str:
        """The silence phone with one of `names`; a new one if none has, unless the model fixes the phones."""
        present = [phone for group in silence for phone in group]
        if found := [name for name in names if name in present]:
            return found[0]
        if model_phones is None and names[0] not in inventory:
            silence.insert(0 if names is _SILENCES else len(silence), [names[0]])
            return names[0]
        if not present:
            raise DataError(f"{source}: no silence phone is known; use a dict folder with silence_phones.txt")
        return present[0]

    optional_silence = optional[0][0] if optional else silence_phone(_SILENCES)
    all_silence = [phone for group in silence for phone in group]
    _require(
        [optional_silence], all_silence, f"{source}: the optional silence is no silence phone", "list it"
    )
    asked = [phone for group in questions for phone in group]
    _require(asked, inventory, f"{source}: extra_questions.txt has unknown phones", "remove them")
    words = {entry.word for entry in entries}
    oov = oov or next((word for word in _UNKNOWN_WORDS if word in words), _UNKNOWN_WORDS[0])
    if oov not in words:
        phone = silence_phone(_SPOKEN_NOISES)
        logger.info("Added the unknown word %s, pronounced %s", oov, phone)
        entries = sorted([*entries, Entry(oov, (phone,))])
    return Dictionary(entries, silence, nonsilence, optional_silence, questions, oov)


def _lexicon_file(source: Path) -> Path:
    if not source.is_dir():
        return source
    for name in ("lexiconp_silprob.txt", "nonterminals.txt"):
        if (source / name).exists():
            logger.warning("%s is not used", source / name)
    for name in ("lexiconp.txt", "lexicon.txt"):
        if (source / name).exists():
            return source / name
    raise DataError(
        f"{source}: has neither lexicon.txt nor lexiconp.txt; give a lexicon file or a dict folder"
    )


def _read_groups(path: Path) -> Groups:
    return [fields for _, fields in read_lines(path)] if path.is_file() else []


def _listed_phones(source: Path, groups: Groups) -> set[str]:
    listed: set[str] = set()
    for phone in (phone for group in groups for phone in group):
        if phone in listed or phone.startswith("#") or phone == "<eps>":
            raise FormatError(
                f"{source}: the phone {phone} is listed twice or has a reserved name; fix the lists"
            )
        listed.add(phone)
    return listed


def _require(phones: Iterable[str], known: Iterable[str], problem: str, remedy: str) -> None:
    if missing := sorted(set(phones) - set(known)):
        raise DataError(f"{problem}: {_some(missing, 20)}; {remedy}")


def _some(phones: list[str], limit: int) -> str:
    return " ".join(phones[:limit]) + (f" and {len(phones) - limit} more" if len(phones) > limit else "")

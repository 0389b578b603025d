"""What a lang folder is made from: a lexicon and its phones, read from a Kaldi dict folder or inferred."""

import logging
import re
import statistics
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, FormatError
from chain.io.text import read_keyed, read_lines
from chain.lang.lexicon import Entry, Pauses, read_lexicon
from chain.text.forms import known_forms

logger = logging.getLogger(__name__)

POSITION = re.compile(r"_[BEIS]$")

_UNKNOWN_WORDS = ("<unk>", "<UNK>", "[unk]", "<SPOKEN_NOISE>")
_LISTS = ("silence_phones", "nonsilence_phones", "optional_silence", "extra_questions")
_SILENCES = ("SIL", "sil")
_SPOKEN_NOISES = ("SPN", "spn", "GBG")
_NON_SPEECH = {*_SILENCES, *_SPOKEN_NOISES, "NSN", "nsn"}
# Stress and tone, as in AH0, ma3, a_1, a_T2 or a_" and in IPA's and X-SAMPA's marks.
_MARKED = re.compile(
    '(?P<stress>[\u02c8\u02cc"%]?)(?P<root>[^0-9]+?|[0-9]:?)'
    '(?P<tone>(?<![0-9])_?T?[0-9]{1,3}|_["%]|[\u02e5-\u02e9\u00b9\u00b2\u00b3\u2074\u2075]*)'
)
_MAX_VARIANTS = 10  # of one root; phones that are merely numbered have more

Groups = list[list[str]]


@dataclass(frozen=True)
class Dictionary:
    """Phones have no word positions here. The phones of a group in `roots` share the root of a tree.

    `silence_probability` and `sentence` are None unless words have silence probabilities; see `Silence`.
    """

    entries: list[Entry]
    silence: list[str]
    nonsilence: list[str]
    roots: Groups
    optional_silence: str
    extra_questions: Groups
    oov: str
    silence_probability: float | None
    sentence: Pauses | None


def read_dictionary(
    source: Path, oov: str | None = None, model_phones: list[str] | None = None
) -> Dictionary:
    """Read a lexicon file or a dict folder, adding a silence phone and an unknown word if it has none.

    With `model_phones`, the symbols of an existing model's phones.txt, the dictionary has those phones.
    """
    return make_dictionary(read_lexicon(_lexicon_file(source)), source, oov, model_phones)


def make_dictionary(
    entries: list[Entry], source: Path, oov: str | None = None, model_phones: list[str] | None = None
) -> Dictionary:
    """As `read_dictionary`, for the sorted entries of `source`."""
    used = set[str]().union(*(entry.phones for entry in entries))
    lists = [_read_groups(source / f"{name}.txt") for name in _LISTS]
    written = {phone for groups in lists for group in groups for phone in group}
    known = {POSITION.sub("", phone) for phone in model_phones or ()} or written
    if forms := known_forms(used | written, known):
        entries = sorted(e._replace(phones=tuple(map(forms.get, e.phones, e.phones))) for e in entries)
        used = {forms.get(phone, phone) for phone in used}
        lists = [[[forms.get(phone, phone) for phone in group] for group in groups] for groups in lists]
    silence, nonsilence, optional, questions = lists
    listed = _listed_phones(source, silence + nonsilence)
    has_roots = bool(nonsilence)
    if nonsilence:
        _require(used, listed, f"{source}: the lexicon uses phones that the phone lists lack", "list them")
    inventory = sorted(used | listed, key=lambda phone: unicodedata.normalize("NFC", phone))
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
    silent, spoken = ([phone for group in groups for phone in group] for groups in (silence, nonsilence))
    if not has_roots:
        nonsilence, by_mark = _group_variants(spoken)
        questions += [silent, *by_mark] if by_mark else []
    pauses = _sentence_pauses(entries, source / "silprob.txt")
    return Dictionary(
        entries, silent, spoken, silence + nonsilence, optional_silence, questions, oov, *pauses
    )


def _group_variants(phones: list[str]) -> tuple[Groups, Groups]:
    """The phones grouped by what is left without stress and tone, and by those marks.

    A 6 without other digits is no tone: it ends SAMPA's German diphthongs.
    """
    roots: dict[str, list[str]] = {}
    marks: dict[str, list[str]] = {}
    for phone in phones:
        match = _MARKED.fullmatch(phone)
        roots.setdefault(match["root"] if match else phone, []).append(phone)
        marks.setdefault(match["stress"] + match["tone"] if match else "", []).append(phone)
    if not 1 < max(map(len, roots.values()), default=0) <= _MAX_VARIANTS or set(marks) == {"", "6"}:
        return [[phone] for phone in phones], []
    return list(roots.values()), [marks[mark] for mark in sorted(marks)]


def _sentence_pauses(entries: list[Entry], path: Path) -> tuple[float | None, Pauses | None]:
    """The overall probability of silence and the figures of a sentence, from silprob.txt if there is one."""
    if not (given := [entry.pauses[0] for entry in entries if entry.pauses]):
        return None, None
    if not path.is_file():
        return statistics.median(given), Pauses(0.5)
    values = read_keyed(path)
    try:
        overall, *sentence = (float(values[key]) for key in ("overall", "<s>", "</s>_s", "</s>_n"))
    except (KeyError, ValueError):
        overall, sentence = -1.0, []
    if not (0 <= overall <= 1 and all(0 <= value < 1e6 for value in sentence) and sentence[0] <= 1):
        raise FormatError(
            f"{path}: expected the lines '<s> 0.9', '</s>_s 2.5', '</s>_n 0.1' and 'overall 0.2'"
        )
    return Pauses(overall).bounded()[0], Pauses(*sentence).bounded()


def _lexicon_file(source: Path) -> Path:
    if not source.is_dir():
        return source
    if (source / "nonterminals.txt").exists():
        logger.warning("%s is not used", source / "nonterminals.txt")
    for name in ("lexiconp_silprob.txt", "lexiconp.txt", "lexicon.txt"):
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

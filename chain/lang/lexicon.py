"""Pronunciation lexicons as people and their tools write them.

A line is

    word [output symbol] [probability [silence after, correction after silence, after a word]] phones

which covers Kaldi's three lexicons, CMUdict, HTK and the Montreal Forced Aligner. `WORD(2)` is another
pronunciation of `WORD`. A comment starts with `;;;`, or with a lone `#` that more than phones follow.
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from chain.errors import FormatError
from chain.io.stream import shown
from chain.io.text import read_lines, split_fields, write_lines
from chain.text.forms import known_forms

logger = logging.getLogger(__name__)

MAX_PHONES_PER_WORD = 1000
LEAST = 0.01  # of a silence probability, its complement and a correction, so that no path is ruled out

_MAX_WHOLE_WORD_PHONES = 100
VARIANT = re.compile(r"(?<=.)\([0-9]+\)$")
_ODD_SPACE = re.compile(r"[^\S \t\n]")
_CSV_LINES = (re.compile(r"^\S+[,;]"), re.compile(r'^".*"$'), re.compile(r"[,;]$"))
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_FRACTION = re.compile(r"[01]\.[0-9]+")
_COLUMNS = re.compile(r"[^\t]+\t+([0-9.]+\t+)*[^\t]+")
_OUTPUT_SYMBOL = re.compile(r"^(\S+)\s+\[[^\]]*\](?=\s+[^\s\[])")
_IPA_LETTER = re.compile("[\u0250-\u02ff]")
# A letter, the letter that a tie bar joins to it, and their diacritics. Marks of syllables are passed over.
_IPA_PHONE = re.compile(
    "[^\u02c8\u02cc.\u203f/\\[\\]](?:[\u035c\u0361].|[\u02b0-\u02c7\u02cd-\u036f\u207f:])*"
)

Line = tuple[int, list[str]]


class Pauses(NamedTuple):
    """How a pronunciation goes with optional silence; `chain.lang.probabilities` defines the figures."""

    silence_after: float
    after_silence: float = 1.0
    after_word: float = 1.0

    def bounded(self) -> "Pauses":
        return Pauses(min(max(self[0], LEAST), 1 - LEAST), max(self[1], LEAST), max(self[2], LEAST))


class Entry(NamedTuple):
    word: str
    phones: tuple[str, ...]
    probability: float = 1.0
    pauses: Pauses | tuple[()] = ()


def read_lexicon(path: Path) -> list[Entry]:
    """The distinct entries, sorted."""
    texts = {number: text for number, (text,) in read_lines(path, maxsplit=-1) if not text.startswith(";;;")}
    texts = _without_spaced_words(path, _without_comments(path, _with_plain_spaces(texts)))
    _check_separators(path, texts)
    lines = [
        (number, split_fields(_OUTPUT_SYMBOL.sub(r"\1", text) if "[" in text else text))
        for number, text in texts.items()
    ]
    entries = _without_short_pauses(_with_separate_phones(path, _parse(path, lines)))
    entries = _in_one_form(entries)
    usable = [entry for entry in entries if entry.word not in ("<s>", "</s>")]
    distinct = list({entry[:2]: entry for entry in sorted(usable)}.values())  # a repeat's likeliest line
    if not distinct:
        raise FormatError(f"{path}: holds no words; write a word and its phones on each line")
    if len(usable) < len(entries):
        logger.warning("%s: skipped %d lines for <s> and </s>", path, len(entries) - len(usable))
    if len(distinct) < len(usable):
        logger.warning("%s: skipped %d repeated pronunciations", path, len(usable) - len(distinct))
    _warn_of_stray_phones(path, distinct)
    return distinct


def write_lexicon(path: Path, entries: Sequence[Entry]) -> None:
    """Figures have three digits. If one line has them all do, or a phone such as 9 might be taken for one."""
    has_figures = any(entry.pauses or entry.probability < 1 for entry in entries)

    def line(entry: Entry) -> str:
        figures = (entry.probability, *entry.pauses) if has_figures else ()
        return " ".join([entry.word, *map(_figure, figures), *entry.phones])

    write_lines(path, map(line, entries))


@lru_cache(maxsize=1024)
def _figure(value: float) -> str:
    return repr(float(f"{value:.3g}"))


def _with_plain_spaces(texts: dict[int, str]) -> dict[int, str]:
    """A no-break space or the like separates fields, except inside a word whose last part is no phone."""
    if not _ODD_SPACE.search("\n".join(texts.values())):
        return texts
    lines = {number: split_fields(text, 1) for number, text in texts.items() if not text.isspace()}
    phones = {phone for fields in lines.values() for phone in "".join(fields[1:]).split()}

    def plain(text: str, first: str, *rest: str) -> str:
        last = (first.split() or [""])[-1]
        is_word = rest and first == first.strip() and (text[len(first)] == "\t" or last not in phones)
        kept = len(first) if is_word and not _FRACTION.fullmatch(last) else 0
        return (text[:kept] + _ODD_SPACE.sub(" ", text[kept:])).strip()

    return {number: plain(texts[number], *fields) for number, fields in lines.items()}


def _without_comments(path: Path, texts: dict[int, str]) -> dict[int, str]:
    """A lone # that only phones follow starts no comment: it is the word #, or the joint of a compound."""
    marked = {n: fields for n, text in texts.items() if "#" in text and "#" in (fields := split_fields(text))}
    if not marked:
        return texts
    kept = texts | {number: " ".join(fields[: fields.index("#")]) for number, fields in marked.items()}
    phones = {phone for text in kept.values() for phone in split_fields(text)[1:]}
    joints = []
    for number, fields in marked.items():
        after = [field for field in fields[fields.index("#") :] if field != "#"]
        if after and phones.issuperset(after):
            joints += [number] if kept[number] else []
            kept[number] = " ".join([kept[number] or "#", *after])
        elif kept[number]:
            kept[number] = re.split(r"\s+#(?:\s|$)", texts[number], maxsplit=1)[0]
    if joints:
        logger.info("%s: left out the # between phones in %d lines, from %d on", path, len(joints), joints[0])
    return {number: text for number, text in kept.items() if text}


def _without_spaced_words(path: Path, texts: dict[int, str]) -> dict[int, str]:
    """Where tabs set off the columns, a word may hold a space. No transcript or LM can hold such a word."""
    if not all(map(_COLUMNS.fullmatch, texts.values())):
        return texts
    words = ((number, text.partition("\t")[0].rstrip(" ")) for number, text in texts.items())
    spaced = {number: word for number, word in words if " " in word}
    if not spaced or 2 * len(spaced) > len(texts):
        return texts
    logger.warning(
        "%s: skipped %d words that hold a space, such as %s; list their parts, or join them with _",
        *(path, len(spaced), shown(next(iter(spaced.values())))),
    )
    return {number: text for number, text in texts.items() if number not in spaced}


def _check_separators(path: Path, texts: dict[int, str]) -> None:
    """Commas and quotes would otherwise become parts of words and phones."""
    if len(texts) > 1 and any(all(map(pattern.search, texts.values())) for pattern in _CSV_LINES):
        raise FormatError(f"{path}: looks like a CSV file; separate a word and its phones by spaces or tabs")


def _parse(path: Path, lines: list[Line]) -> list[Entry]:
    symbols = set(chain.from_iterable(fields[1:] for _, fields in lines))
    numbers = set(filter(_NUMBER.fullmatch, symbols))
    # Phones may be named by whole numbers, so it takes a fraction, or a 1 throughout, to mean probabilities.
    fractions = {text for text in numbers if not text.isdigit()}
    seconds = {fields[1] for _, fields in lines if len(fields) > 1}
    if seconds != {"1"} and seconds.isdisjoint(fractions):
        numbers = fractions = set()
    elif numbers - fractions:
        numbers -= {fields[-1] for _, fields in lines} - fractions - {"1"}
    refused = fractions | {text for text in symbols if text.startswith("#") or text == "<eps>"}
    entries = []
    for number, (word, *phones) in lines:
        figures: tuple = ()
        if phones and phones[0] in numbers:
            has_pauses = (
                len(phones) > 4 and phones[1] in fractions and all(map(_NUMBER.fullmatch, phones[2:4]))
            )
            count = 4 if has_pauses else 1
            figures, phones = _figures(phones[:count], f"{path}:{number}"), phones[count:]
        word = VARIANT.sub("", word) if word[-1] == ")" else word
        word = word[1:] if word.startswith(("\\'", '\\"')) else word  # as HTK escapes a leading quote
        if (
            word in ("<eps>", "#0")
            or not 0 < len(phones) <= MAX_PHONES_PER_WORD
            or refused.intersection(phones)
        ):
            raise FormatError(f"{path}:{number}: {_problem(word, phones, refused)}")
        entries.append(Entry(word, tuple(phones), *figures))
    return entries


def _figures(texts: list[str], where: str) -> tuple[float] | tuple[float, Pauses]:
    probability, *rest = (-1.0 if "," in text else float(text) for text in texts)
    if not 0 < probability <= 1:
        raise FormatError(
            f"{where}: the probability {shown(texts[0])} must be above 0 and at most 1, as in 0.5"
        )
    if rest and not (0 <= min(rest) <= max(rest) < 1e6 and rest[0] <= 1):
        raise FormatError(f"{where}: expected a silence probability and two corrections, as in 0.2 1.5 0.9")
    return (probability, Pauses(*rest).bounded()) if rest else (probability,)


def _problem(word: str, phones: list[str], refused: set[str]) -> str:
    if word in ("<eps>", "#0"):
        return f"{word} is a reserved symbol; remove the line or rename the word"
    for phone in filter(refused.__contains__, phones):
        if _NUMBER.fullmatch(phone):
            return (
                f"found the number {shown(phone)} among the phones; "
                "keep one probability, alone or with three silence figures"
            )
        return f"the phone name {shown(phone)} is reserved; rename the phone"
    return (
        f"{shown(word)} has {len(phones)} phones; write the word and then 1 to "
        f"{MAX_PHONES_PER_WORD} phones, separated by spaces"
    )


def _with_separate_phones(path: Path, entries: list[Entry]) -> list[Entry]:
    """If most words have one phone of their own, it is a whole pronunciation. IPA can be taken apart."""
    whole = {entry.phones[0] for entry in entries if len(entry.phones) == 1}
    if 2 * len(whole) <= len(entries):
        return entries
    if (
        sum(bool(_IPA_LETTER.search(text)) and len(_IPA_PHONE.findall(text)) > 2 for text in whole)
        > len(whole) / 4
    ):
        logger.info("%s: has IPA without spaces; each letter with its diacritics is taken as a phone", path)
        return [
            entry._replace(phones=tuple(phones))
            for entry in entries
            for text in "".join(entry.phones).split(",")
            if (phones := _IPA_PHONE.findall(text) if entry.word[0] not in "<[!" else entry.phones)
        ]
    if len(whole) > _MAX_WHOLE_WORD_PHONES and len(whole) > 0.9 * len(entries):
        raise FormatError(
            f"{path}: each word has one phone of its own, such as {shown(max(whole, key=len))}; "
            "separate the phones by spaces"
        )
    return entries


def _in_one_form(entries: list[Entry]) -> list[Entry]:
    """A word or phone that is written in two Unicode forms takes the composed one."""
    symbols = set[str]().union((entry.word for entry in entries), *(entry.phones for entry in entries))
    forms = known_forms(symbols, {symbol for symbol in symbols if unicodedata.is_normalized("NFC", symbol)})
    if not forms:
        return entries
    return [
        e._replace(word=forms.get(e.word, e.word), phones=tuple(map(forms.get, e.phones, e.phones)))
        for e in entries
    ]


def _without_short_pauses(entries: list[Entry]) -> list[Entry]:
    """HTK's dictionaries end each word with the pause that may follow it, which is optional silence here."""
    paused = [len(entry.phones) > 1 and entry.phones[-1] in ("sp", "sil") for entry in entries]
    if 2 * sum(paused) <= len(entries):
        return entries
    return [e._replace(phones=e.phones[:-1]) if cut else e for e, cut in zip(entries, paused, strict=True)]


def _warn_of_stray_phones(path: Path, entries: list[Entry]) -> None:
    """A typing error, a heading or a word with a space in it shows as a phone that nothing else uses."""
    counts = Counter(
        chain.from_iterable(set(entry.phones) for entry in entries if entry.word[0] not in "<[!")
    )
    rare = {phone for phone, count in counts.items() if count == 1}
    if rare and len(entries) >= 2 * len(counts):  # in a small lexicon, that is nothing unusual
        stray = {phone: entry.word for entry in entries for phone in entry.phones if phone in rare}
        examples = ", ".join(f"{shown(phone)} in {shown(word)}" for phone, word in list(stray.items())[:10])
        logger.warning("%s: %d phones occur in one word only; check them: %s", path, len(stray), examples)

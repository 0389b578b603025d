"""Pronunciation lexicons as people write them, and the lexicon transducer L.

A line is a word, an optional probability and the word's phones. `WORD(2)` is another pronunciation of `WORD`.
Lines that start with `;;;`, and anything from a lone `#` on, are comments, as in the CMU dictionary.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.errors import FormatError
from chain.fst import fst_ops
from chain.io.fst import Fst
from chain.io.stream import shown
from chain.io.text import read_lines

logger = logging.getLogger(__name__)

MAX_PHONES_PER_WORD = 1000

_VARIANT = re.compile(r"(?<=.)\([0-9]+\)$")
_ODD_SPACE = re.compile(r"[^\S ]")
_CSV_LINES = (re.compile(r"^\S+[,;]"), re.compile(r'^".*"$'), re.compile(r"[,;]$"))
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")


class Entry(NamedTuple):
    word: str
    phones: tuple[str, ...]
    probability: float = 1.0


def read_lexicon(path: Path) -> list[Entry]:
    """The distinct entries, sorted."""
    lines = [
        (number, fields[: fields.index("#", 1)] if "#" in fields[1:] else fields)
        for number, fields in read_lines(path)
        if not fields[0].startswith(";;;")
    ]
    _check_separators(path, lines)
    # Phones may be named by whole numbers, so it takes a fraction, or a 1 throughout, to mean probabilities.
    seconds = {fields[1] for _, fields in lines if len(fields) > 1}
    weighted = seconds == {"1"} or any(_NUMBER.fullmatch(text) and not text.isdigit() for text in seconds)
    entries = [_parse(fields, weighted, f"{path}:{number}") for number, fields in lines]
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


def _check_separators(path: Path, lines: list[tuple[int, list[str]]]) -> None:
    """Commas, quotes and no-break spaces would otherwise become parts of words and phones."""
    texts = [" ".join(fields) for _, fields in lines]
    if len(texts) > 1 and any(all(map(pattern.search, texts)) for pattern in _CSV_LINES):
        raise FormatError(f"{path}: looks like a CSV file; separate a word and its phones by spaces or tabs")
    phones = {phone for _, fields in lines for phone in fields[1:]}
    for (number, (word, *rest)), text in zip(lines, texts, strict=True):
        if (space := _ODD_SPACE.search(text)) and (
            _ODD_SPACE.search(" ".join(rest)) or _ODD_SPACE.split(word)[-1] in phones
        ):
            raise FormatError(
                f"{path}:{number}: has the special space U+{ord(space[0]):04X}; replace it by a plain space"
            )


def _warn_of_stray_phones(path: Path, entries: list[Entry]) -> None:
    """A typing error, a heading or a word with a space in it shows as a phone that nothing else uses."""
    counts = Counter(phone for entry in entries if entry.word[0] not in "<[!" for phone in set(entry.phones))
    stray = {phone: entry.word for entry in entries for phone in entry.phones if counts[phone] == 1}
    if stray and len(entries) >= 2 * len(counts):  # in a small lexicon, that is nothing unusual
        examples = ", ".join(f"{shown(phone)} in {shown(word)}" for phone, word in list(stray.items())[:10])
        logger.warning("%s: %d phones occur in one word only; check them: %s", path, len(stray), examples)


def _parse(fields: list[str], weighted: bool, where: str) -> Entry:
    word, phones, probability = _VARIANT.sub("", fields[0]), fields[1:], 1.0
    if word in ("<eps>", "#0"):
        raise FormatError(f"{where}: {word} is a reserved symbol; remove the line or rename the word")
    if weighted and phones and _NUMBER.fullmatch(phones[0]):
        text = phones.pop(0)
        if "," in text or not 0 < (probability := float(text)) <= 1:
            raise FormatError(
                f"{where}: the probability {shown(text)} must be above 0 and at most 1, as in 0.5"
            )
    if not 0 < len(phones) <= MAX_PHONES_PER_WORD:
        raise FormatError(
            f"{where}: {shown(word)} has {len(phones)} phones; write the word and then 1 to "
            f"{MAX_PHONES_PER_WORD} phones, separated by spaces"
        )
    for phone in phones:
        if phone.startswith("#") or phone == "<eps>":
            raise FormatError(f"{where}: the phone name {shown(phone)} is reserved; rename the phone")
        if weighted and _NUMBER.fullmatch(phone) and not phone.isdigit():
            raise FormatError(
                f"{where}: found the number {shown(phone)} among the phones; keep one probability"
            )
    return Entry(word, tuple(phones), probability)


def disambiguate(entries: Sequence[Entry]) -> tuple[list[Entry], int]:
    """End with #1, #2, ... each pronunciation that is shared or starts another. Also returns the highest."""
    counts = Counter(entry.phones for entry in entries)
    ordered = sorted(counts)
    prefixes = {a for a, b in pairwise(ordered) if b[: len(a)] == a}
    used: Counter[tuple[str, ...]] = Counter()
    result = []
    for entry in entries:
        if counts[entry.phones] > 1 or entry.phones in prefixes:
            used[entry.phones] += 1
            entry = entry._replace(phones=(*entry.phones, f"#{used[entry.phones]}"))
        result.append(entry)
    return result, max(used.values(), default=0)


def make_lexicon_fst(
    entries: Sequence[Entry],
    phones: Mapping[str, int],
    words: Mapping[str, int],
    silence: Sequence[str],
    silence_probability: float,
    *,
    pass_backoff: bool = False,
) -> Fst:
    """L, sorted by word: any words, with the phones `silence` optional at the start and after each.

    Each pronunciation is a chain from the loop state whose first arc has the word and its cost. Its last arc
    returns, and has a twin that goes to the silence chain. `pass_backoff` lets the grammar's #0 through.
    """
    arcs: list[tuple[int, int, int, int, float]] = []  # source, target, phone, word, cost
    loop, num_states, endings = 0, 1, [(0, 0.0)]

    def add_chain(
        state: int, names: Sequence[str], word: int, cost: float, ends: list[tuple[int, float]]
    ) -> None:
        nonlocal num_states
        for name in names[:-1]:
            arcs.append((state, num_states, phones[name], word, cost))
            state, word, cost, num_states = num_states, 0, 0.0, num_states + 1
        arcs.extend((state, end, phones[names[-1]], word, cost + end_cost) for end, end_cost in ends)

    if silence_probability > 0:
        loop, before_silence, num_states = 1, 2, 3
        endings = [
            (loop, -math.log1p(-silence_probability)),
            (before_silence, -math.log(silence_probability)),
        ]
        add_chain(0, ["<eps>"], 0, 0.0, endings)
        add_chain(before_silence, silence, 0, 0.0, [(loop, 0.0)])
    for entry in entries:
        add_chain(loop, entry.phones, words[entry.word], 0.0 - math.log(entry.probability), endings)
    if pass_backoff:
        add_chain(loop, ["#0"], words["#0"], 0.0, [(loop, 0.0)])
    final = np.full(num_states, np.inf)
    final[loop] = 0
    source, target, ilabel, olabel, weight = map(np.array, zip(*arcs, strict=True))
    return fst_ops.arc_sort(Fst.from_arcs(source, target, ilabel, olabel, weight, final), "olabel")

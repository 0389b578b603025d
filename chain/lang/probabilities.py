"""Pronunciation and silence probabilities, learnt from alignments.

The model is that of Chen, Xu, Wu, Povey and Khudanpur, "Pronunciation and silence probability modeling for
ASR" (2015), with the smoothing of Kaldi's recipes. Let w be a pronunciation of a word, or the start or end of
a sentence; C a count; s silence and n its absence; and P(s) the share of all gaps that hold silence. Then

    probability of w             (C(w) + p(w)) / the largest such sum among the word's pronunciations
    silence after, P(s | w)      (C(w s) + 2 P(s)) / (C(w) + 2)
    correction after silence     (C(s w) + 2) / (E(s w) + 2)

where p(w) is the lexicon's own probability, usually 1, and E(s w) is the sum of P(s | v) over the v that came
before w. The correction after a word has n for s.

The file has a line `word C(w) P(s | w) correction correction phones` for each pronunciation of the words that
were heard, and lines without phones for `<s>`, `</s>` and, with P(s), `<eps>`.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from chain.errors import FormatError
from chain.io.text import read_lines, write_lines
from chain.lang.lang import Lang
from chain.lang.lexicon import Entry, Pauses
from chain.lang.lexicon_fst import Silence

logger = logging.getLogger(__name__)

PRONUNCIATIONS = "pronunciations.txt"

_SMOOTHING = 2

Key = tuple[str, tuple[str, ...]]  # a word and its phones
_START: Key = ("<s>", ())
_END: Key = ("</s>", ())
_ANY: Key = ("<eps>", ())


def learn_probabilities(
    lang: Lang, utterances: Iterable[Sequence[tuple[int, tuple[int, ...]]]], directory: Path
) -> float:
    """Write `PRONUNCIATIONS` in an experiment's folder, and return P(s).

    An utterance is its (word, phones) in order, with word 0 for optional silence.
    """

    @cache
    def spelled(word: int, phones: tuple[int, ...]) -> Key:
        return lang.words.symbol(word), tuple(map(lang.phones.symbol, phones))

    gaps: Counter[tuple[Key, bool, Key]] = Counter()
    heard = set()
    for utterance in utterances:
        previous, silent = _START, False
        for word, phones in utterance:
            if word:
                gaps[previous, silent, key := spelled(word, phones)] += 1
                heard.add(word)
                previous = key
            silent = not word
        gaps[previous, silent, _END] += 1

    followed: Counter[tuple[Key, bool]] = Counter()
    preceded: Counter[tuple[Key, bool]] = Counter()
    for (left, silent, right), count in gaps.items():
        followed[left, silent] += count
        followed[_ANY, silent] += count
        preceded[right, silent] += count
    overall = followed[_ANY, True] / gaps.total() if gaps else 0.5

    def total(key: Key) -> int:
        return followed[key, True] + followed[key, False]

    @cache
    def silence_after(key: Key) -> float:
        return Pauses((followed[key, True] + _SMOOTHING * overall) / (total(key) + _SMOOTHING)).bounded()[0]

    expected: dict[tuple[Key, bool], float] = {}
    for (left, _, right), count in sorted(gaps.items()):
        for silent, share in ((True, silence_after(left)), (False, 1 - silence_after(left))):
            expected[right, silent] = expected.get((right, silent), 0.0) + count * share

    def line(key: Key) -> str:
        corrections = [
            (preceded[key, silent] + _SMOOTHING) / (expected.get((key, silent), 0.0) + _SMOOTHING)
            for silent in (True, False)
        ]
        figures = [f"{figure:.4g}" for figure in (silence_after(key), *corrections)]
        return " ".join([key[0], str(total(key)), *figures, *key[1]])

    keys = sorted(spelled(word, phones) for word in heard for phones, _ in lang.pronunciations[word])
    write_lines(directory / PRONUNCIATIONS, map(line, [_ANY, _START, _END, *keys]))
    return overall


def with_probabilities(entries: Sequence[Entry], silence: Silence, path: Path) -> tuple[list[Entry], Silence]:
    """A lexicon with what the file `path` has learnt. A pronunciation that it lacks keeps its probability."""
    learnt = _read(path)
    sums = {e[:2]: learnt[e[:2]][0] + e.probability for e in entries if e[:2] in learnt}
    largest: dict[str, float] = {}
    for (word, _), value in sums.items():
        largest[word] = max(value, largest.get(word, 1.0))
    logger.info("Using the probabilities of %s for silence and for %d words", path, len(largest))
    entries = [
        Entry(*key, sums[key] / largest[entry.word], learnt[key][1]) if (key := entry[:2]) in sums else entry
        for entry in entries
    ]
    if silence.probability > 0:
        sentence = learnt[_END][1]._replace(silence_after=learnt[_START][1].silence_after)
        silence = Silence(silence.phone, learnt[_ANY][1].silence_after, sentence)
    return entries, silence


def _read(path: Path) -> dict[Key, tuple[float, Pauses]]:
    learnt = {}
    for number, (word, *fields) in read_lines(path):
        try:
            count, *figures = map(float, fields[:4])
        except ValueError:
            count, figures = 0.0, []
        if len(figures) < 3 or not all(0 <= value < 1e15 for value in (count, *figures)):
            raise FormatError(f"{path}:{number}: expected a word, four numbers and phones; remove the file")
        learnt[word, tuple(fields[4:])] = count, Pauses(*figures).bounded()
    if not learnt.keys() >= {_ANY, _START, _END}:
        raise FormatError(f"{path}: lacks a line for <eps>, <s> or </s>; remove the file")
    return learnt

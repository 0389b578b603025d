"""The lexicon transducer L, from phones to words, in the two shapes that Kaldi gives it.

Each pronunciation is a chain of arcs, of which the first has the word and its cost. With one silence
probability, the chains leave one loop state. Their last arc returns to it, and has a twin that returns by way
of silence. With a probability for each word there are two loop states, for "after a word" and "after
silence". A chain is entered from both, and ends in a state with an arc to each.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chain.io.fst import ARC, Fst, offsets_of
from chain.io.text import SymbolTable
from chain.lang.lexicon import Entry, Pauses


class Silence(NamedTuple):
    """Optional silence. `probability` is for the words that have none of their own.

    `sentence` is given if words have their own: the probability of silence at the start of a sentence, and
    the corrections for its end.
    """

    phone: str
    probability: float
    sentence: Pauses | None = None


def make_lexicon_fst(
    entries: Sequence[Entry], silence: Silence, phones: SymbolTable, words: SymbolTable
) -> Fst:
    """L.fst, sorted by word."""
    return _transducer(entries, silence, phones, words, None)


def make_disambiguated_fst(
    entries: Sequence[Entry], silence: Silence, phones: SymbolTable, words: SymbolTable
) -> Fst:
    """L_disambig.fst, which can be determinized and passes the grammar's #0. Adds its symbols to `phones`."""
    marked, highest = disambiguate(entries)
    for number in range(highest + 2):
        phones.add(f"#{number}")
    return _transducer(marked, silence, phones, words, phones[f"#{highest + 1}"])


def disambiguate(entries: Sequence[Entry]) -> tuple[list[Entry], int]:
    """End with #1, #2, ... each pronunciation that is shared or starts another. Also returns the highest."""
    ambiguous = {a for a, b in pairwise(sorted(entry.phones for entry in entries)) if b[: len(a)] == a}
    used: Counter[tuple[str, ...]] = Counter()
    result = []
    for entry in entries:
        if entry.phones in ambiguous:
            used[entry.phones] += 1
            entry = entry._replace(phones=(*entry.phones, f"#{used[entry.phones]}"))
        result.append(entry)
    return result, max(used.values(), default=0)


def _transducer(
    entries: Sequence[Entry],
    silence: Silence,
    phones: Mapping[str, int],
    words: Mapping[str, int],
    mark: int | None,
) -> Fst:
    """`mark` is the disambiguation symbol that tells optional silence from a word that sounds like it."""
    lengths = np.array([len(entry.phones) for entry in entries])
    labels = np.fromiter(
        map(dict(phones.items()).__getitem__, chain.from_iterable(e.phones for e in entries)), np.int32
    )
    word_ids = np.array([words[entry.word] for entry in entries])
    costs = 0.0 - np.log([entry.probability for entry in entries])
    lasts = np.cumsum(lengths) - 1
    firsts = lasts + 1 - lengths
    pause, probability = phones[silence.phone], silence.probability
    sources_of, parts = [], []

    def add(source: ArrayLike, target: ArrayLike, phone: ArrayLike, word: ArrayLike, cost: ArrayLike) -> None:
        arcs = np.empty(max(np.size(source), np.size(target)) if np.size(source) else 0, ARC)
        arcs["ilabel"], arcs["olabel"], arcs["weight"], arcs["nextstate"] = phone, word, cost, target
        sources_of.append(np.broadcast_to(source, arcs.shape))
        parts.append(arcs.view(np.int32))

    if silence.sentence is not None and probability > 0:
        loops = after_word, after_silence = 1, 2
        usual = Pauses(probability)
        figures = np.fromiter(chain.from_iterable(e.pauses or usual for e in entries), float).reshape(-1, 3)
        targets = 3 + np.arange(len(labels))
        inner = np.delete(np.arange(len(labels)), firsts)
        ends, chances = np.append(0, targets[lasts]), np.append(silence.sentence[0], figures[:, 0])
        add(after_word, targets[firsts], labels[firsts], word_ids, costs - np.log(figures[:, 2]))
        add(after_silence, targets[firsts], labels[firsts], word_ids, costs - np.log(figures[:, 1]))
        add(targets[inner] - 1, targets[inner], labels[inner], 0, 0.0)
        add(ends, after_word, mark or 0, 0, -np.log1p(-chances))
        add(ends, after_silence, pause, 0, -np.log(chances))
        final = np.full(targets[-1] + 1, np.inf)
        final[[after_silence, after_word]] = 0.0 - np.log(silence.sentence[1:])
    else:
        loop, num_states, endings = 0, 1, [(0, 0.0)]
        if probability > 0:
            loop, num_states = 1, 3 if mark is None else 4
            endings = [(loop, -math.log1p(-probability)), (2, -math.log(probability))]
            for target, cost in endings:
                add(0, target, 0, 0, cost)
            add(2, loop if mark is None else 3, pause, 0, 0.0)
            if mark is not None:
                add(3, loop, mark, 0, 0.0)
        inner = np.delete(np.arange(len(labels)), lasts)
        sources = np.full(len(labels), loop)
        sources[inner + 1] = num_states + np.arange(len(inner))
        outputs, weights = np.zeros_like(labels), np.zeros(len(labels))
        outputs[firsts], weights[firsts] = word_ids, costs
        add(sources[inner], sources[inner + 1], labels[inner], outputs[inner], weights[inner])
        for target, cost in endings:
            add(sources[lasts], target, labels[lasts], outputs[lasts], weights[lasts] + cost)
        loops, final = (loop,), np.full(num_states + len(inner), np.inf)  # type: ignore[assignment]
        final[loop] = 0
    if mark is not None:
        add(loops, loops, phones["#0"], words["#0"], 0.0)
    sources, arcs = np.concatenate(sources_of), np.concatenate(parts).view(ARC)
    order = np.argsort(sources << 32 | arcs["olabel"], kind="stable")
    offsets = offsets_of(np.bincount(sources, minlength=len(final)))
    return Fst(0, offsets, arcs.take(order), final.astype(np.float32))

"""A joint-sequence model of spelling and sound (Bisani and Ney, 2008).

A lexicon's entries are aligned into graphones, and an n-gram model is estimated over those. A new word is
searched letter by letter, from its end, which errs a little less often than from its start.
The ways that give the same phones are added up.

Letters are taken without case and decomposed, so a Hangul syllable is its jamo, and an accent or an
apostrophe that the lexicon never has is passed over.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from chain.errors import DataError
from chain.g2p.align import Sequences, align
from chain.lm.estimate import estimate_from_ids
from chain.lm.ngram import BOS, EOS, NgramModel, Trie, advance
from chain.text.normalize import is_said
from cudamatrix.jit import jit

Phones = tuple[str, ...]

_ORDER = 8
_BEAM, _MAX_WAYS = 12.0, 40
_MAX_PHONES_PER_LETTER = 6
_MAX_CELLS = 60_000_000  # of the alignment; a larger lexicon is sampled


@dataclass(frozen=True, eq=False)
class G2p:
    """`sounds` has the phones of each graphone, and `ranges` the span of each letter's graphones."""

    model: NgramModel
    sounds: list[Phones]
    ranges: dict[str, tuple[int, int]]

    @classmethod
    def train(cls, entries: Iterable[tuple[str, Sequence[str]]]) -> "G2p":
        """From pairs of a word and its phones. Those not made of letters, such as <unk>, are not used."""
        pairs, most = _usable(entries)
        letters, phones = _numbered([word for word, _ in pairs]), _numbered([sound for _, sound in pairs])
        ends = np.cumsum(align(letters, phones, most)).tolist()
        spoken = tuple(chain.from_iterable(sound for _, sound in pairs))
        ids: dict[tuple[str, Phones], int] = {}
        first_ids = [
            ids.setdefault((letter, spoken[start:end]), len(ids))
            for letter, start, end in zip("".join(word for word, _ in pairs), [0, *ends], ends, strict=False)
        ]
        graphones = sorted(ids)
        text = np.argsort([ids[graphone] for graphone in graphones]).astype(np.int32)[first_ids]
        bos, eos = len(graphones), len(graphones) + 1
        text = np.insert(text, letters.offsets.repeat(2)[1:-1], np.tile([bos, eos], len(pairs)))
        ranges: dict[str, tuple[int, int]] = {}
        for id, (letter, _) in enumerate(graphones):
            ranges[letter] = ranges.get(letter, (id, id))[0], id + 1
        model = estimate_from_ids([*map(str, range(bos)), BOS, EOS], text, _ORDER)
        return cls(model, [sound for _, sound in graphones], ranges)

    def pronounce(self, word: str, count: int = 1) -> list[Phones]:
        return list(self.guesses(word))[:count]

    def guesses(self, word: str) -> dict[Phones, float]:
        """Pronunciations and their odds, the likeliest first. There are none if a letter is new."""
        letters = [letter for letter in _letters(word) if letter in self.ranges or letter.isalnum()]
        if not is_said(word) or not letters or not all(letter in self.ranges for letter in letters):
            return {}
        ranges = np.array([self.ranges[letter] for letter in letters], np.int64)
        ways, costs = _search(self.model.trie, self.model.start, self.model.eos, ranges)
        shares: dict[Phones, float] = defaultdict(float)
        for way, share in zip(ways.tolist(), np.exp(costs.min() - costs).tolist(), strict=True):
            shares[tuple(chain.from_iterable(map(self.sounds.__getitem__, way)))[::-1]] += share
        shares.pop((), None)
        return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _letters(word: str) -> str:
    return unicodedata.normalize("NFD", word.casefold())[::-1]


def _usable(entries: Iterable[tuple[str, Sequence[str]]]) -> tuple[list[tuple[str, Phones]], int]:
    """The entries reversed, and the most phones to a letter, which 99% of them need not exceed."""
    pairs = sorted(
        {(_letters(word), tuple(phones)[::-1]) for word, phones in entries if phones and is_said(word)}
    )
    lengths = np.array([(len(word), len(phones)) for word, phones in pairs]).reshape(-1, 2)
    needed = -(-lengths[:, 1] // lengths[:, 0])
    if not (needed <= _MAX_PHONES_PER_LETTER).any():
        raise DataError("the lexicon has no words of letters to learn pronunciations from")
    most = max(2, int(np.quantile(needed[needed <= _MAX_PHONES_PER_LETTER], 0.99, method="higher")))
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(needed <= most))
    cells = np.cumsum(lengths[chosen, 0] * (lengths[chosen, 1] + 1) * (most + 1))
    return [pairs[i] for i in np.sort(chosen[cells <= _MAX_CELLS])], most


def _numbered(sequences: Sequence[Sequence[str]]) -> Sequences:
    ids: dict[str, int] = {}
    values = [ids.setdefault(item, len(ids)) for item in chain.from_iterable(sequences)]
    return Sequences(np.array(values, np.int32), np.cumsum([0, *map(len, sequences)]))


@jit()
def _search(trie: Trie, start: int, eos: int, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cheapest ways [ways, letters] to give each letter a graphone from its range, and their costs."""
    ways = np.zeros((1, len(ranges)), np.int32)
    states, costs = np.full(1, start), np.zeros(1)
    for i in range(len(ranges)):
        first, stop = ranges[i, 0], ranges[i, 1]
        totals = np.full(len(states) * (stop - first), np.inf)
        nodes, best = np.zeros(len(totals), np.int64), np.inf
        for way in range(len(states)):
            history, cost = states[way], costs[way]
            while cost < best + _BEAM:  # one walk down the histories scores all of the letter's graphones
                begin, end = trie.children[history], trie.children[history + 1]
                for node in range(begin + np.searchsorted(trie.word[begin:end], first), end):
                    if trie.word[node] >= stop:
                        break
                    at = way * (stop - first) + trie.word[node] - first
                    if not nodes[at]:
                        nodes[at], totals[at] = node, cost + trie.cost[node]
                        best = min(best, totals[at])
                if not history:
                    break
                history, cost = trie.suffix[history], cost + trie.backoff[history]
        kept = np.flatnonzero(totals < best + _BEAM)
        kept = kept[np.argsort(totals[kept])[:_MAX_WAYS]]
        ways, states, costs = ways[kept // (stop - first)], nodes[kept], totals[kept]
        for way in range(len(states)):
            ways[way, i] = trie.word[states[way]]
    for way in range(len(states)):
        costs[way] += advance(trie, states[way], eos)[0]
    return ways, costs

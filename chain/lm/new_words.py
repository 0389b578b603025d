"""Adding words to an n-gram model with no text that shows their neighbours.

A word borrows those of its kin, which tend to be the same part of speech: the model's words that are formed
from a relative as it is, and those with the same last letters. It follows a word as much more often than
usual as they do, and what follows them follows it. With a unigram alone it would lose to any listed bigram
that sounds alike, and so would the word after it.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.fst.fst_ops import expand_ranges
from chain.lm.ngram import NEVER, TINY, NgramModel, Ngrams

_LONGEST_ENDING, _ENOUGH_KIN = 4, 30
_SHORTEST_STEM, _LONGEST_SUFFIX = 3, 3
_MOST_NEIGHBOURS, _MOST_IN_ALL = 300, 60_000  # of one kind of kin, on each side
_LEAST_REST = 0.01  # that is left to backing off
_ITERATIONS = 5


class _Pairs(NamedTuple):
    """Entries of a sparse matrix."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def add_words(model: NgramModel, probabilities: Mapping[str, float]) -> NgramModel:
    """Make each word about that share of all that is said, at the expense of the others.

    New words get the next ids. A word that the model has already is only ever made likelier.
    """
    model = model.normalized()
    words = [*model.words, *(word for word in probabilities if word not in model.index)]
    unigrams, *longer = model.ngrams()
    alone, backoff = np.zeros(len(words)), np.ones(len(words))
    alone[: len(model.words)], backoff[: len(model.words)] = np.exp(-np.array(unigrams[1:], float))
    pairs, costs, _ = longer[0] if longer else (np.zeros((0, 2)), np.zeros(0), None)
    first, second = pairs.T.astype(np.int64)
    # What each bigram gives beyond backing off.
    excess = _Pairs(first, second, np.exp(-costs.astype(float)) - backoff[first] * alone[second])
    shares = _shares(model, alone, backoff, excess)
    lacking = np.maximum([probabilities.get(word, 0) for word in words] - shares, 0)
    if lacking.sum() >= 1 or min(probabilities.values(), default=1) <= 0:
        raise DataError("the probabilities of added words must be above 0, and sum to less than 1")

    before, after = _neighbours(words, lacking, shares, excess)
    raises = lacking * _rest(before, len(words)) / max(shares @ backoff, _LEAST_REST)
    scale = 1 / (1 - lacking.sum() + raises.sum())  # makes up for the division by `totals`
    raises *= scale
    kept = 1 - raises.sum()
    alone = kept * alone + raises
    orders = [Ngrams(np.arange(len(words), dtype=np.int32)[:, None], _costs(alone), np.zeros(len(words)))]
    if longer:
        entering = scale * before.values * lacking[before.rows] / shares[before.columns]
        odds = after.values / _rest(after, len(words))[after.rows]
        added = _summed(
            _Pairs(before.columns, before.rows, entering),
            _Pairs(*(part[after.rows >= len(model.words)] for part in (*after[:2], odds))),
        )
        totals = kept + backoff * (1 - kept) + np.bincount(added.rows, added.values, len(words))
        first, second, values = _summed(excess._replace(values=kept * excess.values), added)
        costs = _costs((values + backoff[first] * alone[second]) / totals[first])
        orders += [Ngrams(np.column_stack([first, second]), costs, np.zeros(len(costs))), *longer[1:]]
    result = NgramModel.from_ngrams(words, orders).with_unknown(model.unknown_word)
    result.set_backoffs()
    return result


def _costs(probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities, np.exp(-NEVER)))


def _rest(pairs: _Pairs, size: int) -> np.ndarray:
    """What each row lacks of 1."""
    return np.maximum(1 - np.bincount(pairs.rows, pairs.values, size), _LEAST_REST)


def _shares(model: NgramModel, alone: np.ndarray, backoff: np.ndarray, excess: _Pairs) -> np.ndarray:
    """Each word's share of the text that the bigrams would make. <s> has that of </s>."""
    shares = alone.copy()
    for _ in range(_ITERATIONS + 1):
        shares[[model.bos, model.eos]] = shares[model.eos], 0
        found = shares / shares.sum()
        shares = np.bincount(excess.columns, found[excess.rows] * excess.values, len(alone))
        shares = np.maximum(shares + (found @ backoff) * alone, 0)
    return found


def _neighbours(
    words: Sequence[str], lacking: np.ndarray, shares: np.ndarray, excess: _Pairs
) -> tuple[_Pairs, _Pairs]:
    """Before and after each word that lacks some share, the commonest words, and how often its kin have them
    by a bigram. None of the kin counts for more than such a word lacks on average, or "and" would speak
    for all that end in "nd".
    """
    chosen = np.flatnonzero(lacking)
    counts = np.minimum(shares, lacking.sum() / max(len(chosen), 1))
    most = min(_MOST_NEIGHBOURS, _MOST_IN_ALL // max(len(chosen), 1))
    joint = shares[excess.rows] * excess.values
    sides: tuple[list[_Pairs], list[_Pairs]] = [], []
    for kin, weights in _kin(_traits(words, shares, excess), chosen, counts):
        for side, (own, other) in zip(sides, [excess[1::-1], excess[:2]], strict=True):
            used = (kin[own] >= 0) & (joint > TINY**2)
            counted = joint[used] * counts[own[used]] / np.maximum(shares[own[used]], TINY**2)
            of_kin = _summed(_Pairs(kin[own[used]], other[used], counted))
            order = np.lexsort((-of_kin.values, of_kin.rows))
            starts, ends = np.searchsorted(of_kin.rows, [kin[chosen], kin[chosen] + 1])
            word, places = expand_ranges(starts, np.minimum(ends - starts, most))
            best = order[places]
            side.append(_Pairs(chosen[word], of_kin.columns[best], weights[word] * of_kin.values[best]))
    return _summed(*sides[0]), _summed(*sides[1])


def _summed(*parts: _Pairs) -> _Pairs:
    """Sorted, with one entry for each place."""
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    keys, places = np.unique(rows << 32 | columns, return_inverse=True)
    return _Pairs(keys >> 32, keys & 0xFFFFFFFF, np.bincount(places, values))


def _kin(
    traits: Iterable[Sequence[Hashable]], chosen: np.ndarray, shares: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each kind of trait: by word, its trait's number or -1; and by chosen word, that trait's weight over
    its share. An earlier kind weighs more, as far as the trait's share is spread over many words.
    """
    left = np.ones(len(chosen))
    for by_word in traits:
        wanted = dict.fromkeys(by_word[id] for id in chosen)
        numbers = {trait: n for n, trait in enumerate(wanted) if trait is not None}
        kin = np.array([numbers.get(trait, -1) for trait in by_word])
        mass, squares = (np.bincount(kin + 1, shares**power)[kin[chosen] + 1] for power in (1, 2))
        weights = (kin[chosen] >= 0) * left * mass / np.maximum(mass**2 + _ENOUGH_KIN * squares, TINY**4)
        yield kin, weights
        left = left - weights * mass


def _traits(words: Sequence[str], shares: np.ndarray, excess: _Pairs) -> Iterator[Sequence[Hashable]]:
    """By word, what its kin have in common, or None. The closest kin come first.

    "Sisters" is to "sister" as "brothers" is to "brother", and both of those follow "his" most often. "Gives"
    has the same suffix, but "give" follows "to".
    """
    order = np.argsort(shares[excess.rows] * excess.values, kind="stable")
    leaders = dict(zip(excess.columns[order].tolist(), excess.rows[order].tolist(), strict=True))
    by_stem: dict[str, list[int]] = {}
    for id in sorted(leaders, key=shares.__getitem__, reverse=True):
        for stem in _stems(words[id]):
            by_stem.setdefault(stem, []).append(id)

    def derivation(word: str) -> tuple[str, str, int] | None:
        """Its suffix, that of the commonest relative on its longest stem, and the word before that."""
        for stem in _stems(word):
            for other in by_stem.get(stem, ()):
                if words[other] != word:
                    return word[len(stem) :], words[other][len(stem) :], leaders[other]
        return None

    yield (derivations := [*map(derivation, words)])
    yield [found and found[:2] for found in derivations]
    for length in reversed(range(_LONGEST_ENDING + 1)):
        yield [word[-length:] if length else "" for word in words]


def _stems(word: str) -> Iterator[str]:
    return (word[:end] for end in range(len(word), max(_SHORTEST_STEM, len(word) - _LONGEST_SUFFIX) - 1, -1))

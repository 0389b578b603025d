"""Adding words to an n-gram model with no text that shows their neighbours.

A word borrows those of its kin: the model's words with the same last letters, which tend to be the same part
of speech. It follows a word as much more often than usual as they do, and what follows them follows it. With
a unigram alone it would lose to any listed bigram that sounds alike, and so would the word after it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.fst.fst_ops import expand_ranges
from chain.lm.ngram import NEVER, TINY, NgramModel, Ngrams

_LONGEST_ENDING, _ENOUGH_KIN = 4, 30
_MOST_NEIGHBOURS, _MOST_IN_ALL = 300, 60_000  # of an ending, on each side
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
    for kin, weights in _kin(words, chosen, counts):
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
    words: Sequence[str], chosen: np.ndarray, shares: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each length of ending: by word, its ending's number or -1; and by chosen word, that ending's weight
    over its share. A longer ending weighs more, as far as its share is spread over many words.
    """
    left = np.ones(len(chosen))
    for length in reversed(range(_LONGEST_ENDING + 1)):
        endings = [word[-length:] if length else "" for word in words]
        numbers = {ending: n for n, ending in enumerate(dict.fromkeys(endings[id] for id in chosen))}
        kin = np.array([numbers.get(ending, -1) for ending in endings])
        mass, squares = (np.bincount(kin + 1, shares**power)[kin[chosen] + 1] for power in (1, 2))
        weights = left * mass / np.maximum(mass**2 + _ENOUGH_KIN * squares, TINY**4)
        yield kin, weights
        left = left - weights * mass

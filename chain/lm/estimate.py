"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), with the choices of KenLM's lmplz.

The count a(h w) of an n-gram is how often it occurs if it is of the highest order or starts with <s>.
Otherwise it is the number of different words that it follows. With t_k n-grams of an order having the count
k, that order's discounts for the counts 1, 2 and 3 or more are

    D_k = k - (k + 1) Y t_(k+1) / t_k        Y = t_1 / (t_1 + 2 t_2)

and with A(h) the sum of a(h w) over w,

    b(h) = sum over w of D(a(h w)) / A(h)
    p(w | h) = (a(h w) - D(a(h w))) / A(h) + b(h) p(w | h')

Below the unigrams, all words but <s> are equally likely. A text too small or too regular to give discounts
between 0 and k gets 1/2, 1 and 3/2.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np

from chain.errors import DataError
from chain.lm.ngram import BOS, EOS, NEVER, UNKNOWN, UNKNOWN_SPELLINGS, NgramModel, Trie, child
from cudamatrix.jit import jit

MAX_TOKENS = 2**31 - 1


def estimate(
    sentences: Iterable[Sequence[str]],
    order: int = 3,
    vocabulary: Iterable[str] | None = None,
    *,
    is_word: Callable[[str], bool] = bool,
) -> NgramModel:
    """The words are `vocabulary`, or else those in the text that pass `is_word`. Others count as unknown."""
    ids: dict[str, int] = defaultdict(count(2).__next__, {BOS: 0, EOS: 1})
    tokens = array("i")
    for sentence in sentences:
        tokens.append(0)
        tokens.extend(map(ids.__getitem__, sentence))
        tokens.append(1)
    known = {BOS, EOS, *(filter(is_word, ids) if vocabulary is None else vocabulary)}
    unknown = next((word for word in UNKNOWN_SPELLINGS if word in known), UNKNOWN)
    words = sorted(known | {unknown})
    index = {word: id for id, word in enumerate(words)}
    text = np.array([index.get(word, index[unknown]) for word in ids], np.int32)[
        np.frombuffer(tokens, np.int32)
    ]
    del tokens
    return estimate_from_ids(words, text, order)


def estimate_from_ids(words: Sequence[str], text: np.ndarray, order: int) -> NgramModel:
    """text: int32 places in `words`, with <s> before and </s> after each sentence."""
    if not 0 < len(text) * order <= MAX_TOKENS:
        raise DataError(
            f"the text has {len(text)} words and sentence marks; give from 1 to {MAX_TOKENS // order}"
        )
    model, counts = _count(words, text, order)
    _adjust(model.trie, counts, model.start, model.levels[-1].start)
    histories = slice(0, 1)
    for level in model.levels:
        _smooth(model.trie, counts, _discounts(counts[level]), histories.start, histories.stop)
        histories = level
    model.trie.cost[model.start] = NEVER
    return model


def _count(words: Sequence[str], text: np.ndarray, order: int) -> tuple[NgramModel, np.ndarray]:
    """The n-grams of the text, with no costs yet, and how often each occurs."""
    parent, word = np.zeros(1 + len(words), np.int32), np.append(0, np.arange(len(words))).astype(np.int32)
    counts = np.append(0, np.bincount(text, minlength=len(words))).astype(np.int32)
    nodes, bos = text + 1, words.index(BOS)  # the n-gram that ends at each place; -1 where there is none

    def model() -> NgramModel:
        return NgramModel.from_nodes(words, parent, word, *np.zeros((2, len(word)), np.float32))

    for n in range(2, order + 1):
        if n > 2:
            _extend(model().trie, nodes, text, bos)
        keys = _keys(nodes, text, bos)
        keys.sort()
        longer = _runs(keys)
        del keys
        parent, word, counts = map(np.append, (parent, word, counts), longer)
        del longer
    del nodes
    return model(), counts


@jit()
def _extend(trie: Trie, nodes: np.ndarray, text: np.ndarray, bos: int) -> None:
    for i in range(len(text) - 1, -1, -1):
        nodes[i] = -1 if text[i] == bos or nodes[i - 1] < 0 else child(trie, np.int64(nodes[i - 1]), text[i])


@jit()
def _keys(nodes: np.ndarray, text: np.ndarray, bos: int) -> np.ndarray:
    keys, size = np.empty(len(text), np.int64), 0
    for i in range(1, len(text)):
        if text[i] != bos and nodes[i - 1] >= 0:
            keys[size] = np.int64(nodes[i - 1]) << 32 | text[i]
            size += 1
    return keys[:size]


@jit()
def _runs(keys: np.ndarray) -> np.ndarray:
    """The parent, word and count of each different key."""
    runs, last = np.empty((3, len(keys)), np.int32), -1
    for i, key in enumerate(keys):
        if i == 0 or key != keys[i - 1]:
            last += 1
            runs[0, last], runs[1, last], runs[2, last] = key >> 32, key & 0xFFFFFFFF, 0
        runs[2, last] += 1
    return runs[:, : last + 1]


@jit()
def _adjust(trie: Trie, counts: np.ndarray, start: int, highest: int) -> None:
    """Turn occurrences into the counts a. Only the n-grams that start with <s> follow no word."""
    followed = np.zeros(highest, np.int32)
    for node in range(trie.children[1], len(counts)):
        followed[trie.suffix[node]] += 1
    for node in range(highest):
        if followed[node]:
            counts[node] = followed[node]
    counts[start] = 0


def _discounts(counts: np.ndarray) -> np.ndarray:
    """D_0 to D_3."""
    t, k = np.array([np.count_nonzero(counts == k) for k in range(1, 5)]), np.arange(1, 4)
    if t[:3].all():
        discounts = k - (k + 1) * t[0] / (t[0] + 2 * t[1]) * t[1:] / t[:3]
        if (discounts > 0).all():
            return np.append(0, discounts)
    return np.arange(4) / 2


@jit()
def _smooth(trie: Trie, counts: np.ndarray, discounts: np.ndarray, first: int, stop: int) -> None:
    """Set b of the histories from `first` up to `stop`, and p of their children."""
    for history in range(first, stop):
        begin, end = trie.children[history], trie.children[history + 1]
        total = freed = 0.0
        for node in range(begin, end):
            total += counts[node]
            freed += discounts[min(counts[node], 3)]
        for node in range(begin, end):
            lower = np.exp(-np.float64(trie.cost[trie.suffix[node]])) if history else 1 / (end - begin - 1)
            trie.cost[node] = -np.log(
                (counts[node] - discounts[min(counts[node], 3)] + freed * lower) / total
            )
        if history and total:
            trie.backoff[history] = -np.log(freed / total)

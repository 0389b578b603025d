"""Back-off n-gram models, as a trie in flat arrays.

A model lists some n-grams `h w` with their probabilities, and a back-off weight b(h) for each history:

    p(w | h) = the listed probability       if `h w` is listed
               b(h) p(w | h')               otherwise, where h' is h without its oldest word

Each listed n-gram is a node, whose parent is its history. Node 0 is the empty history, and node 1 + w is the
unigram of word w. Nodes are sorted by order, then parent, then word, so the children of a node lie together.
A node also serves as the state of a sentence: the longest end of it that bears on the next word.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cudamatrix.jit import jit

BOS, EOS, UNKNOWN = "<s>", "</s>", "<unk>"
UNKNOWN_SPELLINGS = (UNKNOWN, "<UNK>", "[unk]", "[UNK]", "<Unk>", "<oov>", "<OOV>", "<SPOKEN_NOISE>")
MAX_ORDER = 32
TINY = 1e-7  # a share of probability that sums of float32 cannot tell from none
NEVER = 99 * np.log(10)  # the cost that stands for a probability of zero, which ARPA files write as -99


class Trie(NamedTuple):
    """By node. Costs are negated natural logs.

    word: int32, the n-gram's last word. cost: float32, of that word after the parent.
    backoff: float32, the cost of b. suffix: int32, the longest shorter n-gram with the same end.
    children: int32 [nodes + 1]; those of node i are the nodes from children[i] up to children[i + 1].
    """

    word: np.ndarray
    cost: np.ndarray
    backoff: np.ndarray
    suffix: np.ndarray
    children: np.ndarray


class Ngrams(NamedTuple):
    """N-grams of one order, in any sequence. words: int32 [count, order]. cost, backoff: [count]."""

    words: np.ndarray
    cost: np.ndarray
    backoff: np.ndarray


@jit()
def child(trie: Trie, node: int, word: int) -> int:
    """The n-gram that is `node` followed by `word`; -1 if it is not listed."""
    if node == 0:
        return 1 + word
    low, high = np.int64(trie.children[node]), np.int64(trie.children[node + 1])
    while low < high:
        middle = (low + high) >> 1
        if trie.word[middle] < word:
            low = middle + 1
        else:
            high = middle
    return int(low) if low < trie.children[node + 1] and trie.word[low] == word else -1


@jit()
def advance(trie: Trie, state: int, word: int) -> tuple[float, int]:
    """The cost of `word`, which is one of the model's, in `state`; and the state that follows."""
    cost, history = 0.0, np.int64(state)
    node = child(trie, history, word)
    while node < 0:
        cost += trie.backoff[history]
        history = trie.suffix[history]
        node = child(trie, history, word)
    cost += trie.cost[node]
    while node and trie.children[node] == trie.children[node + 1] and trie.backoff[node] == 0:
        node = trie.suffix[node]
    return cost, node


@dataclass(frozen=True, eq=False)
class NgramModel:
    """`words` holds <s> and </s>, and a word's id is its place there."""

    words: Sequence[str]
    trie: Trie
    named_unknown: str | None = None  # for an unknown word that may not have a usual spelling

    @classmethod
    def from_nodes(
        cls, words: Sequence[str], parent: np.ndarray, word: np.ndarray, cost: np.ndarray, backoff: np.ndarray
    ) -> "NgramModel":
        """From arrays by node, in the trie's sequence. Their values for node 0 must be 0."""
        trie = Trie(
            *(np.asarray(word, np.int32), np.asarray(cost, np.float32), np.asarray(backoff, np.float32)),
            *(np.zeros(len(word), np.int32), np.zeros(len(word) + 1, np.int32)),
        )
        _link(trie, np.asarray(parent, np.int32))
        return cls(words, trie)

    @classmethod
    def from_ngrams(cls, words: Sequence[str], orders: Iterable[Ngrams]) -> "NgramModel":
        """From the n-grams of each order, starting with a unigram for every word.

        As in Kaldi, an n-gram is left out if its history is not listed, or it has <s> or </s> inside. So is
        one with the word -1. Of two that are alike, the likelier stays.
        """
        bos, eos = words.index(BOS), words.index(EOS)
        keys: list[np.ndarray] = []  # by order: parent << 32 | word
        starts, costs, backoffs = [0, 1], [np.zeros(1, np.float32)], [np.zeros(1, np.float32)]
        for ngrams in orders:
            rows = ngrams.words
            good = (rows >= 0).all(1) & (rows[:, 1:] != bos).all(1) & (rows[:, :-1] != eos).all(1)
            key = rows[:, 0].astype(np.int64)
            for n, listed in enumerate(keys, 1):
                place = key if n == 1 else np.searchsorted(listed, key)
                if n > 1:
                    good &= np.append(listed, -1)[place] == key
                key = (place + starts[n]) << 32 | rows[:, n]
            kept = np.flatnonzero(good)
            kept = kept[np.argsort(key[kept], kind="stable")]
            if (repeated := np.diff(key[kept], prepend=-1) == 0).any():
                kept = kept[np.lexsort((ngrams.cost[kept], key[kept]))][~repeated]
            keys.append(key[kept])
            starts.append(starts[-1] + len(kept))
            costs.append(ngrams.cost[kept])
            backoffs.append(np.where(rows[kept, -1] == eos, 0, ngrams.backoff[kept]))
        key = np.concatenate([[0], *keys])
        return cls.from_nodes(
            words, key >> 32, key & 0xFFFFFFFF, np.concatenate(costs), np.concatenate(backoffs)
        )

    @cached_property
    def index(self) -> dict[str, int]:
        return {word: id for id, word in enumerate(self.words)}

    @property
    def bos(self) -> int:
        return self.index[BOS]

    @property
    def eos(self) -> int:
        return self.index[EOS]

    @cached_property
    def unknown_word(self) -> str | None:
        """The word that stands for all others, however it is spelled."""
        return next((word for word in (self.named_unknown, *UNKNOWN_SPELLINGS) if word in self.index), None)

    @property
    def unknown(self) -> int:
        """Its id; -1 if there is none."""
        return self.index[self.unknown_word] if self.unknown_word else -1

    @property
    def start(self) -> int:
        """The state before a sentence's first word."""
        return 1 + self.bos

    @property
    def num_ngrams(self) -> int:
        return len(self.trie.word) - 1

    @cached_property
    def levels(self) -> list[slice]:
        """The nodes of each order, from the unigrams up."""
        levels, first = [], 1
        while first <= self.num_ngrams:
            levels.append(slice(first, first := int(self.trie.children[first])))
        return levels

    @property
    def order(self) -> int:
        return len(self.levels)

    def parents(self) -> np.ndarray:
        """int32, by node."""
        counts = np.diff(self.trie.children)
        counts[0] += 1
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)

    def ngrams(self) -> Iterable[Ngrams]:
        """Those of each order."""
        parents, rows, first = self.parents(), np.empty((1, 0), np.int32), 0
        for level in self.levels:
            rows, first = np.column_stack([rows[parents[level] - first], self.trie.word[level]]), level.start
            yield Ngrams(rows, self.trie.cost[level], self.trie.backoff[level])

    def ids(self, words: Iterable[str]) -> np.ndarray:
        """int32. A word that the model lacks gets `unknown`."""
        index, unknown = self.index, self.unknown
        return np.fromiter((index.get(word, unknown) for word in words), np.int32)

    def costs(self, ids: np.ndarray) -> np.ndarray:
        """The cost of each word of sentences that each end in </s>. That of the word -1 is infinite."""
        return _costs(self.trie, np.asarray(ids, np.int32), self.start, self.eos)

    def with_words(self, words: Sequence[str]) -> "NgramModel":
        """Only the n-grams of `words`, which are some of the model's, numbered anew. No cost changes."""
        ids = np.full(len(self.words), -1, np.int32)
        ids[[self.index[word] for word in words]] = np.arange(len(words))
        parts = (part._replace(words=ids[part.words]) for part in self.ngrams())
        return NgramModel(words, self.from_ngrams(words, parts).trie, self.named_unknown)

    def with_unknown(self, word: str | None) -> "NgramModel":
        """With `word` as the unknown word. If the model lacks it, its own unknown word is so spelled."""
        if word is None or word in self.index:
            return NgramModel(self.words, self.trie, word)
        return NgramModel([word if own == self.unknown_word else own for own in self.words], self.trie, word)

    def normalized(self) -> "NgramModel":
        """Each history's probabilities divided by their sum, which is short of 1 if words were removed."""
        trie = self.trie._replace(cost=self.trie.cost.copy(), backoff=self.trie.backoff.copy())
        _normalize(trie)
        return NgramModel(self.words, trie, self.named_unknown)

    def set_backoffs(self) -> None:
        """Give each history, in place, the back-off weight with which it sums to 1."""
        _set_backoffs(self.trie)


@jit()
def _link(trie: Trie, parent: np.ndarray) -> None:
    children, suffix = trie.children, trie.suffix
    children[0] = 1
    for node in range(1, len(parent)):
        children[parent[node] + 1] += 1
    for node in range(len(parent)):
        children[node + 1] += children[node]
    for node in range(children[1], len(parent)):
        history, found = np.int64(parent[node]), -1
        while found < 0:
            history = suffix[history]
            found = child(trie, history, trie.word[node])
        suffix[node] = found


@jit()
def _listed(trie: Trie, history: int) -> tuple[float, float]:
    """The probability of the words that a history lists, and what its suffix gives to all others."""
    listed, others = 0.0, 1.0 if history else 0.0
    for node in range(trie.children[history], trie.children[history + 1]):
        listed += np.exp(-np.float64(trie.cost[node]))
        if history:
            others -= np.exp(-advance(trie, trie.suffix[history], trie.word[node])[0])
    return listed, max(others, TINY)


@jit()
def _set_backoffs(trie: Trie) -> None:
    for history in range(1, len(trie.word)):
        listed, others = _listed(trie, history)
        trie.backoff[history] = np.log(others / max(1 - listed, TINY))


@jit()
def _normalize(trie: Trie) -> None:
    log_sums = np.zeros(len(trie.word))
    for history in range(len(trie.word)):
        listed, others = _listed(trie, history)
        backoff = trie.backoff[history] - log_sums[trie.suffix[history]] if history else np.inf
        log_sums[history] = np.log(max(listed + others * np.exp(-backoff), TINY))
        for node in range(trie.children[history], trie.children[history + 1]):
            trie.cost[node] += log_sums[history]
        if history:
            trie.backoff[history] = backoff + log_sums[history]


@jit()
def _costs(trie: Trie, ids: np.ndarray, start: int, eos: int) -> np.ndarray:
    costs, state = np.empty(len(ids)), start
    for i, word in enumerate(ids):
        costs[i], state = advance(trie, state, word) if word >= 0 else (np.inf, 0)
        if word == eos:
            state = start
    return costs

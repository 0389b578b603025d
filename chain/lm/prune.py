"""Pruning an n-gram model to a size, by relative entropy (Stolcke, 1998).

Dropping `h w` gives w the probability b'(h) p(w | h'), and changes b(h) to b'(h) for all the words that back
off, whose share is L(h). The model then differs from the old one by

    F(h) [ p(w | h) log( p(w | h) / (b'(h) p(w | h')) ) + L(h) log( b(h) / b'(h) ) ]

F(h) is how often the model consults h as it generates text. Stolcke takes the product of the lower orders'
probabilities, but those of Kneser-Ney are not frequencies. So that product is only the start, from which the
model's own chain is run for a few words. The n-grams that matter most stay, with their histories.
"""

import numpy as np

from chain.lm.ngram import TINY, NgramModel, Trie, advance
from cudamatrix.jit import jit

_STEPS = 4


def prune(model: NgramModel, max_ngrams: int) -> NgramModel:
    """At most `max_ngrams` n-grams, but every unigram."""
    num_dropped = model.num_ngrams - max(max_ngrams, len(model.words))
    if num_dropped <= 0:
        return model
    trie, parents = model.trie, model.parents()
    loss = _losses(trie, parents, _frequencies(trie, model.levels[-1].start, model.start, model.eos, _STEPS))
    loss[: model.levels[0].stop] = np.inf
    kept = loss > np.partition(loss, num_dropped - 1)[num_dropped - 1]
    parents = (np.cumsum(kept, dtype=np.int32) - 1)[parents[kept]]
    pruned = NgramModel.from_nodes(model.words, parents, trie.word[kept], trie.cost[kept], trie.backoff[kept])
    pruned.set_backoffs()
    return pruned.with_unknown(model.unknown_word)


@jit()
def _frequencies(trie: Trie, size: int, start: int, eos: int, steps: int) -> np.ndarray:
    """F of the first `size` nodes, which are all but the highest order."""
    here = np.zeros(size)  # the probability of each state
    here[0] = 1
    for _ in range(steps + 1):
        used, here = here, np.zeros(size)
        for history in range(size - 1, 0, -1):
            used[trie.suffix[history]] += used[history] * np.exp(-trie.backoff[history])
        blocked = np.zeros(
            size
        )  # what backs off to an n-gram's history, but has a longer n-gram for its word
        for history in range(size - 1, -1, -1):
            passed = used[history] * np.exp(-trie.backoff[history])
            for node in range(trie.children[history], trie.children[history + 1]):
                if node != start:
                    flow = max(0.0, used[history] - (blocked[node] if node < size else 0))
                    state = start if trie.word[node] == eos else node if node < size else trie.suffix[node]
                    here[state] += flow * np.exp(-trie.cost[node])
                    blocked[trie.suffix[node]] += passed
    return used


@jit()
def _losses(trie: Trie, parents: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """By node: what dropping it would cost, or dropping an n-gram that needs it, if that is more."""
    loss = np.zeros(len(parents), np.float32)
    lower = np.empty(trie.children[1])
    for history in range(len(frequencies) - 1, 0, -1):
        begin, end = trie.children[history], trie.children[history + 1]
        left = left_below = 1.0
        for node in range(begin, end):
            lower[node - begin] = np.exp(-advance(trie, trie.suffix[history], trie.word[node])[0])
            left -= np.exp(-np.float64(trie.cost[node]))
            left_below -= lower[node - begin]
        left, left_below = max(left, TINY), max(left_below, TINY)
        for node in range(begin, end):
            p, q = np.exp(-np.float64(trie.cost[node])), lower[node - begin]
            backoff = (left + p) / (left_below + q)
            change = p * np.log(p / (backoff * q)) + left * np.log(left / left_below / backoff)
            loss[node] = max(loss[node], frequencies[history] * change)
            loss[history] = max(loss[history], loss[node])
            loss[trie.suffix[node]] = max(loss[trie.suffix[node]], loss[node])
    return loss

"""Mixing n-gram models into one.

The mixture lists the n-grams of all its parts, each with p(w | h) = sum over i of weight_i p_i(w | h), where
a part gives nothing to a word that it lacks. Its back-off weights then make each history sum to 1.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from chain.lm.ngram import EOS, NEVER, NgramModel, Trie, advance
from cudamatrix.jit import jit

_MAX_ITERATIONS, _CONVERGED = 200, 1e-5


def mix(models: Sequence[NgramModel], weights: Sequence[float] | np.ndarray) -> NgramModel:
    """The first model's words keep their ids, and its unknown word its spelling."""
    unknown = next((model.unknown_word for model in models if model.unknown_word), None)
    models = [model.normalized().with_unknown(unknown) for model in models]
    mixed = _union(models).with_unknown(unknown)
    probabilities, parents = np.zeros(mixed.num_ngrams + 1), mixed.parents()
    for model, weight in zip(models, np.divide(weights, np.sum(weights)), strict=True):
        _accumulate(mixed.trie, parents, model.trie, _own_ids(model, mixed.words), weight, probabilities)
    np.log(np.maximum(probabilities, np.exp(-NEVER), out=probabilities), out=probabilities)
    np.negative(probabilities[1:], out=mixed.trie.cost[1:])
    mixed.trie.cost[mixed.start] = NEVER
    mixed.set_backoffs()
    return mixed


def fit_weights(models: Sequence[NgramModel], sentences: Iterable[Sequence[str]]) -> np.ndarray:
    """The weights under which `sentences` are likeliest, by EM. Words that no model has are left out.

    Each model is credited with one word more than it earns, so that none of them loses its words.
    """
    text = [word for sentence in sentences for word in (*sentence, EOS)]
    probabilities = np.exp([-model.costs(_own_ids(model, text)) for model in models])
    probabilities = probabilities[:, probabilities.any(0)]
    weights = np.full(len(models), 1 / len(models))
    for _ in range(_MAX_ITERATIONS):
        shares = 1 + weights * (probabilities / (weights @ probabilities)).sum(1)
        previous, weights = weights, shares / shares.sum()
        if np.abs(weights - previous).max() < _CONVERGED:
            break
    return weights


def _own_ids(model: NgramModel, words: Sequence[str]) -> np.ndarray:
    return np.array([model.index.get(word, -1) for word in words], np.int32)


def _union(models: Sequence[NgramModel]) -> NgramModel:
    """The n-grams of all the models, with no costs yet."""
    words = list(dict.fromkeys(word for model in models for word in model.words))
    index = {word: id for id, word in enumerate(words)}
    ids = [np.array([index[word] for word in model.words], np.int32) for model in models]
    places = [np.zeros(1, np.int64) for _ in models]  # in the union, of each model's last order
    parent, word = [np.zeros(1, np.int32)], [np.zeros(1, np.int32)]
    for n in range(max(model.order for model in models)):
        keys = [_keys(model, n, ids[i], places[i]) for i, model in enumerate(models)]
        level = np.concatenate(keys)
        level.sort()
        level = level[np.append(True, level[1:] != level[:-1])]
        places = [sum(map(len, word)) + np.searchsorted(level, part) for part in keys]
        parent.append((level >> 32).astype(np.int32))
        word.append(level.astype(np.int32))
    del keys, level, places
    zeros = np.zeros((2, sum(map(len, word))), np.float32)
    return NgramModel.from_nodes(words, np.concatenate(parent), np.concatenate(word), *zeros)


def _keys(model: NgramModel, n: int, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`parent << 32 | word` in the union's numbers, for the model's n-grams with n words of history."""
    if n >= model.order:
        return np.zeros(0, np.int64)
    histories = model.levels[n - 1] if n else slice(0, 1)
    keys = np.repeat(places << 32, np.diff(model.trie.children[histories.start : histories.stop + 1]))
    keys |= ids[model.trie.word[model.levels[n]]]
    return keys


@jit()
def _accumulate(
    mixed: Trie, parents: np.ndarray, part: Trie, ids: np.ndarray, weight: float, probabilities: np.ndarray
) -> None:
    states = np.zeros(len(parents), np.int32)  # the part's state after each n-gram of the mixture
    for node in range(1, len(parents)):
        word = ids[mixed.word[node]]
        if word >= 0:
            cost, states[node] = advance(part, states[parents[node]], word)
            probabilities[node] += weight * np.exp(-cost)

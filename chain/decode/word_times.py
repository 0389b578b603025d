"""The words of a lattice's best path, with their times and confidences.

A word's confidence is the posterior of the paths that have the same word in its place, when each path is
aligned with the best one by edit distance. As in Xu, Povey, Mangu and Zhu (2011), the paths into a state are
aligned together: with D(n, q) the mean distance between them and the best path's first q words, a link from n
with the word w gives

    d(q) = min(D(n, q - 1) + [w is not word q], D(n, q) + 1, d(q - 1) + 1)

and a state's D is the mean of its links' d, by their forward probabilities. A backward sweep then sends the
posterior along the choices that were made, and collects it wherever w was word q.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from chain.hmm.transition_model import TransitionModel
from chain.search.lattice import Lattice
from chain.search.weights import Weights
from cudamatrix.jit import jit


class TimedWord(NamedTuple):
    word: int
    start: int  # output frame
    end: int
    confidence: float


def timed_words(
    lattice: Lattice,
    weights: Weights,
    model: TransitionModel,
    word_boundary: Mapping[int, str],
    silence: Collection[int],
) -> list[TimedWord]:
    """word_boundary: by phone, its place in a word. Without it, times are those of the graph's labels."""
    path, links = lattice.best_path(weights), lattice.links
    words = path["word"][path["word"] != 0]
    if not len(words):
        return []
    costs = weights.lm_weight * (links["graph"] + weights.word_ins_penalty * (links["word"] != 0))
    costs = (costs + links["acoustic"]).astype(np.float64)
    final = weights.lm_weight * lattice.final.astype(np.float64)
    confidences = _confidences(links, costs, final, words).clip(0, 1).tolist()
    spans = _spans(path, model, word_boundary, silence)
    return [TimedWord(w, *span, c) for w, span, c in zip(words.tolist(), spans, confidences, strict=False)]


def _spans(
    path: np.ndarray, model: TransitionModel, word_boundary: Mapping[int, str], silence: Collection[int]
) -> list[tuple[int, int]]:
    """Of each word. A path that stops early may have begun a word without its label, or the reverse."""
    emits = path["transition_id"] != 0
    phones, durations = model.phone_segments(path["transition_id"][emits])
    bounds = np.append(0, np.cumsum(durations))
    labels = (np.cumsum(emits) - emits)[path["word"] != 0]
    places = [word_boundary.get(phone, "nonword" if phone in silence else "") for phone in phones.tolist()]
    firsts = [index for index, place in enumerate(places) if place in ("begin", "singleton")]
    if not firsts or len(firsts) < len(labels) - 1:
        firsts = (np.searchsorted(bounds, labels, "right") - 1).tolist()
    spans = []
    for first, end in zip(firsts, [*firsts[1:], len(phones)], strict=True):
        while first + 1 < end and places[first] == "nonword":
            first += 1
        while first + 1 < end and places[end - 1] == "nonword":
            end -= 1
        spans.append((int(bounds[first]), int(bounds[end])))
    return spans + [(spans[-1][1], int(bounds[-1]))] * (len(labels) - len(spans))


@jit()
def _confidences(links: np.ndarray, costs: np.ndarray, final: np.ndarray, best: np.ndarray) -> np.ndarray:
    size, forward = len(best) + 1, np.full(len(final), -np.inf)
    forward[0] = 0
    for index, link in enumerate(links):
        forward[link.target] = np.logaddexp(forward[link.target], forward[link.source] - costs[index])
    distance, row = np.zeros((len(final), size), np.float32), np.empty(size, np.float32)
    distance[0] = np.arange(size)
    for index, link in enumerate(links):
        share = np.exp(forward[link.source] - costs[index] - forward[link.target])
        _extend(distance[link.source], link.word, best, row)
        for q in range(size):
            distance[link.target, q] += share * row[q]
    ends = np.exp(forward - final - (forward - final).max())
    mass, matched = np.zeros((len(final), size), np.float32), np.zeros(size)
    mass[:, -1] = ends / ends.sum()
    for index in range(len(links) - 1, -1, -1):
        link = links[index]
        share = np.exp(forward[link.source] - costs[index] - forward[link.target])
        before, carried = distance[link.source], 0.0
        _extend(before, link.word, best, row)
        for q in range(size - 1, -1, -1):
            here, carried = carried + share * mass[link.target, q], 0.0
            if link.word and q and row[q] == before[q - 1] + np.float32(link.word != best[q - 1]):
                mass[link.source, q - 1] += here
                matched[q] += here * (link.word == best[q - 1])
            elif not link.word or row[q] == before[q] + np.float32(1):
                mass[link.source, q] += here
            else:
                carried = here
    return matched[1:]


@jit()
def _extend(before: np.ndarray, word: int, best: np.ndarray, row: np.ndarray) -> None:
    """Fill `row` with d, given D of the link's source."""
    for q in range(len(row)):
        row[q] = before[q] + np.float32(word != 0)
        if word and q:
            row[q] = min(row[q], before[q - 1] + np.float32(word != best[q - 1]), row[q - 1] + np.float32(1))

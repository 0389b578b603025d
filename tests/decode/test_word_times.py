import numpy as np
import pytest

from chain.decode.word_times import timed_words
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.lang.topology import chain_topology
from chain.search.lattice import LINK, Lattice
from chain.search.weights import Weights

MODEL = TransitionModel.from_tree(monophone_tree([(1,), (2,), (3,), (4,)]), chain_topology([1, 2, 3, 4]))
PLACES = {1: "nonword", 2: "begin", 3: "end", 4: "singleton"}


def lattice_of(paths):
    """From (probability, [(phone, word or 0), ...]) for paths that share only their ends."""
    forward = {MODEL.phone[id]: id for id in np.flatnonzero(MODEL.is_final)}
    rows, last = [], sum(len(steps) - 1 for _, steps in paths) + 1
    free = iter(range(1, last))
    for probability, steps in paths:
        states = [0, *(next(free) for _ in steps[1:]), last]
        for place, (phone, word) in enumerate(steps):
            rows.append(
                (*states[place : place + 2], forward[phone], word, 0, -np.log(probability) * (not place))
            )
    final = np.where(np.arange(last + 1) == last, 0, np.inf).astype(np.float32)
    return Lattice(np.array(sorted(rows), LINK), final, True)


def test_a_confidence_is_the_posterior_of_the_word_in_its_place():
    sentences = [(0.4, [7, 8, 9]), (0.3, [7, 5, 9]), (0.2, [0, 8, 9]), (0.1, [6, 7, 8])]
    lattice = lattice_of([(share, [(4, word) for word in words]) for share, words in sentences])
    found = timed_words(lattice, Weights(), MODEL, PLACES, [1])
    assert [word.word for word in found] == [7, 8, 9]
    assert [word.confidence for word in found] == pytest.approx([0.8, 0.7, 0.9])


@pytest.mark.parametrize("places, expected", [(PLACES, [(1, 3), (5, 6)]), ({}, [(2, 3), (5, 6)])])
def test_times_follow_the_phones_and_not_the_labels(places, expected):
    lattice = lattice_of([(1, [(1, 0), (2, 0), (3, 7), (1, 0), (1, 8), (4, 0), (1, 0)])])
    assert [word[1:3] for word in timed_words(lattice, Weights(), MODEL, places, [1])] == expected

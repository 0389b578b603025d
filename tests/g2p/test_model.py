import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import DataError
from chain.g2p import model
from chain.g2p.model import G2p

SOUNDS = {"sh": "SH", "x": "K S", "ce": "S E", "ci": "S I", "c": "K", "ll": "L"}


def invented(seed, count):
    """A synthetic language with a digraph, a double letter, two phones to a letter, and a silent last e."""
    rng, entries = np.random.default_rng(seed), {}
    onsets = ["sh", "x", "c", "ll", "t", "s", "m"]
    for _ in range(count):
        word = "".join(rng.choice(onsets) + rng.choice(list("aeio")) for _ in range(rng.integers(2, 5)))
        spoken = word
        for letters, phones in SOUNDS.items():
            spoken = spoken.replace(letters, f" {phones} ")
        phones = "".join(f" {x.upper()} " if x.islower() else x for x in spoken).split()
        entries[word] = tuple(phones[:-1] if word.endswith("e") else phones)
    return entries


@pytest.fixture(scope="module")
def g2p():
    return G2p.train([*invented(0, 600).items(), ("<unk>", ["SPN"])])


def test_the_rules_of_a_spelling_are_learnt(g2p):
    seen = invented(0, 600)
    new = {word: phones for word, phones in invented(1, 200).items() if word not in seen}
    assert sum(g2p.pronounce(word) == [phones] for word, phones in new.items()) >= 0.98 * len(new) > 100


def test_case_and_new_marks_are_passed_over_but_new_letters_are_not(g2p):
    assert g2p.pronounce("SHÁ'mi-xo") == [("SH", "A", "M", "I", "K", "S", "O")]
    assert g2p.pronounce("shaz") == g2p.pronounce("sha3") == g2p.pronounce("<sha>") == g2p.pronounce("") == []


def test_a_hangul_syllable_that_is_new_is_said_by_its_parts():
    g2p = G2p.train([("가", ["g", "a"]), ("난", ["n", "a", "n"]), ("고", ["g", "o"])])
    assert g2p.pronounce("곤") == [("g", "o", "n")]


@given(st.text("ceixsh", min_size=1, max_size=5))
def test_the_search_gives_the_costs_of_the_model_and_its_best_way(g2p, word):
    lm, ranges = g2p.model, [g2p.ranges[letter] for letter in word]
    ways, costs = model._search(lm.trie, lm.start, lm.eos, np.array(ranges))
    every = {way: lm.costs([*way, lm.eos]).sum() for way in itertools.product(*(range(*r) for r in ranges))}
    assert costs == pytest.approx([every[tuple(way)] for way in ways.tolist()], abs=1e-4)
    assert costs.min() == pytest.approx(min(every.values()), abs=1e-4)


def test_a_lexicon_without_words_is_refused():
    with pytest.raises(DataError, match="no words of letters"):
        G2p.train([("<unk>", ["SPN"])])

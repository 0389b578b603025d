import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.lm.estimate import estimate
from chain.lm.mix import fit_weights, mix
from chain.lm.new_words import add_words
from chain.lm.prune import prune
from support.ngrams import listed, log10_probability, random_sentences


def zipf_text(seed, count=400, size=300):
    """Sentences in which a word is often the double of the one before."""
    rng, sentences = np.random.default_rng(seed), []
    for _ in range(count):
        numbers = rng.zipf(1.4, rng.integers(1, 9)) % size
        for i in np.flatnonzero(rng.random(len(numbers) - 1) < 0.5):
            numbers[i + 1] = 2 * numbers[i] % size
        sentences.append([f"w{number}" for number in numbers])
    return sentences


def kneser_ney(sentences, order, words):
    """N-gram -> probability, by the formulas alone."""
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]
    raw = Counter(s[i : i + n] for s in padded for n in range(1, order + 1) for i in range(len(s) - n + 1))
    before, p = Counter(ngram[1:] for ngram in raw), {(): 1 / (len(words) - 1)}
    for n in range(1, order + 1):
        a = {g: c if n == order or g[0] == "<s>" else before[g] for g, c in raw.items() if len(g) == n}
        if n == 1:
            a = {(word,): a.get((word,), 0) for word in words if word != "<s>"}
        t, total, freed = Counter(a.values()), Counter(), Counter()
        d = [0, *(k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] for k in (1, 2, 3))]
        assert min(d[1:]) > 0, "the text is too small to give discounts"
        for g, c in a.items():
            total[g[:-1]] += c
            freed[g[:-1]] += d[min(c, 3)]
        p |= {g: (c - d[min(c, 3)] + freed[g[:-1]] * p[g[1:]]) / total[g[:-1]] for g, c in a.items()}
    return {ngram: value for ngram, value in p.items() if ngram}


def shares_of_words(model):
    """In the endless text that a bigram model makes."""
    table, said = listed(model), [word for word in model.words if word != "<s>"]
    steps = [[10 ** log10_probability(table, ("<s>" if a == "</s>" else a,), b) for b in said] for a in said]
    return dict(zip(said, np.linalg.matrix_power(steps, 64)[0], strict=True))


def assert_histories_sum_to_one(model):
    ngrams = listed(model)
    for history in [(), *[ngram for ngram in ngrams if ngram[-1] != "</s>"][:: len(ngrams) // 40 + 1]]:
        total = sum(10 ** log10_probability(ngrams, history, word) for word in model.words)
        assert total == pytest.approx(1, abs=1e-5)


def perplexity(model, sentences):
    ids = model.ids(word for sentence in sentences for word in [*sentence, "</s>"])
    return math.exp(model.costs(ids)[ids != model.unknown].mean())


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_probabilities_follow_the_formulas(order):
    model = estimate(zipf_text(0, 1500), order)
    found = {ngram: 10**log10 for ngram, (log10, _) in listed(model).items() if ngram != ("<s>",)}
    assert found == pytest.approx(kneser_ney(zipf_text(0, 1500), order, model.words), rel=1e-5)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 30), st.integers(1, 60))
def test_every_history_sums_to_one_however_small_the_text(seed, order, count, size):
    model = estimate(random_sentences(seed, count), order)
    other = estimate(zipf_text(seed, count, 9), 2, vocabulary=["w1", "w2", "a", "[unk]"])
    mixed = mix([model, other], [0.7, 0.3])
    assert "[unk]" not in mixed.words
    for result in (model, other, mixed, prune(mixed, size), add_words(model, {"new": 0.01, "a": 0.3})):
        assert_histories_sum_to_one(result)
    assert prune(mixed, size).num_ngrams <= max(size, len(mixed.words))


def test_a_mixture_lists_the_weighted_sums():
    parts = [estimate(zipf_text(0, 50, 20), 3), estimate(zipf_text(1, 50, 30), 2)]
    tables = [listed(part) for part in parts]
    mixed = listed(mix(parts, [0.25, 0.75]))
    assert mixed.keys() == tables[0].keys() | tables[1].keys()
    for ngram, (log10, _) in mixed.items():
        p = [10 ** log10_probability(t, ngram[:-1], ngram[-1]) if ngram[-1:] in t else 0 for t in tables]
        assert 10**log10 == pytest.approx(0.25 * p[0] + 0.75 * p[1], rel=1e-5)


def test_weights_are_the_shares_of_the_sources_in_the_text():
    def text(word, count):
        return [[word] * 50] * count

    weights = fit_weights(
        [estimate(text(word, 9), 1) for word in "ab"], text("a", 30) + text("b", 10) + [["c"]]
    )
    assert weights == pytest.approx([0.75, 0.25], abs=0.01)


@pytest.mark.parametrize("order", [1, 2])
def test_an_added_word_is_said_as_often_as_asked_and_a_known_one_never_less(order):
    model = estimate(zipf_text(0, 2000, 100), order)
    rare = min(model.words[3:], key=shares_of_words(model).get)
    before, after = (
        shares_of_words(model),
        shares_of_words(add_words(model, {"new": 0.01, rare: 0.02, "w1": 1e-6})),
    )
    assert [after["new"], after[rare]] == pytest.approx([0.01, 0.02], rel=0.1)
    assert after["w1"] == pytest.approx(before["w1"], rel=0.05)


def test_an_added_word_has_the_neighbours_of_the_words_that_end_like_it():
    stems = [a + b for a in "bdfgklmnpr" for b in "aeiou"]
    text = [["be", f"{stem}ing", "it"] for stem in stems] + [["two", f"{stem}s", "are"] for stem in stems]
    model = add_words(estimate(text * 5, 3), {"zzing": 0.01, "zzs": 0.01})

    def costs(sentence):
        return model.costs(model.ids(sentence.split()))[1:]

    assert (costs("be zzing it") < costs("be zzs it") - 1).all()
    assert (costs("two zzs are") < costs("two zzing are") - 1).all()


def test_an_added_word_has_the_neighbours_of_words_that_are_formed_like_it():
    stems = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnp"]
    nouns, verbs = stems[::2], stems[1::2]
    text = [["his", "zzal"], ["to", "zzel"], *(["his", x] for x in nouns), *(["to", x] for x in verbs)]
    text += [["two", f"{noun}s", "are"] for noun in nouns] + [["she", f"{verb}s", "it"] for verb in verbs]
    model = add_words(estimate(text * 5, 3), {"zzals": 0.01, "zzels": 0.01})

    def costs(sentence):
        return model.costs(model.ids(sentence.split()))[1:]

    assert (costs("two zzals are") < costs("two zzels are") - 1).all()
    assert (costs("she zzels it") < costs("she zzals it") - 1).all()


@pytest.mark.parametrize(
    "change",
    [lambda model: add_words(model, {"new": 1e-9}), lambda model: mix([model, model], [1, 1])],
    ids=["adding", "mixing"],
)
def test_what_removed_words_left_is_shared_by_all_words_in_proportion(change):
    whole = estimate(zipf_text(0, 300))
    commonest = Counter(word for sentence in zipf_text(0, 300) for word in sentence).most_common(3)
    short = whole.with_words([word for word in whole.words if word != commonest[0][0]])
    changed, words = change(short), [word for word in short.words if word != "<s>"]
    for history in [], [commonest[1][0]], [commonest[1][0], commonest[2][0]]:
        before, after = (
            np.exp([-model.costs(model.ids([*history, word]))[-1] for word in words])
            for model in (short, changed)
        )
        assert before.sum() < 0.99
        assert after == pytest.approx(before / before.sum(), rel=1e-3)


def test_pruning_keeps_what_predicts():
    model, held_out = estimate(zipf_text(0, 3000)), zipf_text(1)
    size = model.num_ngrams // 10
    pruned, unigrams = prune(model, size), prune(model, 1)
    assert 0.97 * size <= pruned.num_ngrams <= size
    assert (
        perplexity(pruned, held_out)
        < 1.1 * perplexity(model, held_out)
        < 0.5 * perplexity(unigrams, held_out)
    )


def test_one_frequent_word_does_not_decide_the_neighbours_of_its_ending():
    text = [["the", f"{a}{b}nd", "of"] for a in "bdfgklmnpr" for b in "aeiou"] * 5 + [
        ["go", "and", "see"]
    ] * 2000
    model = add_words(estimate(text, 2), {"zznd": 0.001})
    like_most, like_one = (model.costs(model.ids(["zznd", word]))[1] for word in ("of", "see"))
    assert like_most < like_one - 1

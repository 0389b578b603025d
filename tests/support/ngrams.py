"""Random back-off models as dicts, and the plain rule that scores with them."""

import io
import math

import numpy as np

from chain.io.text import SymbolTable
from chain.lm.arpa import parse_arpa

WORDS = ["a", "b", "ç", "d", "<unk>"]
SYMBOLS = SymbolTable(["<eps>", *sorted(WORDS), "#0", "<s>", "</s>"])


def random_ngrams(seed, order):
    """N-gram -> (log10 probability, log10 back-off weight). Histories are listed, but suffixes may not be."""
    rng = np.random.default_rng(seed)
    ngrams, level = {}, [(word,) for word in ["<s>", "</s>", *WORDS]]
    for n in range(1, order + 1):
        for ngram in level:
            backs_off = n < order and ngram[-1] != "</s>" and rng.random() < 0.8
            ngrams[ngram] = (round(-3 * rng.random(), 4), round(0.2 - rng.random(), 4) * backs_off)
        level = [(*h, w) for h in level if h[-1] != "</s>" for w in ["</s>", *WORDS] if rng.random() < 0.35]
    return ngrams


def arpa_text(ngrams, order):
    parts = [[ngram for ngram in ngrams if len(ngram) == n] for n in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(part)}" for n, part in enumerate(parts, 1))]
    for n, part in enumerate(parts, 1):
        lines += ["", f"\\{n}-grams:"]
        for ngram in part:
            probability, backoff = ngrams[ngram]
            lines.append(f"{probability}\t{' '.join(ngram)}" + (f"\t{backoff}" if backoff else ""))
    return "\n".join([*lines, "", "\\end\\", ""])


def model_of(ngrams):
    text = arpa_text(ngrams, max(map(len, ngrams)) + 1)
    return parse_arpa(io.BufferedReader(io.BytesIO(text.encode())), "model")


def log10_probability(ngrams, history, word):
    if (*history, word) in ngrams:
        return ngrams[(*history, word)][0]
    return ngrams.get(history, (0, 0))[1] + log10_probability(ngrams, history[1:], word)


def sentence_costs(ngrams, sentence):
    words = ("<s>", *sentence, "</s>")
    return [-math.log(10) * log10_probability(ngrams, words[:i], words[i]) for i in range(1, len(words))]


def random_sentences(seed, count=20):
    rng = np.random.default_rng(seed)
    return [rng.choice(WORDS, rng.integers(8)).tolist() for _ in range(count)]


def listed(model):
    """The dict of a model."""
    return {
        tuple(model.words[id] for id in row): (cost / -math.log(10), backoff / -math.log(10))
        for part in model.ngrams()
        for row, cost, backoff in zip(*(array.tolist() for array in part), strict=True)
    }


def assert_same_ngrams(found, expected, tolerance=2e-6):
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), atol=tolerance)

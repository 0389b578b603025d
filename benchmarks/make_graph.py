"""Time and peak memory of `chain-make-graph` on a synthetic lexicon and trigram.

    python benchmarks/make_graph.py [--words 20000] [--tokens 2000000]

Words are random strings of 39 phones. The text draws them with Zipf's law, each word favouring successors of
its own, and the model keeps every bigram and each trigram that occurs twice. The tree is a full left biphone.
The target is 4 GB and 5 minutes for 20,000 words; the exit status is 1 if it is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from chain.hmm.flat_tree import tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.stream import write_object
from chain.io.text import write_lines
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology

NUM_PHONES = 39
SENTENCE_LENGTH = 16
DISCOUNT = 0.7
TARGET_SECONDS, TARGET_GB = 300, 4


def zipf(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    weights = 1 / np.arange(1, size + 1)
    return rng.choice(size, count, p=weights / weights.sum())


def lexicon_lines(rng: np.random.Generator, num_words: int) -> Iterator[str]:
    """Common words are short, and every tenth word has two pronunciations."""
    for word in range(num_words):
        for _ in range(1 + (word % 10 == 0)):
            length = 1 + rng.poisson(0.6 * np.log(word + 2))
            yield f"w{word} " + " ".join(f"p{phone}" for phone in rng.integers(NUM_PHONES, size=length))


def random_text(rng: np.random.Generator, num_words: int, num_tokens: int) -> np.ndarray:
    """[sentences, length + 2], between the ids `num_words` (<s>) and `num_words + 1` (</s>)."""
    count = num_tokens // SENTENCE_LENGTH
    favourites = zipf(rng, num_words, (num_words + 1) * 50).reshape(-1, 50)
    columns = [np.full(count, num_words)]
    for _ in range(SENTENCE_LENGTH):
        favoured = favourites[columns[-1], zipf(rng, 50, count)]
        columns.append(np.where(rng.random(count) < 0.6, favoured, zipf(rng, num_words, count)))
    return np.column_stack([*columns, np.full(count, num_words + 1)])


def arpa_lines(text: np.ndarray, num_words: int) -> Iterator[str]:
    """Absolute discounting, with each history's left-over probability as its back-off weight."""
    names = np.array([*(f"w{word}" for word in range(num_words)), "<s>", "</s>"])
    size = len(names)
    codes, counts = [np.arange(size)], [np.bincount(text.ravel(), minlength=size) + 1]
    for order in (2, 3):  # an n-gram's code is its words as digits, so its history is code // size
        windows = np.lib.stride_tricks.sliding_window_view(text, order, axis=1)
        distinct, times = np.unique(windows @ size ** np.arange(order)[::-1], return_counts=True)
        codes.append(distinct[times >= order - 1])
        counts.append(times[times >= order - 1])
    print("n-grams:", " + ".join(f"{len(ngrams):,}" for ngrams in codes), flush=True)
    histories = [np.searchsorted(codes[n], codes[n + 1] // size) for n in (0, 1)]
    probabilities = [counts[0] / counts[0].sum()]
    probabilities += [(counts[n + 1] - DISCOUNT) / counts[n][histories[n]] for n in (0, 1)]
    backoffs = [1 - np.bincount(histories[n], probabilities[n + 1], len(codes[n])) for n in (0, 1)]
    yield "\\data\\"
    yield from (f"ngram {n + 1}={len(codes[n])}" for n in range(3))
    for n in range(3):
        yield f"\\{n + 1}-grams:"
        words = [names[digit].tolist() for digit in np.unravel_index(codes[n], (size,) * (n + 1))]
        weights = [map("{:.5f}".format, np.log10(v)) for v in [probabilities[n], *backoffs[n : n + 1]]]
        yield from map(" ".join, zip(weights[0], *words, *weights[1:], strict=True))
    yield "\\end\\"


def write_inputs(folder: Path, num_words: int, num_tokens: int) -> None:
    rng = np.random.default_rng(0)
    write_lines(folder / "lexicon.txt", lexicon_lines(rng, num_words))
    write_lines(folder / "lm.arpa", arpa_lines(random_text(rng, num_words, num_tokens), num_words))
    lang = prepare_lang(folder / "lexicon.txt", folder / "lang")
    tree = tied_biphone_tree(lang.phone_sets, [], min_biphone_count=0)
    write_object(folder / "tree", tree.write)
    write_object(
        folder / "0.trans_mdl", TransitionModel.from_tree(tree, chain_topology(lang.real_phones)).write
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--words", type=int, default=20_000)
    parser.add_argument("--tokens", type=int, default=2_000_000, help="length of the text behind the trigram")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, args.words, args.tokens)
        start = time.perf_counter()
        arguments = [folder / "lang", folder / "lm.arpa", folder, folder / "graph"]
        process = subprocess.Popen(["chain-make-graph", "--verbose=1", *map(str, arguments)])
        _, status, usage = os.wait4(process.pid, 0)
        seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    print(f"{seconds:.0f} s wall, {usage.ru_utime + usage.ru_stime:.0f} s CPU, {gigabytes:.2f} GB peak")
    return int(status != 0 or seconds > TARGET_SECONDS or gigabytes > TARGET_GB)


if __name__ == "__main__":
    sys.exit(main())

"""The G2P's word error rate on a held-out tenth of CMUdict, without stress, beside Phonetisaurus's.

    python -m benchmarks.g2p cmudict.dict [--phonetisaurus]

Phonetisaurus's programs must be on PATH. A word is right if it gets any of its listed pronunciations.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chain.io.text import write_lines
from chain.lang.lexicon import read_lexicon

Lexicon = dict[str, list[tuple[str, ...]]]

MAX_GAP, MAX_TRAINING_SECONDS = 1.0, 300


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Print the wall and CPU time of the block, with that of the programs which it runs."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    yield
    print(f"{name}: {time.perf_counter() - wall:.1f} s, {sum(os.times()[:4]) - cpu:.1f} s of CPU", flush=True)


def split(path: Path) -> tuple[Lexicon, Lexicon]:
    """The words of letters and apostrophes, parted by a hash of their spelling."""
    train: Lexicon = {}
    test: Lexicon = {}
    for entry in read_lexicon(path):
        if re.fullmatch("[a-z']+", word := entry.word.lower()):
            variants = (train if zlib.crc32(word.encode()) % 10 else test).setdefault(word, [])
            if (phones := tuple(phone.rstrip("012") for phone in entry.phones)) not in variants:
                variants.append(phones)
    return train, test


def ours(train: Lexicon, words: list[str]) -> Lexicon:
    from chain.g2p.model import G2p

    with timed("Our training"):
        g2p = G2p.train((word, phones) for word, variants in train.items() for phones in variants)
    with timed("Our guessing"):
        return {word: g2p.pronounce(word) for word in words}


def phonetisaurus(train: Lexicon, words: list[str]) -> Lexicon:
    with tempfile.TemporaryDirectory() as folder:
        lines = (f"{word}\t{' '.join(phones)}" for word, variants in train.items() for phones in variants)
        write_lines(Path(folder, "lexicon"), lines)
        write_lines(Path(folder, "words"), words)

        def run(line: str) -> str:
            return subprocess.run(line.split(), cwd=folder, check=True, capture_output=True, text=True).stdout

        with timed("Phonetisaurus's training"):
            run("phonetisaurus-train --lexicon lexicon --seq2_del")
        with timed("Phonetisaurus's guessing"):
            output = run("phonetisaurus-g2pfst --model=train/model.fst --wordlist=words")
    return {word: [tuple(phones)] for word, _, *phones in map(str.split, output.splitlines())}


def word_error_rate(guesses: Lexicon, test: Lexicon) -> float:
    right = sum(any(guess in test[word] for guess in guesses.get(word, [])[:1]) for word in test)
    return 100 - 100 * right / len(test)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cmudict", type=Path)
    parser.add_argument("--phonetisaurus", action="store_true", help="also train and test Phonetisaurus")
    args = parser.parse_args()
    train, test = split(args.cmudict)
    print(f"{len(train)} words to train on, {len(test)} held out")
    start = time.perf_counter()
    rate = word_error_rate(ours(train, list(test)), test)
    missed = time.perf_counter() - start > MAX_TRAINING_SECONDS
    print(f"Our word error rate: {rate:.2f}%")
    if args.phonetisaurus:
        theirs = word_error_rate(phonetisaurus(train, list(test)), test)
        print(f"Phonetisaurus's word error rate: {theirs:.2f}%")
        missed |= rate > theirs + MAX_GAP
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())

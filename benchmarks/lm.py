"""chain-make-lm's time and memory, and its perplexity beside that of KenLM's lmplz.

    python -m benchmarks.lm TEXT HELD_OUT [--language en] [--lmplz PROGRAM] [--times 10]

TEXT and HELD_OUT are text files or data folders. --times also measures a synthetic text that many times as
long, in which each copy has words of its own but for the commonest, so that the n-grams grow as the text
does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from chain.io.text import write_lines
from chain.lm.arpa import read_arpa
from chain.lm.make_lm import perplexity
from chain.lm.ngram import NgramModel
from chain.text.normalize import Normalizer
from chain.text.sentences import read_sentences

MAKE_LM = [sys.executable, str(Path(__file__).parent.parent / "bin/chain-make-lm"), "--print-args=false"]
MAX_GAP, MAX_SUM_ERROR, MAX_SECONDS, MAX_GB, MAX_LONG_GB = 0.005, 1e-4, 120, 2, 8
SHARED_WORDS = 100


def measured(name: str, command: list[str]) -> tuple[float, float]:
    """Run a program. Returns its seconds and its peak memory in GB."""
    start, process = time.perf_counter(), subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    print(
        f"{name}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {memory:.2f} GB",
        flush=True,
    )
    return seconds, memory


def worst_sum(model: NgramModel) -> float:
    """The furthest from 1 that a history's probabilities sum, where every n-gram's suffix is listed."""
    trie, parents = model.trie, model.parents()
    listed = np.exp(-trie.cost.astype(float))
    sums = np.bincount(parents[1:], listed[1:], len(parents))
    below = np.bincount(parents[1:], listed[trie.suffix[1:]], len(parents))
    for level in model.levels:
        sums[level] += np.exp(-trie.backoff[level].astype(float)) * (sums[trie.suffix[level]] - below[level])
    return float(np.abs(sums - 1).max())


def write_texts(source: Path, language: str | None, folder: Path, times: int) -> None:
    """`plain`, as chain-make-lm sees the source but without what it cannot say; and `long`."""
    normalizer = Normalizer(language)
    sentences = (" ".join(filter(normalizer.can_say, words)) for words in read_sentences(source, normalizer))
    lines = list(filter(None, sentences))
    write_lines(folder / "plain", lines)
    counts = Counter(word for line in lines for word in line.split())
    common = {word for word, _ in counts.most_common(SHARED_WORDS)}
    copies = ({word: word if word in common else word + "q" * n for word in counts} for n in range(times))
    write_lines(
        folder / "long", (" ".join(map(copy.__getitem__, line.split())) for copy in copies for line in lines)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--language")
    parser.add_argument("--lmplz", help="KenLM's program")
    parser.add_argument("--times", type=int, default=0)
    args = parser.parse_args()
    language = [f"--language={args.language}"] if args.language else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds, memory = measured(
            "From the raw text", [*MAKE_LM, *language, str(args.text), f"{name}/raw.arpa"]
        )
        missed = seconds > MAX_SECONDS or memory > MAX_GB
        write_texts(args.text, args.language, folder, args.times)
        if args.times:
            missed |= (
                measured("The long text", [*MAKE_LM, f"{name}/long", f"{name}/long.arpa"])[1] > MAX_LONG_GB
            )
        if args.lmplz:
            measured("From the normalised text", [*MAKE_LM, f"{name}/plain", f"{name}/ours.arpa"])
            files = ["--text", f"{name}/plain", "--arpa", f"{name}/theirs.arpa", "-T", name]
            measured("lmplz", [args.lmplz, "-o", "3", "-S", "1G", *files])
            held_out = list(read_sentences(args.held_out, Normalizer(args.language)))
            ours, theirs = (
                perplexity(read_arpa(folder / f"{x}.arpa"), held_out)[0] for x in ("ours", "theirs")
            )
            print(f"Perplexity: {ours:.4f}, and lmplz's {theirs:.4f}")
            missed |= abs(ours / theirs - 1) > MAX_GAP
        error = worst_sum(read_arpa(folder / "raw.arpa"))
    print(f"Every history sums to 1 within {error:.1e}")
    return int(missed or error > MAX_SUM_ERROR)


if __name__ == "__main__":
    raise SystemExit(main())

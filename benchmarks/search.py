"""The search of `chain-decode` against Kaldi's `latgen-faster-mapped`, on one core, lattices included.

    KALDI_BIN=/path/to/kaldi/bin python -m benchmarks.search [--words 5000] [--tokens 200000]

The graph is that of `make_graph.py`. Scores are synthetic: noise, raised along a random walk through the
graph. Times are CPU seconds of the whole command, after a first run has compiled our search.
"""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.make_graph import write_inputs
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst, read_fst
from chain.io.holders import MATRIX, TOKENS
from chain.io.stream import read_object
from chain.io.table import TableWriter, read_table
from chain.io.text import SymbolTable, write_lines
from chain.text.scoring import Score, Words

SEARCH = ["--beam=15", "--max-active=7000", "--lattice-beam=8"]
NOISE, SIGNAL = 1.5, 4.0


def random_walk(rng: np.random.Generator, fst: Fst, num_frames: int) -> np.ndarray:
    """The arcs of a complete path of at least `num_frames` frames."""
    path, state, frames = [], fst.start, 0
    while frames < num_frames or fst.final[state] == np.inf:
        arcs = fst.arcs[fst.offsets[state] : fst.offsets[state + 1]]
        if not len(arcs):
            return random_walk(rng, fst, num_frames)
        path.append(arcs[np.argmin(arcs["weight"] - rng.gumbel(size=len(arcs)))])
        state, frames = path[-1]["nextstate"], frames + (path[-1]["ilabel"] != 0)
    return np.array(path)


def write_scores(folder: Path, num_utterances: int) -> dict[str, Words]:
    rng, fst = np.random.default_rng(0), read_fst(folder / "graph/HCLG.fst")
    model, words = (
        read_object(folder / "0.trans_mdl", TransitionModel.read),
        SymbolTable.read(folder / "graph/words.txt"),
    )
    references = {}
    with TableWriter(f"ark:{folder}/scores.ark", MATRIX) as writer:
        for number in range(num_utterances):
            path, key = random_walk(rng, fst, 200), f"u{number:04d}"
            pdfs = model.pdf[path["ilabel"][path["ilabel"] != 0]]
            scores = rng.normal(0, NOISE, (len(pdfs), model.num_pdfs))
            scores[np.arange(len(pdfs)), pdfs] += SIGNAL
            writer.write(key, scores)
            references[key] = tuple(words.symbol(word) for word in path["olabel"].tolist() if word)
    write_lines(folder / "text", (" ".join([key, *said]) for key, said in references.items()))
    return references


def cpu_seconds(command: list[str], folder: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--words", type=int, default=5000)
    parser.add_argument("--tokens", type=int, default=200_000, help="length of the text behind the trigram")
    parser.add_argument("--utterances", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, args.words, args.tokens)
        subprocess.run(["chain-make-graph", "lang", "lm.arpa", ".", "graph"], cwd=folder, check=True)
        references = write_scores(folder, args.utterances)
        ours = ["chain-decode", *SEARCH, "--scores=ark:scores.ark", ".", "graph", ".", "out"]
        kaldi = [
            f"{os.environ['KALDI_BIN']}/latgen-faster-mapped",
            *SEARCH,
            "--acoustic-scale=1",
            "0.trans_mdl",
        ]
        kaldi += ["graph/HCLG.fst", "ark:scores.ark", "ark:| gzip -3 > lat.gz", "ark,t:kaldi.txt"]
        seconds = [cpu_seconds(command, folder) for command in (ours, ours, kaldi)][1:]
        words = SymbolTable.read(folder / "graph/words.txt")
        found, numbers = (
            dict(read_table(f"ark:{folder / file}", TOKENS)) for file in ("out/text", "kaldi.txt")
        )
        hypotheses = {
            "chain-decode": {key: tuple(said) for key, said in found.items()},
            "Kaldi": {key: tuple(words.symbol(int(word)) for word in said) for key, said in numbers.items()},
        }
        for (program, text), time in zip(hypotheses.items(), seconds, strict=True):
            print(f"{program:13} {time:6.1f} s  {Score.compute(references, text).lines()[0]}")
        same = sum(hypotheses["Kaldi"][key] == said for key, said in hypotheses["chain-decode"].items())
        print(f"{same} of {len(references)} utterances have the same words")


if __name__ == "__main__":
    main()

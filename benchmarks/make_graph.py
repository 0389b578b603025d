"""Time and peak memory of `chain-prepare-lang` and `chain-make-graph`, beside Kaldi's programs.

    python benchmarks/make_graph.py [--lexicon FILE --arpa FILE] [--tree-dir DIR] [--words 20000]

Without a lexicon and a language model, both are synthetic. Words are random strings of 39 phones. The text
draws them with Zipf's law, each word favouring successors of its own, and the model keeps every bigram and
each trigram that occurs twice. The tree is a full left biphone, unless a model's folder is given.

If KALDI_BIN is set, the programs of Kaldi's `mkgraph.sh` build the same graph from our G.fst, so their time
leaves out the reading of the ARPA file. The exit status is 1 if ours is the longer.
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
from chain.hmm.tree import Tree
from chain.io.fst import read_header
from chain.io.stream import read_object, write_object
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology

NUM_PHONES = 39
SENTENCE_LENGTH = 16
DISCOUNT = 0.7
MKGRAPH = """
fsttablecompose lang/L_disambig.fst graph/G.fst | fstdeterminizestar --use-log=true | fstminimizeencoded |
    fstpushspecial > LG
fstcomposecontext --context-size={0} --central-position={1} --read-disambig-syms=lang/phones/disambig.int \\
    windows LG | fstarcsort > CLG
make-h-transducer --disambig-syms-out=marks windows model/tree model/final.mdl > H
fsttablecompose H CLG | fstdeterminizestar --use-log=true | fstrmsymbols marks | fstrmepslocal |
    fstminimizeencoded > HCLGa
add-self-loops --self-loop-scale=1 --reorder=true model/final.mdl HCLGa | fstconvert --fst_type=const > HCLG
"""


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


def write_texts(folder: Path, num_words: int, num_tokens: int) -> None:
    rng = np.random.default_rng(0)
    write_lines(folder / "lexicon.txt", lexicon_lines(rng, num_words))
    write_lines(folder / "lm.arpa", arpa_lines(random_text(rng, num_words, num_tokens), num_words))


def write_model(folder: Path, lang: Lang, name: str = "final.mdl") -> None:
    folder.mkdir(exist_ok=True)
    tree = tied_biphone_tree(lang.phone_sets, [], min_biphone_count=0)
    write_object(folder / "tree", tree.write)
    write_object(folder / name, TransitionModel.from_tree(tree, chain_topology(lang.real_phones)).write)
    lang.phones.write(folder / "phones.txt")


def write_inputs(folder: Path, num_words: int, num_tokens: int) -> None:
    """A synthetic lm.arpa and lang folder, and the files of a model that is prepared but not trained."""
    write_texts(folder, num_words, num_tokens)
    write_model(folder, prepare_lang(folder / "lexicon.txt", folder / "lang"), "0.trans_mdl")


def timed(name: str, command: list[str], folder: Path, result: str = "") -> float:
    """Print the row of a command that runs in `folder` and writes the FST `result`, and return its time."""
    start = time.perf_counter()
    with (folder / "log").open("wb") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stderr=log).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit((folder / "log").read_text())
    arcs = f"{read_object(folder / result, read_header).num_arcs:,}" if result else ""
    cpu, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(f"| {name} | {arcs} | {seconds:.0f} s | {cpu:.0f} s | {gigabytes:.1f} GB |", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lexicon", type=os.path.abspath)
    parser.add_argument("--arpa", type=os.path.abspath)
    parser.add_argument("--tree-dir", type=Path, help="with tree, final.mdl and phones.txt")
    parser.add_argument("--words", type=int, default=20_000)
    parser.add_argument("--tokens", type=int, default=2_000_000, help="length of the text behind the trigram")
    args = parser.parse_args()
    if bool(args.lexicon) != bool(args.arpa) or (args.tree_dir and not args.lexicon):
        parser.error("--lexicon and --arpa go together, and --tree-dir needs both")
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), []
        if not args.lexicon:
            args.lexicon, args.arpa = "lexicon.txt", "lm.arpa"
            write_texts(folder, args.words, args.tokens)
        if args.tree_dir:
            (folder / "model").symlink_to(args.tree_dir.resolve())
            options = ["--phone-symbol-table=model/phones.txt"]
        print("| Command | Arcs | Wall | CPU | Peak memory |\n| --- | ---: | ---: | ---: | ---: |")
        timed("`chain-prepare-lang`", ["chain-prepare-lang", *options, args.lexicon, "lang"], folder)
        if not args.tree_dir:
            write_model(folder / "model", Lang.read(folder / "lang"))
        command = ["chain-make-graph", "--pron-probs=false", "lang", args.arpa, "model"]
        timed("`chain-make-graph --lookahead=true`", [*command, "halves", "--lookahead=true"], folder)
        ours = timed("`chain-make-graph`", [*command, "graph"], folder, "graph/HCLG.fst")
        if "KALDI_BIN" not in os.environ:
            print("Kaldi: not measured, since KALDI_BIN is not set")
            return 0
        tree = read_object(folder / "model/tree", Tree.read)
        script = 'PATH="$KALDI_BIN:$PATH"' + MKGRAPH.format(tree.context_width, tree.central_position)
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return int(ours > timed("The programs of Kaldi's `mkgraph.sh`", command, folder, "HCLG"))


if __name__ == "__main__":
    sys.exit(main())

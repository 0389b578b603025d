"""Whether Vosk finds words that `chain-add-words` was given only the spelling of.

Random words of a data folder are taken out of the lexicon and the language model, and added to the export of
the rest, once for each seed. The exit status is 1 if in any draw Vosk then finds under 70% as many of them as
with the full model, or its other errors rise by over 0.2 points.
"""

import argparse
import math
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.streaming import alike, read_pieces, vosks
from chain.data.data_dir import DataDir
from chain.decode.add_words import AddWordsOptions, add_words
from chain.decode.export import ExportOptions, export
from chain.decode.transcripts import Word
from chain.experiment.folder import Experiment
from chain.graph.hclg import GraphOptions, make_graph
from chain.io.background import ordered_map
from chain.io.text import write_lines
from chain.lang.lexicon import Entry, read_lexicon
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.text.scoring import count_errors
from cudamatrix.threads import num_threads

NUM_WORDS, LEAST_FOUND, MOST_RISE = 200, 0.7, 0.2


def make_model(exp_dir: Path, entries: list[Entry], arpa: Path, folder: Path) -> Path:
    """An export with a look-ahead graph of these words."""
    model, opts = Experiment.open(exp_dir), GraphOptions(lookahead=True, remove_oov=True)
    folder.mkdir(parents=True)
    write_lines(lexicon := folder / "lexicon.txt", (" ".join([e.word, *e.phones]) for e in entries))
    lang = prepare_lang(lexicon, folder / "lang", LangOptions(phone_symbol_table=model.path("phones")))
    make_graph(lang, arpa, model.tree, model.transition_model, folder / "graph", opts, exp_dir)
    export(exp_dir, folder / "graph", folder / "model", ExportOptions())
    return folder / "model"


def recognise(model: Path, data: DataDir) -> list[list[Word]]:
    words = vosks(model)
    return list(ordered_map(lambda u: words(*read_pieces(u)), data.utterances, num_threads(), len(data)))


def score(results: list[list[Word]], data: DataDir, chosen: set[str]) -> tuple[int, float]:
    """How often a chosen word is found, and all other errors as a percentage of the other words."""
    found, said, errors, total = 0, 0, 0, 0
    for utterance, words in zip(data.utterances, results, strict=True):
        reference = list(utterance.words or ())
        found += sum(reference[place] in chosen for place, _ in alike(reference, words))
        said, total = said + sum(word in chosen for word in reference), total + len(reference)
        errors += count_errors(reference, [word.text for word in words])
    return found, 100 * (errors - (said - found)) / (total - said)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("exp_dir", "lexicon", "arpa", "data_dir", "out_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--max-count", type=float, default=math.inf, help="take no word that is said more often"
    )
    args = parser.parse_args()
    data, entries = DataDir.read(args.data_dir), read_lexicon(args.lexicon)
    counts = Counter(word for utterance in data.utterances for word in utterance.words or ())
    candidates = sorted({entry.word for entry in entries if 0 < counts[entry.word] <= args.max_count})
    full, missed = recognise(make_model(args.exp_dir, entries, args.arpa, args.out_dir / "full"), data), False
    for seed in args.seeds:
        chosen, folder = set(random.Random(seed).sample(candidates, NUM_WORDS)), args.out_dir / f"seed{seed}"
        reduced = make_model(args.exp_dir, [e for e in entries if e.word not in chosen], args.arpa, folder)
        write_lines(words := folder / "words.txt", sorted(chosen))
        add_words(reduced, words, folder / "added", AddWordsOptions())
        had, before = score(full, data, chosen)
        found, after = score(recognise(folder / "added", data), data, chosen)
        print(f"Seed {seed}: finds {found} against {had}; other errors {after:.2f}% against {before:.2f}%")
        missed |= found < LEAST_FOUND * had or after - before > MOST_RISE
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

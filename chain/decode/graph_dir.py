"""A graph folder, ours, Kaldi's or Vosk's.

It has HCLG.fst, or else a look-ahead graph: HCLr.fst, Gr.fst and disambig_tid.int. Its words are those inside
Gr.fst, or else in words.txt. All else is optional:

num_pdfs, transitions_checksum, phones.txt      of the model that it was made for
phones/word_boundary.int, phones/silence.csl    (in Vosk's flat layout, without phones/)
word_ins_penalty                                what chain-export has added to the cost of each word
"""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chain.decode.graph_check import check_paths, check_records
from chain.errors import DataError, FormatError
from chain.experiment.folder import Experiment
from chain.hmm.transition_model import TransitionModel
from chain.io.conf import read_conf
from chain.io.fst import Fst, read_fst
from chain.io.fst_lookahead import read_lookahead, read_symbols
from chain.io.text import SymbolTable, read_lines
from chain.lang.lang import BOUNDARIES, read_word_boundary
from chain.search.grammar import prepare_grammar
from chain.search.lattice import Lattice
from chain.search.lookahead import prepare_lookahead
from chain.search.search import SearchGraph
from chain.search.weights import Weights
from chain.text.scoring import Words

PENALTY_FILE = "word_ins_penalty"
LOOKAHEAD_FILES = ("HCLr.fst", "Gr.fst", "disambig_tid.int")


@dataclass(frozen=True)
class GraphDir:
    folder: Path
    graph: SearchGraph
    words: SymbolTable
    penalty: float
    word_boundary: dict[int, str]  # by phone, its place in a word; empty if that is not known

    @classmethod
    def read(cls, folder: Path, experiment: Experiment) -> "GraphDir":
        """Raises if the graph was made for another model."""
        is_lookahead = not (folder / "HCLG.fst").exists() and any(
            (folder / n).exists() for n in LOOKAHEAD_FILES
        )
        _require(folder, LOOKAHEAD_FILES if is_lookahead else ["HCLG.fst"])
        check_records(folder, experiment)
        graph, words = (_read_lookahead if is_lookahead else _read_static)(
            folder, experiment.transition_model
        )
        check_paths(graph.fst, folder, experiment)
        added = read_conf(folder / PENALTY_FILE, Weights()) if (folder / PENALTY_FILE).exists() else Weights()
        return cls(folder, graph, words, added.word_ins_penalty, _word_boundary(folder, experiment))

    def remaining(self, weights: Weights) -> Weights:
        """The weights, less what the graph's costs hold already."""
        return dataclasses.replace(weights, word_ins_penalty=weights.word_ins_penalty - self.penalty)

    def best_words(self, lattice: Lattice, weights: Weights) -> Words:
        labels = lattice.best_path(self.remaining(weights))["word"]
        return tuple(map(self.words.symbol, labels[labels != 0].tolist()))

    @cached_property
    def second_passes(self) -> dict[str, Path]:
        """The folders rescore/ and rnnlm/ of the Vosk model that this is the graph of."""
        top = self.folder.parent if self.folder.name == "graph" else self.folder
        return {name: top / name for name in ("rescore", "rnnlm") if (top / name).is_dir()}

    def silence_phones(self, experiment: Experiment) -> list[int]:
        """Those that Vosk is told of, or else the graph's own list, or else those outside words."""
        text = (experiment.vosk_settings or {}).get("endpoint.silence-phones")
        path: Path | None = experiment.directory / "conf/model.conf"
        if not text and (path := phones_file(self.folder, "silence.csl")):
            text = ":".join(field for _, fields in read_lines(path) for field in fields)
        if text is None:
            return [phone for phone, place in self.word_boundary.items() if place == "nonword"]
        if not re.fullmatch("[0-9]{1,9}(:[0-9]{1,9})*", text):
            raise FormatError(
                f"{path}: expected silence phones such as 1:2:3; see the lang folder's silence.csl"
            )
        return [int(phone) for phone in text.split(":")]


def phones_file(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / "phones" / name, folder / name) if path.exists()), None)


def _word_boundary(folder: Path, experiment: Experiment) -> dict[int, str]:
    if (path := phones_file(folder, "word_boundary.int")) is None:
        phones = experiment.phones.items() if experiment.has_phones else ()
        return {phone: BOUNDARIES[name[-2:]] for name, phone in phones if name[-2:] in BOUNDARIES}
    places = read_word_boundary(path)
    if missing := set(experiment.transition_model.topology.phones) - places.keys():
        raise DataError(f"{path}: lacks the model's phone {min(missing)}; copy it again")
    return places


def _require(folder: Path, names: Iterable[str]) -> None:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise DataError(
            f"{folder}: lacks {' and '.join(missing)}; copy the whole graph, or make it with chain-make-graph"
        )


def _read_static(folder: Path, model: TransitionModel) -> tuple[SearchGraph, SymbolTable]:
    fst = read_fst(path := folder / "HCLG.fst")
    words = _words_of(fst, path, None if (folder / "words.txt").exists() else read_symbols(path))
    return SearchGraph(fst, model, str(path)), words


def _read_lookahead(folder: Path, model: TransitionModel) -> tuple[SearchGraph, SymbolTable]:
    lexicon_path, grammar_path, disambig_path = (folder / name for name in LOOKAHEAD_FILES)
    disambig = [field for _, fields in read_lines(disambig_path) for field in fields]
    if not all(re.fullmatch("[0-9]{1,9}", field) for field in disambig):
        raise FormatError(f"{disambig_path}: expected a number on each line; copy it again")
    fst = read_fst(grammar_path)
    words = _words_of(fst, grammar_path, read_symbols(grammar_path))
    grammar = prepare_grammar(fst, str(grammar_path), "ilabel")
    del fst  # as large as the tables
    hcl = read_lookahead(lexicon_path)
    tables = prepare_lookahead(grammar, hcl.firsts, hcl.intervals, hcl.final_label)
    return SearchGraph(hcl.fst, model, str(lexicon_path), tables, [*map(int, disambig)]), words


def _words_of(fst: Fst, path: Path, inside: SymbolTable | None) -> SymbolTable:
    if inside is None:
        _require(path.parent, ["words.txt"])
    source = path.parent / "words.txt" if inside is None else path
    words = inside or SymbolTable.read(source)
    if len(unknown := words.lacking(fst.arcs["olabel"])):
        raise DataError(f"{source}: lacks word {unknown.min()} of {path.name}; take both from one graph")
    return words

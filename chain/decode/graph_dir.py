"""A graph folder, ours, Kaldi's or Vosk's: HCLG.fst and words.txt. All else is optional:

num_pdfs, transitions_checksum, phones.txt      of the model that it was made for
phones/word_boundary.int, phones/silence.csl    (in Vosk's flat layout, without phones/)
word_ins_penalty                                what chain-export has added to the cost of each word
"""

import dataclasses
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from chain.decode.graph_check import check_paths, check_records
from chain.errors import DataError, FormatError
from chain.experiment.folder import Experiment
from chain.io.conf import read_conf
from chain.io.fst import read_fst
from chain.io.text import SymbolTable, read_lines
from chain.search.lattice import Lattice
from chain.search.search import SearchGraph
from chain.search.weights import Weights
from chain.text.scoring import Words

PENALTY_FILE = "word_ins_penalty"


@dataclass(frozen=True)
class GraphDir:
    folder: Path
    graph: SearchGraph
    words: SymbolTable
    penalty: float

    @classmethod
    def read(cls, folder: Path, experiment: Experiment) -> "GraphDir":
        """Raises if the graph was made for another model."""
        if missing := [name for name in ("HCLG.fst", "words.txt") if not (folder / name).is_file()]:
            raise DataError(f"{folder}: lacks {' and '.join(missing)}; make the graph with chain-make-graph")
        check_records(folder, experiment)
        fst, words = read_fst(folder / "HCLG.fst"), SymbolTable.read(folder / "words.txt")
        labels = fst.arcs["olabel"]
        if len(unknown := np.setdiff1d(labels[labels != 0], list(words.values()))):
            raise DataError(
                f"{folder}/words.txt: lacks word {unknown[0]} of HCLG.fst; take both from one graph"
            )
        graph = SearchGraph(fst, experiment.transition_model, str(folder / "HCLG.fst"))
        check_paths(fst, folder, experiment)
        added = read_conf(folder / PENALTY_FILE, Weights()) if (folder / PENALTY_FILE).exists() else Weights()
        return cls(folder, graph, words, added.word_ins_penalty)

    def remaining(self, weights: Weights) -> Weights:
        """The weights, less what the graph's costs hold already."""
        return dataclasses.replace(weights, word_ins_penalty=weights.word_ins_penalty - self.penalty)

    def best_words(self, lattice: Lattice, weights: Weights) -> Words:
        labels = lattice.best_path(self.remaining(weights))["word"]
        return tuple(map(self.words.symbol, labels[labels != 0].tolist()))

    def phones_file(self, name: str) -> Path | None:
        return next(
            (path for path in (self.folder / "phones" / name, self.folder / name) if path.exists()), None
        )

    @cached_property
    def second_passes(self) -> dict[str, Path]:
        """The folders rescore/ and rnnlm/ of the Vosk model that this is the graph of."""
        top = self.folder.parent if self.folder.name == "graph" else self.folder
        return {name: top / name for name in ("rescore", "rnnlm") if (top / name).is_dir()}

    @cached_property
    def word_boundary(self) -> dict[int, str]:
        """By phone: begin, end, internal, singleton or nonword. Empty if that is not known."""
        path, places = self.phones_file("word_boundary.int"), {}
        for number, fields in read_lines(path) if path else ():
            if not re.fullmatch("[0-9]{1,9} (begin|end|internal|singleton|nonword)", " ".join(fields)):
                raise FormatError(f"{path}:{number}: expected a phone's id and its place, such as '7 begin'")
            places[int(fields[0])] = fields[1]
        return places

    def silence_phones(self, experiment: Experiment) -> list[int]:
        """Those that Vosk is told of, or else the graph's own list, or else those outside words."""
        text = (experiment.vosk_settings or {}).get("endpoint.silence-phones")
        path: Path | None = experiment.directory / "conf/model.conf"
        if not text and (path := self.phones_file("silence.csl")):
            text = ":".join(field for _, fields in read_lines(path) for field in fields)
        if text is None:
            return [phone for phone, place in self.word_boundary.items() if place == "nonword"]
        if not re.fullmatch("[0-9]{1,9}(:[0-9]{1,9})*", text):
            raise FormatError(
                f"{path}: expected silence phones such as 1:2:3; see the lang folder's silence.csl"
            )
        return [int(phone) for phone in text.split(":")]

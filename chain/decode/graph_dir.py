"""A graph folder, ours or Kaldi's: HCLG.fst and words.txt."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import read_fst
from chain.io.text import SymbolTable, read_lines
from chain.search.lattice import Lattice
from chain.search.search import SearchGraph
from chain.search.weights import Weights
from chain.text.scoring import Words


@dataclass(frozen=True)
class GraphDir:
    graph: SearchGraph
    words: SymbolTable

    @classmethod
    def read(cls, folder: Path, transition_model: TransitionModel) -> "GraphDir":
        """Raises if the graph was visibly made for another model."""
        if missing := [name for name in ("HCLG.fst", "words.txt") if not (folder / name).is_file()]:
            raise DataError(f"{folder}: lacks {' and '.join(missing)}; make the graph with chain-make-graph")
        expected = {
            "num_pdfs": str(transition_model.num_pdfs),
            "transitions_checksum": transition_model.checksum,
        }
        for name, value in expected.items():
            for _, (found, *_) in read_lines(folder / name) if (folder / name).exists() else ():
                if found != value:
                    raise DataError(
                        f"{folder}: was made for another model: its {name} is {found}, and this model's is "
                        f"{value}; make the graph again with chain-make-graph"
                    )
        fst, words = read_fst(folder / "HCLG.fst"), SymbolTable.read(folder / "words.txt")
        labels = fst.arcs["olabel"]
        if len(unknown := np.setdiff1d(labels[labels != 0], list(words.values()))):
            raise DataError(
                f"{folder}/words.txt: lacks word {unknown[0]} of HCLG.fst; take both from one graph"
            )
        return cls(SearchGraph(fst, transition_model, str(folder / "HCLG.fst")), words)

    def best_words(self, lattice: Lattice, weights: Weights) -> Words:
        labels = lattice.best_path(weights)["word"]
        return tuple(map(self.words.symbol, labels[labels != 0].tolist()))

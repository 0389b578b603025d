"""A second pass with a larger n-gram model, and Vosk's folder for it:

rescore/G.fst      the graph's grammar, whose costs are taken out of a lattice
rescore/G.carpa    the larger model, whose costs are put in
"""

import logging
from pathlib import Path

from chain.decode.graph_dir import GraphDir
from chain.errors import DataError
from chain.io.fst import Fst, read_fst, write_fst
from chain.lm.const_arpa import read_const_arpa, write_const_arpa
from chain.lm.files import read_model
from chain.lm.grammar import for_lexicon
from chain.lm.ngram import NgramModel
from chain.search.rescore import Rescorer

logger = logging.getLogger(__name__)


def read_rescorer(graph: GraphDir, model_file: Path | None = None) -> Rescorer | None:
    """With the model in that file, or else with the one that goes with the graph, if any."""
    if model_file is None and "rescore" not in graph.second_passes:
        return None
    grammar, path = _old_grammar(graph)
    if model_file is None:
        model = read_const_arpa(graph.second_passes["rescore"] / "G.carpa", graph.words)
    else:
        model = _new_model(graph, model_file)
    return Rescorer(grammar, str(path), model, graph.words)


def write_rescore_folder(folder: Path, graph: GraphDir, model_file: Path) -> None:
    folder.mkdir()
    write_fst(folder / "G.fst", _old_grammar(graph)[0])
    write_const_arpa(folder / "G.carpa", _new_model(graph, model_file), graph.words)


def _new_model(graph: GraphDir, path: Path) -> NgramModel:
    model = for_lexicon(read_model(path, graph.words), graph.words, name=str(path))
    if lacking := [word for word in graph.words if word not in model.index and word[0] not in "<[#!"]:
        fate = "count as its unknown word" if model.unknown >= 0 else "cannot be recognised"
        logger.warning(
            "%s: lacks %d words of the graph, which %s, such as: %s",
            path,
            len(lacking),
            fate,
            " ".join(lacking[:10]),
        )
    return model


def _old_grammar(graph: GraphDir) -> tuple[Fst, Path]:
    places = [graph.folder / "G.fst", *[graph.folder / "Gr.fst"] * (graph.graph.lookahead is not None)]
    if "rescore" in graph.second_passes:
        places.insert(0, graph.second_passes["rescore"] / "G.fst")
    if (path := next((path for path in places if path.exists()), None)) is None:
        raise DataError(
            f"{places[0]}: is missing, and rescoring needs the graph's own grammar; copy the lang folder's "
            "G.fst there, or make the graph again with chain-make-graph"
        )
    grammar = read_fst(path)
    if path.name == "Gr.fst":  # the penalty must stay in the lattice
        grammar.arcs["weight"][grammar.arcs["olabel"] != 0] -= graph.penalty
    return grammar, path

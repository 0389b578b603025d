"""The look-ahead graphs and the rescoring model of a Vosk folder, made from the files of `fuzz.folders`."""

from pathlib import Path

import numpy as np
from fuzz.targets import Target

from chain.decode.graph_dir import GraphDir
from chain.experiment.folder import Experiment
from chain.graph.hclg import GraphOptions, make_graph
from chain.io.fst import read_fst
from chain.lang.lang import Lang
from chain.lm.const_arpa import write_const_arpa
from chain.lm.files import read_model
from chain.search.rescore import Rescorer
from chain.search.search import SearchOptions
from chain.search.weights import Weights


def make_vosk_targets():
    lang, experiment = Lang.read("lang"), Experiment(Path("model"))
    model, opts = experiment.transition_model, GraphOptions(lookahead=True)
    for grammar, folder in (("lm.arpa", "ngram"), ("G.fst", "plain")):
        make_graph(lang, Path(grammar), experiment.tree, model, Path(folder), opts)
    write_const_arpa(Path("G.carpa"), read_model(Path("lm.arpa"), lang.words), lang.words)
    scores = np.random.default_rng(0).normal(size=(9, model.num_pdfs))
    lattice = GraphDir.read(Path("graph"), experiment).graph.search(scores, SearchOptions())

    def use_graph(path):
        graph = GraphDir.read(path.parent, experiment)
        lattice = graph.graph.search(scores, SearchOptions())
        return lattice and graph.best_words(lattice, Weights())

    def use_rescorer(path):
        rescorer = Rescorer(read_fst("G.fst"), "G.fst", read_model(Path("G.carpa"), lang.words), lang.words)
        return rescorer.rescore(lattice, 8.0).best_path(Weights())

    return {
        "lookahead": Target([Path("ngram/HCLr.fst"), Path("ngram/Gr.fst"), Path("plain/Gr.fst")], use_graph),
        "rescore": Target([Path("G.carpa"), Path("G.fst")], use_rescorer),
    }

"""chain-make-graph"""

from pathlib import Path

from chain.cli.command import command
from chain.experiment.folder import Experiment
from chain.graph.hclg import GraphOptions, make_graph
from chain.lang.lang import Lang


@command("chain-make-graph", example="chain-make-graph data/lang lm.arpa.gz exp/chain exp/chain/graph")
def main(lang_dir: Path, arpa_or_g_fst: Path, exp_dir: Path, graph_dir: Path, *, opts: GraphOptions) -> None:
    """Compile a lexicon, a language model and a model's tree into the decoding graph GRAPH_DIR/HCLG.fst.

    The language model is an ARPA file, plain or gzipped, or a binary FST over the ids in LANG_DIR/words.txt.
    EXP_DIR is a folder from chain-train or from Kaldi.
    """
    lang = Lang.read(lang_dir)
    experiment = Experiment.open(exp_dir, needs=("tree", "transitions"))
    experiment.check_phones(lang)
    make_graph(lang, arpa_or_g_fst, experiment.tree, experiment.transition_model, graph_dir, opts, exp_dir)

import numpy as np
import pytest

from chain.errors import DataError
from chain.graph.hclg import make_hclg
from chain.hmm.flat_tree import tied_biphone_tree
from chain.hmm.recover_tree import recover_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import PDF_CLASS, Split, Table, Tree
from chain.io.fst import read_fst, write_fst
from chain.io.stream import read_object
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology
from chain.lm.grammar import read_grammar
from chain.nnet.model import read_model
from support.decoding_graphs import ARPA, LEXICON, random_path


@pytest.fixture(scope="module")
def grammar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammar")
    (folder / "lexicon").write_text(LEXICON)
    (folder / "arpa").write_text(ARPA)
    lang = prepare_lang(folder / "lexicon", folder / "lang")
    return lang, read_grammar(folder / "arpa", lang.words)


def recovered(lang, grammar, tree, path):
    model = TransitionModel.from_tree(tree, chain_topology(lang.real_phones))
    write_fst(path, graph := make_hclg(lang, grammar, tree, model), "const")
    return recover_tree(path, model), model, graph


def test_the_recovered_tree_gives_the_same_graph(grammar, tmp_path):
    tree = tied_biphone_tree(grammar[0].phone_sets, [], min_biphone_count=0)  # each pair has its own pdfs
    found, model, graph = recovered(*grammar, tree, tmp_path / "HCLG.fst")
    assert make_hclg(*grammar, found, model) == graph
    assert found.num_pdfs == tree.num_pdfs


def test_pairs_that_the_graph_lacks_get_states_of_the_model(grammar, tmp_path):
    lang = grammar[0]
    tree = tied_biphone_tree(lang.phone_sets, [], min_biphone_count=0)
    found, model, _ = recovered(*grammar, tree, tmp_path / "HCLG.fst")
    phones = [0, *lang.real_phones]
    windows = np.array([(left, phone) for left in phones for phone in phones[1:]])
    assert (model.tuples[model.tuple_indexes(found, windows), 0] == windows[:, 1]).all()


def test_right_context_is_refused(grammar, tmp_path):
    following = (grammar[0].optional_silence,)
    tree = Tree(3, 1, Split(2, following, Table(PDF_CLASS, (0, 1)), Table(PDF_CLASS, (2, 3))))
    with pytest.raises(DataError, match="depend on more than the phone before; ask the model's publisher"):
        recovered(*grammar, tree, tmp_path / "HCLG.fst")


def test_kaldis_lookahead_graph_gives_kaldis_pdfs(kaldi, golden, tmp_path):
    plugins = "LD_LIBRARY_PATH=$(dirname $(command -v fstconvert))/../lib/fst"
    kaldi(
        f"{plugins} fstconvert --fst_type=olabel_lookahead {golden}/lattice/HCLG.fst HCLr.fst", cwd=tmp_path
    )
    tree, model = read_object(golden / "lattice/tree", Tree.read), read_model(golden / "lattice/final.mdl")
    found = recover_tree(tmp_path / "HCLr.fst", model.transition_model)
    graph, rng = read_fst(golden / "lattice/HCLG.fst"), np.random.default_rng(0)
    for _ in range(30):
        phones = model.transition_model.phone_segments(np.array(random_path(graph, rng)[0], int))[0]
        windows = np.column_stack([np.append(0, phones)[:-1], phones])
        assert all(np.array_equal(found.pdfs(windows, kind), tree.pdfs(windows, kind)) for kind in (0, 1))

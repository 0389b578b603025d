import gzip
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError
from chain.fst import fst_ops
from chain.graph.hclg import GraphOptions, make_graph, make_hclg
from chain.hmm.flat_tree import tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.stream import read_object
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology
from chain.lm.grammar import read_grammar
from support.decoding_graphs import ARPA, LEXICON, assert_same_language, path_cost

ROUNDING = 2 / 1024  # per label: each of two minimizations, in each of two graphs, rounds by up to 1/2048


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("system")
    (folder / "lexicon.txt").write_text(LEXICON)
    lang = prepare_lang(folder / "lexicon.txt", folder / "lang")
    tree = tied_biphone_tree(lang.phone_sets, [], min_biphone_count=0)
    return lang, tree, TransitionModel.from_tree(tree, chain_topology(lang.real_phones))


@pytest.fixture
def grammar_from(system, tmp_path):
    def read(data):
        (tmp_path / "lm").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_grammar(tmp_path / "lm", system[0].words)

    return read


@pytest.mark.parametrize(
    "words, phones, log10_probability",
    [
        ("a cat", "SIL EY_S K_B AE_I T_E", -0.3 - 0.2 - 0.5),
        ("two an", "T_B UW_E SIL AE_B N_E SIL", (-0.3 - 1.2) + (-0.3 - 1.1) + (-0.1 - 0.9)),
        ("to", "T_B UW_E", (-0.3 - 1.0) - 0.9),
    ],
)
def test_a_path_costs_its_grammar_silences_and_frames(system, grammar_from, words, phones, log10_probability):
    lang, tree, model = system
    graph = make_hclg(lang, grammar_from(ARPA), tree, model)
    ids = [lang.phones[phone] for phone in phones.split()]
    self_loops = model.first_ids[model.tuple_indexes(tree, np.column_stack([[0, *ids[:-1]], ids]))]
    alignment = [tid for i, loop in enumerate(self_loops) for tid in [loop + 1] + [loop] * (i % 3)]
    word_ids = lang.word_ids(words.split()).tolist()
    expected = -log10_probability * math.log(10) + (len(word_ids) + 1 + len(alignment)) * math.log(2)
    assert path_cost(graph, alignment, word_ids) == pytest.approx(expected, abs=ROUNDING * len(ids))
    assert path_cost(graph, alignment[1:], word_ids) == math.inf


def test_an_untidy_arpa_file_gives_the_same_grammar(grammar_from, caplog):
    untidy = ARPA.replace("1=8", "1 = 9").replace("2=4", "2=5").replace("-1.0 to", "-1.0 to\n-2 dog")
    untidy = untidy.replace("-0.2 a cat", "-0.2\ta cat \n-1 a dog")
    untidy = ("\ufeffStarts at the mark \\data\\\n\\1-grams:\n" + untidy).replace("\n", "\r\n")
    assert grammar_from(gzip.compress(untidy.encode())) == grammar_from(ARPA)
    assert "skipped 2 n-grams, as the lexicon lacks 1 of its 9 words, such as: dog" in caplog.text


@pytest.mark.parametrize(
    "data, message",
    [
        (LEXICON, r"has no \\data\\ line"),
        (ARPA[:-20], "lm:19: expected a finite"),
        (ARPA[:-6], "ends before"),
        (gzip.compress(ARPA.encode(), mtime=0)[:-20], "cannot be unzipped"),
        (ARPA.replace("-0.7 a", "nan a"), "lm:8: expected a finite"),
        (ARPA.replace("-0.7 a", "-0,7 a"), "lm:8: expected a finite"),
        (ARPA.replace("1=8", "1=7"), "has 8 1-grams"),
        (ARPA.replace("-0.9 </s>", ""), "no 1-gram for </s>"),
        ("\\data\\\nngram 1=3\n\\1-grams:\n-1 <s>\n-1 </s>\n-1 CAT\n\\end\\\n", "check their case"),
        (b"mmap lm format version 5\n\0\0", "KenLM's binary form"),
    ],
    ids=range(10),
)
def test_bad_arpa_files_are_refused(grammar_from, data, message):
    with pytest.raises(ChainError, match=message):
        grammar_from(data)


@pytest.mark.parametrize(
    "arcs, message",
    [
        ([(0, 1, 99, 0)], "has word 99"),
        ([(0, 0, 2, 0)], "accepts no sentence"),
        (
            [(0, 2, 2, 0), (0, 3, 2, 0), (2, 2, 3, 1), (3, 3, 3, 2), (2, 1, 4, 0), (3, 1, 5, 0)],
            "determinized",
        ),
    ],
)
def test_unusable_grammars_are_refused_and_nothing_is_written(system, tmp_path, arcs, message):
    lang, tree, model = system
    source, target, word, cost = np.array(arcs).T
    write_fst(
        tmp_path / "G.fst", Fst.from_arcs(source, target, word, word, cost, [np.inf, 0, np.inf, np.inf])
    )
    with pytest.raises(ChainError, match=f"G.fst.*{message}"):
        make_graph(lang, tmp_path / "G.fst", tree, model, tmp_path / "graph", GraphOptions())
    assert [path.name for path in tmp_path.iterdir()] == ["G.fst"]


def test_an_ambiguous_grammar_with_epsilons_adds_its_paths(system):
    lang, tree, model = system
    cat = lang.words["cat"]
    labels = [0, 0, cat, cat]
    ambiguous = Fst.from_arcs(
        [0, 0, 1, 2], [1, 2, 3, 3], labels, labels, -np.log([0.25, 0.5, 1, 1]), [np.inf] * 3 + [0]
    )
    plain = Fst.from_arcs([0], [1], cat, cat, -math.log(0.75), [np.inf, 0])
    graphs = [make_hclg(lang, grammar, tree, model) for grammar in (ambiguous, plain)]
    assert_same_language(*graphs, tolerance_per_label=ROUNDING, paths=5)


@st.composite
def cyclic_fsts(draw):
    """A ring with random chords. Input epsilons only lead forward, and no weight is negative."""
    size = draw(st.integers(2, 6))
    states, labels = st.integers(0, size - 1), st.integers(0, 2)
    pairs = [(s, (s + 1) % size) for s in range(size)] + draw(st.lists(st.tuples(states, states), max_size=4))
    arcs = [(s, t, draw(labels) or int(t <= s), draw(labels), draw(st.integers(0, 8)) / 4) for s, t in pairs]
    return Fst.from_arcs(*zip(*arcs, strict=True), [np.inf] * (size - 1) + [0.5])


@given(cyclic_fsts())
def test_reweighting_and_epsilon_removal_keep_the_language(fst):
    pushed = fst_ops.push_special(fst, delta=0.01, max_iterations=2000)
    sums = np.bincount(pushed.sources, np.exp(-pushed.arcs["weight"])) + np.exp(-pushed.final)
    assert np.ptp(np.log(sums)) <= 0.0101
    shorter = fst_ops.remove_local_epsilons(fst)
    assert shorter.num_arcs <= fst.num_arcs
    for other in (pushed, shorter, fst_ops.reverse(fst_ops.reverse(fst))):
        assert_same_language(fst, other, paths=3, tolerance_per_label=1e-5)


@pytest.mark.parametrize("name, grammar", [("lattice", "an4.arpa"), ("e2e", "G.fst")])
def test_the_language_is_that_of_kaldis_graph(golden, tmp_path, run, name, grammar):
    (tmp_path / "exp").mkdir()
    for path in (golden / name / "tree", golden / name / "0.trans_mdl", golden / "lang/phones.txt"):
        shutil.copy(path, tmp_path / "exp")
    run(
        "chain-make-graph", golden / "lang", golden / "lang" / grammar, tmp_path / "exp", tmp_path / "a graph"
    )
    graph, expected = read_fst(tmp_path / "a graph/HCLG.fst"), read_fst(golden / name / "HCLG.fst")
    assert_same_language(graph, expected, tolerance_per_label=ROUNDING)
    assert graph.num_arcs <= 1.05 * expected.num_arcs


def test_kaldi_recognises_the_same_words_with_our_graph(golden, kaldi, tmp_path):
    lang = prepare_lang(golden / "lang/lexicon.txt", tmp_path / "lang")
    tree = read_object(golden / "lattice/tree", Tree.read)
    model = read_object(golden / "lattice/0.trans_mdl", TransitionModel.read)
    make_graph(lang, golden / "lang/an4.arpa", tree, model, tmp_path, GraphOptions(remove_oov=True))
    assert lang.oov not in read_fst(tmp_path / "HCLG.fst").arcs["olabel"]
    line = (
        "nnet3-latgen-faster --frame-subsampling-factor=3 --acoustic-scale=1 --beam=15 --lattice-beam=8 "
        f"{golden}/lattice/final.mdl HCLG.fst ark:{golden}/feats/feats_cmvn.ark ark:lat ark,t:words && "
        f"lattice-align-words phones/word_boundary.int {golden}/lattice/final.mdl ark:lat ark:/dev/null"
    )
    assert "aligned 8 lattices; 0 had errors" in kaldi(line, cwd=tmp_path).stderr
    assert (tmp_path / "words").read_text() == (golden / "lattice/decode_words.int").read_text()


def test_a_triphone_gmm_gets_kaldis_graph(golden, kaldi, tmp_path):
    """Right context, several states a phone and a silence model with backward transitions."""
    lines = [
        "acc-tree-stats $G/lattice/gmm.trans_mdl ark:$G/feats/feats.ark ark:$G/lattice/gmm_ali.ark stats",
        "compile-questions $G/lang/topo.gmm $G/lang/sets.int questions",
        "sed 's/^/shared split /' $G/lang/sets.int > roots",
        "build-tree --max-leaves=150 --thresh=50 stats roots questions $G/lang/topo.gmm tree",
        "gmm-init-model tree stats $G/lang/topo.gmm gmm.mdl",
        "compile-graph --self-loop-scale=1 --read-disambig-syms=$G/lang/disambig.int tree gmm.mdl "
        "$G/lang/L_disambig.fst $G/lang/G.fst HCLG.fst",
    ]
    kaldi(" && ".join([f"G={golden}", *lines]), cwd=tmp_path)
    tree = read_object(tmp_path / "tree", Tree.read)
    model = read_object(tmp_path / "gmm.mdl", TransitionModel.read)
    assert np.array_equal(TransitionModel.from_tree(tree, model.topology).tuples, model.tuples)
    graph = make_hclg(Lang.read(golden / "lang"), read_fst(golden / "lang/G.fst"), tree, model)
    assert_same_language(graph, read_fst(tmp_path / "HCLG.fst"), tolerance_per_label=ROUNDING, paths=15)

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.decode.recover import Sources, recover_lang
from chain.errors import ChainError
from chain.fst import fst_ops
from chain.graph.hclg import GraphOptions, make_graph
from chain.graph.hmm_fst import erase_disambig
from chain.graph.lookahead import ngram_tables
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.fst_lookahead import add_word_cost, read_lookahead, read_symbols, write_grammar
from chain.io.text import SymbolTable
from chain.lang.lang import Lang
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.lang.probabilities import learn_probabilities
from chain.lm.ngram import NgramModel, Ngrams
from support.decoding_graphs import LEXICON, arcs_from, assert_same_language, make_model

ROUNDING = 2 / 1024  # as in test_hclg.py
WEIGHTED = "a 1 AH\na 0.25 EY\nan 1 AE N\nand 1 AE N D\nand 0.5 AE N\ncat 1 K AE T\nto 1 T UW\ntwo 1 T UW\n"
WITH_PAUSES = WEIGHTED.replace("a 1", "a 1 0.1 2.0 0.75").replace("cat 1", "cat 1 0.6 0.5 1.5")
WITH_PAUSES = WITH_PAUSES.replace("to 1", "to 1 0.2 1.0 1.0")


def relabelled(fst, old, new):
    return fst_ops.with_arcs(fst, olabel=[new[old.symbol(label)] for label in fst.arcs["olabel"].tolist()])


def commands(words):
    labels = [words["a"], words["cat"], words["two"]]
    return Fst.from_arcs([0, 1, 1], [1, 2, 2], labels, labels, [0, 0.5, 1], [np.inf, np.inf, 0])


@pytest.mark.parametrize("text, grammar", [(LEXICON, None), (WITH_PAUSES, None), (LEXICON, commands)])
def test_the_two_halves_compose_to_the_static_graph(tmp_path, text, grammar):
    lang, _, _ = make_model(tmp_path / "static", text, False, grammar)
    make_model(tmp_path, text, True, grammar)
    folder = tmp_path / "model/graph"
    assert (b"ngram" in (folder / "Gr.fst").read_bytes()[:20]) == (grammar is None)
    assert read_symbols(folder / "Gr.fst") == SymbolTable.read(folder / "words.txt")
    whole = fst_ops.connect(fst_ops.compose(read_fst(folder / "HCLr.fst"), read_fst(folder / "Gr.fst")))
    whole = relabelled(whole, read_symbols(folder / "Gr.fst"), lang.words)
    static = read_fst(tmp_path / "static/model/graph/HCLG.fst")
    assert_same_language(whole, static, tolerance_per_label=ROUNDING, paths=10)


def test_each_state_lists_the_labels_that_can_come_next(tmp_path):
    make_model(tmp_path, WITH_PAUSES)
    fst, firsts, intervals, final_label = read_lookahead(tmp_path / "model/graph/HCLr.fst")
    for state in range(fst.num_states):
        reached, expected = [state], set()
        for source in reached:
            expected |= {final_label} if fst.final[source] < np.inf else set()
            for _, label, _, target in arcs_from(fst, source):
                expected |= {label} - {0}
                reached += [target] if not label and target not in reached else []
        ranges = intervals[firsts[state] : firsts[state + 1]]
        assert [label for bounds in ranges for label in range(*bounds)] == sorted(expected)


@settings(deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=5), min_size=1, max_size=8), st.integers(1, 4)
)
def test_the_ngram_type_scores_as_the_model_does(tmp_path_factory, sentences, order):
    """The model lists the beginnings of the sentences and little else, so many histories lack their ends."""
    rng, names = np.random.default_rng(0), ["<s>", "a", "b", "c", "d", "</s>"]
    texts = [text for words in sentences for text in ([0, *words, 5], [*words, 5])]
    rows = [[[word] for word in range(6)]]
    rows += [[text[:n] for text in texts if len(text) >= n] for n in range(2, order + 1)]
    orders = [
        Ngrams(np.int32(part).reshape(-1, n), rng.random(len(part)), rng.random(len(part)) * (n < order))
        for n, part in enumerate(rows, 1)
    ]
    model, words = NgramModel.from_ngrams(names, orders), SymbolTable(["<eps>", "d", "b", "a", "c"])
    write_grammar(path := tmp_path_factory.mktemp("ngram") / "Gr.fst", ngram_tables(model, words), words)
    add_word_cost(path, path, 0.5)
    fst = read_fst(path)
    for sentence in [*sentences, *rng.integers(1, 5, (5, 6)).tolist()]:
        state, total = fst.start, 0.0
        for label in [*(words[names[word]] for word in sentence), None]:
            arcs = {arc[0]: arc[2:] for arc in arcs_from(fst, state)}
            while label not in arcs and (label or fst.final[state] == np.inf):
                total, state = total + arcs[0][0], arcs[0][1]
                arcs = {arc[0]: arc[2:] for arc in arcs_from(fst, state)}
            cost, state = arcs[label] if label else (fst.final[state], None)
            total += cost
        assert total == pytest.approx(model.costs([*sentence, 5]).sum() + 0.5 * len(sentence), abs=1e-4)


@pytest.mark.parametrize("name", ["HCLr.fst", "Gr.fst"])
def test_a_damaged_file_is_refused_by_name_or_read(tmp_path, name):
    make_model(tmp_path)
    path, rng = tmp_path / "model/graph" / name, np.random.default_rng(0)
    data, refused = path.read_bytes(), 0
    for trial in range(150):
        damaged = bytearray(data[: rng.integers(1, len(data))] if trial % 5 == 0 else data)
        damaged[rng.integers(len(damaged))] = rng.choice([0, 1, 127, 255])
        path.write_bytes(damaged)
        try:
            sources = Sources.open(tmp_path / "model")
            assert sources.dictionary.entries and sources.grammar.num_states
            read_lookahead(tmp_path / "model/graph/HCLr.fst")
        except ChainError as error:
            assert ".fst" in str(error)
            refused += 1
    assert refused >= 30  # those that are cut off, at least


def assert_same_lexicon(recovered, original, tolerance=ROUNDING):
    assert {entry[:2] for entry in recovered.entries()} == {entry[:2] for entry in original.entries()}
    assert recovered.words == original.words and recovered.real_phones == original.real_phones
    assert_same_language(
        recovered.lexicon_fst(), original.lexicon_fst(), tolerance_per_label=tolerance, paths=15
    )


@pytest.mark.parametrize("text", [LEXICON, WEIGHTED, WITH_PAUSES], ids=["plain", "weighted", "pauses"])
@pytest.mark.parametrize("sil_prob", [0, 0.2, 0.5])
def test_the_lexicon_is_recovered_with_its_probabilities(tmp_path, text, sil_prob):
    lang, _, _ = make_model(tmp_path, text, sil_prob=sil_prob)
    recovered = recover_lang(tmp_path / "model", tmp_path / "recovered")
    assert_same_lexicon(recovered, lang)
    assert recovered.has_pauses == lang.has_pauses
    assert recovered.silence_probability == pytest.approx(lang.silence_probability, abs=ROUNDING)


@pytest.mark.parametrize("lookahead", [True, False])
def test_a_download_without_tree_and_phones_gives_its_own_graph_again(tmp_path, run, lookahead):
    lang, _, _ = make_model(tmp_path, LEXICON + "<unk> SPN\n", lookahead)
    make_model(tmp_path / "static", lookahead=False)
    for name in ("tree", "graph/phones.txt"):
        (tmp_path / "model" / name).unlink()
    run("chain-prepare-lang", tmp_path / "model", tmp_path / "own")
    assert "cat P5 P1 P7" in (tmp_path / "own/lexicon.txt").read_text().splitlines()
    run("chain-make-graph", tmp_path / "own", tmp_path / "own/G.fst", tmp_path / "model", tmp_path / "again")
    assert Lang.read(tmp_path / "own").words == lang.words
    graphs = (read_fst(tmp_path / name / "HCLG.fst") for name in ("again", "static/model/graph"))
    assert_same_language(*graphs, tolerance_per_label=2 * ROUNDING, paths=10)


@pytest.mark.parametrize("name", ["Gr.fst", "phones/word_boundary.int"])
def test_a_partial_download_is_refused_by_name(tmp_path, name):
    make_model(tmp_path)
    for lost in ("phones.txt", name):
        (tmp_path / "model/graph" / lost).unlink()
    with pytest.raises(ChainError, match=f"lacks {name}"):
        recover_lang(tmp_path / "model", tmp_path / "own")
    assert not (tmp_path / "own").exists()


def test_the_lexicon_is_recovered_from_kaldis_static_graph(golden, tmp_path):
    (tmp_path / "graph").mkdir()
    shutil.copy(golden / "lattice/final.mdl", tmp_path)
    for name in ("lattice/HCLG.fst", "lang/words.txt", "lang/phones.txt"):
        shutil.copy(golden / name, tmp_path / "graph")
    original = prepare_lang(golden / "lang/lexicon.txt", tmp_path / "original")
    heard = set(map(original.words.symbol, read_fst(golden / "lattice/HCLG.fst").arcs["olabel"].tolist()))
    found = {entry[:2] for entry in recover_lang(tmp_path, tmp_path / "own").entries() if entry.word in heard}
    assert found == {entry[:2] for entry in original.entries() if entry.word in heard} and len(found) > 100


@pytest.fixture
def with_openfst(kaldi):
    """Runs Kaldi's programs where they find OpenFst's look-ahead and n-gram types."""
    plugins = Path(os.environ["KALDI_BIN"]).parent / "lib/fst"
    if not (plugins / "olabel_lookahead-fst.so").exists():
        pytest.skip("this OpenFst has no look-ahead types")
    return lambda line, cwd: kaldi(f"export LD_LIBRARY_PATH={plugins}; {line}", cwd=cwd)


def test_openfst_composes_our_files(tmp_path, with_openfst):
    make_model(tmp_path, WITH_PAUSES)
    folder = tmp_path / "model/graph"
    with_openfst("fstcompose HCLr.fst Gr.fst whole", folder)
    whole = fst_ops.connect(fst_ops.compose(read_fst(folder / "HCLr.fst"), read_fst(folder / "Gr.fst")))
    assert_same_language(read_fst(folder / "whole"), whole, tolerance_per_label=ROUNDING, paths=10)


@pytest.mark.parametrize("text, loop_scale", [(WEIGHTED, 0.1), (WITH_PAUSES, 1)], ids=["weighted", "pauses"])
def test_the_lexicon_is_recovered_from_kaldis_look_ahead_graph(tmp_path, with_openfst, text, loop_scale):
    lang, _, model = make_model(tmp_path, text, lookahead=False, sil_prob=0.3)
    folder = tmp_path / "model/graph"
    lines = [
        "fstdeterminizestar ../../lang/L_disambig.fst | fstcomposecontext --context-size=2 "
        "--central-position=1 --read-disambig-syms=phones/disambig.int windows | fstarcsort > CL",
        "make-h-transducer --disambig-syms-out=disambig_tid.int windows ../tree ../final.mdl > H",
        "fstcompose H CL | fstdeterminizestar | add-self-loops --disambig-syms=disambig_tid.int "
        f"--self-loop-scale={loop_scale} ../final.mdl | fstarcsort --sort_type=olabel | "
        "fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=relabel > HCLr.fst",
        "fstrelabel --relabel_ipairs=relabel G.fst | fstarcsort | fstconvert --fst_type=const > Gr.fst",
        "mv HCLG.fst static",
    ]
    with_openfst(" && ".join(lines), folder)
    assert_same_lexicon(recover_lang(tmp_path / "model", tmp_path / "own"), lang)
    assert math.isclose(
        Lang.read(tmp_path / "own").silence_probability, lang.silence_probability, abs_tol=ROUNDING
    )
    if loop_scale == 1:
        hcl = erase_disambig(read_lookahead(folder / "HCLr.fst").fst, model)
        whole = fst_ops.connect(fst_ops.compose(hcl, read_fst(folder / "Gr.fst")))
        assert_same_language(whole, read_fst(folder / "static"), tolerance_per_label=ROUNDING, paths=10)


@pytest.mark.parametrize("name", ["G.fst", "Gr.fst"])
def test_the_grammar_of_another_graph_is_read_by_spelling(tmp_path, name):
    lang, tree, model = make_model(tmp_path)
    for out, path in (("first", tmp_path / "lm.arpa"), ("second", tmp_path / "model/graph" / name)):
        make_graph(lang, path, tree, model, tmp_path / out, GraphOptions())
    graphs = (read_fst(tmp_path / out / "HCLG.fst") for out in ("first", "second"))
    assert_same_language(*graphs, tolerance_per_label=ROUNDING, paths=10)


def test_a_recovered_lexicon_can_be_edited_for_the_same_model(tmp_path):
    make_model(tmp_path)
    (tmp_path / "model/graph/phones.txt").unlink()
    own = recover_lang(tmp_path / "model", tmp_path / "own").directory
    with pytest.raises(ChainError, match="would be lost"):
        prepare_lang(own / "lexicon.txt", own)
    edited = prepare_lang(
        own / "lexicon.txt", tmp_path / "edited", LangOptions(phone_symbol_table=own / "phones.txt")
    )
    Sources.open(tmp_path / "model").experiment.check_phones(edited)
    assert edited.entries() == Lang.read(own).entries()


def test_a_lexicon_whose_first_arcs_are_swapped(tmp_path):
    """As some versions of Kaldi write it: initial silence leads to the state that should follow a word."""
    lang, tree, model = make_model(tmp_path, WITH_PAUSES)
    expected = recover_lang(tmp_path / "model", tmp_path / "expected").directory
    for name in ("L.fst", "L_disambig.fst"):
        fst = read_fst(lang.directory / name)
        fst.arcs["ilabel"][:2] = fst.arcs["ilabel"][[1, 0]]
        write_fst(lang.directory / name, fst)
    swapped = Lang.read(lang.directory)
    assert swapped.silence_probability == 0.2
    make_graph(
        swapped, tmp_path / "lm.arpa", tree, model, tmp_path / "model/graph", GraphOptions(lookahead=True)
    )
    recover_lang(tmp_path / "model", tmp_path / "own")
    assert (tmp_path / "own/lexicon.txt").read_text() == (expected / "lexicon.txt").read_text()


def test_a_graph_of_the_other_kind_replaces_only_our_own_files(tmp_path):
    lang, tree, model = make_model(tmp_path, lookahead=False)
    folder = tmp_path / "model/graph"
    (folder / "phones/mine.txt").write_text("by hand\n")
    make_graph(lang, tmp_path / "lm.arpa", tree, model, folder, GraphOptions(lookahead=True))
    assert not (folder / "HCLG.fst").exists() and (folder / "phones/mine.txt").exists()
    (folder / "words.txt").write_text("by hand\n")
    with pytest.raises(ChainError, match=r"words\.txt: would be lost"):
        make_graph(lang, tmp_path / "lm.arpa", tree, model, folder, GraphOptions())
    assert (folder / "words.txt").read_text() == "by hand\n"


def test_learnt_probabilities_come_back_from_a_static_graph(tmp_path):
    lang, tree, model = make_model(tmp_path, lookahead=False)
    word, folder = lang.words["a"], tmp_path / "model/graph"
    said = (word, lang.pronunciations[word][0].phones)
    learn_probabilities(lang, [[said, said, (0, (lang.optional_silence,)), said]], tmp_path)
    make_graph(lang, tmp_path / "lm.arpa", tree, model, folder, GraphOptions(), tmp_path)
    own = recover_lang(tmp_path / "model", tmp_path / "own")
    assert own.has_pauses
    make_graph(own, tmp_path / "lm.arpa", tree, model, tmp_path / "again", GraphOptions())
    graphs = (read_fst(path / "HCLG.fst") for path in (folder, tmp_path / "again"))
    assert_same_language(*graphs, tolerance_per_label=ROUNDING, paths=10)

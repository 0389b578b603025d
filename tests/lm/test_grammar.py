import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import DataError
from chain.io.fst import Fst, read_fst
from chain.io.text import SymbolTable
from chain.lm.arpa import write_arpa
from chain.lm.files import read_model
from chain.lm.grammar import compile_grammar, for_lexicon, grammar_model, read_grammar
from support.decoding_graphs import assert_same_language
from support.ngrams import (
    SYMBOLS,
    WORDS,
    arpa_text,
    listed,
    model_of,
    random_ngrams,
    random_sentences,
    sentence_costs,
)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_costs_are_those_of_arpa2fst(kaldi, tmp_path, order):
    (tmp_path / "lm").write_text(arpa_text(random_ngrams(order, order), order))
    words = SymbolTable(word for word in SYMBOLS if word != "d")
    words.write(tmp_path / "words.txt")
    kaldi(
        "arpa2fst --disambig-symbol=#0 --read-symbol-table=words.txt lm - | fstconnect > G.fst", cwd=tmp_path
    )
    ours, theirs = read_grammar(tmp_path / "lm", words), read_fst(tmp_path / "G.fst")
    assert ours.num_arcs <= theirs.num_arcs
    for grammar in (ours, theirs):
        grammar.arcs["ilabel"][grammar.arcs["ilabel"] == words["#0"]] = 0
    assert_same_language(ours, theirs, tolerance_per_label=1e-5)


@pytest.mark.parametrize(
    "in_model, in_lexicon", [("<UNK>", "<unk>"), ("<unk>", "<UNK>"), ("<unk>", "[unk]"), ("<unk>", "!OOV")]
)
def test_the_unknown_word_is_one_word_however_it_is_spelled(tmp_path, caplog, in_model, in_lexicon):
    text = arpa_text(random_ngrams(0, 3), 3)
    (tmp_path / "same").write_text(text.replace("<unk>", in_lexicon))
    (tmp_path / "other").write_text(text.replace("<unk>", in_model))
    words = SymbolTable(["<eps>", in_lexicon, *WORDS[:-1], "#0"])
    grammar = read_grammar(tmp_path / "other", words, oov=1)
    assert grammar == read_grammar(tmp_path / "same", words, oov=1)
    assert 1 in grammar.arcs["olabel"]
    assert not caplog.text


def assert_same_sentence_costs(model, ngrams):
    for sentence in random_sentences(0):
        cost = model.costs(model.ids([*sentence, "</s>"])).sum()
        assert cost == pytest.approx(sum(sentence_costs(ngrams, sentence)), abs=1e-4)


@given(st.integers(0, 999), st.integers(1, 5))
def test_a_grammar_gives_its_model_back(seed, order):
    model = model_of(random_ngrams(seed, order))
    model.set_backoffs()
    found = grammar_model(compile_grammar(for_lexicon(model, SYMBOLS), SYMBOLS), SYMBOLS)
    assert_same_sentence_costs(found, listed(model))


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_kaldis_grammar_gives_its_model_back(kaldi, tmp_path, order):
    model = model_of(random_ngrams(order, order))
    model.set_backoffs()
    write_arpa(tmp_path / "lm", model)
    SYMBOLS.write(tmp_path / "words.txt")
    kaldi("arpa2fst --disambig-symbol=#0 --read-symbol-table=words.txt lm G.fst", cwd=tmp_path)
    assert_same_sentence_costs(read_model(tmp_path / "G.fst", SYMBOLS), listed(model))


@pytest.mark.parametrize(
    "arcs",
    [
        [(0, 1, 2), (1, 2, 3)],
        [(0, 0, 2), (0, 1, 2), (1, 0, 0), (2, 0, 0)],
        [(0, 1, 2), (0, 2, 3), (1, 1, 3), (1, 0, 0), (2, 0, 0)],
    ],
    ids=["no back-off", "ambiguous", "a history that is not the last words"],
)
def test_other_grammars_have_no_model(arcs):
    source, target, word = zip(*arcs, strict=True)
    with pytest.raises(DataError, match="not a back-off n-gram model"):
        grammar_model(Fst.from_arcs(source, target, word, word, 1, [0, 0, 0]), SYMBOLS)

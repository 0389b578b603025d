import pytest

from chain.io.fst import read_fst
from chain.io.text import SymbolTable
from chain.lm.grammar import read_grammar
from support.decoding_graphs import assert_same_language
from support.ngrams import SYMBOLS, WORDS, arpa_text, random_ngrams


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

import math

import numpy as np
import pytest

from chain.decode.add_words import AddWordsOptions, add_words
from chain.decode.recover import Sources
from chain.errors import ChainError
from chain.g2p.model import G2p
from chain.io.fst import Fst
from chain.io.fst_lookahead import add_word_cost
from chain.io.text import SymbolTable
from chain.lm import new_words
from chain.lm.const_arpa import read_const_arpa, write_const_arpa
from chain.lm.grammar import grammar_model
from support.decoding_graphs import make_model

LEXICON = "a AE\nan AE N\nand AE N D\ncat K AE T\nto T UW\ntwo T UW\n"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pronunciations(folder):
    return {" ".join([entry.word, *entry.phones]) for entry in Sources.open(folder).dictionary.entries}


def language_model(folder):
    sources = Sources.open(folder)
    return grammar_model(sources.grammar, sources.words)


def cost(model, sentence):
    return model.costs(model.ids([*sentence.split(), "</s>"])).sum()


def assert_same_costs(model, wanted):
    for sentence in ("a cat", "tan", "a tan cat"):
        assert cost(model, sentence) == pytest.approx(cost(wanted, sentence))


@pytest.fixture
def add(tmp_path):
    def run(lines, **options):
        (tmp_path / "new.txt").write_bytes(lines.encode())
        return add_words(
            tmp_path / "model", tmp_path / "new.txt", tmp_path / "out", AddWordsOptions(**options)
        )

    return run


@pytest.mark.parametrize("lookahead", [True, False])
def test_words_are_added_and_all_else_is_kept(tmp_path, run, lookahead):
    make_model(tmp_path, LEXICON, lookahead)
    source, out = tmp_path / "model", tmp_path / "out"
    (source / "tree").unlink()
    (source / "README").write_text("the licence\n")
    (tmp_path / "extractor").mkdir()
    (tmp_path / "extractor/final.ie").write_text("behind a link\n")
    (source / "ivector").symlink_to(tmp_path / "extractor")
    (source / "up").symlink_to(tmp_path)
    before = contents(source)
    (tmp_path / "new.txt").write_bytes("\ufeffTan\r\n\r\nC++\tK UW\r\nto(2) T AE\r\n".encode())
    guesses = run(
        "chain-add-words", "--word-prob=0.01", source, tmp_path / "new.txt", out
    ).stdout.splitlines()
    assert guesses[0] == "tan T AE N"
    assert pronunciations(out) == pronunciations(source) | {*guesses, "c++ K UW", "to T AE"}
    model = language_model(out)
    wanted = new_words.add_words(language_model(source), dict.fromkeys(["tan", "c++", "to"], 0.01))
    assert_same_costs(model, wanted)
    after = contents(out)
    assert after["ivector/final.ie"] == b"behind a link\n" and not (out / "up").exists()
    assert contents(source) == before and all(after[name] == before[name] for name in ("README", "final.mdl"))
    assert ("graph/HCLG.fst" in after, "graph/HCLr.fst" in after) == (not lookahead, lookahead)


def test_sentences_become_likelier_in_both_language_models(tmp_path, add):
    make_model(tmp_path, LEXICON)
    sources, old = Sources.open(tmp_path / "model"), language_model(tmp_path / "model")
    (tmp_path / "model/rescore").mkdir()
    write_const_arpa(tmp_path / "model/rescore/G.carpa", old, sources.words)
    (tmp_path / "text.txt").write_text("Two to a cat.\nAn ant and two.\n" * 10)
    assert {entry.word for entry in add("", text=tmp_path / "text.txt")} == {"ant"}
    words = SymbolTable.read(tmp_path / "out/graph/words.txt")
    for new in (language_model(tmp_path / "out"), read_const_arpa(tmp_path / "out/rescore/G.carpa", words)):
        assert cost(new, "two to a cat") < cost(old, "two to a cat") - 3
        assert cost(new, "an ant and two") < 6  # half the weight, at each of five steps


def test_an_exports_penalty_stays_in_the_graph_and_out_of_the_model(tmp_path, add):
    make_model(tmp_path, LEXICON)
    wanted = new_words.add_words(language_model(tmp_path / "model"), {"tan": 0.01})
    add_word_cost(path := tmp_path / "model/graph/Gr.fst", path, 1.0)
    (tmp_path / "model/graph/word_ins_penalty").write_text("--word-ins-penalty=1.0\n")
    add("tan T AE N\n", word_prob=0.01)
    assert_same_costs(language_model(tmp_path / "out"), wanted)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds no words"),
        ("cat\ntan T EY N\n", "new.txt:2: 'EY' is no phone of the model"),
        ("tan t ae1 n\n", "new.txt:1: 't' is no phone of the model"),
        ("tact T\n", "new.txt:1: 'T' may be a word or a phone"),
        ("#0 T\n", "cannot be a word"),
        ("кот\n", "how to say кот"),
    ],
)
def test_bad_words_are_refused_and_nothing_is_written(tmp_path, add, text, message):
    make_model(tmp_path, LEXICON)
    with pytest.raises(ChainError, match=message):
        add(text)
    assert not (tmp_path / "out").exists()


def test_a_name_of_several_words_adds_each(tmp_path, add):
    make_model(tmp_path, LEXICON)
    guessed = add("Dan Cant\ntact, tan\ntata(1)\xa0T\n\xa0\n")
    assert {entry.word for entry in guessed} == {"dan", "cant", "tact", "tan"}
    assert {"dan D AE N", "tata T"} <= pronunciations(tmp_path / "out")


def test_a_phone_may_be_given_in_another_unicode_form(tmp_path, add):
    make_model(tmp_path, LEXICON + "dan D \xc3\n")
    add("tan T A\u0303\n")
    assert "tan T \xc3" in pronunciations(tmp_path / "out")


def test_a_second_guess_keeps_its_odds_and_a_doubtful_one_goes(tmp_path, add, monkeypatch):
    odds = {"tan": {("T", "AE", "N"): 2.0, ("T", "UW", "N"): 0.5}, "dan": {("D", "AE", "N"): 1, ("N",): 0.01}}
    monkeypatch.setattr(G2p, "guesses", lambda _, word: odds[word])
    make_model(tmp_path, LEXICON)
    add("tan\ndan\n")
    entries = Sources.open(tmp_path / "out").dictionary.entries
    found = {" ".join([e.word, *e.phones]): e.probability for e in entries if e.word in odds}
    assert found == pytest.approx({"dan D AE N": 1, "tan T AE N": 1, "tan T UW N": 0.25}, abs=1e-3)


def test_the_source_is_never_the_output(tmp_path):
    make_model(tmp_path, LEXICON)
    for out in (tmp_path / "model", tmp_path / "model/new", tmp_path):
        with pytest.raises(ChainError, match="name a folder beside it"):
            add_words(tmp_path / "model", tmp_path / "lexicon.txt", out, AddWordsOptions())


@pytest.mark.parametrize("others, expected", [(0, [1e-3, 1e-3]), (38, [1e-3, 5e-4]), (300, [1e-3, 1e-4])])
def test_a_short_word_and_a_short_list_get_more_probability(tmp_path, others, expected):
    rare = [f"x{number}" for number in range(50)]
    make_model(tmp_path, LEXICON + "".join(f"{word} K AE T AE N\n" for word in rare), grammar=unigrams)
    more = "".join(f"k{'a' * number} K AE T AE N\n" for number in range(others))
    (tmp_path / "new.txt").write_text("ah AE\nattack AE T AE K T\n" + more)
    add_words(tmp_path / "model", tmp_path / "new.txt", tmp_path / "out", AddWordsOptions())
    model = language_model(tmp_path / "out")
    assert np.exp(-model.trie.cost[1 + model.ids(["ah", "attack"])]) == pytest.approx(expected, rel=1e-4)


def unigrams(words):
    """Nearly all of the probability is that of `a` and the end."""
    labels = [id for word, id in words.items() if word[0] in "ax"]
    costs = [math.log(2 if label == words["a"] else 1e6) for label in labels]
    return Fst.from_arcs([0] * len(labels), 0, labels, labels, costs, [math.log(2)])

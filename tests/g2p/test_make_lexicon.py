from pathlib import Path

import pytest

from chain.cli.chain_make_lexicon import main
from chain.lang.lexicon import read_lexicon


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def made(transcripts, text, *options):
    Path("data/text").write_text(transcripts)
    Path("book").write_text(text)
    assert main([*options, "data", "book", "lexicon"]) == 0
    return Path("lexicon").read_text().splitlines()


def test_letters_are_the_phones_and_the_transcripts_spelling_is_kept(capsys):
    lines = made("u1 L'ÉTÉ DEUX [NOISE]\n", "L\u2019été: 2 tèd, kiwi, 5%.", "--language=fr")
    assert lines == ["DEUX d e u x", "L'ÉTÉ l é t é", "TÈD t e d"]
    assert [" ".join([entry.word, *entry.phones]) for entry in read_lexicon(Path("lexicon"))] == lines
    log = capsys.readouterr().err
    assert "Left out 1 words with letters whose sound is not known, such as: KIWI" in log
    assert "such as: 5%" in log


def test_known_words_are_looked_up_in_any_case_and_the_rest_are_guessed(capsys):
    Path("known").write_text("CAT K AE T\nTAB T AE B\nBAT B AE T\nA AH\nA(2) EY\n[NOISE] NSN\n")
    lines = made("u1 a cat [noise]\n", "A cab!", "--lexicon=known")
    assert lines == ["[noise] NSN", "a AH", "a EY", "cab K AE B", "cat K AE T"]
    assert "Guessed 1, of which the commonest are: cab (K AE B)" in capsys.readouterr().err


def test_probabilities_are_kept():
    Path("known").write_text("a 1.0 AH\na 0.25 EY\n")
    assert made("u1 a\n", "a", "--lexicon=known") == ["a 1.0 AH", "a 0.25 EY"]


def test_raw_transcripts_are_named(capsys):
    assert made("u1 no, no\n", "no") == ["no n o"]
    assert "would be trained as the unknown word, such as: no,;" in capsys.readouterr().err


def test_an_edited_lexicon_is_not_replaced():
    made("u1 no\n", "on")
    made("u1 no\n", "noon")
    Path("lexicon").write_text("no N OW\n")
    assert main(["data", "lexicon"]) == 255
    assert Path("lexicon").read_text() == "no N OW\n"

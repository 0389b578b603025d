import gzip
import re
from pathlib import Path

import pytest

from chain.cli.chain_make_lm import main
from chain.lm.arpa import read_arpa
from chain.lm.estimate import estimate
from support.ngrams import assert_same_ngrams, listed


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "train/text": "u1 CALL HOME\nu2 CALL THE OFFICE\n",
        "dev/text": "u3 CALL THE OFFICE\nu4 CALL HOME NOW\n",
        "book": "The 2 cats came home. They cost $5!\n",
        "lexicon": "call K AO L\nhome HH OW M\ndog D AO G\n[unk] SPN\n",
        "other": "zwei TS V AY\n",
        "empty": "...\n",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def test_texts_are_normalised_to_the_transcripts_spelling_and_pooled():
    assert main(["--language=en", "train", "book", "lm.gz"]) == 0
    sentences = ["CALL HOME", "CALL THE OFFICE", "THE TWO CATS CAME HOME", "THEY COST <unk>"]
    assert_same_ngrams(listed(read_arpa("lm.gz")), listed(estimate(map(str.split, sentences))))
    assert gzip.decompress(Path("lm.gz").read_bytes()).startswith(b"\\data\\\n")


def test_a_lexicon_gives_the_words(capsys):
    assert main(["--lexicon=lexicon", "--order=2", "train", "lm"]) == 0
    assert set(read_arpa("lm").words) == {"<s>", "</s>", "[unk]", "call", "home", "dog"}
    assert "train: 5 words, of which the lexicon lacks 2" in capsys.readouterr().err


def test_dev_weighs_the_texts_and_adds_nothing(capsys):
    assert main(["--dev=dev", "--max-ngrams=20", "train", "book", "lm"]) == 0
    model, log = read_arpa("lm"), capsys.readouterr().err
    assert "NOW" not in model.words
    assert len(model.words) < model.num_ngrams <= 20
    assert float(re.search("train has the weight (.*)", log)[1]) > 0.7
    assert "16.67% of unknown words" in log


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train book", "book: would be lost"),
        ("train empty lm", "empty: holds no words"),
        (". lm", "has no file named text"),
        ("--dev=train train book lm", "is also one of the texts"),
        ("--lexicon=other book lm", "other has only 0 of its 8 words"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(capsys, arguments, message):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert main(arguments.split()) == 255
    assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

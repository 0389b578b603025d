import bz2
import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from chain.errors import FormatError
from chain.io.text import SymbolTable
from chain.lm import arpa
from chain.lm.arpa import read_arpa, write_arpa
from chain.lm.grammar import for_lexicon
from support.decoding_graphs import ARPA
from support.ngrams import (
    arpa_text,
    assert_same_ngrams,
    listed,
    random_ngrams,
    random_sentences,
    sentence_costs,
)


@pytest.fixture
def read(tmp_path):
    def read_data(data):
        (tmp_path / "lm").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_arpa(tmp_path / "lm")

    return read_data


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from(["", ".gz", ".xz", ".bz2"]))
def test_a_model_scores_by_the_back_off_rule_and_is_written_as_read(read, tmp_path, seed, order, suffix):
    ngrams = random_ngrams(seed, order)
    model, sentences = read(arpa_text(ngrams, order)), random_sentences(seed)
    costs = model.costs(model.ids(word for sentence in sentences for word in [*sentence, "</s>"]))
    assert_allclose(costs, [cost for words in sentences for cost in sentence_costs(ngrams, words)], atol=1e-5)
    write_arpa(tmp_path / f"copy{suffix}", model)
    assert_same_ngrams(listed(read_arpa(tmp_path / f"copy{suffix}")), ngrams)


@given(st.floats(-98, 9), st.sampled_from(["{!r}", "{:.3f}", "{:+E}", "{:.25g}"]))
def test_numbers_are_read_as_python_reads_them(read, value, form):
    text = form.format(value)
    assert listed(read(ARPA.replace("-0.7 a", f"{text} a")))["a",][0] == pytest.approx(float(text), 2e-7)


@pytest.mark.parametrize(
    "data",
    [
        *(pack(ARPA.encode()) for pack in (gzip.compress, lzma.compress, bz2.compress)),
        "\ufeff" + ARPA.replace("\n", " \r\n").rstrip(),
        ARPA.replace("\n", "\r").replace(" ", "\t "),
        ARPA.replace("-99", "-inf"),
        ARPA.replace("<s>", "<S>").replace("</s>", "</S>"),
        b"Mod\xe8le\nBeginning of data mark: \\data\\\n\\1-grams:\n" + ARPA.encode(),
        ARPA.replace("ngram 2=4", "ngram  2=     6").replace(
            "-0.2 a cat", "-1 <s> <s>\n-1 </s> <s>\n-.2 a cat 0"
        ),
        ARPA.replace("-0.9 </s>", "-0.9 </s> -2.5"),
        ARPA.replace("2=4", "2=4\nngram 3=0"),
        ARPA.replace(" ", "\xa0").replace("\n", "\xa0\n"),
        ARPA.replace("cat", "\x1b[1;31mcat\x1b[0m", 1),
    ],
    ids=range(13),
)
def test_the_habits_of_toolkits_and_editors_change_nothing(read, caplog, monkeypatch, data):
    expected = listed(read(ARPA))
    monkeypatch.setattr(arpa, "_BLOCK_BYTES", 20)
    assert_same_ngrams(listed(read(data)), expected)
    assert not caplog.text


def test_a_word_may_be_a_control_character(read):
    assert listed(read(ARPA.replace("cat", "\v")))["a", "\v"][0] == pytest.approx(-0.2)


def test_repeated_and_stray_ngrams_are_counted(read, caplog):
    text = ARPA.replace("2=4", "2=6\nngram 3=1").replace("-0.2 a cat", "-3 a cat\n-0.2 a cat\n-1 a dog")
    found = listed(read(text.replace("\\end", "\\3-grams:\n-1 to to to\n\\end")))
    assert_same_ngrams(found, listed(read(ARPA)))
    assert "skipped 3 n-grams" in caplog.text


@pytest.mark.parametrize(
    "data, message",
    [
        (b"Trie Language Model\3\xff", "Sphinx's binary form"),
        (b"\x11\0\0\0Darpa Trigram LM\0\xff", "Sphinx's binary form"),
        (b"SRILM_BINARY_NGRAM_002\n", "SRILM's binary form"),
        ("iARPA\n\n" + ARPA, "IRSTLM"),
        (ARPA.encode("utf-16"), "save the file as UTF-8"),
        (ARPA.replace("cat", "çat").encode("latin-1"), "lm:11: is not UTF-8"),
        (ARPA.replace("-0.7 a", "inf a"), "lm:8: expected a finite"),
        (ARPA.replace("-0.7 a", "-1e a"), "lm:8: expected a finite"),
        (ARPA.replace("a -0.2", "a -0.2 1"), "lm:8: expected a finite"),
        (ARPA.replace("2=4", "2=4\nngram 3=1"), "has no .3-grams"),
        (ARPA.replace("ngram 2", "ngram 3"), "lm:3: expected 'ngram 2=COUNT'"),
        (lzma.compress(ARPA.encode())[:-3], "cannot be unzipped"),
    ],
    ids=range(12),
)
def test_other_files_are_refused_by_name(read, data, message):
    with pytest.raises(FormatError, match=message):
        read(data)


def test_a_no_break_space_inside_a_word_stays(read):
    joined = listed(read(ARPA.replace("cat", "10\xa0000").replace("-0.2 a", "-0.2\xa0a")))
    assert joined["a", "10\xa0000"] == listed(read(ARPA))["a", "cat"]


def test_a_nul_byte_is_refused(read):
    with pytest.raises(FormatError, match=r"lm:\d+: is not UTF-8 text: it holds a NUL byte"):
        read(ARPA.replace("cat", "cat\0", 1))


def test_words_take_the_unicode_form_of_the_lexicon(read, caplog):
    model, words = read(ARPA.replace("cat", "cafe\u0301")), listed(read(ARPA.replace("cat", "caf\xe9")))
    table = SymbolTable(word for word, *longer in words if not longer)
    assert_same_ngrams(listed(for_lexicon(model, table)), words)
    assert not caplog.text

# ruff: noqa: E501, RUF001
import logging
import textwrap
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.errors import OptionError
from chain.text.normalize import Normalizer
from chain.text.sentences import read_sentences


@pytest.mark.parametrize(
    "language, text, words",
    [
        ("en", "“Don’t—Mr. O'Neil,” _she_ said; 'well-known' ﬁ\xadne.", "don't mister o'neil she said well known fine"),
        ("en", "In 1984, the 3rd of 12,000: 3.140", "in nineteen eighty four the third of twelve thousand three point one four zero"),
        ("es-MX", "¿Marque 1 o 21? 1.000 3,5 2ª", "marque uno o veintiuno mil tres coma cinco segunda"),
        ("fr", "L’été\xa0: 71, 10\xa0000, 1re, 2,05", "l'été soixante et onze dix mille première deux virgule zéro cinq"),
        ("de", "STRAẞE 21", "straße einundzwanzig"),
        ("tr", "IŞIK İyi", "ışık iyi"),
        ("ca", "Col·lecció", "col·lecció"),
        ("hi", "हिन्दी है। २१", "हिन्दी है इक्कीस"),
        ("fa", "\u200fمی\u200cخواهم،", "می\u200cخواهم"),
        ("he", 'צה"ל', "צה״ל"),
        ("zh", "我有12个ｉPhone。", "我 有 十 二 个 iphone"),
        ("th", "น้ำดี", "น้ ำ ดี"),
        (None, "<s> 안녕 ʻŌlelo </s>", "안녕 ʻōlelo"),
    ],
)  # fmt: skip
def test_text_becomes_the_words_that_are_said(language, text, words):
    normalizer = Normalizer(language)
    assert normalizer.words(text) == words.split()
    assert normalizer.words(unicodedata.normalize("NFD", text)) == words.split()
    assert not normalizer.unsaid


def test_what_cannot_be_said_is_kept_whole_and_shown(caplog):
    caplog.set_level(logging.INFO)
    normalizer = Normalizer("en")
    words = normalizer.words("At 3:45 pay $5 & [door slams]go to vosk.org, 007 or 555-1234 & -5 * 2.")
    unsaid = ["3:45", "$5", "&", "[door_slams]", "vosk.org", "007", "555-1234", "&", "-5", "*"]
    assert [word for word in words if not normalizer.can_say(word)] == unsaid
    normalizer.report("notes.txt")
    assert "notes.txt: cannot say 10 symbols, numbers and notes, such as: & 3:45" in caplog.text
    assert "2 as 'two'" in caplog.text


@pytest.mark.parametrize(
    "language, remedy", [(None, "give --language"), ("eu", "no rules say numbers in eu")]
)
def test_numbers_are_not_guessed_without_rules(caplog, language, remedy):
    normalizer = Normalizer(language)
    assert normalizer.words("3 etxe") == ["3", "etxe"]
    normalizer.report("text")
    assert remedy in caplog.text


def test_a_language_is_a_code():
    with pytest.raises(OptionError, match="such as en"):
        Normalizer("Spanish")


def test_words_take_the_spelling_of_a_vocabulary():
    normalizer = Normalizer(
        "en", ["A", "A.", "X-RAY", "BOYS'", "BOYS", "TWO", "[NOISE]", "R2D2", "喜欢", "<s>"]
    )
    words = normalizer.words("<s> A. BOYS' 'boys' x-ray, a tin-can [noise] 2 r2d2 我喜欢")
    assert " ".join(words) == "A. BOYS' BOYS X-RAY A TIN CAN [NOISE] TWO R2D2 我 喜欢"
    assert not normalizer.unsaid


@settings(max_examples=300)
@given(st.text("aIİé\u0301ß1０²'’-.,:[]<>/s*$ \xa0\u200c我ำ", max_size=12) | st.text(max_size=8))
def test_normalising_twice_changes_nothing(text):
    words = Normalizer().words(text)
    assert Normalizer().words(" ".join(words)) == words
    assert all(word.split() == [word] for word in words)


PROSE = [
    "It was late when Mr. Hale and J. Smith came back over the hill to the farm.",
    '"Is anyone there?" asked the older of the two men, who was very tired.',
    "Nobody came to the door, and so they went round to the barn and slept there.",
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(PROSE * 3),
        " ".join(PROSE * 3),
        textwrap.fill(" ".join(PROSE * 3), 60),
        "\n\n".join([textwrap.fill(" ".join(PROSE), 50)] * 3).replace("\n", "\r\n"),
        "\n".join(" ".join(Normalizer().words(line)) for line in PROSE * 3),
    ],
    ids=["a line each", "one line", "wrapped", "paragraphs", "normalised"],
)
def test_sentences_are_found_however_the_lines_run(tmp_path, text):
    (tmp_path / "book").write_bytes(text.encode())
    expected = [Normalizer().words(line) for line in PROSE * 3]
    assert list(read_sentences(tmp_path / "book", Normalizer())) == expected


def test_a_data_folder_gives_its_transcripts_whole(tmp_path):
    (tmp_path / "text").write_text("u1 Stop. Go!\nu2\n")
    (tmp_path / "wav.scp").touch()
    for source in (tmp_path, tmp_path / "text"):
        assert list(read_sentences(source, Normalizer())) == [["stop", "go"]]

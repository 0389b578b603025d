# ruff: noqa: RUF001  (IPA)
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError
from chain.io.fst import read_fst
from chain.lang.lang import Lang
from chain.lang.lexicon import Entry
from chain.lang.lexicon_fst import disambiguate
from chain.lang.prepare_lang import LangOptions, prepare_lang
from support.decoding_graphs import LEXICON, assert_same_language, path_cost


@pytest.fixture
def prepare(tmp_path):
    def make(text, name="lang", **options):
        (tmp_path / "lexicon.txt").write_bytes(text.encode())
        prepare_lang(tmp_path / "lexicon.txt", tmp_path / name, LangOptions(**options))
        return Lang.read(tmp_path / name)

    return make


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spelled(lang, word):
    return [" ".join(map(lang.phones.symbol, p.phones)) for p in lang.pronunciations[lang.words[word]]]


def test_silence_and_an_unknown_word_are_added(prepare):
    lang = prepare(LEXICON)
    assert spelled(lang, "a") == ["AH_S", "EY_S"]
    assert spelled(lang, "<unk>") == ["SPN_S"]
    assert lang.optional_silence == lang.phones["SIL"] == 1
    assert lang.silence_phones == list(range(1, 11))
    assert lang.word_boundary[lang.phones["K_B"]] == "begin"
    assert lang.word_ids(["cat", "dog", "#0"]).tolist() == [lang.words["cat"], lang.oov, lang.oov]


@pytest.mark.parametrize("positional", [True, False])
@pytest.mark.parametrize("sil_prob", [0.0, 0.2, 0.5])
def test_probabilities_reach_the_transducer_and_are_read_back(prepare, positional, sil_prob):
    text = "go 0.5 G OW\ngo 1.0 G OW Z\ngo 0.25 G\noh 1 OW\n"
    lang = prepare(text, sil_prob=sil_prob, position_dependent_phones=positional)
    assert lang.silence_probability == pytest.approx(sil_prob, abs=1e-6)
    for phones, cost in lang.pronunciations[lang.words["go"]]:
        assert cost == pytest.approx(-math.log([0.25, 0.5, 1][len(phones) - 1]), abs=1e-6)
        expected = cost - math.log(sil_prob * (1 - sil_prob)) if sil_prob else math.inf
        assert path_cost(lang.lexicon_fst(), [*phones, 1], [lang.words["go"]]) == pytest.approx(expected)


def test_an_untidy_lexicon_gives_the_same_folder(prepare):
    text = LEXICON + "кошка K AH\n猫 N AE\n"
    lines = [line.replace(" ", "\t") + " " for line in reversed(text.splitlines())]
    untidy = "\ufeff;;; a comment\r\n" + "\r\n\r\n\ufeff".join([*lines, "cat K AE T # again", "<s> SIL"])
    assert contents(prepare(untidy, "a b").directory) == contents(prepare(text).directory)


@pytest.mark.parametrize(
    "line",
    [
        "cat\xa0K AE T",
        "cat\xa0K\u3000AE\xa0T\xa0",
        "\xa0cat \xa0K AE T\n\xa0",
        "\x1b[01;31m\x1b[Kcat\x1b[m\x1b[K K AE T",
        "cat K AE T\ncafe\u0301 K a\u0303",
    ],
)
def test_other_spaces_colours_and_unicode_forms_change_nothing(prepare, line):
    rest = "\ncaf\xe9 K \xe3\nnew\xa0york T AE\nplan\xa0K\tT AE K\n"
    lang = prepare(line + rest, "other")
    assert contents(lang.directory) == contents(prepare("cat K AE T" + rest).directory)
    assert {"new\xa0york", "plan\xa0K"} < lang.words.keys()


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds no words"),
        ("a AH\ncat\n", r"lexicon.txt:2: 'cat' has 0 phones"),
        ("a 0.5 AH\nb 1.5 B\n", "lexicon.txt:2: the probability '1.5'"),
        ("a 0,5 AH\n", "the probability '0,5'"),
        ("a 0.5 0.2 AH\n", "keep one probability"),
        ("a,AH\ncat,K AE T\n", "looks like a CSV file"),
        ('"a","AH"\n"cat","K AE T"\n', "looks like a CSV file"),
        ("a AH,\ncat K AE T,\n", "looks like a CSV file"),
        ("a AH\ncat\0 K AE T\n", "lexicon.txt:2: is not UTF-8 text: it holds a NUL byte"),
        ("<eps> AH\n", "reserved"),
        ("a AH #1\n", "reserved"),
        ("a AH_S\n", "word position already"),
    ],
)
def test_bad_lexicons_are_refused_and_nothing_is_written(prepare, tmp_path, text, message):
    with pytest.raises(ChainError, match=message):
        prepare(text)
    assert [path.name for path in tmp_path.iterdir()] == ["lexicon.txt"]


def test_a_phone_of_one_word_is_pointed_out(prepare, caplog):
    prepare("".join(f"word{number} A B\n" for number in range(6)) + "new york\tA B\n<unk> SPN\n")
    assert "1 phones occur in one word only; check them: 'york' in 'new'" in caplog.text


@pytest.mark.parametrize("positional", [True, False])
def test_a_phone_table_keeps_its_ids(prepare, positional):
    old = prepare(LEXICON, "old", position_dependent_phones=positional)
    table = old.directory / "phones.txt"
    new = prepare("tack T AE K\ntac T AE K\ntak T AE K\ntaque T AE K\n", phone_symbol_table=table)
    assert old.phones.items() < new.phones.items()  # with more disambiguation symbols
    assert (new.phone_sets, new.silence_phones) == (old.phone_sets, old.silence_phones)
    with pytest.raises(ChainError, match="phones that the model lacks: AO G"):
        prepare("dog D AO G\n", phone_symbol_table=table)


def test_dict_folder(tmp_path, run):
    files = {
        "lexicon": "a A0\na A1\n[noise] N\n",
        "silence_phones": "S\nN\n",
        "nonsilence_phones": "A0 A1\nB\n",
        "optional_silence": "S\n",
        "extra_questions": "A1\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.txt").write_text(text)
    run("chain-prepare-lang", "--oov=[noise]", "--position-dependent-phones=false", tmp_path, tmp_path)
    lang = Lang.read(tmp_path)
    assert (lang.phone_sets, lang.extra_questions) == ([(1,), (2,), (3, 4), (5,)], [(4,)])
    assert (lang.optional_silence, lang.silence_phones, spelled(lang, "[noise]")) == (1, [1, 2], ["N"])
    assert all((tmp_path / f"{name}.txt").read_text() == text for name, text in files.items())
    (tmp_path / "lexicon.txt").write_text("c C\n")
    with pytest.raises(ChainError, match="phone lists lack: C"):
        prepare_lang(tmp_path, tmp_path / "other")


@pytest.mark.parametrize(
    "name, text, field, message",
    [
        ("phones.txt", "<eps> 0\nA 2000000000\n", "real_phones", "at most 65535"),
        ("phones/sets.int", "1 2\n", "phone_sets", "each phone of phones.txt once"),
        ("phones/silence.int", "999\n", "silence_phones", "phone 999 is not in"),
        ("phones/align_lexicon.int", "2 2 AH\n", "pronunciations", ":1: expected whole numbers"),
        ("oov.txt", "dog\n", "oov", "dog is not in words.txt"),
        ("L.fst", "0\n", "silence_probability", "accepts no words"),
    ],
)
def test_a_damaged_lang_folder_is_refused(prepare, name, text, field, message):
    directory = prepare(LEXICON).directory
    (directory / name).write_text(text)
    with pytest.raises(ChainError, match=f"{name}.*{message}"):
        getattr(Lang.read(directory), field)


@given(st.lists(st.lists(st.sampled_from("AB"), min_size=1, max_size=3).map(tuple), min_size=1))
def test_no_disambiguated_pronunciation_starts_another(pronunciations):
    marked = [entry.phones for entry in disambiguate([Entry("w", p) for p in pronunciations])[0]]
    assert sum(b[: len(a)] == a for a in marked for b in marked) == len(marked)


def test_the_files_are_kaldis(golden, tmp_path):
    prepare_lang(golden / "lang/lexicon.txt", tmp_path)
    for name in ("phones.txt", "words.txt", "phones/sets.int", "phones/disambig.int"):
        assert (tmp_path / name).read_text().split() == (
            golden / "lang" / name.split("/")[-1]
        ).read_text().split()
    for name in ("L.fst", "L_disambig.fst"):
        assert_same_language(read_fst(tmp_path / name), read_fst(golden / "lang" / name))


def test_kaldi_compiles_its_training_graphs_from_our_lexicon(golden, kaldi, tmp_path):
    prepare_lang(golden / "lang/lexicon.txt", tmp_path)
    line = (
        "compile-train-graphs --transition-scale=0 --self-loop-scale=0 "
        f"{golden}/e2e/tree {golden}/e2e/0.trans_mdl L.fst ark:{golden}/e2e/text.int ark:graphs.ark"
    )
    kaldi(line, cwd=tmp_path)
    assert (tmp_path / "graphs.ark").stat().st_size == (golden / "e2e/train_graphs.ark").stat().st_size


def roots(lang):
    return [" ".join(map(lang.phones.symbol, group)) for group in lang.phone_sets[2:]]


@pytest.mark.parametrize(
    "phones, expected",
    [
        ("AH0 AH1 AH2 EY1 K", ["AH0 AH1 AH2", "EY1", "K"]),
        ("a1 a4 ai1 m", ["a1 a4", "ai1", "m"]),
        ("a b ˈa ˌa", ["a ˈa ˌa", "b"]),
        ("a˥˩ a˧ m", ["a˥˩ a˧", "m"]),
        ("2 2: 6 9 E E6 a a6", None),
        (" ".join(sorted(f"p{number}" for number in range(30))), None),
        (" ".join(sorted(map(str, range(2, 30)))), None),
    ],
)
def test_stress_and_tone_variants_share_a_root(prepare, phones, expected):
    lang = prepare(f"word {phones}\n", position_dependent_phones=False)
    assert roots(lang) == (expected or phones.split())
    assert [lang.phones.symbol(phone) for phone in lang.real_phones[2:]] == phones.split()
    answers = {tuple(phone in asked for asked in lang.extra_questions) for phone in lang.phone_sets[2]}
    assert len(answers) == len(lang.phone_sets[2])  # a tree can tell them apart


@pytest.mark.parametrize(
    "text",
    [
        "# a remark\nan AE N # an article\ncat K AE T\n'em AE M\nnat N AE # T\n",
        "an [an] AE N sp\ncat [A CAT] K AE T sp\ncat K AE T sil\n\\'em [] 1.0 AE M sp\nnat [nat] N AE T sp\n",
        "an\t0.99\t0.14\t1.0\t1.0\tAE N\ncat\t1\t0.0\t0.0\t2\tK AE T\n'em\tAE M\nnat\t0.5\tN AE T\n",
        "an\tAE N\ncat\tK AE T\n'em\tAE M\nnat\tN AE T\nvitamin K\tK AE\n",
    ],
    ids=["comments", "HTK", "MFA", "spaced word"],
)
def test_other_tools_lexicons_have_the_plain_ones_pronunciations(prepare, text):
    plain = prepare("an AE N\ncat K AE T\n'em AE M\nnat N AE T\n", "plain")
    assert prepare(text).entries() == plain.entries()


def test_phones_may_be_digits_beside_probabilities(prepare):
    lang = prepare("oeuf 0.5 9 f\neux 1.0 2\npeu p 2\neuh 2 9\n", position_dependent_phones=False)
    assert [spelled(lang, word) for word in ("oeuf", "eux", "euh")] == [["9 f"], ["2"], ["2 9"]]


def test_ipa_without_spaces_is_taken_apart(prepare):
    lang = prepare("cheese\t/ˈt͡ʃiːz/\npin\tpʰɪn\neither\t/ˈiðɚ/, /ˈaɪ.ðɚ/\n", position_dependent_phones=False)
    assert spelled(lang, "cheese") + spelled(lang, "pin") == ["t͡ʃ iː z", "pʰ ɪ n"]
    assert sorted(spelled(lang, "either")) == ["a ɪ ð ɚ", "i ð ɚ"]
    with pytest.raises(ChainError, match="separate the phones by spaces"):
        prepare("".join(f"word{number} w3rd{number}\n" for number in range(200)))


@pytest.mark.parametrize("known, written", [("\xe3", "a\u0303"), ("a\u0303", "\xe3")])
def test_a_phone_in_another_unicode_form_is_the_models_or_the_lists(tmp_path, prepare, known, written):
    first = prepare(f"ban b {known}\n", "first")
    again = prepare(f"ban b {written}\n", "again", phone_symbol_table=tmp_path / "first/phones.txt")
    (tmp_path / "nonsilence_phones.txt").write_text(f"b\n{known}\n", "utf-8")
    listed = prepare_lang(tmp_path, tmp_path / "listed")
    assert spelled(first, "ban") == spelled(again, "ban") == spelled(listed, "ban") == [f"b_B {known}_E"]

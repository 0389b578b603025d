import math
import tarfile

import numpy as np
import pytest

from chain.errors import ChainError
from chain.graph.hclg import decoding_lexicon
from chain.lang.lang import Lang
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.lang.probabilities import PRONUNCIATIONS, learn_probabilities
from support.decoding_graphs import path_cost


def make_lang(folder, text, **options):
    folder.mkdir(exist_ok=True)
    (folder / "lexicon.txt").write_text(text)
    return prepare_lang(folder, folder / "lang", LangOptions(position_dependent_phones=False, **options))


def probability(lang, fst, phones, words):
    """Of a sentence in a lexicon transducer, whatever its disambiguation symbols."""
    arcs = fst.arcs.copy()
    arcs["ilabel"][~np.isin(arcs["ilabel"], lang.real_phones)] = 0
    fst = type(fst)(fst.start, fst.offsets, arcs, fst.final)
    return math.exp(-path_cost(fst, map(lang.phones.get, phones.split()), map(lang.words.get, words.split())))


@pytest.fixture
def learnt(tmp_path):
    lang = make_lang(tmp_path / "trained", "a AH\na EY\ncat K AE T\n")
    pause, ah, cat = (
        (lang.words[word], tuple(map(lang.phones.get, phones.split())))
        for word, phones in [("<eps>", "SIL"), ("a", "AH"), ("cat", "K AE T")]
    )
    utterances = [[pause, ah, cat, pause], [pause, pause, ah, cat], [ah, pause, cat]]
    assert learn_probabilities(lang, utterances, tmp_path) == 4 / 9
    return tmp_path / PRONUNCIATIONS


def test_what_is_learnt_reaches_another_lexicon(learnt, tmp_path):
    lang = make_lang(tmp_path, "a AH\na EY\na AE\ncat K AE T\nack AE K\n")
    fst, _ = decoding_lexicon(lang, learnt)
    overall = 4 / 9
    start, after_a, after_cat = ((count + 2 * overall) / 5 for count in (2, 1, 1))
    a_after_silence, cat_after_word = 4 / (3 * start + 2), 4 / (3 * (1 - after_a) + 2)
    end_after_silence, end_after_word = 3 / (3 * after_cat + 2), 4 / (3 * (1 - after_cat) + 2)
    unheard = (1 - start) * (1 - overall) * end_after_word
    for phones, words, expected in [
        (
            "SIL AH K AE T SIL",
            "a cat",
            start * a_after_silence * (1 - after_a) * cat_after_word * after_cat * end_after_silence,
        ),
        ("EY", "a", unheard / 4),  # never chosen in three
        ("AE", "a", unheard),  # not offered in training
        ("AE K", "ack", unheard),
    ]:
        assert probability(lang, fst, phones, words) == pytest.approx(expected, rel=2e-3)  # four digits each


def test_a_lexicon_without_silence_gets_none(learnt, tmp_path):
    lang = make_lang(tmp_path, "a AH\na EY\n", sil_prob=0)
    fst, _ = decoding_lexicon(lang, learnt)
    assert [probability(lang, fst, phones, "a") for phones in ("EY", "AH SIL")] == pytest.approx([0.25, 0])


@pytest.mark.parametrize("text", ["", "<eps> 1 nan 1 1\n", "<eps> 1 0.5\n", "a b c d e\n"])
def test_a_damaged_file_is_refused(learnt, text):
    learnt.write_text(text)
    with pytest.raises(ChainError, match=PRONUNCIATIONS):
        decoding_lexicon(Lang.read(learnt.parent / "trained/lang"), learnt)


def test_kaldis_silence_probabilities_are_honoured(learnt, tmp_path):
    (tmp_path / "lexiconp_silprob.txt").write_text("a 1 0.1 2 0.5 AH\na 0.5 0.2 1 1 EY\nb 1 0.2 1 1 B\n")
    (tmp_path / "silprob.txt").write_text("<s> 0.9\n</s>_s 3\n</s>_n 0.25\noverall 0.2\n")
    lang = make_lang(tmp_path, "a AH\na EY\nb B\n")
    for fst in (lang.lexicon_fst(), decoding_lexicon(lang, learnt)[0]):
        assert probability(lang, fst, "SIL AH EY SIL", "a a") == pytest.approx(0.9 * 2 * 0.9 * 0.5 * 0.2 * 3)
        assert probability(lang, fst, "AH", "a") == pytest.approx(0.1 * 0.5 * 0.9 * 0.25)
    assert lang.silence_probability == 0.2
    costs = [cost for _, cost in lang.pronunciations[lang.words["a"]]]
    assert costs == pytest.approx([0, math.log((0.2 * 2 + 0.8 * 0.5) / 0.5)])


def test_a_lang_folder_of_kaldis_with_silence_probabilities(golden, tmp_path):
    with tarfile.open(golden.parent / "mini-librispeech/kaldi-gmm.tar.xz") as archive:
        names = ("phones.txt", "words.txt", "L.fst", "phones/optional_silence.int")
        wanted = {f"kaldi-gmm/lang/{name}" for name in names}
        archive.extractall(tmp_path, (member for member in archive if member.name in wanted), filter="data")
    assert Lang.read(tmp_path / "kaldi-gmm/lang").silence_probability == 0.19  # as its silprob.txt says

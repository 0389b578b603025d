"""Damage that passes a parser's syntax, and that would overflow, hang or exhaust memory later."""

import re
import shutil

import numpy as np
import pytest
import soundfile

from chain.errors import ChainError
from chain.feat.audio import read_audio
from chain.feat.cmvn import read_cmvn_stats
from chain.feat.ivector import IvectorExtractor
from chain.fst import fst_ops
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst, write_fst
from chain.io.stream import write_object
from chain.lang.lang import Lang
from chain.lang.topology import chain_topology
from chain.nnet.config import nnet_from_config
from chain.supervision.den_fst import make_den_fst
from chain.trainer.checkpoint import Checkpoint
from support.audio import sound
from support.ivectors import write_random_extractor

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning"
)


def two_arcs(first, second):
    return Fst.from_arcs([0, 1], [1, 2], [1, 2], [1, 2], [first, second], [np.inf, np.inf, 0])


def test_a_huge_dimension():
    with pytest.raises(ChainError, match=r"config:1: dim=2147483647 should be .* at most"):
        nnet_from_config("component name=a type=BatchNormComponent dim=2147483647")


def test_a_huge_cost():
    with pytest.raises(ChainError, match=r"has a cost of 2e\+38"):
        fst_ops.determinize(two_arcs(1, 2e38))


def test_a_huge_cost_in_a_phone_lm():
    tree = monophone_tree([[1], [2]])
    model = TransitionModel.from_tree(tree, chain_topology([1, 2]))
    with pytest.raises(ChainError, match=r"lm\.fst: has a cost of 2e\+38"):
        make_den_fst(tree, model, two_arcs(1, 2e38), "lm.fst")


@pytest.mark.parametrize("side, table", [("ilabel", "phones"), ("olabel", "words")])
@pytest.mark.parametrize("label", [2**30, 1000])
def test_a_lexicon_label_outside_its_table(tiny_corpus, tmp_path, side, table, label):
    lang = Lang.read(shutil.copytree(tiny_corpus.lang, tmp_path / "lang"))
    fst = lang.lexicon_fst(disambig=True)
    labels = np.append(fst.arcs[side][:-1], label)
    write_fst(lang.directory / "L_disambig.fst", fst_ops.with_arcs(fst, **{side: labels}))
    with pytest.raises(
        ChainError, match=rf"L_disambig\.fst: has the label {label}, which {table}\.txt lacks"
    ):
        lang.lexicon_fst(disambig=True)


def test_pushing_keeps_a_path_whose_probability_overflows():
    pushed = fst_ops.push_special(two_arcs(-900, 3))
    assert pushed.arcs["weight"].sum() + pushed.final[2] == pytest.approx(-897)


def test_an_unknown_word_with_no_pronunciation(tiny_corpus, tmp_path):
    lang = Lang.read(shutil.copytree(tiny_corpus.lang, tmp_path / "lang"))
    path = lang.directory / "phones/align_lexicon.int"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if int(line.split()[0]) != lang.oov))
    with pytest.raises(ChainError, match=r"align_lexicon\.int: lacks the word of oov\.txt"):
        lang.word_ids(["unheard"])


def test_huge_samples(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.float32([0, 3e38]), 8000, subtype="FLOAT")
    with pytest.raises(ChainError, match="far beyond full scale"):
        read_audio(tmp_path / "a.wav")


def test_a_header_of_negative_size(tmp_path):
    soundfile.write(path := tmp_path / "a.sph", sound(0.01), 16000, format="NIST")
    path.write_bytes(path.read_bytes().replace(b"1024", b"  -1", 1))
    with pytest.raises(ChainError, match="not readable as audio"):
        read_audio(path)


@pytest.mark.parametrize("first_row", [[1e300, 1], [1, 1e-310]])
def test_a_huge_mean(tmp_path, first_row):
    write_object(tmp_path / "stats", lambda writer: writer.matrix(np.array([first_row, [1, 0]]), np.float64))
    with pytest.raises(ChainError, match="count"):
        read_cmvn_stats(tmp_path / "stats")


def test_an_extractor_that_overflows(tmp_path):
    write_random_extractor(tmp_path, 3, 2)
    write_object(tmp_path / "final.mat", lambda writer: writer.matrix(3e38 * np.eye(3)))
    with pytest.raises(ChainError, match="gives i-vectors that are not finite"):
        IvectorExtractor(tmp_path).extract(np.full((4, 3), 9, np.float32))


@pytest.mark.parametrize(
    ("old", "new"), [(rb"(?<=PK\x01\x02..).", b"\xfe"), (rb"\(9999,\), }     ", b"(99999999999,)}")]
)
def test_a_checkpoint_with_another_version_or_size(tmp_path, old, new):
    Checkpoint(round_start=np.zeros(9999)).save(path := tmp_path / "checkpoint.npz")
    path.write_bytes(re.sub(old, new, path.read_bytes()))
    with pytest.raises(ChainError, match="is damaged"):
        Checkpoint.load(path)

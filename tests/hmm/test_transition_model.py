import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import DataError, FormatError
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Table, Tree
from chain.io.holders import INT_VECTOR
from chain.io.stream import Reader, read_object, to_bytes
from chain.io.table import read_table
from chain.lang.topology import HmmState, Topology, chain_topology


@st.composite
def topologies(draw):
    def entry():
        size, two_classes = draw(st.integers(1, 3)), draw(st.booleans())
        states = [
            HmmState(*((2 * s, 2 * s + 1) if two_classes else (s, s)), ((s, 0.75), (s + 1, 0.25)))
            for s in range(size)
        ]
        return (*states, HmmState(-1, -1, ()))

    entries = tuple(entry() for _ in range(draw(st.integers(1, 3))))
    phones = sorted(draw(st.sets(st.integers(1, 40), min_size=3, max_size=8)))
    return Topology(entries, {phone: i % len(entries) for i, phone in enumerate(phones)})


@given(topologies(), st.booleans())
def test_round_trip(topology, binary):
    model = TransitionModel.from_tree(Tree(1, 0, Table(-1, tuple(range(6)))), topology)
    copy = TransitionModel.read(Reader.from_bytes(to_bytes(model.write, binary), binary=binary))
    assert copy.topology == topology
    assert_array_equal(copy.tuples, model.tuples)
    assert_allclose(np.exp(copy.log_probs[1:]), np.where(model.is_self_loop[1:], 0.75, 0.25), rtol=1e-6)


@pytest.fixture
def model():
    return TransitionModel.from_tree(monophone_tree([(1,), (2,)]), chain_topology([1, 2]))


def test_chain_transitions(model):
    assert model.pdf.tolist() == [-1, 1, 0, 3, 2]
    assert model.is_final.tolist() == [False, False, True, False, True]
    phones, durations = model.phone_segments(np.array([2, 1, 1, 2, 4, 3]))
    assert (phones.tolist(), durations.tolist()) == ([1, 1, 2], [3, 1, 2])


def test_another_systems_tree_is_refused(model):
    with pytest.raises(DataError, match="do not match"):
        model.tuple_indexes(monophone_tree([(2,), (1,)]), np.array([[1]]))
    with pytest.raises(DataError, match="no phone 3"):
        model.tuple_indexes(monophone_tree([(1,), (2,)]), np.array([[3]]))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("2 0 2 3", "7 0 2 3", "phone that its topology lacks"),
        ("2 0 2 3", "2 1 2 3", "out of range"),
        ("2 0 2 3", "1 0 0 1", "out of order"),
        ("2 0 2 3", "2 0 2", "2 states have 7 numbers"),
        ("[ 0 ", "[ ", "4 transitions but 3"),
        ("[ 0 -", "[ 0 ", "probability outside"),
        ("<Transition> 1 0.5", "<Transition> 2 0.5", "unknown destination"),
        ("<Transition> 1 0.5", "", "no way out"),
        ("<SelfLoopPdfClass> 1", "<SelfLoopPdfClass> 5", "without gaps"),
        ("\n1 2 \n", "\n1 2 999999999\n", "at most 65535"),
    ],
)
def test_damaged_models_are_refused(model, old, new, message):
    text = to_bytes(model.write, binary=False).replace(old.encode(), new.encode())
    with pytest.raises(FormatError, match=message):
        TransitionModel.read(Reader.from_bytes(text, binary=False))


@pytest.mark.parametrize("system", ["kaldi-golden/lattice", "kaldi-golden/e2e", "den-graphs/medium"])
def test_from_tree_gives_kaldis_bytes(test_data, system):
    expected = read_object(test_data / system / "0.trans_mdl", TransitionModel.read)
    model = TransitionModel.from_tree(read_object(test_data / system / "tree", Tree.read), expected.topology)
    assert to_bytes(model.write) == to_bytes(expected.write)


def test_both_forms_are_kaldis(golden):
    model = read_object(golden / "lattice/0.trans_mdl", TransitionModel.read)
    assert b"\0B" + to_bytes(model.write) == (golden / "lattice/0.trans_mdl").read_bytes()
    assert to_bytes(model.write, binary=False) == (golden / "lattice/0.trans_mdl.txt").read_bytes()
    assert read_object(golden / "lang/topo", Topology.read) == model.topology == chain_topology(range(1, 138))


def test_gmm_model_and_its_alignments(golden):
    model = read_object(golden / "lattice/gmm.trans_mdl", TransitionModel.read)
    assert b"\0B" + to_bytes(model.write) == (golden / "lattice/gmm.trans_mdl").read_bytes()
    lines = []
    for key, alignment in read_table(f"ark:{golden}/lattice/gmm_ali.ark", INT_VECTOR):
        lines.append(f"{key} " + " ; ".join(map("{} {}".format, *model.phone_segments(alignment))))
    assert lines == [
        line.strip() for line in (golden / "lattice/gmm_ali_phones.txt").read_text().splitlines()
    ]

import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.errors import DataError, FormatError
from chain.hmm.flat_tree import monophone_tree, tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Split, Table, Tree
from chain.io.stream import Reader, read_object, to_bytes
from chain.lang.topology import chain_topology

PHONES = [1, 2, 3, 4]
WINDOWS = np.array(list(itertools.product([0, *PHONES], PHONES, [0, *PHONES])))

nodes = st.recursive(
    st.integers(0, 30),
    lambda child: (
        st.builds(Split, st.integers(-1, 2), st.sets(st.integers(0, 4)).map(sorted).map(tuple), child, child)
        | st.builds(Table, st.integers(-1, 2), st.tuples(*[child] * 5))
    ),
    max_leaves=30,
)


def walk(node, event):
    while not isinstance(node, int):
        value = event[node.key]
        node = (
            node.children[value] if isinstance(node, Table) else node.yes if value in node.values else node.no
        )
    return node


@given(nodes, st.booleans())
def test_a_written_tree_answers_as_a_plain_walk_does(root, binary):
    tree = Tree.read(Reader.from_bytes(to_bytes(Tree(3, 1, root).write, binary), binary=binary))
    for pdf_class in (0, 1):
        assert tree.pdfs(WINDOWS, pdf_class).tolist() == [walk(root, (*w, pdf_class)) for w in WINDOWS]


@given(nodes)
def test_the_transition_model_has_exactly_the_tuples_that_windows_reach(root):
    tree = Tree(3, 1, root)
    model = TransitionModel.from_tree(tree, chain_topology(PHONES))
    expected = [[w[1], 0, walk(root, (*w, 0)), walk(root, (*w, 1))] for w in WINDOWS]
    assert_array_equal(model.tuples, np.unique(expected, axis=0))
    assert_array_equal(model.tuples[model.tuple_indexes(tree, WINDOWS)], expected)


def test_a_window_without_a_pdf_is_named():
    with pytest.raises(DataError, match=r"phones \[2\] and pdf-class 0"):
        Tree(1, 0, Table(0, (None, 0))).pdfs(np.array([[1], [2]]), 0)


@pytest.mark.parametrize(
    "body, message",
    [
        ("2 2 ToPdf CE 0", "central position"),
        ("1 0 ToPdf CE -1", "pdf -1"),
        ("1 0 ToPdf SE 1 [ 1 ] { CE 0 CE 1 }", "position 1"),
        ("1 0 ToPdf SE 0 [ -4 ] { CE 0 CE 1 }", "phone outside"),
        ("1 0 ToPdf TE 0 4000000000 ( CE 0 )", "tree node"),
        ("1 0 ToPdf " + "TE 0 1 ( " * 5000, "levels deep"),
    ],
    ids=range(6),
)
def test_damaged_trees_are_refused(body, message):
    with pytest.raises(FormatError, match=message):
        Tree.read(Reader.from_bytes(f"ContextDependency {body} EndContextDependency".encode(), binary=False))


def test_monophone_tree_gives_each_set_two_pdfs():
    tree = monophone_tree([(1, 3), (2,), (4,)])
    assert tree.pdfs(np.array([[1], [2], [3], [4]]), np.array([0, 0, 1, 1])).tolist() == [0, 2, 1, 5]
    assert tree.num_pdfs == 6


def test_tied_biphone_tree_backs_off_by_count():
    tree = tied_biphone_tree([(1,), (2,), (3,), (4,)], [np.array([1, 2] * 5 + [2, 3, 2, 4])], 5, 2)

    def pdf(left, phone):
        return tree.pdfs(np.array([[left, phone]]), 0).item()

    assert len({pdf(1, 2), pdf(2, 2), pdf(0, 2), pdf(2, 1), pdf(2, 3)}) == 5
    assert pdf(2, 2) == pdf(3, 2)  # rare biphones of a common phone
    assert pdf(2, 3) == pdf(2, 4)  # rare phones


@pytest.mark.parametrize("system, text", [("lattice", "tree.txt"), ("e2e", "tree.txt.gz")])
def test_kaldis_trees_are_written_back_exactly(golden, system, text):
    expected = (golden / system / text).read_bytes()
    expected = gzip.decompress(expected) if text.endswith(".gz") else expected
    assert to_bytes(read_object(golden / system / "tree", Tree.read).write, binary=False) == expected
    tree = Tree.read(Reader.from_bytes(expected, binary=False))
    assert b"\0B" + to_bytes(tree.write) == (golden / system / "tree").read_bytes()


def test_tied_biphone_tree_has_kaldis_pdfs(golden):
    sets = [tuple(map(int, line.split())) for line in (golden / "lang/sets.int").read_text().splitlines()]
    lines = (golden / "e2e/phone_seqs.txt").read_text().splitlines()
    sequences = [np.array(line.split()[1:], int) for line in lines]
    # Kaldi's script counts without silence, and takes the first phone for the utterance's key.
    tree = tied_biphone_tree(sets, (phones[phones != 1][1:] for phones in sequences))
    expected = read_object(golden / "e2e/tree", Tree.read)
    windows = np.array(list(itertools.product(range(138), range(1, 138))))
    for pdf_class in (0, 1):
        assert_array_equal(tree.pdfs(windows, pdf_class), expected.pdfs(windows, pdf_class))

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import DataError
from chain.fst import fst_ops
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.stream import read_object
from chain.supervision.den_fst import make_den_fst
from support.decoding_graphs import arcs_from, assert_same_language


def from_rows(rows, final):
    return Fst.from_arcs(*(zip(*rows, strict=True) if rows else [[]] * 5), final)


@st.composite
def acyclic_fsts(draw, least_input=0):
    size = draw(st.integers(2, 6))
    states, costs = st.integers(0, size - 1), st.integers(0, 4).map(lambda steps: steps / 4)
    arcs = st.tuples(states, states, st.integers(least_input, 2), st.integers(0, 2), costs)
    rows = [(*sorted(arc[:2]), *arc[2:]) for arc in draw(st.lists(arcs, max_size=12)) if arc[0] != arc[1]]
    return from_rows(rows, [draw(costs | st.just(math.inf)) for _ in range(size - 1)] + [0])


def relation(fst, add=True):
    """By (input, output), the sum or the largest of the probabilities of its paths."""
    found, pending = defaultdict(float), [(fst.start, (), (), 0.0)] * (fst.start >= 0)
    while pending:
        state, inputs, outputs, cost = pending.pop()
        if probability := math.exp(-cost - fst.final[state]):
            found[inputs, outputs] = (sum if add else max)([found[inputs, outputs], probability])
        for ilabel, olabel, weight, target in arcs_from(fst, state):
            longer = inputs + (ilabel,) * bool(ilabel), outputs + (olabel,) * bool(olabel)
            pending.append((target, *longer, cost + weight))
    return dict(found)


@given(acyclic_fsts(), acyclic_fsts())
def test_composition_has_each_pair_of_paths_once(left, right):
    expected = defaultdict(float)
    for ((a, b), p), ((c, d), q) in itertools.product(relation(left).items(), relation(right).items()):
        if b == c:
            expected[a, d] += p * q
    assert relation(fst_ops.connect(fst_ops.compose(left, right))) == pytest.approx(dict(expected), rel=1e-5)


@given(acyclic_fsts(least_input=1))
def test_determinization_adds_paths_or_refuses_two_outputs(fst):
    expected = relation(fst := fst_ops.connect(fst))
    if len({inputs for inputs, _ in expected}) < len(expected):
        with pytest.raises(DataError, match="cannot be determinized"):
            fst_ops.determinize(fst)
        return
    result = fst_ops.determinize(fst)
    assert relation(result) == pytest.approx(expected, rel=6 * fst_ops.DELTA)  # a rounding for each arc
    assert len(set(zip(result.sources, result.arcs["ilabel"], strict=True))) == result.num_arcs


def test_determinization_holds_back_outputs_until_they_are_certain():
    chains = [([1, 1, 1, 2], [3, 4, 5, 6]), ([1, 1, 1, 3], [3, 7, 8, 9]), ([1, 1, 1], [3, 5, 5])]
    rows = [
        (10 * number + at if at else 0, 10 * number + at + 1, ilabel, olabel, 0.5)
        for number, chain in enumerate(chains)
        for at, (ilabel, olabel) in enumerate(zip(*chain, strict=True))
    ]
    fst = fst_ops.connect(from_rows(rows, np.where(np.isin(range(24), [4, 14, 23]), 0, np.inf)))
    assert relation(fst_ops.determinize(fst)) == pytest.approx(relation(fst), rel=1e-5)


@given(st.data())
def test_minimization_leaves_one_state_for_each_future(data):
    size = data.draw(st.integers(1, 40))
    states = st.integers(0, size - 1)
    pairs = [(s, (s + 1) % size) for s in range(size)] + data.draw(
        st.lists(st.tuples(states, states), max_size=9)
    )
    fst = from_rows([(*pair, 1, 1, 0.25) for pair in pairs], np.where(np.arange(size) % 20, np.inf, 0))
    classes = fst.final.tolist()
    for _ in range(size):
        futures = [(classes[s], frozenset(classes[arc[3]] for arc in arcs_from(fst, s))) for s in range(size)]
        classes = list(map(futures.index, futures))
    result = fst_ops.minimize_encoded(fst)
    assert result.num_states == len(set(classes))
    assert result.num_arcs == len({(classes[s], classes[t]) for s, t in pairs})


@given(acyclic_fsts(), st.booleans())
def test_epsilon_removal_keeps_the_sum_or_the_best(fst, add):
    result = fst_ops.remove_epsilons(fst, add_paths=add)
    assert relation(result, add) == pytest.approx(relation(fst, add), rel=1e-5)
    assert (result.arcs["ilabel"] | result.arcs["olabel"]).all()


def test_an_epsilon_loop_is_summed_unless_it_diverges():
    assert fst_ops.remove_epsilons(from_rows([(0, 0, 0, 0, math.log(2))], [0]), add_paths=True).final[0] == (
        pytest.approx(-math.log(2), abs=1e-5)
    )
    with pytest.raises(DataError, match="epsilon loops"):
        fst_ops.remove_epsilons(from_rows([(0, 0, 0, 0, -1)], [0]), add_paths=True)


@pytest.mark.parametrize("width, central", [(1, 0), (2, 1), (2, 0), (3, 1), (5, 2), (4, 3)])
@given(acyclic_fsts())
def test_context_gives_each_phone_its_window(width, central, fst):
    result, num_passed, windows = fst_ops.compose_context(fst, width, central, [7])
    expected = {}
    for (phones, outputs), probability in relation(fst).items():
        padded = (0,) * central + phones + (0,) * (width - 1 - central)
        expected[tuple(padded[at : at + width] for at in range(len(phones))), outputs] = probability
    found = {}
    for (labels, outputs), probability in relation(result).items():
        rows = (tuple(windows[label - num_passed]) for label in labels)
        found[tuple(row for row in rows if row[central]), outputs] = probability
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("system", ["lattice", "e2e"])
def test_the_denominator_graph_is_that_of_kaldis_minimization(golden, kaldi, tmp_path, monkeypatch, system):
    """Kaldi's merges only states whose arcs are in the same order, and sorts them. So it is run twice."""

    def with_kaldi(fst, delta):
        write_fst(tmp_path / "in", fst)
        kaldi(
            f"fstminimizeencoded --delta={delta} in | fstminimizeencoded --delta={delta} - out", cwd=tmp_path
        )
        return read_fst(tmp_path / "out")

    tree = read_object(golden / system / "tree", Tree.read)
    model = read_object(golden / system / "0.trans_mdl", TransitionModel.read)
    ours = make_den_fst(tree, model, read_fst(golden / system / "phone_lm.fst"))
    monkeypatch.setattr(fst_ops, "minimize_encoded", with_kaldi)
    kaldis = make_den_fst(tree, model, read_fst(golden / system / "phone_lm.fst"))
    assert (ours.num_states, ours.num_arcs) == (kaldis.num_states, kaldis.num_arcs)
    np.testing.assert_allclose(np.sort(ours.arcs["weight"]), np.sort(kaldis.arcs["weight"]), atol=1e-4)
    assert_same_language(ours, kaldis, tolerance_per_label=2e-5, paths=10)

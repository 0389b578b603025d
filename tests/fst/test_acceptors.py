"""Each operation against the enumerated paths of small random acceptors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.fst.acceptors import intersect, min_path_length, remove_epsilons
from chain.fst.builder import build, to_fst, to_graph
from chain.fst.determinize import determinize, minimize
from chain.supervision.normalization import Normalizer
from support.numerators import acceptor, best_costs, paths

LENGTH = 6
COSTS = [0.0, 0.25, 1.0, -0.5, 2.5]  # sums of these are exact
RANDOM = st.integers(0, 2**32).map(np.random.default_rng)


def forward_acceptor(rng, loops=False):
    """Arcs, some of them epsilons, lead to later states; with `loops`, some states have a free self-loop."""
    size, count = rng.integers(2, 7), rng.integers(3, 13)
    source = rng.integers(size - 1, size=count)
    arcs = list(
        zip(
            source,
            rng.integers(source + 1, size),
            rng.integers(4, size=count),
            rng.choice(COSTS, count),
            strict=True,
        )
    )
    arcs += [
        (state, state, rng.integers(1, 4), 0.0) for state in range(1, size) if loops and rng.random() < 0.5
    ]
    return acceptor(arcs, dict(zip(rng.integers(1, size, 2), rng.choice(COSTS, 2), strict=True)))


def cyclic_acceptor(rng):
    arcs = zip(*rng.integers(3, size=(2, 8)), rng.integers(1, 4, 8), rng.choice(COSTS, 8), strict=True)
    return acceptor(list(arcs), dict(zip(rng.integers(3, size=2), rng.choice(COSTS, 2), strict=True)))


@settings(max_examples=100)
@given(RANDOM.map(lambda rng: forward_acceptor(rng, loops=True)))
def test_remove_epsilons_keeps_the_best_costs(fst):
    result = to_fst(build(remove_epsilons, to_graph(fst)))
    assert result.arcs["ilabel"].all()
    assert best_costs(result, LENGTH) == best_costs(fst, LENGTH)
    assert min_path_length(result) == min(map(len, paths(fst, LENGTH)), default=None)


@settings(max_examples=100)
@given(RANDOM.map(forward_acceptor), RANDOM.map(cyclic_acceptor))
def test_intersection_has_a_path_for_each_pair_of_paths(left, right):
    result = paths(to_fst(Normalizer(right).intersect(to_graph(left))), LENGTH)
    ours, theirs = paths(left, LENGTH), paths(right, LENGTH - 1)
    expected = {
        key: sorted(a + b for a in ours[key] for b in theirs[key]) for key in ours.keys() & theirs.keys()
    }
    assert {labels: sorted(costs) for labels, costs in result.items()} == expected


@settings(max_examples=100)
@given(RANDOM.map(lambda rng: forward_acceptor(rng, loops=True)))
def test_determinizing_and_minimizing_leave_the_best_path_of_each_sequence(fst):
    anything = Normalizer(acceptor([(0, 0, label, 0.0) for label in (1, 2, 3)], {0: 0.0}))
    deterministic = build(determinize, anything.intersect(to_graph(fst)))  # trimmed, with its epsilons
    minimal = build(minimize, deterministic)
    expected = {labels: [cost] for labels, cost in best_costs(fst, LENGTH).items()}
    assert paths(to_fst(deterministic), LENGTH) == paths(to_fst(minimal), LENGTH) == expected
    assert len(minimal.final) <= len(deterministic.final)


def test_minimize_merges_futures_that_differ_by_a_constant():
    fst = acceptor([(0, 1, 1, 0.0), (0, 2, 2, 0.0), (1, 3, 3, 1.0), (2, 4, 3, 2.5)], {3: 0.0, 4: 0.5})
    result = to_fst(build(minimize, to_graph(fst)))
    assert result.num_states == 3
    assert best_costs(result, 2) == {(1, 3): 1.0, (2, 3): 3.0}


def test_a_result_larger_than_the_usual_room_is_built_whole():
    size = 40_000
    line = acceptor([(state, state + 1, 1, 0.0) for state in range(size)], {size: 0.0})
    loop = acceptor([(0, 1, 1, 1.0), (1, 0, 1, 0.0)], {0: 0.0})
    result = to_fst(build(intersect, to_graph(line), to_graph(loop)))
    assert (result.num_states, result.arcs["weight"].sum()) == (size + 1, size / 2)
    np.testing.assert_array_equal(result.arcs["nextstate"], np.arange(1, size + 1))


@pytest.mark.parametrize("cost", [0.0, -1.0])
def test_a_cycle_of_epsilons_does_not_hang(cost):
    fst = acceptor([(0, 1, 0, cost), (1, 0, 0, cost), (1, 2, 5, 0.0)], {2: 0.0})
    assert list(paths(to_fst(build(remove_epsilons, to_graph(fst))), 3)) == [(5,)]

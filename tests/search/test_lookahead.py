import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.io.fst import Fst, offsets_of
from chain.search.grammar import prepare_grammar
from chain.search.lookahead import potential, prepare_lookahead

LABELS, FINAL_LABEL = 12, 5


def random_grammar(rng):
    source, label = np.nonzero(rng.random((4, LABELS + 1)) < 0.4)
    source, label = (part[(label != 0) & (label != FINAL_LABEL)] for part in (source, label))
    final = np.where(rng.random(4) < 0.5, rng.random(4), np.inf)
    return Fst.from_arcs(source, source, label, label, 5 * rng.random(len(label)), final)


def expected(fst, context, reach):
    arcs = fst.arcs[fst.offsets[context] : fst.offsets[context + 1]]
    costs = [*arcs["weight"][np.isin(arcs["ilabel"], reach)], *[fst.final[context]] * (FINAL_LABEL in reach)]
    return pytest.approx(-np.logaddexp.reduce(-np.array([np.inf, *costs])), abs=1 / 256)


@settings(deadline=None)
@given(st.integers(0, 10_000))
def test_a_potential_is_the_probability_within_reach(seed):
    rng = np.random.default_rng(seed)
    fst = random_grammar(rng)
    edges = [np.sort(rng.choice(LABELS + 1, 2 * rng.integers(1, 4), replace=False)) + 1 for _ in range(6)]
    intervals = [pairs.reshape(-1, 2) for pairs in 2 * edges]
    offsets = offsets_of(np.array([*map(len, intervals)]))
    tables = prepare_lookahead(
        prepare_grammar(fst, "G", "ilabel"), offsets, np.concatenate(intervals), FINAL_LABEL
    )
    for state, context in np.ndindex(len(intervals), fst.num_states):
        reach = [label for begin, end in intervals[state] for label in range(begin, end)]
        assert potential(tables, state, context) == expected(fst, context, reach)


def test_potentials_that_share_a_place_in_the_table_stay_apart():
    fst, size = Fst.from_arcs([0], [0], [1], [1], [2.0], np.array([np.inf])), (1 << 20) + 1
    intervals = 1 + np.arange(size)[:, None] + [0, 1]
    tables = prepare_lookahead(prepare_grammar(fst, "G", "ilabel"), np.arange(size + 1), intervals, 0)
    assert [potential(tables, state, 0) for state in (0, size - 1, 0)] == [2, np.inf, 2]
    assert (tables.memo != -1).sum() == 1

import dataclasses
import itertools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.errors import DataError
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst, offsets_of
from chain.lang.topology import chain_topology
from chain.search import composition, search
from chain.search.grammar import prepare_grammar
from chain.search.lookahead import prepare_lookahead
from chain.search.search import SearchGraph, SearchOptions
from chain.search.weights import Weights
from chain.search.word_lattice import determinize
from support.lattices import lattice_paths

MODEL = TransitionModel.from_tree(monophone_tree([(1,), (2,), (3,)]), chain_topology([1, 2, 3]))
NO_PRUNING = SearchOptions(beam=math.inf, lattice_beam=math.inf)
TOLERANCE = 2e-3  # determinization rounds costs to 1/1024


def random_graph(rng, num_states, num_arcs):
    """Arcs without input follow a hidden order of the states, so they make no cycle."""
    source, target = rng.integers(num_states, size=(2, num_arcs))
    source[:num_states] = np.arange(num_states)
    order = rng.permutation(num_states)
    silent = (order[source] < order[target]) & (rng.random(num_arcs) < 0.5)
    silent[:num_states] = False
    ilabel = np.where(silent, 0, rng.integers(1, MODEL.num_transition_ids + 1, num_arcs))
    olabel = rng.integers(1, 4, num_arcs) * (rng.random(num_arcs) < 0.4)
    final = np.where(rng.random(num_states) < 0.6, rng.random(num_states), np.inf)
    return Fst.from_arcs(
        source, target, ilabel, olabel, rng.uniform(-0.5, 2, num_arcs), final, num_states - 1
    )


def random_scores(rng, num_frames):
    return rng.normal(0, 2, (num_frames, MODEL.num_pdfs)).astype(np.float32)


def enumerate_paths(fst, scores):
    """Every complete path, as (words, graph cost, acoustic cost, transition-ids)."""

    def extend(state, words, graph, acoustic, ids):
        if len(ids) == len(scores) and np.isfinite(fst.final[state]):
            yield words, graph + float(fst.final[state]), acoustic, ids
        for label, word, weight, target in fst.arcs[fst.offsets[state] : fst.offsets[state + 1]].tolist():
            said = (*words, word) if word else words
            if not label:
                yield from extend(target, said, graph + weight, acoustic, ids)
            elif len(ids) < len(scores):
                score = float(scores[len(ids), MODEL.pdf[label]])
                yield from extend(target, said, graph + weight, acoustic - score, (*ids, label))

    return list(extend(fst.start, (), 0.0, 0.0, ()))


def path_cost(path):
    return float(path["graph"].sum(dtype=float) + path["acoustic"].sum(dtype=float))


@settings(max_examples=100)
@given(seed=st.integers(0, 10**6), num_frames=st.integers(0, 5), beam=st.sampled_from([0, 3, math.inf]))
def test_lattice_has_the_best_path_of_each_word_sequence(seed, num_frames, beam):
    rng = np.random.default_rng(seed)
    fst, scores = random_graph(rng, 5, 11), random_scores(rng, num_frames)
    paths = sorted(enumerate_paths(fst, scores), key=lambda path: -path[1] - path[2])
    with mock.patch.object(search, "_INITIAL_CAPACITY", 4):  # prune and grow as often as possible
        lattice = SearchGraph(fst, MODEL, "graph").search(scores, SearchOptions(math.inf, lattice_beam=beam))
    assert lattice.is_complete == bool(paths)
    if not paths:
        return
    compact, used = determinize(lattice, beam)
    assert used == beam
    assert (compact.fst.arcs["nextstate"] > compact.fst.sources).all()
    found = lattice_paths(compact)
    by_words = {words: (graph + acoustic, ids) for words, graph, acoustic, ids in found}
    assert len(by_words) == len(found)
    best = {words: graph + acoustic for words, graph, acoustic, _ in paths}
    for words, cost in best.items():
        if cost <= min(best.values()) + beam:
            assert by_words[words][0] == pytest.approx(cost, abs=TOLERANCE)
    for words, graph, acoustic, ids in found:
        costs = [path[1:3] for path in paths if (path[0], path[3]) == (words, ids)]
        assert np.abs(np.subtract(costs, (graph, acoustic))).sum(axis=1).min() < TOLERANCE


@given(seed=st.integers(0, 10**6), lm_weight=st.floats(0.3, 3), penalty=st.floats(-2, 2))
def test_rescoring_finds_the_best_path_under_the_weights(seed, lm_weight, penalty):
    rng = np.random.default_rng(seed)
    fst, scores = random_graph(rng, 5, 11), random_scores(rng, 4)
    fst.final[:] = 0
    paths = enumerate_paths(fst, scores)
    path = SearchGraph(fst, MODEL, "graph").search(scores, NO_PRUNING).best_path(Weights(lm_weight, penalty))
    found = (
        lm_weight * (path["graph"].sum() + penalty * np.count_nonzero(path["word"])) + path["acoustic"].sum()
    )
    expected = min(
        lm_weight * (graph + penalty * len(words)) + acoustic for words, graph, acoustic, _ in paths
    )
    assert found == pytest.approx(expected, abs=1e-4)


def test_pruning_on_the_way_changes_nothing_in_a_long_utterance():
    rng = np.random.default_rng(0)
    graph, scores = SearchGraph(random_graph(rng, 300, 1200), MODEL, "graph"), random_scores(rng, 1000)
    lattices = []
    for capacity in (64, 1 << 22):
        with mock.patch.object(search, "_INITIAL_CAPACITY", capacity):
            lattices.append(graph.search(scores, SearchOptions(lattice_beam=2)))
    assert_array_equal(lattices[0].links, lattices[1].links)
    assert np.count_nonzero(lattices[0].best_path(Weights())["transition_id"]) == 1000


@pytest.mark.parametrize(
    "opts", [SearchOptions(math.inf, 5, 0, math.inf), SearchOptions(1e-6, 7000, 5, math.inf)]
)
def test_limits_on_active_states(opts):
    """Twenty parallel loops: exactly the five that start best go on."""
    loops = np.arange(1, 21)
    costs = np.random.default_rng(0).permutation(20)
    arcs = np.append(0 * loops, loops), np.tile(loops, 2), 1, np.append(loops, 0 * loops)
    fst = Fst.from_arcs(*arcs, np.append(costs, 0 * loops), np.zeros(21))
    lattice = SearchGraph(fst, MODEL, "graph").search(np.zeros((3, MODEL.num_pdfs)), opts)
    assert set(lattice.links["word"]) == {0, *loops[costs < 5]}


@pytest.mark.parametrize("scale", [0.1, 0])
def test_flat_scores_get_a_narrower_beam(scale):
    rng = np.random.default_rng(1)
    fst = random_graph(rng, 20, 100)
    fst.final[:], fst.arcs["weight"] = 0, scale * fst.arcs["weight"]
    lattice = SearchGraph(fst, MODEL, "graph").search(scale * random_scores(rng, 40), SearchOptions())
    compact, beam = determinize(lattice, 8.0)
    assert beam < 8
    costs = np.full(compact.fst.num_states, np.inf)
    costs[0] = 0
    for source, arc, acoustic in zip(compact.fst.sources, compact.fst.arcs, compact.acoustic, strict=True):
        costs[arc["nextstate"]] = min(costs[arc["nextstate"]], costs[source] + arc["weight"] + acoustic)
    best = (costs + compact.fst.final + compact.final_acoustic).min()
    assert best == pytest.approx(path_cost(lattice.best_path(Weights())), abs=TOLERANCE)


def test_dead_ends_and_unusable_graphs():
    one_frame = SearchGraph(Fst.from_arcs([0], [1], 1, 0, 0, [np.inf, 0]), MODEL, "graph")
    assert one_frame.search(np.zeros((2, MODEL.num_pdfs)), SearchOptions()) is None
    with pytest.raises(DataError, match="HCLG: has a cycle"):
        SearchGraph(Fst.from_arcs([0, 1], [1, 0], 0, 0, 0, [0, 0]), MODEL, "HCLG")
    with pytest.raises(DataError, match="HCLG: has input label 99"):
        SearchGraph(Fst.from_arcs([0], [0], 99, 0, 0, [0]), MODEL, "HCLG")


@given(seed=st.integers(0, 10**6), cuts=st.lists(st.integers(0, 60), max_size=5).map(sorted))
def test_chunks_give_the_whole_and_the_best_path_so_far(seed, cuts):
    rng, opts = np.random.default_rng(seed), SearchOptions(beam=6, lattice_beam=2)
    fst, scores = random_graph(rng, 30, 120), random_scores(rng, 60)
    graph = SearchGraph(fst, MODEL, "graph")
    ends_anywhere = SearchGraph(dataclasses.replace(fst, final=np.zeros(30, np.float32)), MODEL, "graph")
    with mock.patch.object(search, "_INITIAL_CAPACITY", 16):
        stream = graph.begin(opts)
    for start, end in itertools.pairwise([0, *cuts, 60]):
        stream.finish()  # a partial result disturbs nothing
        stream.advance(scores[start:end])
        best = ends_anywhere.search(scores[:end], opts).best_path(Weights())
        assert path_cost(stream.best_path()) == pytest.approx(path_cost(best), abs=1e-4)
        assert np.count_nonzero(stream.best_path()["transition_id"]) == end
    gap, lattice = stream.final_relative_cost, stream.finish()
    assert_array_equal(lattice.links, graph.search(scores, opts).links)
    path = lattice.best_path(Weights())
    total = path_cost(path) + lattice.final[path["target"][-1]] if lattice.is_complete else np.inf
    assert gap == pytest.approx(total - path_cost(best), abs=1e-4)


def random_grammar(rng, num_states=4, num_arcs=10):
    """Words 1 to 3 write 11 to 13. Back-off arcs, which read 4 or nothing, lead to lower states."""
    source, target = rng.integers(num_states, size=(2, num_arcs))
    word = rng.integers(1, 4, num_arcs) * ~((target < source) & (rng.random(num_arcs) < 0.7))
    labels = np.where(word, word, rng.choice([0, 4])), np.where(word, word + 10, 0)
    final = np.where(rng.random(num_states) < 0.6, rng.random(num_states), np.inf)
    return Fst.from_arcs(source, target, *labels, rng.uniform(-0.5, 3, num_arcs), final, num_states - 1)


def grammar_cost(fst, words, state):
    """Of the best path that writes `words`."""
    costs = [np.inf if words else fst.final[state]]
    for _, word, weight, target in fst.arcs[fst.offsets[state] : fst.offsets[state + 1]].tolist():
        if not word or (word,) == words[:1]:
            costs.append(weight + grammar_cost(fst, words[bool(word) :], target))
    return min(costs)


def reach(fst, final_label=5):
    sets = [{final_label} if cost < np.inf else set() for cost in fst.final]
    for _, (source, arc) in itertools.product(sets, list(zip(fst.sources, fst.arcs, strict=True))):
        sets[source] |= {arc["olabel"]} if arc["olabel"] else sets[arc["nextstate"]]
    intervals = [(label, label + 1) for labels in sets for label in sorted(labels)]
    return (
        offsets_of(np.array(list(map(len, sets)))),
        np.array(intervals, np.int32).reshape(-1, 2),
        final_label,
    )


@settings(max_examples=100)
@given(seed=st.integers(0, 10**6), num_frames=st.integers(0, 4))
def test_lookahead_gives_the_paths_of_the_composition(seed, num_frames):
    rng = np.random.default_rng(seed)
    hcl, grammar, scores = random_graph(rng, 5, 11), random_grammar(rng), random_scores(rng, num_frames)
    expected = {}
    for labels, graph, acoustic, _ in enumerate_paths(hcl, scores):
        words = tuple(label + 10 for label in labels)
        if (cost := graph + acoustic + grammar_cost(grammar, words, grammar.start)) < np.inf:
            expected[words] = min(cost, expected.get(words, np.inf))
    hcl.arcs["ilabel"][hcl.arcs["ilabel"] == 0] = 99
    lookahead = prepare_lookahead(prepare_grammar(grammar, "G", "ilabel"), *reach(hcl))
    small_buffer = mock.patch.multiple(composition, _CAPACITY=100, _DIRECTORY_SIZE=4)
    with mock.patch.object(search, "_INITIAL_CAPACITY", 4), small_buffer:
        lattice = SearchGraph(hcl, MODEL, "HCL", lookahead, [99]).search(scores, NO_PRUNING)
    assert (lattice is not None and lattice.is_complete) == bool(expected)
    if expected:
        paths = lattice_paths(determinize(lattice, math.inf)[0])
        found = {words: graph + acoustic for words, graph, acoustic, _ in paths}
        assert found == pytest.approx(expected, abs=TOLERANCE)


def test_a_state_that_outgrows_the_buffer_is_refused():
    hcl = Fst.from_arcs([0] * 3, [0] * 3, 1, [1, 2, 3], 0, [0])
    lookahead = prepare_lookahead(prepare_grammar(hcl, "G", "olabel"), *reach(hcl))
    with mock.patch.object(composition, "_CAPACITY", 2), pytest.raises(DataError, match="millions of arcs"):
        SearchGraph(hcl, MODEL, "HCL", lookahead).search(np.zeros((1, MODEL.num_pdfs)), NO_PRUNING)

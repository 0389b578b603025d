"""The phone LM, the denominator graph and the normalization FST."""

import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.cli import chain_est_phone_lm, chain_make_den_fst
from chain.errors import DataError, OptionError
from chain.io.fst import read_fst, write_fst
from chain.io.stream import write_object
from chain.lm import phone_lm
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm
from chain.objective import reference
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.normalization import initial_probs
from support.decoding_graphs import assert_same_language, path_cost
from support.numerators import CONTEXTS, acceptor, paths, random_phones, random_system

SENTENCES = st.lists(
    st.lists(st.integers(1, 4), min_size=1, max_size=8).map(np.array), min_size=1, max_size=12
)


@given(SENTENCES, st.integers(2, 5))
def test_an_unpruned_model_has_the_relative_frequencies(sentences, order):
    fst = estimate_phone_lm(sentences, PhoneLmOptions(order, 10_000, 1))
    padded = [(0, *sentence.tolist(), 0) for sentence in sentences]
    events = [[row[max(0, i + 1 - order) : i + 1] for i in range(1, len(row))] for row in padded]
    counts = Counter(event for row in events for event in row)
    totals = Counter(event[:-1] for row in events for event in row)
    for sentence, row in zip(sentences, events, strict=True):
        expected = -sum(math.log(counts[event] / totals[event[:-1]]) for event in row)
        assert path_cost(fst, sentence, sentence) == pytest.approx(expected, abs=1e-5)


@given(SENTENCES, st.integers(2, 5), st.integers(0, 6))
def test_a_pruned_model_is_stochastic_and_accepts_its_data(sentences, order, extra):
    fst = estimate_phone_lm(sentences, PhoneLmOptions(order, extra, 2))
    assert fst.num_states <= len({0, *np.concatenate(sentences)}) + extra
    mass = np.bincount(fst.sources, np.exp(-fst.arcs["weight"]), fst.num_states) + np.exp(-fst.final)
    np.testing.assert_allclose(mass, 1, atol=1e-6)
    assert all(path_cost(fst, sentence, sentence) < math.inf for sentence in sentences)


def test_counting_in_batches_changes_nothing(monkeypatch):
    sentences, opts = random_phones(60, phones=[1, 7, 30_000, 65_535]), PhoneLmOptions(6, 30, 2)
    whole = estimate_phone_lm(sentences, opts)
    monkeypatch.setattr(phone_lm, "_BATCH_PHONES", 50)
    assert estimate_phone_lm(sentences, opts) == whole


def test_counting_takes_memory_for_the_model_and_not_for_the_corpus():
    def peak(copies):
        sentences = itertools.repeat(np.arange(1000) % 7 + 1, copies)
        tracemalloc.start()
        try:
            estimate_phone_lm(sentences)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.5 * peak(300)


def test_unusable_phone_sequences_are_refused():
    with pytest.raises(DataError, match="no phones"):
        estimate_phone_lm([])
    with pytest.raises(DataError, match="entry 2 has a phone outside"):
        estimate_phone_lm([np.array([1]), np.array([2, 0])])
    with pytest.raises(OptionError, match="--no-prune-ngram-order=3 is above"):
        estimate_phone_lm([np.array([1])], PhoneLmOptions(ngram_order=2))


@pytest.mark.parametrize("width, central", CONTEXTS)
def test_a_path_costs_its_phones_and_its_transitions(width, central):
    tree, model = random_system(width, central)
    sentences = random_phones(30)
    lm = estimate_phone_lm(sentences, PhoneLmOptions(3, 5, 2))
    den_fst, rng = make_den_fst(tree, model, lm), np.random.default_rng(0)
    for phones in sentences[:10]:
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(phones, (central, width - 1 - central)), width
        )
        durations = rng.integers(1, 4, len(phones))
        classes = np.concatenate([np.minimum(np.arange(duration), 1) for duration in durations])
        labels = tree.pdfs(windows.repeat(durations, axis=0), classes) + 1
        expected = path_cost(lm, phones, phones) + len(labels) * math.log(2)
        # Each of the six minimizations rounds weights to 0.01; the errors mostly cancel.
        assert path_cost(den_fst, labels, labels) == pytest.approx(expected, abs=0.01 * (len(labels) + 2))


def test_the_normalization_fst_starts_and_ends_anywhere():
    den_fst = acceptor([(0, 1, 1, 0.5), (0, 0, 2, 1.0), (1, 1, 1, 2.0), (1, 0, 3, 0.25)], {1: 1.0})
    initial = initial_probs(den_fst)
    np.testing.assert_allclose(initial, reference.initial_probs(den_fst), rtol=1e-6)
    costs, found = -np.log(initial), paths(make_normalization_fst(den_fst), 2)
    assert found[(3, 2)] == pytest.approx([costs[1] + 0.25 + 1.0])
    assert found[(1,)] == pytest.approx([min(costs[0] + 0.5, costs[1] + 2.0)])
    assert (2, 3) not in found


def test_parts_of_different_systems_are_refused():
    (tree, model), lm = random_system(), estimate_phone_lm(random_phones(9))
    with pytest.raises(DataError, match="has phone 9, which the transition model lacks"):
        make_den_fst(tree, model, estimate_phone_lm([np.array([1, 9])]))
    with pytest.raises(DataError, match="take both from one system"):
        make_den_fst(random_system(1, 0)[0], model, lm)
    with pytest.raises(DataError, match="do not match"):
        make_den_fst(tree, random_system(phones=[1, 2, 3, 5])[1], estimate_phone_lm([np.array([5])]))
    with pytest.raises(DataError, match="at most 3 phones of context"):
        make_den_fst(*random_system(4, 2), lm)


def assert_same_graph(ours, kaldis):
    """The numbering of states may differ; pushing stops within 1e-5 of its limit on each weight."""
    assert (ours.num_states, ours.num_arcs) == (kaldis.num_states, kaldis.num_arcs)
    np.testing.assert_allclose(np.sort(ours.arcs["weight"]), np.sort(kaldis.arcs["weight"]), atol=1e-4)
    assert_same_language(ours, kaldis, tolerance_per_label=2e-5, paths=10)


@pytest.mark.parametrize("system", ["lattice", "e2e"])
def test_the_programs_give_the_golden_graphs(golden, tmp_path, system):
    folder, lm = golden / system, str(tmp_path / "lm.fst")
    assert chain_est_phone_lm.main(["--num-extra-lm-states=2000", f"ark:{folder}/phone_seqs.txt", lm]) == 0
    assert read_fst(lm) == read_fst(folder / "phone_lm.fst")
    outputs = [str(tmp_path / name) for name in ("den.fst", "normalization.fst")]
    assert chain_make_den_fst.main([f"{folder}/tree", f"{folder}/0.trans_mdl", lm, *outputs]) == 0
    for name in ("den.fst", "normalization.fst"):
        assert_same_graph(read_fst(tmp_path / name), read_fst(folder / name))


@pytest.mark.parametrize(
    "order, no_prune, extra", [(4, 3, 100), (2, 1, 0), (2, 2, 5), (4, 1, 300), (5, 2, 500)]
)
def test_pruning_is_kaldis(kaldi, golden, tmp_path, order, no_prune, extra):
    flags = [f"--ngram-order={order}", f"--no-prune-ngram-order={no_prune}", f"--num-extra-lm-states={extra}"]
    phones = f"ark:{golden}/lattice/phone_seqs.txt"
    kaldi(f"chain-est-phone-lm {' '.join(flags)} {phones} {tmp_path}/kaldi.fst")
    assert chain_est_phone_lm.main([*flags, phones, f"{tmp_path}/ours.fst"]) == 0
    assert read_fst(tmp_path / "ours.fst") == read_fst(tmp_path / "kaldi.fst")


@pytest.mark.parametrize("long_hmms", [False, True])
@pytest.mark.parametrize("width, central", CONTEXTS)
def test_any_context_and_topology_gives_kaldis_language(kaldi, tmp_path, width, central, long_hmms):
    (tree, model), lm = (
        random_system(width, central, long_hmms=long_hmms),
        estimate_phone_lm(random_phones(40)),
    )
    write_object(tmp_path / "tree", tree.write)
    write_object(tmp_path / "mdl", model.write)
    write_fst(tmp_path / "lm", lm)
    kaldi("chain-make-den-fst tree mdl lm den norm", cwd=tmp_path)
    ours, kaldis = make_den_fst(tree, model, lm), read_fst(tmp_path / "den")
    assert ours.num_arcs <= 1.05 * kaldis.num_arcs
    # Where the two merge states in another order, they round to 0.01 differently.
    assert_same_language(ours, kaldis, tolerance_per_label=0.01, paths=10)

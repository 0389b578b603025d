"""Every back end of the denominator against the float64 reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainError, ChainTrainingOptions, DenominatorComputation, DenominatorGraph
from chain.io.fst import Fst
from chain.objective import reference
from chain.objective.banks import order_in_runs
from chain.objective.batch_shape import BatchShape
from chain.objective.den_cpu import CpuDenominator
from chain.objective.den_shared import SharedDenominator, choose_shape
from chain.objective.den_tiled import TiledDenominator
from chain.objective.denominator import denominator_pass
from cudamatrix import threads
from cudamatrix.device import CPU, Device
from support.objective import random_den_fst, random_output

ATOL = 1e-5  # float32 sums; an exponent of size 30 carries 2e-6, and the GPU's packed weights 1e-6


def forward_backward(device, graph, output, lengths, leak=0.1):
    opts = ChainTrainingOptions(leaky_hmm_coefficient=leak)
    computation = DenominatorComputation(opts, graph, len(lengths), device.array(output), lengths=lengths)
    log_prob, occupancy = float(computation.forward()), device.zeros(output.shape)
    computation.backward(1.0, occupancy)
    return log_prob, device.to_host(occupancy)


def check(device, fst, output, lengths, leak=0.1, atol=ATOL):
    log_prob, occupancy = forward_backward(
        device, DenominatorGraph(fst, output.shape[1]), output, lengths, leak
    )
    initial, total, expected = reference.initial_probs(fst), 0.0, np.zeros(output.shape)
    for sequence in np.flatnonzero(lengths):
        rows = slice(sequence, lengths[sequence] * len(lengths), len(lengths))
        part, expected[rows] = reference.denominator(fst, initial, output[rows], leak)
        total += part
    assert log_prob == pytest.approx(total, abs=2e-6 * sum(lengths))
    assert_allclose(occupancy, expected, atol=atol, rtol=0)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    states=st.integers(1, 60),
    pdfs=st.integers(1, 70),
    lengths=st.lists(st.integers(0, 7), min_size=1, max_size=5),
    leak=st.sampled_from([1e-5, 0.1, 0.9]),
)
def test_random_graphs_and_lengths(back_end, seed, states, pdfs, lengths, leak):
    rng = np.random.default_rng(seed)
    check(
        back_end, random_den_fst(rng, states, pdfs), random_output(rng, 7 * len(lengths), pdfs), lengths, leak
    )


@pytest.mark.parametrize("count", [33, 131])
def test_many_sequences(back_end, count):
    rng = np.random.default_rng(0)
    check(back_end, random_den_fst(rng), random_output(rng, 3 * count, 23), rng.integers(1, 4, count))


@pytest.mark.parametrize("count", [3, 133])
def test_blocks_that_keep_step_may_differ_in_length(gpu, monkeypatch, count):
    monkeypatch.setattr("chain.objective.den_shared.PAIRED_BYTES", -np.inf)
    rng = np.random.default_rng(0)
    check(gpu, random_den_fst(rng), random_output(rng, 5 * count, 23), rng.permutation(count) * 5 % 6)


def test_calls_that_come_again_follow_their_arguments(back_end):
    """A GPU replays those with the same addresses."""
    rng = np.random.default_rng(0)
    graphs = [DenominatorGraph(random_den_fst(rng), 23) for _ in range(2)]
    output, deriv = back_end.empty((6, 23)), back_end.empty((6, 23))
    for graph, leak, weight in [(0, 0.1, 1)] * 4 + [(1, 0.1, 1), (0, 0.2, 1), (0, 0.1, 2), (0, 0.1, 1)]:
        back_end.upload(output, scores := random_output(rng, 6, 23))
        back_end.fill_zero(deriv)
        opts, fst = ChainTrainingOptions(leaky_hmm_coefficient=leak), graphs[graph].fst
        DenominatorComputation(opts, graphs[graph], 1, output).backward(weight, deriv)
        _, expected = reference.denominator(fst, reference.initial_probs(fst), scores, leak)
        assert_allclose(back_end.to_host(deriv) / weight, expected, atol=ATOL, rtol=0)


def test_long_rows_and_several_states_to_a_thread(back_end):
    rng = np.random.default_rng(1)
    check(back_end, random_den_fst(rng, 1100, 1300, degree=5), random_output(rng, 5 * 3, 1300), [5, 4, 2])


@pytest.mark.parametrize("leak", [1e-5, 0.1])
def test_outputs_far_out_of_range(back_end, leak):
    rng = np.random.default_rng(2)
    output = random_output(rng, 12 * 3, 23, deviation=25)
    output[3:9], output[15:21] = -50, 50
    check(back_end, random_den_fst(rng), output, [12, 12, 11], leak)


def test_a_minute_of_speech(back_end):
    rng = np.random.default_rng(3)
    check(back_end, random_den_fst(rng), random_output(rng, 2000, 23), [2000], atol=1e-4)  # rounding adds up


def permutation_fst(rng, size):
    """Each state has two arcs in and two out, and is entered by one of 50 pdfs."""
    source, dest = np.repeat(np.arange(size), 2), rng.permutation(2 * size) % size
    return Fst.from_arcs(source, dest, dest % 50 + 1, dest % 50 + 1, rng.random(2 * size), np.zeros(size))


def test_states_that_share_their_pdfs(back_end):
    """So many that each thread's states come in runs, of several lengths."""
    rng, size = np.random.default_rng(9), 3700
    loops, dest = np.arange(size), rng.permutation(2 * size) % size
    kind = np.where(loops < 2800, loops % 4, loops % 200)
    labels = np.concatenate([kind[dest] + 1, kind + 201])
    costs = np.concatenate([rng.random(2 * size), 0.7 + (loops % 97 == 0)])
    fst = Fst.from_arcs(
        np.r_[loops.repeat(2), loops], np.r_[dest, loops], labels, labels, costs, np.zeros(size)
    )
    assert order_in_runs(DenominatorGraph(fst, 400).factored, 512)[1].max() >= 2
    check(back_end, fst, random_output(rng, 4 * 2, 400), [4, 3])


def test_more_than_65535_states(device):
    rng = np.random.default_rng(4)
    check(device, permutation_fst(rng, 66_000), random_output(rng, 3 * 2, 50), [3, 2])


def path_of(graph, device, shape):
    sums = device.empty((2, shape.num_sequences), np.float64)
    return type(denominator_pass(graph, 0.1, device, shape, sums, device.empty))


@pytest.mark.parametrize(("states", "path"), [(5888, SharedDenominator), (5889, TiledDenominator)])
def test_a_48_kb_card_on_both_sides_of_its_limit(gpu, monkeypatch, states, path):
    monkeypatch.setattr(gpu, "shared_memory_per_block", 48 * 1024)
    rng = np.random.default_rng(8)
    fst = permutation_fst(rng, states)
    assert path_of(DenominatorGraph(fst, 50), gpu, BatchShape(2, 3)) is path
    check(gpu, fst, random_output(rng, 3 * 2, 50), [3, 2])


def test_each_back_end_of_these_tests_is_the_path_that_it_names(back_end, request):
    graph = DenominatorGraph(random_den_fst(np.random.default_rng(0)), 23)
    chosen = path_of(graph, back_end, BatchShape(3, 2))
    expected = {
        "cpu": (CpuDenominator, None),
        "one-sequence-blocks": (SharedDenominator, 1),
        "two-sequence-blocks": (SharedDenominator, 2),
        "48-kB-card": (SharedDenominator, 2),
        "tiled": (TiledDenominator, None),
    }[request.node.callspec.params["back_end"]]
    assert (chosen, getattr(choose_shape(graph, back_end, 3), "sequences", None)) == expected


def test_weights_too_far_apart_to_pack(device):
    fst = Fst.from_arcs([0, 0, 1, 2], [1, 2, 0, 0], [1, 2, 3, 3], [1, 2, 3, 3], [0, 30, 0, 0], np.zeros(3))
    check(device, fst, np.tile(np.float32([-15, 15, 0]), (4, 1)), [4])


def test_a_state_that_nothing_reaches_cannot_overflow(back_end):
    fst = Fst.from_arcs([0, 1, 1], [0, 1, 0], [1, 2, 1], [1, 2, 1], 0.0, np.zeros(2))
    check(back_end, fst, np.tile(np.float32([-5, 5]), (40, 1)), [40])


def test_a_graph_of_one_self_loop(back_end):
    check(back_end, Fst.from_arcs([0], [0], 2, 2, 0.5, np.zeros(1)), np.ones((3, 2), np.float32), [3])


@pytest.mark.parametrize(("pdfs", "first"), [(23, 1), (24, 0), (24, 3), (600, 2)])
def test_backward_adds_to_a_view_and_can_be_repeated(back_end, pdfs, first):
    """A GPU adds in fours to the rows whose addresses allow it."""
    rng, columns = np.random.default_rng(5), slice(first, first + pdfs)
    graph = DenominatorGraph(random_den_fst(rng, num_pdfs=pdfs), pdfs)
    output, start = random_output(rng, 8, pdfs + 3), random_output(rng, 8, pdfs + 6)
    _, occupancy = forward_backward(back_end, graph, output[:, 3:].copy(), [4, 3])
    opts, deriv = ChainTrainingOptions(leaky_hmm_coefficient=0.1), back_end.array(start)
    computation = DenominatorComputation(opts, graph, 2, back_end.array(output)[:, 3:], lengths=[4, 3])
    computation.backward(-1.0, deriv[:, columns])
    computation.backward(0.25, deriv[:, columns])
    start[:, columns] -= 0.75 * occupancy
    assert_allclose(back_end.to_host(deriv), start, atol=1e-6)


def test_a_sequence_does_not_depend_on_its_neighbours_or_its_padding(back_end):
    rng = np.random.default_rng(6)
    graph, output = DenominatorGraph(random_den_fst(rng), 23), random_output(rng, 6 * 3, 23)
    output[1 + 3 * 3 :: 3], output[0] = np.nan, np.inf
    log_prob, together = forward_backward(back_end, graph, output, [6, 3, 5])
    _, alone = forward_backward(back_end, graph, output[1:10:3].copy(), [3])
    assert np.isnan(log_prob) and not together[0::3].any() and not together[10::3].any()
    assert_array_equal(together[1:10:3], alone)


def test_the_number_of_threads_changes_nothing(monkeypatch):
    rng = np.random.default_rng(7)
    arguments = CPU, DenominatorGraph(random_den_fst(rng), 23), random_output(rng, 4 * 50, 23), [4] * 50
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "num_threads", lambda count=count: count)
        monkeypatch.setattr(threads, "_pool", lambda count=count: threads._Pool(count - 1))
        results.append(forward_backward(*arguments))
    assert results[0][0] == results[1][0]
    assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize(
    ("kilobytes", "num_sequences", "sequences_to_a_block"),
    [(227, 128, 2), (227, 64, 1), (99, 128, 1), (48, 128, None)],
)
def test_the_kernel_follows_the_card_and_the_batch(kilobytes, num_sequences, sequences_to_a_block):
    card = Device()
    card.shared_memory_per_block, card.num_multiprocessors = 1024 * kilobytes, 132
    states = np.arange(10_000)
    graph = DenominatorGraph(Fst.from_arcs(states, np.roll(states, 1), 1, 1, 0.0, np.zeros(10_000)), 3000)
    assert getattr(choose_shape(graph, card, num_sequences), "sequences", None) == sequences_to_a_block


@pytest.mark.parametrize(
    ("shape", "dtype", "lengths", "message"),
    [
        ((6, 24), np.float32, None, "24 outputs.*23 pdfs"),
        ((7, 23), np.float32, None, "each of 2 sequences"),
        ((0, 23), np.float32, None, "each of 2 sequences"),
        ((6, 23), np.float64, None, "must be float32"),
        ((6, 23), np.float32, [3, 4], "from 0 to 3"),
        ((6, 23), np.float32, [3, -1], "from 0 to 3"),
        ((6, 23), np.float32, [3], "must be 2 whole numbers"),
    ],
)
def test_bad_arguments_are_refused(shape, dtype, lengths, message):
    graph = DenominatorGraph(random_den_fst(np.random.default_rng(0)), 23)
    with pytest.raises(ChainError, match=message):
        DenominatorComputation(ChainTrainingOptions(), graph, 2, np.zeros(shape, dtype), lengths=lengths)

"""The whole objective against the float64 reference."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain import (
    ChainError,
    ChainTrainingOptions,
    DenominatorGraph,
    Supervision,
    compute_chain_objf_and_deriv,
)
from chain.io.fst import COMPACT_HEADER_BYTES, Fst
from chain.io.stream import Reader, to_bytes
from chain.objective import numerator_batch
from chain.objective.batch_shape import BatchShape
from chain.objective.eager import ChainResult, EagerObjective, Head, make_head
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.numerator_split import sequence_graphs
from chain.objective.objective import ChainObjective
from chain.supervision.supervision import merge_supervision
from cudamatrix.device import BFLOAT16, CPU
from cudamatrix.matrix import CuMatrix
from support.objective import (
    expected_objective,
    random_constrained,
    random_den_fst,
    random_numerator,
    random_output,
    random_supervision,
)

PDFS = 23
OPTS = ChainTrainingOptions(l2_regularize=1e-3, leaky_hmm_coefficient=0.1)
GRAPH = DenominatorGraph(random_den_fst(np.random.default_rng(0), 40, PDFS), PDFS)
ATOL = 1e-5  # as for the denominator alone


def prepared(device, supervision, output, deriv_weights=None):
    """What a training step computes, in the form of a call's result."""
    batch = NumeratorBatch.from_supervision(supervision, deriv_weights)
    objective = ChainObjective(OPTS, GRAPH, device, batch.num_sequences, batch.num_frames, batch.capacity)
    deriv, posteriors = (CuMatrix(device.array(np.full(output.shape, np.nan, np.float32))) for _ in range(2))
    objective.run(
        device.array(batch.data), CuMatrix(output), deriv, lambda: objective.write_posteriors(posteriors)
    )
    return ChainResult(*objective.totals, deriv.array, posteriors.array)


def check(device, supervision, fsts, lengths, output, deriv_weights=None, atol=ATOL, dropped=0):
    """Both ways to the objective. Only a call puts the derivative weights on the posteriors."""
    expected = expected_objective(OPTS, GRAPH.fst, fsts, lengths, output, supervision.weight)
    output, by_row = device.array(output), 1 if deriv_weights is None else deriv_weights[:, None]
    called = compute_chain_objf_and_deriv(OPTS, GRAPH, supervision, output, deriv_weights=deriv_weights)
    for result, by_xent_row in ((called, by_row), (prepared(device, supervision, output, deriv_weights), 1)):
        assert float(result.objf) == pytest.approx(expected.objf, abs=2e-6 * sum(lengths))
        assert float(result.l2_term) == pytest.approx(expected.l2_term, rel=1e-6)
        assert (float(result.weight), float(result.num_dropped)) == (expected.weight, dropped)
        deriv = device.to_host(result.deriv)
        assert_allclose(deriv, by_row * expected.deriv, atol=atol, rtol=0)
        assert_allclose(
            device.to_host(result.xent_deriv), by_xent_row * expected.xent_deriv, atol=atol, rtol=0
        )
        assert not deriv[~expected.deriv.any(axis=1)].any()


@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    weight=st.sampled_from([1.0, 0.5]),
    deviation=st.sampled_from([2, 20]),
)
def test_per_sequence_numerators(back_end, seed, lengths, weight, deviation):
    rng = np.random.default_rng(seed)
    supervision = random_supervision(rng, lengths, PDFS, frames_per_sequence=9, weight=weight)
    output, deriv_weights = (
        random_output(rng, 9 * len(lengths), PDFS, deviation),
        rng.random(9 * len(lengths)),
    )
    check(back_end, supervision, supervision.e2e_fsts, lengths, output, deriv_weights)


@settings(max_examples=8)
@given(seed=st.integers(0, 999), count=st.integers(1, 5), length=st.integers(1, 6))
def test_merged_constrained_numerators(device, seed, count, length):
    rng = np.random.default_rng(seed)
    fsts = [random_constrained(rng, length, PDFS) for _ in range(count)]
    supervision = merge_supervision([Supervision.constrained(fst, length, PDFS) for fst in fsts])
    check(device, supervision, fsts, [length] * count, random_output(rng, count * length, PDFS))


def test_a_long_utterance_whose_likeliest_prefixes_cannot_finish(device):
    """Outputs favour lingering in the first states by thousands of nats, beyond any per-frame scaling."""
    rng = np.random.default_rng(1)
    supervision, output = random_supervision(rng, [600], PDFS), random_output(rng, 600, PDFS)
    output[:, supervision.e2e_fsts[0].arcs["ilabel"][:5] - 1] += 20
    check(device, supervision, supervision.e2e_fsts, [600], output, atol=1e-4)


def test_a_numerator_whose_states_have_very_many_arcs(device):
    """A whole warp shares each such state, and there are more states than threads."""
    rng, size = np.random.default_rng(7), 600
    source = np.r_[np.zeros(size - 1, int), np.arange(1, size), np.arange(size)]
    dest = np.r_[np.arange(1, size), np.full(size - 1, size - 1), np.arange(size)]
    labels = rng.integers(PDFS, size=len(source)) + 1
    fst = Fst.from_arcs(source, dest, labels, labels, rng.uniform(0, 3, len(source)), np.zeros(size))
    supervision = Supervision.per_sequence([fst, fst], [4, 3], PDFS)
    check(device, supervision, [fst, fst], [4, 3], random_output(rng, 8, PDFS))


@pytest.mark.parametrize("fault", ["too short", "empty graph", np.nan, np.inf, -np.inf])
def test_a_bad_sequence_is_dropped_alone_and_counted(back_end, fault):
    rng = np.random.default_rng(2)
    fsts, output = [random_numerator(rng, 5, PDFS) for _ in range(3)], random_output(rng, 5 * 3, PDFS)
    if isinstance(fault, str):
        fsts[1] = (
            random_numerator(rng, 40, PDFS) if fault == "too short" else Fst.from_arcs([], [], [], [], [], [])
        )
    else:
        output[3 * 3 + 1, 7] = fault
    supervision = Supervision.per_sequence(fsts, [5, 5, 4], PDFS)
    check(back_end, supervision, fsts, [5, 0, 4], output, dropped=1)


def test_a_captured_objective_serves_other_batches_from_a_dirty_workspace(back_end):
    rng, workspace = np.random.default_rng(3), []

    def allocate(shape, dtype):
        workspace.append(back_end.empty(shape, dtype))
        return workspace[-1]

    supervisions = [random_supervision(rng, lengths, PDFS) for lengths in ([6, 6, 6], [2, 6, 5])]
    first, second = map(NumeratorBatch.from_supervision, supervisions)
    assert first.capacity == second.capacity
    objective = ChainObjective(OPTS, GRAPH, back_end, 3, 6, first.capacity, allocate)
    numerators, wide = (
        back_end.zeros(first.capacity.words, np.int32),
        back_end.array(random_output(rng, 3 * 18, 32)),
    )
    output, deriv, posteriors = (CuMatrix(wide[start : start + 18, :PDFS]) for start in (0, 18, 36))
    before = back_end.to_host(wide)
    write = partial(objective.write_posteriors, posteriors)
    replay = back_end.capture(lambda: objective.run(numerators, output, deriv, write))
    for supervision, batch in zip(supervisions, (first, second), strict=True):
        for array in workspace:
            array.view(np.uint8).fill(255)
        back_end.upload(numerators[: batch.data.size], batch.data)
        replay()
        expected = prepared(back_end, supervision, output)
        assert back_end.to_host(objective.totals).tolist() == [
            expected.objf,
            expected.l2_term,
            expected.weight,
            0,
        ]
        assert_array_equal(back_end.to_host(deriv.array), back_end.to_host(expected.deriv))
        assert_array_equal(back_end.to_host(posteriors.array), back_end.to_host(expected.xent_deriv))
    assert_array_equal(back_end.to_host(wide)[:, PDFS:], before[:, PDFS:])


def test_calls_that_come_again_follow_their_arguments(back_end):
    """A GPU replays those with the same addresses."""
    rng, output = np.random.default_rng(4), back_end.empty((5 * 2, PDFS))
    for number, opts in enumerate([OPTS] * 5 + [replace(OPTS, leaky_hmm_coefficient=0.2), OPTS]):
        lengths, weight = [5, rng.integers(1, 6)], 1 + number / 8
        supervision = random_supervision(rng, lengths, PDFS, weight=weight)
        back_end.upload(output, scores := random_output(rng, 5 * 2, PDFS))
        expected = expected_objective(opts, GRAPH.fst, supervision.e2e_fsts, lengths, scores, weight)
        deriv = back_end.to_host(compute_chain_objf_and_deriv(opts, GRAPH, supervision, output).deriv)
        assert_allclose(deriv, expected.deriv, atol=ATOL)


def test_the_penalty_of_one_output_without_l2(back_end):
    """A GPU reads an output again only where the derivative needs it."""
    rng, opts = np.random.default_rng(0), replace(OPTS, l2_regularize=0)
    supervision, output = random_supervision(rng, [5, 4], PDFS), random_output(rng, 10, PDFS).clip(-9, 9)
    output[[1, 6], [3, 20]] = -40, 33
    with_it, without = (
        back_end.to_host(compute_chain_objf_and_deriv(each, GRAPH, supervision, back_end.array(output)).deriv)
        for each in (opts, replace(opts, out_of_range_regularize=0))
    )
    assert_allclose(with_it - without, -0.01 * (output - output.clip(-30, 30)), atol=1e-7)


def test_either_matrix_alone_and_a_bfloat16_derivative(back_end):
    rng, dtype = np.random.default_rng(4), BFLOAT16 if back_end.is_gpu else np.float32
    supervision, output = (
        random_supervision(rng, [4, 3], PDFS),
        CuMatrix(back_end.array(random_output(rng, 8, PDFS))),
    )
    expected = prepared(back_end, supervision, output)
    batch = NumeratorBatch.from_supervision(supervision)
    objective = ChainObjective(OPTS, GRAPH, back_end, 2, 4, batch.capacity)
    deriv, posteriors = (CuMatrix(back_end.array(np.ones((8, PDFS), kind))) for kind in (dtype, np.float32))
    for wanted in ([deriv], [None, partial(objective.write_posteriors, posteriors)], [None]):
        objective.run(back_end.array(batch.data), output, *wanted)
        assert float(objective.totals[0]) == float(expected.objf)
    assert_array_equal(back_end.to_host(deriv.array), back_end.to_host(expected.deriv).astype(dtype))
    assert_array_equal(back_end.to_host(posteriors.array), back_end.to_host(expected.xent_deriv))


@settings(max_examples=5)
@given(seed=st.integers(0, 99), padding=st.sampled_from([0, 1, 1577, 3177]), bf16=st.booleans())
def test_the_xent_objective_and_its_derivative(device, seed, padding, bf16):
    """With pdfs that nothing uses, a sequence that is dropped, and NaN wherever there is nothing to score."""
    rng, pdfs, lengths = np.random.default_rng(seed), PDFS + padding, [5, 0, 3]
    fsts = [random_numerator(rng, length, PDFS) for length in (5, 40, 3)]
    (output, logits), weights = 3 * random_output(rng, 30, pdfs).reshape(2, 15, pdfs), rng.random(15, "f4")
    posteriors = expected_objective(OPTS, GRAPH.fst, fsts, lengths, output, 0.5).xent_deriv
    log_probs = logits - np.log(np.exp(logits.astype(float)).sum(axis=1, keepdims=True))
    expected = 0.1 * weights[:, None] * (posteriors - posteriors.sum(1, keepdims=True) * np.exp(log_probs))
    logits[~posteriors.any(axis=1)] = np.nan

    batch = NumeratorBatch.from_supervision(
        Supervision.per_sequence(fsts, [5, 5, 3], pdfs, weight=0.5), weights
    )
    opts, graph = replace(OPTS, xent_regularize=0.1), DenominatorGraph(GRAPH.fst, pdfs)
    objective, dtype = ChainObjective(opts, graph, device, 3, 5, batch.capacity), np.dtype(np.float32)
    dtype = BFLOAT16 if bf16 and device.is_gpu else dtype
    objective.run(device.array(batch.data), CuMatrix(device.array(output)), None)
    for deriv in (None, CuMatrix(device.empty(output.shape, dtype))):
        objective.run_xent(CuMatrix(device.array(logits)), deriv, losses := device.empty(15))
        assert_allclose(device.to_host(losses), -(posteriors * log_probs).sum(axis=1), rtol=ATOL)
    actual = device.to_host(deriv.array).astype(float)
    assert_allclose(actual, expected, rtol=2**-8 * (dtype == BFLOAT16), atol=0.1 * ATOL)


def test_the_xent_objective_of_more_pdfs_than_a_block_has_threads(device):
    rng, pdfs = np.random.default_rng(0), np.arange(1, 301)
    anything = Fst.from_arcs(0 * pdfs, 0 * pdfs, pdfs, pdfs, 0.0, np.zeros(1))
    output, losses = CuMatrix(device.array(random_output(rng, 2, 300))), device.empty(2)
    batch = NumeratorBatch.from_supervision(Supervision.per_sequence([anything], [2], 300))
    opts, deriv = replace(OPTS, xent_regularize=1), CuMatrix(device.empty((2, 300)))
    objective = ChainObjective(opts, DenominatorGraph(anything, 300), device, 1, 2, batch.capacity)
    objective.run(device.array(batch.data), output, None)
    objective.run_xent(output, deriv, losses)  # whose softmax is the posteriors
    p = np.exp(device.to_host(output.array).astype(float))
    p /= p.sum(axis=1, keepdims=True)
    assert_allclose(device.to_host(losses), -(p * np.log(p)).sum(axis=1), rtol=ATOL)
    assert_allclose(device.to_host(deriv.array), 0, atol=ATOL)


def run_eagerly(supervision, row_weights, output, deriv, xent_deriv, batch_major=False):
    device, count, frames = output.device, supervision.num_sequences, supervision.frames_per_sequence
    head = device.array(make_head(supervision.lengths, frames, supervision.weight, row_weights, np.empty))
    shape, batch = BatchShape(count, frames, batch_major), NumeratorBatch.from_supervision(supervision)
    sums = device.empty((2, count), np.float64)
    objective = EagerObjective(OPTS, GRAPH, shape, Head.of(head, count), sums, output, deriv, xent_deriv)
    objective.run_denominator(device.empty)
    objective.run_numerators(
        device.array(batch.data), batch.capacity, device.empty(4, np.float64), device.empty
    )


def test_batch_major_rows(back_end):
    rng, order = np.random.default_rng(6), np.arange(12).reshape(4, 3).T.ravel()
    supervision, output, weights = (
        random_supervision(rng, [4, 2, 3], PDFS),
        random_output(rng, 12, PDFS),
        rng.random(12),
    )
    results = []
    for batch_major, rows in ((False, slice(None)), (True, order)):
        matrices = [CuMatrix(back_end.array(output[rows])) for _ in range(3)]
        run_eagerly(supervision, weights, *matrices, batch_major)
        results.append(np.hstack([back_end.to_host(matrix.array) for matrix in matrices]))
    assert_array_equal(results[0][order], results[1])


def test_factors_multiply_whole_derivatives_and_either_may_be_left_out(back_end):
    rng = np.random.default_rng(9)
    supervision, output = (
        random_supervision(rng, [4, 3], PDFS),
        back_end.array(random_output(rng, 8, PDFS, 20)),
    )
    expected = compute_chain_objf_and_deriv(OPTS, GRAPH, supervision, output)
    for place, whole in enumerate((expected.deriv, expected.xent_deriv)):
        derivs = [None, None]
        derivs[place] = matrix = CuMatrix(back_end.array(np.ones((8, PDFS), np.float32)))
        run_eagerly(supervision, -0.25, CuMatrix(output), *derivs)
        assert_array_equal(back_end.to_host(matrix.array), -0.25 * back_end.to_host(whole))


@pytest.mark.parametrize(("last_cost", "fits"), [(2.5, True), (3.0, False)])
def test_the_copies_at_a_joint_may_be_in_any_order_but_must_cost_alike(last_cost, fits):
    labels, costs = [1, 2, 3, 4, 4, 3], [0, 0, 1, 2, last_cost, 1.5]
    fst = Fst.from_arcs([0, 0, 1, 1, 2, 2], [1, 2, 3, 3, 3, 3], labels, labels, costs, [np.inf] * 3 + [0])
    supervision = Supervision.constrained(fst, 1, PDFS, num_sequences=2)
    if fits:
        assert sequence_graphs(supervision).final.tolist() == [np.inf, -0.5, 0, np.inf, 0]
    else:
        with pytest.raises(ChainError, match="not 2 graphs"):
            sequence_graphs(supervision)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 99), word=st.integers(0, 999), value=st.sampled_from([None, -1, 0, 2, 99, -(2**23)])
)
def test_a_stored_merged_graph_is_split_as_a_parsed_one_is(seed, word, value):
    """Also with one word of it damaged; -2^23 is minus infinity."""
    rng = np.random.default_rng(seed)
    parts = [Supervision.constrained(random_constrained(rng, 3, PDFS), 3, PDFS) for _ in range(2)]
    stored = Supervision.read(Reader.from_bytes(to_bytes(merge_supervision(parts).write)))
    (file,) = stored.unparsed
    body = np.frombuffer(file[COMPACT_HEADER_BYTES:], np.int32).copy()
    if value is not None and word % len(body) != stored.fst.num_states:  # that one gives the file's length
        body[word % len(body)] = value
    stored = replace(stored, _graphs=[file[:COMPACT_HEADER_BYTES] + body.tobytes()])

    def outcome(supervision):
        try:
            return [array.tobytes() for array in vars(sequence_graphs(supervision())).values()]
        except ChainError as error:
            return str(error)

    assert outcome(lambda: stored) == outcome(lambda: replace(stored, _graphs=stored.graphs))


def chain_of(labels, **changes):
    arcs = {"source": range(len(labels)), "nextstate": range(1, len(labels) + 1), "ilabel": labels} | changes
    return Fst.from_arcs(**arcs, olabel=labels, weight=0.0, final=[np.inf] * max(arcs["nextstate"]) + [0])


@pytest.mark.parametrize(
    ("fst", "rows", "deriv_weights", "message"),
    [
        (chain_of([1, 0, 2, 3]), 4, None, "labels run from 0"),
        (chain_of([1, 24, 2, 3]), 4, None, "labels"),
        (chain_of([1, 2, 3]), 4, None, "not 2 graphs of 2 frames"),
        (chain_of([1] * 5, source=[0, 0, 1, 2, 3], nextstate=[1, 2, 2, 3, 4]), 4, None, "not 2 graphs"),
        (
            chain_of([1, 1, 2, 3, 4, 1], source=[0, 1, 1, 2, 3, 4], nextstate=[1, 2, 3, 4, 4, 5]),
            4,
            None,
            "not 2 graphs",
        ),
        (chain_of([1, 2, 3, 4]), 6, None, "6 rows.*2 sequences of 2 frames"),
        (chain_of([1, 2, 3, 4]), 4, [1, 1, 1], "4 finite derivative weights"),
        (chain_of([1, 2, 3, 4]), 4, [1, 1, 1, np.nan], "4 finite derivative weights"),
    ],
)
def test_bad_supervision_is_refused(fst, rows, deriv_weights, message):
    supervision = Supervision.constrained(fst, 2, PDFS, num_sequences=2)
    with pytest.raises(ChainError, match=message):
        compute_chain_objf_and_deriv(
            OPTS, GRAPH, supervision, CPU.zeros((rows, PDFS)), deriv_weights=deriv_weights
        )


def test_numerators_too_large_for_memory_are_refused_before_allocating():
    supervision = random_supervision(np.random.default_rng(5), [100_000], PDFS)
    with pytest.raises(ChainError, match=f"limit is {numerator_batch.MAX_CELLS}"):
        NumeratorBatch.from_supervision(supervision)

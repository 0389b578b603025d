"""Reading a denominator graph, and the forms that the back ends want it in."""

import logging
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from chain import ChainError, ChainTrainingOptions, DenominatorGraph
from chain.io.fst import Fst, write_fst
from chain.objective import den_graph, reference
from chain.objective.arc_stream import NONE, ZERO, arc_stream
from chain.objective.banks import turns_by_banks
from chain.objective.block_records import ALONE, GIVES_SHARE, ROWS, Rows, block_records
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.row_blocks import row_blocks
from support.objective import random_den_fst, random_supervision


def random_matrix(seed, size):
    """Elements with repeats, empty rows and one full row, and the dense matrix that they make."""
    rng = np.random.default_rng(seed)
    row, column = rng.integers(size, size=(2, 3 * size), dtype=np.int32)
    row[:size], column[:size] = 0, np.arange(size)
    weight, dense = np.exp(-rng.uniform(0, 15, len(row))).astype(np.float32), np.zeros((size, size))
    np.add.at(dense, (row, column), weight)
    return (row, column, weight, size), dense


@given(seed=st.integers(0, 99), size=st.integers(1, 80), block_rows=st.sampled_from([2, 4, 8]))
def test_row_blocks_hold_the_matrix(seed, size, block_rows):
    elements, dense = random_matrix(seed, size)
    blocks, rebuilt = row_blocks(*elements, block_rows), np.zeros((size + 1, size))
    rebuilt[np.repeat(blocks.rows, np.diff(blocks.offsets), axis=0), blocks.columns[:, None]] = blocks.weights
    assert sorted(blocks.rows[blocks.rows < size]) == list(range(size))
    assert_allclose(rebuilt[:size], dense, rtol=1e-7)


def test_rows_with_the_same_columns_share_their_entries():
    row, column = np.nonzero(np.arange(40)[:, None] % 10 == np.arange(40) % 10)
    assert len(row_blocks(row, column, np.ones(160), 40, 4).columns) == 40


@given(
    seed=st.integers(0, 99),
    pairs=st.integers(1, 150),
    warps=st.integers(1, 9),
    banks=st.sampled_from([16, 32]),
)
def test_an_arc_stream_holds_the_matrix_to_one_part_in_a_million(seed, pairs, warps, banks):
    elements, dense = random_matrix(seed, 2 * pairs)
    stream = arc_stream(row_blocks(*elements, 2), warps, banks, depth=4)
    assert set(np.diff(stream.offsets) % 4) == {0} and np.diff(stream.offsets).all()
    rebuilt, sums = np.full(dense.shape, np.nan), np.zeros((32, 2, 2 * pairs))
    for words in stream.words.transpose(0, 2, 1, 3).reshape(-1, 32, 2):
        if words[0, 0] < ZERO:
            for lane in np.flatnonzero(words[:, 1] >> 8 != NONE):
                rebuilt[words[lane] >> 8 & NONE] = sums[
                    lane : lane + max(1, 2 * int(words[0, 0] & 0xFF))
                ].sum(axis=0)
            sums[:] = 0
        else:
            weights = np.where(words >> 27, (words >> 4).view(np.float32).astype(float) * stream.unit, 0)
            sums[np.arange(32), :, (words & 0xFF) @ [1, 256]] += weights
    assert_allclose(rebuilt, dense, rtol=1.1e-6)


@given(seed=st.integers(0, 99), turns=st.integers(1, 12), banks=st.sampled_from([16, 32]))
def test_accesses_that_can_avoid_all_bank_conflicts_do(seed, turns, banks):
    rng, lane = np.random.default_rng(seed), np.tile(np.arange(banks), turns)
    bank = np.concatenate([rng.permutation(banks) for _ in range(turns)])
    turn = turns_by_banks(lane, bank, np.array([turns]), banks)
    assert sorted(turn * banks + lane) == sorted(turn * banks + bank) == [*range(turns * banks)]


def test_rows_with_the_same_columns_are_paired():
    """The longest row, 0, fits row 1 best, but rows 1 and 2 belong together."""
    columns = [range(9), range(7), range(7), [7, 8]]
    row, column = np.repeat(range(4), [*map(len, columns)]), np.concatenate(columns)
    pairs = row_blocks(row, column, np.ones(len(row)), 4, 2).rows
    assert np.sort(pairs).tolist() == [[0, 3], [1, 2]]


@given(seed=st.integers(0, 99), size=st.integers(1, 300), parts=st.integers(1, 5), warps=st.integers(1, 4))
def test_block_records_hold_the_matrix(seed, size, parts, warps):
    (row, column, weight, _), dense = random_matrix(seed, size)
    row, column, dense[0] = np.r_[row, [0] * size], np.r_[column, :size], dense[0] + 1  # a long row
    heads = np.arange(size + 1)[:, None].repeat(2, axis=1)
    matrix = row_blocks(row, column, np.r_[weight, np.ones(size)], size, ROWS)
    records = block_records(
        matrix, heads, Rows(heads, heads % 3, np.zeros((size + 1, 3), "f4")), parts, warps
    )
    rebuilt, sums, shares = np.full((size + 1, size), np.nan), np.zeros((ROWS, size)), {}
    for warp, (start, end) in enumerate(pairwise(records.offsets)):
        closed = 0
        for numbers, body in zip(records.heads[start:end, :, 0], records.bodies[start:end], strict=True):
            if numbers[0] >= 0:
                np.add.at(sums.T, numbers, body.view("f4"))
                continue
            if body[0, 3] != ALONE:
                sums = shares[warp // warps, closed] = sums + shares.get((warp // warps, closed), 0)
            if body[0, 3] != GIVES_SHARE:
                rebuilt[~numbers] = sums
            sums, closed = np.zeros((ROWS, size)), closed + 1
    assert_allclose(rebuilt[:size], dense, rtol=1e-7)


def test_read_gives_the_reference_initial_probs(tmp_path):
    fst = random_den_fst(np.random.default_rng(0))
    write_fst(tmp_path / "den.fst", fst)
    assert_allclose(
        DenominatorGraph.read(tmp_path / "den.fst", 23).initial_probs, reference.initial_probs(fst), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("arcs", "message"),
    [
        (([], [], [], [], []), "is empty"),
        (([0], [0], 0, 0, 0.0), "epsilon"),
        (([0], [0], 9, 9, 0.0), "at least 9 pdfs, but the model has 5"),
        (([0], [0], 1, 1, -100.0), "below -20"),
        (([0], [1], 1, 1, 0.0), "no path of 100 frames"),
    ],
)
def test_an_unusable_graph_is_refused_by_name(tmp_path, arcs, message):
    write_fst(tmp_path / "bad.fst", Fst.from_arcs(*arcs, np.zeros(2)))
    with pytest.raises(ChainError, match=f"bad.fst.*{message}"):
        DenominatorGraph.read(tmp_path / "bad.fst", 5)


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_truncated_file_is_refused_by_name(tmp_path, kept):
    path = tmp_path / "den.fst"
    write_fst(path, random_den_fst(np.random.default_rng(0)))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ChainError, match=r"den\.fst.*(ends early|empty)"):
        DenominatorGraph.read(path, 23)


def test_a_graph_that_factoring_would_blow_up_is_refused(monkeypatch):
    monkeypatch.setattr(den_graph, "MAX_FACTORED_ARCS", 10_000)
    labels = np.arange(1, 201)
    with pytest.raises(ChainError, match="too large"):
        DenominatorGraph(Fst.from_arcs(0 * labels, 0 * labels, labels, labels, 5.0, [0]), 200)


def test_numerators_are_checked_against_the_graph(caplog):
    rng = np.random.default_rng(0)
    graph = DenominatorGraph(Fst.from_arcs([0], [0], 1, 1, 0.0, [0]), 23)
    with pytest.raises(ChainError, match=r"24 pdfs.*with 23"):
        graph.check(NumeratorBatch.from_supervision(random_supervision(rng, [5], 24)))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            graph.check(NumeratorBatch.from_supervision(random_supervision(rng, [5], 23)))
    assert caplog.text.count("lacks") == 1


@pytest.mark.parametrize(
    "options",
    [{"leaky_hmm_coefficient": value} for value in (0, 1, -0.1, np.nan)]
    + [{"l2_regularize": -1}, {"xent_regularize": np.inf}],
)
def test_unsafe_options_are_refused(options):
    with pytest.raises(ChainError, match=next(iter(options)).replace("_", "-")):
        ChainTrainingOptions(**options)

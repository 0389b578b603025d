import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.egs.example import read_chain_examples
from chain.errors import ChainError, DataError, FormatError
from chain.fst.fst_batch import FstBatch
from chain.io.fst import Fst
from chain.io.stream import Reader, to_bytes
from chain.io.table import TableWriter, read_table
from chain.supervision.supervision import SUPERVISION, Supervision, merge_supervision
from support.numerators import acceptor, best_costs

LABELS = 5
LOOPING = acceptor([(0, 1, 1, 0.5), (1, 1, 2, 0.25)], {1: 1.0})


@st.composite
def layered(draw, frames=2):
    """A constrained graph with one or two states at each frame boundary."""
    sizes = [1, *draw(st.lists(st.integers(1, 2), min_size=frames, max_size=frames))]
    layers = [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
    costs = st.sampled_from([0.0, 0.5, -1.25])
    arcs = [
        (source, target, draw(st.integers(1, LABELS)), draw(costs))
        for before, after in itertools.pairwise(layers)
        for source, target in itertools.product(before, after)
    ]
    return acceptor(arcs, {state: draw(costs) for state in layers[-1]})


def through_bytes(supervision, binary=True):
    return Supervision.read(Reader.from_bytes(to_bytes(supervision.write, binary), "egs.ark", binary))


@given(st.lists(layered(), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_round_trip(fsts, is_end_to_end, binary):
    if is_end_to_end:
        supervision = Supervision.per_sequence(fsts, [2] * len(fsts), LABELS, weight=0.5)
        supervision.alignment_pdfs = np.array([3, 1], np.int32)
    else:
        supervision = Supervision.constrained(fsts[0], 2, LABELS, weight=0.5)
    copy = through_bytes(supervision, binary)
    assert (copy.fst, list(copy.e2e_fsts)) == ((None, fsts) if is_end_to_end else (fsts[0], []))
    assert (copy.weight, copy.lengths.tolist()) == (0.5, [2] * supervision.num_sequences)
    assert to_bytes(copy.write) == to_bytes(supervision.write)


@given(st.lists(layered(), min_size=2, max_size=3))
def test_constrained_graphs_are_concatenated_in_order_of_time(fsts):
    merged = merge_supervision([through_bytes(Supervision.constrained(fst, 2, LABELS)) for fst in fsts])
    expected = {}
    for choice in itertools.product(*(best_costs(fst, 2).items() for fst in fsts)):
        expected[sum((labels for labels, _ in choice), ())] = sum(cost for _, cost in choice)
    assert best_costs(merged.fst, 6) == expected
    assert (merged.num_sequences, merged.frames_per_sequence) == (len(fsts), 2)
    assert (merged.fst.arcs["nextstate"] > merged.fst.sources).all()


def test_per_sequence_graphs_may_differ_in_length():
    other = acceptor([(0, 0, 3, 0.0)], {0: 0.0})
    parts = [
        through_bytes(Supervision.per_sequence([LOOPING], [4], LABELS)),
        Supervision.per_sequence([other, LOOPING], [7, 2], LABELS),
    ]
    merged = merge_supervision(parts)
    assert (merged.frames_per_sequence, merged.lengths.tolist()) == (7, [4, 7, 2])
    assert list(merged.e2e_fsts) == [LOOPING, other, LOOPING]
    with pytest.raises(DataError, match="different lengths"):
        to_bytes(merged.write)


def test_a_batch_starts_each_graph_at_its_first_state():
    backwards = Fst.from_arcs([1], [0], 4, 4, 0.5, [0, math.inf], start=1)
    batch = FstBatch.from_compact(
        [to_bytes(lambda writer: backwards.write(writer, "compact_acceptor"))] * 2, "x"
    )
    assert [best_costs(fst, 2) for fst in batch] == [{(4,): 0.5}] * 2
    assert (batch.sources.tolist(), batch.targets.tolist()) == ([0, 2], [1, 3])


@pytest.mark.parametrize(
    "other, problem",
    [
        (
            Supervision.constrained(acceptor([(0, 1, 1, 0)], {1: 0}), 1, LABELS, weight=2.0),
            "differ in weight",
        ),
        (Supervision.constrained(acceptor([(0, 1, 1, 0)], {1: 0}), 1, 9), "differ in label_dim"),
        (Supervision.per_sequence([LOOPING], [1], LABELS), "differ in is_end_to_end"),
        (Supervision.constrained(LOOPING, 1, LABELS), "one arc a frame"),
        (
            Supervision.constrained(acceptor([(0, 1, 1, 0), (1, 2, 1, 0)], {2: 0}), 1, LABELS),
            "one arc a frame",
        ),
        (Supervision.constrained(acceptor([(0, 1, 6, 0)], {1: 0}), 1, LABELS), "labels from 0 to 5"),
    ],
)
def test_what_cannot_be_merged_is_refused(other, problem):
    good = Supervision.constrained(acceptor([(0, 1, 1, 0)], {1: 0}), 1, LABELS)
    with pytest.raises(ChainError, match=f"egs.ark.*{problem}"):
        merge_supervision([through_bytes(good), dataclasses.replace(other, source="egs.ark")])


def test_every_truncation_and_every_damaged_byte_is_survived():
    fst = acceptor([(0, 1, 1, 0.5), (0, 2, 2, 0), (1, 3, 3, 0), (2, 3, 4, 0)], {3: 0})
    data = to_bytes(Supervision.constrained(fst, 2, LABELS).write)
    for size in range(len(data)):
        with pytest.raises(FormatError, match=r"egs\.ark"):
            Supervision.read(Reader.from_bytes(data[:size], "egs.ark"))
    num_refused = 0
    for at, value in itertools.product(range(len(data)), (0, 2, 0x7F, 0xFF)):
        try:
            damaged = Supervision.read(Reader.from_bytes(data[:at] + bytes([value]) + data[at + 1 :]))
            merged = merge_supervision([damaged, damaged]).fst
        except ChainError:
            num_refused += 1
        else:
            assert {len(labels) for labels in best_costs(merged, 9)} <= {4}
    assert num_refused > 2 * len(data)


@pytest.mark.parametrize("source, target", [("ark", "txt"), ("txt", "ark")])
def test_kaldis_bytes_in_the_other_form(golden, tmp_path, source, target):
    with TableWriter(f"ark{',t' * (target == 'txt')}:{tmp_path}/out", SUPERVISION) as writer:
        for key, supervision in read_table(f"ark:{golden}/lattice/supervision.{source}", SUPERVISION):
            writer.write(key, supervision)
    assert (tmp_path / "out").read_bytes() == (golden / f"lattice/supervision.{target}").read_bytes()


@pytest.mark.parametrize(
    "archive",
    [
        "den-graphs/large/cegs.ark",
        "den-graphs/large/cegs_unconstrained.ark",
        "kaldi-golden/lattice/cegs_unnormalized.ark",
    ],
)
def test_merging_gives_kaldis_bytes(kaldi, test_data, tmp_path, archive):
    kaldi(f"nnet3-chain-merge-egs --minibatch-size=1:128 ark:{test_data / archive} ark:{tmp_path}/merged")
    parts = [example.supervision for _, example in read_chain_examples(f"ark:{test_data / archive}")]
    expected = [example.supervision for _, example in read_chain_examples(f"ark:{tmp_path}/merged")]
    assert sum(merged.num_sequences for merged in expected) == len(parts)
    for merged in expected:
        same_size = [part for part in parts if part.frames_per_sequence == merged.frames_per_sequence]
        assert to_bytes(merge_supervision(same_size).write) == to_bytes(merged.write)

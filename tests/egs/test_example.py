import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.egs.example import ChainExample, read_chain_examples
from chain.egs.indexes import Indexes
from chain.egs.merging import MinibatchRules, merge_examples, merge_packed
from chain.egs.minibatch import to_minibatch
from chain.egs.packed import PackedExample, packed_example_holder
from chain.errors import DataError, FormatError, OptionError
from chain.io.stream import Reader, to_bytes
from support.examples import random_example, write_examples

STYLES = st.fixed_dictionaries(
    {
        "frames": st.integers(2, 4),
        "context": st.sampled_from([4, 124]),
        "compress": st.booleans(),
        "ivector_dim": st.sampled_from([0, 3]),
        "constrained": st.booleans(),
    }
)


@given(
    st.integers(-300, 300),
    st.sampled_from([1, 3, 124, 125, 127]),
    st.integers(2, 5),
    st.integers(2, 4),
    st.booleans(),
    st.booleans(),
)
def test_indexes_survive_a_round_trip(first, step, frames, sequences, time_major, binary):
    indexes = Indexes(range(first, first + step * frames, step), sequences, time_major)
    reader = Reader.from_bytes(2 * to_bytes(indexes.write, binary), binary=binary)
    assert Indexes.read(reader) == Indexes.read(reader) == indexes and not reader.peek()


def test_indexes_that_start_alike_are_told_apart():
    even = to_bytes(Indexes(range(40)).write)
    reader = Reader.from_bytes(even + even[:-1] + b"\2")
    assert Indexes.read(reader).times == range(40)
    with pytest.raises(FormatError, match="evenly spaced"):
        Indexes.read(reader)


@given(STYLES, st.integers(1, 3), st.booleans())
def test_an_example_survives_a_round_trip(style, count, binary):
    example = merge_examples([random_example(seed, **style) for seed in range(count)])
    data = to_bytes(example.write, binary)
    found = ChainExample.read(Reader.from_bytes(data, binary=binary))
    assert_allclose(
        found.inputs[-1].to_array(), example.inputs[-1].to_array(), rtol=1e-6
    )  # text has 7 digits
    assert to_bytes(found.write, binary) == data


@given(st.lists(STYLES, min_size=1, max_size=3), st.integers(-4, 4))
def test_packed_examples_act_as_parsed_ones(styles, shift):
    examples = [random_example(seed, **style) for seed, style in enumerate(styles * 3)]
    reader, holder = Reader.from_bytes(b"".join(to_bytes(e.write) for e in examples)), packed_example_holder()
    packed = [holder.read(reader) for _ in examples]
    assert len({example.form for example in packed}) <= len(styles)
    for ours, example in zip(packed, examples, strict=True):
        expected = to_bytes(example.shifted(shift).write)
        assert ours.shifted(shift).data == to_bytes(ours.shifted(shift).unpack("key").write) == expected


@given(STYLES, st.lists(st.booleans(), min_size=1, max_size=4))
def test_packed_examples_merge_as_parsed_ones(style, compressed):
    examples = [random_example(seed, **style | {"compress": each}) for seed, each in enumerate(compressed)]
    merged = merge_packed([PackedExample.pack(example) for example in examples], "key")
    assert to_bytes(merged.write) == to_bytes(merge_examples(examples).write)


def test_a_known_form_lets_through_nothing_that_parsing_would_read_otherwise():
    def outcome(read, data):
        try:
            return to_bytes(read(Reader.from_bytes(data)).write)
        except FormatError:
            return None

    data = PackedExample.pack(random_example(0, 2, 1, 2, ivector_dim=1, constrained=False)).data
    for at in range(len(data)):
        holder, damaged = packed_example_holder(), data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        holder.read(Reader.from_bytes(data))
        assert outcome(holder.read, damaged) == outcome(ChainExample.read, damaged)


@pytest.mark.parametrize(
    "stored, expected", [(b"<DW> \1" + struct.pack("<i", 2) + b"\xff\x33", [1, 0.2]), (b"", None)]
)
def test_older_derivative_weights_are_read(stored, expected):
    data = to_bytes(random_example(0, frames=2).write)
    data = data[: data.index(b"<DW2>")] + stored + data[data.index(b"</NnetChainSup>") :]
    weights = ChainExample.read(Reader.from_bytes(data)).deriv_weights
    assert weights == (None if expected is None else pytest.approx(expected))


@pytest.mark.parametrize("shift, moved", [(0, 0), (1, 1), (2, -1), (-1, -1), (3, 0), (-2, 1)])
def test_a_minibatch_is_time_major_with_its_first_output_at_zero(tmp_path, shift, moved):
    examples = [random_example(seed, ivector_dim=2) for seed in range(3)]
    rspecifier = write_examples(tmp_path / "egs", {"merged": merge_examples(examples).shifted(shift)})
    ((key, merged),) = read_chain_examples(rspecifier)
    batch = to_minibatch(merged, key)
    assert batch.inputs["input"].times.tolist() == list(range(-4 + moved, 16 + moved))
    assert (batch.inputs["ivector"].times.tolist(), batch.frame_subsampling_factor) == ([0], 3)
    for n, example in enumerate(examples):
        assert_array_equal(batch.deriv_weights[n::3], example.deriv_weights)
        for part in example.inputs:
            assert_array_equal(batch.inputs[part.name].values[:, n], part.features.to_array())


def test_a_non_finite_feature_is_named():
    examples = [random_example(seed, compress=False) for seed in range(3)]
    examples[1].inputs[0].features[5, 2] = np.nan
    with pytest.raises(DataError, match="example b has NaN"):
        to_minibatch(merge_examples(examples), ["a", "b", "c"])
    with pytest.raises(DataError, match="example merged-0, sequence 1, has NaN"):
        to_minibatch(merge_examples(examples), "merged-0")


def test_a_multilingual_example_is_refused_by_name():
    example = random_example(0)
    with pytest.raises(DataError, match="output-1"):
        to_minibatch(example._replace(outputs=(example.outputs[0]._replace(name="output-1"),)))


def test_minibatch_rules_go_by_the_nearest_size():
    rules = MinibatchRules.parse("150=32,16/300=2:4,8")
    assert [rules.largest(size) for size in (100, 225, 226)] == [32, 32, 8]
    assert [rules.largest(300, available) for available in (1, 3, 7, 9)] == [0, 3, 4, 8]


@pytest.mark.parametrize("text", ["", "0", "4:2", "8/4", "1=2/1=3", "1:2:3", "a", "1=", "-4"])
def test_bad_minibatch_rules_are_refused(text):
    with pytest.raises(OptionError, match="--minibatch-size"):
        MinibatchRules.parse(text)

"""The stores and the minibatches cut from them."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.batches.batching import CorpusMinibatches, MinibatchCutter, make_buckets
from chain.batches.stores import AlignmentStore, Example, ExampleStore, FeatureStore, StoredGraph
from chain.data.data_dir import Utterance
from chain.data.features import NetworkInput
from chain.errors import FormatError
from chain.io.fst import Fst
from chain.supervision.phone_lattice import ALTERNATIVE, PhoneAlignment

UTTERANCE = Utterance("u", "s")


def loop_graph(label, size=2):
    source = np.arange(size)
    return Fst.from_arcs(
        source, np.minimum(source + 1, size - 1), label, label, 0.5, [np.inf] * (size - 1) + [1]
    )


def counting_source(folder, lengths, seed=0):
    """A frame's features are its utterance's number and its own; graph n has label n + 1."""
    matrices = [
        np.column_stack([np.full(3 * n, u), np.arange(3 * n)]).astype("f4") for u, n in enumerate(lengths)
    ]
    FeatureStore.write(
        folder / "f", [(u, NetworkInput(UTTERANCE, m, m[::10])) for u, m in enumerate(matrices)]
    )
    ExampleStore.write(
        folder / "e",
        [Example(u, 0, n, StoredGraph.of(loop_graph(u + 1, 1 + u % 3))) for u, n in enumerate(lengths)],
    )
    keys = [f"u{u}" for u in range(len(lengths))]
    cutter = MinibatchCutter(
        FeatureStore(folder / "f"), ExampleStore(folder / "e"), keys, len(keys), (4, 2), 3
    )
    return CorpusMinibatches(cutter, make_buckets(np.arange(len(keys)), np.array(lengths), 4, 100), [], seed)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 5), st.sampled_from([0, 1e-3, 1e4])
)
def test_features_survive_to_one_part_in_65534(tmp_path_factory, lengths, dim, scale):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("store") / "features"
    inputs = [
        NetworkInput(
            UTTERANCE, (scale * rng.normal(size=(n, dim))).astype("f4"), rng.random((-(-n // 7), 3), "f4"), 7
        )
        for n in lengths
    ]
    FeatureStore.write(path, reversed(list(enumerate(inputs))))
    for number, item in enumerate(inputs):
        stored = FeatureStore(path).network_input(number, UTTERANCE)
        assert_allclose(stored.features, item.features, rtol=1e-6, atol=np.abs(item.features).max() / 65534)
        assert_array_equal(stored.ivectors, item.ivectors)


def test_alignments_come_back(tmp_path):
    alternatives = np.array([(0, 1, 1, 0, 2), (1, 2, 5, 2, 9)], ALTERNATIVE)
    alignments = {
        3: PhoneAlignment(np.array([1, 5]), np.array([2, 7]), np.array([0, 8]), alternatives),
        1: PhoneAlignment.without_words(np.array([4]), np.array([9])),
    }
    AlignmentStore.write(tmp_path / "a", 3, alignments.items())
    store = AlignmentStore(tmp_path / "a")
    assert store.rate == 3
    for (number, found), key in zip(store, alignments, strict=True):
        assert (number, [x.tolist() for x in found]) == (key, [x.tolist() for x in alignments[key]])


def test_a_cut_off_store_is_named(tmp_path):
    source = counting_source(tmp_path, [30, 30])
    os.truncate(tmp_path / "f", 100)
    with pytest.raises(FormatError, match="f: cannot be read in full"):
        list(source.epoch(0))
    with pytest.raises(FormatError, match="f: cannot be read in full"):
        FeatureStore(tmp_path / "f")


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=300), st.integers(1, 64), st.integers(50, 6400))
def test_buckets_hold_every_example_within_the_limits(lengths, max_sequences, max_frames):
    lengths = np.array(lengths)
    buckets = make_buckets(np.arange(len(lengths)), lengths, max_sequences, max_frames)
    assert sorted(np.concatenate([bucket.examples for bucket in buckets])) == list(range(len(lengths)))
    assert len(buckets) <= 1 + np.log(lengths.max() / lengths.min()) / np.log(1.25) + 1e-9
    for examples, count, width in buckets:
        sizes = [len(part) for part in np.array_split(examples, count)]
        assert width == lengths[examples].max()
        assert 1 <= min(sizes) <= max(sizes) <= max(1, min(max_sequences, max_frames // width))


def test_three_epochs_use_every_example_at_every_shift(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 60, 37).tolist()
    source, seen = counting_source(tmp_path, lengths), []
    for minibatch in (minibatch for epoch in range(3) for minibatch in source.epoch(epoch)):
        features, supervision = minibatch.inputs["input"], minibatch.supervision
        assert (features.times[0], features.times[-1]) == (-4, 3 * supervision.frames_per_sequence - 1)
        for n, key in enumerate(minibatch.keys):
            u, values = int(key[1:]), np.rint(features.values[:, n])
            shift = int(values[features.times == 2][0, 1]) - 2
            assert (values[:, 0] == u).all()
            assert_array_equal(values[:, 1], np.clip(features.times + shift, 0, 3 * lengths[u] - 1))
            assert minibatch.inputs["ivector"].values[0, n].tolist() == [u, 3 * lengths[u] // 20 * 10]
            assert supervision.lengths[n] == lengths[u]
            assert supervision.e2e_fsts[n] == loop_graph(u + 1, 1 + u % 3)
            seen.append((u, shift))
    assert sorted(seen) == [(u, shift) for u in range(37) for shift in (-1, 0, 1)]


def test_the_order_follows_from_seed_and_epoch(tmp_path):
    def order(seed, epoch, start=0):
        return [batch.keys for batch in counting_source(tmp_path, [20] * 40, seed).epoch(epoch, start)]

    assert order(0, 1, start=3) == order(0, 1)[3:]
    assert order(0, 0) != order(0, 1) != order(1, 1)

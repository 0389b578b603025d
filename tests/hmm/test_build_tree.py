import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import DataError
from chain.hmm.build_tree import build_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree_stats import TreeStats
from chain.io.stream import read_object, write_object
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.lang.topology import chain_topology

NAMES = ["SIL", "A", "E", "M", "N", "T"]
MEANS = np.array([[-9, 0, 0], [5, 0, 0], [5, 2, 0], [0, 7, 0], [1, 7, 0], [0, -6, 0]], float)


@pytest.fixture(scope="module")
def lang(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lang")
    (folder / "lexicon").write_text("w " + " ".join(NAMES[1:]))
    return prepare_lang(folder / "lexicon", folder, LangOptions(position_dependent_phones=False))


@pytest.fixture(scope="module")
def utterances(lang):
    """Gaussian frames. The only effect of context is that A starts differently after a nasal."""
    rng = np.random.default_rng(0)
    result = []
    for _ in range(100):
        kinds, durations = rng.integers(len(NAMES), size=30), rng.integers(1, 4, size=30)
        features = np.repeat(MEANS[kinds], durations, axis=0) + rng.normal(size=(durations.sum(), 3))
        nasalised = (kinds == 1) & np.isin(np.append(0, kinds[:-1]), [3, 4])
        features[(np.cumsum(durations) - durations)[nasalised], 2] += 4
        result.append((np.array([lang.phones[NAMES[kind]] for kind in kinds]), durations, features))
    return result


def accumulate(utterances):
    stats = TreeStats()
    for phones, durations, features in utterances:
        stats.add(phones, np.column_stack([np.ones_like(durations), durations - 1]), features)
    return stats


def test_statistics_by_hand():
    stats = accumulate([(np.array([7, 2]), np.array([3, 1]), np.array([[1.0], [2], [3], [4]]))])
    events, sums = stats.totals()
    assert events.tolist() == [[0, 7, 0], [0, 7, 1], [7, 2, 0]]
    assert sums.tolist() == [[1, 1, 1], [2, 5, 13], [1, 4, 16]]
    with pytest.raises(DataError, match="2 frames does not fit 3"):
        stats.add(np.array([1]), np.array([[1, 1]]), np.zeros((3, 1)))


def test_statistics_of_parts_merge_into_those_of_the_whole(utterances):
    expected, stats = accumulate(utterances).totals(), TreeStats()
    for part in utterances[:1], utterances[1:3], utterances[3:]:
        stats.merge(accumulate(part))
    assert_array_equal(stats.totals()[0], expected[0])
    assert_allclose(stats.totals()[1], expected[1], rtol=1e-9)


def test_the_first_split_finds_the_planted_context(lang, utterances):
    tree = build_tree(accumulate(utterances), lang, max_leaves=13)

    def pdf(left, phone):
        return tree.pdfs(np.array([[lang.phones[left], lang.phones[phone]]]), 0).item()

    assert tree.num_pdfs == 13
    assert pdf("M", "A") == pdf("N", "A") != pdf("T", "A") == pdf("E", "A") == pdf("<eps>", "A")
    assert pdf("A", "SPN") == pdf("M", "SIL")  # never seen, so tied to silence


def test_growth_stops_at_chance_gains_and_small_counts(lang, utterances):
    stats = accumulate(utterances)
    assert 13 <= build_tree(stats, lang, max_leaves=1000).num_pdfs < 25  # of 72 possible
    assert build_tree(stats, lang, max_leaves=1000, min_count=400).num_pdfs == 12


def test_kaldi_derives_the_same_transition_model(lang, utterances, kaldi, tmp_path):
    tree = build_tree(accumulate(utterances), lang, max_leaves=20)
    write_object(tmp_path / "tree", tree.write)
    features = "ark:echo 'a [ 1 2\n 3 5 ]' |"
    kaldi(f'gmm-init-model-flat tree {lang.directory}/topo flat.mdl "{features}"', cwd=tmp_path)
    expected = read_object(tmp_path / "flat.mdl", TransitionModel.read)
    assert_array_equal(
        TransitionModel.from_tree(tree, chain_topology(lang.real_phones)).tuples, expected.tuples
    )

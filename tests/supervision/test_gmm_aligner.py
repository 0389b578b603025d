"""The aligner, on synthetic frames whose true phones and times are known."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.feat.cepstra import principal_axes, with_deltas
from chain.fst.builder import to_fst, to_graph
from chain.hmm.gmm import WIDTH, Mixtures, fit_mixtures, overall_moments
from chain.io.fst import Fst
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.supervision.compiler import transcript_graph
from chain.supervision.gmm_aligner import train_aligner
from chain.supervision.viterbi import ACOUSTIC_SCALE, best_paths
from cudamatrix import threads

LEXICON = [
    ("at", "a t"),
    ("me", "m e"),
    ("ten", "t e n"),
    ("name", "n a m"),
    ("name", "n e m"),
    ("in", "i n"),
]
PHONES = ["SIL", "a", "e", "i", "m", "n", "t"]


@pytest.fixture(scope="module")
def lang(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lang")
    (folder / "lexicon").write_text("".join(f"{word} {phones}\n" for word, phones in LEXICON))
    return prepare_lang(folder / "lexicon", folder / "lang", LangOptions(position_dependent_phones=False))


def corpus(lang, seed, pause_share):
    """Word ids, frames, and the true phones and durations."""
    rng = np.random.default_rng(seed)
    means = dict(zip(PHONES, 2 * rng.normal(size=(len(PHONES), 6)), strict=True))
    for _ in range(60):
        entries = [LEXICON[n] for n in rng.integers(len(LEXICON), size=rng.integers(2, 7))]
        inner = [[*phones.split(), *["SIL"] * int(rng.random() < pause_share)] for _, phones in entries[:-1]]
        names = ["SIL", *itertools.chain(*inner), *entries[-1][1].split(), "SIL"]
        durations = rng.integers(5, 12, len(names))
        frames = np.repeat([means[name] for name in names], durations, axis=0)
        frames = (frames + rng.normal(size=frames.shape)).astype(np.float32)
        phones = np.array([lang.phones[name] for name in names])
        yield lang.word_ids(word for word, _ in entries), frames, phones, durations


def trained(lang, utterances):
    words, frames, *_ = zip(*utterances, strict=True)
    return train_aligner(lang, words, frames, epochs=4)


@pytest.mark.parametrize("seed, pause_share", [(0, 0.0), (1, 0.2), (2, 0.2), (3, 0.9)])
def test_it_finds_the_pronunciations_and_silences_that_were_said(lang, seed, pause_share):
    utterances = list(corpus(lang, seed, pause_share))
    aligner, same, errors = trained(lang, utterances), 0, []
    for words, frames, phones, durations in utterances:
        (found,) = aligner.align(transcript_graph(lang, words.tolist()), [frames], lattice_beam=0)
        assert [word for word, _ in found.spoken_words() if word] == words.tolist()
        if np.array_equal(found.phones, phones):
            same += 1
            errors += np.abs(found.durations.cumsum() - durations.cumsum()).tolist()
    assert same >= 0.9 * len(utterances)
    assert np.mean(np.less_equal(errors, 2)) > 0.9


def test_the_lattice_holds_the_best_path_and_grows_with_its_beam(lang):
    utterances = list(corpus(lang, 0, 0.2))
    aligner = trained(lang, utterances)
    words, frames, *_ = next(u for u in utterances if lang.words["name"] in u[0])
    phones = transcript_graph(lang, words.tolist())
    best, wide = (aligner.align(phones, [frames], beam)[0] for beam in (0, 100))
    assert_array_equal(best.phones, wide.phones)
    assert sorted(best.lattice().spans[:, 1]) == best.durations.cumsum().tolist()
    assert set(best.alternatives.tolist()) < set(wide.alternatives.tolist())
    assert {lang.phones["a"], lang.phones["e"]} <= set(wide.alternatives["phone"].tolist())
    short, whole = aligner.align(phones, [frames[: 2 * len(words)], frames], 0)
    assert short is None
    assert whole.durations.tolist() == best.durations.tolist()


def test_the_model_does_not_depend_on_the_number_of_threads(lang, monkeypatch):
    utterances, spans = list(corpus(lang, 4, 0.2)), []
    pool = threads._Pool(2)
    monkeypatch.setattr(threads, "_pool", lambda: pool)
    for count in (1, 3):
        monkeypatch.setattr(threads, "num_threads", lambda count=count: count)
        aligner = trained(lang, utterances)
        found = (
            aligner.align(transcript_graph(lang, w.tolist()), [frames], 20) for w, frames, *_ in utterances
        )
        spans.append([alignment.alternatives.tolist() for (alignment,) in found])
    assert spans[0] == spans[1]


@given(st.integers(0, 10_000))
def test_best_paths_against_all_paths(seed):
    rng, size, num_frames = np.random.default_rng(seed), 4, 5
    source, target = np.nonzero(rng.random((size, size)) < 0.6)
    labels = np.arange(1, len(source) + 1) * (rng.random(len(source)) < 0.5)
    final = np.where(rng.random(size) < 0.5, rng.random(size), np.inf)
    graph = to_graph(Fst.from_arcs(source, target, target + 1, labels, rng.random(len(source)), final))
    frames = rng.normal(size=(num_frames, 2)).astype(np.float32)
    gaussians = rng.normal(size=(2 * size, 5)).astype(np.float32)
    model = Mixtures(np.arange(0, 2 * size + 1, 2), np.pad(gaussians, ((0, 0), (0, WIDTH - 5))))
    z = np.column_stack([frames, frames**2, np.ones(num_frames)])
    emissions = -ACOUSTIC_SCALE * (z @ gaussians.T).reshape(num_frames, size, 2).max(axis=2)
    sources, paths = to_fst(graph).sources, [((), 0, 0.0)]
    for t in range(num_frames):
        paths = [
            ((*arcs, a), target[a], cost + graph.arcs["weight"][a] + emissions[t, target[a]])
            for arcs, state, cost in paths
            for a in np.flatnonzero(sources == state)
        ]
    costs = {arcs: cost + final[state] for arcs, state, cost in paths if final[state] < np.inf}
    found = best_paths(graph, np.arange(-1, size, dtype=np.int32), model, frames, beam=1e6)
    assert (found is None) == (not costs)
    if costs:
        assert costs[tuple(found.arcs)] == pytest.approx(min(costs.values()), abs=1e-5)
        through = [
            min((c for arcs, c in costs.items() if a in arcs), default=np.inf) for a in np.flatnonzero(labels)
        ]
        assert_allclose(
            found.excess[labels[labels > 0]], np.subtract(through, min(costs.values())), atol=1e-5
        )


def test_a_mixture_finds_its_clusters_and_an_unseen_pdf_is_the_overall_gaussian():
    rng = np.random.default_rng(0)
    frames = (rng.normal(size=(400, 2)) + np.repeat([[-6], [6]], 200, axis=0)).astype(np.float32)
    model = fit_mixtures(frames, np.zeros(400, np.int32), 2, overall_moments(frames), growth=0.5)
    variances = -0.5 / model.gaussians[:, 2:4]
    assert model.offsets.tolist() == [0, 2, 3]
    assert_allclose(np.sort((model.gaussians[:, :2] * variances)[:2, 0]), [-6, 6], atol=0.3)
    assert_allclose(variances[2], frames.var(axis=0), rtol=1e-4)


def test_deltas_of_a_parabola_and_the_axes_of_a_plane():
    t = np.arange(20, dtype=np.float32)[:, None]
    assert_allclose(with_deltas(t**2)[4:-4], np.hstack([t**2, 2 * t, 2 + 0 * t])[4:-4], atol=1e-3)
    points = np.random.default_rng(0).normal(size=(2000, 3)) * [1, 9, 3]
    assert np.abs(principal_axes(points)).argmax(axis=0).tolist() == [1, 2, 0]

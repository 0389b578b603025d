"""Numerators from transcripts and from alignments, against enumerated paths."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import DataError, OptionError
from chain.fst.builder import to_fst
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.lattice import COMPACT_LATTICE, CompactLattice
from chain.io.stream import read_object
from chain.io.table import read_table
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lm.phone_lm import estimate_phone_lm, flat_start_phone_sequences
from chain.supervision.chunk_supervision import ChunkCompiler, SupervisionOptions, Unroller
from chain.supervision.compiler import NoPathError, SupervisionCompiler
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.phone_lattice import PhoneLattice
from chain.supervision.supervision import SUPERVISION
from support.numerators import (
    CONTEXTS,
    PHONES,
    acceptor,
    best_costs,
    paths,
    random_phones,
    random_system,
)

ALIGNMENTS = st.lists(st.tuples(st.sampled_from(PHONES), st.integers(1, 4)), min_size=2, max_size=4)


def labels_of(tree, phones, durations):
    """The pdf + 1 of each frame."""
    width, central = tree.context_width, tree.central_position
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(phones, (central, width - 1 - central)), width)
    classes = np.concatenate([np.minimum(np.arange(duration), 1) for duration in durations])
    return tuple((tree.pdfs(windows.repeat(durations, axis=0), classes) + 1).tolist())


def compositions(total, parts):
    for cuts in itertools.combinations(range(1, total), parts - 1):
        yield np.diff([0, *cuts, total])


def tolerated(phones, durations, opts):
    """Each way to time the phones in output frames such that the alignment has each frame's phone nearby."""
    truth, factor = np.repeat(phones, durations), opts.frame_subsampling_factor
    nearby = [
        truth[max(0, t - opts.right_tolerance) : t + opts.left_tolerance + 1]
        for t in range(0, len(truth), factor)
    ]
    for lengths in compositions(len(nearby), len(phones)):
        if all(phone in near for phone, near in zip(np.repeat(phones, lengths), nearby, strict=True)):
            yield lengths


def everything(model):
    return acceptor([(0, 0, pdf + 1, 0.0) for pdf in range(model.num_pdfs)], {0: 0.0})


@pytest.mark.parametrize("width, central", CONTEXTS)
@given(ALIGNMENTS, st.integers(0, 3), st.integers(1, 3), st.integers(1, 2))
def test_an_utterance_has_each_tolerated_timing(width, central, alignment, left, right, factor):
    (tree, model), (phones, durations) = random_system(width, central), np.array(alignment).T
    opts = SupervisionOptions(left, right, factor)
    graph = Unroller(tree, model, opts, True).unroll(PhoneLattice.from_alignment(phones, durations))
    expected = {labels_of(tree, phones, lengths): [0.0] for lengths in tolerated(phones, durations, opts)}
    assert paths(to_fst(graph), 20) == expected


@given(ALIGNMENTS, st.integers(0, 3), st.integers(1, 5))
def test_chunks_have_the_parts_of_those_timings(alignment, first, width):
    (tree, model), (phones, durations) = random_system(), np.array(alignment).T
    opts, lattice = SupervisionOptions(1, 1, 1), PhoneLattice.from_alignment(phones, durations)
    first = min(first, lattice.num_frames - 1)
    width = min(width, lattice.num_frames - first)
    parts = {
        labels_of(tree, phones, lengths)[first : first + width]
        for lengths in tolerated(phones, durations, opts)
    }
    compilers = [
        ChunkCompiler(tree, model, everything(model), opts, constrained=flag) for flag in (True, False)
    ]
    (constrained,), (unconstrained,) = (compiler.chunks(lattice, [first], [width]) for compiler in compilers)
    assert paths(constrained, width) == {labels: [0.0] for labels in parts}

    # Unconstrained: what enters a state, which is the first label or a forward one, then any self-loops.
    loop_labels = set((model.tuples[:, 3] + 1).tolist())
    expected = set()
    for lengths in tolerated(phones, durations, opts):
        labels = labels_of(tree, phones, lengths)
        loops = np.repeat(labels_of(tree, phones, [2] * len(phones))[1::2], lengths).tolist()
        entries = [t for t in range(first, first + width) if t == first or labels[t] not in loop_labels]
        for sizes in compositions(width + 1, len(entries)):
            runs = ((labels[t], *[loops[t]] * (size - 1)) for t, size in zip(entries, sizes, strict=True))
            expected.add(sum(runs, ()))
    found = {
        labels: costs for labels, costs in paths(unconstrained, width + 1).items() if len(labels) > width
    }
    assert found == {labels: [0.0] for labels in expected}


@pytest.mark.parametrize("constrained", [True, False])
def test_chunks_take_the_costs_of_the_normalization_fst(constrained):
    (tree, model), sentences = random_system(), random_phones(40)
    normalization_fst = make_normalization_fst(make_den_fst(tree, model, estimate_phone_lm(sentences)))
    phones, opts = max(sentences, key=len), SupervisionOptions(1, 1, 1)
    lattice = PhoneLattice.from_alignment(phones, [2] * len(phones))
    plain, weighted = (
        ChunkCompiler(tree, model, fst, opts, constrained=constrained).chunks(lattice, [0, 7], [4, 4])
        for fst in (everything(model), normalization_fst)
    )
    denominator = paths(normalization_fst, 4)
    for before, after in zip(plain, weighted, strict=True):
        found = paths(after, 4)
        assert found.keys() == paths(before, 4).keys()
        for labels, costs in found.items():
            expected = sorted(denominator[labels])
            assert sorted(costs) == pytest.approx(expected[:1] if constrained else expected, abs=1e-4)


def test_chunks_without_a_path_are_none_and_bad_requests_are_refused():
    tree, model = random_system()
    normalization_fst = make_normalization_fst(
        make_den_fst(tree, model, estimate_phone_lm([np.array([1, 2, 1])]))
    )
    compiler = ChunkCompiler(tree, model, normalization_fst, SupervisionOptions(1, 1, 3))
    lattice = PhoneLattice.from_alignment([1, 2, 3, 4], [9] * 4)
    assert [chunk is None for chunk in compiler.chunks(lattice, [0, 6, 1], [5, 6, 4])] == [False, True, False]
    assert compiler.chunks(PhoneLattice.from_alignment([1, 2, 1], [1] * 3), [0], [1]) == [None]
    with pytest.raises(DataError, match="do not fit 12 frames"):
        compiler.chunks(lattice, [8], [5])
    with pytest.raises(DataError, match="has phone 77"):
        compiler.chunks(PhoneLattice.from_alignment([77], [9]), [0], [3])
    with pytest.raises(OptionError, match="raise the tolerances"):
        ChunkCompiler(tree, model, normalization_fst, SupervisionOptions(0, 1, 3))


def test_threads_and_long_recordings_get_the_same_chunks():
    tree, model = random_system(3, 1)
    compiler = ChunkCompiler(tree, model, everything(model), SupervisionOptions(5, 5, 3), constrained=True)
    phones = np.tile([1, 2, 3, 4, 2], 1000)
    lattice, starts = PhoneLattice.from_alignment(phones, [9] * len(phones)), range(15, 14_000, 15)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: compiler.chunks(lattice, starts, [50] * len(starts)), range(3)))
    (expected,) = compiler.chunks(PhoneLattice.from_alignment(phones[:40], [9] * 40), [15], [50])
    assert all(chunk == expected for chunks in results for chunk in chunks)


def timed_phones(lattice):
    graph = lattice.graph
    fst = to_fst(graph._replace(arcs=graph.arcs.copy()))
    fst.arcs["ilabel"] += 1000 * lattice.spans[:, 1].astype(np.int32)
    return {tuple((label % 1000, label // 1000) for label in labels) for labels in paths(fst, 99)}


def test_a_word_lattice_is_cut_at_its_phones():
    _, model = random_system(1, 0)
    loop, enter = ({p: int(model.first_ids[p - 1]) + position for p in PHONES} for position in (0, 1))
    strings = [
        [enter[1], loop[1], enter[2]],
        [enter[3], enter[4], loop[4]],
        [],
        [enter[1]],
        [loop[1], enter[3]],
    ]
    lattice = CompactLattice.from_arcs(
        *([0, 0, 1, 2], [1, 2, 2, 3], [7, 8, 0, 9], 0.0, [0.0] * 4),
        *([3, 3, 0, 1, 0, 0, 0, 2], sum(strings, []), [math.inf] * 3 + [0.0]),  # noqa: RUF017
    )
    assert timed_phones(PhoneLattice.from_words(lattice, model)) == {
        ((1, 2), (2, 3), (1, 5), (3, 6)),
        ((3, 1), (4, 3), (1, 5), (3, 6)),
    }


@pytest.mark.parametrize(
    "source, target, lengths, problem",
    [
        ([0, 1], [1, 0], [1, 1], "cyclic"),
        ([0, 0], [1, 1], [1, 2], "differ in length"),
        ([0], [1], [0], "no phones"),
    ],
)
def test_malformed_lattices_are_refused(source, target, lengths, problem):
    zeros = [0.0] * len(source)
    lattice = CompactLattice.from_arcs(
        source, target, 1, zeros, zeros, lengths, [2] * sum(lengths), [math.inf, 0]
    )
    with pytest.raises(DataError, match=problem):
        PhoneLattice.from_words(lattice, random_system()[1])


def test_word_lattices_give_the_supervision_of_kaldis_phone_lattices(golden):
    folder = golden / "lattice"
    gmm, model = (
        read_object(folder / name, TransitionModel.read) for name in ("gmm.trans_mdl", "0.trans_mdl")
    )
    tree, opts = read_object(folder / "tree", Tree.read), SupervisionOptions(5, 5, 3)
    compiler = ChunkCompiler(tree, model, everything(model), opts, constrained=True)
    phone_lattices = dict(read_table(f"ark:{folder}/phone_lat.ark", COMPACT_LATTICE))
    supervisions = dict(read_table(f"ark:{folder}/supervision.ark", SUPERVISION))
    for key, words in read_table(f"ark:{folder}/gmm_lat.ark", COMPACT_LATTICE):
        ours, kaldis = PhoneLattice.from_words(words, gmm), PhoneLattice.from_phones(phone_lattices[key])
        assert timed_phones(ours) == timed_phones(kaldis)
        whole = [0], [supervisions[key].frames_per_sequence]
        assert compiler.chunks(ours, *whole) == compiler.chunks(kaldis, *whole)


@pytest.fixture(scope="module")
def lang(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lexicon")
    (folder / "lexicon.txt").write_text("to t u\nto t a\na a\nat a t\n")
    prepare_lang(folder / "lexicon.txt", folder / "lang")
    return Lang.read(folder / "lang")


def ways_to_say(lang, words):
    """Each phone sequence of a transcript."""
    options = [[(), (lang.optional_silence,)]]
    for word in lang.word_ids(words).tolist():
        options += [[phones for phones, _ in lang.pronunciations[word]], options[0]]
    return [sum(choice, ()) for choice in itertools.product(*options)]


@pytest.mark.parametrize("width, central", CONTEXTS)
def test_a_transcript_has_every_pronunciation_and_silence(lang, width, central):
    tree, model = random_system(width, central, phones=lang.real_phones)
    compiler = SupervisionCompiler(lang, tree, model)
    expected = {
        labels_of(tree, phones, durations): [pytest.approx(3 * math.log(2))]  # three places for silence
        for phones in ways_to_say(lang, ["to", "a"])
        for frames in range(len(phones), 7)
        for durations in compositions(frames, len(phones))
    }
    assert paths(compiler.numerator(["to", "a"]), 6) == expected

    graph, ids = compiler.training_graph(lang.word_ids(["to", "a"])), lang.word_ids(["to", "a"]).tolist()
    for word in ids:
        first_phones = set(model.phone[graph.arcs["ilabel"][graph.arcs["olabel"] == word]].tolist())
        assert first_phones == {phones[0] for phones, _ in lang.pronunciations[word]}
    graph.arcs["ilabel"] = np.where(graph.arcs["olabel"] > 0, graph.arcs["olabel"], 0)
    forward = graph.arcs["nextstate"] != graph.sources
    arcs = zip(
        graph.sources[forward],
        *(graph.arcs[name][forward] for name in ("nextstate", "olabel", "weight")),
        strict=True,
    )
    assert list(best_costs(acceptor(list(arcs), dict(enumerate(graph.final))), 9)) == [tuple(ids)]


def test_flat_start_sequences_cover_each_silence_and_pronunciation(lang):
    words, silence = lang.word_ids(["to", "at"]), lang.optional_silence
    drawn = [tuple(phones.tolist()) for phones in flat_start_phone_sequences(lang, [words], seed=3)]
    assert set(drawn) <= set(ways_to_say(lang, ["to", "at"]))
    assert len({tuple(phone for phone in phones if phone != silence) for phones in drawn}) == 2
    assert [sum(phones[at] == silence for phones in drawn) for at in (0, -1)] == [4, 4]
    assert sum(silence in phones[1:-1] for phones in drawn) == 1


def test_compile_says_why_an_utterance_has_no_path(lang):
    tree, model = random_system(phones=lang.real_phones)
    lm = estimate_phone_lm(flat_start_phone_sequences(lang, [lang.word_ids(["to", "at"]), np.array([], int)]))
    compiler = SupervisionCompiler(lang, tree, model, make_normalization_fst(make_den_fst(tree, model, lm)))
    supervision = compiler.compile(["to", "at"], 9)
    assert (supervision.lengths.tolist(), supervision.label_dim) == ([9], model.num_pdfs)
    assert supervision.e2e_fsts[0] == compiler.numerator(lang.word_ids(["to", "at"]))
    assert compiler.compile([], 1).frames_per_sequence == 1  # silence alone
    with pytest.raises(NoPathError, match=r"needs \d output frames, but the audio has 3"):
        compiler.compile(["to", "at"], 3)
    with pytest.raises(NoPathError, match="phone LM"):
        compiler.compile(["a"], 9)
    with pytest.raises(DataError, match="no pronunciation of word id 99"):
        compiler.compile([99], 9)

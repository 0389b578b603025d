import numpy as np
import pytest

from chain.io.fst import Fst, write_fst
from chain.io.lattice import COMPACT_LATTICE, CompactLattice
from chain.io.table import TableWriter, read_table
from chain.lm.arpa import write_arpa
from chain.lm.grammar import compile_grammar
from chain.lm.ngram import NEVER, NgramModel, Ngrams
from chain.search.lattice import Lattice
from chain.search.rescore import Rescorer
from chain.search.weights import Weights
from chain.search.word_lattice import determinize
from support.lattices import lattice_paths

WORDS = {"<eps>": 0, "a": 1, "b": 2, "c": 3, "d": 4, "<unk>": 5, "#0": 6, "<s>": 7, "</s>": 8}
TOLERANCE = 5e-3  # both round costs to 1/1024 at each word


def random_model(rng, words, order):
    """Its costs are arbitrary, so backing off often beats a listed n-gram."""
    words = ["<s>", "</s>", *words]
    rows = [np.arange(len(words))[:, None]]
    rows += [rng.integers(len(words), size=(len(words) ** n // 2, n)) for n in range(2, order + 1)]
    return NgramModel.from_ngrams(
        words,
        [
            Ngrams(part, rng.uniform(0.1, 5, len(part)), rng.uniform(0.1, 1, len(part)) * (n < order))
            for n, part in enumerate(rows, 1)
        ],
    )


def random_lattice(rng, num_states=7):
    """Deterministic, with a chain through all states."""
    source = np.arange(num_states - 1).repeat(2)
    target = np.minimum(source + np.tile([1, 2], num_states - 1), num_states - 1)
    words = np.concatenate([rng.permutation(4)[:2] + 1 for _ in range(num_states - 1)])
    lengths = np.append(rng.integers(3, size=len(source)), [0] * (num_states - 2) + [2, 0])
    final = np.append(np.full(num_states - 2, np.inf), rng.random(2))
    graph, acoustic = rng.uniform(0, 5, (2, len(source)))
    strings = rng.integers(1, 9, lengths.sum())
    return CompactLattice.from_arcs(source, target, words, graph, acoustic, lengths, strings, final, final)


def by_words(lattice):
    return {words: rest for words, *rest in lattice_paths(lattice)}


def assert_same_paths(found, expected):
    assert found.keys() == expected.keys()
    for words, (graph, acoustic, ids) in expected.items():
        assert found[words][:2] == pytest.approx([graph, acoustic], abs=TOLERANCE) and found[words][2] == ids


def test_gives_the_paths_and_costs_of_kaldi(kaldi, tmp_path):
    rng = np.random.default_rng(0)
    old, new = compile_grammar(random_model(rng, "abcd", 3), WORDS), random_model(rng, [*"abc", "<unk>"], 4)
    write_fst(tmp_path / "G.fst", old)
    write_arpa(tmp_path / "new.arpa", new)
    numbered = [
        [str(WORDS.get(word, word)) for word in line.split()] for line in (tmp_path / "new.arpa").open()
    ]
    (tmp_path / "int.arpa").write_text("".join(" ".join(fields) + "\n" for fields in numbered))
    lattices = {f"u{number}": random_lattice(rng) for number in range(20)}
    with TableWriter(f"ark:{tmp_path}/in.ark", COMPACT_LATTICE) as writer:
        for key, lattice in lattices.items():
            writer.write(key, lattice)
    kaldi(
        "arpa-to-const-arpa --bos-symbol=7 --eos-symbol=8 --unk-symbol=5 int.arpa G.carpa && "
        "lattice-lmrescore --lm-scale=-1 ark:in.ark 'fstproject --project_type=output G.fst |' ark:- | "
        "lattice-lmrescore-const-arpa ark:- G.carpa ark:out.ark",
        cwd=tmp_path,
    )
    expected, rescorer = (
        dict(read_table(f"ark:{tmp_path}/out.ark", COMPACT_LATTICE)),
        Rescorer(old, "G", new, WORDS),
    )
    for key, lattice in lattices.items():
        assert_same_paths(by_words(rescorer.rescore_compact(lattice)), by_words(expected[key]))


@pytest.mark.parametrize("seed", range(10))
def test_a_compact_lattice_spelled_out_has_the_same_paths(seed):
    compact = random_lattice(np.random.default_rng(seed))
    lattice = Lattice.from_compact(compact, True)
    assert (lattice.links["target"] > lattice.links["source"]).all()
    assert_same_paths(by_words(determinize(lattice, np.inf)[0]), by_words(compact))


@pytest.mark.parametrize(("old_words", "new_words"), [("abcd", "abc"), ("abc", "abcd")])
def test_a_word_that_a_model_lacks_is_the_last_resort(old_words, new_words):
    rng = np.random.default_rng(0)
    old, new = compile_grammar(random_model(rng, old_words, 2), WORDS), random_model(rng, new_words, 3)
    compact = CompactLattice.from_arcs([0, 0], [1, 1], [1, 4], [30, 0], [0, 0], [1, 1], [1, 2], [np.inf, 0])
    rescorer = Rescorer(old, "G", new, WORDS)
    assert by_words(rescorer.rescore_compact(compact))[4,][0] > NEVER - 20
    path = rescorer.rescore(Lattice.from_compact(compact, True), 100).best_path(Weights())
    assert path["word"].max() == 1


def test_states_with_the_smallest_numbers_stay_apart():
    model = random_model(np.random.default_rng(0), "abcd", 1)
    old = Fst.from_arcs([0], [0], [1], [1], [0.0], [0.0])
    compact = CompactLattice.from_arcs([0], [1], [1], [0], [0], [1], [1], [np.inf, 0])
    assert Rescorer(old, "G", model, WORDS).rescore_compact(compact).fst.arcs["nextstate"].tolist() == [1]

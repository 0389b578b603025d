"""The benchmarks' graphs and examples: from a folder, or else synthetic ones that the toolkit builds.

A folder has NAME/den.fst (or den.fst.xz) for each name of `RECIPES`. `large/` and `medium/` also have `tree`,
`0.trans_mdl` and `phone_lm.fst`. Each of `EXAMPLES`, 128 examples of 50 output frames, is made from those
unless the folder has it.
"""

import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.egs.example import CHAIN_EXAMPLE, ChainExample, ExampleInput, ExampleOutput
from chain.egs.indexes import Indexes
from chain.hmm.flat_tree import monophone_tree, tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.stream import read_object, write_object
from chain.io.table import TableWriter
from chain.lang.topology import chain_topology
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm
from chain.objective.den_graph import DenominatorGraph
from chain.supervision.chunk_supervision import ChunkCompiler, SupervisionOptions
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.phone_lattice import PhoneLattice
from chain.supervision.supervision import Supervision

EXAMPLES = {"constrained": "cegs.ark", "unconstrained": "cegs_unconstrained.ark"}
NUM_EXAMPLES, FRAMES, CONTEXT = 128, 50, 40


class Recipe(NamedTuple):
    """For a synthetic graph of about the size of the real one of that name."""

    phones: int
    words: int
    extra_lm_states: int
    min_biphone_count: int | None  # None: a monophone tree


RECIPES = {
    "small": Recipe(41, 20_000, 2000, None),
    "medium": Recipe(166, 9000, 2000, 600),
    "large": Recipe(346, 16_000, 2000, 250),
    "xlarge": Recipe(346, 150_000, 6000, 100),
    "wsj": Recipe(42, 20_000, 1000, None),
}


@dataclass(frozen=True)
class Graphs:
    given: Path | None
    scratch: Path

    def path(self, name: str, file: str) -> Path:
        """One of a graph's files, which is unpacked or built on first use."""
        made = self.scratch / name / file
        made.parent.mkdir(exist_ok=True)
        if self.given and (self.given / name / file).exists():
            return self.given / name / file
        if made.exists():
            return made
        if file in EXAMPLES.values():
            sources = (self.path(name, x) for x in ("tree", "0.trans_mdl", "phone_lm.fst", "den.fst"))
            _write_examples(made, *sources)
        elif self.given:
            made.write_bytes(lzma.decompress((self.given / name / f"{file}.xz").read_bytes()))
        else:
            build(RECIPES[name], made.parent)
        return made


def read_graph(path: Path) -> DenominatorGraph:
    fst = read_fst(path)
    return DenominatorGraph(fst, int(fst.arcs["ilabel"].max(initial=0)), str(path))


def build(recipe: Recipe, folder: Path) -> None:
    rng, phone_ids = np.random.default_rng(0), range(1, recipe.phones + 1)
    sentences, sets = _sentences(recipe, rng), [[phone] for phone in phone_ids]
    count = recipe.min_biphone_count
    tree = monophone_tree(sets) if count is None else tied_biphone_tree(sets, sentences, count, 0)
    model = TransitionModel.from_tree(tree, chain_topology(phone_ids))
    phone_lm = estimate_phone_lm(sentences, PhoneLmOptions(num_extra_lm_states=recipe.extra_lm_states))
    write_fst(folder / "phone_lm.fst", phone_lm)
    write_fst(folder / "den.fst", make_den_fst(tree, model, phone_lm))
    write_object(folder / "tree", tree.write)
    write_object(folder / "0.trans_mdl", model.write)


def _write_examples(path: Path, tree: Path, model: Path, phone_lm: Path, den_fst: Path) -> None:
    rng, lm, den = np.random.default_rng(0), read_fst(phone_lm), read_fst(den_fst)
    num_pdfs, constrained = int(den.arcs["ilabel"].max()), path.name == EXAMPLES["constrained"]
    compiler = ChunkCompiler(
        read_object(tree, Tree.read),
        read_object(model, TransitionModel.read),
        make_normalization_fst(den),
        SupervisionOptions(left_tolerance=5, right_tolerance=5, frame_subsampling_factor=3),
        constrained=constrained,
    )
    with TableWriter(f"ark:{path}", CHAIN_EXAMPLE) as writer:
        for index in range(NUM_EXAMPLES):
            phones = _walk(lm, FRAMES, rng)
            lattice = PhoneLattice.from_alignment(phones, rng.integers(5, 15, len(phones)))
            (fst,) = compiler.chunks(lattice, [FRAMES // 2], [FRAMES])
            assert fst is not None, "the phone LM allows what was drawn from it"
            if constrained:
                supervision = Supervision.constrained(fst, FRAMES, num_pdfs)
            else:
                supervision = Supervision.per_sequence([fst], [FRAMES], num_pdfs)
            writer.write(f"synthetic-{index}", _example(supervision, rng))


def _walk(lm: Fst, length: int, rng: np.random.Generator) -> np.ndarray:
    """Phones drawn from a phone LM. A walk that comes to a dead end starts again."""
    state = lm.start
    phones: list[int] = []
    while len(phones) < length:
        arcs = lm.arcs[lm.offsets[state] : lm.offsets[state + 1]]
        if len(arcs):
            arc = arcs[np.argmin(arcs["weight"] - rng.gumbel(size=len(arcs)))]
            state, phones = arc["nextstate"], [*phones, arc["ilabel"]]
        else:
            state, phones = lm.start, []
    return np.array(phones, np.int32)


def _sentences(recipe: Recipe, rng: np.random.Generator) -> list[np.ndarray]:
    """Words and phones both follow Zipf's law, and each phone has its own favourite successors."""

    def zipf(size: int, power: float, shape: tuple[int, int]) -> np.ndarray:
        weights = np.arange(2.0, size + 2) ** -power
        return rng.choice(size, shape, p=weights / weights.sum())

    successors = np.argsort(
        rng.random((recipe.phones, recipe.phones)) * np.arange(2, recipe.phones + 2), axis=1
    )
    spellings = zipf(recipe.phones, 2.0, (recipe.words, 6))
    for place in range(1, spellings.shape[1]):
        spellings[:, place] = successors[spellings[:, place - 1], spellings[:, place]]
    return list(spellings[zipf(recipe.words, 1.0, (20_000, 12))].reshape(20_000, -1).astype(np.int32) + 1)


def _example(supervision: Supervision, rng: np.random.Generator) -> ChainExample:
    times = range(-CONTEXT, 3 * FRAMES + CONTEXT)
    features = rng.standard_normal((len(times), 40), np.float32)
    inputs = (ExampleInput("input", Indexes(times, 1, time_major=False), features),)
    return ChainExample(inputs, (ExampleOutput.from_supervision(supervision, None, 3),))

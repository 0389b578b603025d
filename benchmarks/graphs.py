"""The benchmarks' graphs and examples: from a folder, or else synthetic ones that the toolkit builds.

A folder has NAME/den.fst (or den.fst.xz) for each name of `RECIPES`. `large/` also has 128 examples of 50
output frames in each of `EXAMPLES`, `network.xconfig`, and its `tree` and `0.trans_mdl`, over 346 phones.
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
from chain.io.fst import read_fst, write_fst
from chain.io.stream import write_object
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
        if self.given is None:
            if not made.parent.exists():
                build(RECIPES[name], made.parent, with_examples=name == "large")
            return made
        packed = self.given / name / f"{file}.xz"
        if not packed.exists():
            return self.given / name / file
        made.parent.mkdir(exist_ok=True)
        made.write_bytes(lzma.decompress(packed.read_bytes()))
        return made


def read_graph(path: Path) -> DenominatorGraph:
    fst = read_fst(path)
    return DenominatorGraph(fst, int(fst.arcs["ilabel"].max(initial=0)), str(path))


def build(recipe: Recipe, folder: Path, *, with_examples: bool) -> None:
    rng, phone_ids = np.random.default_rng(0), range(1, recipe.phones + 1)
    sentences, sets = _sentences(recipe, rng), [[phone] for phone in phone_ids]
    count = recipe.min_biphone_count
    tree = monophone_tree(sets) if count is None else tied_biphone_tree(sets, sentences, count, 0)
    model = TransitionModel.from_tree(tree, chain_topology(phone_ids))
    phone_lm = estimate_phone_lm(sentences, PhoneLmOptions(num_extra_lm_states=recipe.extra_lm_states))
    den_fst = make_den_fst(tree, model, phone_lm)
    folder.mkdir()
    write_fst(folder / "den.fst", den_fst)
    if not with_examples:
        return
    write_object(folder / "tree", tree.write)
    write_object(folder / "0.trans_mdl", model.write)
    num_pdfs, normalization = int(den_fst.arcs["ilabel"].max()), make_normalization_fst(den_fst)
    (folder / "network.xconfig").write_text(_network(num_pdfs))
    for kind, file in EXAMPLES.items():
        opts = SupervisionOptions(left_tolerance=5, right_tolerance=5, frame_subsampling_factor=3)
        compiler = ChunkCompiler(tree, model, normalization, opts, constrained=kind == "constrained")
        with TableWriter(f"ark:{folder / file}", CHAIN_EXAMPLE) as writer:
            for index, phones in enumerate(sentences[:NUM_EXAMPLES]):
                lattice = PhoneLattice.from_alignment(phones, rng.integers(5, 15, len(phones)))
                (fst,) = compiler.chunks(lattice, [FRAMES // 2], [FRAMES])
                assert fst is not None, "the phone LM has seen every sentence"
                if kind == "constrained":
                    supervision = Supervision.constrained(fst, FRAMES, num_pdfs)
                else:
                    supervision = Supervision.per_sequence([fst], [FRAMES], num_pdfs)
                writer.write(f"synthetic-{index}", _example(supervision, rng))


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


def _network(num_pdfs: int) -> str:
    """A 17-layer TDNN-F of the shape of Kaldi's LibriSpeech model."""
    l2, strides = "l2-regularize=0.008", [1, 1, 1, 0] + [3] * 12
    lines = ["input dim=40 name=input", f"relu-batchnorm-layer name=tdnn1 input=Append(-1,0,1) dim=1536 {l2}"]
    for number, stride in enumerate(strides, start=2):
        shape = f"dim=1536 bottleneck-dim=160 time-stride={stride}"
        lines.append(f"tdnnf-layer name=tdnnf{number} {shape} bypass-scale=0.75 {l2}")
    lines.append(f"linear-component name=prefinal-l dim=256 orthonormal-constraint=-1.0 {l2}")
    for name, options in (
        ("output", "include-log-softmax=false"),
        ("output-xent", "learning-rate-factor=5.0"),
    ):
        lines.append(f"prefinal-layer name=prefinal-{name} input=prefinal-l big-dim=1536 small-dim=256 {l2}")
        lines.append(f"output-layer name={name} dim={num_pdfs} l2-regularize=0.002 {options}")
    return "\n".join(lines)

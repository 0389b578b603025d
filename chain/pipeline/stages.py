"""The stages from features to a final model. Each is skipped if the file that it writes last exists.

A stage reads what it needs from the folder, even if this process has just made it, so that a resumed run
computes exactly what an uninterrupted one does.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from chain.batches.stores import AlignmentStore, Example, ExampleStore, PhoneAlignment
from chain.data.augment import keyed_generator
from chain.decode.align import Aligner
from chain.experiment.folder import Experiment, describe_model
from chain.fst.acceptors import min_path_length
from chain.hmm.build_tree import build_tree
from chain.hmm.flat_tree import monophone_tree, tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.hmm.tree_stats import TreeStats
from chain.io.background import ordered_map
from chain.io.fst import read_fst, write_fst
from chain.io.stream import write_object
from chain.io.text import write_lines
from chain.lang.topology import chain_topology
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm, flat_start_phone_sequences
from chain.nnet.nnet import Nnet
from chain.pipeline.corpus import Corpus
from chain.pipeline.network import network_xconfig, new_network
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe, flat_start_recipe
from chain.pipeline.run import Run
from chain.supervision.chunk_supervision import ChunkCompiler, SupervisionOptions
from chain.supervision.compiler import SupervisionCompiler
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.phone_lattice import PhoneLattice
from chain.trainer.ranks import ALONE
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

MAX_FLAT_START_SECONDS = 300
_FLAT_START_HOURS = 50  # of perturbed speech, which is plenty for a model that only aligns
_SHORT_SECONDS = 20


def flat_start_model(run: Run, corpus: Corpus) -> Experiment:
    """A monophone model in flat_start/, with the default settings whatever the final model's are."""
    folder = run.directory / "flat_start"
    if not (folder / "final.mdl").exists():
        folder.mkdir(exist_ok=True)
        describe_model(folder, corpus.front_end, corpus.lang, corpus.factor)
        numbers = _flat_start_subset(corpus, run.opts.srand)
        hours = corpus.hours * len(numbers) / len(corpus.data)
        kept = {
            name: getattr(run.opts, name) for name in ("precision", "srand", "checkpoint_seconds", "check")
        }
        opts = TrainOptions(**kept, spec_augment=False, dropout=0.0)
        plain = dataclasses.replace(run, opts=opts, ranks=ALONE)
        recipe = flat_start_recipe(hours, run.opts)
        flat_start_graphs(plain, corpus, folder, numbers, recipe, is_final=False)
        examples = whole_utterances(plain, corpus, folder, numbers)
        train_model(plain, "flat start", corpus, folder, examples, recipe)
    return Experiment.open(folder)


def has_graphs(folder: Path) -> bool:
    return (folder / "normalization.fst").exists()


def write_graphs(
    run: Run,
    stage: str,
    folder: Path,
    tree: Tree,
    model: TransitionModel,
    phones: Iterable[np.ndarray],
    order: int,
) -> None:
    """The tree, the transition model, and the denominator from a phone LM of these sequences."""
    with run.stage(stage) as details:
        phone_lm = estimate_phone_lm(
            phones, PhoneLmOptions(order, run.opts.num_extra_lm_states, min(order, 3))
        )
        den_fst = make_den_fst(tree, model, phone_lm)
        write_object(folder / "tree", tree.write)
        write_object(folder / "0.trans_mdl", model.write)
        write_fst(folder / "phone_lm.fst", phone_lm)
        write_fst(folder / "den.fst", den_fst)
        write_fst(folder / "normalization.fst", make_normalization_fst(den_fst))
        details.update(pdfs=tree.num_pdfs, states=den_fst.num_states, arcs=den_fst.num_arcs)


def flat_start_graphs(
    run: Run, corpus: Corpus, folder: Path, numbers: list[int], recipe: Recipe, *, is_final: bool
) -> None:
    """From transcripts alone. A final model gets biphones, tied by their counts."""
    if has_graphs(folder):
        return
    lang, seed = corpus.lang, run.opts.srand
    distinct = {corpus.data.utterances[number].source_key: number for number in numbers}.values()
    if is_final:
        sequences = flat_start_phone_sequences(lang, map(corpus.word_ids, distinct), seed, draws=1)
        tree = tied_biphone_tree(lang.phone_sets, sequences)
    else:
        tree = monophone_tree(lang.phone_sets)
    sequences = flat_start_phone_sequences(lang, map(corpus.word_ids, distinct), seed)
    transitions = chain_transitions(tree, corpus)
    write_graphs(run, "flat-start graphs", folder, tree, transitions, sequences, recipe.ngram_order)


def chain_transitions(tree: Tree, corpus: Corpus) -> TransitionModel:
    return TransitionModel.from_tree(tree, chain_topology(corpus.lang.real_phones))


def whole_utterances(run: Run, corpus: Corpus, folder: Path, numbers: list[int]) -> Path:
    """Store an example for each of these utterances, whose numerator is its transcript."""
    path = run.work / "utterance_examples"
    if path.exists():
        return path
    experiment = Experiment.open(folder, needs=())
    normalization = read_fst(experiment.path("normalization"))
    compiler = SupervisionCompiler(corpus.lang, experiment.tree, experiment.transition_model, normalization)

    def compile_one(number: int) -> list[Example | tuple[str, str]]:
        frames = corpus.output_frames(number)
        if _seconds(corpus, number) > MAX_FLAT_START_SECONDS:
            return [(corpus.key(number), f"are over {MAX_FLAT_START_SECONDS} s long and need segments")]
        graph = compiler.numerator(corpus.word_ids(number))
        if graph is None or (min_path_length(graph) or 0) > frames:
            return [(corpus.key(number), "have no path of their length that the phone LM allows")]
        return [Example(number, 0, frames, graph)]

    _store_examples(run, "transcript graphs", "utterances", path, compile_one, numbers)
    return path


def align(run: Run, corpus: Corpus, aligning_model: Callable[[], Experiment]) -> AlignmentStore:
    """Each copy of an utterance is aligned on its own."""
    path = run.work / "alignments"
    if not path.exists():
        experiment = aligning_model()
        with run.stage("alignment"):
            AlignmentStore.write(path, _alignments(run, corpus, experiment))
    return AlignmentStore(path)


def grow_tree(run: Run, corpus: Corpus, alignments: AlignmentStore, max_leaves: int) -> Tree:
    """Clusters the features at the output rate, less each utterance's mean, which stands for its channel."""
    with run.stage("tree") as details:
        stats = TreeStats()
        for number, phones, durations in alignments:
            times = np.arange(durations.sum()) * corpus.factor
            features = corpus.features.frames(np.array([number]), times[:, None])[:, 0]
            stats.add(phones, durations, features - features.mean(axis=0))
        tree = build_tree(stats, corpus.lang, max_leaves)
        details.update({"leaves": tree.num_pdfs, "most allowed": max_leaves})
    return tree


def chunks(run: Run, corpus: Corpus, lattices: Iterable[tuple[int, PhoneLattice]], rate: int) -> Path:
    """Store each utterance as the fewest chunks of nearly equal length, which neither overlap nor leave gaps.

    The lattices have `rate` frames for each output frame.
    """
    path, opts = run.work / "chunk_examples", run.opts
    if path.exists():
        return path
    experiment = Experiment.open(run.directory, needs=())
    tolerance = opts.tolerance * rate - rate // 2
    compiler = ChunkCompiler(
        experiment.tree,
        experiment.transition_model,
        read_fst(experiment.path("normalization")),
        SupervisionOptions(tolerance, tolerance, rate),
        constrained=opts.constrained,
    )

    def compile_one(item: tuple[int, PhoneLattice]) -> list[Example | tuple[str, str]]:
        number, lattice = item
        frames = -(-lattice.num_frames // rate)
        count = -(-frames // (opts.chunk_width // corpus.factor))
        edges = np.arange(count + 1) * frames // count
        starts, lengths = edges[:-1].tolist(), np.diff(edges).tolist()
        return [
            (f"{corpus.key(number)}-{first * corpus.factor}", "have no path that the phone LM allows")
            if graph is None
            else Example(number, first, length, graph)
            for first, length, graph in zip(
                starts, lengths, compiler.chunks(lattice, starts, lengths), strict=True
            )
        ]

    _store_examples(run, "chunk graphs", "chunks", path, compile_one, lattices)
    return path


def train_model(
    run: Run,
    stage: str,
    corpus: Corpus,
    folder: Path,
    examples: Path,
    recipe: Recipe,
    nnet: Nnet | None = None,
) -> None:
    """Train `nnet`, or a new network, on stored examples."""
    if nnet is None:
        interface = corpus.interface(Experiment.open(folder, needs=()).tree.num_pdfs)
        xconfig = network_xconfig(interface, recipe, run.opts)
        write_lines(folder / "network.xconfig", [xconfig])
        nnet = new_network(xconfig, interface, run.opts)
    run.train_model(stage, folder, nnet, corpus.minibatches(examples, nnet, recipe, run.opts), recipe)


def _seconds(corpus: Corpus, number: int) -> float:
    return int(corpus.features.num_frames[number]) * corpus.front_end.frame_seconds


def _flat_start_subset(corpus: Corpus, seed: int) -> list[int]:
    """Random short utterances, and if those are too few, the shortest of the others."""
    seconds = corpus.features.num_frames * corpus.front_end.frame_seconds
    shuffled = keyed_generator(seed, "flat start", "").permutation(len(seconds))
    order = shuffled[np.argsort(np.maximum(seconds[shuffled], _SHORT_SECONDS), kind="stable")]
    wanted = (seconds[order].cumsum() <= 3600 * _FLAT_START_HOURS) & (
        seconds[order] <= MAX_FLAT_START_SECONDS
    )
    return sorted(order[: max(wanted.sum(), 1)].tolist())


def _alignments(run: Run, corpus: Corpus, experiment: Experiment) -> Iterator[PhoneAlignment]:
    model, utterances = experiment.model, corpus.data.utterances
    compiler = SupervisionCompiler(corpus.lang, experiment.tree, model.transition_model)
    aligner = Aligner(model.nnet, model.transition_model, compiler, run.device, corpus.factor)
    inputs = ((corpus.features.network_input(n, u), corpus.word_ids(n)) for n, u in enumerate(utterances))
    skipped = {}
    for number, (_, alignment) in enumerate(aligner.align(inputs)):
        if alignment is None:
            skipped[corpus.key(number)] = "could not be aligned with their words"
        else:
            yield PhoneAlignment(number, alignment.phones, alignment.durations)
    run.report_skipped("alignment", skipped, len(utterances), "utterances")


def _store_examples(
    run: Run, stage: str, unit: str, path: Path, compile_one: Callable[..., list], items: Iterable
) -> None:
    """`compile_one` turns an item into examples, with a key and a reason in place of each that fails."""

    def examples() -> Iterator[Example]:
        skipped, total = {}, 0
        for results in ordered_map(compile_one, items, num_threads(), 4 * num_threads()):
            total += len(results)
            skipped.update(dict(result for result in results if not isinstance(result, Example)))
            yield from (result for result in results if isinstance(result, Example))
        run.report_skipped(stage, skipped, total, unit)
        details[unit] = total - len(skipped)

    with run.stage(stage) as details:
        ExampleStore.write(path, examples())

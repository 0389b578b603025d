"""The stages that make the objective's graphs. Each is skipped if the file that it writes last exists.

A stage reads what it needs from the folder, even if this process has just made it, so that a resumed run
computes exactly what an uninterrupted one does.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from chain.batches.stores import Example, ExampleStore, StoredGraph
from chain.experiment.folder import Experiment
from chain.fst.acceptors import min_path_length
from chain.hmm.flat_tree import tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.background import ordered_map
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.stream import write_object
from chain.lang.topology import chain_topology
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm, flat_start_phone_sequences
from chain.pipeline.corpus import Corpus
from chain.pipeline.recipe import Recipe
from chain.pipeline.run import Run
from chain.supervision.chunk_supervision import ChunkCompiler, SupervisionOptions
from chain.supervision.compiler import SupervisionCompiler
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.phone_lattice import PhoneAlignment, PhoneLattice
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

MAX_FLAT_START_SECONDS = 300

Timed = tuple[int, PhoneLattice | PhoneAlignment]  # with the utterance's number


def has_graphs(folder: Path) -> bool:
    return (folder / "normalization.fst").exists()


def phone_lm_options(run: Run, recipe: Recipe) -> PhoneLmOptions:
    return PhoneLmOptions(recipe.ngram_order, run.opts.num_extra_lm_states, min(recipe.ngram_order, 3))


def write_graphs(run: Run, stage: str, tree: Tree, model: TransitionModel, get_lm: Callable[[], Fst]) -> None:
    """The tree, the transition model, and the denominator from a phone LM."""
    folder = run.directory
    with run.stage(stage) as details:
        phone_lm = get_lm()
        den_fst = make_den_fst(tree, model, phone_lm)
        write_object(folder / "tree", tree.write)
        write_object(folder / "0.trans_mdl", model.write)
        write_fst(folder / "phone_lm.fst", phone_lm)
        write_fst(folder / "den.fst", den_fst)
        write_fst(folder / "normalization.fst", make_normalization_fst(den_fst))
        details.update(pdfs=tree.num_pdfs, states=den_fst.num_states, arcs=den_fst.num_arcs)


def flat_start_graphs(run: Run, corpus: Corpus, recipe: Recipe) -> None:
    """From transcripts alone, with biphones that are tied by their counts."""
    lang, seed = corpus.lang, run.opts.srand
    distinct = {u.source_key: number for number, u in enumerate(corpus.data.utterances)}.values()
    sequences = flat_start_phone_sequences(lang, map(corpus.word_ids, distinct), seed, draws=1)
    tree = tied_biphone_tree(lang.phone_sets, sequences)
    sequences = flat_start_phone_sequences(lang, map(corpus.word_ids, distinct), seed)
    get_lm = partial(estimate_phone_lm, sequences, phone_lm_options(run, recipe))
    write_graphs(run, "flat-start graphs", tree, chain_transitions(tree, corpus), get_lm)


def chain_transitions(tree: Tree, corpus: Corpus) -> TransitionModel:
    return TransitionModel.from_tree(tree, chain_topology(corpus.lang.real_phones))


def whole_utterances(run: Run, corpus: Corpus) -> Path:
    """Store an example for each utterance, whose numerator is its transcript."""
    path = run.work / "utterance_examples"
    if path.exists():
        return path
    experiment = Experiment.open(run.directory, needs=())
    normalization = read_fst(experiment.path("normalization"))
    compiler = SupervisionCompiler(corpus.lang, experiment.tree, experiment.transition_model, normalization)

    def compile_one(number: int) -> Example | tuple[str, str]:
        frames = corpus.output_frames(number)
        if _seconds(corpus, number) > MAX_FLAT_START_SECONDS:
            return corpus.key(number), f"are over {MAX_FLAT_START_SECONDS} s long and need segments"
        graph = compiler.numerator(corpus.word_ids(number))
        if graph is None or (min_path_length(graph) or 0) > frames:
            return corpus.key(number), "have no path of their length that the phone LM allows"
        return Example(number, 0, frames, StoredGraph.of(graph))

    compiled = ordered_map(compile_one, range(len(corpus.data)), num_threads(), 4 * num_threads())
    _store_examples(
        run, "transcript graphs", "utterances", path, run.progress.counting(compiled, len(corpus.data))
    )
    return path


def chunks(run: Run, corpus: Corpus, lattices: Iterable[Timed], rate: int) -> Path:
    """Store each utterance as the fewest chunks of nearly equal length, which neither overlap nor leave gaps.

    The lattices are of clean copies, and have `rate` frames for each output frame.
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
    cut = partial(_cut, compiler, rate, opts.chunk_width // corpus.factor)
    lattices = run.progress.counting(lattices, len(corpus.clean_numbers))
    examples = (
        (f"{corpus.key(copy)}-{first * corpus.factor}", "have no path that the phone LM allows")
        if graph is None
        else Example(copy, first, length, graph)
        for number, pieces in corpus.workers.map_in_batches(cut, lattices)
        for copy in corpus.copies[number]
        for first, length, graph in pieces
    )
    _store_examples(run, "chunk graphs", "chunks", path, examples)
    return path


def _cut(
    compiler: ChunkCompiler, rate: int, width: int, item: Timed
) -> tuple[int, list[tuple[int, int, StoredGraph | None]]]:
    """The utterance's number, and each chunk's first output frame, length and graph."""
    number, phones = item
    lattice = phones.lattice() if isinstance(phones, PhoneAlignment) else phones
    frames = -(-lattice.num_frames // rate)
    count = -(-frames // width)
    edges = np.arange(count + 1) * frames // count
    starts, lengths = edges[:-1].tolist(), np.diff(edges).tolist()
    graphs = (
        None if fst is None else StoredGraph.of(fst) for fst in compiler.chunks(lattice, starts, lengths)
    )
    return number, list(zip(starts, lengths, graphs, strict=True))


def _seconds(corpus: Corpus, number: int) -> float:
    return int(corpus.features.num_frames[number]) * corpus.front_end.frame_seconds


def _store_examples(
    run: Run, stage: str, unit: str, path: Path, results: Iterable[Example | tuple[str, str]]
) -> None:
    """`results` has a key and a reason in place of each example that failed."""

    def examples() -> Iterator[Example]:
        skipped, total = {}, 0
        for result in results:
            total += 1
            if isinstance(result, Example):
                yield result
            else:
                skipped[result[0]] = result[1]
        run.report_skipped(stage, skipped, total, unit)
        details[unit] = total - len(skipped)

    with run.stage(stage) as details:
        ExampleStore.write(path, examples())

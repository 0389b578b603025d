"""The stages that find where the phones are, and what is learnt from that: tree, phone LM, lexicon's odds.

Only clean copies are aligned. A noisy copy has the timing of its clean one.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from chain.batches.stores import AlignmentStore
from chain.data.augment import keyed_generator
from chain.decode.align import Aligner
from chain.decode.outputs import OutputComputer
from chain.experiment.folder import Experiment
from chain.fst.builder import Graph
from chain.hmm.build_tree import build_tree
from chain.hmm.tree import Tree
from chain.hmm.tree_stats import TreeStats
from chain.io.background import ordered_map
from chain.io.fst import Fst
from chain.lang.probabilities import learn_probabilities
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm
from chain.pipeline.cepstra import Cepstra
from chain.pipeline.corpus import Corpus
from chain.pipeline.recipe import Recipe
from chain.pipeline.run import Run
from chain.supervision.compiler import SupervisionCompiler, transcript_graph
from chain.supervision.gmm_aligner import GmmAligner, train_aligner
from chain.supervision.phone_lattice import PhoneAlignment
from cudamatrix.threads import num_threads, one_blas_thread

logger = logging.getLogger(__name__)

ALIGNMENTS = "phone_alignments"

_TRAINING_FRAMES = 2_000_000  # of the aligner, which holds them in memory
_SHORT_FRAMES = 800
_READERS = 3  # more threads would only queue for the interpreter


def align(run: Run, corpus: Corpus, recipe: Recipe, model: Experiment | None) -> AlignmentStore:
    """With the given model, or else with Gaussian mixtures that are trained here."""
    path = run.work / ALIGNMENTS
    if not path.exists():
        with run.stage("alignment"), one_blas_thread:
            found = _by_network(run, corpus, model) if model else _by_mixtures(run, corpus, recipe)
            AlignmentStore.write(path, 1 if model else corpus.factor, _counted(run, corpus, found))
    return AlignmentStore(path)


def grow_tree(run: Run, corpus: Corpus, alignments: AlignmentStore, max_leaves: int) -> Tree:
    """A phone's first output frame is its first pdf-class, whichever way the frames are shifted."""
    with run.stage("tree") as details, one_blas_thread:
        stats, factor, workers = TreeStats(), corpus.factor, corpus.workers
        gather = partial(_tree_stats, alignments, corpus.cepstra, factor)
        for part in workers.map(gather, alignments.parts, workers.count + 1):
            stats.merge(part)
        tree = build_tree(stats, corpus.lang, max_leaves, min_count=20 * factor)
        details.update({"leaves": tree.num_pdfs, "most allowed": max_leaves})
        seen = set(stats.totals()[0][:, 1].tolist()) | set(corpus.lang.silence_phones)
        if unseen := [corpus.lang.phones.symbol(s[0]) for s in corpus.lang.phone_sets if seen.isdisjoint(s)]:
            logger.warning(
                "The alignments lack %d phones, which stay untrained: %s", len(unseen), " ".join(unseen)
            )
    return tree


def _tree_stats(alignments: AlignmentStore, cepstra: Cepstra, factor: int, part: int) -> TreeStats:
    stats = TreeStats()
    for number, found in alignments.read_part(part):
        first = np.minimum(found.durations, factor)
        stats.add(found.phones, np.column_stack([first, found.durations - first]), cepstra(number))
    return stats


def phone_lm(alignments: AlignmentStore, opts: PhoneLmOptions) -> Fst:
    return estimate_phone_lm((found.phones for _, found in alignments), opts)


def learn_lexicon(run: Run, corpus: Corpus, alignments: AlignmentStore) -> None:
    """How often each word is said each way, and with a silence beside it."""
    with run.stage("pronunciations") as details:
        utterances = corpus.data.utterances
        spoken = (found.spoken_words() for number, found in alignments if utterances[number].is_original)
        details["silent share of gaps"] = round(learn_probabilities(corpus.lang, spoken, run.directory), 3)


def _by_mixtures(run: Run, corpus: Corpus, recipe: Recipe) -> Iterator[PhoneAlignment | None]:
    """The aligner is trained on a random sample, with its short utterances first."""
    cepstra, lengths = corpus.cepstra, corpus.features.num_frames
    shuffled = keyed_generator(run.opts.srand, "aligner", "").permutation(corpus.clean_numbers)
    sample = shuffled[: np.searchsorted(lengths[shuffled].cumsum(), _TRAINING_FRAMES) + 1]
    sample = sample[np.argsort(np.maximum(lengths[sample], _SHORT_FRAMES), kind="stable")]
    transcripts = [corpus.word_ids(number) for number in sample]
    frames = [*ordered_map(cepstra, sample, min(num_threads(), _READERS), len(sample))]
    aligner = train_aligner(corpus.lang, transcripts, frames, recipe.flat_start_epochs)

    groups = (list(group) for _, group in itertools.groupby(corpus.clean_numbers, corpus.source_key))
    jobs = ((transcript_graph(corpus.lang, corpus.word_ids(group[0]).tolist()), group) for group in groups)
    found = corpus.workers.map_in_batches(
        partial(_align_copies, aligner, cepstra, run.opts.lattice_beam), jobs
    )
    return itertools.chain.from_iterable(found)


def _align_copies(
    aligner: GmmAligner, cepstra: Cepstra, lattice_beam: float, job: tuple[Graph, list[int]]
) -> list[PhoneAlignment | None]:
    phones, numbers = job
    return aligner.align(phones, map(cepstra, numbers), lattice_beam)


def _by_network(run: Run, corpus: Corpus, experiment: Experiment) -> Iterator[PhoneAlignment | None]:
    model, utterances = experiment.model, corpus.data.utterances
    compiler = SupervisionCompiler(corpus.lang, experiment.tree, model.transition_model)
    aligner = Aligner(OutputComputer(model.nnet, run.device, corpus.factor), compiler)
    inputs = (
        (corpus.features.network_input(n, utterances[n]), corpus.word_ids(n)) for n in corpus.clean_numbers
    )
    for _, found in aligner.align(inputs):
        yield None if found is None else PhoneAlignment.without_words(found.phones, found.durations)


def _counted(
    run: Run, corpus: Corpus, alignments: Iterable[PhoneAlignment | None]
) -> Iterator[tuple[int, PhoneAlignment]]:
    skipped = {}
    counted = run.progress.counting(alignments, len(corpus.clean_numbers))
    for number, found in zip(corpus.clean_numbers, counted, strict=True):
        if found is None:
            skipped[corpus.key(number)] = "could not be aligned with their words"
        else:
            yield number, found
    run.report_skipped("alignment", skipped, len(corpus.clean_numbers), "utterances")

"""Aligning transcripts with no model to begin from.

The aligner is trained by likelihood, in which every frame must be explained by the state that it is given. So
a phone stays on its own frames. LF-MMI has no such tie: from a flat start it may learn to put a silence after
every word, as CTC uses its blank.

Each phone has three states. Monophones start from equal durations, and are refitted and realigned with more
Gaussians each time. Their alignment gives a tree of triphones, which are refined in the same way.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.fst.builder import Graph, to_fst
from chain.hmm.build_tree import build_tree
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.gmm import Mixtures, fit_mixtures, overall_moments
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.hmm.tree_stats import TreeStats
from chain.io.fst import offsets_of
from chain.lang.lang import Lang
from chain.lang.topology import NO_PDF, HmmState, Topology
from chain.supervision.compiler import transcript_graph
from chain.supervision.hmm_expansion import HmmExpander
from chain.supervision.phone_lattice import ALTERNATIVE, INSIDE_WORD, PhoneAlignment
from chain.supervision.viterbi import best_path, best_paths
from cudamatrix.threads import for_each

logger = logging.getLogger(__name__)

NUM_STATES = 3
PASSES_AN_EPOCH = 5
_MONOPHONE_FRAMES = 360_000
_FRAMES_A_LEAF, _FEWEST_IN_A_LEAF = 1500, 100
_TRAINING_BEAM, _BEAM = 10.0, 20.0


class _Hmms:
    """Transcripts as graphs of a tree's states. An output label is 1 + an arc of the graph of phones."""

    def __init__(self, lang: Lang, tree: Tree) -> None:
        states = [HmmState(n, n, ((n, 0.5), (n + 1, 0.5))) for n in range(NUM_STATES)]
        topology = Topology(((*states, HmmState(NO_PDF, NO_PDF, ())),), dict.fromkeys(lang.real_phones, 0))
        self.tree, self.transitions = tree, TransitionModel.from_tree(tree, topology)
        self._source = str(lang.directory)
        self._expander = HmmExpander(tree, self.transitions, transition_scale=0.0)

    def expand(self, phones: Graph) -> Graph:
        arcs = phones.arcs.copy()
        arcs["olabel"] = np.arange(1, len(arcs) + 1)
        return self._expander.expand(phones._replace(arcs=arcs), self._source)


class GmmAligner:
    """It holds no lexicon, so that it is quickly sent to other processes."""

    def __init__(self, hmms: _Hmms, model: Mixtures) -> None:
        self._hmms, self._model = hmms, model

    def align(
        self, phones: Graph, copies: Iterable[np.ndarray], lattice_beam: float
    ) -> list[PhoneAlignment | None]:
        """Of each copy's frames, with the pronunciations and silences within `lattice_beam` of the best.

        phones: the `transcript_graph` of their words.
        """
        graph = self._hmms.expand(phones)
        return [self._align(phones, graph, frames, lattice_beam) for frames in copies]

    def _align(
        self, phones: Graph, graph: Graph, frames: np.ndarray, lattice_beam: float
    ) -> PhoneAlignment | None:
        paths = best_paths(graph, self._hmms.transitions.pdf, self._model, frames, max(_BEAM, lattice_beam))
        if paths is None:
            return None
        labels, sources = graph.arcs["olabel"][paths.arcs], to_fst(phones).sources
        starts = np.flatnonzero(labels)
        best = labels[starts] - 1
        paths.spans[best + 1] = np.column_stack([starts, np.append(starts[1:], len(frames))])
        paths.excess[best + 1] = 0
        kept = np.flatnonzero(paths.excess[1:] <= lattice_beam)
        columns = sources[kept], phones.arcs["nextstate"][kept], phones.arcs["ilabel"][kept]
        is_between_words = sources[best] <= np.flatnonzero(phones.final < np.inf)[-1]
        return PhoneAlignment(
            phones.arcs["ilabel"][best],
            np.diff(starts, append=len(frames)),
            np.where(is_between_words, phones.arcs["olabel"][best], INSIDE_WORD),
            np.rec.fromarrays([*columns, *paths.spans[kept + 1].T], ALTERNATIVE).view(np.ndarray),
        )


class _Segments(NamedTuple):
    """An utterance's phones [k], and the frames [k, NUM_STATES] of each of their states."""

    phones: np.ndarray
    durations: np.ndarray


class _TrainingSet:
    """`pdfs` and `ids` hold each frame's pdf and transition-id, or -1 and 0 where it is not aligned."""

    def __init__(self, lang: Lang, transcripts: Sequence[np.ndarray], features: Sequence[np.ndarray]) -> None:
        self.lang, self.frames = lang, np.concatenate(features)
        self.starts = offsets_of(np.array([len(frames) for frames in features]))
        self.spans = list(itertools.starmap(slice, itertools.pairwise(self.starts.tolist())))
        self.overall = overall_moments(self.frames[:: 1 + len(self.frames) // _MONOPHONE_FRAMES])
        self.transcripts = [tuple(words.tolist()) for words in transcripts]
        self.phone_graphs = {
            words: transcript_graph(lang, words) for words in dict.fromkeys(self.transcripts)
        }
        self.pdfs, self.ids = np.full(len(self.frames), -1, np.int32), np.zeros(len(self.frames), np.int32)

    def flat_start(self, count: int) -> Iterator[tuple[int, _Segments]]:
        """Each word's likeliest pronunciation, between two silences, with all states equally long."""
        lang = self.lang
        for number, words in enumerate(self.transcripts[:count]):
            spoken = (min(lang.pronunciations[word], key=lambda choice: choice.cost).phones for word in words)
            phones = np.array([lang.optional_silence, *itertools.chain(*spoken), lang.optional_silence])
            edges = np.linspace(0, len(self.ids[self.spans[number]]), NUM_STATES * len(phones) + 1).astype(
                int
            )
            yield number, _Segments(phones, np.diff(edges).reshape(-1, NUM_STATES))

    def segments(self, transitions: TransitionModel) -> Iterator[tuple[int, _Segments]]:
        """Of the utterances that `realign` has aligned."""
        for number, span in enumerate(self.spans):
            if (ids := self.ids[span]).all():
                starts = np.flatnonzero(~transitions.is_self_loop[ids])
                durations = np.diff(starts, append=len(ids)).reshape(-1, NUM_STATES)
                yield number, _Segments(transitions.phone[ids[starts[::NUM_STATES]]], durations)

    def label(self, tree: Tree, aligned: Mapping[int, _Segments]) -> None:
        """Give each frame of these utterances its pdf in this tree."""
        phones = np.concatenate([np.append(found.phones, 0) for found in aligned.values()])
        windows = np.column_stack([np.roll(phones, 1), phones, np.roll(phones, -1)])[phones > 0]
        windows = windows if tree.context_width > 1 else windows[:, 1:2]
        codes = np.ravel_multi_index(tuple(windows.T), [phones.max() + 1] * tree.context_width)
        _, firsts, kinds = np.unique(codes, return_index=True, return_inverse=True)
        pdfs = np.column_stack([tree.pdfs(windows[firsts], state) for state in range(NUM_STATES)])[kinds]
        is_aligned = np.repeat([number in aligned for number in range(len(self.spans))], np.diff(self.starts))
        durations = np.concatenate([found.durations for found in aligned.values()])
        self.pdfs[is_aligned] = pdfs.ravel().repeat(durations.ravel())

    def fit(self, hmms: _Hmms, count: int, growth: float) -> Mixtures:
        end = self.starts[count]
        return fit_mixtures(self.frames[:end], self.pdfs[:end], hmms.tree.num_pdfs, self.overall, growth)

    def realign(self, hmms: _Hmms, graphs: dict[tuple, Graph], model: Mixtures, count: int) -> None:
        """The first `count` utterances. `graphs` keeps those that have been expanded."""
        pdfs = hmms.transitions.pdf

        def realign_one(number: int) -> None:
            if (words := self.transcripts[number]) not in graphs:
                graphs[words] = hmms.expand(self.phone_graphs[words])
            graph, span = graphs[words], self.spans[number]
            path = best_path(graph, pdfs, model, self.frames[span], _TRAINING_BEAM)
            self.ids[span] = 0 if path is None else graph.arcs["ilabel"][path]

        for_each(count, realign_one)
        ids = self.ids[: self.starts[count]]
        if not ids.any():
            raise DataError(
                "no utterance could be aligned with its words; check the transcripts and the audio"
            )
        self.pdfs[: len(ids)] = np.where(ids, pdfs[ids], -1)


def train_aligner(
    lang: Lang, transcripts: Sequence[np.ndarray], features: Sequence[np.ndarray], epochs: float
) -> GmmAligner:
    """From word ids and float32 frames. Monophones take the first hour, so put short utterances first."""
    data = _TrainingSet(lang, transcripts, features)
    everything = len(features)
    first_hour = min(int(np.searchsorted(data.starts, _MONOPHONE_FRAMES)), everything)
    hmms, passes = (
        _Hmms(lang, monophone_tree(lang.phone_sets, NUM_STATES)),
        math.ceil(PASSES_AN_EPOCH * epochs),
    )
    data.label(hmms.tree, dict(data.flat_start(first_hour)))
    graphs: dict[tuple, Graph] = {}
    for done in range(1, passes + 1):
        model = data.fit(hmms, first_hour, growth=(done / passes) ** 2)
        data.realign(hmms, graphs, model, first_hour if done < passes else everything)

    stats, aligned = TreeStats(context_width=3), dict(data.segments(hmms.transitions))
    for number, found in aligned.items():
        stats.add(found.phones, found.durations, data.frames[data.spans[number]])
    tree = build_tree(stats, lang, len(data.frames) // _FRAMES_A_LEAF, _FEWEST_IN_A_LEAF)
    hmms, graphs = _Hmms(lang, tree), {}
    data.label(tree, aligned)
    for _ in range(math.ceil(epochs) - 1):
        data.realign(hmms, graphs, data.fit(hmms, everything, growth=1), everything)
    model = data.fit(hmms, everything, growth=1)
    logger.info("The aligner has %d triphone states and %d Gaussians", tree.num_pdfs, len(model.gaussians))
    return GmmAligner(hmms, model)

"""Forced alignment: the best path through the graph of an utterance's transcript."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from chain.data.features import NetworkInput
from chain.decode.outputs import FRAMES_PER_CHUNK, OutputComputer
from chain.hmm.transition_model import TransitionModel
from chain.io.background import ordered_map
from chain.nnet.device_nnet import Precision
from chain.nnet.nnet import Nnet
from chain.search.search import SearchGraph, SearchOptions
from chain.search.weights import Weights
from chain.supervision.compiler import SupervisionCompiler
from cudamatrix.device import Device
from cudamatrix.threads import num_threads

# With no beam, the search is exact for a graph of up to this many states, which is about 100 words. A larger
# graph is searched again with the second limit if the first leaves no complete path.
_MAX_ACTIVE = (2000, 50_000)


@dataclass(frozen=True)
class Alignment:
    """A transition-id for each output frame, the phones that they spell, and each word's first frame."""

    transition_ids: np.ndarray
    phones: np.ndarray
    durations: np.ndarray
    word_starts: np.ndarray


class Aligner:
    def __init__(
        self,
        nnet: Nnet,
        transition_model: TransitionModel,
        compiler: SupervisionCompiler,
        device: Device,
        frame_subsampling_factor: int = 3,
        frames_per_chunk: int = FRAMES_PER_CHUNK,
        *,
        precision: Precision = "auto",
    ) -> None:
        self._outputs = OutputComputer(
            nnet, device, frame_subsampling_factor, frames_per_chunk, precision=precision
        )
        self._transition_model, self._compiler = transition_model, compiler

    def align(
        self, utterances: Iterable[tuple[NetworkInput, np.ndarray]]
    ) -> Iterator[tuple[NetworkInput, Alignment | None]]:
        """Align inputs with their word ids, in order and on all cores. None where no path fits."""
        for_network, for_words = itertools.tee(utterances)
        outputs = self._outputs.compute(item for item, _ in for_network)
        jobs = ((item, scores, words) for (item, scores), (_, words) in zip(outputs, for_words, strict=True))
        return ordered_map(
            lambda job: (job[0], self._align_one(*job)), jobs, num_threads(), 4 * num_threads()
        )

    def _align_one(self, item: NetworkInput, scores: np.ndarray, words: np.ndarray) -> Alignment | None:
        graph = SearchGraph(self._compiler.training_graph(words), self._transition_model, item.utterance.key)
        for max_active in _MAX_ACTIVE:
            lattice = graph.search(scores, SearchOptions(np.inf, max_active, min_active=0, lattice_beam=0))
            if lattice is not None and lattice.is_complete:
                path = lattice.best_path(Weights())
                ids = path["transition_id"].copy()
                return Alignment(
                    ids, *self._transition_model.phone_segments(ids), np.flatnonzero(path["word"])
                )
            if graph.fst.num_states <= max_active:
                break
        return None

"""Forced alignment: the best path through the graph of an utterance's transcript.

How well a transcript fits is judged against a path that may take any phone at any time. The mismatch is the
log-likelihood a frame by which the transcript's path falls short of that one, in the worst stretch of
`_WINDOW_FRAMES`.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.features import NetworkInput
from chain.decode.outputs import OutputComputer
from chain.io.background import ordered_map
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.search.search import SearchGraph, SearchOptions
from chain.search.weights import Weights
from chain.supervision.compiler import SupervisionCompiler
from cudamatrix.jit import jit
from cudamatrix.threads import num_threads

MISMATCH_FILE = "utt2mismatch"

_WINDOW_FRAMES = 67  # output frames: 2 s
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
    log_likelihood: float
    mismatch: float

    def word_spans(self, words: np.ndarray, lang: Lang) -> list[tuple[int, int]]:
        """The frames of each word. It lasts until the next, less any optional silence."""
        phones, bounds = self.phones.tolist(), [0, *np.cumsum(self.durations).tolist()]
        firsts, spans = [*np.searchsorted(bounds, self.word_starts).tolist(), len(phones)], []
        for word, first, end in zip(words.tolist(), firsts, firsts[1:], strict=False):
            is_exact = any(tuple(phones[first:end]) == choice.phones for choice in lang.pronunciations[word])
            spans.append((bounds[first], bounds[end if is_exact else end - 1]))
        return spans


class Aligner:
    def __init__(self, outputs: OutputComputer, compiler: SupervisionCompiler) -> None:
        self._outputs, self._compiler, self._transition_model = outputs, compiler, compiler.transition_model
        self._pdf_pairs = np.unique(compiler.transition_model.tuples[:, 2:], axis=0)

    def align(
        self, utterances: Iterable[tuple[NetworkInput, np.ndarray]]
    ) -> Iterator[tuple[NetworkInput, Alignment | None]]:
        """Align inputs with their word ids, in order and on all cores. None where no path fits."""
        for_network, for_words = itertools.tee(utterances)
        outputs = self._outputs.compute(item for item, _ in for_network)
        jobs = ((item, scores, words) for (item, scores), (_, words) in zip(outputs, for_words, strict=True))

        def align_one(
            job: tuple[NetworkInput, np.ndarray, np.ndarray],
        ) -> tuple[NetworkInput, Alignment | None]:
            return job[0], self.align_scores(*job[1:], job[0].utterance.key)

        return ordered_map(align_one, jobs, num_threads(), 4 * num_threads())

    def align_scores(self, scores: np.ndarray, words: np.ndarray, key: str) -> Alignment | None:
        model = self._transition_model
        graph = SearchGraph(self._compiler.training_graph(words), model, key)
        for max_active in _MAX_ACTIVE:
            lattice = graph.search(scores, SearchOptions(np.inf, max_active, min_active=0, lattice_beam=0))
            if lattice is not None and lattice.is_complete:
                path = lattice.best_path(Weights())
                ids, starts = path["transition_id"].copy(), np.flatnonzero(path["word"])
                forced = np.append(0, np.cumsum(-path["acoustic"], dtype=np.float64))
                deficit, width = _free_path(scores, self._pdf_pairs) - forced, min(_WINDOW_FRAMES, len(ids))
                mismatch = float((deficit[width:] - deficit[:-width]).max() / width)
                return Alignment(ids, *model.phone_segments(ids), starts, float(forced[-1]), mismatch)
            if graph.fst.num_states <= max_active:
                break
        return None


def write_mismatches(folder: Path, mismatches: Mapping[str, float]) -> None:
    write_lines(folder / MISMATCH_FILE, (f"{key} {mismatches[key]:.3f}" for key in sorted(mismatches)))


@jit()
def _free_path(scores: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The best log-likelihood before each frame and after the last. `pairs` are first and self-loop pdfs."""
    best, inside = np.zeros(len(scores) + 1), np.full(len(pairs), -np.inf)
    for t, row in enumerate(scores):
        top = -np.inf
        for k in range(len(pairs)):
            inside[k] = max(best[t] + row[pairs[k, 0]], inside[k] + row[pairs[k, 1]])
            top = max(top, inside[k])
        best[t + 1] = top
    return best

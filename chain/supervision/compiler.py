"""From transcripts to numerator graphs, with no alignment: the supervision of flat-start training."""

import math
from collections.abc import Sequence

import numpy as np

from chain.errors import DataError
from chain.fst.acceptors import min_path_length
from chain.fst.builder import Graph, to_fst, to_graph
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst
from chain.lang.lang import Lang
from chain.supervision.hmm_expansion import HmmExpander
from chain.supervision.normalization import Normalizer, to_pdf_labels
from chain.supervision.supervision import Supervision

Transcript = Sequence[str] | Sequence[int] | np.ndarray


class NoPathError(DataError):
    """An utterance has no numerator: it is too short for its transcript, or the phone LM forbids it."""


class SupervisionCompiler:
    """Compiles transcripts, with optional silence around each word and every pronunciation of it.

    A transcript is a sequence of words or of word ids. Without `normalization_fst` the graphs carry only the
    lexicon's costs, which suits alignment but not training. Threads may share one compiler.
    """

    def __init__(
        self, lang: Lang, tree: Tree, transition_model: TransitionModel, normalization_fst: Fst | None = None
    ) -> None:
        self.lang, self.transition_model = lang, transition_model
        self._expander = HmmExpander(tree, transition_model, transition_scale=0.0)
        self._normalizer = None if normalization_fst is None else Normalizer(normalization_fst)
        if self._normalizer is not None:
            self._normalizer.check(transition_model.num_pdfs)

    def compile(self, words: Transcript, num_frames: int) -> Supervision:
        """The supervision of one utterance of `num_frames` output frames. Batch with `merge_supervision`."""
        fst = self.numerator(words)
        if fst is None:
            raise NoPathError("the phone LM allows no way to say the transcript; estimate it on this data")
        needed = min_path_length(fst)
        if needed is None or needed > num_frames:
            raise NoPathError(f"the transcript needs {needed} output frames, but the audio has {num_frames}")
        return Supervision.per_sequence([fst], [num_frames], self.transition_model.num_pdfs)

    def numerator(self, words: Transcript) -> Fst | None:
        """An epsilon-free acceptor of pdf + 1; None if the phone LM allows none of its paths."""
        graph = to_pdf_labels(self._expand(words), self.transition_model)
        if self._normalizer is not None:
            graph = self._normalizer.intersect(graph)
        return to_fst(graph) if len(graph.final) else None

    def training_graph(self, words: Transcript) -> Fst:
        """Transition-ids to words, with no input epsilons. A word's label is on its first frame."""
        return to_fst(self._expand(words))

    def _expand(self, words: Transcript) -> Graph:
        return self._expander.expand(
            transcript_graph(self.lang, self._word_ids(words)), str(self.lang.directory)
        )

    def _word_ids(self, words: Transcript) -> list[int]:
        listed = words.split() if isinstance(words, str) else list(words)
        if all(isinstance(word, str) for word in listed):
            return self.lang.word_ids(map(str, listed)).tolist()
        ids = np.asarray(listed, np.int64).tolist()
        if unknown := [word for word in ids if word not in self.lang.pronunciations]:
            raise DataError(f"{self.lang.directory}: has no pronunciation of word id {unknown[0]}")
        return ids


def transcript_graph(lang: Lang, words: Sequence[int]) -> Graph:
    """Phones to words. State 2 i comes after i words, and state 2 i + 1 after a silence there."""
    probability = lang.silence_probability if words else 1.0
    no_silence = -math.log1p(-probability) if probability < 1 else math.inf
    entries = [(0, no_silence)] * (probability < 1) + [(1, 0.0)] * (probability > 0)
    arcs: list[tuple[int, int, int, int, float]] = []
    if probability > 0:
        silence, cost = lang.optional_silence, -math.log(probability)
        arcs += [(2 * i, 2 * i + 1, silence, 0, cost) for i in range(len(words) + 1)]
    num_states = 2 * len(words) + 2
    for i, word in enumerate(words):
        for phones, cost in lang.pronunciations[word]:
            after = [*range(num_states, num_states + len(phones) - 1), 2 * i + 2]
            num_states += len(phones) - 1
            arcs += [(2 * i + entry, after[0], phones[0], word, cost + more) for entry, more in entries]
            arcs += [(after[k - 1], after[k], phones[k], 0, 0.0) for k in range(1, len(phones))]
    final = np.full(num_states, np.inf)
    final[2 * len(words) : 2 * len(words) + 2] = no_silence, 0
    source, target, phone, word_label, weight = zip(*arcs, strict=True)
    return to_graph(Fst.from_arcs(source, target, phone, word_label, weight, final))

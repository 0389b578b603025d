"""Chunks of a whole utterance's supervision from a file: steps 2 and 3 of `chunk_supervision`."""

import dataclasses

import numpy as np

from chain.errors import DataError, FormatError
from chain.fst.builder import build, to_fst, to_graph
from chain.fst.determinize import determinize, minimize
from chain.supervision.chunk_supervision import PdfLabels, cut, frame_starts, random_path, relax
from chain.supervision.supervision import Supervision


class SupervisionSplitter:
    """With `labels`, the supervision is on transition-ids and its chunks are unconstrained."""

    def __init__(self, supervision: Supervision, labels: PdfLabels | None) -> None:
        name = supervision.source
        if supervision.fst is None or supervision.num_sequences != 1:
            raise DataError(
                f"{name}: is not the supervision of one utterance; make it with chain-get-supervision"
            )
        if labels is not None and supervision.label_dim != len(labels.label) - 1:
            raise DataError(
                f"{name}: has {supervision.label_dim} labels, but the transition model has "
                f"{len(labels.label) - 1} transition-ids; run chain-get-supervision with this model "
                "and --convert-to-pdfs=false"
            )
        self._supervision, self._labels, self._graph = supervision, labels, to_graph(supervision.fst)
        self._starts = frame_starts(self._graph)
        if len(self._starts) != supervision.frames_per_sequence + 2:
            raise FormatError(
                f"{name}: its graph does not take one arc a frame; make it with chain-get-supervision"
            )

    def chunk(self, first: int, num_frames: int, rng: np.random.Generator) -> Supervision | None:
        """Output frames from `first` on, not yet normalised. None if the graph would be too large."""
        whole, span = self._supervision, (self._graph, self._starts, first, first + num_frames)
        if not 0 <= first < first + num_frames <= whole.frames_per_sequence:
            raise DataError(f"{whole.source}: has no frames {first} to {first + num_frames - 1}")
        if self._labels is None:
            return Supervision.constrained(
                to_fst(build(cut, *span)), num_frames, whole.label_dim, weight=whole.weight
            )
        fst = to_fst(build(minimize, build(determinize, build(relax, *span, self._labels))))
        if not fst.num_states:
            return None
        path = np.empty(num_frames, np.int64)
        random_path(self._graph, self._starts, first, int(rng.integers(1 << 62)), path)
        part = Supervision.per_sequence([fst], [num_frames], self._labels.num_pdfs, weight=whole.weight)
        return dataclasses.replace(part, alignment_pdfs=(self._labels.label[path] - 1).astype(np.int32))

"""What training keeps on disk between its stages: features, alignments and numerator graphs.

An utterance is known by its number: its place in the data folder, which is sorted by key.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.batches.records import RecordFile, write_records
from chain.data.data_dir import Utterance
from chain.data.features import NetworkInput
from chain.fst.fst_batch import FstBatch, start_at_zero
from chain.io.fst import ARC, Fst, offsets_of
from chain.supervision.phone_lattice import ALTERNATIVE, PhoneAlignment
from cudamatrix.jit import jit

_LEVEL = np.dtype("<i2")
_TOP_LEVEL = np.iinfo(_LEVEL).max
_STATE = np.dtype([("num_arcs", "<i4"), ("final", "<f4")])
_SEGMENT = np.dtype(("<i4", (3,)))
_READ_TOGETHER = 256  # alignments


class FeatureStore(RecordFile):
    """A record is an utterance's features, as 16-bit multiples of its `scale`, then any i-vectors."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.index = self.index[np.argsort(self.index["utterance"])]
        self.num_frames: np.ndarray = self.index["frames"]
        self.dim, self.ivector_dim = int(self.index["dim"][0]), int(self.index["ivector_dim"][0])

    @staticmethod
    def write(path: Path, inputs: Iterable[tuple[int, NetworkInput]]) -> None:
        """`inputs` has each utterance's number once, in any order."""

        def record(number: int, item: NetworkInput) -> tuple[tuple, bytes]:
            levels = np.empty(item.features.shape, _LEVEL)
            scale = _quantize(np.asarray(item.features, np.float32).ravel(), levels.ravel())
            ivectors = np.empty((0, 0), "<f4") if item.ivectors is None else item.ivectors.astype("<f4")
            values = (number, *levels.shape, *ivectors.shape, item.ivector_period, scale)
            return values, levels.tobytes() + ivectors.tobytes()

        counts = [
            (name, "<i4") for name in ("utterance", "frames", "dim", "ivectors", "ivector_dim", "period")
        ]
        write_records(path, [*counts, ("scale", "<f4")], (record(*pair) for pair in inputs))

    def frames(self, utterances: np.ndarray, times: np.ndarray) -> np.ndarray:
        """float32 (F, N, dim) at `times` (F, N), ascending in F. An utterance's end frames repeat."""
        entries = self.index[utterances]
        times = np.clip(times, 0, entries["frames"] - 1)
        first, counts = times[0], times[-1] - times[0] + 1
        row = np.dtype((_LEVEL, (self.dim,)))
        levels = self.gather(entries["offset"] + first * np.int64(row.itemsize), counts, row)
        values = np.empty((*times.shape, self.dim), np.float32)
        _scale_rows(levels, times + (offsets_of(counts)[:-1] - first), entries["scale"].copy(), values)
        return values

    def ivectors(self, utterances: np.ndarray, times: np.ndarray) -> np.ndarray:
        """float32 (N, ivector_dim): each utterance's i-vector at its frame in `times` (N,)."""
        entries = self.index[utterances]
        rows = np.minimum(times // entries["period"], entries["ivectors"] - 1).astype(np.int64)
        row = np.dtype(("<f4", (self.ivector_dim,)))
        start = entries["offset"] + entries["frames"] * np.int64(self.dim * _LEVEL.itemsize)
        return self.gather(start + rows * row.itemsize, np.ones_like(rows), row)

    def utterance(self, number: int) -> np.ndarray:
        """float32 (frames, dim)."""
        entry = self.index[number : number + 1]
        return self.gather(entry["offset"], entry["frames"], np.dtype((_LEVEL, (self.dim,)))) * entry["scale"]

    def network_input(self, number: int, utterance: Utterance) -> NetworkInput:
        times, period = np.arange(self.num_frames[number]), int(self.index["period"][number])
        features = self.utterance(number)
        if not self.ivector_dim:
            return NetworkInput(utterance, features)
        ivectors = self.ivectors(np.full_like(times[::period], number), times[::period])
        return NetworkInput(utterance, features, ivectors, period)


@jit(error_model="numpy")
def _quantize(values: np.ndarray, levels: np.ndarray) -> np.float32:
    """Fill `levels`, and return their scale. It is one call, since the threads that make `values` keep
    taking the interpreter.
    """
    # Without the sign, a float's bits sort as its magnitude does, and Numba vectorises a maximum of integers.
    bits, largest = values.view(np.int32), np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    scale = np.float32(np.int32(largest).view(np.float32) / np.float32(_TOP_LEVEL)) or np.float32(1)
    for i in range(len(values)):
        levels[i] = np.int32(np.rint(values[i] / scale))
    return scale


@jit()
def _scale_rows(levels: np.ndarray, rows: np.ndarray, scales: np.ndarray, values: np.ndarray) -> None:
    """values[t, n] = scales[n] * levels[rows[t, n]]"""
    for t in range(rows.shape[0]):
        for n in range(rows.shape[1]):
            source, target, scale = levels[rows[t, n]], values[t, n], scales[n]
            for column in range(len(source)):
                target[column] = scale * np.float32(source[column])


class AlignmentStore(RecordFile):
    """A record is an utterance's best phones, then its alternatives. `rate` frames make one output frame."""

    @staticmethod
    def write(path: Path, rate: int, alignments: Iterable[tuple[int, PhoneAlignment]]) -> None:
        def record(number: int, found: PhoneAlignment) -> tuple[tuple, bytes]:
            segments = np.column_stack([found.phones, found.durations, found.words]).astype("<i4")
            values = number, rate, len(segments), len(found.alternatives)
            return values, segments.tobytes() + found.alternatives.tobytes()

        fields = [(name, "<i4") for name in ("utterance", "rate", "phones", "alternatives")]
        write_records(path, fields, (record(*pair) for pair in alignments))

    @property
    def rate(self) -> int:
        return int(self.index["rate"][0])

    @property
    def parts(self) -> range:
        return range(0, len(self), _READ_TOGETHER)

    def read_part(self, first: int) -> Iterator[tuple[int, PhoneAlignment]]:
        entries = self.index[first : first + _READ_TOGETHER]
        offsets, phones, others = entries["offset"], entries["phones"], entries["alternatives"]
        segments = np.split(self.gather(offsets, phones, _SEGMENT), phones.cumsum()[:-1])
        offsets = offsets + phones * _SEGMENT.itemsize
        alternatives = np.split(self.gather(offsets, others, ALTERNATIVE), others.cumsum()[:-1])
        for number, rows, arcs in zip(entries["utterance"].tolist(), segments, alternatives, strict=True):
            best, durations, words = rows.T.copy()
            yield number, PhoneAlignment(best, durations, words, arcs)

    def __iter__(self) -> Iterator[tuple[int, PhoneAlignment]]:
        for first in self.parts:
            yield from self.read_part(first)


class StoredGraph(NamedTuple):
    """`content` is the states and then the arcs."""

    num_states: int
    num_arcs: int
    content: bytes

    @classmethod
    def of(cls, fst: Fst) -> "StoredGraph":
        graph = start_at_zero(fst)
        states = np.empty(graph.num_states, _STATE)
        states["num_arcs"], states["final"] = np.diff(graph.offsets), graph.final
        return cls(graph.num_states, graph.num_arcs, states.tobytes() + graph.arcs.tobytes())


class Example(NamedTuple):
    """`length` output frames of an utterance, from output frame `first` on, and their numerator graph."""

    utterance: int
    first: int
    length: int
    graph: StoredGraph


class ExampleStore(RecordFile):
    """A record is an example's graph. The features stay in the `FeatureStore`."""

    @staticmethod
    def write(path: Path, examples: Iterable[Example]) -> None:
        fields = [(name, "<i4") for name in ("utterance", "first", "length", "states", "arcs")]
        write_records(path, fields, (((*e[:3], *e.graph[:2]), e.graph.content) for e in examples))

    def graphs(self, examples: np.ndarray) -> FstBatch:
        entries = self.index[examples]
        states = self.gather(entries["offset"], entries["states"], _STATE)
        arcs = self.gather(entries["offset"] + entries["states"] * _STATE.itemsize, entries["arcs"], ARC)
        return FstBatch(
            offsets_of(entries["states"]), offsets_of(states["num_arcs"]), arcs, states["final"].copy()
        )

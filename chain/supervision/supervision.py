"""Numerator graphs, as Kaldi's examples carry them. Labels are pdf + 1, and weights are costs.

There are two kinds. A constrained supervision has one acyclic graph for all of its sequences, one after the
other, in which every arc takes a frame and states are in order of time. A per-sequence supervision (Kaldi's
"end-to-end") has a graph with self-loops for each sequence; in memory, these sequences may differ in length.

    <Supervision> <Weight> w <NumSequences> n <FramesPerSeq> t <LabelDim> d <End2End> F|T
    FST | <Fsts> FST... </Fsts>   [<AlignmentPdfs> integers]   </Supervision>

Most programs only pass examples on. So the binary graphs stay as the bytes that were read until someone asks
for them, and are then parsed for the whole minibatch at once.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from chain.errors import DataError, FormatError
from chain.fst.concatenation import concatenate
from chain.fst.fst_batch import FstBatch
from chain.io.fst import Fst, read_compact_bytes
from chain.io.stream import Reader, Writer
from chain.io.table import Holder

MAX_FRAMES = 1 << 24  # of all the sequences together

_NO_PDFS = np.empty(0, np.int32)
_NO_FSTS = FstBatch.from_fsts([])
_TOKENS = (
    b"<Supervision> <Weight> \4",
    b"<NumSequences> \4",
    b"<FramesPerSeq> \4",
    b"<LabelDim> \4",
    b"<End2End> ",
)
_HEADER = struct.Struct("<{}sf{}si{}si{}si{}sc".format(*map(len, _TOKENS)))
_END = b"</Supervision> "


@dataclass(eq=False)
class Supervision:
    """Make one with `constrained`, `per_sequence`, `read` or `merge_supervision`.

    weight scales the objective and its derivative. label_dim is the number of pdfs, or of transition-ids for
    graphs that are yet to be made unconstrained. alignment_pdfs: int32 [frames] or empty; one path through an
    unconstrained chunk, which Kaldi keeps for LDA statistics.
    """

    weight: float
    num_sequences: int
    frames_per_sequence: int
    label_dim: int
    is_end_to_end: bool
    _graphs: FstBatch | list[bytes] = field(repr=False)
    _lengths: np.ndarray | None = field(default=None, repr=False)
    alignment_pdfs: np.ndarray = field(default_factory=lambda: _NO_PDFS, repr=False)
    source: str = field(default="supervision", repr=False)  # where it is from, for errors

    @classmethod
    def constrained(
        cls,
        fst: Fst,
        frames_per_sequence: int,
        label_dim: int,
        *,
        num_sequences: int = 1,
        weight: float = 1.0,
    ) -> Supervision:
        return cls(weight, num_sequences, frames_per_sequence, label_dim, False, FstBatch.from_fsts([fst]))

    @classmethod
    def per_sequence(
        cls,
        graphs: Sequence[Fst],
        lengths: ArrayLike,
        label_dim: int,
        *,
        frames_per_sequence: int | None = None,
        weight: float = 1.0,
    ) -> Self:
        """lengths: the frames of each sequence, or 0 for a filler that is ignored, whose graph may be empty.

        All sequences are padded to `frames_per_sequence`, by default the longest.
        """
        frames = np.array(lengths, np.int32)
        if frames.shape != (len(graphs),) or not len(graphs):
            raise DataError(
                f"got {len(graphs)} graphs and {frames.size} lengths; give one length for each graph"
            )
        padded = int(frames.max()) if frames_per_sequence is None else frames_per_sequence
        if not 0 <= frames.min() <= frames.max() <= padded or not padded:
            raise DataError(
                f"lengths run from {frames.min()} to {frames.max()}, but must be from 0 to {padded}"
            )
        return cls(weight, len(graphs), padded, label_dim, True, FstBatch.from_fsts(graphs), frames)

    @property
    def fst(self) -> Fst | None:
        """The graph of a constrained supervision."""
        return None if self.is_end_to_end else self.graphs[0]

    @property
    def e2e_fsts(self) -> FstBatch:
        """The graph of each sequence; empty for a constrained supervision."""
        return self.graphs if self.is_end_to_end else _NO_FSTS

    @property
    def lengths(self) -> np.ndarray:
        """int32 [num_sequences]: the frames of each sequence, without padding."""
        if self._lengths is None:
            return np.full(self.num_sequences, self.frames_per_sequence, np.int32)
        return self._lengths

    @cached_property
    def graphs(self) -> FstBatch:
        """`e2e_fsts`, or `fst` alone."""
        return _parse([self])

    @property
    def unparsed(self) -> list[bytes]:
        """The graphs as `read_compact_bytes` gave them, if they came from a binary file."""
        return _unparsed([self])

    @classmethod
    def read(cls, reader: Reader) -> Supervision:
        weight, num_sequences, frames, label_dim, is_end_to_end = _read_header(reader)
        if not (min(num_sequences, frames, label_dim) > 0 and num_sequences * frames <= MAX_FRAMES):
            raise reader.error(
                f"a supervision claims {num_sequences} sequences of {frames} frames and {label_dim} labels; "
                f"expected 1 to {MAX_FRAMES} frames in all"
            )
        if not math.isfinite(weight):
            raise reader.error(f"a supervision has weight {weight}; create it again")
        if is_end_to_end:
            _expect(reader, b"<Fsts> ")
        count = num_sequences if is_end_to_end else 1
        graphs: FstBatch | list[bytes]
        if reader.binary:
            graphs = [read_compact_bytes(reader) for _ in range(count)]
        else:
            graphs = FstBatch.from_fsts([Fst.read(reader) for _ in range(count)])
        if is_end_to_end:
            _expect(reader, b"</Fsts> ")
        has_pdfs = not reader.buffer.startswith(_END, reader.position) and reader.accept("<AlignmentPdfs>")
        pdfs = reader.int_vector() if has_pdfs else _NO_PDFS
        _expect(reader, _END)
        source = ": ".join([reader.name, *reader.parts])
        return cls(weight, num_sequences, frames, label_dim, is_end_to_end, graphs, None, pdfs, source)

    def write(self, writer: Writer) -> None:
        if self._lengths is not None and (self._lengths != self.frames_per_sequence).any():
            raise DataError("Kaldi's files cannot hold sequences of different lengths; write them unmerged")
        self._write_header(writer)
        if self.is_end_to_end:
            writer.raw(b"<Fsts> ")
        if writer.binary and isinstance(self._graphs, list):
            writer.raw(b"".join(self._graphs))
        else:
            for fst in self.graphs:
                fst.write(writer, "compact_acceptor")
        if self.is_end_to_end:
            writer.raw(b"</Fsts> ")
        if len(self.alignment_pdfs):
            writer.token("<AlignmentPdfs>")
            writer.int_vector(self.alignment_pdfs)
        writer.raw(_END)

    def _write_header(self, writer: Writer) -> None:
        sizes = self.num_sequences, self.frames_per_sequence, self.label_dim
        if writer.binary:
            fields: list[object] = [None] * (2 * len(_TOKENS))
            fields[::2], fields[1::2] = _TOKENS, (self.weight, *sizes, b"T" if self.is_end_to_end else b"F")
            writer.raw(_HEADER.pack(*fields))
            return
        writer.token("<Supervision>", "<Weight>")
        writer.float32(self.weight)
        writer.text("<NumSequences> {} <FramesPerSeq> {} <LabelDim> {} <End2End> ".format(*sizes))
        writer.boolean(self.is_end_to_end)


SUPERVISION = Holder(Supervision.read, Supervision.write)


def merge_supervision(parts: Sequence[Supervision]) -> Supervision:
    """One supervision with all the sequences of `parts`, in order.

    Per-sequence parts may differ in length. Constrained ones may not, and give exactly Kaldi's graph.
    """
    if not parts:
        raise DataError("there is no supervision to merge")
    first = parts[0]
    if len(parts) == 1:
        return first
    for name in (
        "is_end_to_end",
        "label_dim",
        "weight",
        *([] if first.is_end_to_end else ["frames_per_sequence"]),
    ):
        if len(values := {getattr(part, name) for part in parts}) > 1:
            raise DataError(
                f"{first.source}: cannot merge examples that differ in {name} "
                f"({min(values)} and {max(values)}); train on examples of one kind"
            )
    counts, frames = [part.num_sequences for part in parts], [part.frames_per_sequence for part in parts]
    graphs: FstBatch | list[bytes] | None
    lengths = None
    if first.is_end_to_end:
        graphs = _unparsed(parts) or _parse(parts)
        if min(frames) < max(frames) or any(part._lengths is not None for part in parts):
            lengths = np.concatenate([part.lengths for part in parts])
    else:
        graphs = FstBatch.from_fsts([concatenate(_parse(parts), np.multiply(counts, frames), first.source)])
    return Supervision(
        *(first.weight, sum(counts), max(frames), first.label_dim, first.is_end_to_end, graphs, lengths),
        source=f"{first.source} or an example merged with it",
    )


def _unparsed(parts: Sequence[Supervision]) -> list[bytes]:
    """The bytes of all the graphs; none unless every part still has them."""
    stored = [part._graphs for part in parts if isinstance(part._graphs, list)]
    return [file for files in stored for file in files] if len(stored) == len(parts) else []


def _parse(parts: Sequence[Supervision]) -> FstBatch:
    first = parts[0]
    name = first.source if len(parts) == 1 else f"{first.source} or an example merged with it"
    if files := _unparsed(parts):
        batch = FstBatch.from_compact(files, name)
    elif len(parts) == 1 and isinstance(first._graphs, FstBatch):
        batch = first._graphs
    else:
        return FstBatch.from_fsts([fst for part in parts for fst in part.graphs])
    labels = batch.arcs["ilabel"]
    if labels.view(np.uint32).max(initial=0) > first.label_dim or (labels != batch.arcs["olabel"]).any():
        raise FormatError(
            f"{name}: a numerator graph must be an acceptor with labels from 0 to {first.label_dim}"
        )
    if not first.is_end_to_end and not np.diff(batch.state_offsets).all():
        raise FormatError(f"{name}: a numerator graph has no states; create the examples again")
    return batch


def _expect(reader: Reader, token: bytes) -> None:
    """`reader.expect`, quicker where the token stands in the buffer as Kaldi writes it."""
    if reader.buffer.startswith(token, reader.position):
        reader.position += len(token)
    else:
        reader.expect(token.decode().strip())


def _read_header(reader: Reader) -> tuple[float, int, int, int, bool]:
    if reader.binary and reader.fill(_HEADER.size):
        fields = _HEADER.unpack_from(reader.buffer, reader.position)
        if fields[::2] == _TOKENS and fields[-1] in b"TF":
            reader.position += _HEADER.size
            return fields[1], fields[3], fields[5], fields[7], fields[9] == b"T"
    reader.expect("<Supervision>", "<Weight>")
    weight, sizes = reader.float32(), []
    for token in ("<NumSequences>", "<FramesPerSeq>", "<LabelDim>"):
        reader.expect(token)
        sizes.append(reader.int32())
    reader.expect("<End2End>")
    return weight, sizes[0], sizes[1], sizes[2], reader.boolean()

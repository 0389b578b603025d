"""Examples kept as their binary bytes, for the programs that only pass them on.

The examples of an archive differ in their features, graph and weights, and in little else. A `Form` is that
little else: the fixed bytes of one parsed example, with gaps where the rest goes. An example whose fixed
bytes equal those of a known form is valid for the same reasons, so a few comparisons take the place of
parsing it. Any other example is parsed in full and gives a new form.
"""

import functools
import struct
from collections.abc import Generator, Hashable
from typing import NamedTuple

import numpy as np

from chain.egs.example import ChainExample, ExampleInput, ExampleOutput, Features
from chain.io.compressed import CompressedMatrix
from chain.io.fst import COMPACT_HEADER_BYTES, MAGIC, peek_compact_size
from chain.io.stream import Reader, Writer, to_bytes
from chain.io.table import Holder, read_table
from chain.supervision.supervision import Supervision

_OPENING_BYTES = 64  # reach the length and first time of the first input, which tell most forms apart
_MAX_OPENINGS, _MAX_FORMS_PER_OPENING = 1000, 8
_GRAPH_NUMBERS = 32  # the end of an FST's header: properties, start, states and arcs


class Form:
    """What examples of one sequence and one output can share. Any other example has a form of its own."""

    def __init__(self, example: ChainExample, data: bytes) -> None:
        self.example, self.structure = example, _structure(example)
        self.is_shared = len(example.outputs) == 1 and example.supervision.num_sequences == 1
        if not self.is_shared:
            return
        # Gaps before the graph count from the start of the example, and those after it from the end.
        self.features, head_gaps = _input_gaps(example)
        self.pdfs, self.weights = tail_gaps = _weight_gaps(example)
        graph = data.index(MAGIC, data.index(b"<End2End> ", head_gaps[-1].stop))
        self.graph = slice(graph, graph + peek_compact_size(Reader.from_bytes(data), graph) - len(data))
        numbers = graph + COMPACT_HEADER_BYTES - _GRAPH_NUMBERS
        self.gaps = [*head_gaps, slice(numbers, self.graph.stop), *tail_gaps]
        self.head, self.tail = _layout(0, head_gaps, numbers), _layout(self.graph.stop, tail_gaps, 0)
        self.fixed_head = self.head.unpack_from(data)
        self.fixed_tail = self.tail.unpack_from(data, len(data) - self.tail.size)

    def match(self, reader: Reader) -> bytes | None:
        """Read the next example if it has this form."""
        if not reader.fill(self.graph.start + COMPACT_HEADER_BYTES):
            return None
        if self.head.unpack_from(reader.buffer, reader.position) != self.fixed_head:
            return None
        size = self.graph.start + peek_compact_size(reader, self.graph.start)
        if not reader.fill(size + self.tail.size):
            return None
        if self.tail.unpack_from(reader.buffer, reader.position + size) != self.fixed_tail:
            return None
        return reader.raw(size + self.tail.size)


class PackedExample(NamedTuple):
    form: Form
    data: bytes

    @classmethod
    def pack(cls, example: ChainExample) -> "PackedExample":
        data = to_bytes(example.write)
        return cls(Form(example, data), data)

    def features(self, index: int) -> Features:
        """The matrix of one input, if the form is shared."""
        like, data = self.form.example.inputs[index].features, self.data[self.form.features[index]]
        if isinstance(like, CompressedMatrix):
            return CompressedMatrix(like.format, data)
        return np.frombuffer(data, np.float32).reshape(like.shape)

    def unpack(self, source: str) -> ChainExample:
        """source: what to call the example in errors."""
        form, data = self
        if not form.is_shared:
            return form.example
        inputs = [
            ExampleInput(name, indexes, self.features(index))
            for index, (name, indexes, _) in enumerate(form.example.inputs)
        ]
        name, indexes, old, weights = form.example.outputs[0]
        pdfs = np.frombuffer(data[form.pdfs], np.int32) if len(old.alignment_pdfs) else old.alignment_pdfs
        sizes = 1, old.frames_per_sequence, old.label_dim
        supervision = Supervision(
            old.weight, *sizes, old.is_end_to_end, [data[form.graph]], None, pdfs, source
        )
        if weights is not None:
            weights = np.frombuffer(data[form.weights], np.float32)
        return ChainExample(tuple(inputs), (ExampleOutput(name, indexes, supervision, weights),))

    def shifted(self, frames: int) -> "PackedExample":
        """As `ChainExample.shifted`."""
        if not self.form.is_shared:
            return self.pack(self.form.example.shifted(frames))
        form = _shifted_form(self.form, frames)
        pieces = [b""] * (2 * len(form.gaps) + 1)
        pieces[::2], pieces[1::2] = (
            form.fixed_head + form.fixed_tail,
            [self.data[gap] for gap in self.form.gaps],
        )
        return PackedExample(form, b"".join(pieces))

    def write(self, writer: Writer) -> None:
        if writer.binary:
            writer.raw(self.data)
        else:
            self.unpack("an example").write(writer)


def packed_example_holder() -> Holder[PackedExample]:
    """A holder that remembers the forms that it has met."""
    known: dict[bytes, list[Form]] = {}

    def read(reader: Reader) -> PackedExample:
        opening = reader.peek(_OPENING_BYTES)
        forms = known.get(opening, [])
        for form in forms:
            if data := form.match(reader):
                return PackedExample(form, data)
        packed = PackedExample.pack(ChainExample.read(reader))
        if packed.form.is_shared and reader.binary:
            if len(known) >= _MAX_OPENINGS:
                known.clear()
            known[opening] = [packed.form, *forms][:_MAX_FORMS_PER_OPENING]
        return packed

    return Holder(read, PackedExample.write)


def read_packed_examples(rspecifier: str) -> Generator[tuple[str, PackedExample], None, None]:
    return read_table(rspecifier, packed_example_holder(), allow_duplicates=True)


@functools.lru_cache(_MAX_OPENINGS)
def _shifted_form(form: Form, frames: int) -> Form:
    return PackedExample.pack(form.example.shifted(frames)).form


def _structure(example: ChainExample) -> Hashable:
    """Equal for examples that can share a minibatch."""
    shape: list[Hashable] = [(name, indexes, features.shape) for name, indexes, features in example.inputs]
    for name, indexes, graphs, weights in example.outputs:
        shape.append((name, indexes, graphs.weight, graphs.label_dim, graphs.is_end_to_end, weights is None))
    return tuple(shape)


def _input_gaps(example: ChainExample) -> tuple[list[slice], list[slice]]:
    """Where each input's matrix lies, and the gaps in them: all but their sizes."""
    matrices, gaps, end = [], [], len(b"<Nnet3ChainEg> <NumInputs> ") + 5
    for part in example.inputs:
        end += len(to_bytes(part.write))
        stop = end - len(b"</NnetIo> ")
        if isinstance(part.features, CompressedMatrix):
            start = stop - len(part.features.data)
            gaps += [slice(start, start + 8), slice(start + 16, stop)]
        else:
            start = stop - 4 * part.features.size
            gaps.append(slice(start, stop))
        matrices.append(slice(start, stop))
    return matrices, gaps


def _weight_gaps(example: ChainExample) -> list[slice]:
    """Where the alignment's pdfs and the derivative weights lie, from the end. Either may be empty."""
    stop = -len(b"</NnetChainSup> </Nnet3ChainEg> ")
    weights = slice(stop - 4 * (0 if example.deriv_weights is None else len(example.deriv_weights)), stop)
    stop = weights.start - len(b"</Supervision> <DW2> FV ") - 5
    return [slice(stop - 4 * len(example.supervision.alignment_pdfs), stop), weights]


def _layout(start: int, gaps: list[slice], stop: int) -> struct.Struct:
    """Unpacks the pieces between the gaps."""
    fields = []
    for gap in gaps:
        fields.append(f"{gap.start - start}s{gap.stop - gap.start}x")
        start = gap.stop
    return struct.Struct(f"{''.join(fields)}{stop - start}s")

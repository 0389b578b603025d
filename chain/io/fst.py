"""Weighted transducers as flat arrays, and OpenFst's files for them.

A binary FST is a header (magic number, FST type, arc type, version, flags, properties, start state, number of
states, number of arcs) and a body, which depends on the type:

    vector              for each state: float32 final cost, int64 number of arcs, its arcs
    const               for each state: final cost, first arc, three counts; then all arcs
    compact_acceptor    uint32 offsets[S + 1]; then (label, cost, next state) elements. A final state's first
                        element is (-1, final cost, -1)
    ngram               see `chain.io.fst_ngram`
    olabel_lookahead    see `chain.io.fst_lookahead`; read here without its tables

A text FST has a line `source next ilabel olabel [cost]` for each arc and `state [cost]` for each final state.
Its first line belongs to the start state. Inside a table or an object, a line end comes before it and a blank
line after it.
"""

import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chain.io.byte_reader import shown
from chain.io.files import Name, open_output
from chain.io.fst_ngram import NgramTables
from chain.io.fst_properties import EXPANDED, MUTABLE, acceptor_properties
from chain.io.fst_text import TextLines, number_text, read_text_lines, write_text_lines
from chain.io.stream import MAX_DIMENSION, Reader, Writer, read_object

ARC = np.dtype([("ilabel", "<i4"), ("olabel", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
COMPACT_ELEMENT = np.dtype([("label", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
MAGIC = struct.pack("<i", 2125659606)
SYMBOLS_MAGIC = struct.pack("<i", 2125658996)
LOOKAHEAD, LOOKAHEAD_MAGIC = "olabel_lookahead", struct.pack("<i", 446681434)

FstType = Literal["vector", "const", "compact_acceptor"]

_CONST_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4", 2)])
_INT32, _INT64, _FIELDS = struct.Struct("<i"), struct.Struct("<q"), struct.Struct("<iiQqqq")
_VERSION = 2
_HAS_SYMBOLS, _IS_ALIGNED = (1, 2), 4
_COMPACT_PREFIX = MAGIC + b"\x10\0\0\0compact_acceptor\x08\0\0\0standard\2\0\0\0\0\0\0\0"
_COMPACT_HEADER = struct.Struct(f"<{len(_COMPACT_PREFIX)}sQqqq")
COMPACT_HEADER_BYTES = _COMPACT_HEADER.size


@dataclass(frozen=True, eq=False)
class Fst:
    """State s owns `arcs[offsets[s] : offsets[s + 1]]`. Weights are costs: negated natural logs.

    start: -1 if there are no states. offsets: int64 [S + 1]. arcs: `ARC` [A].
    final: float32 [S], infinite where a state is not final.
    """

    start: int
    offsets: np.ndarray
    arcs: np.ndarray
    final: np.ndarray

    @property
    def num_states(self) -> int:
        return len(self.final)

    @property
    def num_arcs(self) -> int:
        return len(self.arcs)

    @property
    def sources(self) -> np.ndarray:
        """The state that each arc leaves, int32 [A]."""
        return np.repeat(np.arange(self.num_states, dtype=np.int32), np.diff(self.offsets))

    @classmethod
    def from_arcs(
        cls,
        source: ArrayLike,
        nextstate: ArrayLike,
        ilabel: ArrayLike,
        olabel: ArrayLike,
        weight: ArrayLike,
        final: ArrayLike,
        start: int = 0,
    ) -> "Fst":
        """Arcs may come in any order; those of one state keep theirs. Labels and weight may be scalars."""
        sources, final = np.asarray(source, np.int64), np.array(final, np.float32)
        arcs = np.empty(len(sources), ARC)
        arcs["ilabel"], arcs["olabel"], arcs["weight"], arcs["nextstate"] = ilabel, olabel, weight, nextstate
        offsets = offsets_of(np.bincount(sources, minlength=len(final)))
        return cls(
            int(start) if len(final) else -1, offsets, arcs.take(sources.argsort(kind="stable")), final
        )

    def __eq__(self, other: object) -> bool:
        """The same states and arcs in the same order."""
        return (
            isinstance(other, Fst)
            and self.start == other.start
            and all(np.array_equal(getattr(self, a), getattr(other, a)) for a in ("offsets", "arcs", "final"))
        )

    @classmethod
    def read(cls, reader: Reader) -> "Fst":
        """A binary FST of any type, or a text one."""
        if reader.peek(1) != MAGIC[:1]:
            return _from_text(reader, read_text_lines(reader, num_labels=2))
        return read_body(reader, read_header(reader))

    def write(self, writer: Writer, fst_type: FstType = "vector") -> None:
        """`fst_type` matters only in binary mode."""
        if writer.binary:
            {"vector": _write_vector, "const": write_const, "compact_acceptor": _write_compact}[fst_type](
                self, writer
            )
            return
        finals = np.flatnonzero(self.final != np.inf)
        fields = np.stack([self.sources, self.arcs["nextstate"], self.arcs["ilabel"], self.arcs["olabel"]], 1)
        costs = [_cost_text(values, writer.precision) for values in (self.arcs["weight"], self.final[finals])]
        write_text_lines(
            writer, TextLines(self.start, self.num_states, fields, costs[0], finals, costs[1]), b"Infinity"
        )


def read_fst(name: Name) -> Fst:
    def read(reader: Reader) -> Fst:
        if not reader.fill(1):
            raise reader.ends_early()
        reader.is_whole_file = True
        return Fst.read(reader)

    return read_object(name, read)


def write_fst(name: Name, fst: Fst, fst_type: FstType = "vector") -> None:
    with open_output(name) as file:
        fst.write(Writer(file), fst_type)


def offsets_of(counts: ArrayLike) -> np.ndarray:
    """[0, counts[0], counts[0] + counts[1], ...] as int64."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def checked(reader: Reader, fst: Fst) -> Fst:
    """`fst`, once it is known that no index in it can lead outside its arrays."""
    if not -1 <= fst.start < fst.num_states or (fst.start == -1 and fst.num_states):
        raise reader.error(f"an FST of {fst.num_states} states starts at state {fst.start}; it is damaged")
    arcs = fst.arcs
    if fst.num_arcs and arcs["nextstate"].view(np.uint32).max() >= fst.num_states:
        raise reader.error(f"an arc leads outside its FST of {fst.num_states} states; the file is damaged")
    if fst.num_arcs and min(arcs["ilabel"].min(), arcs["olabel"].min()) < 0:
        raise reader.error("an arc has a negative label; the file is damaged")
    if not ((arcs["weight"] > -np.inf).all() and (fst.final > -np.inf).all()):
        raise reader.error("an FST has a cost that is NaN or minus infinity; create it again")
    return fst


class Header(NamedTuple):
    fst_type: str
    arc_type: str
    aligned: bool
    start: int
    num_states: int
    num_arcs: int
    symbols: bytes = b""  # the table of output symbols, unparsed

    def write(self, writer: Writer, properties: int, version: int = _VERSION) -> None:
        names = b"".join(_INT32.pack(len(name)) + name.encode() for name in self[:2])
        flags = _HAS_SYMBOLS[1] if self.symbols else 0
        fields = _FIELDS.pack(version, flags, properties, self.start, self.num_states, self.num_arcs)
        writer.raw(MAGIC + names + fields + self.symbols)


def read_header(reader: Reader) -> Header:
    if reader.raw(4) != MAGIC:
        raise reader.error("expected an FST; is this the right kind of file?")
    fst_type, arc_type = _read_name(reader), _read_name(reader)
    version, flags, _, start, num_states, num_arcs = reader.unpack(_FIELDS)
    if not (0 <= num_states <= MAX_DIMENSION and (fst_type == "vector" or 0 <= num_arcs <= MAX_DIMENSION)):
        raise reader.error(f"an FST claims {num_states} states and {num_arcs} arcs; the file is damaged")
    _, symbols = (_read_symbols(reader) if flags & flag else b"" for flag in _HAS_SYMBOLS)
    aligned = bool(flags & _IS_ALIGNED) or version == 1
    return Header(fst_type, arc_type, aligned, start, num_states, num_arcs, symbols)


def read_body(reader: Reader, header: Header) -> Fst:
    if header.fst_type == LOOKAHEAD and reader.raw(4) == LOOKAHEAD_MAGIC:
        header = read_header(reader)
    bodies = {
        "vector": _read_vector,
        "const": _read_const,
        "compact_acceptor": _read_compact,
        "ngram": _read_ngram,
    }
    if header.fst_type not in bodies or header.arc_type not in ("standard", "log"):
        raise reader.error(
            f"this FST has type {shown(header.fst_type)} and arc type {shown(header.arc_type)}; "
            "expected a vector, const or compact_acceptor FST with standard arcs (see fstconvert)"
        )
    return checked(reader, bodies[header.fst_type](reader, header))


def write_header(
    writer: Writer, fst: Fst, fst_type: str, arc_type: str, properties: int, symbols: bytes = b""
) -> None:
    num_arcs = 0 if fst_type == "vector" else fst.num_arcs
    Header(fst_type, arc_type, False, fst.start, fst.num_states, num_arcs, symbols).write(writer, properties)


def read_compact_bytes(reader: Reader) -> bytes:
    """One binary compact_acceptor, unparsed: only its length is checked."""
    return reader.raw(peek_compact_size(reader))


def split_compact(file: bytes) -> tuple[int, int, memoryview]:
    """The start, the number of states and the body of what `read_compact_bytes` gave."""
    _, _, start, num_states, _ = _COMPACT_HEADER.unpack_from(file)
    return start, num_states, memoryview(file)[COMPACT_HEADER_BYTES:]


def peek_compact_size(reader: Reader, ahead: int = 0) -> int:
    """The length of the binary compact_acceptor that starts `ahead` bytes on."""
    reader.require(ahead + _COMPACT_HEADER.size)
    prefix, _, _, num_states, _ = _COMPACT_HEADER.unpack_from(reader.buffer, reader.position + ahead)
    if prefix != _COMPACT_PREFIX or num_states < 0:
        raise reader.error("expected an FST of type compact_acceptor; the file is damaged")
    size = _COMPACT_HEADER.size + 4 * (num_states + 1)
    reader.require(ahead + size)
    num_elements = _INT32.unpack_from(reader.buffer, reader.position + ahead + size - 4)[0] & 0xFFFFFFFF
    reader.require(ahead + (size := size + COMPACT_ELEMENT.itemsize * num_elements))
    return size


def _read_name(reader: Reader) -> str:
    return reader.raw(reader.unpack(_INT32)[0]).decode(errors="replace")


def _read_symbols(reader: Reader) -> bytes:
    """A magic number, a name, the next free id and a count; then each symbol and its id."""

    def string_end(at: int) -> int:
        if reader.position + at + 4 > len(reader.buffer):
            reader.require(at + 4)
            reader.fill(2 * at)
        return at + 4 + (_INT32.unpack_from(reader.buffer, reader.position + at)[0] & 0xFFFFFFFF)

    reader.require(size := string_end(4) + 16)
    for _ in range(_INT64.unpack_from(reader.buffer, reader.position + size - 8)[0]):
        size = string_end(size) + 8
    return reader.raw(size)


def _section(reader: Reader, header: Header, dtype: np.dtype, count: int) -> np.ndarray:
    if header.aligned:
        reader.raw(-reader.offset % 16)
    return reader.array(dtype, count)


def _vector_layout(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In 4-byte words of a vector body: where each state starts, and a mask of those that belong to arcs."""
    starts = 3 * np.arange(len(offsets)) + 4 * offsets
    in_arc = np.ones(starts[-1], bool)
    in_arc[starts[:-1, None] + np.arange(3)] = False
    return starts[:-1], in_arc


def walk_records(reader: Reader, number: int, count_at: int, fixed: int, each: int) -> tuple[list[int], int]:
    """The counts of the next `number` records, which are not consumed, and their length in 4-byte words.

    A record has `fixed` words, its count among them at `count_at`, and `each` more for what it counts.
    """
    counts: list[int] = []
    size = 0
    while len(counts) < number:
        reader.require(4 * (size + fixed))
        reader.fill(8 * size)
        have = (len(reader.buffer) - reader.position) // 4
        with memoryview(reader.buffer)[reader.position : reader.position + 4 * have].cast("I") as words:
            for _ in range(number - len(counts)):
                if size + fixed > have:
                    break
                counts.append(count := words[size + count_at])
                size += fixed + each * count
    return counts, size


def _read_vector(reader: Reader, header: Header) -> Fst:
    counts, size = walk_records(reader, header.num_states, count_at=1, fixed=3, each=4)
    words, offsets = reader.array(np.int32, size), offsets_of(counts)
    starts, in_arc = _vector_layout(offsets)
    if words[starts + 2].any():
        raise reader.error("a state claims billions of arcs; the file is damaged")
    return Fst(header.start, offsets, words[in_arc].view(ARC), words[starts].view(np.float32))


def _write_vector(fst: Fst, writer: Writer) -> None:
    starts, in_arc = _vector_layout(fst.offsets)
    words = np.zeros(len(in_arc), np.int32)
    words[starts], words[starts + 1] = fst.final.astype(np.float32).view(np.int32), np.diff(fst.offsets)
    words[in_arc] = np.ascontiguousarray(fst.arcs, ARC).view(np.int32)
    write_header(writer, fst, "vector", "standard", EXPANDED | MUTABLE)
    writer.raw(words.data)


def _read_const(reader: Reader, header: Header) -> Fst:
    states = _section(reader, header, _CONST_STATE, header.num_states)
    offsets = offsets_of(states["arcs"])
    if offsets[-1] != header.num_arcs or (offsets[:-1] != states["first"]).any():
        raise reader.error("the states of an FST disagree with its number of arcs; the file is damaged")
    return Fst(header.start, offsets, _section(reader, header, ARC, header.num_arcs), states["final"].copy())


def write_const(fst: Fst, writer: Writer, properties: int = 0, symbols: bytes = b"") -> None:
    states = np.empty(fst.num_states, _CONST_STATE)
    states["final"], states["first"], states["arcs"] = fst.final, fst.offsets[:-1], np.diff(fst.offsets)
    for column, side in enumerate(("ilabel", "olabel")):
        states["epsilons"][:, column] = np.diff(offsets_of(fst.arcs[side] == 0)[fst.offsets])
    write_header(writer, fst, "const", "standard", EXPANDED | properties, symbols)
    writer.raw(states.tobytes())
    writer.raw(np.ascontiguousarray(fst.arcs, ARC).view(np.uint8).data)


def _read_ngram(reader: Reader, header: Header) -> Fst:
    """Each state but the empty history starts with its back-off arc, an epsilon."""
    tables = NgramTables.read(reader)
    offsets = offsets_of(tables.counts + (np.arange(len(tables.counts)) > 0))
    arcs, is_word, backoffs = np.zeros(offsets[-1], ARC), np.ones(offsets[-1], bool), offsets[1:-1]
    is_word[backoffs] = False
    arcs["weight"][backoffs], arcs["nextstate"][backoffs] = tables.backoff[1:], tables.parent[1:]
    arcs["weight"][is_word], arcs["nextstate"][is_word] = tables.costs, tables.targets()
    arcs["ilabel"][is_word] = arcs["olabel"][is_word] = tables.words
    return Fst(1, offsets, arcs, tables.final)


def _read_compact(reader: Reader, header: Header) -> Fst:
    firsts = _section(reader, header, np.dtype("<u4"), header.num_states + 1).astype(np.int64)
    if firsts[0] != 0 or (np.diff(firsts) < 0).any():
        raise reader.error("the states of an FST are out of order; the file is damaged")
    elements = _section(reader, header, COMPACT_ELEMENT, int(firsts[-1]))
    is_arc = elements["label"] != -1
    marks = np.flatnonzero(~is_arc)
    final = np.full(header.num_states, np.inf, np.float32)
    final[np.searchsorted(firsts, marks, "right") - 1] = elements["weight"][marks]
    arcs = elements.view(np.int32).reshape(-1, 3)[is_arc].take([0, 0, 1, 2], axis=1).ravel().view(ARC)
    return Fst(header.start, firsts - np.searchsorted(marks, firsts), arcs, final)


def _write_compact(fst: Fst, writer: Writer) -> None:
    arcs, is_final = np.ascontiguousarray(fst.arcs, ARC), fst.final != np.inf
    if (arcs["ilabel"] != arcs["olabel"]).any():
        raise ValueError("only an acceptor can be written as compact_acceptor")
    marks = np.full((np.count_nonzero(is_final), 3), -1, np.int32)
    marks[:, 1] = fst.final[is_final].astype(np.float32).view(np.int32)
    elements = np.insert(arcs.view(np.int32).reshape(-1, 4)[:, 1:], fst.offsets[:-1][is_final], marks, axis=0)
    properties = acceptor_properties(fst.start, fst.sources, arcs, fst.final)
    write_header(writer, fst, "compact_acceptor", "standard", EXPANDED | properties)
    writer.raw((fst.offsets + offsets_of(is_final)).astype("<u4").tobytes())
    writer.raw(elements.tobytes())


def _from_text(reader: Reader, lines: TextLines) -> Fst:
    weight, final_costs = (
        reader.numbers([word or b"0" for word in words], np.float32)
        for words in (lines.arc_weights, lines.final_weights)
    )
    final = np.full(lines.num_states, np.inf, np.float32)
    final[lines.finals] = final_costs
    source, nextstate, ilabel, olabel = lines.arcs.T
    return checked(reader, Fst.from_arcs(source, nextstate, ilabel, olabel, weight, final, lines.start))


def _cost_text(costs: np.ndarray, precision: int) -> list[bytes]:
    return [number_text(cost, precision) if cost else b"" for cost in costs.tolist()]

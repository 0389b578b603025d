"""Kaldi's compact lattices as flat arrays.

A compact lattice is an acceptor of words or phones. Each weight, of an arc or of a final state, is a graph
cost, an acoustic cost and a string of transition-ids, one for each frame.

Binary: a vector FST with the arc type `compactlattice44`, whose weights are float32 graph cost, float32
acoustic cost, int32 length and int32 string. Text: `source next label graph,acoustic,1_2_3`.

A lattice that is not compact (arc type `lattice4`: transition-ids in, words out, two costs) is read as a
compact one with the same states, whose strings hold at most one transition-id.
"""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from chain.io.byte_reader import shown
from chain.io.fst import ARC, MAGIC, Fst, Header, checked, offsets_of, read_header, write_header
from chain.io.fst_properties import EXPANDED, MUTABLE
from chain.io.fst_text import TextLines, number_text, peek_text_lines, read_text_lines, write_text_lines
from chain.io.stream import Reader, Writer
from chain.io.table import Holder

_WORD = struct.Struct("<I")


@dataclass(frozen=True)
class CompactLattice:
    """fst: labels and graph costs. acoustic: float32 [A]. final_acoustic: float32 [S], 0 where not final.

    String i is `strings[string_offsets[i] : string_offsets[i + 1]]`: arc a has string a, and state s has
    string A + s.
    """

    fst: Fst
    acoustic: np.ndarray
    final_acoustic: np.ndarray
    string_offsets: np.ndarray
    strings: np.ndarray

    @property
    def arc_lengths(self) -> np.ndarray:
        """The frames of each arc, [A]."""
        return np.diff(self.string_offsets[: self.fst.num_arcs + 1])

    @property
    def final_lengths(self) -> np.ndarray:
        """The frames of each state's final weight, [S]."""
        return np.diff(self.string_offsets[self.fst.num_arcs :])

    @classmethod
    def from_arcs(
        cls,
        source: ArrayLike,
        nextstate: ArrayLike,
        label: ArrayLike,
        graph: ArrayLike,
        acoustic: ArrayLike,
        lengths: ArrayLike,
        strings: ArrayLike,
        final: ArrayLike,
        final_acoustic: ArrayLike | None = None,
        start: int = 0,
    ) -> "CompactLattice":
        """Arcs in any order. lengths: [A], or [A + S] with final strings. strings: all, end to end."""
        fst = Fst.from_arcs(source, nextstate, label, label, graph, final, start)
        order = np.argsort(source, kind="stable")
        old = np.zeros(fst.num_arcs + fst.num_states, np.int64)
        old[: np.size(lengths)] = lengths
        moved = np.concatenate([order, np.arange(fst.num_arcs, len(old))])
        sorted_strings = np.asarray(strings, np.int32)[_ranges(offsets_of(old)[moved], old[moved])]
        at_end = np.where(fst.final == np.inf, 0, 0 if final_acoustic is None else final_acoustic)
        on_arcs = np.asarray(acoustic, np.float32)[order]
        return cls(fst, on_arcs, at_end.astype(np.float32), offsets_of(old[moved]), sorted_strings)

    @classmethod
    def read(cls, reader: Reader) -> "CompactLattice":
        lattice = (
            _read_binary(reader, read_header(reader)) if reader.peek(1) == MAGIC[:1] else _read_text(reader)
        )
        checked(reader, lattice.fst)
        if np.isnan(lattice.acoustic).any() or np.isnan(lattice.final_acoustic).any():
            raise reader.error("a lattice has an acoustic cost that is NaN; create it again")
        if lattice.strings.min(initial=1) < 0:
            raise reader.error("a lattice has a negative transition-id; the file is damaged")
        return lattice

    def write(self, writer: Writer) -> None:
        (_write_binary if writer.binary else _write_text)(self, writer)


COMPACT_LATTICE = Holder(CompactLattice.read, CompactLattice.write, marked=False)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def _walk(reader: Reader, num_states: int, has_strings: bool) -> tuple[list[int], list[int], list[int], int]:
    """In 4-byte words: where each arc's weight and each final weight starts; the arc counts; the total."""
    have = 0

    def word(index: int) -> int:
        nonlocal have
        if 4 * index + 4 > have:
            reader.require(4 * index + 4)
            reader.fill(8 * index)
            have = len(reader.buffer) - reader.position
        return _WORD.unpack_from(reader.buffer, reader.position + 4 * index)[0]

    arcs, finals, counts, at = [], [], [], 0
    for _ in range(num_states):
        finals.append(at)
        at += 3 + word(at + 2) if has_strings else 2
        counts.append(word(at))
        at += 2
        for _ in range(counts[-1]):
            arcs.append(at + 2)
            label_or_length = word(at + 4)
            at += 6 + label_or_length if has_strings else 5
    return arcs, finals, counts, at


def _read_binary(reader: Reader, header: Header) -> CompactLattice:
    if header.fst_type != "vector" or header.arc_type not in ("compactlattice44", "lattice4"):
        raise reader.error(f"expected a lattice, found an FST with the arc type {shown(header.arc_type)}")
    has_strings = header.arc_type == "compactlattice44"
    arc_starts, final_starts, counts, size = _walk(reader, header.num_states, has_strings)
    words, weights = reader.array(np.int32, size), np.array(arc_starts + final_starts, np.int64)
    costs, (on_arcs, at_end) = words.view(np.float32), np.split(weights, [len(arc_starts)])
    arcs = np.empty(len(on_arcs), ARC)
    arcs["ilabel"] = arcs["olabel"] = words[on_arcs - 1]
    arcs["weight"] = costs[on_arcs]
    if has_strings:
        lengths = words[weights + 2]
        strings, arcs["nextstate"] = (
            words[_ranges(weights + 3, lengths)],
            words[on_arcs + 3 + lengths[: len(arcs)]],
        )
    else:
        ids = words[on_arcs - 2]
        lengths = np.pad(ids != 0, (0, len(at_end)))
        strings, arcs["nextstate"] = ids[ids != 0], words[on_arcs + 2]
    fst = Fst(header.start, offsets_of(counts), arcs, costs[at_end])
    final_acoustic = np.where(fst.final == np.inf, np.float32(0), costs[at_end + 1])
    return CompactLattice(fst, costs[on_arcs + 1], final_acoustic, offsets_of(lengths), strings)


def _write_binary(lattice: CompactLattice, writer: Writer) -> None:
    fst, arc_lengths, final_lengths = lattice.fst, lattice.arc_lengths, lattice.final_lengths
    before_arc, before_state = offsets_of(6 + arc_lengths), offsets_of(5 + final_lengths)
    on_arcs = before_arc[:-1] + before_state[fst.sources + 1] + 2
    at_end = before_state[:-1] + before_arc[fst.offsets[:-1]]
    weights, lengths = np.concatenate([on_arcs, at_end]), np.diff(lattice.string_offsets)
    words = np.zeros(before_arc[-1] + before_state[-1], np.int32)
    costs = words.view(np.float32)
    words[on_arcs - 2], words[on_arcs - 1] = fst.arcs["ilabel"], fst.arcs["olabel"]
    costs[on_arcs], costs[on_arcs + 1] = fst.arcs["weight"], lattice.acoustic
    costs[at_end], costs[at_end + 1] = (
        fst.final,
        np.where(fst.final == np.inf, np.inf, lattice.final_acoustic),
    )
    words[weights + 2], words[_ranges(weights + 3, lengths)] = lengths, lattice.strings
    words[on_arcs + 3 + arc_lengths] = fst.arcs["nextstate"]
    words[at_end + 3 + final_lengths] = np.diff(fst.offsets)
    write_header(writer, fst, "vector", "compactlattice44", EXPANDED | MUTABLE)
    writer.raw(words.data)


def _read_text(reader: Reader) -> CompactLattice:
    rows = (line.split() for line in peek_text_lines(reader).split(b"\n"))
    compact = all(len(row) < 4 or (len(row) == 4 and b"," in row[3]) for row in rows)
    lines = read_text_lines(reader, num_labels=1 if compact else 2)
    num_arcs = len(lines.arcs)
    weights = [(text or b"0,0").split(b",", 2) for text in lines.arc_weights + lines.final_weights]
    if any(len(weight) < 2 for weight in weights):
        raise reader.error("expected lattice weights such as 1.5,20.1,3_4_4; is this a plain FST?")
    graph, acoustic = (reader.numbers([weight[i] for weight in weights], np.float32) for i in (0, 1))
    spelled = [b"".join(weight[2:]).replace(b"_", b" ").split() for weight in weights]
    if not compact:
        spelled[:num_arcs] = [[b"%d" % id] if id else [] for id in lines.arcs[:, 2].tolist()]
    by_state = dict(sorted(zip(lines.finals.tolist(), spelled[num_arcs:], strict=True)))
    lengths = np.zeros(num_arcs + lines.num_states, np.int64)
    strings = [*spelled[:num_arcs], *by_state.values()]
    lengths[[*range(num_arcs), *(num_arcs + state for state in by_state)]] = list(map(len, strings))
    ids = reader.numbers([id for string in strings for id in string], np.int32)
    final = np.full((2, lines.num_states), np.inf, np.float32)
    final[:, lines.finals] = graph[num_arcs:], acoustic[num_arcs:]
    source, nextstate, label = lines.arcs.T[[0, 1, -1]]
    return CompactLattice.from_arcs(
        source,
        nextstate,
        label,
        graph[:num_arcs],
        acoustic[:num_arcs],
        lengths,
        ids,
        final[0],
        final[1],
        lines.start,
    )


def _write_text(lattice: CompactLattice, writer: Writer) -> None:
    fst, offsets = lattice.fst, lattice.string_offsets.tolist()
    ids = [b"%d" % id for id in lattice.strings.tolist()]

    def weight(graph: float, acoustic: float, index: int) -> bytes:
        string = b"_".join(ids[offsets[index] : offsets[index + 1]])
        costs = [number_text(cost, writer.precision) for cost in (graph, acoustic)]
        return b",".join([*costs, string]) if graph or acoustic or string else b""

    finals = np.flatnonzero(fst.final != np.inf)
    arcs = np.stack([fst.sources, fst.arcs["nextstate"], fst.arcs["ilabel"]], 1)
    on_arcs = list(map(weight, fst.arcs["weight"].tolist(), lattice.acoustic.tolist(), range(fst.num_arcs)))
    at_end = [weight(fst.final[s], lattice.final_acoustic[s], fst.num_arcs + s) for s in finals.tolist()]
    lines = TextLines(fst.start, fst.num_states, arcs, on_arcs, finals, at_end)
    write_text_lines(writer, lines, b"Infinity,Infinity,")

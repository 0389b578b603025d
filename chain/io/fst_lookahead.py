"""The files of a look-ahead graph, which the decoder composes as it goes: HCLr.fst and Gr.fst.

HCLr.fst has OpenFst's type "olabel_lookahead". It is a header, a magic number, a const FST, five flags, the
label that stands for "the end", and an int64 number of states. Each state then has an int64 number of
intervals, their int32 bounds, and an int32 count of the labels in them.

Gr.fst has the type "ngram" or a plain one, and usually holds the word table.
"""

import struct
from typing import NamedTuple

import numpy as np

from chain.errors import FormatError
from chain.io.files import Name, describe, open_output
from chain.io.fst import (
    LOOKAHEAD,
    LOOKAHEAD_MAGIC,
    SYMBOLS_MAGIC,
    Fst,
    Header,
    offsets_of,
    read_body,
    read_header,
    walk_records,
    write_const,
)
from chain.io.fst_ngram import NgramTables
from chain.io.fst_properties import EXPANDED, INPUT_SORTED, NGRAM, OUTPUT_SORTED
from chain.io.stream import Reader, Writer, read_object
from chain.io.text import MAX_SYMBOL_ID, SymbolTable, split_fields

_INT32, _INT64, _END = struct.Struct("<i"), struct.Struct("<q"), struct.Struct("<iq")
_FOR_OUTPUTS = b"\1\0\1\0"  # there are tables, none for the left side, some for the right, of output labels


class Lookahead(NamedTuple):
    """A transducer whose arcs are sorted by output label, and the labels that each state can put out next.

    Those of state s are the half-open `intervals[firsts[s] : firsts[s + 1]]`, int32 [n, 2], in order. Among
    them, `final_label` says that a path can end with no more output.
    """

    fst: Fst
    firsts: np.ndarray
    intervals: np.ndarray
    final_label: int


def read_lookahead(name: Name) -> Lookahead:
    def read(reader: Reader) -> Lookahead:
        if (header := read_header(reader)).fst_type != LOOKAHEAD:
            raise reader.error(
                f"expected an FST of type {LOOKAHEAD}; make it with chain-make-graph --lookahead=true"
            )
        fst, damaged = (
            read_body(reader, header),
            reader.error("its look-ahead tables are damaged; copy it again"),
        )
        if reader.raw(4) != _FOR_OUTPUTS:
            raise damaged
        if reader.raw(1) != b"\0":  # the labels from before they were renumbered
            reader.raw(8 * reader.unpack(_INT64)[0])
        final_label, num_states = reader.unpack(_END)
        if num_states != fst.num_states:
            raise damaged
        counts, size = walk_records(reader, num_states, count_at=0, fixed=3, each=2)
        firsts = offsets_of(counts)
        intervals = reader.array(np.int32, size)[_layout(firsts)[1]].reshape(-1, 2)
        owners = np.repeat(np.arange(num_states), counts)[:, None]
        for owner, labels in ((owners, intervals), (fst.sources, fst.arcs["olabel"])):
            if (
                labels.min(initial=0) < 0
                or (np.diff((owner.astype(np.int64) << 32 | labels).ravel()) < 0).any()
            ):
                raise damaged
        return Lookahead(fst, firsts, intervals, final_label)

    return read_object(name, read)


def write_lookahead(name: Name, graph: Lookahead) -> None:
    starts, in_interval = _layout(graph.firsts)
    words = np.zeros(len(in_interval), np.int32)
    words[in_interval], words[starts[:-1]] = graph.intervals.ravel(), np.diff(graph.firsts)
    words[starts[1:] - 1] = np.diff(offsets_of(np.diff(graph.intervals).ravel())[graph.firsts])
    with open_output(name) as file:
        writer = Writer(file)
        Header(LOOKAHEAD, "standard", False, -1, 0, 0).write(writer, EXPANDED | OUTPUT_SORTED, version=1)
        writer.raw(LOOKAHEAD_MAGIC)
        write_const(graph.fst, writer, OUTPUT_SORTED)
        writer.raw(_FOR_OUTPUTS + b"\0" + _END.pack(graph.final_label, graph.fst.num_states))
        writer.raw(words.tobytes())


def _layout(firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In 4-byte words: where each state starts and the last ends, and a mask of the intervals' bounds."""
    starts = 3 * np.arange(len(firsts)) + 2 * firsts
    in_interval = np.ones(starts[-1], bool)
    in_interval[starts[:-1]] = in_interval[starts[:-1] + 1] = in_interval[starts[1:] - 1] = False
    return starts, in_interval


def write_grammar(name: Name, grammar: NgramTables | Fst, words: SymbolTable) -> None:
    """Gr.fst. The arcs of an `Fst` must be sorted by input label."""
    parts = [SYMBOLS_MAGIC, _INT32.pack(9), b"words.txt", _INT64.pack(words.next_id), _INT64.pack(len(words))]
    for word, id in words.items():
        parts += _INT32.pack(len(spelling := word.encode())), spelling, _INT64.pack(id)
    _write_grammar(name, grammar, b"".join(parts))


def _write_grammar(name: Name, grammar: NgramTables | Fst, symbols: bytes) -> None:
    with open_output(name) as file:
        if isinstance(grammar, Fst):
            write_const(grammar, Writer(file), INPUT_SORTED, symbols)
        else:
            header = Header("ngram", "standard", False, 1, len(grammar.parent), 0, symbols)
            header.write(Writer(file), NGRAM, version=4)
            grammar.write(Writer(file))


def read_symbols(name: Name) -> SymbolTable | None:
    """The table of output symbols inside an FST file, if it has one.

    In Kaldi's, the words that cannot be pronounced share one id. All but the first get a new one here.
    """
    data = read_object(name, read_header).symbols
    if not data:
        return None
    symbols: dict[int, str] = {}
    others, at = [], 24 + _INT32.unpack_from(data, 4)[0]
    while at < len(data):
        end = at + 4 + _INT32.unpack_from(data, at)[0]
        symbol, (id,) = data[at + 4 : end].decode(errors="replace"), _INT64.unpack_from(data, end)
        if not 0 <= id <= MAX_SYMBOL_ID or split_fields(symbol) != [symbol]:
            raise FormatError(f"{describe(name)}: its table of words is damaged; copy it again")
        if symbols.setdefault(id, symbol) != symbol:
            others.append(symbol)
        at = end + 8
    table = SymbolTable.from_ids(zip(symbols.values(), symbols, strict=True), describe(name))
    for symbol in others:
        table.add(symbol)
    return table


def add_word_cost(source: Name, target: Name, cost: float) -> None:
    """Copy a Gr.fst, with `cost` added to each arc that has a word."""

    def read(reader: Reader) -> tuple[NgramTables | Fst, bytes]:
        header = read_header(reader)
        if header.fst_type == "ngram":
            tables = NgramTables.read(reader)
            return tables._replace(costs=tables.costs + cost), header.symbols
        fst = read_body(reader, header)
        fst.arcs["weight"][fst.arcs["olabel"] != 0] += cost
        return fst, header.symbols

    _write_grammar(target, *read_object(source, read))

"""The lines of a text FST or lattice. What a weight's text means is left to the caller."""

import math
import re
from typing import NamedTuple

import numpy as np

from chain.io.byte_reader import MAX_FIELD_BYTES, shown
from chain.io.stream import Reader, Writer

_SPARE_STATES = 1 << 16  # how many states a text FST may number without mentioning them
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")


class TextLines(NamedTuple):
    """arcs: int [A, 2 + labels], source, next state and labels. finals: the final states.

    A weight is empty where it is the default: no cost.
    """

    start: int
    num_states: int
    arcs: np.ndarray
    arc_weights: list[bytes]
    finals: np.ndarray
    final_weights: list[bytes]


def number_text(value: float, precision: int) -> bytes:
    return b"Infinity" if value == math.inf else b"%.*g" % (precision, value)


def peek_text_lines(reader: Reader) -> bytes:
    """All up to and with the next blank line; left unread. An FST that is a whole file needs no such line."""
    if reader.is_whole_file:
        return reader.peek(MAX_FIELD_BYTES)
    while not (blank := _BLANK_LINE.search(reader.buffer, reader.position)):
        have = len(reader.buffer) - reader.position
        reader.require(have + 1)
        reader.fill(2 * have)
    return reader.peek(blank.end() - reader.position)


def read_text_lines(reader: Reader, num_labels: int) -> TextLines:
    text, width = peek_text_lines(reader), 2 + num_labels
    rows = [row for line in text.split(b"\n") if (row := line.split())]
    for row in rows:
        if len(row) not in (1, 2, width, width + 1):
            raise reader.error(
                f"expected an arc or a final state, found {shown(b' '.join(row))}; is this an FST?"
            )
    arc_rows, final_rows = [row for row in rows if len(row) > 2], [row for row in rows if len(row) <= 2]
    arcs = reader.numbers([word for row in arc_rows for word in row[:width]], np.int32).reshape(-1, width)
    finals = reader.numbers([row[0] for row in final_rows], np.int32)
    states = np.concatenate([arcs[:, 0], arcs[:, 1], finals])
    num_states = int(states.max(initial=-1)) + 1
    if states.min(initial=0) < 0 or num_states > len(states) + _SPARE_STATES:
        raise reader.error(f"states run from {states.min()} to {states.max()}; number them from 0 upwards")
    reader.position += len(text)
    arc_weights = [b"".join(row[width:]) for row in arc_rows]
    final_weights = [b"".join(row[1:]) for row in final_rows]
    return TextLines(int(rows[0][0]) if rows else -1, num_states, arcs, arc_weights, finals, final_weights)


def write_text_lines(writer: Writer, lines: TextLines, not_final: bytes) -> None:
    """`not_final` is the weight of a state that needs a line because it has no arcs and is not final."""
    bare = np.setdiff1d(np.arange(lines.num_states), np.concatenate([lines.arcs[:, 0], lines.finals]))
    pattern = b"\t".join([b"%d"] * lines.arcs.shape[1])
    states = np.concatenate([lines.arcs[:, 0], lines.finals, bare])
    heads = [pattern % tuple(arc) for arc in lines.arcs.tolist()]
    heads += [b"%d" % state for state in states[len(heads) :].tolist()]
    weights = lines.arc_weights + lines.final_weights + [not_final] * len(bare)
    order = np.where(states == lines.start, -1, states).argsort(kind="stable").tolist()
    body = (b"%s\t%s\n" % (heads[i], weights[i]) if weights[i] else heads[i] + b"\n" for i in order)
    writer.raw(b"\n" + b"".join(body) + b"\n")

"""Kaldi's index vectors, which say what sequence n and time t each row of an example's matrices belongs to.

After `<I1V>` and a count, text has `<I1> n t x` for each row. Binary has one signed byte, the change in t,
when n and x stay the same and the change is under 125 in size; otherwise byte 127 and three size-prefixed
integers. The first row is relative to (0, 0, 0).

In chain examples the rows always form a grid: every sequence has the same evenly spaced times, and x is 0.
Only the grid is kept. An archive repeats a few grids over and over, so each is encoded and decoded once.
"""

import functools
from typing import NamedTuple

import numpy as np

from chain.io.stream import Reader, Writer

MAX_TIME = 1 << 30

_ESCAPE, _SMALL = 127, 125
_ESCAPED = np.dtype([("escape", "i1"), ("fields", [("size", "i1"), ("value", "<i4")], 3)])
_CACHE_SIZE = 256


class Indexes(NamedTuple):
    """Time `times[i]` of sequence n is row `n * len(times) + i`, or if time-major `i * N + n`."""

    times: range
    num_sequences: int = 1
    time_major: bool = False

    @property
    def num_rows(self) -> int:
        return len(self.times) * self.num_sequences

    def shifted(self, frames: int) -> "Indexes":
        times = range(self.times.start + frames, self.times.stop + frames, self.times.step)
        return Indexes(times, self.num_sequences, self.time_major)

    @classmethod
    def read(cls, reader: Reader) -> "Indexes":
        reader.expect("<I1V>")
        count = reader.count("indexes")
        if not reader.binary:
            return _as_grid(reader, _read_text(reader, count))
        opening = count, reader.peek(min(count, _ESCAPED.itemsize))
        known = _recent.get(opening)
        if known and reader.accept_bytes(known[0]):
            return known[1]
        data, rows = _read_binary(reader, count)
        indexes = _as_grid(reader, rows)
        if len(_recent) >= _CACHE_SIZE:
            _recent.clear()
        _recent[opening] = data, indexes
        return indexes

    def write(self, writer: Writer) -> None:
        writer.token("<I1V>")
        writer.int32(self.num_rows)
        if writer.binary:
            writer.raw(_encode(self))
        else:
            writer.raw(b"<I1> %d %d %d " * self.num_rows % tuple(_rows(self).ravel().tolist()))


# (number of rows, first bytes) -> all the bytes, and their grid
_recent: dict[tuple[int, bytes], tuple[bytes, Indexes]] = {}


def _rows(indexes: Indexes) -> np.ndarray:
    """(n, t, x) of each row, int64 [rows, 3]."""
    rows = np.zeros((indexes.num_sequences, len(indexes.times), 3), np.int64)
    rows[..., 0], rows[..., 1] = np.arange(indexes.num_sequences)[:, None], indexes.times
    return (rows.transpose(1, 0, 2) if indexes.time_major else rows).reshape(-1, 3)


def _as_grid(reader: Reader, rows: np.ndarray) -> Indexes:
    times = rows[rows[:, 0] == 0, 1].tolist()
    step = times[1] - times[0] if len(times) > 1 else 1
    if times and step > 0 and abs(times[0]) + step * len(times) < MAX_TIME:
        for time_major in (False, True):
            grid = range(times[0], times[0] + step * len(times), step)
            indexes = Indexes(grid, len(rows) // len(times), time_major)
            if np.array_equal(_rows(indexes), rows):
                return indexes
    raise reader.error("the sequences of an example must have the same evenly spaced times; it is damaged")


@functools.lru_cache(_CACHE_SIZE)
def _encode(indexes: Indexes) -> bytes:
    rows = _rows(indexes)
    change = np.diff(rows, axis=0, prepend=0)
    is_small = (change[:, 0] == 0) & (np.abs(change[:, 1]) < _SMALL)
    records = np.empty(len(rows), _ESCAPED)
    records["escape"] = np.where(is_small, change[:, 1], _ESCAPE)
    records["fields"]["size"], records["fields"]["value"] = 4, rows
    used = ~is_small[:, None] | (np.arange(_ESCAPED.itemsize) == 0)
    return records.view(np.uint8).reshape(used.shape)[used].tobytes()


def _read_binary(reader: Reader, count: int) -> tuple[bytes, np.ndarray]:
    escapes, size, at = [], count, 0
    while True:  # each escape moves the end further
        reader.require(size)
        found = reader.buffer.find(_ESCAPE, reader.position + at, reader.position + size)
        if found < 0:
            break
        escapes.append(found - reader.position)
        at, size = escapes[-1] + _ESCAPED.itemsize, size + _ESCAPED.itemsize - 1
    data = reader.raw(size)
    codes = np.frombuffer(data, np.int8)
    spans = np.array(escapes, np.intp)[:, None] + np.arange(_ESCAPED.itemsize)
    stated = np.zeros((len(escapes) + 1, 3), np.int64)
    stated[1:] = codes[spans].view(_ESCAPED)["fields"]["value"].reshape(-1, 3)
    changes = np.delete(codes, spans[:, 1:]).astype(np.int64)
    is_escape = changes == _ESCAPE
    elapsed = np.cumsum(np.where(is_escape, 0, changes))
    stated[1:, 1] -= elapsed[is_escape]
    rows = stated[np.cumsum(is_escape)]
    rows[:, 1] += elapsed
    return data, rows


def _read_text(reader: Reader, count: int) -> np.ndarray:
    rows = []
    for _ in range(count):
        reader.expect("<I1>")
        rows.append([reader.int32(), reader.int32(), reader.int32()])
    return np.array(rows, np.int64).reshape(-1, 3)

"""Text files that people type: lines of fields, keyed lines and symbol tables.

Files are UTF-8. CRLF, tabs, blank lines and spaces at the ends of a line change nothing, nor does a
byte-order mark, which may start any line of files that were joined, nor packing with gzip, xz or bzip2, nor
the colour codes of a terminal. As in Kaldi, only ASCII white space separates fields, so a word may hold any
other character.
"""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from chain.errors import FormatError
from chain.io.files import Name, describe, open_input, open_output

MAX_LINE_CHARACTERS = 1 << 24
MAX_SYMBOL_ID = 2**31 - 1

COLOUR_CODE = re.compile("\x1b\\[[0-9;]*[mK]")

_BLANKS = " \t\n\r\v\f"
_SEPARATOR = re.compile(f"[{_BLANKS}]+")
_SYMBOL_ID = re.compile("[0-9]{1,10}")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_PACKERS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 3, file, mtime=0),
    ".xz": partial(lzma.open, mode="wb", preset=1),
    ".bz2": partial(bz2.open, mode="wb"),
}


@contextmanager
def open_unpacked(name: Name) -> Iterator[io.BufferedReader]:
    """`open_input`, through gzip, xz or bzip2 if the file starts as theirs do."""
    file: Any
    with open_input(name) as file:
        start = file.peek(16)
        unpack = next((opener for magic, opener in _UNPACKERS.items() if start.startswith(magic)), None)
        if unpack is None:
            yield file
            return
        try:
            with unpack(file) as unpacked:
                yield unpacked
                while unpacked.read(1 << 20):  # the checksum comes last
                    pass
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise FormatError(
                f"{describe(name)}: cannot be unzipped ({error}); copy or create it again"
            ) from None


@contextmanager
def open_packed(name: Name) -> Iterator[BinaryIO]:
    """`open_output`, through gzip, xz or bzip2 if the file's name ends as theirs do."""
    pack = None if str(name).lstrip().startswith("|") else _PACKERS.get(Path(name).suffix)
    with open_output(name) as file:
        if pack is None:
            yield file
        else:
            with pack(file) as packed:
                yield packed


def split_fields(text: str, maxsplit: int = 0) -> list[str]:
    if not maxsplit and text.replace("\t", " ").rstrip("\n").isprintable():  # no other space is printable
        return text.split()
    text = text.strip(_BLANKS)
    return _SEPARATOR.split(text, maxsplit) if text else []


def read_lines(path: Name, maxsplit: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The number, from 1, and the fields of each line that is not blank.

    `maxsplit` is as in `re.split`: with -1, the one field is the line without the spaces at its ends.
    """
    with open_unpacked(path) as file:
        lines = io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape")
        for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE_CHARACTERS), ""), 1):
            if found := _NOT_TEXT.search(line):
                raise not_text(f"{describe(path)}:{number}", is_nul=found[0] == "\0")
            if len(line) == MAX_LINE_CHARACTERS:
                raise FormatError(f"{describe(path)}:{number}: is over {MAX_LINE_CHARACTERS} characters long")
            line = COLOUR_CODE.sub("", line) if "\x1b" in line else line
            if fields := split_fields(line.removeprefix("\ufeff"), maxsplit):
                yield number, fields
        lines.detach()


def not_text(place: str, *, is_nul: bool) -> FormatError:
    """NUL bytes are never passed over: they may be UTF-16, or stand where a crash has lost the text."""
    cause = "it holds a NUL byte; remove those, or " if is_nul else ""
    return FormatError(f"{place}: is not UTF-8 text{':' if is_nul else ';'} {cause}save the file as UTF-8")


def read_keyed(path: Name) -> dict[str, str]:
    """First field -> the rest of its line, which may be empty; in the file's order."""
    rests: dict[str, str] = {}
    for number, (key, *rest) in read_lines(path, maxsplit=1):
        if key in rests:
            raise FormatError(f"{describe(path)}:{number}: the key {key} occurs twice; keep one of its lines")
        rests[key] = rest[0] if rest else ""
    return rests


def write_lines(path: Name, lines: Iterable[str]) -> None:
    with open_packed(path) as file:
        remaining = iter(lines)
        while batch := list(islice(remaining, 4096)):
            file.write("\n".join([*batch, ""]).encode())


class SymbolTable(Mapping[str, int]):
    """Symbols and their ids, one to one, as in `words.txt`: `table[symbol]` and `table.symbol(id)`."""

    def __init__(self, symbols: Iterable[str] = ()) -> None:
        """Number `symbols` from 0."""
        self._ids: dict[str, int] = {}
        self._symbols: dict[int, str] = {}
        self.next_id = 0
        for symbol in symbols:
            self.add(symbol)

    @classmethod
    def read(cls, path: Name) -> "SymbolTable":
        table, name = cls(), describe(path)
        for number, fields in read_lines(path):
            if len(fields) != 2 or not _SYMBOL_ID.fullmatch(fields[1]) or int(fields[1]) > MAX_SYMBOL_ID:
                raise FormatError(f"{name}:{number}: expected a symbol and its number, such as 'hello 12'")
            if problem := table._insert(fields[0], int(fields[1])):
                raise FormatError(f"{name}:{number}: {problem}")
        return table

    @classmethod
    def from_ids(cls, pairs: Iterable[tuple[str, int]], name: str = "a symbol table") -> "SymbolTable":
        table = cls()
        for symbol, id in pairs:
            if problem := table._insert(symbol, id):
                raise FormatError(f"{name}: {problem}")
        return table

    def write(self, path: Name) -> None:
        write_lines(path, (f"{symbol} {id}" for id, symbol in sorted(self._symbols.items())))

    def add(self, symbol: str) -> int:
        """The symbol's id; a new symbol gets the one above the highest."""
        if symbol not in self._ids:
            self._insert(symbol, self.next_id)
        return self._ids[symbol]

    def symbol(self, id: int) -> str:
        return self._symbols[id]

    def lacking(self, labels: np.ndarray) -> np.ndarray:
        """Those of an FST's labels, other than epsilon, that are no id here."""
        return labels[~np.isin(labels, [0, *self.values()])]

    def _insert(self, symbol: str, id: int) -> str | None:
        """Returns what is wrong, if anything."""
        if symbol in self._ids:
            return f"the symbol {symbol} occurs twice; keep one of its lines"
        if id in self._symbols:
            return f"{symbol} and {self._symbols[id]} share the number {id}"
        self._ids[symbol], self._symbols[id] = id, symbol
        if id >= self.next_id:
            self.next_id = id + 1
        return None

    # Mapping's own versions of these go through Python for each symbol.

    def __contains__(self, symbol: object) -> bool:
        return symbol in self._ids

    def keys(self) -> KeysView[str]:
        return self._ids.keys()

    def values(self) -> ValuesView[int]:
        return self._ids.values()

    def items(self) -> ItemsView[str, int]:
        return self._ids.items()

    def __getitem__(self, symbol: str) -> int:
        return self._ids[symbol]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

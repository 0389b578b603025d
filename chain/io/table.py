"""Kaldi's tables: objects of one kind under string keys.

An archive is a run of `key`, a space and an object. A script has a line `key name` for each object, where the
name is any input name (`chain.io.files`), usually `archive:offset`, and may end in a range.

Unlike Kaldi, no reader depends on the order of keys, and a key that occurs twice is an error. What the
permissive option `p` skips is counted and reported.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, Self, TypeVar

import numpy as np

from chain.errors import ChainError, DataError, FormatError, OptionError
from chain.io.background import prefetch
from chain.io.byte_reader import shown
from chain.io.compressed import CompressedMatrix
from chain.io.files import describe, locate, open_input, open_output
from chain.io.specifiers import ReadSpecifier, WriteSpecifier, range_slices, split_range
from chain.io.stream import Reader, Writer, read_object
from chain.io.text import read_keyed, read_lines

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Holder(Generic[T]):
    """How one kind of object is stored: `read(reader)` and `write(value, writer)`.

    marked: whether its binary form starts with Kaldi's marker; FSTs, lattices and tokens do not.
    """

    read: Callable[[Reader], T]
    write: Callable[[T, Writer], object]
    marked: bool = True

    def load(self, reader: Reader) -> T:
        reader.begin_object()
        return self.read(reader)

    def store(self, value: T, file: BinaryIO, binary: bool) -> None:
        writer = Writer(file, binary, precision=7 if self.marked else 6)
        if self.marked:
            writer.begin_object()
        self.write(value, writer)


def read_table(
    rspecifier: str, holder: Holder[T], *, allow_duplicates: bool = False
) -> Generator[tuple[str, T], None, None]:
    """The entries of a table in order. With `allow_duplicates`, memory does not grow with their number."""
    spec = ReadSpecifier.parse(rspecifier)
    entries = (_read_script if spec.is_script else _read_archive)(spec, holder)
    if not allow_duplicates:
        entries = _unique(entries, spec.name)
    return prefetch(entries) if spec.background else entries


def _duplicate(name: str, key: str) -> FormatError:
    return FormatError(f"{describe(name)}: the key {key} occurs twice; keep one of its entries")


def _unique(entries: Generator[tuple[str, T], None, None], name: str) -> Generator[tuple[str, T], None, None]:
    seen = set()
    with closing(entries):
        for key, value in entries:
            if key in seen:
                raise _duplicate(name, key)
            seen.add(key)
            yield key, value


def _entries(reader: Reader, holder: Holder[T]) -> Generator[tuple[int, str, int, T], None, None]:
    """Each key and object of an archive, each after its offset."""
    reader.skip_byte_order_mark()
    while True:
        start = reader.offset
        if not (key := reader.key()):
            return
        offset, reader.parts = reader.offset, [f"key {key}"]
        value = holder.load(reader)
        reader.parts = [f"after key {key}"]
        yield start, key, offset, value


def _scan_archive(spec: ReadSpecifier, holder: Holder[T]) -> Generator[tuple[str, T, int], None, None]:
    """Each key, its object and the object's offset."""
    count = 0
    try:
        with open_input(spec.name) as file:
            for _, key, offset, value in _entries(Reader(file, describe(spec.name)), holder):
                count += 1
                yield key, value, offset
    except FormatError as error:
        if not spec.permissive:
            raise
        logger.warning("Stopped after %d entries, as the option p allows: %s", count, error)


def _read_archive(spec: ReadSpecifier, holder: Holder[T]) -> Generator[tuple[str, T], None, None]:
    with closing(_scan_archive(spec, holder)) as entries:
        for key, value, _ in entries:
            yield key, value


def _read_script(spec: ReadSpecifier, holder: Holder[T]) -> Generator[tuple[str, T], None, None]:
    skipped = 0
    with closing(EntryLoader(holder)) as loader:
        for number, (key, *entry) in read_lines(spec.name, maxsplit=1):
            try:
                value = loader.load("".join(entry))
            except ChainError as error:
                message = f"{describe(spec.name)}:{number}: key {key}: {error}"
                if not spec.permissive:
                    raise type(error)(message) from None
                logger.warning("%s", message)
                skipped += 1
            else:
                yield key, value
    if skipped:
        logger.warning("%s: skipped %d unreadable entries, as the option p allows", spec.name, skipped)


class ArchiveFile(Generic[T]):
    """An archive on disk, for callers that keep their own index of offsets. Open until `close`."""

    def __init__(self, path: Path, holder: Holder[T]) -> None:
        self._holder, self._files = holder, ExitStack()
        self._reader = Reader(self._files.enter_context(open_input(path)), str(path))
        self.close = self._files.close

    def scan(self) -> Generator[tuple[int, str, T], None, None]:
        """The offset, key and object of every entry."""
        return ((start, key, value) for start, key, _, value in _entries(self._reader, self._holder))

    def entry_at(self, offset: int) -> tuple[str, T]:
        self._reader.seek(offset)
        key = self._reader.key()
        self._reader.parts = [f"key {key}"]
        return key, self._holder.load(self._reader)


class EntryLoader(Generic[T]):
    """Loads what the lines of a script name. The last file stays open until `close`. Not thread-safe."""

    def __init__(self, holder: Holder[T]) -> None:
        self._holder, self._files = holder, ExitStack()
        self._open: tuple[Path, Reader, int] | None = None

    def load(self, entry: str) -> T:
        if not entry:
            raise FormatError("the line has a key but no file name")
        name, spans = split_range(entry)
        location = locate(name)
        value: Any = (
            self.load_at(*location) if location and location[1] else read_object(name, self._holder.read)
        )
        if spans is None:
            return value
        array = value.to_array() if isinstance(value, CompressedMatrix) else value
        if not isinstance(array, np.ndarray):
            raise FormatError(f"{entry}: only matrices and vectors can have a range")
        part: Any = array[range_slices(spans, array.shape)].copy()
        return part

    def load_at(self, path: Path, offset: int) -> T:
        if self._open is None or self._open[0] != path:
            self.close()
            file = self._files.enter_context(open_input(path))
            self._open = path, Reader(file, str(path)), os.fstat(file.fileno()).st_size
        _, reader, size = self._open
        if offset >= size:
            raise FormatError(f"{path}: ends before byte {offset}; it is cut off, or newer than its script")
        reader.seek(offset)
        return self._holder.load(reader)

    def close(self) -> None:
        self._open = None
        self._files.close()


class RandomAccessTable(Generic[T]):
    """`key in table`, `table[key]` and `table.get(key)`, in any order. Not thread-safe.

    An archive is read only as far as needed, and memory holds just the place of each key. Entries that arrive
    through a pipe are kept in a temporary file; with the option `o` or `cs`, only those not yet asked for.
    Use it in a `with` block: leaving that checks the rest of the archive and every stage of its pipe.
    """

    def __init__(self, rspecifier: str, holder: Holder[T]) -> None:
        self._spec, self._holder = ReadSpecifier.parse(rspecifier), holder
        self._loader = EntryLoader(holder)
        self._latest: tuple[str, T | None] | None = None
        self._script = read_keyed(self._spec.name) if self._spec.is_script else None
        self._unread = _scan_archive(self._spec, holder)
        self._offsets: dict[str, int | None] = {}
        location = locate(self._spec.name)
        self._archive = location[0] if location and not location[0].is_fifo() else None
        self._spill: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with closing(self):
            if kind is None and self._script is None:
                for key, _value, _offset in self._unread:
                    self._note(key, None)

    def close(self) -> None:
        self._unread.close()
        self._loader.close()
        if self._spill is not None:
            self._spill.close()

    def __contains__(self, key: str) -> bool:
        if self._script is not None and not self._spec.permissive:
            return key in self._script
        return self.get(key) is not None

    def __getitem__(self, key: str) -> T:
        if (value := self.get(key)) is None:
            raise DataError(f"{describe(self._spec.name)}: has no entry for the key {key}")
        return value

    def get(self, key: str) -> T | None:
        if self._latest is None or self._latest[0] != key:
            self._latest = (
                key,
                self._from_archive(key) if self._script is None else self._from_script(self._script, key),
            )
        return self._latest[1]

    def _from_script(self, script: dict[str, str], key: str) -> T | None:
        try:
            return self._loader.load(script[key]) if key in script else None
        except ChainError as error:
            message = f"{describe(self._spec.name)}: key {key}: {error}"
            if not self._spec.permissive:
                raise type(error)(message) from None
            logger.warning("%s", message)
            return None

    def _from_archive(self, key: str) -> T | None:
        if key in self._offsets:
            return self._reload(key)
        for found, value, offset in self._unread:
            if self._archive is not None:
                self._note(found, offset)
            else:
                self._note(found, None if found == key and self._spec.may_forget else self._keep(value))
            if found == key:
                return value
        return None

    def _note(self, key: str, offset: int | None) -> None:
        if key in self._offsets:
            raise _duplicate(self._spec.name, key)
        self._offsets[key] = offset

    def _keep(self, value: T) -> int:
        if self._spill is None:
            self._spill = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        offset = self._spill.seek(0, os.SEEK_END)
        self._holder.store(value, self._spill, binary=True)
        return offset

    def _reload(self, key: str) -> T:
        if (offset := self._offsets[key]) is None:
            raise OptionError(
                f"{self._spec.name}: the key {key} is needed again; leave out the options o and cs"
            )
        if self._archive is not None:
            return self._loader.load_at(self._archive, offset)
        self._spill.seek(offset)
        return self._holder.load(Reader(self._spill, describe(self._spec.name)))


class TableWriter(Generic[T]):
    """Writes a table inside a `with` block. Its files appear only if the block ends well."""

    def __init__(self, wspecifier: str, holder: Holder[T]) -> None:
        self._spec, self._holder = WriteSpecifier.parse(wspecifier), holder
        self._files = ExitStack()
        self._archive: BinaryIO | None = None
        self._index: BinaryIO | None = None
        self._destinations: dict[str, str] = {}

    def __enter__(self) -> Self:
        spec = self._spec
        with ExitStack() as files:
            if spec.archive is None:
                self._destinations = read_keyed(str(spec.script))
            else:
                if spec.script is not None:  # opened first, so that it appears last
                    self._index = files.enter_context(open_output(spec.script))
                self._archive = files.enter_context(open_output(spec.archive))
                if self._index and not (locate(spec.archive) and self._archive.seekable()):
                    raise OptionError(f"{spec.archive}: the archive of ark,scp: must be a file")
            self._files = files.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is not None and self._archive is not None and self._spec.binary:
            # What went down a pipe cannot be taken back. Half an entry makes the next program fail too.
            with suppress(ChainError, OSError):
                self._archive.write(b"UPSTREAM-PROGRAM-FAILED \0")
        self._files.__exit__(*exception)

    def write(self, key: str, value: T) -> None:
        if len((word := key.encode()).split()) != 1 or word != word.strip():
            raise DataError(f"{shown(key)} cannot be a table key: it is empty or holds white space")
        if self._archive is None:
            self._write_alone(key, value)
            return
        self._archive.write(word + b" ")
        if self._index is not None:
            self._index.write(os.fsencode(f"{key} {self._spec.archive}:{self._archive.tell()}\n"))
        self._holder.store(value, self._archive, self._spec.binary)
        if self._spec.flush:
            self._archive.flush()

    def _write_alone(self, key: str, value: T) -> None:
        if self._destinations.get(key):
            with open_output(self._destinations[key]) as file:
                self._holder.store(value, file, self._spec.binary)
        elif not self._spec.permissive:
            raise DataError(
                f"{self._spec.script}: does not say where to write the key {key}; add a line for it"
            )

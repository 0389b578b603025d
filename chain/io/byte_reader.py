"""Buffered reading whose errors say where they are.

Memory is only spent on bytes that have arrived, so a damaged size field cannot exhaust it.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import DTypeLike

from chain.errors import FormatError

MAX_FIELD_BYTES = 2**31 - 1  # one matrix, vector or line

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_SMALLEST_READ, _LARGEST_READ, _TRUSTED_BYTES = 1 << 14, 1 << 20, 1 << 26
_NOT_SPACE = re.compile(rb"\S")


def shown(data: bytes | str) -> str:
    """A piece of a file, quoted and shortened for an error message."""
    text = data[:41].decode(errors="replace") if isinstance(data, bytes) else data
    return repr(text[:40]) + ("..." if len(text) > 40 else "")


class ByteReader:
    """Reads one stream. `buffer[position:]` holds the bytes that have arrived and are still unread."""

    def __init__(self, file: BinaryIO, name: str, binary: bool = True) -> None:
        self.name, self.binary = name, binary
        self.buffer, self.position = b"", 0
        self.parts: list[str] = []
        self.is_whole_file = False  # whether the object being read has the stream to itself
        self._file: Any = file
        self._base = file.tell() if file.seekable() else 0  # where the buffer starts in the stream
        self._read_size = _SMALLEST_READ

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "data", binary: bool = True) -> Self:
        return cls(io.BytesIO(data), name, binary)

    @property
    def offset(self) -> int:
        return self._base + self.position

    def error(self, message: str) -> FormatError:
        """An error that names the file, the byte and the parts being read."""
        where = "".join(f"{part}: " for part in self.parts)
        return FormatError(f"{self.name}: {where}{message} (at byte {self.offset})")

    @contextmanager
    def inside(self, part: str) -> Iterator[None]:
        """Name `part`, such as "component tdnn1.affine", in the errors of this block."""
        self.parts.append(part)
        try:
            yield
        finally:
            self.parts.pop()

    def ends_early(self) -> FormatError:
        problem = "ends early" if self.offset or self.buffer else "is empty, so it ends early"
        return self.error(f"the file {problem}; copy or create it again")

    def fill(self, size: int) -> bool:
        """Try to have `size` unread bytes in the buffer. False if the stream ends first."""
        have = len(self.buffer) - self.position
        if have >= size:
            return True
        pieces = [self.buffer[self.position :]] if have else []
        while have < size:
            try:
                piece = self._file.read1(min(max(size - have, self._read_size), _TRUSTED_BYTES))
            except OSError as error:
                raise self.error(f"cannot read: {error.strerror}") from None
            if not piece:
                break
            pieces.append(piece)
            have += len(piece)
            self._read_size = min(4 * self._read_size, _LARGEST_READ)
        self._base += self.position
        self.buffer, self.position = b"".join(pieces), 0
        return have >= size

    def require(self, size: int) -> None:
        """Have `size` unread bytes in the buffer, or raise."""
        if 0 <= size <= len(self.buffer) - self.position:
            return
        if not 0 <= size <= MAX_FIELD_BYTES:
            raise self.error(
                f"a size field asks for {size} bytes, so the file is damaged or past the 2 GiB limit"
            )
        if not self.fill(size):
            raise self.ends_early()

    def seek(self, offset: int) -> None:
        if not self._base <= offset <= self._base + len(self.buffer):
            self._file.seek(offset)
            self._base, self.buffer, self._read_size = offset, b"", _SMALLEST_READ
        self.position = offset - self._base

    def peek(self, size: int = 1) -> bytes:
        """The next bytes, left unread; fewer at the end of the stream."""
        if self.position + size > len(self.buffer):
            self.fill(size)
        return self.buffer[self.position : self.position + size]

    def accept_bytes(self, data: bytes) -> bool:
        """Read the next bytes only if they are these."""
        if self.position + len(data) > len(self.buffer):
            self.fill(len(data))
        if self.buffer.startswith(data, self.position):
            self.position += len(data)
            return True
        return False

    def raw(self, size: int) -> bytes:
        self.require(size)
        self.position += size
        return self.buffer[self.position - size : self.position]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        self.require(layout.size)
        values = layout.unpack_from(self.buffer, self.position)
        self.position += layout.size
        return values

    def array(self, dtype: DTypeLike, count: int) -> np.ndarray:
        """`count` packed values, as a writable array."""
        size, have = count * np.dtype(dtype).itemsize, len(self.buffer) - self.position
        if not have + _LARGEST_READ // 4 < size <= _TRUSTED_BYTES:
            self.require(size)
            self.position += size
            return np.frombuffer(self.buffer, np.uint8, size, self.position - size).copy().view(dtype)
        data = np.empty(size, np.uint8)  # large: read straight into place
        data[:have] = np.frombuffer(self.buffer, np.uint8, have, self.position)
        have += self._file.readinto(data[have:])
        self._base, self.buffer, self.position = self.offset + have, b"", 0
        self._read_size = _SMALLEST_READ
        if have < size:
            raise self.ends_early()
        return data.view(dtype)

    def until(self, delimiter: bytes) -> tuple[bytes, bool]:
        """The bytes before a one-byte delimiter, which is consumed, and whether it was found."""
        pieces, size = [], 0
        while self.fill(1):
            end = self.buffer.find(delimiter, self.position)
            if end >= 0:
                pieces.append(self.buffer[self.position : end])
                self.position = end + 1
                return b"".join(pieces), True
            pieces.append(self.raw(len(self.buffer) - self.position))
            if (size := size + len(pieces[-1])) > MAX_FIELD_BYTES:
                raise self.error(f"found no {shown(delimiter)} in 2 GiB of text")
        return b"".join(pieces), False

    def skip_space(self) -> bool:
        """Pass over white space. False if nothing else is left."""
        while self.fill(1):
            if match := _NOT_SPACE.search(self.buffer, self.position):
                self.position = match.start()
                return True
            self.position = len(self.buffer)
        return False

    def skip_byte_order_mark(self) -> None:
        if self.peek(1) == _BYTE_ORDER_MARK[:1] and self.peek(3) == _BYTE_ORDER_MARK:
            self.position += 3

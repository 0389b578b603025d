"""Kaldi's stream format: the tokens, numbers, vectors and matrices that every Kaldi object is made of.

An object that starts with the bytes `\\0B` is binary; any other is text.

                   binary (little-endian)                     text
    token          its characters and a space                 the same
    number         its size in one byte, then its bytes       decimal and a space
    boolean        T or F                                     the same and a space
    int vector     byte 4, int32 count, int32 values          [ 1 2 3 ]
    vector         FV or DV, size, values                     [ 1.5 2 ]
    matrix         FM or DM, rows, columns, values; or CM*    [ one row to a line ]
"""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chain.io import compressed, plain
from chain.io.byte_reader import ByteReader, shown
from chain.io.compressed import CompressedMatrix
from chain.io.files import Name, describe, open_input, open_output

T = TypeVar("T")

MAX_TOKEN_BYTES = 1 << 16
MAX_DIMENSION = 1 << 28

_PLAIN_TOKEN, _CONTROL = re.compile(rb"([!-~]{1,1000}) "), re.compile(rb"[\0-\x1f]")
_INT32, _UINT32, _FLOAT32, _FLOAT64 = map(struct.Struct, ("<bi", "<bI", "<bf", "<bd"))


@functools.lru_cache(1024)
def _spelled(tokens: tuple[str, ...]) -> bytes:
    return "".join(f"{token} " for token in tokens).encode()


class Reader(ByteReader):
    """Reads the fields of Kaldi objects, in the mode that `binary` gives."""

    def begin_object(self) -> None:
        """Read the marker, if any, that says that the next object is binary."""
        self.binary = self.accept_bytes(b"\0B")
        if not self.binary and self.peek(1) == b"\0":
            raise self.error(
                f"starts with {shown(self.raw(2))}, which is neither Kaldi's binary form nor text"
            )

    # Tokens and numbers

    def _peek_word(self) -> bytes:
        if not self.skip_space():
            return b""
        reach = 64
        while True:
            ahead = self.buffer[self.position : self.position + reach]
            word = ahead.split(maxsplit=1)[0]
            if len(word) < len(ahead) or len(word) > MAX_TOKEN_BYTES or not self.fill(len(word) + 1):
                return word
            reach += len(word)

    def _word(self) -> bytes:
        word = self._peek_word()
        if len(word) > MAX_TOKEN_BYTES:
            raise self.error(f"expected a token, found {shown(word)}; is this the right kind of file?")
        self.position += len(word)
        if self.position < len(self.buffer):
            # One separator belongs to the word, but a line end in text is left for line-based objects.
            self.position += self.binary or self.buffer[self.position] not in b"\r\n"
        elif self.binary or not word:
            raise self.ends_early()
        return word

    def peek_token(self) -> str:
        """The next token, left unread; empty at the end of the stream."""
        return self._peek_word().decode(errors="replace")

    def token(self) -> str:
        if match := _PLAIN_TOKEN.match(self.buffer, self.position):
            self.position = match.end()
            return match[1].decode()
        word = self._word()
        try:
            return word.decode()
        except UnicodeDecodeError:
            raise self.error(f"expected a token in UTF-8, found {shown(word)}") from None

    def key(self) -> str:
        """The next key of an archive; empty at its end."""
        if match := _PLAIN_TOKEN.match(self.buffer, self.position):
            self.position = match.end()
            return match[1].decode()
        self.binary = False
        if not self.skip_space():
            return ""
        if _CONTROL.search(word := self._peek_word()):
            raise self.error(
                f"expected a key, found {shown(word)}; the archive is damaged or of another kind"
            )
        if not self.fill(len(word) + 1):
            raise self.ends_early()
        return self.token()

    def expect(self, *tokens: str) -> None:
        if self.buffer.startswith(spelled := _spelled(tokens), self.position):
            self.position += len(spelled)
            return
        for token in tokens:
            if (found := self._word()) != token.encode():
                if not self.fill(1) and token.encode().startswith(found):
                    raise self.ends_early()
                raise self.error(f"expected {token}, found {shown(found)}; is this the right kind of file?")

    def accept(self, token: str) -> bool:
        """Read the next token only if it is this one."""
        found = self._peek_word() == token.encode()
        if found:
            self._word()
        return found

    def line(self) -> str:
        """The rest of the line, without its end."""
        if not self.fill(1):
            raise self.ends_early()
        data = self.until(b"\n")[0].removesuffix(b"\r")
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise self.error(f"expected a line in UTF-8, found {shown(data)}") from None

    def numbers(self, words: Sequence[bytes], dtype: DTypeLike) -> np.ndarray:
        """Decimal words as an array of integers or floats."""
        parse = float if np.dtype(dtype).kind == "f" else int
        try:
            with np.errstate(over="ignore"):
                return np.array(list(map(parse, words)), dtype)
        except (ValueError, OverflowError):
            if len(words) > 1:  # find the word by halving
                self.numbers(words[: len(words) // 2], dtype)
                self.numbers(words[len(words) // 2 :], dtype)
            raise self.error(f"expected a number ({np.dtype(dtype)}), found {shown(words[0])}") from None

    def _number(self, layout: struct.Struct, size: int, dtype: str) -> Any:
        if not self.binary:
            return self.numbers([self._word()], dtype).item()
        found, value = self.unpack(layout)
        if found != size:
            raise self.error(f"expected a number ({dtype}), found the size byte {found}; the file is damaged")
        return value

    def int32(self) -> int:
        return self._number(_INT32, 4, "int32")

    def uint32(self) -> int:
        return self._number(_UINT32, -4, "uint32")

    def count(self, what: str, limit: int = MAX_DIMENSION) -> int:
        """An int32 that says how many of `what` follow."""
        value = self.int32()
        if not 0 <= value <= limit:
            raise self.error(f"the number of {what} is {value}, but must be from 0 to {limit}")
        return value

    def float64(self) -> float:
        if self.binary and self.peek(1) == b"\4":
            return self._number(_FLOAT32, 4, "float32")
        return self._number(_FLOAT64, 8, "float64")

    def float32(self) -> float:
        if self.binary and self.peek(1) == b"\4":
            return self.unpack(_FLOAT32)[1]
        with np.errstate(over="ignore"):
            return float(np.float32(self.float64()))

    def boolean(self) -> bool:
        if not self.binary:
            self.skip_space()
        if (letter := self.raw(1)) not in (b"T", b"F"):
            raise self.error(f"expected T or F, found {shown(letter)}")
        return letter == b"T"

    # Vectors and matrices

    def _bracketed(self) -> bytes:
        self.skip_space()
        if (opening := self.raw(1)) != b"[":
            raise self.error(f"expected '[', found {shown(opening + self.peek(20))}")
        text, closed = self.until(b"]")
        if not closed:
            raise self.ends_early()
        for ending in (b"\r", b"\n"):
            self.accept_bytes(ending)
        return text

    def int_vector(self) -> np.ndarray:
        """int32 [n]."""
        if self.binary:
            return self.array(np.int32, self.count("integers"))
        return self.numbers(self._bracketed().split(), np.int32)

    def int_pair_vector(self) -> np.ndarray:
        """int32 [n, 2]."""
        if self.binary:
            return self.array(np.int32, 2 * self.count("pairs")).reshape(-1, 2)
        values = self.numbers(self._bracketed().replace(b",", b" ").split(), np.int32)
        if len(values) % 2:
            raise self.error("expected pairs of integers such as 1,2")
        return values.reshape(-1, 2)

    def _plain(self, kind: str, axes: Sequence[str], dtype: DTypeLike) -> np.ndarray:
        token = self._word()
        if token not in (b"F" + kind[0].upper().encode(), b"D" + kind[0].upper().encode()):
            raise self.error(f"expected a {kind}, found {shown(token)}; is this the right kind of file?")
        header, size = token + b" ", 4 if token.startswith(b"F") else 8
        for axis in axes:
            length = self.count(axis)
            header, size = header + _INT32.pack(4, length), size * length
        with np.errstate(all="ignore"):
            return plain.decode(header, self.array(np.uint8, size)).astype(dtype, copy=False)

    def vector(self, dtype: DTypeLike = np.float32) -> np.ndarray:
        """[n], from either precision."""
        if self.binary:
            return self._plain("vector", ["elements"], dtype)
        return self.numbers(self._bracketed().split(), dtype)

    def matrix(self, dtype: DTypeLike = np.float32) -> np.ndarray:
        """[rows, cols], from either precision or any compressed form."""
        matrix = self.general_matrix(dtype)
        return matrix if isinstance(matrix, np.ndarray) else matrix.to_array().astype(dtype, copy=False)

    def general_matrix(self, dtype: DTypeLike = np.float32) -> np.ndarray | CompressedMatrix:
        """A matrix that stays compressed if it is stored so."""
        if not self.binary:
            rows = [row for line in re.split(rb"[\r\n;]", self._bracketed()) if (row := line.split())]
            if len({len(row) for row in rows}) > 1:
                raise self.error("the rows of a matrix differ in length")
            values = self.numbers([word for row in rows for word in row], dtype)
            return values.reshape(len(rows), len(rows[0]) if rows else 0)
        if (letter := self.peek(1)) == b"S":
            raise self.error("sparse matrices are not supported; store this one as a plain matrix")
        if letter != b"C":
            return self._plain("matrix", ["rows", "columns"], dtype)
        if (format := self.token()) not in compressed.FORMATS:
            raise self.error(f"expected a matrix, found {shown(format)}")
        self.require(compressed.HEADER.size)
        rows, cols = compressed.HEADER.unpack_from(self.buffer, self.position)[2:]
        if not (0 <= rows <= MAX_DIMENSION and 0 <= cols <= MAX_DIMENSION):
            raise self.error(
                f"a compressed matrix claims {rows} rows and {cols} columns; the file is damaged"
            )
        matrix = CompressedMatrix(
            format, self.raw(compressed.HEADER.size + compressed.code_bytes(format, rows, cols))
        )
        if cols == 0 and self.peek(4) == bytes(4):  # Kaldi pads an empty matrix
            self.position += 4
        return matrix


class Writer:
    """Writes what `Reader` reads, with Kaldi's bytes. Text has `precision` significant digits."""

    def __init__(self, file: BinaryIO, binary: bool = True, precision: int = 7) -> None:
        self.file, self.binary, self.precision = file, binary, precision
        self.raw: Callable[[Any], object] = file.write

    def begin_object(self) -> None:
        if self.binary:
            self.raw(b"\0B")

    def text(self, text: str) -> None:
        """Exactly these characters, in either mode."""
        self.raw(text.encode())

    def token(self, *tokens: str) -> None:
        self.raw(_spelled(tokens))

    def newline(self) -> None:
        """End the line in text mode; nothing in binary mode."""
        if not self.binary:
            self.raw(b"\n")

    def int32(self, value: int) -> None:
        self.raw(_INT32.pack(4, value) if self.binary else b"%d " % value)

    def uint32(self, value: int) -> None:
        self.raw(_UINT32.pack(-4, value) if self.binary else b"%d " % value)

    def float32(self, value: float) -> None:
        value = float(np.float32(value))
        self.raw(_FLOAT32.pack(4, value) if self.binary else self._decimals([value]))

    def float64(self, value: float) -> None:
        self.raw(_FLOAT64.pack(8, value) if self.binary else self._decimals([value]))

    def boolean(self, value: bool) -> None:
        self.text(("T" if value else "F") + ("" if self.binary else " "))

    def int_vector(self, values: ArrayLike) -> None:
        self._integers(np.asarray(values, np.int32), b"%d ")

    def int_pair_vector(self, pairs: ArrayLike) -> None:
        self._integers(np.asarray(pairs, np.int32), b"%d,%d ")

    def _integers(self, values: np.ndarray, pattern: bytes) -> None:
        if self.binary:
            self.raw(_INT32.pack(4, len(values)) + values.tobytes())
        else:
            self.raw(b"[ " + pattern * len(values) % tuple(values.ravel().tolist()) + b"]\n")

    def _decimals(self, values: list[float]) -> bytes:
        return b"%%.%dg " % self.precision * len(values) % tuple(values)

    def vector(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> None:
        vector = np.asarray(values, dtype)
        if self.binary:
            plain.encode(vector, self.raw)
        else:
            self.raw(b" [ " + self._decimals(vector.tolist()) + b"]\n")

    def matrix(self, values: ArrayLike | CompressedMatrix, dtype: DTypeLike = np.float32) -> None:
        """A plain or compressed matrix. Text is never compressed."""
        if isinstance(values, CompressedMatrix):
            if self.binary:
                self.token(values.format)
                self.raw(values.data)
                return
            values = values.to_array()
        matrix = np.asarray(values, dtype)
        if matrix.size == 0:  # Kaldi's only empty matrix is 0 by 0
            matrix = matrix.reshape(0, 0)
        if self.binary:
            plain.encode(matrix, self.raw)
            return
        self.raw(b" [" if matrix.size else b" [ ")
        for row in matrix:
            self.raw(b"\n  " + self._decimals(row.tolist()))
        self.raw(b"]\n")


def read_object(name: Name, read: Callable[[Reader], T]) -> T:
    """Read the one object, binary or text, that a file or pipe holds."""
    with open_input(name) as file:
        reader = Reader(file, describe(name))
        reader.skip_byte_order_mark()
        reader.begin_object()
        return read(reader)


def write_object(name: Name, write: Callable[[Writer], object], binary: bool = True) -> None:
    with open_output(name) as file:
        writer = Writer(file, binary)
        writer.begin_object()
        write(writer)


def to_bytes(write: Callable[[Writer], object], binary: bool = True) -> bytes:
    """What `write` writes, without the binary marker."""
    pieces: list[bytes] = []  # joined once; a growing buffer would copy a large matrix twice
    file: Any = SimpleNamespace(write=pieces.append)
    write(Writer(file, binary))
    return b"".join(pieces)

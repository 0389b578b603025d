"""How Kaldi's common kinds of object are stored in tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from chain.io.fst import Fst
from chain.io.stream import Reader, Writer
from chain.io.table import Holder
from chain.io.text import split_fields

T = TypeVar("T")

_SIZED_INT = np.dtype([("size", "i1"), ("value", "<i4")])


def _read_integers(reader: Reader, shape: tuple[int, ...]) -> np.ndarray:
    """In a table, each binary integer has its own size byte, and text has a line with no brackets."""
    width = int(np.prod(shape))
    if reader.binary:
        records = reader.array(_SIZED_INT, width * reader.count("integers"))
        if (records["size"] != 4).any():
            raise reader.error("expected 4-byte integers; is this the right kind of table?")
        return records["value"].astype(np.int32).reshape(-1, *shape)
    line = reader.until(b"\n")[0]
    groups = [group.split() for group in line.split(b";")] if shape and line.strip() else [line.split()]
    if shape and line.strip() and any(len(group) != width for group in groups):
        raise reader.error("expected pairs of integers, such as '1 2 ; 3 4'")
    return reader.numbers([word for group in groups for word in group], np.int32).reshape(-1, *shape)


def _write_integers(values: np.ndarray, writer: Writer) -> None:
    values = np.asarray(values, np.int32)
    if writer.binary:
        records = np.empty(values.size, _SIZED_INT)
        records["size"], records["value"] = 4, values.ravel()
        writer.int32(len(values))
        writer.raw(records.tobytes())
    else:
        pattern = b"; ".join([b"%d %d "] * len(values)) if values.ndim == 2 else b"%d " * len(values)
        writer.raw(pattern % tuple(values.ravel().tolist()) + b"\n")


def _scalar(read: Callable[[Reader], T], write: Callable[[Writer, T], None], dtype: type) -> Holder[T]:
    def read_value(reader: Reader) -> T:
        if reader.binary:
            return read(reader)
        if len(words := reader.until(b"\n")[0].split()) != 1:
            raise reader.error(f"expected one number, found {len(words)} fields")
        return reader.numbers(words, dtype).item()

    def write_value(value: T, writer: Writer) -> None:
        write(writer, value)
        writer.newline()

    return Holder(read_value, write_value)


def _read_tokens(reader: Reader) -> list[str]:
    return split_fields(reader.line()) if reader.fill(1) else []


def _write_tokens(tokens: Sequence[str], writer: Writer) -> None:
    writer.text("".join(f"{token} " for token in tokens) + "\n")


def _read_token(reader: Reader) -> str:
    if len(tokens := _read_tokens(reader)) != 1:
        raise reader.error(f"expected one word after the key, found {len(tokens)}")
    return tokens[0]


# Matrices are written compressed if they are a CompressedMatrix. GENERAL_MATRIX also reads them so.
MATRIX = Holder(Reader.matrix, lambda value, writer: writer.matrix(value))
GENERAL_MATRIX = Holder(Reader.general_matrix, lambda value, writer: writer.matrix(value))
DOUBLE_MATRIX = Holder(
    partial(Reader.matrix, dtype=np.float64), lambda value, writer: writer.matrix(value, np.float64)
)
VECTOR = Holder(Reader.vector, lambda value, writer: writer.vector(value))
INT = _scalar(Reader.int32, Writer.int32, np.int32)
FLOAT = _scalar(Reader.float32, Writer.float32, np.float32)
INT_VECTOR = Holder(partial(_read_integers, shape=()), _write_integers)
INT_PAIR_VECTOR = Holder(partial(_read_integers, shape=(2,)), _write_integers)
TOKEN = Holder(_read_token, lambda value, writer: writer.text(f"{value}\n"), marked=False)
TOKENS: Holder[Sequence[str]] = Holder(_read_tokens, _write_tokens, marked=False)
FST = Holder(Fst.read, Fst.write, marked=False)

"""What all components share, and the table that drives their reading and writing.

In a model file a component is `<Type> <Field> value ... </Type>`. Each class lists its fields once, in
Kaldi's order, as `FORMAT`; fields that only older versions wrote are listed too, and are never written.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from chain.errors import ChainError
from chain.io.stream import Reader, Writer
from chain.nnet.config_line import ConfigLine

C = TypeVar("C", bound="Component")


class Codec(NamedTuple):
    read: Callable[[Reader], Any]
    write: Callable[[Writer, Any], None]


INT = Codec(Reader.int32, Writer.int32)
FLOAT = Codec(Reader.float32, Writer.float32)
DOUBLE = Codec(Reader.float64, Writer.float64)
BOOL = Codec(Reader.boolean, Writer.boolean)
FLAG = Codec(lambda reader: True, lambda writer, value: None)
INTS = Codec(lambda reader: tuple(reader.int_vector().tolist()), Writer.int_vector)
VECTOR = Codec(lambda reader: np.require(reader.vector(), requirements=["C", "W"]), Writer.vector)
MATRIX = Codec(lambda reader: np.require(reader.matrix(), requirements=["C", "W"]), Writer.matrix)


class Field(NamedTuple):
    """`token`, then one value for each attribute in `names`.

    Names are separated by spaces; `a=b` is one value that sets both, and `_` is a value to discard.
    `written`: "required" must be in every file; "always" may be missing from an older one; "changed" is left
    out while it has its default; "never" is an older form. A function decides from the component.
    """

    token: str
    codec: Codec
    names: str
    written: Literal["required", "always", "changed", "never"] | Callable[[Any], bool] = "required"


class Initializer(NamedTuple):
    """Where the parameters of a component described by a config line come from."""

    rng: np.random.Generator
    read_matrix: Callable[[str], np.ndarray]
    read_vector: Callable[[str], np.ndarray]


@dataclass(kw_only=True, eq=False)
class Component:
    FORMAT: ClassVar[tuple[Field, ...]]

    def __post_init__(self) -> None:
        """Fill in derived defaults, and raise ChainError if the attributes do not fit together."""

    @property
    def input_dim(self) -> int:
        """Columns of one input frame."""
        raise NotImplementedError

    @property
    def output_dim(self) -> int:
        raise NotImplementedError

    @property
    def input_offsets(self) -> tuple[int, ...]:
        """Output frame t reads the input frames t + offset."""
        return (0,)

    @classmethod
    def from_config(cls: type[C], line: ConfigLine, initializer: Initializer) -> C:
        """A new component from the values of a `component` line, with Kaldi's defaults."""
        raise NotImplementedError

    def copy(self: C) -> C:
        return copy.deepcopy(self)

    def set_to_average(self: C, components: Sequence[C], shares: np.ndarray) -> None:
        """Take the mean of the parameters of `components`, and pool their statistics. `shares` sum to 1."""

    @classmethod
    def read(cls: type[C], reader: Reader) -> C:
        """Read what follows the opening `<Type>`."""
        fields = {field.token: field for field in cls.FORMAT}
        values: dict[str, Any] = {}
        # Some early files close with the opening token.
        while (token := reader.token()) not in (f"</{cls.__name__}>", f"<{cls.__name__}>"):
            if token not in fields:
                raise reader.error(f"unexpected {token[:40]} in a {cls.__name__}")
            field = fields.pop(token)
            for names in field.names.split():
                values.update(dict.fromkeys(names.split("="), field.codec.read(reader)))
        if missing := [token for token, field in fields.items() if field.written == "required"]:
            raise reader.error(f"a {cls.__name__} without {missing[0]}")
        values.pop("_", None)
        try:
            return cls(**values)
        except ChainError as error:
            raise reader.error(str(error)) from None

    def write(self, writer: Writer) -> None:
        writer.token(f"<{type(self).__name__}>")
        for field in filter(self._is_written, self.FORMAT):
            writer.token(field.token)
            for names in field.names.split():
                field.codec.write(writer, getattr(self, names.partition("=")[0], None))
        writer.token(f"</{type(self).__name__}>")

    def _is_written(self, field: Field) -> bool:
        if callable(field.written):
            return field.written(self)
        if field.written == "changed":
            default = next(item.default for item in dataclasses.fields(self) if item.name == field.names)
            return bool(getattr(self, field.names) != default)
        return field.written != "never"


@dataclass(kw_only=True, eq=False)
class SameDimComponent(Component):
    """A component whose output is as wide as its input."""

    dim: int = 0

    def __post_init__(self) -> None:
        check(self.dim > 0, f"the dimension is {self.dim}; it must be positive")

    @property
    def input_dim(self) -> int:
        return self.dim

    @property
    def output_dim(self) -> int:
        return self.dim


@dataclass(kw_only=True, eq=False)
class BlockComponent(SameDimComponent):
    """Treats a row of `dim` columns as dim / block_dim rows of `block_dim` (by default `dim`)."""

    block_dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.block_dim = self.block_dim or self.dim
        divides = self.block_dim > 0 and self.dim % self.block_dim == 0
        check(divides, f"block-dim {self.block_dim} does not divide the dimension {self.dim}")


def check(condition: object, message: str) -> None:
    if not condition:
        raise ChainError(message)


def empty_vector() -> np.ndarray:
    return np.zeros(0, np.float32)


def weighted_mean(vectors: Sequence[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """The float64 mean of the vectors that have data; the first vector if none has."""
    used = [
        (vector, count) for vector, count in zip(vectors, counts, strict=True) if vector.size and count > 0
    ]
    if not used:
        return vectors[0].astype(np.float64)
    return np.average([vector for vector, _ in used], axis=0, weights=np.array([count for _, count in used]))

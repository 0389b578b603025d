"""Descriptors: the expressions that say what a node reads.

    Append(a, b, ...)        side by side                Offset(a, k)            a at t + k
    Sum(a, b, ...)           added                       Round(a, m)             a at m * floor(t / m)
    Scale(s, a)              s times a                   ReplaceIndex(a, t, k)   a at time k
    Const(v, dim)            dim columns of v

All of them are linear and commute with Append, so every expression has a normal form, which is the only one
that we keep and the one that Kaldi writes: appended parts, each a constant plus a sum of terms

    scale * node[times(t)],    times = a chain of Offset, Round and ReplaceIndex.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from chain.errors import ChainError
from chain.nnet.config_line import identifier, integer, positive, real

T = TypeVar("T")

MAX_DEPTH = 100
MAX_TIME = 10_000


@dataclass(frozen=True)
class TimeMap:
    kind: Literal["Offset", "Round", "ReplaceIndex"]
    value: int

    def __call__(self, t: np.ndarray) -> np.ndarray:
        if self.kind == "Offset":
            return t + self.value
        if self.kind == "Round":
            return t - t % self.value
        return np.full_like(t, self.value)


@dataclass(frozen=True)
class Term:
    """`scale * node[times(t)]`; `maps` apply to t in order, the outermost expression first."""

    node: str
    scale: float = 1.0
    maps: tuple[TimeMap, ...] = ()

    def times(self, t: np.ndarray) -> np.ndarray:
        """The frame of `node` that each frame in `t` reads."""
        for time_map in self.maps:
            t = time_map(t)
        return t

    def inside(self, outer: TimeMap) -> Term:
        """This term wrapped in `outer`. Adjacent offsets are joined and a zero offset vanishes."""
        maps = self.maps
        if outer.kind == "Offset" and maps and maps[0].kind == "Offset":
            outer, maps = TimeMap("Offset", outer.value + maps[0].value), maps[1:]
        return replace(self, maps=maps if outer == TimeMap("Offset", 0) else (outer, *maps))

    def __str__(self) -> str:
        text = self.node if self.scale == 1 else f"Scale({self.scale:g}, {self.node})"
        for time_map in reversed(self.maps):
            index = "t, " if time_map.kind == "ReplaceIndex" else ""
            text = f"{time_map.kind}({text}, {index}{time_map.value})"
        return text


@dataclass(frozen=True)
class Part:
    """The sum of `terms`, plus `constant` in every column. `constant_dim` is 0 if there is no Const."""

    terms: tuple[Term, ...]
    constant: float = 0.0
    constant_dim: int = 0

    def dim(self, node_dim: Callable[[str], int]) -> int:
        dims = {node_dim(term.node) for term in self.terms} | ({self.constant_dim} - {0})
        if len(dims) != 1:
            raise ChainError(f"{self} adds dimensions {sorted(dims)}; they must be equal")
        return dims.pop()

    def __add__(self, other: Part) -> Part:
        if len({self.constant_dim, other.constant_dim} - {0}) > 1:
            raise ChainError("Sum() adds constants of different dimensions")
        dim = self.constant_dim or other.constant_dim
        return Part(self.terms + other.terms, self.constant + other.constant, dim)

    def __str__(self) -> str:
        items = [str(term) for term in self.terms]
        if self.constant_dim:
            items.append(f"Const({self.constant:g}, {self.constant_dim})")
        return "".join(f"Sum({item}, " for item in items[:-1]) + items[-1] + ")" * (len(items) - 1)


@dataclass(frozen=True)
class Descriptor:
    _parts: tuple[Part, ...]

    @classmethod
    def parse(cls, text: str, resolve: Callable[[str], Descriptor] | None = None) -> Descriptor:
        """`resolve` gives the meaning of a bare word; by default it is the node of that name."""
        parser = _Parser(text, resolve or _node)
        descriptor = cls(parser.expression(depth=0))
        parser.expect("")
        return descriptor

    @classmethod
    def of(cls, node: str) -> Descriptor:
        return cls((Part((Term(node),)),))

    def parts(self) -> tuple[Part, ...]:
        """The appended parts, left to right."""
        return self._parts

    def terms(self) -> Iterator[Term]:
        return (term for part in self._parts for term in part.terms)

    def dim(self, node_dim: Callable[[str], int]) -> int:
        return sum(part.dim(node_dim) for part in self._parts)

    def __str__(self) -> str:
        text = ", ".join(map(str, self._parts))
        return text if len(self._parts) == 1 else f"Append({text})"


def _node(word: str) -> Descriptor:
    try:
        return Descriptor.of(identifier(word))
    except ValueError:
        raise ChainError(f"expected a node's name in a descriptor, found '{word[:40]}'") from None


_Parts = tuple[Part, ...]


class _Parser:
    def __init__(self, text: str, resolve: Callable[[str], Descriptor]) -> None:
        self._text = text if len(text) < 100 else text[:100] + "..."
        self._tokens = re.findall(r"[(),]|[^\s(),]+", text)[::-1]
        self._resolve = resolve

    def expression(self, depth: int) -> _Parts:
        if depth > MAX_DEPTH:
            raise self._error(f"nested more than {MAX_DEPTH} deep")
        word = self._next()
        if not self._accept("("):
            return self._resolve(word).parts()
        parts = self._function(word, depth + 1)
        self.expect(")")
        return parts

    def expect(self, token: str) -> None:
        if (found := self._next()) != token:
            raise self._error(f"expected '{token or 'the end'}', found '{found[:40] or 'the end'}'")

    def _function(self, name: str, depth: int) -> _Parts:
        if name == "Append":
            return tuple(part for parts in self._arguments(depth) for part in parts)
        if name == "Sum":
            arguments = self._arguments(depth)
            if len({len(parts) for parts in arguments}) != 1:
                raise self._error("the arguments of Sum() append different numbers of parts")
            if any(
                sum(len(part.terms) for part in parts) > MAX_DEPTH for parts in zip(*arguments, strict=True)
            ):
                raise self._error(f"a sum of more than {MAX_DEPTH} terms")
            return tuple(sum(parts, Part(())) for parts in zip(*arguments, strict=True))
        if name in ("Scale", "Const"):
            value = self._value(real)
            self.expect(",")
            if name == "Const":
                return (Part((), value, self._value(positive)),)
            return tuple(_scaled(part, value) for part in self.expression(depth))
        if name in ("Offset", "Round", "ReplaceIndex"):
            parts = self.expression(depth)
            time_map = self._time_map(name)
            return tuple(replace(p, terms=tuple(term.inside(time_map) for term in p.terms)) for p in parts)
        if name in ("IfDefined", "Failover"):
            raise self._error(f"{name}() belongs to recurrent networks, which are not supported")
        raise self._error(f"{name[:40]}() is not supported")

    def _time_map(self, name: str) -> TimeMap:
        self.expect(",")
        if name == "ReplaceIndex":
            self.expect("t")
            self.expect(",")
        value = self._value(positive if name == "Round" else integer)
        if abs(value) > MAX_TIME:
            raise self._error(f"{name}() reaches further than {MAX_TIME} frames")
        if name == "Offset" and self._accept(",") and self._value(integer) != 0:
            raise self._error("offsets of the x index are not supported")
        return TimeMap(name, value)  # type: ignore[arg-type]

    def _arguments(self, depth: int) -> list[_Parts]:
        arguments = [self.expression(depth)]
        while self._accept(","):
            arguments.append(self.expression(depth))
        return arguments

    def _value(self, parse: Callable[[str], T]) -> T:
        token = self._next()
        try:
            return parse(token)
        except ValueError:
            raise self._error(f"expected {parse.__doc__}, found '{token[:40]}'") from None

    def _accept(self, token: str) -> bool:
        if self._tokens[-1:] != [token]:
            return False
        self._tokens.pop()
        return True

    def _next(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _error(self, message: str) -> ChainError:
        return ChainError(f"descriptor {self._text}: {message}")


def _scaled(part: Part, scale: float) -> Part:
    terms = tuple(replace(term, scale=scale * term.scale) for term in part.terms)
    return replace(part, terms=terms, constant=scale * part.constant)

"""One line of an nnet3 config or an xconfig: a first word, then `key=value` pairs.

A value runs up to the next `key=`, so descriptors may hold spaces, or it is quoted:

    component-node name=tdnn1 component=tdnn1 input=Append(Offset(input, -1), input)
    affine-layer name=a dim=8 ng-affine-options="rank-in=4 rank-out=4"
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from chain.errors import ChainError

T = TypeVar("T")

_KEY = re.compile(r"([\w.-]+)=")
_NEXT_KEY = re.compile(r"\s[\w.-]+=")
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^\W\d][\w.-]*")


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` in front of the message of a ChainError raised inside."""
    try:
        yield
    except ChainError as error:
        raise type(error)(f"{where}: {error}") from None


def integer(text: str) -> int:
    """a 32-bit integer"""
    value = int(text)
    if abs(value) >= 2**31:
        raise ValueError(text)
    return value


def positive(text: str) -> int:
    """a positive integer, at most 262144"""
    value = integer(text)
    if not 0 < value <= 2**18:
        raise ValueError(text)
    return value


def integers(text: str) -> tuple[int, ...]:
    """integers separated by commas"""
    return tuple(integer(item) for item in text.split(","))


def real(text: str) -> float:
    """a number"""
    value = float(text)
    if math.isnan(value) or abs(value) > 3e38:
        raise ValueError(text)
    return value


def boolean(text: str) -> bool:
    """true or false"""
    return ("false", "true", "f", "t").index(text.lower()) % 2 == 1


def identifier(text: str) -> str:
    """a name that starts with a letter and holds only letters, digits, '_', '-' and '.'"""
    if not _NAME.fullmatch(text):
        raise ValueError(text)
    return text


class ConfigLine:
    """A parsed line. Each value is taken once, and `finish` refuses those that nobody took.

    A `parse` argument is one of the functions above; its docstring tells the user what was expected.
    """

    def __init__(self, text: str, *, last_wins: bool = False) -> None:
        """As in Kaldi, a repeated key has its first value in an nnet3 config but its last in an xconfig."""
        self.kind, rest = (*text.split(maxsplit=1), "")[:2]
        pairs = list(_pairs(rest.rstrip()))
        self.values = dict(pairs if last_wins else reversed(pairs))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def require(self, key: str, parse: Callable[[str], T]) -> T:
        if key not in self.values:
            raise ChainError(f"{key}=... is missing; add it")
        text = self.values.pop(key)
        try:
            return parse(text)
        except ValueError:
            raise ChainError(f"{key}={text[:80]} should be {parse.__doc__}") from None

    def get(self, key: str, parse: Callable[[str], T], default: T) -> T:
        return self.require(key, parse) if key in self.values else default

    def given(self, **parsers: Callable[[str], Any]) -> dict[str, Any]:
        """The values that the line has among `parsers`, whose names are keys with `_` for `-`."""
        keys = {name: name.replace("_", "-") for name in parsers}
        return {name: self.require(key, parsers[name]) for name, key in keys.items() if key in self.values}

    def finish(self) -> None:
        if self.values:
            raise ChainError(f"unknown option {', '.join(self.values)}; correct or remove it")


def config_lines(text: str) -> Iterator[tuple[int, str]]:
    """(line number, content) of the lines that hold more than a comment."""
    for number, line in enumerate(text.splitlines(), 1):
        if content := line.partition("#")[0].strip():
            yield number, content


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(text):
        key = _KEY.match(text, position)
        if key is None:
            raise ChainError(f"expected key=value, found '{text[position : position + 40]}'")
        start = key.end()
        if text.startswith(("'", '"'), start):
            end = text.find(text[start], start + 1) + 1
            if end == 0:
                raise ChainError(f"the quote after {key[0]} is never closed")
            yield key[1], text[start + 1 : end - 1]
        else:
            following = _NEXT_KEY.search(text, start)
            end = following.start() if following else len(text)
            yield key[1], text[start:end].strip()
        position = _SPACE.match(text, end).end()  # type: ignore[union-attr]

"""Dataclasses from JSON objects, with every value checked against its field's type."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_LARGEST = 1e100  # beyond any measurement, and far enough from the end of floats to compute with

_type_hints = functools.cache(typing.get_type_hints)


def from_json(kind: type[T], value: Any) -> T:
    """`value`, as `json.loads` gave it, as a `kind`; else ValueError. Keys that are no field are passed over.

    A missing key is null, which suits only a field that may be None. Integers are counts, so never negative.
    """
    return typing.cast(T, _convert(kind, value))


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        return kind(**{name: _convert(hint, value.get(name)) for name, hint in _type_hints(kind).items()})
    if origin is Mapping and isinstance(value, dict):
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item) for item in value]
    if any(_is_a(choice, value) for choice in (arguments if origin is types.UnionType else [kind])):
        return value
    raise ValueError(f"expected {kind}")


def _is_a(kind: Any, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and abs(value) < _LARGEST
    return type(value) is kind and (kind is not int or 0 <= value < _LARGEST)

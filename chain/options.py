"""Kaldi-style options, declared as dataclass fields.

    @dataclass(frozen=True)
    class SearchOptions:
        beam: float = option(15.0, "Decoding beam", above=0)

gives `--beam=13`. A field may be a bool, int, float, str, Path or Literal of strings, or one of those or
None. A field made by `group` holds another options class, whose options join the same flat list.
"""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from chain.errors import OptionError

T = TypeVar("T")
UseGpu = Literal["yes", "no", "optional", "wait"]

_BOOLEANS = {"true": True, "t": True, "1": True, "": True, "false": False, "f": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_SYNONYMS = {"true": "yes", "false": "no"}
_QUOTED_OPTION = re.compile(r"""(--[^=#]*=)\s*(['"])(.*?)\2\s*(#.*)?""")


def option(
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> T:
    """Declare an option. The bounds apply to values parsed from text; `above` is exclusive."""
    bounds = {"at least": minimum, "above": above, "at most": maximum}
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds})


def group(default: T, *, prefix: str = "") -> T:
    """Declare nested options with the defaults of `default`. `prefix` goes before each of their names."""
    return dataclasses.field(default_factory=lambda: default, metadata={"prefix": prefix})


@dataclasses.dataclass(frozen=True)
class Option:
    """One entry of an options object's flat list."""

    name: str
    kind: Any
    value: Any
    help: str
    bounds: Mapping[str, float | None]

    def parse(self, text: str) -> Any:
        value = self._convert(text)
        for relation, bound in self.bounds.items():
            if bound is None:
                continue
            if not {"at least": value >= bound, "above": value > bound, "at most": value <= bound}[relation]:
                raise OptionError(f"--{self.name}={text}: the value must be {relation} {bound:g}")
        return value

    def _convert(self, text: str) -> Any:
        if not text and self.kind not in (bool, str):
            raise OptionError(f"--{self.name} needs a value; write --{self.name}=VALUE, with no space")
        if typing.get_origin(self.kind) is Literal:
            choices = typing.get_args(self.kind)
            for choice in choices:
                if choice.lower() in (text.lower(), _SYNONYMS.get(text.lower())):
                    return choice
            raise OptionError(f"--{self.name}={text}: choose one of {', '.join(choices)}")
        try:
            value = _BOOLEANS[text.lower()] if self.kind is bool else self.kind(text)
            if self.kind is float and math.isnan(value):
                raise ValueError(text)
        except (KeyError, ValueError):
            raise OptionError(f"--{self.name}={text}: expected {_EXPECTED[self.kind]}") from None
        return value


def list_options(opts: Any, prefix: str = "") -> Iterator[Option]:
    """The options of `opts` and of its groups, with their current values."""
    hints = typing.get_type_hints(type(opts))
    for field in dataclasses.fields(opts):
        if "prefix" in field.metadata:
            yield from list_options(getattr(opts, field.name), prefix + field.metadata["prefix"])
        elif "help" in field.metadata:
            yield _describe(opts, field, hints[field.name], prefix)


def with_options(opts: T, values: Mapping[str, str], prefix: str = "") -> T:
    """A copy of `opts` that takes those of `values` (option name to text) which it declares."""
    instance: Any = opts
    hints = typing.get_type_hints(type(opts))
    changes = {}
    for field in dataclasses.fields(instance):
        if "prefix" in field.metadata:
            nested = getattr(opts, field.name)
            changes[field.name] = with_options(nested, values, prefix + field.metadata["prefix"])
        elif "help" in field.metadata:
            entry = _describe(opts, field, hints[field.name], prefix)
            if entry.name in values:
                changes[field.name] = entry.parse(values[entry.name])
    return dataclasses.replace(instance, **changes)


def with_keywords(opts: T, keywords: Mapping[str, object], function: str) -> T:
    """`with_options` for the keywords of the function that chain-`function` calls. None leaves a default."""
    values = {name.replace("_", "-"): format_value(v) for name, v in keywords.items() if v is not None}
    if unknown := values.keys() - {entry.name for entry in list_options(opts)}:
        name = min(unknown).replace("-", "_")
        raise OptionError(f"{name} is not an option of {function}; see chain-{function} --help")
    return with_options(opts, values)


def parse_path(text: str, role: str) -> Path:
    """Path("") would be the current folder. Errors call the name `role`."""
    if not text:
        raise OptionError(f"{role} is an empty name; name a file or folder, or . for the current one")
    return Path(text)


def format_value(value: object) -> str:
    """An option's value as it is typed."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def split_option(word: str) -> tuple[str, str]:
    """`--some_name=value` as ("some-name", "value"). A bare `--name` has the empty value."""
    name, _, value = word.removeprefix("--").partition("=")
    return name.strip().lower().replace("_", "-"), value.strip()


def read_config(path: Path) -> dict[str, str]:
    """The options of a Kaldi config file: one `--name=value` a line.

    As in a shell, a value may be quoted, and a `#` that begins a word begins a comment.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise OptionError(f"{path}: not UTF-8 text; save the config file as UTF-8") from None
    values = {}
    for number, line in enumerate(lines, start=1):
        quoted = _QUOTED_OPTION.fullmatch(line.strip())
        word = quoted[1] + quoted[3] if quoted else re.split(r"(?:^|\s)#", line)[0].strip()
        if not word:
            continue
        if not word.startswith("--"):
            raise OptionError(f"{path}:{number}: expected --name=value, found {word[:60]!r}")
        name, value = split_option(word)
        values[name] = value
    return values


def _describe(opts: Any, field: dataclasses.Field, hint: Any, prefix: str) -> Option:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (hint,) = (kind for kind in typing.get_args(hint) if kind is not types.NoneType)
    name = prefix + field.name.replace("_", "-")
    return Option(name, hint, getattr(opts, field.name), field.metadata["help"], field.metadata["bounds"])

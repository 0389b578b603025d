"""Table specifiers, such as `ark,s,cs:gunzip -c a.gz |` and `ark,scp:a.ark,a.scp`, and ranges in scripts."""

import re
from dataclasses import dataclass

from chain.errors import DataError, OptionError

_READ_OPTIONS = {"b", "t", "o", "no", "p", "np", "s", "ns", "cs", "ncs", "bg"}
_WRITE_OPTIONS = {"b", "t", "f", "nf", "p"}
_SPAN = r"(?:[0-9]{1,10}:[0-9]{1,10}|:)"
_RANGE = re.compile(rf"(.+)\[({_SPAN}(?:,{_SPAN})?)\]", re.DOTALL)
_SPARE_ROWS = 3  # segment times are rounded, so Kaldi lets a range of rows end up to this many rows late


@dataclass(frozen=True)
class ReadSpecifier:
    """`may_forget`: the caller promises (`o`, `cs`) not to come back to a key after moving on."""

    name: str
    is_script: bool
    permissive: bool
    may_forget: bool
    background: bool

    @classmethod
    def parse(cls, text: str) -> "ReadSpecifier":
        kinds, options, name = _split(text, _READ_OPTIONS)
        if len(kinds) != 1:
            raise OptionError(f"{text}: a table is read from either ark:FILE or scp:FILE")
        may_forget = _last(options, "o", "no") or _last(options, "cs", "ncs")
        return cls(name, kinds == ["scp"], _last(options, "p", "np"), may_forget, "bg" in options)


@dataclass(frozen=True)
class WriteSpecifier:
    """With no archive, `script` is read: it says where each key's object goes."""

    archive: str | None
    script: str | None
    binary: bool
    flush: bool
    permissive: bool

    @classmethod
    def parse(cls, text: str) -> "WriteSpecifier":
        kinds, options, rest = _split(text, _WRITE_OPTIONS)
        names = rest.split(",", len(kinds) - 1)
        if kinds not in (["ark"], ["scp"], ["ark", "scp"]) or len(names) != len(kinds):
            raise OptionError(f"{text}: a table is written to ark:FILE, scp:FILE or ark,scp:ARCHIVE,SCRIPT")
        files = dict(zip(kinds, names, strict=True))
        binary = not _last(options, "t", "b")
        return cls(files.get("ark"), files.get("scp"), binary, _last(options, "f", "nf"), "p" in options)


def split_range(entry: str) -> tuple[str, str | None]:
    """`a.ark:12[0:9,3:5]` as ("a.ark:12", "0:9,3:5")."""
    match = _RANGE.fullmatch(entry) if entry.endswith("]") else None
    return (match[1], match[2]) if match else (entry, None)


def range_slices(spans: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The slices that a range picks from an array. Both ends of a span are included."""
    slices = []
    for axis, span in enumerate(spans.split(",")):
        size = shape[axis] if axis < len(shape) else 0
        first, last = (0, size - 1) if span == ":" else map(int, span.split(":"))
        if first > min(last, size - 1) or last >= size + (_SPARE_ROWS if axis == 0 else 0):
            raise DataError(f"the range [{spans}] does not fit data of size {' x '.join(map(str, shape))}")
        slices.append(slice(first, last + 1))
    return tuple(slices)


def _split(text: str, allowed: set[str]) -> tuple[list[str], list[str], str]:
    head, colon, rest = text.partition(":")
    words = re.split(", ?", head)
    kinds = [word for word in words if word in ("ark", "scp")]
    if not colon or not kinds:
        raise OptionError(f"{text}: expected a table, such as ark:FILE or scp:FILE")
    if unknown := set(words) - set(kinds) - allowed:
        raise OptionError(f"{text}: '{min(unknown)}' is not one of the options {', '.join(sorted(allowed))}")
    return kinds, words, rest


def _last(options: list[str], yes: str, no: str) -> bool:
    return [option for option in options if option in (yes, no)][-1:] == [yes]

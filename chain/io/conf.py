"""Kaldi's small settings files, such as mfcc.conf and cmvn_opts, as options objects."""

from pathlib import Path
from typing import Any, TypeVar

from chain.errors import OptionError
from chain.io.text import read_lines, write_lines
from chain.options import format_value, list_options, split_option, with_options

T = TypeVar("T")


def read_conf(path: Path, defaults: T, *, ignored: tuple[str, ...] = ()) -> T:
    """`defaults` with the `--name=value` words of a file, which may be several a line and have comments."""
    known = {entry.name for entry in list_options(defaults)}.union(ignored)
    values = {}
    for number, fields in read_lines(path):
        for word in " ".join(fields).partition("#")[0].split():
            name, value = split_option(word)
            if not word.startswith("--") or name not in known:
                raise OptionError(f"{path}:{number}: {word[:60]} is not a setting that this file may hold")
            values[name] = value.strip("\"'")
    try:
        return with_options(defaults, values)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def write_conf(path: Path, opts: Any, *, separator: str = "\n") -> None:
    words = [f"--{entry.name}={format_value(entry.value)}" for entry in list_options(opts)]
    write_lines(path, [separator.join(words)])

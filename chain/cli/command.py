"""What every command shares: Kaldi's argument syntax, help, log lines and exit codes.

    @command("chain-decode", example="chain-decode exp/chain exp/graph data/test exp/decode")
    def main(exp_dir: Path, out_dir: Path, words: str | None = None, *, opts: DecodeOptions) -> int | None:
        '''The description that --help shows.'''

Positional parameters are the command's arguments: a `Path` is a literal file name and a `str` is passed as
typed. A first parameter of type `str | None` with no default may be left out, and one of type `list[Path]`
takes one or more arguments. Each keyword-only parameter is an options class (`chain.options`), with its own
defaults if it has a default. The exit status is the returned value, 1 for a usage error, 255, as Kaldi's, for
any other, and 128 plus its number after a signal.
"""

import difflib
import fnmatch
import inspect
import io
import logging
import os
import shlex
import signal
import sys
import textwrap
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from chain import __version__
from chain.errors import ChainError, OptionError
from chain.options import (
    Option,
    format_value,
    list_options,
    option,
    parse_path,
    read_config,
    split_option,
    with_options,
)

logger = logging.getLogger("chain")

EXIT_USAGE, EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 255, 130, 141


@dataclass(frozen=True)
class StandardOptions:
    config: Path | None = option(None, "File of options, one --name=value a line; the command line wins")
    verbose: int = option(0, "1 or more logs more detail")
    print_args: bool = option(True, "Log the version and the command line")
    help: bool = option(False, "Show this help")
    version: bool = option(False, "Show the version")


class KaldiFormatter(logging.Formatter):
    """`LOG (program[version]:function():file:line) message`, the form that Kaldi's scripts search."""

    def __init__(self, program: str) -> None:
        super().__init__()
        self.program = program

    def format(self, record: logging.LogRecord) -> str:
        level = {logging.DEBUG: "VLOG[1]", logging.INFO: "LOG"}.get(record.levelno, record.levelname)
        if self.program.startswith("nnet3-"):
            place = f"[{__version__}]:{record.funcName}():{record.filename}:{record.lineno}"
        else:
            place = ""
        return f"{level} ({self.program}{place}) {record.getMessage()}"


@dataclass(frozen=True)
class Command:
    """A command's entry point: call it with the arguments, or none for `sys.argv`, to get the exit status."""

    name: str
    example: str
    ignored: Sequence[str]
    function: Callable[..., int | None]

    def __call__(self, argv: Sequence[str] | None = None) -> int:
        words = list(sys.argv[1:] if argv is None else argv)
        if argv is None and isinstance(sys.stdout, io.TextIOWrapper):  # data is UTF-8, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        handler = logging.StreamHandler()
        handler.setFormatter(KaldiFormatter(self.name))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with _signals_unwind():
                status = self._parse_and_run(words)
                print(end="", flush=True)
                return status
        except BrokenPipeError:  # the reader of our output has had enough, as `head` does
            return EXIT_BROKEN_PIPE
        except _Signalled as stop:  # not an error of its own: MPI ends the other ranks so
            logger.info("Stopped by %s", stop.signal.name)
            return 128 + stop.signal
        except UnicodeEncodeError as error:  # a folder's name that is not UTF-8, in a text file
            shown = error.object[max(0, error.start - 60) : error.end + 20].splitlines()
            logger.error("%a cannot be written as UTF-8; rename it", " ".join(shown))
            return EXIT_FAILURE
        except (ChainError, OSError) as error:
            logger.error("%s", _one_line(error))
            return EXIT_FAILURE
        except MemoryError:
            logger.error("out of memory; give the job more, or make its input smaller")
            return EXIT_FAILURE
        except KeyboardInterrupt:
            logger.error("interrupted")
            return EXIT_INTERRUPTED
        finally:
            logger.removeHandler(handler)
            _drop_unwritable_output()

    def usage(self) -> str:
        return " ".join([self.name, "[options]", *map(_placeholder, self._arguments())])

    def help(self) -> str:
        lines = [
            inspect.getdoc(self.function) or "",
            "",
            f"Usage:  {self.usage()}",
            f" e.g.:  {self.example}",
        ]
        for title, groups in (
            ("Options", self._groups().values()),
            ("Standard options", [StandardOptions()]),
        ):
            entries = {entry.name: entry for opts in groups for entry in list_options(opts)}
            if entries:
                lines += ["", f"{title}:", *map(_help_entry, entries.values())]
        if self.ignored:
            names = ", ".join(f"--{name}" for name in self.ignored)
            lines += ["", textwrap.fill(f"Accepted, with no effect: {names}", 100, break_on_hyphens=False)]
        return "\n".join(lines)

    def _parse_and_run(self, words: list[str]) -> int:
        values, arguments = _split_words(words)
        standard = with_options(StandardOptions(), values)
        if standard.help or standard.version:
            print(self.help() if standard.help else __version__)
            return 0
        if standard.config is not None:
            values = read_config(standard.config) | values
            standard = with_options(standard, values)
        self._check_names(values)
        arguments = self._with_list(arguments)
        groups = {name: with_options(opts, values) for name, opts in self._groups().items()}
        if not self._accepts(len(arguments) + self._omits_first(len(arguments))):
            if words:
                logger.error("%d arguments given; the usage is: %s", len(arguments), self.usage())
            else:
                print(self.help(), file=sys.stderr)
            return EXIT_USAGE
        if standard.verbose > 0:
            logger.setLevel(logging.DEBUG)
        if standard.print_args:
            logger.info("chain version %s: %s", __version__, shlex.join([self.name, *words]))
        omitted = [None] * self._omits_first(len(arguments))
        return self.function(*self._convert([*omitted, *arguments]), **groups) or 0

    def _arguments(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [parameter for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]

    def _groups(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.function)
        return {
            name: hints[name]() if parameter.default is parameter.empty else parameter.default
            for name, parameter in inspect.signature(self.function).parameters.items()
            if parameter.kind == parameter.KEYWORD_ONLY
        }

    def _accepts(self, count: int) -> bool:
        try:
            inspect.Signature(self._arguments()).bind(*range(count))
        except TypeError:
            return False
        return True

    def _with_list(self, arguments: list[Any]) -> list[Any]:
        """The arguments, with those that a `list[Path]` parameter takes as one."""
        kinds = [parameter.annotation for parameter in self._arguments()]
        if list[Path] not in kinds or len(arguments) < len(kinds):
            return arguments
        first = kinds.index(list[Path])
        end = first + 1 + len(arguments) - len(kinds)
        return [*arguments[:first], arguments[first:end], *arguments[end:]]

    def _omits_first(self, count: int) -> bool:
        parameters = self._arguments()
        return count == len(parameters) - 1 and _may_be_left_out(parameters[0])

    def _convert(self, arguments: list[Any]) -> list[Any]:
        hints = typing.get_type_hints(self.function)
        names = [parameter.name for parameter in self._arguments()]
        names += names[-1:] * len(arguments)
        return [
            _as_type(word, hints[name], name.upper()) for word, name in zip(arguments, names, strict=False)
        ]

    def _check_names(self, values: dict[str, str]) -> None:
        groups = [*self._groups().values(), StandardOptions()]
        known = [entry.name for opts in groups for entry in list_options(opts)]
        for name in values:
            if name in known or any(fnmatch.fnmatchcase(name, pattern) for pattern in self.ignored):
                continue
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean --{close[0]}?" if close else f"see {self.name} --help"
            raise OptionError(f"--{name} is not an option of {self.name}; {remedy}")


def command(
    name: str, *, example: str, ignored: Sequence[str] = ()
) -> Callable[[Callable[..., int | None]], Command]:
    """Make a function a command. `ignored` holds patterns of options that only tune Kaldi's internals."""
    return lambda function: Command(name, example, ignored, function)


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


@contextmanager
def _signals_unwind() -> Iterator[None]:
    """Make the signals that end a job raise, so that unfinished output is removed. A second one kills."""
    process = os.getpid()

    def unwind(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != process:  # a forked worker has nothing of its own to remove
            signal.raise_signal(number)
        raise _Signalled(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if in_main_thread else []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and fail aloud with a status of its own."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _split_words(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options and the arguments. Everything after a lone `--` is an argument."""
    end = words.index("--") if "--" in words else len(words)
    spelled = ["--help" if word == "-h" else word for word in words[:end]]
    values = dict(split_option(word) for word in spelled if word.startswith("--"))
    return values, [word for word in spelled if not word.startswith("--")] + words[end + 1 :]


def _as_type(word: Any, kind: Any, role: str) -> Any:
    if kind == list[Path]:
        return [parse_path(name, role) for name in word]
    return parse_path(word, role) if kind in (Path, Path | None) else word


def _may_be_left_out(parameter: inspect.Parameter) -> bool:
    """Whether this is an optional argument before the required ones."""
    return parameter.default is parameter.empty and parameter.annotation == str | None


def _placeholder(parameter: inspect.Parameter) -> str:
    name = parameter.name.upper()
    if parameter.kind == parameter.VAR_POSITIONAL:
        return f"[{name}...]"
    if parameter.annotation == list[Path]:
        return f"{name}..."
    return name if parameter.default is parameter.empty and not _may_be_left_out(parameter) else f"[{name}]"


def _help_entry(entry: Option) -> str:
    literal = typing.get_origin(entry.kind) is Literal
    kind = "|".join(typing.get_args(entry.kind)) if literal else entry.kind.__name__.upper()
    default = "" if entry.value in (None, "") else f" (default: {format_value(entry.value)})"
    text = textwrap.fill(entry.help + default, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"  --{entry.name}={kind}\n{text}"


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)

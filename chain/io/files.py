"""Kaldi's extended file names, opened so that no failure goes unseen.

A `Path` is always a literal file. A `str` is one of

    -  or empty     standard input or output
    command |       what a shell command prints (input only)
    | command       what a shell command reads (output only)
    file:1234       a file from that byte on (input only)
    file            anything else

Every stage of a pipe is checked. A file appears under its name only once it is complete and on disk.
"""

import errno
import fcntl
import io
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from chain.errors import ChainError

Name = str | Path

_BUFFER_BYTES = 1 << 20  # also the largest pipe that Linux grants to ordinary users
_OFFSET = re.compile(r"(.+):([0-9]{1,18})", re.DOTALL)
_SPECIFIER = re.compile(r"(ark|scp)(,[a-z]+)*:")
_KILLED_BY_SIGPIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def describe(name: Name) -> str:
    """The name as an error message shows it."""
    return "standard input" if name in ("-", "") else str(name)


def name_as_text(path: Path) -> str:
    """For writing into a text file. A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def locate(name: Name) -> tuple[Path, int] | None:
    """The file and byte offset that an input name stands for; None for a pipe or standard input."""
    if isinstance(name, Path):
        return name, 0
    if name in ("-", "") or name.rstrip().endswith("|"):
        return None
    _refuse_specifier(name)
    match = _OFFSET.fullmatch(name)
    return (Path(match[1]), int(match[2])) if match else (Path(name), 0)


def open_input(name: Name) -> AbstractContextManager[BinaryIO]:
    """Open for binary reading. Leaving the block raises if any stage of a pipe has failed."""
    if location := locate(name):
        return _open_file(*location)
    if name in ("-", ""):
        enlarge_pipe(0)
        return open(0, "rb", closefd=False)
    return _read_pipe(str(name).rstrip()[:-1].strip())


def open_output(name: Name) -> AbstractContextManager[BinaryIO]:
    """Open for binary writing. If the block raises, an earlier file of that name stays as it was."""
    path = _output_path(name)
    if path is not None:
        return _write_directly(path, str(name)) if is_stream(path) else _write_atomically(path)
    if name in ("-", ""):
        sys.stdout.flush()
        enlarge_pipe(1)
        return _write_directly(1, "standard output")
    return _write_pipe(str(name).lstrip()[1:].strip())


def check_writable(name: Name) -> None:
    """Raise now, before any long work, if `name` cannot be created or its disk is full."""
    path = _output_path(name)
    if path is None or is_stream(path):
        return
    probe = _temporary_beside(path)
    try:
        with _write_directly(probe, str(name)) as file:
            file.write(b"\0")
    finally:
        _remove(probe)


def _refuse_specifier(name: str) -> None:
    if _SPECIFIER.match(name):
        raise ChainError(f"{name}: a table was given where one file is expected; check the argument order")


def _open_file(path: Path, offset: int) -> BinaryIO:
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise ChainError(f"{path}: cannot read: {getattr(error, 'strerror', error)}") from None
    if offset:
        if offset > os.fstat(file.fileno()).st_size:
            file.close()
            raise ChainError(f"{path}: ends before byte {offset}; it is cut off, or newer than its index")
        file.seek(offset)
    return file


def _output_path(name: Name) -> Path | None:
    if isinstance(name, Path):
        return name
    if name in ("-", "") or name.lstrip().startswith("|"):
        return None
    _refuse_specifier(name)
    if name.rstrip().endswith("|") or _OFFSET.fullmatch(name):
        raise ChainError(f"{name}: can only be read; write to a file, to '-' or to '| command'")
    return Path(name)


def is_stream(path: Path) -> bool:
    """Devices, FIFOs and open descriptors cannot be replaced by renaming."""
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not path.is_file() and not path.is_dir()


def _temporary_beside(path: Path) -> Path:
    target = Path(os.path.realpath(path))  # Kaldi's scripts spread outputs over disks with links
    if os.path.isdir(target):
        raise ChainError(f"{path}: is a folder, but a file is to be written there; choose another name")
    return target.parent / f".{target.name[:50]}.{os.urandom(6).hex()}.tmp"


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def enlarge_pipe(descriptor: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # not a pipe, or past the user's quota
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)


def copy_file(source: BinaryIO, output: BinaryIO) -> None:
    """Append a whole file. A pipe is lent its pages, so `source` must never change afterwards. Linux only."""
    if not stat.S_ISFIFO(os.fstat(output.fileno()).st_mode):
        shutil.copyfileobj(source, output, _BUFFER_BYTES)
        return
    output.flush()
    while os.sendfile(output.fileno(), source.fileno(), None, 1 << 30):
        pass


@contextmanager
def _writing(name: str) -> Iterator[None]:
    """Turn the system's errors into ours. A closed pipe is left to whoever knows its reader."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        remedies = {errno.ENOSPC: "; free some disk space", errno.ENOENT: "; create its folder first"}
        raise ChainError(
            f"{name}: cannot write: {error.strerror}{remedies.get(error.errno or 0, '')}"
        ) from None


class _NamedOutput(io.FileIO):
    """An output whose errors name it, even when several are open."""

    def __init__(self, target: Path | int, label: str) -> None:
        self._label = label
        with _writing(label):
            super().__init__(target, "wb", closefd=not isinstance(target, int))

    def write(self, data: Any) -> int:
        with _writing(self._label):
            return super().write(data)


@contextmanager
def _write_directly(target: Path | int, label: str) -> Iterator[BinaryIO]:
    file = io.BufferedWriter(_NamedOutput(target, label), _BUFFER_BYTES // 4)
    try:
        yield file
        with _writing(label):
            file.close()
    finally:
        with suppress(ChainError, OSError):  # the first error is already on its way
            file.close()


@contextmanager
def _write_atomically(path: Path) -> Iterator[BinaryIO]:
    temporary = _temporary_beside(path)
    try:
        with _write_directly(temporary, str(path)) as file:
            yield file
            with _writing(str(path)):
                file.flush()
                os.fsync(file.fileno())
        with _writing(str(path)):
            temporary.replace(os.path.realpath(path))
    finally:
        _remove(temporary)


def _start(command: str, **streams: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(["bash", "-o", "pipefail", "-c", command], **streams)
    except (OSError, ValueError) as error:
        raise ChainError(f"cannot run '{command}': {error}") from None


def _failure(command: str, status: int) -> str:
    number = -status if status < 0 else status - 128
    how = f"was killed by signal {number}" if 0 < number < 65 else f"failed with exit code {status}"
    return f"the command '{command}' {how}"


def _abandon(process: subprocess.Popen[bytes]) -> int:
    """Stop a command whose pipe we have closed. Returns its status if it ended by itself, else 0."""
    try:
        return process.wait(timeout=1)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return 0


@contextmanager
def _read_pipe(command: str) -> Iterator[BinaryIO]:
    process = _start(command, stdout=subprocess.PIPE)
    pipe: Any = process.stdout
    enlarge_pipe(pipe.fileno())
    try:
        yield pipe
        while pipe.read(_BUFFER_BYTES):  # only a command that has finished can say whether it worked
            pass
    except BaseException as error:
        pipe.close()
        status = _abandon(process)
        if isinstance(error, ChainError) and status not in (0, *_KILLED_BY_SIGPIPE):
            raise ChainError(f"{_failure(command, status)}; then {error}") from None
        raise
    pipe.close()
    # SIGPIPE means that a later stage, such as head, had all that it wanted.
    if (status := process.wait()) not in (0, *_KILLED_BY_SIGPIPE):
        raise ChainError(_failure(command, status))


@contextmanager
def _write_pipe(command: str) -> Iterator[BinaryIO]:
    process = _start(command, stdin=subprocess.PIPE)
    pipe: Any = process.stdin
    enlarge_pipe(pipe.fileno())
    try:
        with pipe, _write_directly(pipe.fileno(), f"| {command}") as file:
            yield file
    except BrokenPipeError:
        status = _abandon(process)
        early = f"the command '{command}' stopped reading before the end of its input"
        raise ChainError(_failure(command, status) if status else early) from None
    except BaseException:
        _abandon(process)
        raise
    if status := process.wait():
        raise ChainError(_failure(command, status))

"""Writing into folders in which users also keep files of their own.

A command replaces or deletes only a file that it wrote itself and that nobody has changed since. It knows
those from a hidden record in the folder, `.written-KIND`, whose lines are those of `sha256sum`. Any other
file in its way stops it, unless that file already holds what would be written.

The new files are first written to a hidden folder of a fixed name. So a run that fails changes nothing, and
the next run clears what a killed one has left.
"""

import fcntl
import glob
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from chain.errors import ChainError, DataError
from chain.io.files import is_stream, open_output

Record = set[tuple[str, str]]  # a file's path within the folder, and its digest

_FILE = "file-"  # and a hash of its name: the kind of a single file

# The first file that a folder has tells its kind. Alignments come with a copy of their model.
_KINDS = {
    "words.ctm": ("alignment",),
    "final.mdl": ("model", "report", "adapted"),
    "am/final.mdl": ("export", "adapted"),
    "experiment.json": ("model", "report", "adapted"),
    "wav.scp": ("data",),
    "feats.scp": ("data",),
    "L.fst": ("lang", "graph"),
    "HCLG.fst": ("graph",),
}


def check_output_folder(path: Path, kind: str, always: Sequence[str] = (), maybe: Sequence[str] = ()) -> None:
    """Raise if writing the files `always`, and any that match the patterns `maybe`, could lose something.

    A folder that has every one of `always` and no record may be an earlier output of the same command. It
    passes here, and `output_folder` compares its contents.
    """
    if os.path.lexists(path) and not path.is_dir():
        raise DataError(f"{path}: is a file, but a folder is to be written there; choose another name")
    telling = next((name for name in _KINDS if (path / name).exists()), None)
    if telling is not None and kind not in _KINDS[telling] and not kind.startswith(_FILE):
        raise DataError(
            f"{path}: has {telling}, so it is a folder of another kind; name a new one for the output"
        )
    record = _read_record(path, kind)
    if record or not always or not all((path / name).is_file() for name in always):
        _refuse_others_files(path, _matches(path, [*always, *maybe]), record)


@contextmanager
def output_folder(
    path: Path, kind: str, always: Sequence[str], maybe: Sequence[str] = (), *, adds: bool = False
) -> Iterator[Path]:
    """Yield an empty folder, whose files take the place of the last run's in `path` if the block ends well.

    It raises on entry as `check_output_folder` does, so do the work inside the block. With `adds`, those of
    earlier runs' files that this one does not write stay.
    """
    check_output_folder(path, kind, always, maybe)
    with _staging(path, kind) as fresh:
        yield fresh
        new = {(name, _digest(fresh / name)) for name in _files_under(fresh)}
        old, names = _read_record(path, kind), {name for name, _ in new}
        _refuse_others_files(path, names | _matches(path, [*always, *maybe]), old | new)
        if not path.exists():
            _write_record(fresh, kind, new)
            fresh.rename(path)
            return
        _write_record(path, kind, old | new)  # whenever we are killed, each file is in the record
        earlier = {(name, digest) for name, digest in old if name not in names}
        for name, digest in () if adds else earlier:
            if _digest(path / name) == digest:
                _remove(path, name)
        for name in sorted(names):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).replace(path / name)
        _write_record(path, kind, new | earlier if adds else new)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """`output_folder` for one file, in a folder of any kind. Yields a path of the same name to write."""
    if is_stream(path):
        yield path
        return
    with output_folder(*_as_folder(path)) as folder:
        yield folder / path.name


def check_output_file(path: Path) -> None:
    """Raise now if `output_file` would."""
    check_output_folder(*_as_folder(path))


def _as_folder(path: Path) -> tuple[Path, str, list[str], list[str]]:
    if path.is_dir():
        raise DataError(f"{path}: is a folder, but a file is to be written there; choose another name")
    return path.parent, f"{_FILE}{_short(path)}", [], [glob.escape(path.name)]


def _short(path: Path) -> str:
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"


def _refuse_others_files(path: Path, names: set[str], record: Record) -> None:
    in_the_way = {name for name in names if os.path.lexists(path / name)}
    if others := sorted(name for name in in_the_way if (name, _digest(path / name)) not in record):
        more = f" (and {len(others) - 1} more files)" if others[1:] else ""
        raise DataError(
            f"{path / others[0]}{more}: would be lost, and is not on record as this command's own, unchanged "
            "output; name another output, or remove what you no longer need"
        )
    for parent in {path / parent for name in names for parent in Path(name).parents[:-1]}:
        if os.path.lexists(parent) and not parent.is_dir():
            raise DataError(f"{parent}: is a file, but a folder is to be written there; name another folder")


def _matches(path: Path, patterns: list[str]) -> set[str]:
    """The patterns themselves count too, since `glob` passes over broken links."""
    return {str(found.relative_to(path)) for pattern in patterns for found in path.glob(pattern)} | {
        *patterns
    }


def _files_under(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(path: Path, kind: str) -> Record:
    """A line that is damaged, or that points out of the folder, claims nothing."""
    file = path / f".written-{kind}"
    lines = (os.fsdecode(line) for line in file.read_bytes().splitlines()) if file.is_file() else ()
    entries = (line.partition("  ") for line in lines)
    return {
        (name, digest)
        for digest, _, name in entries
        if digest and name and not Path(name).is_absolute() and ".." not in Path(name).parts
    }


def _write_record(path: Path, kind: str, record: Record) -> None:
    with open_output(path / f".written-{kind}") as file:
        file.writelines(os.fsencode(f"{digest}  {name}\n") for name, digest in sorted(record))


def _remove(path: Path, name: str) -> None:
    (path / name).unlink()
    with suppress(OSError):  # a folder that holds anything else stays
        for parent in Path(name).parents[:-1]:
            (path / parent).rmdir()


@contextmanager
def _staging(path: Path, kind: str) -> Iterator[Path]:
    """An empty folder on the disk of `path`: inside it, or beside it while it does not exist."""
    inside = path / f".writing-{kind}"
    beside = path.parent / f".writing-{kind}-{_short(path)}"
    if path.is_dir() and beside.is_dir():
        with _held(beside, path):
            pass
    with _held(place := inside if path.is_dir() else beside, path):
        shutil.rmtree(place / "new", ignore_errors=True)
        (place / "new").mkdir()
        yield place / "new"


@contextmanager
def _held(place: Path, output: Path) -> Iterator[None]:
    """Keep other runs out of the folder `place` for the block, and then remove it."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        lock = (place / "lock").open("ab")
    except OSError as error:
        raise ChainError(f"{output}: cannot write: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise ChainError(f"{output}: another run is writing it; wait, or name another folder") from None
    except OSError:  # some clusters' file systems have no locks
        pass
    try:
        yield
    finally:
        shutil.rmtree(place / "new", ignore_errors=True)
        lock.close()  # NFS cannot remove a folder that holds an open file
        shutil.rmtree(place, ignore_errors=True)

"""What each layout gives: entries, whose text is as it was written and whose audio may be missing."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chain.errors import DataError, FormatError
from chain.io.text import COLOUR_CODE, open_unpacked

logger = logging.getLogger(__name__)

# Of two files with one name, the earlier kind is taken.
AUDIO_SUFFIXES = (
    ".wav", ".flac", ".sph", ".aiff", ".aif", ".au", ".caf", ".w64", ".opus", ".ogg", ".oga", ".m4a", ".mp3",
    ".aac", ".wma", ".amr", ".g722", ".gsm", ".webm", ".mp4", ".m4b", ".mkv", ".mka", ".mov", ".avi", ".3gp",
)  # fmt: skip
BUILD_RECORD = ".build.json"
MAX_FILES, MAX_TEXT_BYTES = 20_000_000, 1 << 31

_SPLITS = {
    "train": ("train", "training"),
    "dev": ("dev", "devel", "development", "val", "valid", "validation", "tune"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """origin: its file and line. name: what the source calls its audio. audio: as an entry of wav.scp.

    part: the name of the source's own split that holds it. fault: why it cannot be used, if that shows.
    """

    origin: str
    name: str
    audio: str | None
    text: str | None
    speaker: str | None = None
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    key: str | None = None
    part: str | None = None
    fault: str | None = None


def split_of(name: str | None) -> str | None:
    """train, dev or test, for a name such as dev-clean or manifest_train.jsonl."""
    words = re.findall("[a-z]+", (name or "").lower())
    return next((split for word in words for split, names in _SPLITS.items() if word in names), None)


def part_of(path: Path, root: Path) -> str | None:
    """The innermost name on the way from `root` to `path` that tells a split."""
    return next((name for name in reversed(path.relative_to(root).parts) if split_of(name)), None)


def read_text(path: Path) -> str:
    """With every line end as a line feed, and without a terminal's colour codes."""
    with open_unpacked(path) as file:
        content = file.read(MAX_TEXT_BYTES)
    if len(content) == MAX_TEXT_BYTES:
        raise FormatError(f"{path}: is over {MAX_TEXT_BYTES} bytes long; split it")
    try:
        return re.sub("\r\n?", "\n", COLOUR_CODE.sub("", content.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{path}:{line}: is not UTF-8 text; save the file as UTF-8") from None


def plain(name: str) -> str:
    """A name without the differences that file systems and spreadsheets bring in."""
    return unicodedata.normalize("NFKC", name).casefold()


class Files:
    """The files under a folder, but for hidden ones and for the output of an import or a build."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def paths(self) -> list[Path]:
        paths: list[Path] = []
        seen = set()
        for folder, folders, names in os.walk(self.root, followlinks=True):
            is_output = {".written-import", BUILD_RECORD}.intersection(names) and Path(folder) != self.root
            if is_output or (real := os.path.realpath(folder)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            paths += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
            if len(paths) > MAX_FILES:
                raise DataError(f"{self.root}: holds over {MAX_FILES} files; name the corpus's own folder")
        return paths

    @cached_property
    def recordings(self) -> list[Path]:
        """One file of each name, where a recording is kept in several formats."""
        audio = [path for path in self.paths if path.suffix.lower() in AUDIO_SUFFIXES]
        audio.sort(key=lambda path: AUDIO_SUFFIXES.index(path.suffix.lower()), reverse=True)
        kept = sorted({path.with_suffix(""): path for path in audio}.values())
        if copies := sorted(set(audio).difference(kept)):
            logger.warning(
                "%s: %d files, such as %s, are taken for copies, since a recording has the same name",
                *(self.root, len(copies), copies[0].name),
            )
        return kept

    def find_audio(self, names: Iterable[str], folder: Path) -> dict[str, Path]:
        """The files that a list in `folder` means by these names, for those that mean just one.

        A name may lack its suffix or its first folders, or start with folders of another machine. It then
        never takes a file that another name fits better.
        """
        found = {}
        best: dict[Path, int] = {}
        for name in names:
            starts = (folder, self.root, folder.parent, Path())
            exact = next((start / name for start in starts if os.path.isfile(start / name)), None)
            matches = [(0, exact)] if exact else sorted(self._matches(name, folder))
            if matches and (len(matches) == 1 or matches[0][0] < matches[1][0]):
                found[name] = distance, path = matches[0]
                best[path] = min(distance, best.get(path, distance))
        return {
            name: Path(os.path.abspath(path))
            for name, (distance, path) in found.items()
            if distance == best[path]
        }

    def _matches(self, name: str, folder: Path) -> Iterator[tuple[int, Path]]:
        *folders, last = re.split(r"[/\\]+", plain(name))
        stem, suffix = os.path.splitext(last)
        folders = [part for part in folders if part not in ("", ".", "..")]
        for path in self._by_stem.get(stem if suffix in AUDIO_SUFFIXES else last, ()):
            base = folder if path.is_relative_to(folder) else self.root
            theirs = [plain(part) for part in path.relative_to(base).parts[:-1]]
            if all(ours == its for ours, its in zip(folders[::-1], theirs[::-1], strict=False)):
                yield 1 + abs(len(folders) - len(theirs)) + 1000 * (base != folder), path

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.recordings:
            index[plain(path.stem)].append(path)
        return index

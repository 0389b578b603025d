"""Which layout a source has."""

import logging
import os
import re
from pathlib import Path

from chain.data.importers.corpora import is_lhotse, read_kaldi, read_lhotse, read_librispeech
from chain.data.importers.entries import AUDIO_SUFFIXES, Entry, Files, part_of
from chain.data.importers.lists import NotAListError, is_json, read_list
from chain.data.importers.transcripts import pair_files, read_pairs
from chain.errors import DataError, FormatError

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_LOOSE_SUFFIXES = (".txt", ".list", ".lst", "")  # a list or any other text
_MAX_LOOSE_FILES, _MAX_LOOSE_BYTES = 200, 1 << 27
_DERIVED = re.compile(r"_(sp|hires)(_|$)|^split\d")  # Kaldi's copies of a data folder


def read_source(source: Path, audio_dir: Path | None) -> tuple[str, list[Entry]]:
    """The layout in words, and its entries."""
    for path in filter(None, (source, audio_dir)):
        if not path.exists():
            raise DataError(f"{path}: there is no such file or folder")
    source = Path(os.path.abspath(source))
    files = Files(source if source.is_dir() else source.parent)
    audio = files if audio_dir is None else Files(Path(os.path.abspath(audio_dir)))
    if source.is_dir():
        return _read_folder(files, audio)
    if source.suffix.lower() in AUDIO_SUFFIXES:
        raise DataError(f"{source}: is one recording; name its folder, with the transcript beside it")
    if is_json(source) and is_lhotse(source):
        return "Lhotse's manifests", list(read_lhotse(source, None))
    return "a list", read_list(source, audio, None)


def _read_folder(files: Files, audio: Files) -> tuple[str, list[Entry]]:
    root = files.root
    if (root / "wav.scp").exists():
        return "a Kaldi data folder", list(read_kaldi(root, None))
    folders = [path.parent for path in files.paths if path.name == "wav.scp"]
    if folders := [path for path in folders if not any(map(_DERIVED.search, path.relative_to(root).parts))]:
        entries = [entry for folder in folders for entry in read_kaldi(folder, part_of(folder, root))]
        return f"Kaldi data folders ({_names(folders, root)})", entries
    pairs = pair_files(files)
    if 2 * len(pairs) <= len(files.recordings) or not pairs:
        if chapters := [path for path in files.paths if re.fullmatch(r"\w+-\w+\.trans\.txt", path.name)]:
            return "LibriSpeech's layout", [e for path in chapters for e in read_librispeech(path, audio)]
        lists, reasons = _read_lists(files, audio, set(pairs.values()))
        if lists:
            return f"lists ({_names(list(lists), root)})", [
                entry for found in lists.values() for entry in found
            ]
    if pairs:
        kinds = ", ".join(sorted({path.suffix for path in pairs.values()}))
        return f"recordings with {kinds} files", list(read_pairs(pairs, files))
    raise DataError(
        f"{root}: its layout is unknown: found {len(audio.recordings)} recordings, but no transcripts. "
        "Put a .txt, .lab, .srt, .vtt or .TextGrid file beside each, or add a CSV, TSV or JSONL list with "
        "the columns path and text" + "".join(f"; {reason}" for reason in reasons[:1])
    )


def _read_lists(files: Files, audio: Files, taken: set[Path]) -> tuple[dict[Path, list[Entry]], list[str]]:
    """The entries of each list, and why the other tables are none."""
    tables = [path for path in files.paths if is_json(path) or _suffix(path) in _TABLE_SUFFIXES]
    loose = [path for path in files.paths if _suffix(path) in _LOOSE_SUFFIXES and path not in taken]
    loose = sorted(loose, key=lambda path: len(path.parts))[:_MAX_LOOSE_FILES]
    lists, reasons = {}, []
    for path in tables:
        part = part_of(path, files.root)
        try:
            if is_json(path) and is_lhotse(path):
                if "recordings" not in path.name:
                    lists[path] = list(read_lhotse(path, part))
            elif not _is_left_out_by_common_voice(path):
                lists[path] = read_list(path, audio, part)
        except NotAListError as error:
            reasons.append(str(error))
    for path in loose if not lists else ():
        if not path.is_file() or path.stat().st_size > _MAX_LOOSE_BYTES:
            continue
        try:
            entries = read_list(path, audio, part_of(path, files.root))
        except FormatError as error:
            if not re.match("readme|licen|copying", path.name.lower()):
                reasons.append(str(error))
        else:
            if 2 * sum(entry.audio is not None for entry in entries) > len(entries):
                lists[path] = entries
    if lists and (others := [path for path in tables if path not in lists and not is_json(path)]):
        logger.info("%s: these tables are not used: %s", files.root, _names(others, files.root))
    return lists, reasons


def _is_left_out_by_common_voice(path: Path) -> bool:
    """It also lists clips that were not checked or were rejected, and repeats of the test sentences."""
    if path.suffix != ".tsv" or not (path.parent / "clips").is_dir():
        return False
    if path.stem == "validated":
        return (path.parent / "train.tsv").exists()
    return path.stem in ("invalidated", "other", "reported", "clip_durations") or path.stem.endswith(
        "_sentences"
    )


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _names(paths: list[Path], root: Path) -> str:
    return ", ".join(str(path.relative_to(root)) for path in paths[:6]) + ", ..." * (len(paths) > 6)

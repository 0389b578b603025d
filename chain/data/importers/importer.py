"""`chain-import`: a source's entries, checked, normalised and split, as data folders."""

import dataclasses
import html
import logging
import math
import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from chain.data.check import write_skipped
from chain.data.data_dir import DataDir, Utterance, fits_on_a_line
from chain.data.importers.entries import Entry, split_of
from chain.data.importers.layouts import read_source
from chain.data.importers.splits import Splits, hold_out
from chain.data.problems import Kind, Problem, by_kind, describe
from chain.data.reading import MAX_OVERSHOOT, MAX_WORKERS, measure
from chain.errors import DataError
from chain.io.files import locate
from chain.io.folders import output_folder
from chain.io.workers import Workers
from chain.options import group, option
from chain.text.normalize import Normalizer, TextOptions
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

SPLITS = ("train", "dev", "test")

DATA_FILES = [
    f"{split}/{name}" for split in SPLITS for name in ("wav.scp", "text", "utt2spk", "spk2utt", "segments")
]
_MARKUP = re.compile(r"</?(b|i|u|em|strong|p|br|span|font)( [^<>]*|/)?>|\x1b\[[0-9;]*m")  # HTML, colours
_FILES_PER_WORKER = 1000
SECONDS_PER_WORD = 0.4  # for a command's audio, which is not run here
_MAX_SPEAKER_CHARACTERS = 40

FAULTY = Kind("entries that cannot be read", "correct them")
NO_AUDIO = Kind(
    "transcripts whose recording is missing or ambiguous", "correct the names, or give --audio-dir"
)
BAD_NAME = Kind("recordings whose path cannot stand in wav.scp", "give them plain UTF-8 names")
UNREADABLE = Kind("unreadable recordings", "copy or save them again")
BAD_TIMES = Kind("segments outside their recording", "give their times in seconds")
EMPTY = Kind("empty transcripts", "give their words")
UNSAID = Kind("transcripts with no word that can be said", "write them as they are spoken")
CONFLICT = Kind("different transcripts of the same audio", "keep one, or add columns named start and end")
NO_TEXT = Kind("recordings without a transcript", "add one")
SHARED = Kind("utterances whose sentence is in another set", "this keeps the held-out sets new to the model")


@dataclass(frozen=True)
class ImportOptions:
    text: TextOptions = group(TextOptions())
    normalize: bool = option(
        True, "Turn transcripts into words as they are said; false keeps them as written"
    )
    audio_dir: Path | None = option(
        None, "The recordings that a list names. Default: under the list's folder"
    )
    max_skipped: float = option(
        0.5, "Stop if over this share of transcripts is unusable", minimum=0, maximum=1
    )
    srand: int = option(0, "Seed of the choice of dev and test")


def import_corpus(
    source: Path, out_dir: Path, opts: ImportOptions, vocabulary: Iterable[str] = ()
) -> list[str]:
    """Returns the sets that were written: all of `SPLITS`, unless there are too few utterances.

    vocabulary: the words of a lexicon or model, whose case and spelling the transcripts then take.
    """
    normalizer = Normalizer(opts.text.language, vocabulary)
    if source.exists() and out_dir.exists() and out_dir.samefile(source):
        raise DataError(f"{out_dir}: is the source, which is never changed; name a new folder")
    with output_folder(out_dir, "import", [], [*DATA_FILES, "skipped.txt"]) as folder:
        layout, entries = read_source(source, opts.audio_dir)
        logger.info("%s: found %s, with %d entries", source, layout, len(entries))
        problems: list[Problem] = []
        lengths = _lengths(entries)
        usable = _distinct(list(_usable(entries, lengths, problems)), problems)
        usable = list(_with_words(usable, normalizer if opts.normalize else None, problems))
        normalizer.report(source)
        top = os.path.join(os.path.abspath(source if source.is_dir() else source.parent), "")
        problems = [dataclasses.replace(problem, key=problem.key.removeprefix(top)) for problem in problems]
        _stop_if_unusable(source, problems, len(usable), opts.max_skipped)
        splits, seconds = _utterances(usable, lengths)
        splits, dropped = hold_out(splits, seconds, opts.srand)
        problems += [Problem(SHARED, u.key, " ".join(u.words or ())[:40]) for u in dropped]
        _report(source, problems, folder / "skipped.txt")
        for name, utterances in splits.items():
            if utterances:
                _write(folder / name, out_dir / name, utterances, sum(seconds[u.key] for u in utterances))
    return [name for name in SPLITS if splits[name]]


def _lengths(entries: list[Entry]) -> dict[str, float | str]:
    """By file: its seconds, or why it cannot be read."""
    names = sorted({entry.audio for entry in entries if entry.audio and entry.text and _is_file(entry.audio)})
    count = min(num_threads(), MAX_WORKERS, len(names) // _FILES_PER_WORKER)
    with Workers(count if count > 1 else 0) as workers:
        return dict(zip(names, workers.map(measure, names, 64 * count), strict=True))


def _is_file(audio: str) -> bool:
    return locate(audio) == (Path(audio), 0)


def _usable(
    entries: list[Entry], lengths: dict[str, float | str], problems: list[Problem]
) -> Iterator[Entry]:
    """A segment that is its whole recording loses its times."""
    for entry in entries:
        length = lengths.get(f"{entry.audio}", math.inf)
        start, end = entry.start, entry.start if entry.end is None else entry.end
        if entry.fault:
            kind, detail = FAULTY, entry.fault
        elif entry.audio is None:
            kind, detail = NO_AUDIO, entry.name
        elif not (entry.text or "").strip():
            kind, detail = NO_TEXT if entry.text is None else EMPTY, entry.name
        elif not fits_on_a_line(entry.audio) or (os.path.isfile(entry.audio) and not _is_file(entry.audio)):
            kind, detail = BAD_NAME, ascii(entry.name)  # one that ends in | would run as a command
        elif isinstance(length, str):
            kind, detail = UNREADABLE, length
        elif not (
            0 <= start < length and end <= length + MAX_OVERSHOOT and (entry.end is None or start < end)
        ):
            kind, detail = BAD_TIMES, f"{start:g} to {end:g} s of {length:g} s"
        else:
            yield dataclasses.replace(entry, end=None) if not start and end > length - 0.01 else entry
            continue
        problems.append(Problem(kind, entry.origin, detail))


def _distinct(entries: list[Entry], problems: list[Problem]) -> list[Entry]:
    """Sorted, whatever the source's order. What is listed twice is held out if either list says so."""
    groups = defaultdict(list)
    for entry in entries:
        groups[f"{entry.audio}", entry.start, entry.end or math.inf, f"{entry.channel}"].append(entry)
    distinct = []
    for _, same in sorted(groups.items()):
        if len({tuple(f"{entry.text}".split()) for entry in same}) > 1:
            problems += [Problem(CONFLICT, entry.origin, entry.name) for entry in same]
        else:
            distinct.append(max(same, key=lambda entry: (None, *SPLITS).index(split_of(entry.part))))
    if repeats := sum(len(same) - 1 for same in groups.values()):
        logger.info("%d entries repeat the audio of another", repeats)
    return distinct


def _with_words(
    entries: list[Entry], normalizer: Normalizer | None, problems: list[Problem]
) -> Iterator[Entry]:
    for entry in entries:
        text = re.sub("[\0\ud800-\udfff]", " ", entry.text or "")
        words = (
            text.split() if normalizer is None else normalizer.words(html.unescape(_MARKUP.sub(" ", text)))
        )
        if any(normalizer is None or normalizer.can_say(word) for word in words):
            yield dataclasses.replace(entry, text=" ".join(words))
        else:
            problems.append(Problem(UNSAID, entry.origin, " ".join(text.split())[:40]))


def _stop_if_unusable(source: Path, problems: list[Problem], usable: int, max_skipped: float) -> None:
    skipped = sum(problem.kind is not NO_TEXT for problem in problems)
    if not usable or skipped > max_skipped * (skipped + usable):
        reasons = [describe(kind, group) for kind, group in by_kind(problems).items()] or [
            "it has no entries"
        ]
        if usable:
            reasons.append(f"to go on without them, raise --max-skipped={max_skipped:g}")
        raise DataError(f"{source}: {'; '.join(reasons)}")


def _utterances(entries: list[Entry], lengths: dict[str, float | str]) -> tuple[Splits, dict[str, float]]:
    """By the source's own split, and the seconds of each. A key starts with its speaker, as Kaldi needs."""
    splits: Splits = {name: [] for name in SPLITS}
    seconds, keys, recordings = {}, _Names(), _Names()
    stems = _stems([f"{entry.audio}" for entry in entries])
    counts, ids = Counter(entry.audio for entry in entries), {}
    for name, members in _own_splits(entries).items():
        folders = _speaker_folders([f"{entry.audio}" for entry in members])
        for entry in members:
            audio, words = f"{entry.audio}", tuple(f"{entry.text}".split(" "))
            is_whole = counts[audio] == 1 and (entry.start, entry.end, entry.channel) == (0, None, None)
            stem = stems.get(audio) or _slug(entry.key or "")
            speaker = _speaker(entry.speaker or folders.get(audio) or ("" if is_whole else stem))
            key = stem if is_whole else f"{stem}-{round(100 * entry.start):07d}"
            key = key if f"{key}-".startswith(f"{speaker}-") or not speaker else f"{speaker}-{key}"
            key = keys.new(re.sub(r"\s", "_", entry.key) if entry.key else key)
            if audio not in ids:
                ids[audio] = recordings.new(key if is_whole else stem)
            place = ids[audio], entry.start, entry.end, entry.channel
            splits[name].append(Utterance(key, speaker or key, words, audio, None, *place))
            length = entry.end or float(lengths.get(audio, entry.start + SECONDS_PER_WORD * len(words)))
            seconds[key] = length - entry.start
    return splits, seconds


def _own_splits(entries: list[Entry]) -> dict[str, list[Entry]]:
    """With no part for training, a folder named dev or val may be a speaker's."""
    sizes = Counter(entry.part for entry in entries)
    names = {part: split_of(part) for part in sizes}
    if "train" not in names.values():
        has_rest = None in names.values()
        names = {part: name if has_rest and name == "test" else None for part, name in names.items()}
    dev_parts = [part for part, _ in sizes.most_common() if names[part] == "dev"]
    if len(dev_parts) > 1 and "test" not in names.values():
        names[dev_parts[0]] = "test"
    if own := sorted(f"{part} as {name}" for part, name in names.items() if name):
        logger.info("The source's own split is kept: %s", ", ".join(own))
    splits = defaultdict(list)
    for entry in entries:
        splits[names[entry.part] or "train"].append(entry)
    return splits


def _below_common_folder(names: list[str]) -> dict[str, tuple[str, ...]]:
    paths = {name: Path(name) for name in set(names) if _is_file(name)}
    common = len(Path(os.path.commonpath(path.parent for path in paths.values())).parts) if paths else 0
    return {name: (*path.parts[common:-1], path.stem) for name, path in paths.items()}


def _stems(names: list[str]) -> dict[str, str]:
    """With their folders only if some files have the same name."""
    paths = _below_common_folder(names)
    first = -1 if len({parts[-1] for parts in paths.values()}) == len(paths) else 0
    return {name: "-".join(map(_slug, parts[first:])) for name, parts in paths.items()}


def _speaker_folders(names: list[str]) -> dict[str, str]:
    """Where every recording is in one of several folders, those are taken for speakers."""
    parts = _below_common_folder(names)
    return {name: path[0] for name, path in parts.items()} if all(path[1:] for path in parts.values()) else {}


def _speaker(name: str) -> str:
    slug = _slug(name) if name else ""
    return slug if len(slug) <= _MAX_SPEAKER_CHARACTERS else f"{slug[:8]}{zlib.crc32(slug.encode()):08x}"


def _slug(name: str) -> str:
    """Letters, marks, digits and hyphens, with an underscore for all else."""
    name = unicodedata.normalize("NFC", name)
    kept = "".join(c if c == "-" or unicodedata.category(c)[0] in "LMN" else " " for c in name)
    return "_".join(kept.split()) or "_"


class _Names:
    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def new(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.new(f"{name}-{self._uses[name]}")


def _report(source: Path, problems: list[Problem], path: Path) -> None:
    for kind, same in by_kind(problems).items():
        logger.log(
            logging.INFO if kind is SHARED else logging.WARNING, "%s: %s", source, describe(kind, same)
        )
    write_skipped(path, {problem.key: f"{problem.kind.title}: {problem.detail}" for problem in problems})


def _write(folder: Path, final: Path, utterances: list[Utterance], seconds: float) -> None:
    folder.mkdir()
    in_order = tuple(sorted(utterances, key=lambda u: u.key))
    DataDir(folder, in_order, has_audio=True, has_features=False, has_text=True).write(folder)
    speakers = len({u.speaker for u in utterances if u.speaker != u.key}) or "unknown"
    words = sum(len(u.words or ()) for u in utterances)
    logger.info(
        "%s: %d utterances, %d words, %.1f minutes; speakers: %s",
        final,
        len(utterances),
        words,
        seconds / 60,
        speakers,
    )

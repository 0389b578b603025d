"""A transcript file for each recording: plain text, labels, subtitles or a TextGrid."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pysubs2
import webvtt
from praatio import textgrid

from chain.data.importers.entries import Entry, Files, part_of, plain, read_text
from chain.errors import FormatError

_TIMED_LINE = re.compile(r"\s*(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+(.*)")
_PAUSE, _LONG = 0.3, 15  # seconds; aligned words are joined up to a pause, or to any gap once they are long
_SILENCES = ("sil", "sp", "<sil>", "<eps>", "<p:>", "pau")


class Span(NamedTuple):
    text: str
    start: float = 0.0
    end: float | None = None
    speaker: str | None = None


def pair_files(files: Files) -> dict[Path, Path]:
    """By recording: talk.srt, talk.en.srt or talk.wav.txt beside it, or the only such file elsewhere."""
    beside: dict[tuple[Path, str], Path] = {}
    anywhere, namesakes = defaultdict(list), defaultdict(list)
    texts = [path for path in files.paths if path.suffix.lower() in _READERS]
    for path in sorted(texts, key=lambda path: (list(_READERS).index(path.suffix.lower()), len(path.name))):
        beside.setdefault((path.parent, plain(path.stem)), path)
        anywhere[plain(path.stem)].append(path)
    for path in files.recordings:
        namesakes[plain(path.stem)].append(path)
    for (folder, stem), path in list(beside.items()):
        if stem not in namesakes:
            beside.setdefault((folder, stem.rpartition(".")[0]), path)
    pairs = {}
    for path in files.recordings:
        if (path.parent, stem := plain(path.stem)) in beside:
            pairs[path] = beside[path.parent, stem]
        elif len(namesakes[stem]) == 1 and len({text.parent for text in anywhere[stem]}) == 1:
            pairs[path] = anywhere[stem][0]
    return pairs


def read_pairs(pairs: dict[Path, Path], files: Files) -> Iterator[Entry]:
    for audio in files.recordings:
        name, part = str(audio.relative_to(files.root)), part_of(audio.parent, files.root)
        if (path := pairs.get(audio)) is None:
            yield Entry(str(audio), name, str(audio), None)
            continue
        try:
            spans = list(_READERS[path.suffix.lower()](path)) or [Span("")]
        except FormatError as error:
            yield Entry(str(path), name, str(audio), "", fault=str(error))
            continue
        for text, start, end, speaker in spans:
            origin = f"{path}" if end is None else f"{path} at {start:g} s"
            yield Entry(origin, name, str(audio), text, speaker, start, end, part=part)


def _plain_text(path: Path) -> Iterator[Span]:
    """Lines may start with two times: Audacity's in seconds, or HTK's and TIMIT's in far smaller units."""
    text = read_text(path)
    lines = [_TIMED_LINE.fullmatch(line) for line in text.splitlines() if line.strip()]
    timed = [Span(line[3], float(line[1]), float(line[2])) for line in lines if line]
    if not timed or len(timed) < len(lines):
        yield Span(text)
    elif "\t" in text and all(line and "." in line[2] for line in lines):
        yield from timed
    elif timed[0].start == 0 and (timed[-1].end or 0) > 1000:
        yield Span(" ".join(span.text for span in timed if span.text not in _SILENCES))
    else:
        yield Span(text)


def _srt(path: Path) -> list[Span]:
    cues = pysubs2.SSAFile.from_string(text := read_text(path), format_="srt")
    return _all_cues(path, text, [Span(cue.plaintext, cue.start / 1000, cue.end / 1000) for cue in cues])


def _vtt(path: Path) -> list[Span]:
    def seconds(time: webvtt.models.Timestamp) -> float:
        return time.in_seconds() + time.milliseconds / 1000

    try:
        cues = webvtt.from_string(text := read_text(path).lstrip()).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise FormatError(f"{path}: is not WebVTT ({error})") from None
    spans = [Span(cue.text, seconds(cue.start_time), seconds(cue.end_time), cue.voice) for cue in cues]
    return _all_cues(path, text, spans)


def _all_cues(path: Path, text: str, spans: list[Span]) -> list[Span]:
    """Both libraries pass over a cue whose times they cannot read."""
    cues = len(re.findall(r"\d *--> *\d.*\n.*\S", text))
    if len(spans) < cues or (text.strip() not in ("", "WEBVTT") and not spans):
        raise FormatError(f"{path}: only {len(spans)} of its cues can be read; check their times")
    return spans


def _textgrid(path: Path) -> Iterator[Span]:
    """As the Montreal Forced Aligner reads and writes them: a tier for each speaker, or tiers of words."""
    try:
        grid = textgrid.openTextgrid(str(path), False, "silence", "rename")
    except Exception as error:  # the parser raises whatever it runs into
        raise FormatError(f"{path}: is not a TextGrid in text form ({error})") from None
    tiers = [tier for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)]
    of_words = [tier for tier in tiers if re.search(r"\bwords?$", tier.name.lower())]
    tiers = of_words or [tier for tier in tiers if not re.search(r"\bphon(e|eme)s?$", tier.name.lower())]
    for tier in tiers:
        speaker = tier.name.removesuffix(" - words") if len(tiers) > 1 else None
        spans = [
            Span(label, start, end, speaker) for start, end, label in tier.entries if label not in _SILENCES
        ]
        yield from _joined(spans) if of_words else spans


def _joined(words: list[Span]) -> list[Span]:
    """Each stretch of speech between pauses."""
    spans: list[Span] = []
    for word in words:
        gap = word.start - (spans[-1].end or 0) if spans else _PAUSE
        if gap >= _PAUSE or (gap > 0 and word.start - spans[-1].start > _LONG):
            spans.append(word)
        else:
            spans[-1] = spans[-1]._replace(text=f"{spans[-1].text} {word.text}", end=word.end)
    return spans


# Of two transcripts of one recording, the earlier kind is taken.
_READERS: dict[str, Callable[[Path], Iterator[Span] | list[Span]]] = {
    ".textgrid": _textgrid,
    ".vtt": _vtt,
    ".srt": _srt,
    ".lab": _plain_text,
    ".txt": _plain_text,
}

"""Timed words as text, JSON, subtitles or CTM.

Each format turns a recording's utterances into pieces of text as they come, so that a stream shows at once.
"""

import html
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Format = Literal["text", "json", "srt", "vtt", "ctm"]

_LINE_CHARACTERS, _CUE_SECONDS, _PAUSE_SECONDS = 42, 7.0, 0.7  # the first two are broadcasters' limits


@dataclass(frozen=True)
class Word:
    """Times are in seconds from the start of the audio. `confidence` is the word's posterior, from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


Utterances = Iterable[list[Word]]


def as_text(utterances: Utterances) -> Iterator[str]:
    return (_joined(words) + "\n" for words in utterances)


def as_keyed_text(utterances: Utterances, key: str) -> Iterator[str]:
    """One line, as in a data folder's `text`."""
    yield key
    yield from (" " + _joined(words) for words in utterances)
    yield "\n"


def as_json(utterances: Utterances, name: str) -> Iterator[str]:
    """One object on one line."""
    texts: list[str] = []
    yield f'{{"file": {_json(name)}, "words": ['
    for words in utterances:
        yield ", " * bool(texts) + _json([vars(word) for word in words])[1:-1]
        texts.append(_joined(words))
    yield f'], "text": {_json(" ".join(texts))}}}\n'


def as_ctm(utterances: Utterances, key: str) -> Iterator[str]:
    for words in utterances:
        yield "".join(
            f"{key} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text} {w.confidence:.3f}\n" for w in words
        )


def as_srt(utterances: Utterances) -> Iterator[str]:
    for number, cue in enumerate(_cues(utterances), 1):
        yield f"{number}\n{_cue_text(cue, ',', str)}"


def as_vtt(utterances: Utterances) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in _cues(utterances):
        yield _cue_text(cue, ".", lambda line: html.escape(line, quote=False))


def _cues(utterances: Utterances) -> Iterator[list[Word]]:
    for words in utterances:
        yield from _split(words)


def _split(words: list[Word]) -> Iterator[list[Word]]:
    """Cut at long pauses, and until the words fit two lines, at the longest pause near the middle."""
    pauses = {place: words[place].start - words[place - 1].end for place in range(1, len(words))}
    fits = max(map(len, _lines(words))) <= _LINE_CHARACTERS and words[-1].end - words[0].start <= _CUE_SECONDS
    if not pauses or (fits and max(pauses.values()) < _PAUSE_SECONDS):
        yield words
        return
    cut = max(pauses, key=lambda place: pauses[place] - 0.5 * abs(place / len(words) - 0.5))
    yield from _split(words[:cut])
    yield from _split(words[cut:])


def _lines(words: list[Word]) -> list[str]:
    """One line if that fits, or else the two that are most alike in length."""
    if len(words) == 1 or len(_joined(words)) <= _LINE_CHARACTERS:
        return [_joined(words)]
    pairs = ([_joined(words[:cut]), _joined(words[cut:])] for cut in range(1, len(words)))
    return min(pairs, key=lambda lines: max(map(len, lines)))


def _cue_text(cue: list[Word], point: str, escape: Callable[[str], str]) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return (
            f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
        )

    return "\n".join([f"{clock(cue[0].start)} --> {clock(cue[-1].end)}", *map(escape, _lines(cue)), "", ""])


def _joined(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

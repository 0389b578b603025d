"""The sentences of a text file, or of a data folder's transcripts.

A sentence ends at a full stop or the like, and at the end of its line. In prose that is wrapped to a width,
only a blank line ends one. Wrapping is judged for each stretch of a file, as it may be many texts joined.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

import regex

from chain.errors import DataError
from chain.io.text import read_keyed, read_lines, split_fields
from chain.text.normalize import Normalizer

_STRETCH_LINES, _NARROWEST_WRAP = 2000, 40
_CLOSING = r"[\p{Pe}\p{Pf}\p{Pi}\"'_]*"
_STOP = regex.compile(rf"\p{{Sentence_Terminal}}{_CLOSING}(?:\s|$)|[。\uff01\uff1f]")
_ENDS_SENTENCE = regex.compile(rf"(?r)\p{{Sentence_Terminal}}{_CLOSING}$")
_SHORTENED = r"\b(?:\p{Lu}|[A-Z][b-df-hj-np-tv-xz]{1,3}|Capt|Col|Gen|Mlle|Mme|Prof|Rev|Sra|Srta)\."
_BOUNDARY = regex.compile(
    rf"\p{{Sentence_Terminal}}(?<!{_SHORTENED}){_CLOSING}\K\s+(?!\p{{P}}*\p{{Ll}})|[。\uff01\uff1f]\K"
)


def read_sentences(source: Path, normalizer: Normalizer) -> Iterator[list[str]]:
    """The words of each sentence that has any. At the end, what could not be said is logged."""
    texts = _transcripts(source) if _is_transcripts(source) else _split(source)
    sentences = filter(None, map(normalizer.words, texts))
    if not (first := next(sentences, None)):
        raise DataError(f"{source}: holds no words")
    yield first
    yield from sentences
    normalizer.report(source)


def transcript_words(sources: Iterable[Path]) -> list[str]:
    """The words of the data folders among `sources`, as they are written. Training will look for those."""
    texts = (text for source in sources if _is_transcripts(source) for text in _transcripts(source))
    return list(dict.fromkeys(word for text in texts for word in split_fields(text)))


def _is_transcripts(source: Path) -> bool:
    """A data folder, or the `text` of one, whose first column holds no words."""
    beside = (source.parent / name for name in ("wav.scp", "feats.scp", "utt2spk"))
    return source.is_dir() or (source.name == "text" and any(map(Path.exists, beside)))


def _transcripts(source: Path) -> Iterable[str]:
    if source.is_dir() and not (source / "text").is_file():
        raise DataError(f"{source}: has no file named text; give a data folder or a text file")
    return read_keyed(source / "text" if source.is_dir() else source).values()


def _split(path: Path) -> Iterator[str]:
    lines = ((number, text) for number, (text,) in read_lines(path, maxsplit=-1))
    unfinished: list[str] = []
    last = 0
    while stretch := list(islice(lines, _STRETCH_LINES)):
        wrapped = _is_wrapped(stretch)
        for number, text in stretch:
            if (
                not wrapped
                or number > last + 1
                or (len(unfinished) > 100 and _ENDS_SENTENCE.search(unfinished[-1]))
            ):
                yield from _BOUNDARY.split(" ".join(unfinished))
                unfinished = []
            unfinished.append(text)
            last = number
    yield from _BOUNDARY.split(" ".join(unfinished))


def _is_wrapped(lines: Iterable[tuple[int, str]]) -> bool:
    """Whether the text has full stops, yet most lines inside a paragraph are full and end without one."""
    inner = [text for (number, text), (following, _) in pairwise(lines) if following == number + 1]
    if not inner:
        return False
    width = sorted(map(len, inner))[len(inner) * 9 // 10]
    broken = [text for text in inner if len(text) > 0.75 * width and not _ENDS_SENTENCE.search(text)]
    has_stops = 20 * sum(bool(_STOP.search(text)) for text in inner) > len(inner)
    return width >= _NARROWEST_WRAP and has_stops and 2 * len(broken) > len(inner)

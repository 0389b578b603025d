"""Lists of recordings with their transcripts: tables, with or without a header, and JSON lines."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from chain.data.importers.entries import Entry, Files, plain, read_text
from chain.errors import FormatError

Row = tuple[int, Mapping[str, Any]]  # a line's number, and its values by the names of _COLUMNS
Cells = list[tuple[int, list[str]]]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")

# Names without case, spaces or punctuation. Of two in one list, the earlier is taken.
_COLUMNS = {
    "audio": "audiofilepath audiopath audiofile audiofilename wavfilename wavpath wavfile filename "
    "filepath path audio wav file recording clip id uttid utteranceid name",
    "text": "normalizedtext normalizedtranscription text sentence transcript transcription rawtext words wrd",
    "speaker": "speaker speakerid speakername clientid spk spkid",
    "start": "start offset starttime begin",
    "end": "end endtime stop",
    "duration": "duration",
    "part": "split subset set partition",
}
_SEPARATORS = "\t|;,: "
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\ufeff,\[\]]|(?:#|//|```).*)*+")  # with comments and Markdown's fences
_STRING = (
    r'"(?:[^"\\\n]|\\.)*+"?'  # one that is cut off matches too, or each quote in it would start a search
)
_LAST_COMMA = re.compile(r",(?=\s*+[}\]])")
_LINES_TRIED = 50


class NotAListError(FormatError):
    """The file is no list of recordings at all, as opposed to a list with a mistake."""


def is_json(path: Path) -> bool:
    return any(suffix.lower() in JSON_SUFFIXES for suffix in path.suffixes[-2:])


def read_json(path: Path) -> list[tuple[int, dict]]:
    """Objects, one after another or in one array, each with the line on which it starts."""
    text, decoder = read_text(path), json.JSONDecoder(strict=False)
    if _LAST_COMMA.search(text):
        text = re.sub(f"({_STRING})|{_LAST_COMMA.pattern}", r"\1", text)
    place, last, line = 0, 0, 1
    objects: list[tuple[int, dict]] = []
    while (place := _BETWEEN_OBJECTS.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line, last = line + text.count("\n", last, place), place
        try:
            value, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            error = FormatError if objects else NotAListError
            raise error(
                f"{path}:{line}: expected a JSON object, found {text[last : last + 40].splitlines()[0]!r}"
            )
        objects.append((line, value))
    return objects


def read_list(path: Path, files: Files, part: str | None) -> list[Entry]:
    rows = list(_json_rows(path) if is_json(path) else _table_rows(path, files))
    found = files.find_audio({_cell(row, "audio") for _, row in rows}, path.parent)
    return [_entry(f"{path}:{number}", row, found, part) for number, row in rows]


def _entry(origin: str, row: Mapping[str, Any], found: Mapping[str, Path], part: str | None) -> Entry:
    name, start, end, fault = _cell(row, "audio"), 0.0, None, None
    try:
        start = _seconds(_cell(row, "start")) if "start" in row else 0.0
        if _cell(row, "end"):
            end = _seconds(_cell(row, "end"))
        elif "start" in row and _cell(row, "duration"):
            end = round(start + _seconds(_cell(row, "duration")), 6)
    except ValueError:
        times = ", ".join(
            f"{column} {row[column]!r}" for column in ("start", "end", "duration") if column in row
        )
        fault = f"{times}: expected seconds"
    audio, speaker = str(found[name]) if name in found else None, plain(_cell(row, "speaker")) or None
    part = _cell(row, "part") or part
    return Entry(origin, name, audio, _cell(row, "text"), speaker, start, end, part=part, fault=fault)


def _cell(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column)
    value = value.get("path") if isinstance(value, dict) else value
    return "" if value is None else str(value).strip()


def _seconds(text: str) -> float:
    """From 75.5, 75,5 or 1:15.5."""
    fields = [float(field) for field in plain(text).replace(",", ".").split(":")]
    if not all(math.isfinite(field) and field >= 0 for field in fields):
        raise ValueError(text)
    return sum(field * 60**power for power, field in enumerate(reversed(fields)))


def _columns(names: list[str]) -> dict[str, int]:
    """The places of the columns that we know, or nothing unless the audio and the text are among them."""
    names = [re.sub(r"[\W_]", "", plain(name)) for name in names]
    places = {
        column: next((names.index(name) for name in choices.split() if name in names), -1)
        for column, choices in _COLUMNS.items()
    }
    known = {column: place for column, place in places.items() if place >= 0}
    return known if {"audio", "text"} <= known.keys() else {}


def _json_rows(path: Path) -> Iterator[Row]:
    objects, by_keys = read_json(path), {}
    for number, value in objects:
        if (keys := tuple(key for key in value if value[key] is not None)) not in by_keys:
            by_keys[keys] = _columns([*keys, "words"])  # a transcript may be missing
        yield number, {column: value[keys[at]] for column, at in by_keys[keys].items() if at < len(keys)}
    if not any(_columns(list(keys)) for keys in by_keys):
        raise NotAListError(f"{path}: no line has both a file and its text, as in audio_filepath and text")


def _table_rows(path: Path, files: Files) -> Iterator[Row]:
    text = read_text(path)
    head = "\n".join(text.split("\n", _LINES_TRIED)[:_LINES_TRIED])
    for separator in _SEPARATORS[:4]:
        for first, names in _cells(head, separator):
            if columns := _columns(names):
                body = _cells(text.split("\n", first - 1)[-1], separator)[1:]
                rows = [(number + first - 1, cells) for number, cells in body if cells != names]
                return _named_rows(path, rows, columns, len(names))
    return _unnamed_rows(path, text, head, files)


def _named_rows(path: Path, rows: Cells, columns: dict[str, int], width: int) -> Iterator[Row]:
    for number, cells in rows:
        if len(cells) > width:
            if columns["text"] != width - 1:
                raise FormatError(
                    f"{path}:{number}: has {len(cells)} cells, but the header has {width}; quote the text"
                )
            cells = [*cells[: width - 1], " ".join(cells[width - 1 :])]
        yield (
            number,
            {column: cells[place] if place < len(cells) else "" for column, place in columns.items()},
        )


def _unnamed_rows(path: Path, text: str, head: str, files: Files) -> Iterator[Row]:
    """The audio is in the column that names recordings, and the text in the one with the most words."""

    def recordings(choice: tuple[str, int]) -> int:
        names = [cell for _, cells in _cells(head, choice[0]) if cells[1:] for cell in cells[choice[1] :][:1]]
        return len(files.find_audio(names, path.parent))

    choices = [(separator, place) for place in range(2) for separator in _SEPARATORS]
    if not recordings(choice := max(choices, key=recordings)):
        raise NotAListError(
            f"{path}: expected a header with columns such as path and text, or lines of a recording and its "
            f"transcript; none of its first lines names a recording under {files.root} (see --audio-dir)"
        )
    separator, place = choice
    rows = [
        (number, cells) for number, cells in _cells(text, separator) if not cells[0].startswith(("#", ";"))
    ]
    widths = {len(cells) for _, cells in rows}
    if separator in "\t|" or place:
        others = [column for column in range(max(widths, default=2)) if column != place][::-1]
        sizes = [sum(len(cell.split()) for _, cells in rows for cell in cells[n : n + 1]) for n in others]
        wordiest = next(n for n, size in zip(others, sizes, strict=True) if size >= 0.9 * max(sizes))
        if len(others) > 1 and max(sizes) <= len(rows):
            raise FormatError(
                f"{path}: which column is the text? Add a header, such as path, speaker and text"
            )
        return _named_rows(path, rows, {"audio": place, "text": wordiest}, max(widths, default=2))
    if min(widths, default=2) > 2:
        raise FormatError(f"{path}: which column is the text? Add a header, such as path{separator}text")
    return _named_rows(path, rows, {"audio": 0, "text": 1}, 2)


def _cells(text: str, separator: str) -> Cells:
    """The rows that are not empty, without empty cells at their ends.

    Spreadsheets quote cells. Corpora with tabs or bars do not, and their quotation marks need not pair up.
    """
    most = 1 if separator in ": " else -1
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    rows = [(n, (line.strip() if most > 0 else line).split(separator, most)) for n, line in lines]
    if most < 0 and '"' in text and (separator in ",;" or len({len(cells) for _, cells in rows}) > 1):
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
            ends = [(reader.line_num, cells) for cells in reader]
            rows = [(end - "".join(cells).count("\n"), cells) for end, cells in ends]
    for _, cells in rows:
        cells[:] = (cell.strip().strip('"\ufeff') for cell in cells)
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row[1]]

"""The results that chain-decode has left in an experiment's folder."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chain.errors import FormatError
from chain.io.json_records import from_json
from chain.io.text import read_lines

_WORST = 10


@dataclass(frozen=True)
class Mistake:
    reference: str | None
    hypothesis: str | None
    count: int


@dataclass(frozen=True)
class Totals:
    """The content of wer.json."""

    wer: float
    confidence_interval: list[float]
    words: int
    substitutions: int
    deletions: int
    insertions: int
    utterances: int
    missing_utterances: int
    commonest_errors: list[Mistake]
    lm_weight: float
    word_ins_penalty: float
    weights_from: str | None
    data: str

    def __post_init__(self) -> None:
        if len(self.confidence_interval) != 2:
            raise ValueError("expected an interval")


@dataclass(frozen=True)
class Utterance:
    """`columns` are a reference word, a hypothesis word and C, S, I or D for what relates them."""

    key: str
    columns: list[tuple[str, str, str]]

    @property
    def errors(self) -> int:
        return sum(operation != "C" for *_, operation in self.columns)


@dataclass(frozen=True)
class Decode:
    name: str
    totals: Totals
    worst: list[Utterance]


def read_decodes(exp_dir: Path) -> list[Decode]:
    """The scored decodes, one or two folders down. A hidden folder is one that is still being written."""
    paths = sorted([*exp_dir.glob("[!.]*/wer.json"), *exp_dir.glob("[!.]*/[!.]*/wer.json")])
    return [_read_decode(path.parent, path.parent.relative_to(exp_dir).as_posix()) for path in paths]


def _read_decode(folder: Path, name: str) -> Decode:
    try:
        totals = from_json(Totals, json.loads((folder / "wer.json").read_bytes()))
    except (ValueError, RecursionError):
        raise FormatError(f"{folder}/wer.json: is damaged; run chain-decode again, or remove it") from None
    utterances = _read_utterances(folder / "per_utt") if (folder / "per_utt").exists() else ()
    wrong = (utterance for utterance in utterances if utterance.errors)
    return Decode(name, totals, heapq.nlargest(_WORST, wrong, key=lambda utterance: utterance.errors))


def _read_utterances(path: Path) -> Iterator[Utterance]:
    rows: dict[str, list[str]] = {}
    for number, (key, *fields) in read_lines(path):
        if fields[:1] in (["ref"], ["hyp"]):
            rows[fields[0]] = fields[1:]
        elif fields[:1] == ["op"]:
            try:
                yield Utterance(key, list(zip(rows.pop("ref"), rows.pop("hyp"), fields[1:], strict=True)))
            except (KeyError, ValueError):
                raise FormatError(
                    f"{path}:{number}: is damaged; run chain-decode again, or remove it"
                ) from None

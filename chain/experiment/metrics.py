"""A run's metrics: `metrics.jsonl`, one JSON object a line, whose "kind" names one of the records below.

Objectives are per output frame. A value that is not finite is written as null.
"""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chain.errors import FormatError
from chain.io.json_records import from_json
from chain.io.text import write_lines

METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class StageRecord:
    """A stage has finished. `details` are what it chose or made, such as {"pdfs": 176}."""

    stage: str
    seconds: float
    details: Mapping[str, int | float | str | None]


@dataclass(frozen=True)
class SkippedRecord:
    """A stage left out `count` of its `total` items, which are "utterances" or "chunks"."""

    stage: str
    reason: str
    count: int
    total: int
    unit: str


@dataclass(frozen=True)
class ProgressRecord:
    """The steps of a training stage since its previous record, which end with step `step` of `num_steps`.

    seconds: training time of the stage so far. frames_per_second: input frames, without padding or context.
    parameter_change: by component, the norm of the change over these steps relative to the parameters' norm.
    """

    stage: str
    step: int
    num_steps: int
    epoch: float
    seconds: float
    learning_rate: float
    dropout: float
    frames_per_second: float
    train_objective: float | None
    train_xent: float | None
    valid_objective: float | None
    valid_xent: float | None
    dropped_sequences: int
    skipped_steps: int
    parameter_change: Mapping[str, float | None]


Record = StageRecord | SkippedRecord | ProgressRecord
_KINDS: dict[str, type[Record]] = {"stage": StageRecord, "skipped": SkippedRecord, "progress": ProgressRecord}


class MetricsLog:
    def __init__(self, directory: Path) -> None:
        """Records are added to those there, less a line that a killed run left unfinished."""
        self._directory, self._path = directory, directory / METRICS
        self._path.touch()
        os.truncate(self._path, self._path.read_bytes().rfind(b"\n") + 1)

    def write(self, record: Record) -> None:
        with self._path.open("a") as file:
            print(_line(record), file=file)

    def rewind(self, stage: str, step: int) -> None:
        """Forget the stage's progress beyond `step`, which a resumed run is about to repeat."""
        kept = [
            record
            for record in read_metrics(self._directory)
            if not (isinstance(record, ProgressRecord) and record.stage == stage and record.step > step)
        ]
        write_lines(self._path, map(_line, kept))


def read_metrics(directory: Path) -> list[Record]:
    """The records in order. A last line that a live or killed run has not finished is left out."""
    path = directory / METRICS
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            records.append(from_json(_KINDS[fields["kind"]], fields))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise FormatError(
                f"{path}:{number}: not a record that chain-train writes; remove the line"
            ) from None
    return records


def _line(record: Record) -> str:
    kind = next(name for name, cls in _KINDS.items() if isinstance(record, cls))
    return json.dumps({"kind": kind} | _finite(dataclasses.asdict(record)))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

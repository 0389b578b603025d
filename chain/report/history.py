"""What an experiment's folder says about its run, finished or not."""

from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError
from chain.experiment.metrics import METRICS, ProgressRecord, SkippedRecord, StageRecord, read_metrics
from chain.experiment.record import read_settings
from chain.report.decodes import Decode, read_decodes


@dataclass(frozen=True)
class History:
    """`rounds` and `stages` are by stage, in the order of the run. `colour` is a CSS class."""

    name: str
    colour: str
    is_finished: bool
    settings: dict[str, str]
    rounds: dict[str, list[ProgressRecord]]
    stages: dict[str, StageRecord]
    skipped: list[SkippedRecord]
    decodes: list[Decode]

    @classmethod
    def read(cls, directory: Path, name: str, colour: str) -> "History":
        """A stage that a resumed run has repeated counts once."""
        if not (directory / METRICS).is_file():
            raise DataError(f"{directory}: has no {METRICS}; name a folder that chain-train wrote")
        rounds: dict[str, list[ProgressRecord]] = {}
        stages, skipped = {}, {}
        for record in read_metrics(directory):
            if isinstance(record, ProgressRecord):
                rounds.setdefault(record.stage, []).append(record)
            elif isinstance(record, StageRecord):
                stages[record.stage] = record
            else:
                skipped[record.stage, record.reason] = record
        is_finished, settings = (directory / "final.mdl").exists(), read_settings(directory) or {}
        return cls(
            name, colour, is_finished, settings, rounds, stages, [*skipped.values()], read_decodes(directory)
        )

    @property
    def seconds(self) -> dict[str, float]:
        """By stage. A resumed stage's own record covers only its last run, and its rounds all of them."""
        seconds = {name: stage.seconds for name, stage in self.stages.items()}
        return seconds | {name: max(r[-1].seconds, seconds.get(name, 0)) for name, r in self.rounds.items()}

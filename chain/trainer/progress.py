"""Training's progress: a bar on a terminal, and plain log lines elsewhere."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from chain.experiment.metrics import ProgressRecord

logger = logging.getLogger(__name__)

_BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


class Progress:
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def show(self, record: ProgressRecord) -> None:
        summary = f"objective {_number(record.train_objective)}"
        if record.valid_objective is not None:
            summary += f", validation {_number(record.valid_objective)}"
        summary += f", {record.frames_per_second:,.0f} frames/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(summary)
            return
        left = tqdm.format_interval(record.seconds * (record.num_steps / record.step - 1))
        place = f"{record.stage}: step {record.step}/{record.num_steps}, epoch {record.epoch:.1f}"
        logger.info("%s, %s, %s left", place, summary, left)


@contextmanager
def progress(stage: str, step: int, num_steps: int, *, shown: bool) -> Iterator[Progress]:
    hidden = not (shown and sys.stderr.isatty())
    with tqdm(
        desc=stage, initial=step, total=num_steps, bar_format=_BAR, disable=hidden, smoothing=0.02
    ) as bar:
        yield Progress(bar)


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4f}"

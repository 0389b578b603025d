"""A run's progress: one line for all its stages on a terminal, and elsewhere log lines during training."""

import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tqdm import tqdm

from chain.experiment.metrics import ProgressRecord

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_SECONDS, _INTERVALS = 0.2, 200
_COUNTED = "{desc} {percentage:3.0f}%|{bar}| {unit} left{postfix}"


class Progress:
    """The time left is that of the stage, at its median pace. So pauses to compile do not count."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._paces: deque[float] = deque(maxlen=_INTERVALS)  # seconds an item
        self._mark = time.perf_counter(), 0
        self._done = self._total = 0

    def begin(self, stage: str) -> None:
        self._bar.bar_format, self._bar.postfix = "{desc} ...", None
        self._bar.set_description_str(stage)

    def expect(self, total: int, done: int = 0) -> None:
        """Start to count the stage's items."""
        self._paces.clear()
        self._total, self._done, self._mark = total, done, (time.perf_counter(), done)

    def advance(self, count: int = 1) -> None:
        self._done += count
        (then, before), now = self._mark, time.perf_counter()
        if now - then >= _LEAST_SECONDS:
            self._paces.append((now - then) / (self._done - before))
            self._mark, bar = (now, self._done), self._bar
            if not bar.disable:
                bar.bar_format, bar.n, bar.total, bar.unit = _COUNTED, self._done, self._total, self._left()
                bar.refresh()

    def counting(self, items: Iterable[T], total: int) -> Iterator[T]:
        self.expect(total)
        for item in items:
            yield item
            self.advance()

    def show(self, record: ProgressRecord) -> None:
        summary = f"objective {_number(record.train_objective)}"
        if record.valid_objective is not None:
            summary += f", validation {_number(record.valid_objective)}"
        summary += f", {record.frames_per_second:,.0f} frames/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(summary)
            return
        place = f"{record.stage}: step {record.step}/{record.num_steps}, epoch {record.epoch:.1f}"
        logger.info("%s, %s, %s left", place, summary, self._left())

    def _left(self) -> str:
        """The first interval may be all compiling."""
        if len(self._paces) < 2 and self._done < self._total:
            return "?"
        return tqdm.format_interval(statistics.median_low(self._paces or [0]) * (self._total - self._done))


@contextmanager
def showing_progress(*, shown: bool) -> Iterator[Progress]:
    """The line makes way for each message of the log."""
    hidden = not (shown and sys.stderr.isatty())
    with (
        tqdm(bar_format="{desc}", disable=hidden, leave=False, dynamic_ncols=True) as bar,
        ExitStack() as stack,
    ):

        def make_way(_: logging.LogRecord) -> bool:
            bar.clear()
            return True

        for handler in (*logging.getLogger("chain").handlers, *logging.root.handlers):
            handler.addFilter(make_way)
            stack.callback(handler.removeFilter, make_way)
        yield Progress(bar)


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4f}"

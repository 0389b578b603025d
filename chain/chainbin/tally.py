"""Counting what a program that makes supervision or examples has done and skipped."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from chain.chainbin.example_tools import NoExamplesError

logger = logging.getLogger(__name__)


class Skip(Exception):
    """One entry of a table cannot be used. `reason` is shared by its like; `detail` is its own."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


NO_PATH = "no path through the normalization FST (estimate the phone LM on this data, and use one tree)"
TOO_MANY_PHONES = "too many phones for too few frames (check the transcripts and --frame-subsampling-factor)"
BAD_ALIGNMENT = "an alignment that cannot be used"
_FATAL_IF_COMMON = (NO_PATH, TOO_MANY_PHONES, BAD_ALIGNMENT)


@dataclass
class Tally:
    """`unit` is what is counted, such as "utterances"."""

    unit: str
    num_done: int = 0
    _skipped: Counter[str] = field(default_factory=Counter)
    _frames: Counter[str] = field(default_factory=Counter)

    @property
    def num_skipped(self) -> int:
        return self._skipped.total()

    def skip(self, key: str, skip: Skip, num_input_frames: int = 0) -> None:
        logger.warning("Skipping %s: %s", key, skip)
        self._skipped[skip.reason] += 1
        self._frames[skip.reason] += num_input_frames

    def finish(self, source: str) -> None:
        """Report what was skipped. Fails if nothing was done, or if no more had a path than had none."""
        for reason, count in self._skipped.most_common():
            hours = f" ({self._frames[reason] / 360_000:.3g} hours)" if self._frames[reason] else ""
            logger.warning("Skipped %d %s%s: %s", count, self.unit, hours, reason)
        if not self.num_done and not self._skipped:
            raise NoExamplesError(f"{source}: holds no {self.unit}; check the step that made it")
        if self.num_done <= sum(self._skipped[reason] for reason in _FATAL_IF_COMMON):
            total, commonest = self.num_done + self.num_skipped, self._skipped.most_common(1)[0][0]
            raise NoExamplesError(
                f"{source}: {self.num_skipped} of {total} {self.unit} failed, most for {commonest}"
            )

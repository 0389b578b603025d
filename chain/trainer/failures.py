"""How many dropped sequences and skipped steps training may go on with."""

import logging

from chain.errors import DataError
from chain.trainer.step import Totals

logger = logging.getLogger(__name__)

MAX_FAILURES = 0.2  # the share of sequences that may be dropped, or of steps that may be skipped
FEW_FAILURES = 2  # so many are never too many


def check_failures(totals: Totals, steps: int, sequences: int, where: str) -> None:
    """Warn of any failure among so many steps and sequences, and raise DataError if they are frequent."""
    if not (totals.dropped or totals.skipped_steps):
        return
    report = (
        f"{where}: {totals.skipped_steps} of {steps} steps were skipped (gradient not finite), "
        f"and {totals.dropped} of {sequences} sequences were dropped (no valid path)"
    )
    counts = (totals.skipped_steps, steps), (totals.dropped, sequences)
    if any(count > max(FEW_FAILURES, MAX_FAILURES * total) for count, total in counts):
        raise DataError(f"{report}; check the data, or lower the learning rate")
    logger.warning("%s", report)

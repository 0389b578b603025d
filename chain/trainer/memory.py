"""Going on when the device's memory runs short, by taking a minibatch in parts, each a step of its own."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.errors import ChainError
from chain.nnet.inputs import NnetInput
from chain.objective.numerator_split import sequence_graphs
from chain.supervision.supervision import Supervision
from chain.trainer.program import Prepared
from chain.trainer.step import Trainer

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """`prepared` is None if the minibatch is too large, or was when it was to be prepared."""

    minibatch: Minibatch
    prepared: Prepared | None


class Splitter:
    """Remembers the smallest minibatch that has not fitted, and halves all that are as large."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._device = trainer, trainer.device
        self._too_many_frames = math.inf

    def prepare(self, minibatch: Minibatch) -> Job:
        """For background threads. It decides nothing, so their timing has no effect on training."""
        try:
            return Job(minibatch, None if self._is_too_large(minibatch) else self._trainer.prepare(minibatch))
        except self._device.out_of_memory:
            return Job(minibatch, None)

    def run(self, job: Job, action: Callable[[Prepared], object]) -> None:
        """`action` must change nothing if it runs out of memory."""
        minibatch, prepared = job
        if not self._is_too_large(minibatch):
            try:
                action(prepared or self._trainer.prepare(minibatch))
                return
            except self._device.out_of_memory:
                self._note_failure(minibatch.supervision)
        for half in halves(minibatch):
            self.run(Job(half, None), action)

    def parts(self, minibatch: Minibatch) -> list[Minibatch]:
        """The minibatch in pieces that are not known to be too large."""
        if not self._is_too_large(minibatch):
            return [minibatch]
        return [part for half in halves(minibatch) for part in self.parts(half)]

    def _is_too_large(self, minibatch: Minibatch) -> bool:
        count, frames = minibatch.supervision.num_sequences, minibatch.supervision.frames_per_sequence
        return count > 1 and count * frames >= self._too_many_frames

    def _note_failure(self, supervision: Supervision) -> None:
        count, frames = supervision.num_sequences, supervision.frames_per_sequence
        if count == 1:
            raise ChainError(
                f"{self._device.name}: out of memory for one sequence of {frames} output frames; "
                "free some, or use a smaller network or shorter segments"
            ) from None
        self._too_many_frames = count * frames
        logger.warning(
            "Out of memory for %d sequences of %d frames; such minibatches are halved", count, frames
        )


def halves(minibatch: Minibatch) -> list[Minibatch]:
    whole = minibatch.supervision
    graphs, count = sequence_graphs(whole), whole.num_sequences

    def select(rows: slice) -> Minibatch:
        supervision = Supervision.per_sequence(
            [graphs[n] for n in range(count)[rows]],
            whole.lengths[rows],
            whole.label_dim,
            frames_per_sequence=whole.frames_per_sequence,
            weight=whole.weight,
        )
        weights = minibatch.deriv_weights
        return dataclasses.replace(
            minibatch,
            inputs={name: NnetInput(x.times, x.values[:, rows]) for name, x in minibatch.inputs.items()},
            supervision=supervision,
            deriv_weights=None if weights is None else np.ravel(weights.reshape(-1, count)[:, rows]),
            keys=minibatch.keys[rows] if len(minibatch.keys) == count else minibatch.keys,
        )

    return [select(slice(count // 2)), select(slice(count // 2, None))]

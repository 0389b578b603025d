"""One training stage: steps in rounds, with checkpoints, and then the average of the last rounds' models.

Everything that affects the result is a function of the step's number or is in the checkpoint. So a run that
is stopped anywhere and resumed with as many ranks ends with the same bytes.
"""

import functools
import itertools
import logging
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.errors import ChainError
from chain.experiment.metrics import MetricsLog, ProgressRecord
from chain.io.background import ordered_map, prefetch
from chain.nnet.nnet import Nnet
from chain.trainer.averaging import Averager
from chain.trainer.checkpoint import Checkpoint, DeferredSignals
from chain.trainer.failures import check_failures
from chain.trainer.memory import Job, Splitter
from chain.trainer.progress import Progress
from chain.trainer.ranks import Ranks
from chain.trainer.schedule import Schedule
from chain.trainer.step import Totals, Trainer

logger = logging.getLogger(__name__)

_PREPARERS, _AHEAD = 3, 4
_STATISTICS_STEPS = 50  # minibatches from which the final batchnorm statistics come


class MinibatchSource(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def epoch(self, epoch: int, start: int = 0, stride: int = 1) -> Iterator[Minibatch]: ...

    def validation(self) -> Iterator[Minibatch]: ...


@dataclass
class _Work:
    """What this process has trained on since its last record."""

    steps: int = 0
    sequences: int = 0
    frames: int = 0
    began: float = field(default_factory=time.perf_counter)

    def add(self, minibatch: Minibatch) -> None:
        self.steps += 1
        self.sequences += minibatch.supervision.num_sequences
        self.frames += int(minibatch.supervision.lengths.sum()) * minibatch.frame_subsampling_factor


@dataclass
class TrainingLoop:
    """Every rank runs one. Rank 0 alone has `metrics`, and measures, validates and writes."""

    stage: str
    trainer: Trainer
    source: MinibatchSource
    schedule: Schedule
    ranks: Ranks
    metrics: MetricsLog | None
    progress: Progress
    checkpoint_path: Path
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self._splitter, self._averager = Splitter(self.trainer), Averager(self.trainer, self.ranks)
        weights = self.trainer.parameters.weights
        self._weights = self.trainer.device.pinned(weights.shape, weights.dtype)

    def run(self) -> Nnet | None:
        """Train from the checkpoint, if there is one, to the end. Rank 0 gets the final network."""
        state = self._resume()
        with DeferredSignals() as signals:
            self._train(state, signals)
        if state.step < self.schedule.num_steps:  # the signal was another rank's, or its handler has returned
            raise ChainError(f"{self.stage}: stopped by a signal; run it again to go on")
        return self._final_network(state) if self.ranks.is_first else None

    def _resume(self) -> Checkpoint:
        if self.ranks.share(self.checkpoint_path.exists()):
            state = Checkpoint.load(self.checkpoint_path)
            self.trainer.restore(state.trainer)
        else:
            state = Checkpoint(round_start=self._fetch_weights().copy())
        if self.metrics is None:
            self.trainer.take_totals()  # they are rank 0's
            return Checkpoint(state.step)
        self.metrics.rewind(self.stage, state.step)
        if state.step:
            logger.info("%s: resuming after step %d of %d", self.stage, state.step, self.schedule.num_steps)
        return state

    def _train(self, state: Checkpoint, signals: DeferredSignals) -> None:
        schedule, ranks, work, saved = self.schedule, self.ranks, _Work(), time.monotonic()
        self.progress.expect(schedule.num_steps, state.step)
        with closing(self._jobs(self._minibatches(state.step))) as jobs:
            while span := schedule.span(state.step):
                for step, job in zip(schedule.share(span, ranks.rank), jobs, strict=False):
                    self._step(step, job, work)
                is_stopping = any(ranks.gather(signals.received is not None))
                self._averager.average()
                state.step = span.stop
                self.progress.advance(len(span))
                if schedule.ends_round(state.step):
                    works, work = ranks.gather(work), _Work()
                    if self.metrics is not None:
                        self.metrics.write(record := self._end_round(state, works))
                        self.progress.show(record)
                        work = _Work()
                if ranks.is_first and (is_stopping or time.monotonic() - saved >= self.checkpoint_seconds):
                    self._save(state, is_stopping)
                    saved = time.monotonic()
                if is_stopping:
                    ranks.share(None)  # a rank that left sooner would have the launcher kill rank 0
                    return

    def _step(self, step: int, job: Job, work: _Work) -> None:
        if not work.steps:
            self.trainer.set_dropout(self.schedule.dropout(step))
        rate = self.schedule.learning_rate(step) * self.ranks.size
        self._splitter.run(job, functools.partial(self.trainer.step, learning_rate=rate))
        work.add(job.minibatch)

    def _save(self, state: Checkpoint, is_stopping: bool) -> None:
        state.trainer = self.trainer.state(state.trainer)
        state.save(self.checkpoint_path)
        if is_stopping:
            logger.info(
                "%s: saved after step %d; the same command goes on from there", self.stage, state.step
            )

    def _minibatches(self, steps_done: int) -> Iterator[Minibatch]:
        """Those of this rank's remaining steps."""
        steps = self.schedule.share(range(steps_done, self.schedule.num_steps), self.ranks.rank)
        size = self.source.steps_per_epoch
        while steps:
            epoch, start = divmod(steps[0], size)
            count = min(len(range(start, size, steps.step)), len(steps))
            yield from itertools.islice(self.source.epoch(epoch, start, steps.step), count)
            steps = steps[count:]

    def _jobs(self, minibatches: Iterable[Minibatch]) -> Generator[Job, None, None]:
        return prefetch(ordered_map(self._splitter.prepare, minibatches, _PREPARERS, _AHEAD), _AHEAD)

    def _fetch_weights(self) -> np.ndarray:
        """Valid until the next call."""
        return self.trainer.device.to_host(self.trainer.parameters.weights, self._weights)

    def _end_round(self, state: Checkpoint, works: list[_Work]) -> ProgressRecord:
        train = self.trainer.take_totals()
        # The round may have begun in an earlier run.
        sequences = sum(work.sequences for work in works) * train.steps // sum(work.steps for work in works)
        check_failures(train, train.steps, sequences, self.stage)
        weights, layers = self._fetch_weights(), self.trainer.parameters.layers
        change = {
            name: _advance(state.round_start[layer.span], weights[layer.span])
            for name, layer in layers.items()
            if layer.component.updatable
        }
        if self.schedule.is_averaged(state.step):
            if not state.num_averaged:
                state.weight_sum = np.zeros(weights.size)
            state.weight_sum += weights
            state.num_averaged += 1
        valid = self._validate()
        seconds = time.perf_counter() - works[0].began
        state.seconds += seconds
        return ProgressRecord(
            stage=self.stage,
            step=state.step,
            num_steps=self.schedule.num_steps,
            epoch=state.step / self.source.steps_per_epoch,
            seconds=state.seconds,
            learning_rate=self.schedule.learning_rate(state.step - 1),
            dropout=self.schedule.dropout(state.step - 1),
            frames_per_second=sum(work.frames for work in works) / seconds,
            train_objective=_per_frame(train.objf, train),
            train_xent=_per_frame(train.xent_objf, train),
            valid_objective=_per_frame(valid.objf, valid),
            valid_xent=_per_frame(valid.xent_objf, valid),
            dropped_sequences=train.dropped,
            skipped_steps=train.skipped_steps,
            parameter_change=change,
        )

    def _validate(self) -> Totals:
        with closing(self._jobs(self.source.validation())) as jobs:
            for job in jobs:
                self._splitter.run(job, self.trainer.evaluate)
        return self.trainer.take_totals()

    def _final_network(self, state: Checkpoint) -> Nnet:
        mean = (state.weight_sum / state.num_averaged).astype(np.float32)
        self.trainer.restore(self.trainer.state() | {"weights": mean})
        self.trainer.set_dropout(0.0)
        minibatches = itertools.islice(self.source.epoch(0), _STATISTICS_STEPS)
        parts = itertools.chain.from_iterable(map(self._splitter.parts, minibatches))
        self.trainer.recompute_statistics(map(self.trainer.prepare, parts))
        valid = self._validate()
        score = f"; its validation objective is {valid.objf / valid.weight:.4f}" if valid.weight else ""
        logger.info(
            "%s: the model is the mean of the last %d rounds%s", self.stage, state.num_averaged, score
        )
        return self.trainer.nnet()


def _advance(before: np.ndarray, after: np.ndarray) -> float:
    """Overwrite `before` with `after`, and return the norm of their difference relative to the larger."""
    norm = max(np.linalg.norm(before), np.linalg.norm(after))
    before -= after
    change = np.linalg.norm(before)
    before[:] = after
    return float(change / norm) if norm else 0.0


def _per_frame(value: float, totals: Totals) -> float | None:
    return value / totals.weight if totals.weight else None

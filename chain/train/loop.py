"""One training stage: steps in rounds, with checkpoints, and then the average of the last rounds' models.

Everything that affects the result is a function of the step's number or is in the checkpoint. So a run that
is stopped anywhere and resumed ends with the same bytes.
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

from chain.data.minibatch import Minibatch
from chain.errors import ChainError
from chain.experiment.metrics import MetricsLog, ProgressRecord
from chain.io.background import ordered_map, prefetch
from chain.nnet.nnet import Nnet
from chain.train.checkpoint import Arrays, Checkpoint, DeferredSignals
from chain.train.failures import check_failures
from chain.train.memory import Job, Splitter
from chain.train.progress import progress
from chain.train.schedule import Schedule
from chain.train.step import Totals, Trainer

logger = logging.getLogger(__name__)

_PREPARERS, _AHEAD = 3, 4
_STATISTICS_STEPS = 50  # minibatches from which the final batchnorm statistics come


class MinibatchSource(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Minibatch]: ...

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
    stage: str
    trainer: Trainer
    source: MinibatchSource
    schedule: Schedule
    metrics: MetricsLog
    checkpoint_path: Path
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self.splitter = Splitter(self.trainer)

    def run(self) -> Nnet:
        """Train from the checkpoint, if there is one, to the end. Returns the final network."""
        state = self._resume()
        with DeferredSignals() as signals:
            self._train(state, signals)
        if state.step < self.schedule.num_steps:  # the caller's own signal handler has returned
            raise ChainError(f"{self.stage}: stopped by a signal; run it again to go on")
        return self._final_network(state)

    def _resume(self) -> Checkpoint:
        if self.checkpoint_path.exists():
            state = Checkpoint.load(self.checkpoint_path)
            self.trainer.restore(state.trainer)
            logger.info("%s: resuming after step %d of %d", self.stage, state.step, self.schedule.num_steps)
        else:
            state = Checkpoint(round_start=_parameters(self.trainer.nnet()))
        self.metrics.rewind(self.stage, state.step)
        return state

    def _train(self, state: Checkpoint, signals: DeferredSignals) -> None:
        schedule, work, saved = self.schedule, _Work(), time.monotonic()
        minibatches = itertools.islice(self._minibatches(state.step), schedule.num_steps - state.step)
        with (
            closing(self._jobs(minibatches)) as jobs,
            progress(self.stage, state.step, schedule.num_steps) as bar,
        ):
            for job in jobs:
                if not work.steps:
                    self.trainer.set_dropout(schedule.dropout(state.step))
                rate = schedule.learning_rate(state.step)
                self.splitter.run(job, functools.partial(self.trainer.step, learning_rate=rate))
                state.step += 1
                work.add(job.minibatch)
                bar.advance()
                if schedule.ends_round(state.step):
                    bar.show(self._end_round(state, work))
                    work = _Work()
                is_stopping = signals.received is not None
                if is_stopping or time.monotonic() - saved >= self.checkpoint_seconds:
                    state.trainer = self.trainer.state()
                    state.save(self.checkpoint_path)
                    saved = time.monotonic()
                if is_stopping:
                    logger.info(
                        "%s: saved after step %d; the same command goes on from there", self.stage, state.step
                    )
                    return

    def _minibatches(self, step: int) -> Iterator[Minibatch]:
        """Those from `step` on, without end."""
        first, start = divmod(step, self.source.steps_per_epoch)
        for epoch in itertools.count(first):
            yield from self.source.epoch(epoch, start if epoch == first else 0)

    def _jobs(self, minibatches: Iterable[Minibatch]) -> Generator[Job, None, None]:
        return prefetch(ordered_map(self.splitter.prepare, minibatches, _PREPARERS, _AHEAD), _AHEAD)

    def _end_round(self, state: Checkpoint, work: _Work) -> ProgressRecord:
        train = self.trainer.take_totals()
        sequences = work.sequences * train.steps // work.steps  # the round may have begun in an earlier run
        check_failures(train, train.steps, sequences, self.stage)
        parameters = _parameters(self.trainer.nnet())
        change = {name: _relative_change(state.round_start[name], now) for name, now in parameters.items()}
        state.round_start = parameters
        if self.schedule.is_averaged(state.step):
            state.sums = {
                name: now.astype(np.float64) + state.sums.get(name, 0) for name, now in parameters.items()
            }
            state.num_averaged += 1
        valid = self._validate()
        seconds = time.perf_counter() - work.began
        state.seconds += seconds
        record = ProgressRecord(
            stage=self.stage,
            step=state.step,
            num_steps=self.schedule.num_steps,
            epoch=state.step / self.source.steps_per_epoch,
            seconds=state.seconds,
            learning_rate=self.schedule.learning_rate(state.step - 1),
            dropout=self.schedule.dropout(state.step - 1),
            frames_per_second=work.frames / seconds,
            train_objective=_per_frame(train.objf, train),
            train_xent=_per_frame(train.xent_objf, train),
            valid_objective=_per_frame(valid.objf, valid),
            valid_xent=_per_frame(valid.xent_objf, valid),
            dropped_sequences=train.dropped,
            skipped_steps=train.skipped_steps,
            parameter_change=change,
        )
        self.metrics.write(record)
        return record

    def _validate(self) -> Totals:
        with closing(self._jobs(self.source.validation())) as jobs:
            for job in jobs:
                self.splitter.run(job, self.trainer.evaluate)
        return self.trainer.take_totals()

    def _final_network(self, state: Checkpoint) -> Nnet:
        nnet = self.trainer.nnet()
        for name, component in nnet.updatable_components().items():
            mean = state.sums[name] / state.num_averaged
            for array in component.parameters:
                array[...], mean = mean[: array.size].reshape(array.shape), mean[array.size :]
        self.trainer.load(nnet)
        self.trainer.set_dropout(0.0)
        minibatches = itertools.islice(self.source.epoch(0), _STATISTICS_STEPS)
        parts = itertools.chain.from_iterable(map(self.splitter.parts, minibatches))
        self.trainer.recompute_statistics(map(self.trainer.prepare, parts))
        valid = self._validate()
        score = f"; its validation objective is {valid.objf / valid.weight:.4f}" if valid.weight else ""
        logger.info(
            "%s: the model is the mean of the last %d rounds%s", self.stage, state.num_averaged, score
        )
        return self.trainer.nnet()


def _parameters(nnet: Nnet) -> Arrays:
    """One vector for each component that has parameters."""
    components = nnet.updatable_components().items()
    return {name: np.concatenate([array.ravel() for array in c.parameters]) for name, c in components}


def _relative_change(before: np.ndarray, after: np.ndarray) -> float:
    norm = max(np.linalg.norm(before), np.linalg.norm(after))
    return float(np.linalg.norm(after - before) / norm) if norm else 0.0


def _per_frame(value: float, totals: Totals) -> float | None:
    return value / totals.weight if totals.weight else None

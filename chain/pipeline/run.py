"""What the stages of one `chain-train` run share: folder, options, device, metrics, ranks and progress."""

import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.experiment.metrics import MetricsLog, SkippedRecord, StageRecord
from chain.experiment.record import Record
from chain.io.text import write_lines
from chain.nnet.model import AcousticModel, write_model
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe
from chain.pipeline.task import Task, load_kernels
from chain.trainer.lda import estimate_lda
from chain.trainer.loop import MinibatchSource
from chain.trainer.progress import Progress
from chain.trainer.ranks import Ranks
from cudamatrix.device import Device

logger = logging.getLogger(__name__)

Details = dict[str, int | float | str]


@dataclass(frozen=True)
class Run:
    directory: Path
    opts: TrainOptions
    device: Device
    ranks: Ranks
    progress: Progress
    record: Record | None  # what the folder was begun with, if this run resumes it
    use_spare_cores: Callable[[], None]  # is called when training begins

    @cached_property
    def metrics(self) -> MetricsLog:
        return MetricsLog(self.directory)

    @property
    def is_finished(self) -> bool:
        return (self.directory / "final.mdl").exists()

    @property
    def work(self) -> Path:
        """The folder of what is needed only until the final model is written."""
        return self.directory / "work"

    @property
    def _checkpoint(self) -> Path:
        return self.work / "training_checkpoint.npz"

    @contextmanager
    def stage(self, name: str) -> Iterator[Details]:
        """Time a stage, and log and record what it puts in the yielded dictionary."""
        began, details = time.perf_counter(), Details()
        self.progress.begin(name)
        yield details
        record = StageRecord(name, time.perf_counter() - began, details)
        self.metrics.write(record)
        facts = "".join(f", {key}: {value}" for key, value in details.items())
        logger.info("%s: done in %.1f s%s", name, record.seconds, facts)

    def report_skipped(self, stage: str, reasons: dict[str, str], total: int, unit: str) -> None:
        """List what a stage has left out, given the reasons by key. Raise if that is too much."""
        if not reasons:
            return
        path = self.directory / f"skipped_{stage.replace(' ', '_')}.txt"
        write_lines(path, (f"{key} {reason}" for key, reason in sorted(reasons.items())))
        counts = Counter(reasons.values())
        summary = "; ".join(f"{count} of {total} {unit} {reason}" for reason, count in counts.items())
        if len(reasons) == total or len(reasons) > math.ceil(self.opts.check.max_skipped * total):
            raise DataError(f"{stage}: {summary}; check those in {path}, or raise --max-skipped")
        logger.warning("%s: %s; they are skipped, and listed in %s", stage, summary, path)
        for reason, count in counts.items():
            self.metrics.write(SkippedRecord(stage, reason, count, total, unit))

    def read_graph(self, nnet: Nnet) -> DenominatorGraph:
        path = Experiment.open(self.directory, needs=()).path("den_fst")
        return DenominatorGraph.read(path, nnet.dim("output"))

    def load_kernels(self, nnet: Nnet, graph: DenominatorGraph, size: int, factor: int) -> None:
        """Start to compile the GPU's kernels for `train_model`. Faults are left to it: its shapes differ."""
        if self.device.is_gpu and not self._checkpoint.exists():
            with suppress(Exception):
                load_kernels(nnet, graph, self.opts, self.device, size, factor)
            gc.collect()

    def train_model(
        self, nnet: Nnet, graph: DenominatorGraph, source: MinibatchSource, recipe: Recipe
    ) -> None:
        """Train from `nnet` or the checkpoint, and write the folder's final.mdl."""
        stage, opts, experiment = "training", self.opts, Experiment.open(self.directory, needs=())
        if not opts.init:
            estimate_lda(nnet, lambda: source.epoch(0))
        task = Task(stage, nnet, graph, source, recipe, opts, self._checkpoint)
        schedule, ranks = task.schedule(self.ranks.size), self.ranks
        size = f"{nnet.num_parameters():,} parameters, {schedule.num_steps} steps"
        if ranks.size > 1:
            size += f" over {ranks.size} ranks, --average-period={schedule.span_steps // ranks.size}"
        logger.info("%s: %s: %s", stage, size, recipe.describe(with_network=not (opts.xconfig or opts.init)))
        with self.stage(stage) as details:
            ranks.share(task)
            self.use_spare_cores()
            final = task.run(self.device, ranks, self.metrics, self.progress)
            assert final is not None, "rank 0 runs the stages"
            for name, component in nnet.updatable_components().items():  # nothing stays frozen in the file
                final.updatable_components()[name].learning_rate_factor = component.learning_rate_factor
            final.set_learning_rate(recipe.final_learning_rate)
            write_model(self.directory / "final.mdl", AcousticModel(experiment.transition_model, final))
            details.update(parameters=final.num_parameters(), device=self.device.name, ranks=ranks.size)

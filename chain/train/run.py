"""What the stages of one `chain-train` run share: its folder, options, device and metrics."""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.experiment.metrics import MetricsLog, SkippedRecord, StageRecord
from chain.io.text import write_lines
from chain.nnet.model import AcousticModel, write_model
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.train.loop import MinibatchSource, TrainingLoop
from chain.train.network import with_learning_rate_factors
from chain.train.options import TrainOptions
from chain.train.recipe import Recipe
from chain.train.schedule import Schedule
from chain.train.step import StepOptions, Trainer
from cudamatrix.device import Device

logger = logging.getLogger(__name__)

Details = dict[str, int | float | str]


@dataclass(frozen=True)
class Run:
    directory: Path
    opts: TrainOptions
    device: Device
    metrics: MetricsLog

    @property
    def work(self) -> Path:
        """The folder of what is needed only until the final model is written."""
        return self.directory / "work"

    @contextmanager
    def stage(self, name: str) -> Iterator[Details]:
        """Time a stage, and log and record what it puts in the yielded dictionary."""
        began, details = time.perf_counter(), Details()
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

    def train_model(
        self, stage: str, folder: Path, nnet: Nnet, source: MinibatchSource, recipe: Recipe
    ) -> None:
        """Train from `nnet` or the stage's checkpoint, on the folder's graphs, and write its final.mdl."""
        opts, experiment = self.opts, Experiment.open(folder, needs=())
        num_steps = math.ceil(recipe.epochs * source.steps_per_epoch)
        rates = recipe.initial_learning_rate, recipe.final_learning_rate
        schedule = Schedule(num_steps, *rates, opts.dropout, opts.average_last)
        checkpoint = self.work / f"{stage.replace(' ', '_')}_checkpoint.npz"
        size = f"{nnet.num_parameters():,} parameters, {num_steps} steps"
        logger.info("%s: %s: %s", stage, size, recipe.describe(with_network=not (opts.xconfig or opts.init)))
        with self.stage(stage) as details:
            trainer = self._trainer(
                nnet, DenominatorGraph.read(experiment.path("den_fst"), nnet.dim("output"))
            )
            loop = TrainingLoop(
                stage, trainer, source, schedule, self.metrics, checkpoint, opts.checkpoint_seconds
            )
            final = loop.run()
            for name, component in nnet.updatable_components().items():  # nothing stays frozen in the file
                final.updatable_components()[name].learning_rate_factor = component.learning_rate_factor
            final.set_learning_rate(recipe.final_learning_rate)
            write_model(folder / "final.mdl", AcousticModel(experiment.transition_model, final))
            details.update(parameters=final.num_parameters(), device=self.device.name)

    def _trainer(self, nnet: Nnet, graph: DenominatorGraph) -> Trainer:
        opts, objective = self.opts, self.opts.objective
        if objective.xent_regularize and "output-xent" not in nnet.nodes:
            logger.warning("The model has no output-xent, so it is trained with --xent-regularize=0")
            objective = dataclasses.replace(objective, xent_regularize=0.0)
        step_opts = StepOptions(
            max_param_change=opts.max_param_change,
            backstitch_training_scale=opts.backstitch_training_scale,
            precision=opts.precision,
            srand=opts.srand,
        )
        slowed = with_learning_rate_factors(nnet, opts.learning_rate_factors)
        return Trainer(slowed, graph, objective, step_opts, self.device)

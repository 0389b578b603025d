"""A training stage as rank 0 hands it to the others: all that they need, with the data left in its files."""

import dataclasses
import gc
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from chain.experiment.metrics import MetricsLog
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.objective.numerator_batch import LEAST_CAPACITY
from chain.pipeline.network import with_learning_rate_factors
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe
from chain.trainer.loop import MinibatchSource, TrainingLoop
from chain.trainer.program import XENT_OUTPUT, Shape
from chain.trainer.progress import Progress
from chain.trainer.ranks import Ranks
from chain.trainer.schedule import Schedule
from chain.trainer.step import StepOptions, Trainer
from cudamatrix.device import Device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    stage: str
    nnet: Nnet
    graph: DenominatorGraph
    source: MinibatchSource
    recipe: Recipe
    opts: TrainOptions
    checkpoint: Path

    def schedule(self, num_ranks: int) -> Schedule:
        return Schedule(
            num_steps=math.ceil(self.recipe.epochs * self.source.steps_per_epoch),
            initial_learning_rate=self.recipe.initial_learning_rate,
            final_learning_rate=self.recipe.final_learning_rate,
            peak_dropout=self.recipe.dropout,
            average_last=self.opts.average_last,
            num_parameters=self.nnet.num_parameters(),
            num_ranks=num_ranks,
            average_period=self.opts.average_period,
        )

    def run(
        self, device: Device, ranks: Ranks, metrics: MetricsLog | None, progress: Progress
    ) -> Nnet | None:
        """Rank 0 gives its `metrics`, and gets the final network."""
        if self.opts.objective.xent_regularize and XENT_OUTPUT not in self.nnet.nodes:
            logger.warning("The model has no output-xent, so it is trained with --xent-regularize=0")
        trainer = _trainer(self.nnet, self.graph, self.opts, device, ranks.rank)
        schedule = self.schedule(ranks.size)
        saving = self.checkpoint, self.opts.checkpoint_seconds
        final = TrainingLoop(
            self.stage, trainer, self.source, schedule, ranks, metrics, progress, *saving
        ).run()
        # A trainer and its cached programs refer to each other, and the next stage needs their memory.
        device.synchronize()
        del trainer
        gc.collect()
        return final


def load_kernels(
    nnet: Nnet, graph: DenominatorGraph, opts: TrainOptions, device: Device, size: int, factor: int
) -> None:
    """Start to compile what a task will need for minibatches of `size` chunks."""
    shape = Shape(size, opts.chunk_width // factor, factor, LEAST_CAPACITY)
    _trainer(nnet, graph, opts, device, 0).load_kernels(shape)


def _trainer(nnet: Nnet, graph: DenominatorGraph, opts: TrainOptions, device: Device, rank: int) -> Trainer:
    objective = opts.objective
    if XENT_OUTPUT not in nnet.nodes:
        objective = dataclasses.replace(objective, xent_regularize=0.0)
    step_opts = StepOptions(
        max_param_change=opts.max_param_change,
        l2_regularize_factor=opts.l2_regularize_factor,
        backstitch_training_scale=opts.backstitch_training_scale,
        precision=opts.precision,
        srand=opts.srand + rank,
    )
    slowed = with_learning_rate_factors(nnet, opts.learning_rate_factors)
    return Trainer(slowed, graph, objective, step_opts, device)

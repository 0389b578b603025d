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
from chain.pipeline.network import with_learning_rate_factors
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe
from chain.trainer.loop import MinibatchSource, TrainingLoop
from chain.trainer.ranks import Ranks
from chain.trainer.schedule import Schedule
from chain.trainer.step import StepOptions, Trainer
from cudamatrix.device import Device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    stage: str
    nnet: Nnet
    den_fst: Path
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

    def run(self, device: Device, ranks: Ranks, metrics: MetricsLog | None) -> Nnet | None:
        """Rank 0 gives its `metrics`, and gets the final network."""
        trainer, schedule = self._trainer(device, ranks), self.schedule(ranks.size)
        saving = self.checkpoint, self.opts.checkpoint_seconds
        final = TrainingLoop(self.stage, trainer, self.source, schedule, ranks, metrics, *saving).run()
        # A trainer and its cached programs refer to each other, and the next stage needs their memory.
        device.synchronize()
        del trainer
        gc.collect()
        return final

    def _trainer(self, device: Device, ranks: Ranks) -> Trainer:
        opts, objective = self.opts, self.opts.objective
        if objective.xent_regularize and "output-xent" not in self.nnet.nodes:
            logger.warning("The model has no output-xent, so it is trained with --xent-regularize=0")
            objective = dataclasses.replace(objective, xent_regularize=0.0)
        step_opts = StepOptions(
            max_param_change=opts.max_param_change,
            l2_regularize_factor=opts.l2_regularize_factor,
            backstitch_training_scale=opts.backstitch_training_scale,
            precision=opts.precision,
            srand=opts.srand + ranks.rank,
        )
        graph = DenominatorGraph.read(self.den_fst, self.nnet.dim("output"))
        slowed = with_learning_rate_factors(self.nnet, opts.learning_rate_factors)
        return Trainer(slowed, graph, objective, step_opts, device)

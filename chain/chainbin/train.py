"""One job of one of Kaldi's training iterations: a pass over a table of merged examples."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass

from chain.chainbin.inputs import Examples, checked, load, open_examples, prepare_jobs
from chain.chainbin.log import NO_TOTALS, add_totals, log_interval, log_training
from chain.errors import DataError, OptionError
from chain.io.files import check_writable
from chain.nnet.model import write_model
from chain.objective.options import ChainTrainingOptions
from chain.options import UseGpu, group, option
from chain.trainer.failures import check_failures
from chain.trainer.memory import Splitter
from chain.trainer.step import StepOptions, Totals, Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions:
    use_gpu: UseGpu = option("yes", "Whether to use a GPU")
    binary: bool = option(True, "Write the network in binary")
    print_interval: int = option(100, "Minibatches between lines that show the objective", minimum=1)
    store_component_stats: bool = option(True, "Keep the statistics of batchnorm and ReLUs; must be true")
    objective: ChainTrainingOptions = group(ChainTrainingOptions())
    step: StepOptions = group(StepOptions())

    def __post_init__(self) -> None:
        if not self.store_component_stats:
            raise OptionError("--store-component-stats=false is not supported: decoding needs the statistics")


def train_on_examples(nnet_in: str, den_fst: str, examples: str, nnet_out: str, opts: JobOptions) -> None:
    """Train at the network's own learning rates. `nnet_out` is written only if every example was read."""
    check_writable(nnet_out)
    with open_examples(examples) as minibatches:
        nnet, graph, device = load(nnet_in, den_fst, opts.use_gpu)
        trainer = Trainer(nnet, graph, opts.objective, opts.step, device)
        logger.info("Training on %s in %s", device.name, trainer.precision)
        totals = _train(trainer, checked(minibatches, graph), opts)
    if not totals.weight or totals.skipped_steps == totals.steps:
        raise DataError(
            f"{examples}: no minibatch gave an update; check the examples and the model {nnet_in}"
        )
    log_training(totals, opts.objective.xent_regularize > 0)
    write_model(nnet_out, trainer.nnet(), binary=opts.binary)
    logger.info("Wrote raw model to %s", nnet_out)


def _train(trainer: Trainer, examples: Examples, opts: JobOptions) -> Totals:
    """The host waits for the device only once in each print interval."""
    splitter, totals, start = Splitter(trainer), NO_TOTALS, time.monotonic()
    done = sequences = 0
    with closing(prepare_jobs(splitter, examples)) as jobs:
        for job in jobs:
            if done and done % opts.print_interval == 0:
                interval = trainer.take_totals()
                log_interval(
                    interval, opts.objective.xent_regularize > 0, done - opts.print_interval, done - 1
                )
                totals = add_totals(totals, interval)
            splitter.run(job, trainer.step)
            done, sequences = done + 1, sequences + job.minibatch.supervision.num_sequences
    totals = add_totals(totals, trainer.take_totals())
    logger.info("Used %d minibatches with %d sequences in %.3f s", done, sequences, time.monotonic() - start)
    check_failures(totals, totals.steps, sequences, "training")
    return totals

"""The objective of a network on a table of examples, and the choice among averages of the last networks."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from chain.chainbin.inputs import Examples, checked, load, open_examples, prepare_jobs
from chain.chainbin.log import log_probability
from chain.egs.minibatch import to_minibatch
from chain.errors import DataError
from chain.io.files import check_writable
from chain.nnet.components.dropout import (
    DropoutComponent,
    GeneralDropoutComponent,
    SpecAugmentTimeMaskComponent,
)
from chain.nnet.components.nonlinear import BatchNormComponent
from chain.nnet.config_line import located
from chain.nnet.device_nnet import PRECISION_HELP, Precision
from chain.nnet.model import read_nnet, write_model
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.objective.options import ChainTrainingOptions
from chain.options import UseGpu, group, option
from chain.trainer.memory import Job, Splitter
from chain.trainer.step import StepOptions, Totals, Trainer
from cudamatrix.device import Device

logger = logging.getLogger(__name__)

_DROPOUTS = DropoutComponent, GeneralDropoutComponent, SpecAugmentTimeMaskComponent


@dataclass(frozen=True)
class EvaluationOptions:
    use_gpu: UseGpu = option("no", "Whether to use a GPU")
    precision: Precision = option("auto", PRECISION_HELP)
    batchnorm_test_mode: bool = option(True, "Normalise by the stored statistics, not the minibatch's")
    dropout_test_mode: bool = option(True, "Turn dropout and SpecAugment off")
    objective: ChainTrainingOptions = group(ChainTrainingOptions())


@dataclass(frozen=True)
class CombineOptions:
    binary: bool = option(True, "Write the network in binary")
    max_objective_evaluations: int = option(30, "Most averages to try; more networks go in groups", minimum=1)
    evaluation: EvaluationOptions = group(EvaluationOptions(use_gpu="yes", batchnorm_test_mode=False))


class _Evaluator:
    def __init__(self, nnet: Nnet, graph: DenominatorGraph, device: Device, opts: EvaluationOptions) -> None:
        nnet = nnet.copy()
        for component in nnet.components.values():
            if isinstance(component, BatchNormComponent):
                component.test_mode |= opts.batchnorm_test_mode
            elif isinstance(component, _DROPOUTS):
                component.test_mode |= opts.dropout_test_mode
        self.trainer = Trainer(nnet, graph, opts.objective, StepOptions(precision=opts.precision), device)
        self.splitter = Splitter(self.trainer)

    def totals(self, jobs: Iterable[Job]) -> Totals:
        for job in jobs:
            self.splitter.run(job, lambda prepared: self.trainer.evaluate(prepared, test_mode=False))
        totals = self.trainer.take_totals()
        if totals.dropped:
            logger.warning("%d sequences with no valid path were left out", totals.dropped)
        return totals


def compute_prob(nnet_in: str, den_fst: str, examples: str, opts: EvaluationOptions) -> None:
    """Log the objective per frame."""
    with open_examples(examples) as minibatches:
        nnet, graph, device = load(nnet_in, den_fst, opts.use_gpu)
        evaluator = _Evaluator(nnet, graph, device, opts)
        with closing(prepare_jobs(evaluator.splitter, checked(minibatches, graph))) as jobs:
            totals = evaluator.totals(jobs)
    if not totals.weight:
        raise _nothing_valid(examples, nnet_in)
    log_probability(totals, opts.objective.xent_regularize > 0)


def combine(
    den_fst: str, nnets_in: Sequence[str], examples: str, nnet_out: str, opts: CombineOptions
) -> None:
    """Write the best of the means of the first 1, 2, ... networks, with new batchnorm statistics."""
    check_writable(nnet_out)
    evaluation = opts.evaluation
    with open_examples(examples) as stream:
        average, graph, device = load(nnets_in[0], den_fst, evaluation.use_gpu)
        minibatches = list(checked(stream, graph))
    logger.info("Read %d examples.", len(minibatches))
    evaluator = _Evaluator(average, graph, device, evaluation)
    jobs = list(prepare_jobs(evaluator.splitter, minibatches))

    def objective(nnet: Nnet) -> float:
        """Kaldi's measure: the mean over the outputs that are in use."""
        evaluator.trainer.load(nnet)
        totals, outputs = evaluator.totals(jobs), 2 if evaluation.objective.xent_regularize else 1
        total = totals.objf + totals.l2_term + totals.xent_objf
        return total / (outputs * totals.weight) if totals.weight and math.isfinite(total) else -math.inf

    initial = objective(average)
    logger.info("objective function using the last model is %g", initial)
    best, best_objective, best_count = average, initial, 1
    stride = math.ceil(len(nnets_in) / opts.max_objective_evaluations)
    for count, name in enumerate(nnets_in[1:], start=2):
        nnet = read_nnet(name)
        with located(f"{nnets_in[0]} and {name}"):
            average = Nnet.average([average, nnet], [count - 1, 1])
        if (count - 1) % stride == 0 or count == len(nnets_in):
            value = objective(average)
            logger.info("Combining last %d models, objective function is %g", count, value)
            if value > best_objective:
                best, best_objective, best_count = average, value, count
    if best_objective == -math.inf:
        raise _nothing_valid(examples, nnets_in[0])
    logger.info(
        "Combining %d nnets, objective function changed from %g to %g", best_count, initial, best_objective
    )
    if any(isinstance(component, BatchNormComponent) for component in best.components.values()):
        best = _with_new_statistics(best, graph, device, minibatches, evaluation.precision)
    write_model(nnet_out, best, binary=opts.binary)
    logger.info("Finished combining neural nets, wrote model to %s", nnet_out)


def _with_new_statistics(
    nnet: Nnet, graph: DenominatorGraph, device: Device, examples: Examples, precision: Precision
) -> Nnet:
    logger.info("Recomputing stats on nnet (affects batch-norm)")
    both_branches = ChainTrainingOptions(xent_regularize=float("output-xent" in nnet.nodes))
    trainer = Trainer(nnet, graph, both_branches, StepOptions(precision=precision), device)
    trainer.recompute_statistics(trainer.prepare(to_minibatch(example, key)) for key, example in examples)
    return trainer.nnet()


def _nothing_valid(examples: str, nnet_in: str) -> DataError:
    return DataError(
        f"{examples}: no sequence has a finite objective; check the examples and the model {nnet_in}"
    )

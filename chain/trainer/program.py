"""Network, objective and gradients for one shape of minibatch, compiled and captured once."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.nnet.backprop import BackwardPlan, compile_backward
from chain.nnet.buffers import FLOAT32, Buffer, View
from chain.nnet.compiler import Mode, compile_forward
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import Launch, Op, in_turn
from chain.nnet.fusion import absorb_products
from chain.nnet.ops.preconditioner import MeasureEnergies
from chain.nnet.updater import Leftovers, Updater
from chain.objective.den_graph import DenominatorGraph
from chain.objective.numerator_batch import Capacity
from chain.objective.objective import ChainObjective
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array
from cudamatrix.kernel import load_kernel
from cudamatrix.loss import softmax_cross_entropy_into

OUTPUT, XENT_OUTPUT = "output", "output-xent"
TOTALS = ("objf", "l2_term", "weight", "dropped", "xent_objf")


class Shape(NamedTuple):
    num_sequences: int
    num_frames: int
    frame_subsampling_factor: int
    capacity: Capacity


class Prepared(NamedTuple):
    """A minibatch on the device."""

    shape: Shape
    inputs: dict[str, Array]
    numerators: Array


def output_times(outputs: list[str], num_frames: int, frame_subsampling_factor: int) -> dict[str, np.ndarray]:
    return dict.fromkeys(outputs, np.arange(num_frames) * frame_subsampling_factor)


class Program:
    """`network`'s `output-xent`, if it is among `outputs`, gives logits."""

    def __init__(
        self,
        network: DeviceNnet,
        updater: Updater,
        graph: DenominatorGraph,
        opts: ChainTrainingOptions,
        outputs: list[str],
        shape: Shape,
        mode: Mode,
    ) -> None:
        self._device = device = network.device
        self._updater = updater
        request = output_times(outputs, shape.num_frames, shape.frame_subsampling_factor)
        plan = compile_forward(network, request, shape.num_sequences, mode, updater.controls)
        self._backward = backward = (
            compile_backward(network, plan, updater.natural_gradient.sides)
            if mode.training
            else BackwardPlan()
        )
        executor = network.executor()
        self._inputs = {name: executor.array(view) for name, view in plan.inputs.items()}
        self._numerators = numerators = executor.allocate(shape.capacity.words, np.int32)
        self._objective = objective = ChainObjective(
            opts, graph, device, shape.num_sequences, shape.num_frames, shape.capacity, executor.allocate
        )
        objective.load_kernels(network.dtype)
        values = {name: executor.matrix(view) for name, view in plan.outputs.items()}
        derivs = {name: executor.matrix(view) for name, view in backward.derivs.items()}
        posteriors, xent = None, []
        self._xent_losses = executor.allocate(values[OUTPUT].num_rows)[
            : values[OUTPUT].num_rows * (XENT_OUTPUT in values)
        ]
        if XENT_OUTPUT in values:
            posteriors = executor.matrix(Buffer(*values[OUTPUT].shape, FLOAT32).whole)
            operands = values[XENT_OUTPUT], posteriors, derivs.get(XENT_OUTPUT), self._xent_losses
            weights = objective.deriv_weights(numerators)
            # The objective is to be maximised, so its derivative is the loss's, negated.
            xent.append(
                functools.partial(
                    softmax_cross_entropy_into,
                    *operands,
                    grad_scale=-opts.xent_regularize,
                    row_weights=weights,
                )
            )
        first, rest = (absorb_products(ops, device) for ops in _split(plan.ops, plan.outputs[OUTPUT]))
        forward = executor.bind([*backward.clearing, *first])
        matrices = values[OUTPUT], derivs.get(OUTPUT), posteriors
        chain = functools.partial(objective.run, numerators, *matrices, meanwhile=executor.bind(rest))
        self._steps = in_turn(forward, chain, *xent, executor.bind(absorb_products(backward.ops, device)))
        self._gradients = executor.bind(backward.gradients)
        self._measure = executor.bind([MeasureEnergies(backward.samples)])
        self._correlations = {kind: executor.bind(ops) for kind, ops in backward.correlations.items()}
        self._updates: dict[tuple[frozenset[int], bool], Launch] = {}
        self.run = device.capture(self._steps)

    @property
    def rows(self) -> dict[int, int]:
        """How many rows each side of the natural gradient sees."""
        return self._backward.rows

    def load(self, minibatch: Prepared) -> None:
        for name, matrix in self._inputs.items():
            matrix[...] = minibatch.inputs[name].reshape(matrix.shape)
        self._numerators[: minibatch.numerators.size] = minibatch.numerators

    def warm_up(self, due: frozenset[int]) -> None:
        """After a run, refresh these sides of the natural gradient and change nothing else."""
        self._updater.refresh_only(self._leftovers(due))

    def update(self, due: frozenset[int], *, constrain: bool) -> None:
        """After a run, update the network, and refresh these sides of the natural gradient."""
        if (due, constrain) not in self._updates:
            update = functools.partial(self._updater.update, self._leftovers(due), constrain=constrain)
            self._updates[due, constrain] = self._device.capture(update)
        self._updates[due, constrain]()

    def _leftovers(self, due: frozenset[int]) -> Leftovers:
        kinds = {self._updater.natural_gradient.all_sides[side].kind for side in due}
        correlate = {kind: launch for kind, launch in self._correlations.items() if kind in kinds}
        return Leftovers(self._gradients, self._measure, correlate)

    def add_to_totals(self, totals: Array) -> None:
        """totals: float64, laid out as TOTALS. Rows of dropped sequences may have no finite cross-entropy."""
        chain, losses = self._objective.totals, self._xent_losses
        if self._device.is_gpu:
            kernel = load_kernel(Path(__file__).parent / "kernels/totals.cu", "add_to_totals")
            kernel(1, 1024, totals, chain, losses, losses.size)
        else:
            totals += [*chain, -losses.sum(dtype=np.float64, where=np.isfinite(losses))]


def _split(ops: list[Op], output: View) -> tuple[list[Op], list[Op]]:
    """The operations that `output` needs, and the others. Those with no one target, as masks, come first."""
    needed, first = {output.buffer}, set()
    for op in reversed(ops):
        if (target := getattr(op, "target", None)) is None:
            first.add(op)
        elif target.buffer in needed:
            first.add(op)
            needed.update(view.buffer for view in op.sources())
    return [op for op in ops if op in first], [op for op in ops if op not in first]

"""Network, objective and gradients for one shape of minibatch, compiled and captured once."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from chain.nnet.backprop import BackwardPlan, compile_backward
from chain.nnet.buffers import View
from chain.nnet.compiler import Mode, compile_forward
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import NUM_SIDE_STREAMS, Launch, Op, in_turn
from chain.nnet.fusion import absorb_products
from chain.nnet.ops.preconditioner import Kind, MeasureEnergies
from chain.nnet.plan import Plan
from chain.nnet.updater import Leftovers, Updater
from chain.objective.den_graph import DenominatorGraph
from chain.objective.numerator_batch import Capacity
from chain.objective.objective import ChainObjective
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array
from cudamatrix.kernel import load_kernel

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
        plan.ops = _by_branch(plan)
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
        if device.is_gpu:
            self._add_up = load_kernel(Path(__file__).parent / "kernels/totals.cu", "add_to_totals")
        values = {name: executor.matrix(view) for name, view in plan.outputs.items()}
        derivs = {name: executor.matrix(view) for name, view in backward.derivs.items()}
        objective.load_kernels(network.dtype, values.get(XENT_OUTPUT), derivs.get(XENT_OUTPUT))
        xent = []
        self._xent_losses = executor.allocate(values[OUTPUT].num_rows)[
            : values[OUTPUT].num_rows * (XENT_OUTPUT in values)
        ]
        if XENT_OUTPUT in values:
            operands = values[XENT_OUTPUT], derivs.get(XENT_OUTPUT), self._xent_losses
            xent.append(functools.partial(objective.run_xent, *operands))
        forward = executor.bind([*backward.clearing, *absorb_products(plan.ops, device)])
        chain = functools.partial(objective.run, numerators, values[OUTPUT], derivs.get(OUTPUT), *xent)
        self._steps = in_turn(forward, chain, executor.bind(absorb_products(backward.ops, device)))
        self._gradients = executor.bind(backward.gradients)
        self._measures = [executor.bind([MeasureEnergies(backward.samples, keep)]) for keep in (False, True)]
        self._correlations = {kind: executor.bind(ops) for kind, ops in backward.correlations.items()}
        self._updates: dict[tuple[frozenset[int], bool, bool], Launch] = {}

    def capture(self) -> Self:
        """Wait for the kernels, which have been compiling since it was made. Then it can `run`."""
        self.run = self._device.capture(self._steps)
        return self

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

    def update(self, due: frozenset[int], totals: Array | None, *, constrain: bool) -> None:
        """After a run, update the network, refresh these sides of the natural gradient, and add to `totals`.

        Those are the same array whenever they are given.
        """

        def launch() -> None:
            with self._device.side_stream("totals"):
                if totals is not None:
                    self.add_to_totals(totals)
            self._updater.update(self._leftovers(due), constrain=constrain)
            self._device.join("totals")

        if (key := (due, totals is None, constrain)) not in self._updates:
            self._updates[key] = self._device.capture(launch)
        self._updates[key]()

    def _leftovers(self, due: frozenset[int]) -> Leftovers:
        kinds = {self._updater.natural_gradient.all_sides[side].kind for side in due}
        correlate = {kind: launch for kind, launch in self._correlations.items() if kind in kinds}
        return Leftovers(self._gradients, self._measures[Kind.FRAMES in kinds], correlate)

    def add_to_totals(self, totals: Array) -> None:
        """totals: float64, laid out as TOTALS. Rows of dropped sequences may have no finite cross-entropy."""
        chain, losses = self._objective.totals, self._xent_losses
        if self._device.is_gpu:
            self._add_up(1, 1024, totals, chain, losses, losses.size)
        else:
            totals += [*chain, -losses.sum(dtype=np.float64, where=np.isfinite(losses))]


def _by_branch(plan: Plan) -> list[Op]:
    """What the outputs share, and then the heads side by side. A product still precedes its reader."""
    needs = {name: _needed_for(view, plan.ops) for name, view in plan.outputs.items()}
    for op in set(plan.ops) - needs[OUTPUT]:
        op.stream = NUM_SIDE_STREAMS - 1
    shared = set.intersection(*needs.values())
    return sorted(plan.ops, key=lambda op: (op not in shared, op in needs[OUTPUT]))


def _needed_for(output: View, ops: list[Op]) -> set[Op]:
    """Masks have no one target, and always count."""
    buffers, needed = {output.buffer}, set()
    for op in reversed(ops):
        if (target := getattr(op, "target", None)) is None:
            needed.add(op)
        elif target.buffer in buffers:
            needed.add(op)
            buffers.update(view.buffer for view in op.sources())
    return needed

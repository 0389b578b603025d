"""The training step: Kaldi's update rule over captured programs, with no host sync."""

from __future__ import annotations

import functools
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.errors import DataError, OptionError
from chain.nnet.compiler import TEST_MODE, Mode
from chain.nnet.components.dropout import DropoutComponent, GeneralDropoutComponent
from chain.nnet.components.nonlinear import LogSoftmaxComponent
from chain.nnet.controls import STEPS_IN_FLIGHT, Rule
from chain.nnet.descriptor import Descriptor
from chain.nnet.device_nnet import PRECISION_HELP, DeviceNnet, Precision
from chain.nnet.forward import MAX_CACHED_SHAPES
from chain.nnet.inputs import select_frames
from chain.nnet.natural_gradient import INITIAL_REFRESHES
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import ComponentNode, OutputNode
from chain.nnet.ops.masks import proportion_of
from chain.nnet.ops.update import GLOBAL_LIMITS, LAYER_LIMITS, SKIPPED, STEPS
from chain.nnet.parameters import Parameters
from chain.nnet.updater import Updater
from chain.objective.den_graph import DenominatorGraph
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.options import ChainTrainingOptions
from chain.options import option
from chain.trainer.program import OUTPUT, TOTALS, XENT_OUTPUT, Prepared, Program, Shape, output_times
from cudamatrix.device import Device

_NO_CHANGE = Rule(momentum=0, l2_scale=0, scale=0, max_change_scale=1, decay_statistics=False)


@dataclass(frozen=True)
class StepOptions:
    momentum: float = option(
        0.0, "Momentum; the step is scaled by 1 - momentum to match", minimum=0, maximum=0.9999
    )
    max_param_change: float = option(
        2.0, "Largest norm of a step over all parameters; 0 for no limit", minimum=0
    )
    l2_regularize_factor: float = option(
        1.0, "Multiplies each layer's l2; 1 / jobs when jobs are averaged", minimum=0
    )
    backstitch_training_scale: float = option(
        0.0, "Size of backstitch's step backwards; 0 for none", minimum=0
    )
    backstitch_training_interval: int = option(1, "Use backstitch on one minibatch in this many", minimum=1)
    batchnorm_stats_scale: float = option(
        0.8, "Decay of batchnorm's stored statistics per minibatch", minimum=0, maximum=1
    )
    zero_component_stats: bool = option(
        True, "Forget the model's batchnorm and ReLU statistics when training starts"
    )
    apply_deriv_weights: bool = option(True, "Apply the examples' weights to each frame's derivative")
    orthonormal_period: int = option(4, "Minibatches between semi-orthogonal updates; 0 for none", minimum=0)
    self_repair: bool = option(True, "Nudge ReLUs that are almost always off or on")
    precision: Precision = option("auto", PRECISION_HELP)
    srand: int = option(0, "Seed")

    def __post_init__(self) -> None:
        if self.momentum and self.backstitch_training_scale:
            raise OptionError(
                "--momentum and --backstitch-training-scale exclude each other; set one of them to 0"
            )


@dataclass(frozen=True)
class Totals:
    """Sums over minibatches. Divide the objectives by `weight` for Kaldi's per-frame values.

    max_change: how often each component's limit applied; `global_max_change`, how often the overall one did.
    """

    objf: float
    l2_term: float
    xent_objf: float
    weight: float
    dropped: int
    steps: int
    skipped_steps: int
    global_max_change: int
    max_change: Mapping[str, int]


class Trainer:
    """Trains a copy of `nnet`. `prepare` may be called from any thread, and the rest from one."""

    def __init__(
        self,
        nnet: Nnet,
        den_graph: DenominatorGraph,
        chain_opts: ChainTrainingOptions,
        opts: StepOptions,
        device: Device,
    ) -> None:
        self.device, self._graph, self._chain_opts, self._opts = device, den_graph, chain_opts, opts
        self._nnet = nnet.copy()
        self._outputs = [OUTPUT, XENT_OUTPUT] if chain_opts.xent_regularize else [OUTPUT]
        _check_outputs(nnet, self._outputs, den_graph.num_pdfs)
        trained = _with_xent_logits(self._nnet) if chain_opts.xent_regularize else self._nnet
        self._network = DeviceNnet(trained, device, opts.precision, training=True)
        self._updater = Updater(
            self._network,
            max_change=opts.max_param_change,
            has_momentum=opts.momentum > 0,
            batchnorm_decay=opts.batchnorm_stats_scale,
        )
        self._totals = device.zeros(len(TOTALS), np.float64)
        self._training_mode = Mode(True, masks=True, training=True, self_repair=opts.self_repair)
        self._minibatches = self._passes = 0  # backstitch makes two passes over a minibatch
        self._in_flight: deque[Prepared] = deque(maxlen=STEPS_IN_FLIGHT + 1)
        self._required_times = functools.cache(self._find_required_times)
        self._programs = functools.lru_cache(MAX_CACHED_SHAPES)(self._compile)

    @property
    def precision(self) -> str:
        return self._network.precision

    def prepare(self, minibatch: Minibatch) -> Prepared:
        """Check a minibatch against the model and the graph, and send it to the device."""
        supervision, factor = minibatch.supervision, minibatch.frame_subsampling_factor
        weights = minibatch.deriv_weights if self._opts.apply_deriv_weights else None
        numerators = NumeratorBatch.from_supervision(supervision, weights)
        self._graph.check(numerators)
        times = self._required_times(numerators.num_frames, factor)
        inputs = select_frames(self._network.nnet, minibatch.inputs, times, _name(minibatch, 0))
        for name, values in inputs.items():
            if values.shape[1] != numerators.num_sequences:
                raise DataError(
                    f"{_name(minibatch, 0)}: '{name}' and the supervision differ in their number of sequences"
                )
            if not np.isfinite(values).all():
                sequence = int(np.argmin(np.isfinite(values).all(axis=(0, 2))))
                raise DataError(
                    f"{_name(minibatch, sequence)}: '{name}' holds NaN or infinity; recompute or remove it"
                )
        shape = Shape(numerators.num_sequences, numerators.num_frames, factor, numerators.capacity)
        data, *staged = self.device.stage(numerators.data, *inputs.values())
        return Prepared(shape, dict(zip(inputs, staged, strict=True)), data)

    def load_kernels(self, shape: Shape) -> None:
        """Start to compile what `step` and `evaluate` need for such minibatches, and do not wait for it."""
        for mode in self._training_mode, TEST_MODE:
            self._program(shape, mode)

    def step(self, minibatch: Prepared, learning_rate: float | None = None) -> None:
        """Queue one update. A layer takes `learning_rate` times its factor, or else the model's rate."""
        opts = self._opts
        program = self._load(minibatch, self._training_mode)
        if learning_rate is not None:
            self._nnet.set_learning_rate(learning_rate)
        if self._passes == 0:
            self._start(program)
        l2_scale = minibatch.shape.num_sequences * opts.l2_regularize_factor
        # In step with the natural gradient's refresh, which hides it.
        period = opts.orthonormal_period
        constrain = period > 0 and (self._minibatches - INITIAL_REFRESHES) % period == 0
        back, interval = opts.backstitch_training_scale, opts.backstitch_training_interval
        if back and (self._minibatches - opts.srand) % interval == 0:
            self._pass(program, Rule(0, 0, -back, back, False), refresh=False, constrain=constrain)
            self._pass(program, Rule(0, l2_scale / (1 + back), 1 + back, 1 + back, True), count=False)
        else:
            self._pass(
                program, Rule(opts.momentum, l2_scale, 1 - opts.momentum, 1, True), constrain=constrain
            )
        self._minibatches += 1

    def evaluate(self, minibatch: Prepared, test_mode: bool = True) -> None:
        """Add a minibatch's objectives to the totals. Without `test_mode`, components follow their flags."""
        self._run(
            minibatch, TEST_MODE if test_mode else Mode(batch_statistics=True, masks=True)
        ).add_to_totals(self._totals)

    def recompute_statistics(self, minibatches: Iterable[Prepared]) -> None:
        """Replace batchnorm's statistics by those of `minibatches`, with no dropout."""
        statistics = self._network.statistics
        sums = self.device.zeros(statistics.running.size, np.float64)
        self.device.fill_zero(statistics.batch)
        for minibatch in minibatches:
            self._run(minibatch, Mode(batch_statistics=True))
            sums += statistics.batch
        statistics.replace(sums)

    def set_dropout(self, proportion: float) -> None:
        for component in self._network.masks.values():
            if isinstance(component, DropoutComponent | GeneralDropoutComponent):
                component.dropout_proportion = proportion

    def take_totals(self) -> Totals:
        """The totals since the last call. Waits for the device."""
        sums = dict(zip(TOTALS, self.device.to_host(self._totals).tolist(), strict=True))
        counts = self.device.to_host(self._updater.counts).astype(int).tolist()
        self.device.fill_zero(self._totals)
        self.device.fill_zero(self._updater.counts)
        return Totals(
            dropped=int(sums.pop("dropped")),
            steps=counts[STEPS],
            skipped_steps=counts[SKIPPED],
            global_max_change=counts[GLOBAL_LIMITS],
            max_change=dict(zip(self._network.parameters.trainable, counts[LAYER_LIMITS:], strict=True)),
            **sums,
        )

    def nnet(self) -> Nnet:
        """A copy of the network as it now stands. Waits for the device."""
        nnet = self._nnet.copy()
        self._network.store(nnet)
        return nnet

    def load(self, nnet: Nnet) -> None:
        """Take the weights and statistics of a network of the same structure. The optimiser's state stays."""
        self._nnet.check_same_structure(nnet)
        self._network.load(nnet)

    @property
    def parameters(self) -> Parameters:
        return self._network.parameters

    def state(self, out: Mapping[str, np.ndarray] = MappingProxyType({})) -> dict[str, np.ndarray]:
        """All that `restore` needs to continue bit for bit, in a trainer made with the same arguments.

        out: arrays to fill, in place of new ones.
        """
        arrays = self._updater.state() | {"totals": self._totals}
        state = {name: self.device.to_host(array, out.get(name)) for name, array in arrays.items()}
        return state | {"position": np.array([self._minibatches, self._passes])}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, array in (self._updater.state() | {"totals": self._totals}).items():
            if name not in state or (state[name].shape, state[name].dtype) != (array.shape, array.dtype):
                raise DataError(f"the checkpoint's '{name}' does not fit this network; start in a new folder")
            self.device.upload(array, state[name])
        self.device.synchronize()
        self._minibatches, self._passes = state["position"].tolist()
        self._network.pack_weights()
        self._updater.pack_directions()

    def _start(self, program: Program) -> None:
        if not self._network.parameters.trainable:
            raise DataError(
                "the network has no layer to train: each is fixed or has a learning-rate factor of 0"
            )
        if self._opts.zero_component_stats:
            self._network.statistics.running *= self._network.statistics.factors(batchnorm=0, relu=0)
        for due in self._updater.natural_gradient.warm_up(program.rows):
            self._send(_NO_CHANGE, due)
            program.run()
            program.warm_up(due)

    def _pass(
        self,
        program: Program,
        rule: Rule,
        *,
        refresh: bool = True,
        constrain: bool = False,
        count: bool = True,
    ) -> None:
        due = (
            self._updater.natural_gradient.due(self._passes) & frozenset(program.rows)
            if refresh
            else frozenset()
        )
        self._send(rule, due)
        program.run()
        program.update(due, self._totals if count else None, constrain=constrain)
        self._passes += 1

    def _run(self, minibatch: Prepared, mode: Mode) -> Program:
        program = self._load(minibatch, mode)
        self._send(_NO_CHANGE, frozenset())
        program.run()
        return program

    def _send(self, rule: Rule, due: frozenset[int]) -> None:
        network = self._network
        seed = zlib.crc32(f"{self._opts.srand} {self._minibatches}".encode())
        rates = [layer.component.learning_rate for layer in network.parameters.trainable.values()]
        self._updater.controls.send(
            rule, seed, rates, due, [proportion_of(mask) for mask in network.masks.values()]
        )

    def _load(self, minibatch: Prepared, mode: Mode) -> Program:
        # A plan leaves out idle masks, and folds in the scale that `DropoutComponent` has in test mode.
        masks = tuple(
            proportion_of(mask) > 0
            if mode.masks and not mask.test_mode
            else isinstance(mask, DropoutComponent) and proportion_of(mask)
            for mask in self._network.masks.values()
        )
        try:
            program = self._programs(minibatch.shape, mode, masks)
        except self.device.out_of_memory:
            self.device.synchronize()
            self._programs.cache_clear()
            self._network.arena.release()
            raise
        self._in_flight.append(minibatch)
        program.load(minibatch)
        return program

    def _compile(self, shape: Shape, mode: Mode, _masks: tuple[float, ...]) -> Program:
        self.device.synchronize()  # the program that this one pushes out of the cache may still be running
        return self._program(shape, mode).capture()

    def _program(self, shape: Shape, mode: Mode) -> Program:
        return Program(
            self._network, self._updater, self._graph, self._chain_opts, self._outputs, shape, mode
        )

    def _find_required_times(self, num_frames: int, factor: int) -> dict[str, np.ndarray]:
        return self._network.nnet.required_times(output_times(self._outputs, num_frames, factor))


def _name(minibatch: Minibatch, sequence: int) -> str:
    keys = minibatch.keys
    return keys[sequence] if len(keys) > 1 else f"{keys[0]} (sequence {sequence})" if keys else "a minibatch"


def _check_outputs(nnet: Nnet, outputs: list[str], num_pdfs: int) -> None:
    for name in outputs:
        if not isinstance(nnet.nodes.get(name), OutputNode):
            remedy = "add one, or use --xent-regularize=0" if name == XENT_OUTPUT else "add one"
            raise DataError(f"the network has no output named {name}; {remedy}")
        if nnet.dim(name) != num_pdfs:
            raise DataError(
                f"the network's {name} has {nnet.dim(name)} pdfs, but the denominator graph has {num_pdfs}; "
                "use a model and a graph made from the same tree"
            )


def _with_xent_logits(nnet: Nnet) -> Nnet:
    """The same components, with `output-xent` reading what its log-softmax reads."""
    output = nnet.nodes[XENT_OUTPUT]
    assert isinstance(output, OutputNode)
    for term in output.input.terms():
        node = nnet.nodes[term.node]
        is_softmax = isinstance(node, ComponentNode) and isinstance(
            nnet.components[node.component], LogSoftmaxComponent
        )
        if is_softmax and isinstance(node, ComponentNode) and output.input == Descriptor.of(term.node):
            return Nnet(nnet.nodes | {XENT_OUTPUT: replace(output, input=node.input)}, nnet.components)
    raise DataError(f"{XENT_OUTPUT} does not end in a log-softmax; give its layer include-log-softmax=true")

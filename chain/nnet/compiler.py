"""From a network and the shape of a minibatch to the plan of its forward pass.

Each node is computed at the frames that the outputs need and no others, because those are the frames that
batchnorm averages over in Kaldi. A node's value is an `Expression`, so descriptors cost nothing by
themselves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from chain.errors import DataError
from chain.nnet.buffers import FLOAT32, Buffer, padded
from chain.nnet.components.base import BlockComponent, Component
from chain.nnet.components.convolution import MaxpoolingComponent
from chain.nnet.components.dropout import DropoutComponent, GeneralDropoutComponent
from chain.nnet.components.linear import LinearMap, TdnnComponent
from chain.nnet.components.nonlinear import (
    BatchNormComponent,
    LogSoftmaxComponent,
    NormalizeComponent,
    RectifiedLinearComponent,
)
from chain.nnet.components.simple import (
    FixedBiasComponent,
    FixedScaleComponent,
    NoOpComponent,
    PermuteComponent,
)
from chain.nnet.controls import Controls
from chain.nnet.descriptor import Descriptor
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.expression import Expression, frames_at, is_run
from chain.nnet.fusion import fuse_activations
from chain.nnet.nodes import ComponentNode, DimRangeNode, InputNode, OutputNode, sources
from chain.nnet.ops.activation import Activation, Mask
from chain.nnet.ops.activation_operands import BatchNorm, Rectifier
from chain.nnet.ops.convolution import Convolution
from chain.nnet.ops.linear import PartialProducts, SplicedProduct
from chain.nnet.ops.masks import Drawing, DrawMasks, MaskComponent, Recipe, proportion_of
from chain.nnet.ops.maxpool import Maxpool
from chain.nnet.ops.rows import LogSoftmax, Normalize
from chain.nnet.parameters import Layer
from chain.nnet.plan import Plan


@dataclass(frozen=True)
class Mode:
    """What differs from decoding. A component whose own `test_mode` is set always acts as in decoding."""

    batch_statistics: bool = False
    masks: bool = False
    training: bool = False
    self_repair: bool = False


TEST_MODE = Mode()


def compile_forward(
    network: DeviceNnet,
    output_times: Mapping[str, np.ndarray],
    num_sequences: int,
    mode: Mode = TEST_MODE,
    controls: Controls | None = None,
) -> Plan:
    """The plan that computes the named nodes at their ascending times. Masks need `controls`."""
    plan = _Compiler(network, output_times, num_sequences, mode, controls).plan
    return fuse_activations(plan)


class _Compiler:
    def __init__(
        self,
        network: DeviceNnet,
        output_times: Mapping[str, np.ndarray],
        num_sequences: int,
        mode: Mode,
        controls: Controls | None,
    ) -> None:
        self._network, self._nnet, self._n = network, network.nnet, num_sequences
        self._mode, self._controls = mode, controls
        self._times = self._nnet.required_times(output_times)
        self._readers: dict[str, list[str]] = defaultdict(list)
        for name in self._times:
            for source in sources(self._nnet.nodes[name]):
                self._readers[source].append(name)
        self._values: dict[str, Expression] = {}
        self._drawings: list[Drawing] = []
        self._stateful: set[str] = set()
        self.plan = plan = Plan(num_sequences=num_sequences)
        for name in self._times:
            self._values[name] = self._node(name)
        for name, times in output_times.items():
            plan.outputs[name] = plan.view(self._at(name, times), FLOAT32)
        if controls and self._drawings:
            plan.ops.insert(0, DrawMasks(self._drawings, num_sequences, controls.seed))

    def _at(self, name: str, times: np.ndarray) -> Expression:
        return self._values[name].take(frames_at(self._times[name], times))

    def _read(self, descriptor: Descriptor, times: np.ndarray) -> Expression:
        parts = []
        for part in descriptor.parts():
            constant = np.full(part.dim(self._nnet.dim), part.constant, np.float32)
            terms = (self._at(term.node, term.times(times)).scaled(term.scale) for term in part.terms)
            parts.append(sum(terms, Expression(len(times), self._n, constant)))
        return Expression.append(parts)

    def _node(self, name: str) -> Expression:
        node, times = self._nnet.nodes[name], self._times[name]
        if isinstance(node, InputNode):
            self.plan.inputs[name] = Buffer(len(times) * self._n, node.dim, FLOAT32, dense=True).whole
            return Expression.of(self.plan.inputs[name], self._n)
        if isinstance(node, DimRangeNode):
            return self._at(node.input_node, times).columns(node.dim_offset, node.dim)
        if isinstance(node, OutputNode):
            return self._read(node.input, times)
        component = self._nnet.components[node.component]
        if isinstance(component, LinearMap):
            return self._linear(name, node, self._network.parameters.layers[node.component])
        x = self._read(node.input, times)
        if isinstance(component, RectifiedLinearComponent | BatchNormComponent):
            return self._counted(node.component, component, x)
        if isinstance(component, MaskComponent):
            return self._masked(node.component, component, x, times)
        return self._stateless(name, component, x)

    def _linear(self, name: str, node: ComponentNode, layer: Layer) -> Expression:
        if layer.shape.trainable:
            self._claim(node.component)
        if isinstance(layer.component, TdnnComponent):
            # Evenly spaced frames make each offset's input a run. Kaldi fills in the same ones.
            times = self._times[name]
            self._times[name] = np.arange(times[0], times[-1] + 1, max(1, np.gcd.reduce(np.diff(times))))
        shifted = [self._times[name] + offset for offset in layer.component.time_offsets]
        if layer.multiplies_first:
            return self._multiply_first(node.input, shifted, layer)
        if layer.is_convolution:
            return self._convolve(node.input, shifted, layer)
        inputs = [self._read(node.input, times) for times in shifted]
        filler = inputs[0].like(
            np.arange(layer.shape.stride - layer.shape.linear_cols) < layer.shape.has_bias
        )
        spliced = Expression.append([*inputs, filler])
        source = self.plan.view(spliced, layer.dtype)
        dtype = FLOAT32 if self._only_feeds_outputs(name) else layer.dtype
        target = Buffer(
            source.rows, layer.component.output_dim, dtype, layer.shape.trainable or spliced.needs_deriv
        )
        self.plan.ops.append(SplicedProduct(target.whole, source, layer))
        return Expression.of(target.whole, self._n)

    def _multiply_first(self, descriptor: Descriptor, shifted: list[np.ndarray], layer: Layer) -> Expression:
        (times, starts), count = _as_runs(shifted), len(shifted[0])
        x = self._read(descriptor, times)
        source = self.plan.view(x, layer.dtype)
        cols = len(shifted) * (padded(layer.shape.rows) + layer.shape.rank_in * self._mode.training)
        target = Buffer(source.rows, cols, layer.dtype, layer.shape.trainable or x.needs_deriv).whole
        runs = [range(start * self._n, (start + count) * self._n) for start in starts]
        self.plan.ops.append(op := PartialProducts(target, source, layer, runs))
        return op.output(self._n)

    def _convolve(self, descriptor: Descriptor, shifted: list[np.ndarray], layer: Layer) -> Expression:
        times, starts = _as_runs(shifted, evenly_spaced=True)
        x = self._read(descriptor, times)
        needs_deriv = layer.shape.trainable or x.needs_deriv
        target = Buffer(len(shifted[0]) * self._n, layer.component.output_dim, layer.dtype, needs_deriv).whole
        row_step = self._n * starts[min(1, len(starts) - 1)]
        self.plan.ops.append(Convolution(target, self.plan.view(x, layer.dtype), layer, row_step))
        return Expression.of(target, self._n)

    def _only_feeds_outputs(self, name: str) -> bool:
        readers = [self._nnet.nodes[reader] for reader in self._readers[name]]
        return all(
            isinstance(reader, OutputNode)
            or (
                isinstance(reader, ComponentNode)
                and isinstance(self._nnet.components[reader.component], LogSoftmaxComponent)
            )
            for reader in readers
        )

    def _counted(
        self, name: str, component: RectifiedLinearComponent | BatchNormComponent, x: Expression
    ) -> Expression:
        statistics, mode = self._network.statistics, self._mode
        running, batch = statistics.rows(statistics.running, name), statistics.rows(statistics.batch, name)
        self._claim(name)
        op = self._activation(component, x)
        if isinstance(component, BatchNormComponent):
            fresh = mode.batch_statistics and not component.test_mode
            op.batchnorm = BatchNorm(
                batch if fresh else None, running, component.epsilon, component.target_rms
            )
        else:
            scale = component.self_repair_scale * mode.self_repair
            op.relu = Rectifier(
                batch if mode.training else None, running, *component.self_repair_thresholds, scale
            )
        return Expression.of(op.target, self._n)

    def _masked(self, name: str, component: MaskComponent, x: Expression, times: np.ndarray) -> Expression:
        if component.test_mode or not self._mode.masks or not proportion_of(component):
            return (
                x.scaled(1 - component.dropout_proportion) if isinstance(component, DropoutComponent) else x
            )
        op = self._activation(component, x)
        if isinstance(component, GeneralDropoutComponent):
            times = times // component.time_period if component.time_period else np.zeros_like(times)
        periods, frames = np.unique(times, return_inverse=True)
        op.mask = Mask(Buffer(len(periods) * self._n, x.dim // op.fold, op.source.dtype).whole, frames)
        index = list(self._network.masks).index(name)
        assert self._controls is not None
        proportion = self._controls.proportions[index : index + 1]
        self._drawings.append(Drawing(op.mask.values, Recipe.of(component), index, proportion))
        return Expression.of(op.target, self._n)

    def _activation(self, component: Component, x: Expression) -> Activation:
        """An activation of `x` with no stage yet."""
        fold = component.dim // component.block_dim if isinstance(component, BlockComponent) else 1
        source = self.plan.view(x, self._dtype(x), fold=fold)
        op = Activation(Buffer(x.rows, x.dim, source.dtype, x.needs_deriv).whole, source, self._n, fold)
        self.plan.ops.append(op)
        return op

    def _stateless(self, name: str, component: Component, x: Expression) -> Expression:
        plan, dtype = self.plan, self._dtype(x)
        target = Buffer(x.rows, component.output_dim, dtype, x.needs_deriv).whole
        match component:
            case NoOpComponent(backprop_scale=1):
                target = plan.view(x, dtype)
            case NoOpComponent():
                target = plan.write(x, dtype, backprop_scale=component.backprop_scale)
            case PermuteComponent():
                target = plan.view(
                    Expression.append([x.columns(col, 1) for col in component.column_map]), dtype
                )
            case FixedScaleComponent():
                columns = [
                    x.columns(col, 1).scaled(scale) for col, scale in enumerate(component.scales.tolist())
                ]
                target = plan.view(Expression.append(columns), dtype)
            case FixedBiasComponent():
                return x + x.like(component.bias)
            case NormalizeComponent(add_log_stddev=False):
                fold = component.dim // component.block_dim
                source = plan.view(x, dtype, fold=fold)
                plan.ops.append(Normalize(target.folded(fold), source.folded(fold), component.target_rms))
            case MaxpoolingComponent(pool_z_size=1, pool_z_step=1):
                plan.ops.append(Maxpool(target, plan.view(x, dtype), component))
            case LogSoftmaxComponent() if not (self._mode.training and x.needs_deriv):
                target = replace(target.buffer, dtype=FLOAT32).whole
                plan.ops.append(LogSoftmax(target, x.as_view() or plan.write(x, FLOAT32)))
            case _:
                raise DataError(f"node {name}: {_LIMITS[type(component)]}")
        return Expression.of(target, self._n)

    def _dtype(self, x: Expression) -> np.dtype:
        narrow = x.needs_deriv or any(piece.source.dtype != FLOAT32 for piece in x.pieces)
        return self._network.dtype if narrow else FLOAT32

    def _claim(self, component: str) -> None:
        if self._mode.batch_statistics and component in self._stateful:
            raise DataError(f"component {component} serves two nodes; give each its own in order to train")
        self._stateful.add(component)


_LIMITS = {
    NormalizeComponent: "NormalizeComponent is not supported with add-log-stddev=true",
    MaxpoolingComponent: "MaxpoolingComponent is supported only with pool-z-size=1 and pool-z-step=1",
    LogSoftmaxComponent: "only output-xent may end in a log-softmax; set include-log-softmax=false on output",
}


def _as_runs(shifted: list[np.ndarray], *, evenly_spaced: bool = False) -> tuple[np.ndarray, list[int]]:
    """Times among which each of `shifted` is a run, and where those start. They overlap if they can."""
    times = np.unique(shifted)
    starts = np.searchsorted(times, [wanted[0] for wanted in shifted])
    are_runs = all(is_run(frames_at(times, wanted)) for wanted in shifted)
    if are_runs and not (evenly_spaced and np.diff(starts, 2).any()):
        return times, starts.tolist()
    return np.concatenate(shifted), [k * len(shifted[0]) for k in range(len(shifted))]

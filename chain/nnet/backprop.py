"""From the plan of a forward pass to that of its backward pass, natural-gradient statistics included.

The pass is little more than the chain of derivatives. Gradients and projections, which nothing needs before
the update, are collected, to be done for all layers at once. A convolution's fills the card by itself, and
runs beside the chain.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from chain.nnet.buffers import FLOAT32, Buffer, View
from chain.nnet.derivs import Derivs
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import NUM_SIDE_STREAMS, Op
from chain.nnet.expression import Expression, frames_at
from chain.nnet.ops.activation import Activation, ActivationBackward, ForkedReluBackward
from chain.nnet.ops.basic import Copies, Copy, Product, Together
from chain.nnet.ops.combine import Combine
from chain.nnet.ops.convolution import Convolution, ConvolutionBackward, ConvolutionGradient
from chain.nnet.ops.linear import PartialProducts, SplicedProduct
from chain.nnet.ops.maxpool import Maxpool, MaxpoolBackward
from chain.nnet.ops.outer_products import OuterProducts, Stack
from chain.nnet.ops.preconditioner import Kind, MeasureEnergies, Samples, Side
from chain.nnet.ops.rows import Normalize
from chain.nnet.parameters import Layer
from chain.nnet.plan import OpList, Plan

_Differentiable = Combine | Activation | SplicedProduct | PartialProducts | Convolution | Normalize | Maxpool


@dataclass
class BackwardPlan(OpList):
    """`derivs` are those of the outputs, for the caller to fill. `clearing` may run any time before `ops`.

    After `ops`, `gradients` completes the gradients, and `samples` are ready to be measured. Once they are,
    `correlations` form J for each kind of side. `rows` is each side's number, by its index.
    """

    derivs: dict[str, View] = field(default_factory=dict)
    clearing: list[Op] = field(default_factory=list)
    gradients: list[Op] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)
    correlations: dict[Kind, list[Op]] = field(default_factory=dict)


def compile_backward(network: DeviceNnet, plan: Plan, sides: Mapping[str, tuple[Side, Side]]) -> BackwardPlan:
    """Bind `plan` only afterwards: this may ask its activations to record their norms."""
    return _Compiler(network, plan, sides).backward


class _Compiler:
    def __init__(self, network: DeviceNnet, plan: Plan, sides: Mapping[str, tuple[Side, Side]]) -> None:
        self._n, self._dtype = plan.num_sequences, network.dtype
        self._sides = {network.parameters.layers[name]: pair for name, pair in sides.items()}
        self.backward = BackwardPlan()
        self._emit = self.backward.ops.append
        self._derivs = Derivs(self.backward, self._n, self._dtype)
        read = [*(view for op in plan.ops for view in op.sources()), *plan.outputs.values()]
        self._readers = Counter(view.buffer for view in read)
        self._products = {op.target.buffer for op in plan.ops if isinstance(op, SplicedProduct | Convolution)}
        self._activations: dict[Buffer, Activation | ActivationBackward] = {
            op.target.buffer: op for op in plan.ops if isinstance(op, Activation)
        }
        self._gradients: list[Product | Stack] = []
        self._sums = OpList()
        self._streams = itertools.cycle(range(NUM_SIDE_STREAMS))
        self._correlations: dict[Kind, list[Product | Stack]] = {kind: [] for kind in Kind}
        for name, output in plan.outputs.items():
            self.backward.derivs[name] = self._derivs.new(output)
            self._derivs.send(output, self.backward.derivs[name])
        for op in reversed(plan.ops):
            self._reverse(op)
        self.backward.clearing += self._derivs.clearing(stream=0)
        self.backward.gradients = [OuterProducts(self._gradients)]
        self.backward.correlations = {kind: [OuterProducts(self._correlations[kind])] for kind in Kind}
        self.backward.correlations[Kind.FRAMES].insert(0, Together(self._sums.ops))

    def _reverse(self, op: Op) -> None:
        derivs = self._derivs
        if not isinstance(op, _Differentiable) or not op.target.buffer.needs_deriv:
            return
        match op:
            case Combine():
                deriv = derivs.matrix(op.target)
                for piece in op.expression.pieces:
                    derivs.send_piece(piece, deriv, op.backprop_scale)
            case Activation():
                self._activation(op)
            case SplicedProduct():
                self._spliced_product(op)
            case PartialProducts():
                self._partial_products(op)
            case Convolution():
                self._convolution(op)
            case Normalize():
                deriv, result = derivs.matrix(op.target, op.target.fold), derivs.new(op.source)
                self._emit(
                    replace(op, target=result.folded(op.target.fold), deriv=deriv.folded(op.target.fold))
                )
                derivs.send(op.source, result)
            case Maxpool():
                result = derivs.new(op.source)
                self._emit(MaxpoolBackward(result, derivs.matrix(op.target), op))
                derivs.send(op.source, result)

    def _activation(self, op: Activation) -> None:
        terms, source = self._derivs.take(op.target), op.source
        views = [replace(terms, pieces=(piece,)).as_view() for piece in terms.pieces]
        if op.relu and len(op.stages) == 1 and len(views) == 2 and views[0] and views[1]:
            deriv = self._derivs.new(source)
            self._emit(ForkedReluBackward(deriv, (views[0], views[1]), source))
            if not op.relu.repair_scale:
                self._derivs.send(source, deriv)
                return
        else:
            deriv = self.backward.view(terms, self._dtype, fold=op.fold)
        if source.buffer.needs_deriv:
            disposable = source.buffer in self._products and self._readers[source.buffer] == 1
            result = source if disposable else self._derivs.new(source)
            self._emit(backward := ActivationBackward(result, deriv, op))
            if result == result.buffer.whole:
                self._activations[result.buffer] = backward
            self._derivs.send(source, result)
        if op.bypass:
            self._derivs.send_bypass(op.bypass, deriv)

    def _spliced_product(self, op: SplicedProduct) -> None:
        layer, source = op.layer, op.source
        stride, rank = layer.shape.stride, layer.projects * layer.shape.rank_out
        deriv = self._derivs.matrix(op.target)
        if layer.shape.trainable:
            self._gradients.append(Product(layer.gradient, deriv, source, transpose_a=True))
        result = self._derivs.new(source, rank)
        projection = result.col_range(source.cols, rank)
        if source.buffer.needs_deriv:
            self._emit(Product(result, deriv, layer.operand))
            self._derivs.send(source, result.col_range(0, source.cols))
        elif layer.projects:
            self._emit(Product(projection, deriv, layer.operand[:, stride:], stream=0))
        if layer.projects:
            inward, outward = self._sides[layer]
            self._sample_narrow(inward, layer, source)
            self._sample(outward, deriv, [range(deriv.rows)], [projection])

    def _convolution(self, op: Convolution) -> None:
        deriv, stream = self._derivs.matrix(op.target), next(self._streams)
        if op.layer.shape.trainable:
            self._emit(ConvolutionGradient(deriv, op, stream=stream))
        if op.source.buffer.needs_deriv:
            self._emit(ConvolutionBackward(result := self._derivs.new(op.source), deriv, op))
            self._derivs.send(op.source, result)
        if op.layer in self._sides:
            self._sample_gradient(op.layer, stream)

    def _partial_products(self, op: PartialProducts) -> None:
        layer, source, rows = op.layer, op.source, op.layer.shape.rows
        cols = op.partial_cols if len(op.runs) > 1 else rows
        deriv = self._derivs.matrix(op.target.col_range(0, cols))
        if layer.shape.trainable:
            parts = [layer.offset_columns(layer.gradient, k) for k in range(len(op.runs))]
            self._gradients.append(Stack(parts, deriv, source))
        if layer.projects:
            inward, outward = self._sides[layer]
            self._sample(inward, source, op.runs, op.projection_parts())
            output = deriv.row_range(op.runs[0].start, len(op.runs[0])).col_range(0, rows)
            self._sample_narrow(outward, layer, output)
        if source.buffer.needs_deriv:
            self._derivs.send_product(source, deriv, layer.operand[:cols])

    def _sample_narrow(self, side: Side, layer: Layer, values: View) -> None:
        directions = layer.narrow_directions[:, : values.cols]
        projection = Buffer(values.rows, len(directions), self._dtype).whole
        self.backward.samples.append(Samples(side, [self._norms(values)], [projection], (values, directions)))
        self.backward.rows[side.index] = values.rows
        self._correlations[side.kind].append(Stack([side.correlation[:, : values.cols]], projection, values))

    def _sample(self, side: Side, values: View, runs: list[range], projection: list[View]) -> None:
        """X is those runs of the rows of `values` side by side, and H is the sum of `projection`."""
        norms = [self._norms(values.row_range(run.start, len(run))) for run in runs]
        self.backward.samples.append(Samples(side, norms, projection))
        h, frames = Expression.sum_of(projection, self._n), np.arange(values.rows // self._n)
        self.backward.rows[side.index] = h.rows
        # With a copy of H beside each run, one product gives all parts of J, and reads `values` once.
        placed = [h.take(frames_at(np.array(run[:: self._n]) // self._n, frames)) for run in runs]
        parts = [side.correlation[:, k * values.cols :][:, : values.cols] for k in range(len(runs))]
        beside = self._sums.view(Expression.append(placed), self._dtype)
        self._correlations[side.kind].append(Stack(parts, beside, values))

    def _sample_gradient(self, layer: Layer, stream: int) -> None:
        """A convolution's input side sees the rows of G, and its output side the columns of the result."""
        (inward, outward), shape, gradient = self._sides[layer], layer.shape, layer.gradient
        right, left = (
            Buffer(shape.rows, shape.rank_in, FLOAT32).whole,
            Buffer(shape.cols, shape.rank_out, FLOAT32).whole,
        )
        padded_rest = Buffer(shape.rows, shape.stride, FLOAT32).whole
        rest = padded_rest.col_range(0, shape.cols)
        for op in (
            Product(right, gradient, inward.directions, transpose_b=True),
            Copies([Copy(padded_rest, gradient)]),
            Product(padded_rest, right, inward.directions, alpha=-1, beta=1),
            Product(left, rest, outward.directions[:, : shape.rows], transpose_a=True, transpose_b=True),
        ):
            self._emit(replace(op, stream=stream))
        self._correlations[inward.kind] += [
            Product(inward.correlation, right, gradient, transpose_a=True),
            Product(outward.correlation[:, : shape.rows], left, rest, True, True),
        ]
        self.backward.rows |= {inward.index: right.rows, outward.index: left.rows}
        # The update overwrites G while it measures the other layers.
        samples = Samples(inward, [gradient], [right]), Samples(outward, [padded_rest], [left])
        self._emit(MeasureEnergies(samples, stream=stream))

    def _norms(self, values: View) -> View:
        """A matrix with the same sum of squares as `values`: a tiny one, if an activation wrote them."""
        op = self._activations.get(values.buffer)
        if op is None or not values.has_whole_rows:
            return values
        op.norms = op.norms or op.new_norms()
        return op.norms.whole.row_range(values.row // self._n, values.rows // self._n)

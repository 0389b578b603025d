"""A network's weights on the device, and the operands that its products read.

The master weights are float32, each with its bias as one more column, all in one array and with those of one
shape adjacent, so that the update treats a whole group with one batched product. The forward and backward
products read a packed copy in the working precision. It has one of two forms, chosen so that the wide side
of a layer is read once per product and never copied. With W the weights of K time offsets, and A and B the
natural gradient's directions on the input and output side:

    splice first      y = S W',  S = [x(t + o_1), ..., x(t + o_K), 1]              operand [W, B']
    multiply first    P = x [W_1; ...; W_K]',  y(t) = sum of P_k(t + o_k)          operand [W_1; ..; A_1; ..]

So the projection that the natural gradient needs of the wide side, dy B' or x A', comes out of a product
that runs anyway. The narrow side's takes a small product with `Layer.narrow_directions`.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from chain.nnet.buffers import FLOAT32, padded, row_stride
from chain.nnet.components.convolution import TimeHeightConvolutionComponent
from chain.nnet.components.linear import LinearMap
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import ComponentNode, sources
from chain.nnet.ops.basic import Copies, Copy
from cudamatrix.device import Array, Device


@dataclass(frozen=True, order=True)
class LayerShape:
    """What the layers of a group have in common. A rank is that of a preconditioner, padded; 0 for none."""

    trainable: bool
    rows: int
    linear_cols: int
    has_bias: bool
    rank_in: int
    rank_out: int
    constrained: bool

    @classmethod
    def of(cls, component: LinearMap, training: bool) -> LayerShape:
        trainable = training and component.updatable and component.learning_rate_factor != 0
        ranks = (padded(max(1, rank)) for rank in (component.rank_in, component.rank_out))
        rank_in, rank_out = ranks if trainable and component.use_natural_gradient else (0, 0)
        rows, cols = component.linear_params.shape
        constrained = trainable and component.orthonormal_constraint != 0
        return cls(trainable, rows, cols, component.bias_params is not None, rank_in, rank_out, constrained)

    @property
    def cols(self) -> int:
        return self.linear_cols + self.has_bias

    @property
    def stride(self) -> int:
        return padded(self.cols)


class Group:
    """Arrays of (layers, rows, padded columns). All padding is zero."""

    def __init__(
        self, device: Device, shape: LayerShape, names: list[str], weights: Array, gradient: Array
    ) -> None:
        self.shape, self.names = shape, names
        self.weights = weights.reshape(len(names), shape.rows, shape.stride)
        self.gradient = gradient.reshape(self.weights.shape) if shape.trainable else None
        self.directions_in = device.zeros((len(names), shape.rank_in, shape.stride))
        self.directions_out = device.zeros((len(names), shape.rank_out, padded(shape.rows)))


class Layer:
    """One `LinearMap` component. `offset` is where its weights start in the flat arrays."""

    def __init__(
        self, device: Device, component: LinearMap, group: Group, index: int, offset: int, dtype: np.dtype
    ) -> None:
        shape = group.shape
        self.component, self.shape, self.offset, self.dtype = component, shape, offset, dtype
        self.weights = group.weights[index]
        self.gradient: Array = None if group.gradient is None else group.gradient[index]
        self.directions_in, self.directions_out = group.directions_in[index], group.directions_out[index]
        self.is_convolution = isinstance(component, TimeHeightConvolutionComponent)
        self.num_offsets = len(component.time_offsets)
        narrows = self.num_offsets == 1 or component.input_dim > component.output_dim
        self.multiplies_first = narrows and not shape.has_bias and not self.is_convolution
        # Convolutions precondition their gradient, not their activations, so nothing rides along.
        self.projects = shape.rank_in > 0 and not self.is_convolution
        if self.multiplies_first:
            rows = self.num_offsets * (padded(shape.rows) + shape.rank_in)
            cols, narrow = component.input_dim, self.directions_out
        else:
            rows, cols, narrow = shape.rows, shape.stride + self.projects * shape.rank_out, self.directions_in
        self.operand = device.zeros((rows, row_stride(cols)), dtype)[:, :cols]
        self.narrow_directions: Array = device.zeros(narrow.shape, dtype) if self.projects else None

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.weights.size)

    def weight_copies(self) -> list[Copy]:
        if not self.multiplies_first:
            return [Copy(self.operand[:, : self.shape.stride], self.weights)]
        return self._stacked(self.weights, 0, padded(self.shape.rows))

    def direction_copies(self) -> list[Copy]:
        if not self.projects:
            return []
        if self.multiplies_first:
            stacked = self._stacked(
                self.directions_in, self.num_offsets * padded(self.shape.rows), self.shape.rank_in
            )
            return [*stacked, Copy(self.narrow_directions, self.directions_out)]
        beside = Copy(self.operand[:, self.shape.stride :], self.directions_out[:, : self.shape.rows], True)
        return [beside, Copy(self.narrow_directions, self.directions_in)]

    def offset_columns(self, matrix: Array, k: int) -> Array:
        """The columns that belong to the k-th time offset, in a matrix as wide as the weights."""
        dim = self.component.input_dim
        return matrix[:, k * dim : (k + 1) * dim]

    def _stacked(self, matrix: Array, first_row: int, step: int) -> list[Copy]:
        return [
            Copy(self.operand[first_row + k * step :][: len(matrix)], self.offset_columns(matrix, k))
            for k in range(self.num_offsets)
        ]


class Parameters:
    """`dtype` is the working precision. What comes before the first updatable layer stays float32."""

    def __init__(self, nnet: Nnet, device: Device, dtype: np.dtype, *, training: bool) -> None:
        self._device = device
        components = {name: c for name, c in nnet.components.items() if isinstance(c, LinearMap)}
        shapes = {name: LayerShape.of(component, training) for name, component in components.items()}
        size = sum(shape.rows * shape.stride for shape in shapes.values())
        self.weights, self.gradient = device.zeros(size), device.zeros(size * training)
        self.groups: list[Group] = []
        layers, learned, offset = {}, _learned_components(nnet), 0
        for shape, members in itertools.groupby(sorted(shapes, key=shapes.__getitem__), shapes.__getitem__):
            names = list(members)
            span = slice(offset, offset + len(names) * shape.rows * shape.stride)
            self.groups.append(group := Group(device, shape, names, self.weights[span], self.gradient[span]))
            for index, name in enumerate(names):
                precision = dtype if name in learned else FLOAT32
                layers[name] = Layer(device, components[name], group, index, offset, precision)
                offset += shape.rows * shape.stride
        self.layers = {name: layers[name] for name in components}
        self.trainable = {name: layer for name, layer in self.layers.items() if layer.shape.trainable}

    def pack_weights(self) -> Copies:
        return Copies([copy for layer in self.layers.values() for copy in layer.weight_copies()])

    def pack_directions(self) -> Copies:
        return Copies([copy for layer in self.layers.values() for copy in layer.direction_copies()])

    def load(self, nnet: Nnet) -> None:
        """Take the master weights from a network of the same structure. They still need packing."""
        host = np.zeros(self.weights.size, np.float32)
        for name, linear, bias in self._split(host):
            for target, source in zip((linear, bias), _linear_map(nnet, name).parameters, strict=False):
                target[:] = source
        self._device.upload(self.weights, host)
        self._device.synchronize()

    def store(self, nnet: Nnet) -> None:
        for name, linear, bias in self._split(self._device.to_host(self.weights)):
            for source, target in zip((linear, bias), _linear_map(nnet, name).parameters, strict=False):
                target[:] = source

    def _split(self, host: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
        parts = []
        for name, layer in self.layers.items():
            shape = layer.shape
            matrix = host[layer.span].reshape(shape.rows, shape.stride)
            parts.append((name, matrix[:, : shape.linear_cols], matrix[:, shape.cols - 1]))
        return parts


def _linear_map(nnet: Nnet, name: str) -> LinearMap:
    component = nnet.components[name]
    assert isinstance(component, LinearMap)
    return component


def _learned_components(nnet: Nnet) -> set[str]:
    """The components that are updatable or come after one that is."""
    updatable, nodes, components = nnet.updatable_components(), set[str](), set[str]()
    for name in nnet.order(nnet.nodes):
        node = nnet.nodes[name]
        component = node.component if isinstance(node, ComponentNode) else ""
        if component in updatable or nodes.intersection(sources(node)):
            nodes.add(name)
            components.add(component)
    return components

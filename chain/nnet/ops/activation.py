"""ReLU, batchnorm, dropout and bypass as one operation, of which any stage may be missing.

    r = max(x, 0)
    y = (r - mean) * scale * mask + bypass_scale * bypass        scale = target_rms / sqrt(variance + epsilon)

With g = dy * mask, and with E the mean over rows,

    dx = [x > 0] * scale * (g - E[g] - (r - mean) * E[g * (r - mean)] / (variance + epsilon)) + repair

where the two means vanish if mean and variance are stored ones. Only x is kept for the backward pass.
`repair` is ReLU self-repair: a nudge upwards for units that are rarely active and downwards for those that
almost always are. Kaldi applies twice the nudge on a random half of the minibatches; we apply it on each.

The natural gradient needs the squared norms of y and dx, so both passes can record the norms of their
patches.

On Hopper, a pass may take over the `product` that gives it x or dy, which then finds the sums over rows too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import FLOAT32, Buffer, View
from chain.nnet.executor import Executor, Launch, Op
from chain.nnet.expression import Piece
from chain.nnet.ops import activation_cpu, activation_gpu
from chain.nnet.ops.activation_operands import NUM_COEFFICIENTS, BatchNorm, Operands, Rectifier
from chain.nnet.ops.basic import Product
from cudamatrix.maximum_grad import add_maximum_grad


class Mask(NamedTuple):
    """Frame f is multiplied by frame `frames[f]` of `values`."""

    values: View
    frames: np.ndarray


@dataclass(eq=False)
class Activation(Op):
    """With `fold` > 1, each row is that many rows to the statistics, and they share their mask."""

    target: View
    source: View
    num_sequences: int
    fold: int = 1
    relu: Rectifier | None = None
    batchnorm: BatchNorm | None = None
    mask: Mask | None = None
    bypass: Piece | None = None
    norms: Buffer | None = None
    product: Product | None = None

    def __post_init__(self) -> None:
        self.target.folded(self.fold)
        self.source.folded(self.fold)
        self.coefficients = Buffer(NUM_COEFFICIENTS, self.source.cols // self.fold, FLOAT32, dense=True)

    @property
    def stages(self) -> list[int]:
        """The positions, in the order of the formula, of the stages that are present."""
        stages = self.relu, self.batchnorm, self.mask, self.bypass
        return [position for position, stage in enumerate(stages) if stage is not None]

    def sources(self) -> list[View]:
        return [self.source, *([self.bypass.source] if self.bypass else [])]

    def new_norms(self) -> Buffer:
        """A buffer of one row a frame, with the same sum of squares as that frame of y or dx."""
        patches = activation_gpu.patches_per_frame(self.num_sequences * self.fold, self.coefficients.cols)
        return Buffer(self.source.rows // self.num_sequences, patches, FLOAT32)

    def operands(self, executor: Executor, op: Activation | ActivationBackward) -> Operands:
        """Of this pass or its backward one."""
        return Operands(
            target=executor.matrix(op.target.folded(self.fold)),
            source=executor.matrix(self.source.folded(self.fold)),
            coefficients=executor.array(self.coefficients.whole),
            rows_per_frame=self.num_sequences * self.fold,
            fold=self.fold,
            relu=self.relu,
            batchnorm=self.batchnorm,
            mask=executor.matrix(self.mask.values) if self.mask else None,
            mask_frames=self.mask.frames if self.mask else np.zeros(1, int),
            norms=executor.matrix(op.norms.whole) if op.norms else None,
            product=op.product,
            addend=op.addend if isinstance(op, ActivationBackward) else None,
        )

    def bind(self, executor: Executor) -> Launch:
        backend = activation_gpu if executor.device.is_gpu else activation_cpu
        operands = self.operands(executor, self)
        if self.bypass is None:
            return backend.forward(executor, operands, None, np.zeros(1, int), 0.0)
        bypass = executor.matrix(self.bypass.source)
        return backend.forward(executor, operands, bypass, self.bypass.frames, self.bypass.scale)


@dataclass(eq=False)
class ActivationBackward(Op):
    """target = dx, from deriv = dy. `target` may be the forward pass's source."""

    target: View
    deriv: View
    forward: Activation
    norms: Buffer | None = None
    product: Product | None = None
    addend: Piece | None = None  # what that product adds to, in place of its target

    def __post_init__(self) -> None:
        self.target.folded(self.forward.fold)
        self.deriv.folded(self.forward.fold)

    def new_norms(self) -> Buffer:
        return self.forward.new_norms()

    def bind(self, executor: Executor) -> Launch:
        backend = activation_gpu if executor.device.is_gpu else activation_cpu
        deriv = executor.matrix(self.deriv.folded(self.forward.fold))
        return backend.backward(executor, self.forward.operands(executor, self), deriv)


@dataclass(eq=False)
class ForkedReluBackward(Op):
    """target = [source > 0] * (a + b), for a ReLU that stands alone and has two readers."""

    target: View
    derivs: tuple[View, View]
    source: View

    def bind(self, executor: Executor) -> Launch:
        a, b, x, dx = map(executor.array, (*self.derivs, self.source, self.target))
        return partial(add_maximum_grad, a, b, None, x, slope=0.0, out=dx)

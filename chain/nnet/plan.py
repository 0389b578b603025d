"""A plan: the operations that compute a network for one shape of minibatch."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from chain.nnet.buffers import Buffer, View
from chain.nnet.executor import Op
from chain.nnet.expression import Expression
from chain.nnet.ops.combine import Combine


@dataclass
class OpList:
    ops: list[Op] = field(default_factory=list)

    def write(
        self,
        expression: Expression,
        dtype: np.dtype,
        *,
        backprop_scale: float = 1.0,
        stream: int | None = None,
    ) -> View:
        """A new buffer that holds `expression`."""
        target = Buffer(expression.rows, expression.dim, dtype, expression.needs_deriv).whole
        self.ops.append(Combine(target, expression, backprop_scale, stream=stream))
        return target

    def view(
        self, expression: Expression, dtype: np.dtype, *, fold: int = 1, stream: int | None = None
    ) -> View:
        """`expression` as a matrix that can be folded by `fold`; copied only if it is not one already."""
        view = expression.as_view()
        if view is None or view.dtype != dtype or (fold > 1 and not view.has_whole_rows):
            return self.write(expression, dtype, stream=stream)
        return view


@dataclass
class Plan(OpList):
    """The forward pass. Inputs are dense float32 matrices, and outputs are float32."""

    num_sequences: int = 1
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)

"""The semi-orthogonal constraint (Povey et al., 2018).

With P = M M' (or M' M, if that is smaller), a gradient step on |P - s^2 I|^2 that converges quadratically is

    M += -4 (speed / s^2) (P - s^2 I) M,    speed = 1/8

A floating scale takes s^2 = tr(P P) / tr(P), which makes the step orthogonal to M. Far from the constraint,
where the eigenvalues of P are spread out, the speed is halved or quartered to stay stable.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from chain.nnet.buffers import padded
from chain.nnet.executor import NUM_SIDE_STREAMS, Executor, Launch, Op, in_turn
from chain.nnet.ops.basic import Clear, Product
from chain.nnet.ops.update import SOURCE, apply_steps
from chain.nnet.parameters import Group, Parameters
from cudamatrix.device import Array, Device
from cudamatrix.kernel import load_kernel


@dataclass(eq=False)
class ConstrainOrthonormal(Op):
    """One step on every constrained layer. The gradient's memory serves as scratch."""

    parameters: Parameters

    def bind(self, executor: Executor) -> Launch:
        device, parameters = executor.device, self.parameters
        groups = [group for group in parameters.groups if group.shape.constrained]
        ops = [
            op for i, group in enumerate(groups) for op in self._steps(device, group, i % NUM_SIDE_STREAMS)
        ]
        factors = np.array(
            [*(layer.shape.constrained for layer in parameters.trainable.values()), 1], np.float32
        )
        return in_turn(
            executor.bind(ops), apply_steps(device, parameters, device.array(factors), parameters.gradient)
        )

    def _steps(self, device: Device, group: Group, stream: int) -> list[Op]:
        shape = group.shape
        assert group.gradient is not None
        m, steps = group.weights[:, :, : shape.linear_cols], group.gradient[:, :, : shape.linear_cols]
        tall, size = shape.rows > shape.linear_cols, min(shape.rows, shape.linear_cols)
        p = device.empty((len(group.names), size, padded(size)))[:, :, :size]
        scales = [self.parameters.layers[name].component.orthonormal_constraint for name in group.names]
        ops = [
            Product(p, m, m, transpose_a=tall, transpose_b=not tall, stream=stream),
            _FormCorrections(p, scales, stream=stream),
            Product(steps, m, p, stream=stream) if tall else Product(steps, p, m, stream=stream),
        ]
        if shape.has_bias:
            ops.append(Clear(group.gradient.reshape(-1, shape.stride)[:, shape.linear_cols :], stream=stream))
        return ops


@dataclass(eq=False)
class _FormCorrections(Op):
    products: Array
    scales: list[float]

    def bind(self, executor: Executor) -> Launch:
        if not executor.device.is_gpu:
            return in_turn(
                *(partial(_form_correction, *pair) for pair in zip(self.products, self.scales, strict=True))
            )
        count, size, _ = self.products.shape
        scales = executor.device.array(np.array(self.scales, np.float32))
        return partial(
            load_kernel(SOURCE, "form_corrections"), count, 1024, self.products, size, padded(size), scales
        )


def _form_correction(p: np.ndarray, scale: float) -> None:
    target, speed = scale * scale, 0.125
    if scale < 0:
        trace, squares = float(np.trace(p)), float(np.vecdot(p, p).sum())
        if trace < 1e-15:
            p[:] = 0
            return
        target, spread = squares / trace, squares * len(p) / trace**2
        speed /= 4 if spread > 1.1 else 2 if spread > 1.02 else 1
    p[np.diag_indices_from(p)] -= target
    p *= -4 * speed / target

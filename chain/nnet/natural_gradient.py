"""Online natural gradient (Povey, Zhang and Khudanpur, 2015), applied to gradients rather than activations.

A layer has two sides: its inputs, with a column of ones for the bias, and its output derivatives. For the N
rows X of a side, of dimension D, we track the covariance as F = R' diag(d) R + rho I, where R has orthonormal
rows. Multiplying by the inverse of F + (alpha / D) tr(F) I is, up to a factor,

    X -> gamma (X - H W),    H = X W',    W = diag(sqrt(e)) R
    e = d / (d + (1 + alpha) rho + alpha sum(d) / D)

with gamma chosen to keep the norm. That is linear, so with G = dY' X the plain gradient, the preconditioned
one is

    gamma_in gamma_out (I - W_out' W_out) G (I - W_in' W_in)

which costs nothing per frame. Since W W' = diag(e), gamma needs only H:

    |X - H W|^2 = |X|^2 - sum over i of (2 - e_i) |H_i|^2

Every few minibatches F takes one step of subspace iteration towards T = (eta / N) X' X + (1 - eta) F:

    Y = R T = ((eta / N) J + (1 - eta) diag(d + rho) W) / sqrt(e),    J = H' X
    Y = U diag(s) R_new,    rho = (tr T - sum(s)) / (D - rank),    d = s - rho

U and s come from Y Y'. Formed in float64, that leaves R_new orthonormal with no further correction.
"""

from __future__ import annotations

import numpy as np

from chain.nnet.ops.preconditioner import ENERGY_PARTS, EPSILON, SUMMARY_SIZE, Kind, Side
from chain.nnet.parameters import Layer, Parameters
from cudamatrix.device import Array, Device

INITIAL_REFRESHES = 10  # minibatches after the first on which every side is refreshed
WARM_UP_PASSES = 3  # over the first minibatch, before it is trained on


class NaturalGradient:
    """The preconditioners of all layers: `sides[name]` is (input side, output side)."""

    def __init__(self, parameters: Parameters, device: Device) -> None:
        self._parameters, self._device = parameters, device
        layers = {name: layer for name, layer in parameters.trainable.items() if layer.shape.rank_in}
        count = 2 * len(layers)
        width = max((max(layer.shape.rank_in, layer.shape.rank_out) for layer in layers.values()), default=0)
        self._weights = device.zeros((count, width))
        self._spectra = device.zeros((count, width + 1), np.float64)
        self.summaries = device.zeros((count, SUMMARY_SIZE), np.float64)
        self._energies = device.zeros((count, 2, ENERGY_PARTS))
        self.sides = {
            name: (self._side(2 * index, layer), self._side(2 * index + 1, layer))
            for index, (name, layer) in enumerate(layers.items())
        }
        self.all_sides = [side for pair in self.sides.values() for side in pair]
        self._initialize()

    def state(self) -> dict[str, Array]:
        """The device arrays that a checkpoint must hold."""
        state = {"shrinkage": self._weights, "spectra": self._spectra}
        for index, group in enumerate(self._parameters.groups):
            state |= {
                f"directions_in.{index}": group.directions_in,
                f"directions_out.{index}": group.directions_out,
            }
        return {name: array for name, array in state.items() if array.size}

    def of_kind(self, kind: Kind) -> list[Side]:
        return [side for side in self.all_sides if side.kind is kind]

    def due(self, minibatch: int) -> frozenset[int]:
        """The sides that are refreshed on the `minibatch`-th pass, counted from 0."""
        late = max(minibatch - INITIAL_REFRESHES, 0)
        return frozenset(
            side.index for side in self.all_sides if side.rank and late % side.update_period == 0
        )

    def warm_up(self, rows: dict[int, int]) -> list[frozenset[int]]:
        """The sides to refresh on each warm-up pass, given how many rows each has.

        Where there are no more rows than directions, one pass finds them all. A convolution's output side
        sees what its input side has preconditioned, so it starts when that has finished.
        """
        passes: list[set[int]] = [set() for _ in range(2 * WARM_UP_PASSES)]
        for name, pair in self.sides.items():
            for side, first in zip(
                pair, (0, WARM_UP_PASSES * self._parameters.layers[name].is_convolution), strict=True
            ):
                if side.rank and side.index in rows:
                    for sides in passes[
                        first : first + (WARM_UP_PASSES if rows[side.index] > side.rank else 1)
                    ]:
                        sides.add(side.index)
        return [frozenset(sides) for sides in passes if sides]

    def _side(self, index: int, layer: Layer) -> Side:
        component = layer.component
        if index % 2 == 0:
            directions, dim, rank, alpha = (
                layer.directions_in,
                layer.shape.cols,
                component.rank_in,
                component.alpha_in,
            )
        else:
            directions, dim, rank, alpha = (
                layer.directions_out,
                layer.shape.rows,
                component.rank_out,
                component.alpha_out,
            )
        rank = min(rank, dim - 1)
        return Side(
            index=index,
            kind=Kind.GRADIENT if layer.is_convolution else Kind.FRAMES,
            dim=dim,
            rank=rank,
            alpha=alpha,
            update_period=component.update_period,
            num_samples_history=component.num_samples_history,
            num_minibatches_history=component.num_minibatches_history,
            directions=directions,
            correlation=self._device.zeros(directions.shape),
            weights=self._weights[index, : len(directions)],
            spectrum=self._spectra[index, : rank + 1],
            summary=self.summaries[index],
            energies=self._energies[index],
        )

    def _initialize(self) -> None:
        """F starts as a tiny multiple of the identity.

        Row i of R takes every rank-th column from i. The first of them weighs 1.1, so that no combination of
        rows is the all-ones direction, in which a derivative may vanish.
        """
        weights = np.full(self._weights.shape, 2, np.float32)
        for side in self.all_sides:
            if side.rank:
                rows = np.zeros(side.directions.shape)
                columns = np.arange(side.dim)
                rows[columns % side.rank, columns] = np.where(columns < side.rank, 1.1, 1.0)
                e = side.shrinkage(np.full(side.rank, EPSILON), EPSILON)
                rows[: side.rank] *= (np.sqrt(e) / np.linalg.norm(rows[: side.rank], axis=1))[:, None]
                side.directions[...] = self._device.array(rows.astype(np.float32))
                weights[side.index, : side.rank] -= e
        self._weights[...] = self._device.array(weights)
        self._spectra[...] = self._device.array(np.full(self._spectra.shape, EPSILON))

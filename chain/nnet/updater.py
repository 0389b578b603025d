"""Kaldi's update rule, from the gradients that a backward pass has left to the operands of the next step."""

from __future__ import annotations

import functools

import numpy as np

from chain.nnet.controls import Controls
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import Launch, in_turn
from chain.nnet.natural_gradient import NaturalGradient
from chain.nnet.ops.orthonormal import ConstrainOrthonormal
from chain.nnet.ops.preconditioner import FindScales, Refresh
from chain.nnet.ops.update import LAYER_LIMITS, Update
from chain.nnet.statistics import RELU_DECAY
from cudamatrix.device import Array

_REFRESH_STREAM = 4  # apart from those that the constraint uses beside it


class Updater:
    """Nothing here depends on the shape of the minibatch. `counts` is laid out as `ops.update` says."""

    def __init__(
        self, network: DeviceNnet, *, max_change: float, has_momentum: bool, batchnorm_decay: float
    ) -> None:
        device, parameters, statistics = network.device, network.parameters, network.statistics
        self._network = network
        self.natural_gradient = natural = NaturalGradient(parameters, device)
        self.controls = controls = Controls(
            device,
            num_layers=len(parameters.trainable),
            num_sides=len(natural.all_sides),
            num_masks=len(network.masks),
        )
        self.counts = device.zeros(LAYER_LIMITS + len(parameters.trainable), np.float64)
        self._velocity = {"velocity": device.zeros(parameters.weights.size)} if has_momentum else {}
        steps = self._velocity.get("velocity", parameters.gradient)
        decay = statistics.factors(batchnorm=batchnorm_decay, relu=RELU_DECAY)
        update = Update(
            parameters, natural.sides, statistics, decay, controls, steps, max_change, self.counts
        )
        bind = network.executor().bind
        self._find_scales = bind([FindScales(natural.all_sides)])
        self._update = in_turn(bind([*natural.precondition(), FindScales(natural.all_sides)]), bind([update]))
        self.pack_directions = bind([parameters.pack_directions()])
        self._refresh = in_turn(bind([Refresh(natural.all_sides, controls.due)]), self.pack_directions)
        self._constrain = bind([ConstrainOrthonormal(parameters)])
        self._captured = functools.cache(self._capture)
        self.pack_directions()

    def state(self) -> dict[str, Array]:
        """The device arrays that a checkpoint must hold."""
        network = self._network
        own = {
            "weights": network.parameters.weights,
            "statistics": network.statistics.running,
            "counts": self.counts,
        }
        return own | self._velocity | self.natural_gradient.state()

    def refresh_only(self) -> None:
        """Let the natural gradient learn from the minibatch, and leave the network as it is."""
        self._find_scales()
        self._refresh()

    def update(self, *, refresh: bool, constrain: bool) -> None:
        self._captured(refresh, constrain)()

    def _capture(self, refresh: bool, constrain: bool) -> Launch:
        device = self._network.device

        def run() -> None:
            self._update()
            if refresh:
                with device.side_stream(_REFRESH_STREAM):
                    self._refresh()
            if constrain:
                self._constrain()
            self._network.pack_weights()
            device.join(_REFRESH_STREAM)

        return device.capture(run)

"""Kaldi's update rule, from the gradients that a backward pass has left to the operands of the next step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chain.nnet.controls import Controls
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import NUM_SIDE_STREAMS, Launch
from chain.nnet.natural_gradient import NaturalGradient
from chain.nnet.ops.orthonormal import ConstrainOrthonormal
from chain.nnet.ops.preconditioner import FindScales, Refresh
from chain.nnet.ops.update import LAYER_LIMITS, Update
from chain.nnet.statistics import RELU_DECAY
from cudamatrix.device import Array

_OWN_STREAM = NUM_SIDE_STREAMS  # apart from those that operations are spread over


class Leftovers(NamedTuple):
    """What a backward pass leaves to the update: copies, measurements, and J if there is a refresh."""

    copy: Launch
    measure: Launch
    correlate: Launch | None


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
        self._precondition, self._update = bind(natural.precondition()), bind([update])
        self._refresh = Refresh.bind(device, natural.all_sides, controls.due)
        self._constrain = bind([ConstrainOrthonormal(parameters)])
        self.pack_directions = bind([parameters.pack_directions()])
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

    def refresh_only(self, leftovers: Leftovers) -> None:
        """Let the natural gradient learn from the minibatch, and leave the network as it is."""
        assert leftovers.correlate is not None
        leftovers.measure()
        self._find_scales()
        leftovers.correlate()
        self._refresh.solve()
        self._refresh.install()
        self.pack_directions()

    def update(self, leftovers: Leftovers, *, constrain: bool) -> None:
        """Capturable. The measurements and the refresh run beside the rest."""
        device = self._network.device
        with device.side_stream(_OWN_STREAM):
            leftovers.measure()
            self._find_scales()
        leftovers.copy()
        if leftovers.correlate:
            leftovers.correlate()
            device.join(_OWN_STREAM)
            with device.side_stream(_OWN_STREAM):
                self._refresh.solve()
        self._precondition()
        if not leftovers.correlate:
            device.join(_OWN_STREAM)
        self._update()
        if constrain:
            self._constrain()
        self._network.pack_weights()
        if leftovers.correlate:
            device.join(_OWN_STREAM)
            self._refresh.install()
            self.pack_directions()

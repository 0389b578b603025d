"""Kaldi's update rule, from the gradients that a backward pass has left to the operands of the next step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from chain.nnet.controls import Controls
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.executor import Launch
from chain.nnet.natural_gradient import NaturalGradient
from chain.nnet.ops.orthonormal import ConstrainOrthonormal
from chain.nnet.ops.precondition import Precondition
from chain.nnet.ops.preconditioner import FindScales, Kind, Refresh
from chain.nnet.ops.update import LAYER_LIMITS, Update
from chain.nnet.statistics import RELU_DECAY
from cudamatrix.device import Array


class Leftovers(NamedTuple):
    """What a backward pass leaves to the update. `correlate` forms J, for the kinds of side that are due."""

    find_gradients: Launch
    measure: Launch
    correlate: Mapping[Kind, Launch]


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
        self._find_scales = {kind: bind([FindScales(natural.of_kind(kind))]) for kind in Kind}
        self._precondition = bind(
            [Precondition([group for group in parameters.groups if group.shape.rank_in])]
        )
        self._update = bind([update])
        self._refresh = {kind: Refresh.bind(device, natural.of_kind(kind), controls.due) for kind in Kind}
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
        for kind in Kind:
            self._measure(leftovers, kind)
        for kind in leftovers.correlate:
            self._refresh[kind].solve()
        self._install(leftovers)

    def update(self, leftovers: Leftovers, *, constrain: bool) -> None:
        """Capturable. A refresh is long and narrow, so it starts early and runs beside the rest."""
        device = self._network.device
        for kind in Kind if leftovers.correlate else ():
            self._measure(leftovers, kind)
            if kind in leftovers.correlate:
                with device.side_stream(kind):
                    self._refresh[kind].solve()
        leftovers.find_gradients()
        with device.side_stream("aside"):
            for kind in () if leftovers.correlate else Kind:
                self._measure(leftovers, kind)
        self._precondition()
        device.join("aside")
        with device.side_stream("aside"):
            self._install(leftovers)
        self._update()
        if constrain:
            self._constrain()
        if not device.is_gpu:  # there the steps pack what they change
            self._network.pack_weights()
        device.join("aside")

    def _measure(self, leftovers: Leftovers, kind: Kind) -> None:
        if kind is Kind.FRAMES:
            leftovers.measure()
        self._find_scales[kind]()
        if kind in leftovers.correlate:
            leftovers.correlate[kind]()
            self._refresh[kind].prepare()

    def _install(self, leftovers: Leftovers) -> None:
        for kind in leftovers.correlate:
            self._network.device.join(kind)
            self._refresh[kind].install()
        if Kind.FRAMES in leftovers.correlate:
            self.pack_directions()

"""A network whose weights and statistics are on a device."""

from __future__ import annotations

from typing import Literal

from chain.errors import OptionError
from chain.nnet.buffers import FLOAT32, Arena
from chain.nnet.executor import Executor
from chain.nnet.nnet import Nnet
from chain.nnet.ops.masks import MaskComponent
from chain.nnet.parameters import Parameters
from chain.nnet.statistics import Statistics
from cudamatrix.device import BFLOAT16, Device

Precision = Literal["auto", "bf16", "tf32", "fp32"]
PRECISION_HELP = (
    "Arithmetic of the network's products; weights, statistics and the objective are float32 or better. "
    "auto is bf16 on a GPU that has it, and otherwise fp32"
)


class DeviceNnet:
    """`nnet` gives the structure and settings. Its own weights and statistics are only read by `load`."""

    def __init__(self, nnet: Nnet, device: Device, precision: Precision, *, training: bool) -> None:
        if precision == "auto":
            precision = "bf16" if device.has_bfloat16 else "fp32"
        elif precision != "fp32" and not device.has_bfloat16:
            raise OptionError(f"--precision={precision} needs an Ampere or newer GPU, not {device}; use fp32")
        self.nnet, self.device, self.precision = nnet, device, precision
        self.dtype = BFLOAT16 if precision == "bf16" else FLOAT32
        self.parameters = Parameters(nnet, device, self.dtype, training=training)
        self.statistics = Statistics(nnet, device)
        self.masks = {name: c for name, c in nnet.components.items() if isinstance(c, MaskComponent)}
        self.arena = Arena(device)
        self.pack_weights = self.executor().bind([self.parameters.pack_weights()])
        self.load(nnet)

    def executor(self) -> Executor:
        """An executor for one more plan, over the memory that all of this network's plans share."""
        return Executor(self.device, self.arena, tf32=self.precision != "fp32")

    def load(self, nnet: Nnet) -> None:
        self.parameters.load(nnet)
        self.statistics.load(nnet)
        self.pack_weights()

    def store(self, nnet: Nnet) -> None:
        self.parameters.store(nnet)
        self.statistics.store(nnet)

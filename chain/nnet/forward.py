"""Running a network in test mode, for decoding and alignment."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from chain.nnet.compiler import compile_forward
from chain.nnet.device_nnet import DeviceNnet, Precision
from chain.nnet.executor import Launch
from chain.nnet.inputs import NnetInput, select_frames
from chain.nnet.nnet import Nnet
from cudamatrix.device import Array, Device

MAX_CACHED_SHAPES = 48


class Forward:
    """Computes the node `output`. Use it from one thread at a time; each new shape is compiled first."""

    def __init__(
        self, nnet: Nnet, device: Device, precision: Precision = "auto", output: str = "output"
    ) -> None:
        nnet.order([output])  # refuses an unknown name
        self._output = output
        with device.selected():
            self._network = DeviceNnet(nnet, device, precision, training=False)
        self._program = functools.lru_cache(MAX_CACHED_SHAPES)(self._compile)

    def __call__(self, inputs: Mapping[str, NnetInput], output_times: np.ndarray) -> np.ndarray:
        """float32 (times, sequences, dim) on the host, at the ascending `output_times`."""
        device, nnet = self._network.device, self._network.nnet
        num_sequences = next(iter(inputs.values())).values.shape[1]
        with device.selected():
            times, matrices, run, output = self._program(
                tuple(np.asarray(output_times).tolist()), num_sequences
            )
            selected = select_frames(nnet, inputs, times, "the network's input")
            frames = {name: np.ascontiguousarray(values) for name, values in selected.items()}
            for name, values in frames.items():
                device.upload(matrices[name], values)
            run()
            return device.to_host(output).reshape(len(output_times), num_sequences, -1)

    def _compile(
        self, output_times: tuple[int, ...], num_sequences: int
    ) -> tuple[dict[str, np.ndarray], dict[str, Array], Launch, Array]:
        request = {self._output: np.array(output_times)}
        plan = compile_forward(self._network, request, num_sequences)
        executor = self._network.executor()
        matrices = {name: executor.array(view) for name, view in plan.inputs.items()}
        times = self._network.nnet.required_times(request)
        return times, matrices, executor.bind(plan.ops), executor.array(plan.outputs[self._output])

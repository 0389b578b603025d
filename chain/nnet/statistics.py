"""The running statistics of batchnorm and ReLU components, on the device.

Each component has three float64 rows of `block_dim` sums: the count, then

    batchnorm    x and x^2
    ReLU         the output, and its slope

The forward pass writes those of its minibatch to `batch`. They join `running` only once the update has found
the step finite.
"""

from __future__ import annotations

import numpy as np

from chain.nnet.components.nonlinear import BatchNormComponent, RectifiedLinearComponent
from chain.nnet.nnet import Nnet
from cudamatrix.device import Array, Device

# Kaldi's ReLU statistics restart with each job, a few hundred minibatches long. A run here is one long job.
RELU_DECAY = 0.99

Counted = BatchNormComponent | RectifiedLinearComponent


class Statistics:
    def __init__(self, nnet: Nnet, device: Device) -> None:
        self._device = device
        self._components = _counted(nnet)
        self._spans, size = {}, 0
        for name, component in self._components.items():
            self._spans[name] = slice(size, size := size + 3 * component.block_dim)
        self.running, self.batch = device.zeros(size, np.float64), device.zeros(size, np.float64)

    def rows(self, array: Array, name: str) -> Array:
        """One component's part of `running`, `batch` or an array laid out like them."""
        return array[self._spans[name]].reshape(3, -1)

    def factors(self, *, batchnorm: float, relu: float) -> Array:
        """An array laid out like `running`, of one factor for each kind; 1 for batchnorm in test mode."""
        host = np.ones(self.running.size)
        for name, component in self._components.items():
            if isinstance(component, RectifiedLinearComponent):
                host[self._spans[name]] = relu
            elif not component.test_mode:
                host[self._spans[name]] = batchnorm
        return self._device.array(host)

    def replace(self, sums: Array) -> None:
        """Take the statistics of the components that have any in `sums`, which is laid out like `running`."""
        host, fresh = self._device.to_host(self.running), self._device.to_host(sums)
        for name in self._components:
            rows = self.rows(fresh, name)
            if rows[0, 0] > 0 and np.isfinite(rows).all():
                self.rows(host, name)[:] = rows
        self.running[...] = self._device.array(host)

    def load(self, nnet: Nnet) -> None:
        host = np.zeros(self.running.size)
        for name, component in _counted(nnet).items():
            rows = self.rows(host, name)
            if isinstance(component, BatchNormComponent):
                mean = component.stats_mean.astype(np.float64)
                rows[:] = np.ones_like(mean), mean, component.stats_var + mean * mean
                rows *= component.count
            elif component.deriv_avg.size and component.value_avg.size:
                averages = np.ones(component.dim), component.value_avg, component.deriv_avg
                rows[:] = component.count * np.reshape(averages, (3, -1, component.block_dim)).sum(axis=1)
        self.running[...] = self._device.array(host)

    def store(self, nnet: Nnet) -> None:
        host = self._device.to_host(self.running)
        for name, component in _counted(nnet).items():
            counts, first, second = self.rows(host, name)
            count, fold = float(counts[0]), component.dim // component.block_dim
            if count < np.finfo(np.float32).tiny:
                component.count = 0.0
            elif isinstance(component, BatchNormComponent):
                component.count, component.stats_mean = count, (first / count).astype(np.float32)
                component.stats_var = np.maximum(second / count - (first / count) ** 2, 0).astype(np.float32)
            else:
                component.count = count / fold
                component.value_avg = np.tile(first / count, fold).astype(np.float32)
                component.deriv_avg = np.tile(second / count, fold).astype(np.float32)


def _counted(nnet: Nnet) -> dict[str, Counted]:
    return {name: component for name, component in nnet.components.items() if isinstance(component, Counted)}

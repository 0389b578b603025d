"""The numbers that change from step to step. They live on the device, where a captured step reads them."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from cudamatrix.device import Array, Device, Event

STEPS_IN_FLIGHT = 3  # how far the host may run ahead of the device


class Rule(NamedTuple):
    """step = momentum * step + rate * (gradient - 2 * l2_scale * l2 * weights); weights += scale * step.

    Max-change limits the norm of what is added to `max_change_scale` times its usual value.
    """

    momentum: float
    l2_scale: float
    scale: float
    max_change_scale: float
    decay_statistics: bool


class Controls:
    """Each attribute is a float64 device vector, set by `send` in the order of the stream."""

    def __init__(self, device: Device, *, num_layers: int, num_sides: int, num_masks: int) -> None:
        self._device = device
        ends = np.cumsum([len(Rule._fields), 1, num_layers, num_sides, num_masks]).tolist()
        self._values = device.zeros(ends[-1], np.float64)
        parts: list[Array] = [self._values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        self.rule, self.seed, self.learning_rates, self.due, self.proportions = parts
        self._staging: deque[tuple[np.ndarray, Event]] = deque(
            (device.pinned(ends[-1], np.float64), device.event()) for _ in range(STEPS_IN_FLIGHT)
        )

    def send(
        self,
        rule: Rule,
        seed: int,
        learning_rates: list[float],
        due: frozenset[int],
        proportions: list[float],
    ) -> None:
        host, sent = self._staging.popleft()
        sent.synchronize()
        host[:] = [
            *rule,
            seed,
            *learning_rates,
            *(side in due for side in range(self.due.size)),
            *proportions,
        ]
        self._device.upload(self._values, host)
        self._staging.append((host, self._device.event()))

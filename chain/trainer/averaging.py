"""Model averaging, after which all ranks' trainers are in the same state.

So one checkpoint serves them all, and any number of ranks can go on from it.
"""

import numpy as np

from chain.trainer.ranks import Ranks
from chain.trainer.step import Trainer

_MEANS = ("weights", "statistics")
_SUMS = ("totals", "counts")  # rank 0 keeps these, and the others count from zero again


class Averager:
    """The natural gradient's directions have no meaningful mean, so all ranks take rank 0's."""

    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._buffers: dict[str, np.ndarray] = {}

    def average(self) -> None:
        ranks = self._ranks
        if ranks.size == 1:
            return
        pinned = self._trainer.device.pinned
        self._buffers = self._buffers or {
            k: pinned(a.shape, a.dtype) for k, a in self._trainer.state().items()
        }
        state = self._trainer.state(self._buffers)
        for name, array in state.items():
            if name in _MEANS + _SUMS:
                ranks.add_up(array)
                array *= 1 / ranks.size if name in _MEANS else ranks.is_first
            else:
                ranks.copy_first(array)
        self._trainer.restore(state)

"""What happens at each step of a training stage, as a function of the step's number alone."""

import math
from dataclasses import dataclass

import numpy as np

_ROUNDS = 50
_MIN_ROUND_STEPS, _MAX_ROUND_STEPS = 10, 1000
_DROPOUT_SHAPE = ((0, 0.2, 0.5, 1), (0, 0, 1, 0))  # Kaldi's schedule 0,0@0.20,peak@0.50,0


@dataclass(frozen=True)
class Schedule:
    """Steps come in rounds. At the end of each, the host waits for the device, to measure and average."""

    num_steps: int
    initial_learning_rate: float
    final_learning_rate: float
    peak_dropout: float
    average_last: float

    @property
    def round_steps(self) -> int:
        return min(max(math.ceil(self.num_steps / _ROUNDS), _MIN_ROUND_STEPS), _MAX_ROUND_STEPS)

    def learning_rate(self, step: int) -> float:
        """It falls exponentially."""
        decay = self.final_learning_rate / self.initial_learning_rate
        return self.initial_learning_rate * decay ** (step / max(self.num_steps - 1, 1))

    def dropout(self, step: int) -> float:
        """It is constant within a round."""
        start = step - step % self.round_steps
        return self.peak_dropout * float(np.interp(start / self.num_steps, *_DROPOUT_SHAPE))

    def ends_round(self, steps_done: int) -> bool:
        return steps_done % self.round_steps == 0 or steps_done == self.num_steps

    def is_averaged(self, steps_done: int) -> bool:
        """Whether the model at the end of this round goes into the final one."""
        return steps_done >= (1 - self.average_last) * self.num_steps

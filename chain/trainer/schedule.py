"""What happens at each step of a training stage, as a function of the step's number alone.

A step is one minibatch on one rank. Step s belongs to rank s modulo the number of ranks.
"""

import math
from dataclasses import dataclass

import numpy as np

_ROUNDS, _FEWEST_ROUNDS = 50, 10
_MIN_ROUND_STEPS, _MAX_ROUND_STEPS = 10, 1000
_PARAMETERS_A_STEP = 100_000  # ending a round reads them all; so many for each step keeps that cheap
_AVERAGES, _MAX_AVERAGE_PERIOD = 200, 100
_DROPOUT_SHAPE = ((0, 0.2, 0.5, 1), (0, 0, 1, 0))  # Kaldi's schedule 0,0@0.20,peak@0.50,0


@dataclass(frozen=True)
class Schedule:
    """Steps come in spans, after each of which the ranks average their models. A lone rank's is one step.

    Spans come in rounds. At the end of each, the host waits for the device, to measure the model.
    """

    num_steps: int
    initial_learning_rate: float
    final_learning_rate: float
    peak_dropout: float
    average_last: float
    num_parameters: int
    num_ranks: int = 1
    average_period: int | None = None

    @property
    def span_steps(self) -> int:
        if self.num_ranks == 1:
            return 1
        period = min(math.ceil(self.num_steps / self.num_ranks / _AVERAGES), _MAX_AVERAGE_PERIOD)
        return self.num_ranks * (self.average_period or period)

    @property
    def round_steps(self) -> int:
        cheap = min(
            self.num_parameters * self.num_ranks / _PARAMETERS_A_STEP, self.num_steps / _FEWEST_ROUNDS
        )
        steps = min(max(self.num_steps / _ROUNDS, cheap, _MIN_ROUND_STEPS), _MAX_ROUND_STEPS * self.num_ranks)
        return math.ceil(steps / self.span_steps) * self.span_steps

    def span(self, steps_done: int) -> range:
        """The steps up to the next average."""
        return range(steps_done, min((steps_done // self.span_steps + 1) * self.span_steps, self.num_steps))

    def share(self, steps: range, rank: int) -> range:
        """Those of some consecutive steps that are this rank's."""
        return steps[(rank - steps.start) % self.num_ranks :: self.num_ranks]

    def learning_rate(self, step: int) -> float:
        """The effective rate, which falls exponentially. Each rank takes `num_ranks` times as much."""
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

"""The options of the chain objective, with Kaldi's names and defaults."""

import math
from dataclasses import dataclass

from chain.errors import OptionError
from chain.options import option

OUTPUT_LIMIT = 30.0  # the denominator clamps outputs to this size, and the penalty starts there
MIN_LEAK = 1e-20


@dataclass(frozen=True)
class ChainTrainingOptions:
    l2_regularize: float = option(0.0, "Weight of the l2 penalty on the network's output, e.g. 5e-05")
    out_of_range_regularize: float = option(0.01, "Weight of the penalty on outputs beyond [-30, 30]")
    leaky_hmm_coefficient: float = option(
        1e-5, "Probability of a jump to any state of the denominator, between 0 and 1; recipes use 0.1"
    )
    xent_regularize: float = option(0.0, "Weight of the cross-entropy objective on `output-xent`, e.g. 0.1")

    def __post_init__(self) -> None:
        if not MIN_LEAK <= self.leaky_hmm_coefficient < 1:
            raise OptionError(
                f"--leaky-hmm-coefficient={self.leaky_hmm_coefficient:g}: the leak keeps the denominator "
                f"from underflowing, so it must be at least {MIN_LEAK:g} and below 1; "
                "use 1e-05 for next to no leak"
            )
        for name in ("l2_regularize", "out_of_range_regularize", "xent_regularize"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise OptionError(
                    f"--{name.replace('_', '-')}={value:g}: the value must be finite and at least 0"
                )

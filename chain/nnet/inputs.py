"""What a network is given."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class NnetInput:
    """The frames of one input node, for every sequence of a minibatch.

    times: int (frames,), ascending. values: float32 (frames, sequences, dim), with any strides.
    """

    times: np.ndarray
    values: np.ndarray

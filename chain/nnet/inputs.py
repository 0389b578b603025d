"""What a network is given."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from chain.errors import DataError
from chain.nnet.nnet import Nnet


@dataclass(frozen=True)
class NnetInput:
    """The frames of one input node, for every sequence of a minibatch.

    times: int (frames,), ascending. values: float32 (frames, sequences, dim), with any strides.
    """

    times: np.ndarray
    values: np.ndarray


def select_frames(
    nnet: Nnet, inputs: Mapping[str, NnetInput], required_times: Mapping[str, np.ndarray], source: str
) -> dict[str, np.ndarray]:
    """The required frames of each input node, as float32. `source` names `inputs` in messages."""
    selected = {}
    for name, dim in nnet.input_dims().items():
        if name not in required_times:
            continue
        if name not in inputs:
            raise DataError(
                f"{source} has no '{name}', which the model needs with dimension {dim}; supply it"
            )
        given, times = inputs[name], required_times[name]
        if given.values.shape[2] != dim:
            raise DataError(
                f"{source}: '{name}' has dimension {given.values.shape[2]}, but the model expects {dim}; "
                "use the features that the model was made for"
            )
        frames = np.minimum(np.searchsorted(given.times, times), len(given.times) - 1)
        if (given.times[frames] != times).any():
            left, right = nnet.context()
            raise DataError(
                f"{source}: '{name}' has frames {given.times[0]} to {given.times[-1]}, but the model needs "
                f"{times[0]} to {times[-1]}; make the examples with a left context of {left} and a right "
                f"context of {right}, and one frame more for frame shifts"
            )
        is_run = frames[-1] - frames[0] + 1 == len(frames)
        values = given.values[frames[0] : frames[-1] + 1] if is_run else given.values[frames]
        selected[name] = np.asarray(values, np.float32)
    return selected

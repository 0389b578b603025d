"""The unit of training, whether it comes from Kaldi's examples or is cut from a corpus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chain.nnet.inputs import NnetInput
from chain.supervision.supervision import Supervision


@dataclass(frozen=True)
class Minibatch:
    """Inputs and supervision of N sequences. Output frame i lies at time `i * frame_subsampling_factor`.

    inputs: by node name; they may hold more context than the network needs.
    deriv_weights: float32 (frames * N,), time-major.
    keys: what to call the sequences, or the whole minibatch, in messages.
    """

    inputs: Mapping[str, NnetInput]
    supervision: Supervision
    deriv_weights: np.ndarray | None = None
    frame_subsampling_factor: int = 3
    keys: Sequence[str] = ()

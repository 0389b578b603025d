"""From Kaldi's examples to what the trainer takes."""

from collections.abc import Sequence

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.egs.example import IVECTOR, ChainExample
from chain.errors import DataError
from chain.nnet.inputs import NnetInput


def to_minibatch(example: ChainExample, key: str | Sequence[str] = "") -> Minibatch:
    """Any example, merged or not, with times counted from its first output frame. Features are not copied.

    key: what to call the example, or each of its sequences, in messages.
    """
    keys = [key] if isinstance(key, str) else key
    if (names := [output.name for output in example.outputs]) != ["output"]:
        raise DataError(
            f"example {keys[0]} has the outputs {', '.join(names)}; only one, named 'output', is supported, "
            "so multilingual examples cannot be used"
        )
    _, output_indexes, supervision, deriv_weights = example.outputs[0]
    if deriv_weights is not None and not (deriv_weights.min() >= 0 and deriv_weights.max() < np.inf):
        raise DataError(f"example {keys[0]} has negative or non-finite derivative weights; create it again")
    inputs = {}
    for part in example.inputs:
        if part.indexes.num_sequences != supervision.num_sequences:
            raise DataError(
                f"example {keys[0]} has {part.indexes.num_sequences} sequences of {part.name} but "
                f"{supervision.num_sequences} of supervision; create it again"
            )
        values = part.to_array()
        _check_finite(values, part.name, keys)
        times = part.indexes.shifted(0 if part.name == IVECTOR else -output_indexes.times.start).times
        inputs[part.name] = NnetInput(
            np.arange(times.start, times.stop, times.step), values.transpose(1, 0, 2)
        )
    return Minibatch(inputs, supervision, deriv_weights, output_indexes.times.step, keys if key else ())


def _check_finite(values: np.ndarray, name: str, keys: Sequence[str]) -> None:
    if not (finite := np.isfinite(values)).all():
        n = int(finite.all(axis=(1, 2)).argmin())
        which = keys[n] if len(keys) == len(values) else f"{keys[0]}, sequence {n},"
        raise DataError(f"example {which} has NaN or infinity in its {name}; compute those features again")

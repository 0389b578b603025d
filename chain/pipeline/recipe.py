"""The sizes and rates that follow the corpus.

Each is interpolated, on logarithmic scales, between the rows of a table by the hours of speech before
augmentation. The row for 0.7 hours was chosen on held-out speakers of AN4's training set. From five hours
on, the rows follow Kaldi's TDNN-F recipes for corpora of those sizes.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from chain.pipeline.options import TrainOptions

_HOURS = (0.05, 0.7, 5, 100, 1000)
_TABLE = {
    "dim": (128, 384, 768, 1024, 1536),
    "bottleneck_dim": (32, 64, 96, 128, 160),
    "layers": (6, 8, 12, 13, 16),
    "leaves": (100, 200, 2000, 4000, 7000),
    "epochs": (20, 36, 24, 15, 12),
    "flat_start_epochs": (20, 4, 4, 2, 2),
    "minibatch_size": (16, 32, 64, 128, 128),
    "initial_learning_rate": (0.003, 0.003, 0.0015, 0.0005, 0.00025),
    "parameter_l2": (0.03, 0.015, 0.015, 0.01, 0.008),
}
_MULTIPLES = {"dim": 64, "bottleneck_dim": 16, "layers": 1, "leaves": 10, "minibatch_size": 16}

_FLAT_START_LIMITS = {"dim": 512, "bottleneck_dim": 64, "layers": 6, "minibatch_size": 128}
_FINE_TUNING_SHARE = 0.25  # of the epochs and of the learning rate
_DECAY = 10

# The phone LM is not smoothed, so a 4-gram of minutes of speech allows little but their transcripts. A model
# then unlearns whatever else it could tell apart.
_LEAST_HOURS_FOR_4_GRAM = 1


@dataclass(frozen=True)
class Recipe:
    """The options of these names, with none left open."""

    dim: int
    bottleneck_dim: int
    layers: int
    leaves: int
    ngram_order: int
    epochs: float
    flat_start_epochs: float
    minibatch_size: int
    initial_learning_rate: float
    final_learning_rate: float
    parameter_l2: float

    def describe(self, *, with_network: bool) -> str:
        """The options that would give this training stage."""
        names = ["epochs", "minibatch_size", "initial_learning_rate", "final_learning_rate"]
        names += ["dim", "bottleneck_dim", "layers", "parameter_l2"] * with_network
        return " ".join(f"--{name.replace('_', '-')}={getattr(self, name):g}" for name in names)


def choose_recipe(hours: float, opts: TrainOptions) -> Recipe:
    values = _interpolate(hours)
    values["ngram_order"] = 2 if opts.init and hours < _LEAST_HOURS_FOR_4_GRAM else 4
    if opts.init:
        for name in ("epochs", "initial_learning_rate"):
            values[name] *= _FINE_TUNING_SHARE
    values |= {name: given for name in values if (given := getattr(opts, name)) is not None}
    final = opts.final_learning_rate or values["initial_learning_rate"] / _DECAY
    return Recipe(**values, final_learning_rate=final)


def flat_start_recipe(hours: float, opts: TrainOptions) -> Recipe:
    """A model that only has to align is small, and its short context keeps phones where they are said."""
    recipe = choose_recipe(hours, TrainOptions(flat_start_epochs=opts.flat_start_epochs))
    sizes: dict = {
        name: min(getattr(recipe, name), getattr(opts, name) or limit, limit)
        for name, limit in _FLAT_START_LIMITS.items()
    }
    return dataclasses.replace(recipe, **sizes, epochs=recipe.flat_start_epochs)


def _interpolate(hours: float) -> dict:
    values = {}
    for name, column in _TABLE.items():
        value = float(np.exp(np.interp(np.log(hours), np.log(_HOURS), np.log(column))))
        multiple = _MULTIPLES.get(name)
        values[name] = round(value / multiple) * multiple if multiple else float(f"{value:.2g}")
    return values

"""The sizes and rates that follow the corpus.

Each is interpolated, on logarithmic scales, between the columns of a table by the hours of speech before
augmentation. The columns for 0.7 and 5 hours were chosen on held-out speakers of AN4 and of LibriSpeech. The
larger ones follow Kaldi's recipes, with the weight decay that those have once it is divided among their jobs.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chain.options import format_value
from chain.pipeline.options import TrainOptions
from chain.search.weights import Weights

logger = logging.getLogger(__name__)

Table = Mapping[str, Sequence[float]]

_TABLE: Table = {
    "hours": (0.05, 0.7, 5, 100, 1000),
    "dim": (128, 384, 768, 1024, 1536),
    "bottleneck_dim": (32, 64, 96, 128, 160),
    "layers": (6, 8, 12, 13, 16),
    "leaves": (100, 200, 2000, 4000, 7000),
    "epochs": (20, 36, 30, 15, 12),
    "minibatch_size": (16, 32, 128, 128, 128),
    "initial_learning_rate": (0.003, 0.003, 0.002, 0.0005, 0.00025),
    "parameter_l2": (0.03, 0.015, 0.009, 0.002, 0.0009),
    "freq_mask": (0.5, 0.5, 0.3, 0.3, 0.3),
    "time_mask": (0.2, 0.2, 0.1, 0.1, 0.1),
}
_MULTIPLES = {"dim": 64, "bottleneck_dim": 16, "layers": 1, "leaves": 10, "minibatch_size": 16}

FULL_RATE_LAYERS = 3  # of TDNN-F, for which convolution stands in
_FLAT_START_EPOCHS = 4.0
_FINE_TUNING_SHARE = 0.25  # of the epochs and of the learning rate
_DECAY = 10
_DROPOUT = 0.3
_LEAST_HOURS_FOR_CONVOLUTION = 0.3
_SMALL_CORPUS = 2  # hours

# The phone LM is not smoothed, so a 4-gram of minutes of speech allows little but their transcripts. A model
# then unlearns whatever else it could tell apart.
_LEAST_HOURS_FOR_4_GRAM = 1

_SPEED_PREFIX = re.compile(r"sp(?!1\.0-)\d\.\d+-")


@dataclass(frozen=True)
class Recipe:
    """The options of these names, with none left open."""

    convolution: bool
    ivector_dim: int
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
    dropout: float
    freq_mask: float
    time_mask: float

    def describe(self, *, with_network: bool) -> str:
        """The options that would give this training stage."""
        names = ["epochs", "minibatch_size", "initial_learning_rate", "final_learning_rate", "dropout"]
        if with_network:
            names += ["convolution", "ivector_dim", "dim", "bottleneck_dim", "layers", "parameter_l2"]
            names += ["freq_mask", "time_mask"]
        values = {name: getattr(self, name) for name in names}
        texts = {name: f"{x:g}" if isinstance(x, float) else format_value(x) for name, x in values.items()}
        return " ".join(f"--{name.replace('_', '-')}={text}" for name, text in texts.items())


def choose_recipe(
    hours: float, opts: TrainOptions, *, has_bands: bool = False, on_gpu: bool = False
) -> Recipe:
    """has_bands: whether the features are MFCCs of known settings, which convolution and SpecAugment need."""
    values = sizes_and_rates(hours, opts, _TABLE)
    is_default_network = has_bands and not (opts.init or opts.xconfig)
    suits = is_default_network and hours >= _LEAST_HOURS_FOR_CONVOLUTION
    if opts.convolution is None and suits and not on_gpu:
        logger.info("On a CPU the network has no convolution; --convolution=true is slower and more accurate")
    convolution = suits and on_gpu if opts.convolution is None else opts.convolution
    if convolution and opts.layers is None:
        values["layers"] -= min(FULL_RATE_LAYERS, values["layers"] // 3)
    if opts.epochs is None and not opts.lat_dir and not opts.egs_dir:
        clean = len(opts.speeds)
        copies = clean + opts.augment.noisy_copies + opts.augment.telephone
        values["epochs"] = float(f"{values['epochs'] * clean / copies:.2g}")
    needs_dropout = hours < _SMALL_CORPUS or not (is_default_network and opts.spec_augment)
    return Recipe(
        **values,
        convolution=convolution,
        ivector_dim=opts.ivector_dim or 0,
        dropout=_DROPOUT * needs_dropout if opts.dropout is None else opts.dropout,
        flat_start_epochs=opts.flat_start_epochs or _FLAT_START_EPOCHS,
    )


def sizes_and_rates(hours: float, opts: TrainOptions, table: Table) -> dict:
    """The table's values, or the options' where they are given."""
    values: dict = {"ngram_order": 2 if opts.init and hours < _LEAST_HOURS_FOR_4_GRAM else 4}
    for name in [*table][1:]:
        value = float(np.exp(np.interp(np.log(hours), np.log(table["hours"]), np.log(table[name]))))
        multiple = _MULTIPLES.get(name)
        values[name] = round(value / multiple) * multiple if multiple else float(f"{value:.2g}")
    if opts.init:
        for name in ("epochs", "initial_learning_rate"):
            values[name] *= _FINE_TUNING_SHARE
    values |= {name: given for name in values if (given := getattr(opts, name)) is not None}
    return values | {
        "final_learning_rate": opts.final_learning_rate or values["initial_learning_rate"] / _DECAY
    }


def decoding_weights(hours: float) -> Weights:
    """A small corpus tends to have a small vocabulary, which needs no penalty for words."""
    return Weights(0.85, 0.5) if hours >= _SMALL_CORPUS else Weights()


def natural_share(keys: Iterable[str]) -> float:
    """The share of these utterances or examples that are not Kaldi's copies at another speed."""
    is_natural = [not _SPEED_PREFIX.match(key) for key in keys]
    return sum(is_natural) / len(is_natural) if any(is_natural) else 1.0

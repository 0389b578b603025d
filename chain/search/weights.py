"""The LM weight and the insertion penalty: given, or chosen on a development set.

A path costs  lm_weight * (graph cost + word_ins_penalty * words) + acoustic cost,  as in Kaldi's scoring.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, OptionError
from chain.io.conf import read_conf, write_conf
from chain.options import option
from chain.text.scoring import Words, count_errors

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "weights.conf"
_LEAST_KALDI_WEIGHT = 5
_PENALTIES = (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Weights:
    lm_weight: float = option(
        1.0, "Scale of the graph's costs; Kaldi's LMWT over 10", minimum=0.01, maximum=100
    )
    word_ins_penalty: float = option(0.0, "Graph cost added for each word", minimum=-100, maximum=100)

    @classmethod
    def read(cls, decode_dir: Path) -> "Weights":
        if not (decode_dir / WEIGHTS_FILE).is_file():
            raise DataError(f"{decode_dir}: has no {WEIGHTS_FILE}; name a folder that chain-decode wrote")
        return read_conf(decode_dir / WEIGHTS_FILE, cls())

    def write(self, folder: Path) -> None:
        write_conf(folder / WEIGHTS_FILE, self)


@dataclass(frozen=True)
class WeightOptions:
    lm_weight: float | None = option(
        None,
        "Scale of the graph's costs; Kaldi's LMWT over 10. Default: the model's, or 1",
        minimum=0.01,
        maximum=100,
    )
    word_ins_penalty: float | None = option(
        None, "Graph cost added for each word. Default: the model's, or 0", minimum=-100, maximum=100
    )
    weights: Path | None = option(None, "Take the LM weight and the penalty from this folder of chain-decode")

    def resolve(self, default: Weights) -> Weights:
        weight, penalty = self.lm_weight, self.word_ins_penalty
        if self.weights is not None:
            if (weight, penalty) != (None, None):
                raise OptionError("--weights sets --lm-weight and --word-ins-penalty; give it or them")
            return Weights.read(self.weights)
        if weight is not None and weight >= _LEAST_KALDI_WEIGHT:
            logger.warning(
                "--lm-weight=%g is very high; Kaldi's LMWT of that size is %g here", weight, weight / 10
            )
        return Weights(weight or default.lm_weight, default.word_ins_penalty if penalty is None else penalty)


def candidates_around(default: Weights) -> list[Weights]:
    """The weights to choose from: `default` first and the nearest next, which is how ties are settled."""

    def distance(weights: Weights) -> float:
        penalties = abs(weights.word_ins_penalty - default.word_ins_penalty)
        return abs(weights.lm_weight - default.lm_weight) + penalties / 4

    grid = [Weights(tenths / 10, penalty) for tenths in range(3, 21) for penalty in _PENALTIES]
    return sorted(dict.fromkeys([default, *grid]), key=distance)


def best_candidate(references: Mapping[str, Words], hypotheses: Mapping[str, Sequence[Words]]) -> int:
    """The index of the candidate with the fewest errors, given each utterance's words under each."""
    totals = [0] * max(map(len, hypotheses.values()))
    for key in references.keys() & hypotheses.keys():
        errors = functools.cache(functools.partial(count_errors, references[key]))
        totals = [total + errors(words) for total, words in zip(totals, hypotheses[key], strict=True)]
    return totals.index(min(totals))

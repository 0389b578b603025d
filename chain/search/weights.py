"""The LM weight and the insertion penalty: given, or chosen on a development set.

A path costs  lm_weight * (graph cost + word_ins_penalty * words) + acoustic cost,  as in Kaldi's scoring.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, OptionError
from chain.io.conf import read_conf
from chain.options import group, option
from chain.text.scoring import Words, count_errors

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "weights.conf"
_LEAST_KALDI_WEIGHT = 5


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


@dataclass(frozen=True)
class WeightOptions:
    given: Weights = group(Weights())
    weights: Path | None = option(None, "Take the LM weight and the penalty from this folder of chain-decode")

    def resolve(self) -> Weights:
        if self.given.lm_weight >= _LEAST_KALDI_WEIGHT:
            weight = self.given.lm_weight
            logger.warning(
                "--lm-weight=%g is very high; Kaldi's LMWT of that size is %g here", weight, weight / 10
            )
        if self.weights is None:
            return self.given
        if self.given != Weights():
            raise OptionError("--weights sets --lm-weight and --word-ins-penalty; give it or them")
        return Weights.read(self.weights)


# Nearest to the defaults first, which is how ties are settled.
CANDIDATES = sorted(
    (
        Weights(tenths / 10, penalty)
        for tenths in range(3, 21)
        for penalty in (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0)
    ),
    key=lambda weights: abs(weights.lm_weight - 1) + abs(weights.word_ins_penalty) / 4,
)


def best_candidate(references: Mapping[str, Words], hypotheses: Mapping[str, Sequence[Words]]) -> int:
    """The index in `CANDIDATES` with the fewest errors, given each utterance's words under each."""
    totals = [0] * len(CANDIDATES)
    for key in references.keys() & hypotheses.keys():
        errors = functools.cache(functools.partial(count_errors, references[key]))
        totals = [total + errors(words) for total, words in zip(totals, hypotheses[key], strict=True)]
    return totals.index(min(totals))

"""The objective in Kaldi's words. Its scripts search the logs for these lines, so their form is fixed."""

import logging
from collections import Counter

from chain.trainer.step import Totals

logger = logging.getLogger(__name__)

NO_TOTALS = Totals(0.0, 0.0, 0.0, 0.0, 0, 0, 0, 0, {})


def add_totals(a: Totals, b: Totals) -> Totals:
    sums = {name: value + getattr(b, name) for name, value in vars(a).items() if name != "max_change"}
    return Totals(max_change=Counter(a.max_change) + Counter(b.max_change), **sums)


def log_interval(totals: Totals, has_xent: bool, first: int, last: int) -> None:
    for output, text, _ in _objectives(totals, has_xent):
        logger.info(
            "Average objective function for '%s' for minibatches %d-%d is %s over %g frames.",
            *(output, first, last, text, totals.weight),
        )


def log_training(totals: Totals, has_xent: bool) -> None:
    for output, text, objective in _objectives(totals, has_xent):
        logger.info(
            "Overall average objective function for '%s' is %s over %g frames.", output, text, totals.weight
        )
        logger.info("[this line is to be parsed by a script:] log-prob-per-frame=%g", objective)
    for name, count in totals.max_change.items():
        if count:
            share = 100 * count / totals.steps
            logger.info("For %s, per-component max-change was enforced %g %% of the time.", name, share)
    if totals.global_max_change:
        share = 100 * totals.global_max_change / totals.steps
        logger.info("The global max-change was enforced %g %% of the time.", share)
    _warn_if_positive(totals)


def log_probability(totals: Totals, has_xent: bool) -> None:
    # The script that writes accuracy.report takes these lines only from this file and function.
    message = "Overall log-probability for '%s' is %s per frame, over %g frames."
    for output, text, _ in _objectives(totals, has_xent):
        arguments = output, text, totals.weight
        record = logging.LogRecord(
            logger.name,
            logging.INFO,
            "nnet-chain-diagnostics.cc",
            0,
            message,
            arguments,
            None,
            "PrintTotalStats",
        )
        logger.handle(record)
    _warn_if_positive(totals)


def _objectives(totals: Totals, has_xent: bool) -> list[tuple[str, str, float]]:
    """Each output's name, its objective per frame as text, and that objective without the l2 term."""
    if not totals.weight:
        return []
    objf, l2_term, xent = (value / totals.weight for value in (totals.objf, totals.l2_term, totals.xent_objf))
    chain = "output", f"{objf:g} + {l2_term:g} = {objf + l2_term:g}" if l2_term else f"{objf:g}", objf
    return [("output-xent", f"{xent:g}", xent), chain] if has_xent else [chain]


def _warn_if_positive(totals: Totals) -> None:
    if totals.objf > 0:
        logger.warning(
            "The objective is positive. Check that the graph is the den.fst made for these examples, not "
            "phone_lm.fst or another FST, and that the examples were normalised."
        )

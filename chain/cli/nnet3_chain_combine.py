import logging

from chain.chainbin.diagnostics import CombineOptions, combine
from chain.cli.command import EXIT_USAGE, command
from chain.cli.kaldi_internals import OBJECTIVE

logger = logging.getLogger(__name__)


@command(
    "nnet3-chain-combine",
    example="nnet3-chain-combine den.fst 38.raw 37.raw 36.raw ark:combine.cegs final.raw",
    ignored=OBJECTIVE,
)
def main(den_fst: str, nnet_in: str, *rest: str, opts: CombineOptions) -> int:
    """Average the first n networks, for the n that gives the best objective on the examples.

    Give the newest network first. REST is the older networks, a table of merged examples and the output.
    """
    if len(rest) < 2:
        logger.error("a table of examples and the output must follow the networks")
        return EXIT_USAGE
    *older, egs_rspecifier, nnet_out = rest
    combine(den_fst, [nnet_in, *older], egs_rspecifier, nnet_out, opts)
    return 0

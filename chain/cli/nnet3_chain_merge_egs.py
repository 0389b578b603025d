from chain.chainbin.example_tools import MergeOptions, merge_example_table
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command(
    "nnet3-chain-merge-egs",
    example="nnet3-chain-merge-egs --minibatch-size=128,64 ark:cegs.1.ark ark:-",
    ignored=["measure-output-frames", "discard-partial-minibatches"],
)
def main(egs_rspecifier: str, egs_wspecifier: str, *, opts: MergeOptions) -> int:
    """Merge chain examples of the same shape into minibatches.

    Examples left over at the end that fill no allowed size are discarded and counted.
    """
    return exit_status(lambda: merge_example_table(egs_rspecifier, egs_wspecifier, opts))

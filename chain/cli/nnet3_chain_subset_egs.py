from chain.chainbin.example_tools import SubsetOptions, subset_examples
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command("nnet3-chain-subset-egs", example="nnet3-chain-subset-egs --n=400 ark:cegs.1.ark ark:subset.cegs")
def main(egs_rspecifier: str, egs_wspecifier: str, *, opts: SubsetOptions) -> int:
    """Copy a random subset of chain examples, holding only that subset in memory."""
    return exit_status(lambda: subset_examples(egs_rspecifier, egs_wspecifier, opts))

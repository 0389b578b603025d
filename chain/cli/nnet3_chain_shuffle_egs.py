from chain.chainbin.example_tools import ShuffleOptions, shuffle_examples
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command("nnet3-chain-shuffle-egs", example="nnet3-chain-shuffle-egs --buffer-size=5000 ark:cegs.1.ark ark:-")
def main(egs_rspecifier: str, egs_wspecifier: str, *, opts: ShuffleOptions) -> int:
    """Copy chain examples in a random order, which --srand fixes."""
    return exit_status(lambda: shuffle_examples(egs_rspecifier, egs_wspecifier, opts))

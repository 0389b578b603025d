from chain.chainbin.example_tools import CopyOptions, copy_examples
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command("nnet3-chain-copy-egs", example="nnet3-chain-copy-egs --frame-shift=1 ark:cegs.1.ark ark,t:-")
def main(egs_rspecifier: str, egs_wspecifier: str, *more_wspecifiers: str, opts: CopyOptions) -> int:
    """Copy chain examples to one table, or deal them out to several, optionally shifted or trimmed."""
    return exit_status(lambda: copy_examples(egs_rspecifier, [egs_wspecifier, *more_wspecifiers], opts))

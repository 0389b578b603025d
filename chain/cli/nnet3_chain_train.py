from chain.chainbin.train import JobOptions, train_on_examples
from chain.cli.command import command
from chain.cli.example_status import exit_status
from chain.cli.kaldi_internals import COMPUTATION, OBJECTIVE


@command(
    "nnet3-chain-train",
    example="nnet3-chain-train 1.raw den.fst 'ark:nnet3-chain-merge-egs ark:cegs.1.ark ark:- |' 2.raw",
    ignored=("read-cache", "write-cache", "binary-write-cache", "cuda-*", *OBJECTIVE, *COMPUTATION),
)
def main(nnet_in: str, den_fst: str, egs_rspecifier: str, raw_nnet_out: str, *, opts: JobOptions) -> int:
    """Train a network with one pass over merged chain examples, at the learning rates that it holds."""
    return exit_status(lambda: train_on_examples(nnet_in, den_fst, egs_rspecifier, raw_nnet_out, opts))

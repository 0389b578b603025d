from chain.chainbin.example_options import GetEgsOptions
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command(
    "nnet3-chain-get-egs",
    example="nnet3-chain-get-egs --left-context=29 --right-context=29 --num-frames=150,110,100 "
    "--frame-subsampling-factor=3 normalization.fst scp:feats.scp ark:supervision.ark ark:cegs.1.ark",
)
def main(
    normalization_fst: str | None,
    features_rspecifier: str,
    supervision_rspecifier: str,
    egs_wspecifier: str,
    *,
    opts: GetEgsOptions,
) -> int:
    """Cut features and the output of chain-get-supervision into training examples.

    Without NORMALIZATION_FST, the examples must go through nnet3-chain-normalize-egs.
    """
    from chain.chainbin.example_making import write_chunk_examples  # loads Numba

    tables = features_rspecifier, supervision_rspecifier, egs_wspecifier
    return exit_status(lambda: write_chunk_examples(normalization_fst, *tables, opts))

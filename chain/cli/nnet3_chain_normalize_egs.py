from chain.chainbin.example_options import NormalizeOptions
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command(
    "nnet3-chain-normalize-egs",
    example="nnet3-chain-normalize-egs normalization.fst ark:raw.cegs ark:cegs.1.ark",
)
def main(normalization_fst: str, egs_rspecifier: str, egs_wspecifier: str, *, opts: NormalizeOptions) -> int:
    """Give the costs of the normalization FST to examples that were made without it."""
    from chain.chainbin.example_making import normalize_examples  # loads Numba

    return exit_status(lambda: normalize_examples(normalization_fst, egs_rspecifier, egs_wspecifier, opts))

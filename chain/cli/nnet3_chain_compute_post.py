from chain.chainbin.posteriors import PosteriorOptions, write_posteriors
from chain.cli.command import command
from chain.cli.kaldi_internals import COMPUTATION


@command(
    "nnet3-chain-compute-post",
    example="nnet3-chain-compute-post --frame-subsampling-factor=3 final.mdl den.fst scp:feats.scp ark:-",
    ignored=("extra-left-context*", "extra-right-context*", *COMPUTATION),
)
def main(
    nnet_in: str, den_fst: str, feats_rspecifier: str, post_wspecifier: str, *, opts: PosteriorOptions
) -> int:
    """Write each utterance's pdf posteriors in the denominator graph, optionally mapped to phones."""
    return 0 if write_posteriors(nnet_in, den_fst, feats_rspecifier, post_wspecifier, opts) else 1

from chain.chainbin.lda import LdaStatsOptions, accumulate_lda_stats
from chain.cli.command import command


@command("nnet3-chain-acc-lda-stats", example="nnet3-chain-acc-lda-stats init.raw ark:cegs.1.ark 1.lda_stats")
def main(nnet_in: str, egs_rspecifier: str, stats_out: str, *, opts: LdaStatsOptions) -> None:
    """Accumulate the statistics for Kaldi's nnet-get-feature-transform from unmerged chain examples."""
    accumulate_lda_stats(nnet_in, egs_rspecifier, stats_out, opts)

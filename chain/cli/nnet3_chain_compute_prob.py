from chain.chainbin.diagnostics import EvaluationOptions, compute_prob
from chain.cli.command import command
from chain.cli.example_status import exit_status
from chain.cli.kaldi_internals import COMPUTATION, OBJECTIVE


@command(
    "nnet3-chain-compute-prob",
    example="nnet3-chain-compute-prob --leaky-hmm-coefficient=0.1 final.mdl den.fst ark:valid.cegs",
    ignored=("compute-accuracy", "compute-per-dim-accuracy", *OBJECTIVE, *COMPUTATION),
)
def main(nnet_in: str, den_fst: str, egs_rspecifier: str, *, opts: EvaluationOptions) -> int:
    """Log a network's chain objective per frame on chain examples, preferably merged ones."""
    return exit_status(lambda: compute_prob(nnet_in, den_fst, egs_rspecifier, opts))

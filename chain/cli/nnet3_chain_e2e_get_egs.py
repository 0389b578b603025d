from chain.chainbin.example_options import ExampleOptions
from chain.cli.command import command
from chain.cli.example_status import exit_status


@command(
    "nnet3-chain-e2e-get-egs",
    example="nnet3-chain-e2e-get-egs --left-context=29 --right-context=29 --num-frames=81,111,138 "
    "--frame-subsampling-factor=3 normalization.fst scp:feats.scp ark:graphs.fsts 0.trans_mdl ark:cegs.1.ark",
)
def main(
    normalization_fst: str | None,
    features_rspecifier: str,
    graphs_rspecifier: str,
    transition_model: str,
    egs_wspecifier: str,
    *,
    opts: ExampleOptions,
) -> int:
    """Make a flat-start example of each whole utterance, from its features and its training graph.

    An utterance within 4 frames of a length in --num-frames is cut or padded to it; any other keeps its own.
    Without NORMALIZATION_FST, the examples must go through nnet3-chain-normalize-egs.
    """
    from chain.chainbin.example_making import write_utterance_examples  # loads Numba

    inputs = normalization_fst, features_rspecifier, graphs_rspecifier, transition_model
    return exit_status(lambda: write_utterance_examples(*inputs, egs_wspecifier, opts))

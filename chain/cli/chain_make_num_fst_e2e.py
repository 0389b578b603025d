from chain.chainbin.supervision_tables import write_numerators
from chain.cli.command import command
from chain.cli.example_status import exit_status
from chain.hmm.transition_model import TransitionModel
from chain.io.stream import read_object
from chain.supervision.normalization import Normalizer


@command(
    "chain-make-num-fst-e2e",
    example="chain-make-num-fst-e2e 0.trans_mdl normalization.fst ark:graphs.fsts ark:numerators.fsts",
)
def main(transition_model: str, normalization_fst: str, graphs_rspecifier: str, fsts_wspecifier: str) -> int:
    """Turn training graphs on transition-ids into normalised flat-start numerators, labelled pdf + 1."""
    model, normalizer = (
        read_object(transition_model, TransitionModel.read),
        Normalizer.read(normalization_fst),
    )
    return exit_status(lambda: write_numerators(model, normalizer, graphs_rspecifier, fsts_wspecifier))

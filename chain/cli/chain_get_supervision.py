from chain.chainbin.supervision_tables import GetSupervisionOptions, write_supervision
from chain.cli.command import command
from chain.cli.example_status import exit_status
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.stream import read_object


@command(
    "chain-get-supervision",
    example="chain-get-supervision --frame-subsampling-factor=3 tree 0.trans_mdl ark:phones.txt ark:sup.ark",
)
def main(
    tree: str,
    transition_model: str,
    phones_rspecifier: str,
    supervision_wspecifier: str,
    *,
    opts: GetSupervisionOptions,
) -> int:
    """Make each utterance's numerator graph, for nnet3-chain-get-egs to cut into chunks.

    The input is from ali-to-phones --write-lengths=true or, with --lattice-input=true, from
    lattice-align-phones --replace-output-symbols=true.
    """
    system = read_object(tree, Tree.read), read_object(transition_model, TransitionModel.read)
    return exit_status(lambda: write_supervision(*system, phones_rspecifier, supervision_wspecifier, opts))

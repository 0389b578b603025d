from chain.chainbin.openfst import minimize_encoded
from chain.cli.command import command
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.files import check_writable
from chain.io.fst import read_fst, write_fst
from chain.io.stream import read_object
from chain.supervision.den_fst import make_den_fst, make_normalization_fst


@command(
    "chain-make-den-fst", example="chain-make-den-fst tree 0.trans_mdl phone_lm.fst den.fst normalization.fst"
)
def main(
    tree: str, transition_model: str, phone_lm: str, den_fst_out: str, normalization_fst_out: str
) -> None:
    """Compile a phone language model into the denominator graph, and the FST that normalises numerators."""
    check_writable(den_fst_out)
    check_writable(normalization_fst_out)
    model = read_object(transition_model, TransitionModel.read)
    den_fst = make_den_fst(
        read_object(tree, Tree.read), model, read_fst(phone_lm), phone_lm, minimize_encoded
    )
    normalization_fst = make_normalization_fst(den_fst)
    write_fst(den_fst_out, den_fst)
    write_fst(normalization_fst_out, normalization_fst)

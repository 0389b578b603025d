"""The denominator graph and the normalization FST, from a phone language model.

The phone LM is expanded into HMMs with their transition probabilities. Training time is proportional to the
size of the result, so it is shrunk as in the LF-MMI paper (Povey et al., 2016): push the weights, round them,
and merge equal states, alternately on the reversed and the plain graph, three times over. The rounding is
Kaldi's, so the two give the same probabilities.
"""

import logging
from collections.abc import Callable

import numpy as np

from chain.errors import DataError
from chain.fst import fst_ops
from chain.fst.builder import to_fst, to_graph
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst
from chain.supervision.hmm_expansion import HmmExpander
from chain.supervision.normalization import initial_probs, to_pdf_labels

logger = logging.getLogger(__name__)

_PASSES = 3
_PUSH_TOLERANCE, _ROUNDING = 0.01 * fst_ops.DELTA, 10 * fst_ops.DELTA


def make_den_fst(
    tree: Tree,
    transition_model: TransitionModel,
    phone_lm: Fst,
    source: str = "the phone LM",
    minimize: Callable[[Fst, float], Fst] = fst_ops.minimize_encoded,
) -> Fst:
    """An epsilon-free acceptor of pdf + 1, with the busiest states first. `source` names the LM in errors."""
    labels = phone_lm.arcs["ilabel"]
    if not labels.all() or (labels != phone_lm.arcs["olabel"]).any():
        raise DataError(f"{source}: expected an acceptor without epsilons; make it with chain-est-phone-lm")
    try:
        fst_ops.checked_costs(phone_lm)
    except DataError as error:
        raise DataError(f"{source}: {error}") from None
    hmms = HmmExpander(tree, transition_model, transition_scale=1.0).expand(to_graph(phone_lm), source)
    fst = to_fst(to_pdf_labels(hmms, transition_model))
    if not fst.num_arcs:
        raise DataError(f"{source}: accepts no phones; make it with chain-est-phone-lm")
    for _ in range(2 * _PASSES):
        fst = minimize(fst_ops.push_special(fst_ops.reverse(fst), _PUSH_TOLERANCE), _ROUNDING)
    fst = _busiest_first(fst_ops.push_special(fst_ops.remove_epsilons(fst), _PUSH_TOLERANCE))
    logger.info("The denominator graph has %d states and %d arcs", fst.num_states, fst.num_arcs)
    if num_unseen := transition_model.num_pdfs - len(np.unique(fst.arcs["ilabel"])):
        logger.info("%d of the %d pdfs do not occur in it", num_unseen, transition_model.num_pdfs)
    return fst


def _busiest_first(fst: Fst) -> Fst:
    arcs = fst.arcs
    degree = np.diff(fst.offsets) + np.bincount(arcs["nextstate"], minlength=fst.num_states)
    order = np.argsort(-degree, kind="stable")
    number = np.argsort(order)
    source, nextstate = number[fst.sources], number[arcs["nextstate"]]
    return Fst.from_arcs(
        source, nextstate, arcs["ilabel"], arcs["olabel"], arcs["weight"], fst.final[order], number[fst.start]
    )


def make_normalization_fst(den_fst: Fst) -> Fst:
    """`den_fst` as training uses it: every state is final, and a new start state stands for all of them.

    That state has each arc of the graph, weighted by the initial probability of its source. Of those with the
    same label and destination only the likeliest is kept, as in Kaldi. Arcs are sorted by label.
    """
    with np.errstate(divide="ignore"):
        initial_costs = -np.log(initial_probs(den_fst))
    first = den_fst.arcs.copy()
    first["weight"] += initial_costs[den_fst.sources]
    first = first[np.lexsort((first["weight"], first["nextstate"], first["ilabel"]))]
    is_best = np.append(True, (np.diff(first["ilabel"]) != 0) | (np.diff(first["nextstate"]) != 0))
    arcs = np.concatenate([fst_ops.arc_sort(den_fst).arcs, first[is_best & (first["weight"] < np.inf)]])
    final = np.append(np.zeros(den_fst.num_states), initial_costs.min()).astype(np.float32)
    return fst_ops.connect(Fst(den_fst.num_states, np.append(den_fst.offsets, len(arcs)), arcs, final))

"""From phones in context to transition-ids: the H transducer and HMM self-loops.

H has no self-loops, so that graphs stay small while they are determinized; its transitions have their
probability given that the state is left. Self-loops come last, in Kaldi's "reordered" form: a state's loop
follows its forward transition, and the probability of leaving is paid on the way out of the loop.
"""

import numpy as np

from chain.fst import fst_ops
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst


def with_hmms(
    fst: Fst, disambig_phones: list[int], tree: Tree, model: TransitionModel, *, add_paths: bool = True
) -> Fst:
    """det(H o C o fst), for a deterministic `fst`. Without right context, H and C keep it so."""
    fst, num_passed, windows = fst_ops.compose_context(
        fst, tree.context_width, tree.central_position, disambig_phones
    )
    fst = fst_ops.compose(_h_transducer(num_passed, windows, tree, model), fst)
    return (
        fst
        if tree.central_position == tree.context_width - 1
        else fst_ops.determinize(fst, add_paths=add_paths)
    )


def _h_transducer(num_passed: int, windows: np.ndarray, tree: Tree, model: TransitionModel) -> Fst:
    """Transition-ids to the context labels of `fst_ops.compose_context`.

    Every HMM starts and ends at state 0. Disambiguation symbols pass through as input labels above the
    transition-ids.
    """
    phones = windows[:, tree.central_position]
    window_labels, windows = num_passed + np.flatnonzero(phones), windows[phones > 0]
    disambig = np.append(np.arange(1, num_passed), num_passed + np.flatnonzero(phones == 0))
    zeros = np.zeros_like(disambig)
    parts = [(zeros, zeros, model.num_transition_ids + np.minimum(disambig, num_passed), disambig, zeros)]

    costs = -model.log_probs - leaving_costs(model)[model.tuple_index]
    phones = windows[:, tree.central_position]
    entry_of_window = model.topology.entry_of_phone()[model.checked_phones(phones)]
    num_states = 1
    for index, entry in enumerate(model.topology.entries):
        chosen = np.flatnonzero(entry_of_window == index)
        # [HMM state, window]: the state of H. The last row, the HMM's exit, is state 0.
        states = num_states + np.arange(len(entry) * len(chosen)).reshape(len(entry), len(chosen))
        num_states += states[:-1].size
        states[-1] = 0
        for number, hmm_state in enumerate(entry[:-1]):
            first_ids = model.first_ids[model.tuple_indexes(tree, windows[chosen], number)]
            for position, (target, _) in enumerate(hmm_state.transitions):
                if target == number:
                    continue
                ids = first_ids + position
                parts.append((states[number], states[target], ids, np.zeros_like(ids), costs[ids]))
                if number == 0:
                    parts.append((states[-1], states[target], ids, window_labels[chosen], costs[ids]))
    final = np.append(0, np.full(num_states - 1, np.inf))
    source, nextstate, ilabel, olabel, weight = map(np.concatenate, zip(*parts, strict=True))
    return Fst.from_arcs(source, nextstate, ilabel, olabel, weight, final)


def erase_disambig(fst: Fst, model: TransitionModel) -> Fst:
    """Turn the disambiguation symbols that H passed through into epsilons."""
    labels = fst.arcs["ilabel"]
    return fst_ops.with_arcs(fst, ilabel=np.where(labels > model.num_transition_ids, 0, labels))


def add_self_loops(fst: Fst, model: TransitionModel) -> Fst:
    """Add self-loops, at scale 1, to a graph on transition-ids and epsilons that has none.

    A loop belongs to the transition that entered its state. Where a state is entered in several ways, each
    kind of transition gets a state of its own for the loop, with an epsilon arc onward.
    """
    loop_ids = _self_loop_ids(model)
    arc_loops = loop_ids[model.tuple_index][fst.arcs["ilabel"]]  # 0 if no loop follows the arc
    # A landing is a distinct (destination, loop). The start state is also entered with no loop.
    radix = model.num_transition_ids + 1
    keys = np.append(fst.arcs["nextstate"].astype(np.int64) * radix + arc_loops, fst.start * radix)
    landings, landing_of_arc = np.unique(keys, return_inverse=True)
    destination, loop = np.divmod(landings, radix)
    is_new = (np.bincount(destination)[destination] > 1) & (loop > 0)
    state = np.where(is_new, fst.num_states + np.cumsum(is_new) - 1, destination)

    num_new = int(is_new.sum())
    leaving = np.zeros(fst.num_states + num_new, np.float32)
    leaving[state] = leaving_costs(model)[model.tuple_index[loop]]
    looping, loop = state[loop > 0], loop[loop > 0]
    return Fst.from_arcs(
        np.concatenate([fst.sources, state[is_new], looping]),
        np.concatenate([state[landing_of_arc[:-1]], destination[is_new], looping]),
        np.concatenate([fst.arcs["ilabel"], np.zeros(num_new, np.int32), loop]),
        np.append(fst.arcs["olabel"], np.zeros(num_new + len(loop), np.int32)),
        np.concatenate(
            [fst.arcs["weight"] + leaving[fst.sources], leaving[state[is_new]], -model.log_probs[loop]]
        ),
        np.append(fst.final, np.full(num_new, np.inf)) + leaving,
        fst.start,
    )


def _self_loop_ids(model: TransitionModel) -> np.ndarray:
    """By tuple, the transition-id of its self-loop or 0. An extra last 0 answers for tuple -1, epsilon."""
    ids = np.zeros(len(model.tuples) + 1, np.int32)
    ids[model.tuple_index[model.is_self_loop]] = np.flatnonzero(model.is_self_loop)
    return ids


def leaving_costs(model: TransitionModel) -> np.ndarray:
    """By tuple, -log(1 - self-loop probability), indexed as `_self_loop_ids` is."""
    ids = _self_loop_ids(model)
    staying = np.where(ids > 0, np.exp(model.log_probs[ids].astype(np.float64)), 0)
    return -np.log(np.maximum(1 - staying, 1e-10))

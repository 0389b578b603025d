"""The tree of a model that was published without one, read back from its decoding graph.

In a chain model with left-biphone context, each phone is one forward transition-id, whose tuple depends only
on that phone and the one before. So two forward transitions that follow each other in the graph show the
tree's answer for one pair of phones. For a pair that the graph lacks, the left phone is replaced by the one,
among those that do precede this phone, that agrees with it most often elsewhere.
"""

import logging
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import PDF_CLASS, Node, Table, Tree, select
from chain.io.fst import Fst, read_fst

logger = logging.getLogger(__name__)

MAX_PHONES = 2000

_UNSEEN = -1


def recover_tree(graph_path: Path, model: TransitionModel) -> Tree:
    """From HCLG.fst or HCLr.fst. It has the original tree's pdfs for every pair of phones in the graph."""

    def refusal(reason: str) -> DataError:
        return DataError(
            f"{graph_path}: the model has no tree, and it cannot be recovered from this graph, since "
            f"{reason}; ask the model's publisher for it"
        )

    size = max(model.topology.phones) + 1
    if size > MAX_PHONES:
        raise refusal(f"the model has over {MAX_PHONES} phones")
    if any(len(entry) != 2 or entry[0][:2] != (0, 1) for entry in model.topology.entries):
        raise refusal("its phones do not have the chain topology")
    rows, lefts = np.nonzero(_left_phones(read_fst(graph_path), model, size))
    table = np.full((size, size), _UNSEEN)  # [left phone, phone]: a row of the model's tuples
    table[lefts, model.tuples[rows, 0]] = rows
    if not len(rows) or np.count_nonzero(table != _UNSEEN) < len(rows):
        raise refusal("it is of another model, or its pdfs depend on more than the phone before")
    logger.info(
        "The model has no tree, so it is recovered from %s, which shows %d of the model's %d HMM states",
        *(graph_path, len(set(rows.tolist())), len(model.tuples)),
    )
    agreement = np.array([((table == row) & (row != _UNSEEN)).sum(axis=1) for row in table])
    cases = [([phone], _subtree(phone, table[:, phone], agreement, model)) for phone in model.topology.phones]
    return Tree(2, 1, select(1, cases))


def _left_phones(graph: Fst, model: TransitionModel, size: int) -> np.ndarray:
    """bool [tuple, phone]: whether that phone, or 0 for the start, precedes the tuple in the graph."""
    labels = graph.arcs["ilabel"]
    ids = np.where(labels > model.num_transition_ids, 0, labels)  # disambiguation symbols are epsilons
    is_phone = model.is_final[ids]
    sources, targets, ids = graph.sources, graph.arcs["nextstate"], ids[is_phone]
    passes = ~is_phone & (sources != targets)
    pass_from, pass_to = sources[passes], targets[passes]
    entered = np.append(targets[is_phone], graph.start if graph.num_states else 0)
    word, bit = np.divmod(np.append(model.phone[ids], 0), 64)
    found = np.zeros((-(-size // 64), len(model.tuples)), "<u8")
    for index, by_tuple in enumerate(found):  # sets of phones are bits, 64 at a time
        by_state = np.zeros(graph.num_states + 1, np.uint64)
        np.bitwise_or.at(
            by_state, entered[word == index], np.uint64(1) << bit[word == index].astype(np.uint64)
        )
        while (by_state[pass_from] & ~by_state[pass_to]).any():
            np.bitwise_or.at(by_state, pass_to, by_state[pass_from])
        np.bitwise_or.at(by_tuple, model.tuple_index[ids], by_state[sources[is_phone]])
    return np.unpackbits(found.T.copy().view(np.uint8), axis=1, count=size, bitorder="little").astype(bool)


def _subtree(phone: int, seen: np.ndarray, agreement: np.ndarray, model: TransitionModel) -> Node:
    """`seen` is the phone's tuple by left phone. Unused tuples follow phones that do not exist.

    That keeps every pdf of the model in the tree.
    """
    own, is_seen = np.flatnonzero(model.tuples[:, 0] == phone), seen != _UNSEEN
    nearest = seen[np.where(is_seen, agreement, -1).argmax(axis=1)] if is_seen.any() else own[0]
    rows = np.where(is_seen, seen, nearest)
    rows = np.append(rows, np.setdiff1d(own, rows))
    leaves = {row: Table(PDF_CLASS, tuple(model.tuples[row, 2:].tolist())) for row in own.tolist()}
    return select(0, [(np.flatnonzero(rows == row).tolist(), leaf) for row, leaf in leaves.items()])

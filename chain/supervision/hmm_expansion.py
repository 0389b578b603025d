"""From a graph of phones to a graph of transition-ids: Kaldi's C, H and self-loops, without epsilons.

Context. A state remembers the phones before it, so that each arc stands for one window of phones. If the tree
looks to the right, an arc emits the phone before its own, and one more arc at the end emits the last phone.

HMMs. Chain models use Kaldi's reordered transitions: an HMM state first takes the transition that leaves it,
and then its self-loops. So a graph state is a place together with the HMM state just left, whose self-loop it
carries. The place is a state of the context graph, or the inside of one of its arcs. With p the self-loop's
probability, a transition of probability q costs -log(q / (1 - p)), and whatever follows the self-loops pays
-log(1 - p), which keeps every state stochastic.
"""

from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.fst.builder import (
    SCRATCH,
    ZERO,
    Full,
    Graph,
    Workspace,
    add_arc,
    add_state,
    begin,
    copy_out,
    helper,
    intern,
    kernel,
    mix,
    num_keys,
    trim,
    unpack,
    used,
    with_room,
)
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.lang.topology import NO_PDF

_PHONE_BITS = 16  # a window is packed into one integer, its last phone lowest
_PHONE_MASK = (1 << _PHONE_BITS) - 1
_MAX_CONTEXT_WIDTH = 3

# Workspace rows. A state of the context graph is a state of the phone graph, or -1 after its end, the phones
# before it, and an output label that is still to come. Each of its arcs has a tuple for each HMM state.
_PHONE_STATE, _HISTORY, _DELAYED_LABEL, _TUPLES = range(SCRATCH, SCRATCH + 4)
_PLACE, _TUPLE_LEFT = SCRATCH, SCRATCH + 1  # of a state of the result, once the context graph is built


class ContextTables(NamedTuple):
    """What turns a window of phones into rows of `TransitionModel.tuples`."""

    width: int
    delay: int  # the number of phones of right context
    nodes: np.ndarray  # [nodes + 1, 4]: the key asked about, the default child, the first edge, the pdf
    edges: np.ndarray  # [edges, 2]: value and child, sorted by value within a node
    pdf_classes: np.ndarray  # [phones, HMM states, 2]: forward and self-loop
    tuples: np.ndarray  # [tuples, 2]: phone << 32 | HMM state, forward pdf << 32 | self-loop pdf
    memo: np.ndarray  # see `_recall`


class HmmTables(NamedTuple):
    first_ids: np.ndarray  # by tuple
    next_state: np.ndarray  # by transition-id: 0 leaves the phone, -1 is a self-loop, else 1 + the HMM state
    costs: np.ndarray  # by transition-id
    self_loops: np.ndarray  # by 1 + tuple: its transition-id or 0
    exit_costs: np.ndarray  # by 1 + tuple


class HmmExpander:
    """Expands phone graphs. Transition probabilities enter as costs times `transition_scale`."""

    def __init__(self, tree: Tree, transition_model: TransitionModel, transition_scale: float) -> None:
        if tree.num_pdfs != transition_model.num_pdfs:
            raise DataError(
                f"the tree has {tree.num_pdfs} pdfs and the transition model {transition_model.num_pdfs}; "
                "take both from one system"
            )
        self._context = _context_tables(tree, transition_model)
        self._hmms = _hmm_tables(transition_model, transition_scale)
        self._known = np.append(self._context.pdf_classes[:, 0, 0] != NO_PDF, False)

    def expand(self, phones: Graph, source: str) -> Graph:
        """Output labels go on the first transition of their phone. `source` names the graph in errors."""
        known = self._known.take(phones.arcs["ilabel"], mode="clip")
        if not known.all():
            raise DataError(
                f"{source} has phone {phones.arcs['ilabel'][known.argmin()]}, which the transition "
                "model lacks; use the phones.txt that the model was made with"
            )
        tables = self._context, self._hmms
        return with_room(
            lambda room: copy_out(room.out, _expand(phones, *tables, room.spare[0], room.out, room.work))
        )


def _context_tables(tree: Tree, transition_model: TransitionModel) -> ContextTables:
    delay = tree.context_width - 1 - tree.central_position
    if tree.context_width > _MAX_CONTEXT_WIDTH or delay > 1:
        raise DataError(
            f"the tree has context width {tree.context_width} and central position {tree.central_position}; "
            f"build one with at most {_MAX_CONTEXT_WIDTH} phones of context, and at most 1 on the right"
        )
    flat, topology = tree.flat, transition_model.topology
    nodes = np.zeros((len(flat.key) + 1, 4), np.int64)
    nodes[:-1, 0], nodes[:-1, 1], nodes[:-1, 3] = (
        flat.key,
        np.where(flat.is_inner, flat.default, -1),
        flat.answer,
    )
    nodes[:, 2] = np.searchsorted(flat.edges >> 32, np.arange(len(nodes)))
    edges = np.column_stack([flat.edges & 0xFFFFFFFF, flat.targets])

    by_entry = np.full((len(topology.entries) + 1, max(map(len, topology.entries)) - 1, 2), NO_PDF, np.int64)
    for classes, entry in zip(by_entry, topology.entries, strict=False):  # the last row is for absent phones
        classes[: len(entry) - 1] = [state[:2] for state in entry[:-1]]
    pdf_classes, tuples = by_entry[topology.entry_of_phone()], transition_model.tuples.astype(np.int64)
    return ContextTables(
        tree.context_width,
        delay,
        nodes,
        edges,
        pdf_classes,
        np.ascontiguousarray(tuples[:, ::2] << 32 | tuples[:, 1::2]),
        np.zeros(1 << max(18, len(tuples).bit_length()), np.int64),
    )


def self_loop_ids(transition_model: TransitionModel) -> np.ndarray:
    """int64 [1 + tuples]: 0, then the transition-id of each tuple's self-loop, or 0 if it has none."""
    loops = np.flatnonzero(transition_model.is_self_loop)
    ids = np.zeros(len(transition_model.tuples) + 1, np.int64)
    ids[transition_model.tuple_index[loops] + 1] = loops
    return ids


def _hmm_tables(model: TransitionModel, scale: float) -> HmmTables:
    self_loops, log_probs = self_loop_ids(model), model.log_probs.astype(np.float64)
    loop_probs = np.where(self_loops > 0, np.exp(log_probs[self_loops]), 0.0)
    exit_costs = -np.log(np.maximum(1 - loop_probs, 1e-10))
    costs = -log_probs - np.where(model.is_self_loop, 0.0, exit_costs[model.tuple_index + 1])
    next_state = np.select([model.is_self_loop, model.is_final], [-1, 0], model.next_state + 1).astype(
        np.int64
    )
    return HmmTables(
        model.first_ids.astype(np.int64), next_state, scale * costs, self_loops, scale * exit_costs
    )


@kernel
def _expand(
    phones: Graph, context: ContextTables, hmms: HmmTables, between: Graph, out: Graph, work: Workspace
) -> int:
    graph = used(between, _add_context(phones, context, between, work.ints))
    return trim(out, _add_hmms(graph, hmms, context.pdf_classes.shape[1], out, work.ints), work.ints)


@helper
def _add_context(phones: Graph, context: ContextTables, out: Graph, ints: np.ndarray) -> int:
    begin(phones, out, ints)
    state = ints[_PHONE_STATE, 0] = ints[_HISTORY, 0] = ints[_DELAYED_LABEL, 0] = ZERO
    while state < num_keys(ints):
        source = ints[_PHONE_STATE, state]
        if source < 0:
            add_state(out, state, 0.0)
        else:
            add_state(out, state, np.inf if context.delay and state else 0.0 + phones.final[source])
        if context.delay and not state:  # nothing is emitted until the second phone is known
            for index in range(phones.offsets[0], phones.offsets[1]):
                _add_windows(phones, context, unpack(phones.arcs[index]), state, out, ints)
        elif source >= 0:
            arrival = ints[_HISTORY, state], ints[_DELAYED_LABEL, state], 0.0, source
            _add_windows(phones, context, arrival, state, out, ints)
        state += 1
    return state


@helper
def _add_windows(
    phones: Graph,
    context: ContextTables,
    arrival: tuple[int, int, float, int],
    state: int,
    out: Graph,
    ints: np.ndarray,
) -> None:
    """Give `state` an arc for each way on from an arrival: history, delayed label, cost, phone state."""
    history, delayed, cost, source = arrival
    history_mask, end = (1 << _PHONE_BITS * (context.width - 1)) - 1, phones.offsets[source + 1]
    hmm_size = context.pdf_classes.shape[1]
    for index in range(phones.offsets[source], end + (context.delay > 0 and phones.final[source] < np.inf)):
        phone, olabel, weight, target = 0, 0, 0.0 + phones.final[source], -1
        if index < end:
            phone, olabel, weight, target = unpack(phones.arcs[index])
        window = history << _PHONE_BITS | phone
        next_history, next_delayed = window & history_mask if phone else 0, olabel * context.delay
        number = intern(ints, mix(mix(target << 32 | next_delayed) + next_history))
        ints[_PHONE_STATE, number], ints[_HISTORY, number] = target, next_history
        ints[_DELAYED_LABEL, number] = next_delayed
        first = out.offsets[state + 1] * hmm_size
        if first + hmm_size > ints.shape[1]:
            raise Full
        for hmm_state in range(hmm_size):
            ints[_TUPLES, first + hmm_state] = _recall(context, window, hmm_state)
        add_arc(out, state, (phone, delayed if context.delay else olabel, cost + weight, number))


@helper
def _recall(context: ContextTables, window: int, hmm_state: int) -> int:
    """`_look_up`, remembered in a direct-mapped cache.

    The low bits of a one-to-one hash choose the entry, which holds the other bits and 1 + the answer. Being
    one word, it needs no lock.
    """
    mask, code = len(context.memo) - 1, mix(hmm_state << _PHONE_BITS * _MAX_CONTEXT_WIDTH | window)
    entry = context.memo[code & mask]
    if not entry or entry & ~mask != code & ~mask:
        entry = context.memo[code & mask] = code & ~mask | _look_up(context, window, hmm_state) + 1
    return (entry & mask) - 1


@helper
def _look_up(context: ContextTables, window: int, hmm_state: int) -> int:
    """The transition model's tuple for an HMM state of a window's central phone; 0 for no such state."""
    tuples, phone = context.tuples, window >> _PHONE_BITS * context.delay & _PHONE_MASK
    if context.pdf_classes[phone, hmm_state, 0] == NO_PDF:
        return 0
    forward_pdf = _descend(context, window, context.pdf_classes[phone, hmm_state, 0])
    loop_pdf = _descend(context, window, context.pdf_classes[phone, hmm_state, 1])
    wanted = (phone << 32 | hmm_state, forward_pdf << 32 | loop_pdf)
    low, high = 0, len(tuples) - 1
    while low < high:
        at = (low + high) >> 1
        if (tuples[at, 0], tuples[at, 1]) < wanted:
            low = at + 1
        else:
            high = at
    if (tuples[low, 0], tuples[low, 1]) != wanted:
        raise DataError("the tree and the transition model do not match; take both from one system")
    return low


@helper
def _descend(context: ContextTables, window: int, pdf_class: int) -> int:
    nodes, edges, node = context.nodes, context.edges, 0
    while nodes[node, 1] >= 0:
        key = nodes[node, 0]
        value = pdf_class if key < 0 else window >> _PHONE_BITS * (context.width - 1 - key) & _PHONE_MASK
        low, high, node = nodes[node, 2], nodes[node + 1, 2], nodes[node, 1]
        while low < high:
            at = (low + high) >> 1
            if edges[at, 0] == value:
                node = edges[at, 1]
            if edges[at, 0] < value:
                low = at + 1
            else:
                high = at
    return nodes[node, 3]


@helper
def _add_hmms(graph: Graph, hmms: HmmTables, hmm_size: int, out: Graph, ints: np.ndarray) -> int:
    """Place p is a state of `graph`, or HMM state h of its arc a if p = states + a * hmm_size + h.

    Arcs with the same tuples and the same next state share their inner places.
    """
    begin(graph, out, ints)
    num_places = len(graph.final)
    state = ints[_PLACE, 0] = ints[_TUPLE_LEFT, 0] = ZERO
    while state < num_keys(ints):
        place, left = ints[_PLACE, state], ints[_TUPLE_LEFT, state]  # 1 + the tuple, or 0 at the start
        if place < num_places:
            first, end, hmm_state, final = (
                graph.offsets[place],
                graph.offsets[place + 1],
                0,
                graph.final[place],
            )
        else:
            first, hmm_state = divmod(place - num_places, hmm_size)
            end, final = first + 1, np.inf
        add_state(out, state, hmms.exit_costs[left] + final)
        for index in range(first, end):
            _, olabel, weight, target = unpack(graph.arcs[index])
            if place >= num_places:
                olabel, weight = 0, 0.0
            row, inside = ints[_TUPLES, index * hmm_size + hmm_state], target
            for at in range(index * hmm_size, (index + 1) * hmm_size):
                inside = mix(inside) + ints[_TUPLES, at]
            for label in range(hmms.first_ids[row], hmms.first_ids[row + 1]):
                step = hmms.next_state[label]
                if step >= 0:
                    number = intern(ints, mix(mix(inside) + step) + row if step else target << 32 | row + 1)
                    ints[_PLACE, number] = num_places + index * hmm_size + step - 1 if step else target
                    ints[_TUPLE_LEFT, number] = row + 1
                    add_arc(
                        out,
                        state,
                        (label, olabel, hmms.exit_costs[left] + weight + hmms.costs[label], number),
                    )
        loop = hmms.self_loops[left]
        if loop:
            add_arc(out, state, (loop, 0, hmms.costs[loop], state))
        state += 1
    return state

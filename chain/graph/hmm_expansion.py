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
from chain.graph.acceptors import Graph, finish, helper, intern, kernel, mix, new_graph, unpack
from chain.graph.topology import NO_PDF
from chain.graph.transition_model import TransitionModel
from chain.graph.tree import Tree

_PHONE_BITS = 16  # a window is packed into one integer, its last phone lowest
_PHONE_MASK = (1 << _PHONE_BITS) - 1
_MAX_CONTEXT_WIDTH = 3


class ContextTables(NamedTuple):
    """What turns a window of phones into rows of `TransitionModel.tuples`."""

    width: int
    delay: int  # the number of phones of right context
    nodes: np.ndarray  # [nodes + 1, 4]: the key asked about, the default child, the first edge, the pdf
    edges: np.ndarray  # [edges, 2]: value and child, sorted by value within a node
    pdf_classes: np.ndarray  # [phones, HMM states, 2]: forward and self-loop
    tuples: np.ndarray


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
                f"the tree has {tree.num_pdfs} pdfs but the transition model has {transition_model.num_pdfs}; "
                "take both from one system"
            )
        self.context = _context_tables(tree, transition_model)
        self.hmms = _hmm_tables(transition_model, transition_scale)
        self._known = np.append(self.context.pdf_classes[:, 0, 0] != NO_PDF, False)

    def check_phones(self, phones: np.ndarray, source: str) -> None:
        known = self._known.take(phones, mode="clip")
        if not known.all():
            raise DataError(
                f"{source} has phone {phones[known.argmin()]}, which the transition model lacks; "
                "use the phones.txt that the model was made with"
            )

    def expand(self, phones: Graph, source: str) -> Graph:
        """Output labels go on the first transition of their phone. `source` names the graph in errors."""
        self.check_phones(phones.arcs["ilabel"], source)
        return expand(phones, self.context, self.hmms)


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
    return ContextTables(tree.context_width, delay, nodes, edges, pdf_classes, tuples)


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
def expand(phones: Graph, context: ContextTables, hmms: HmmTables) -> Graph:
    """`HmmExpander.expand`, for other kernels. The phones must have been checked."""
    graph, windows = _add_context(phones, context.width, context.delay)
    return _add_hmms(graph, _look_up(windows, context), hmms)


@helper
def _add_context(phones: Graph, width: int, delay: int) -> tuple[Graph, list[int]]:
    """A graph whose input labels are positions in a list of distinct packed windows, and that list."""
    arcs, states = new_graph()
    history_mask = (1 << _PHONE_BITS * (width - 1)) - 1
    windows, window_table = [0], [-1]
    places = [(0, 0, 0)]  # state of `phones` or -1 after its end, history, delayed output label
    keys, table = [0], [-1]
    while len(states) < len(places) and len(phones.final):
        state, history, word = places[len(states)]
        sources, final = [(state, history, word, 0.0)], 0.0 + phones.final[state] if state >= 0 else 0.0
        if state < 0 or (delay and len(states) == 0):
            sources.clear()
        if delay and len(states) == 0:  # nothing is emitted until the second phone is known
            for index in range(phones.offsets[0], phones.offsets[1]):
                phone, olabel, weight, target = unpack(phones.arcs[index])
                sources.append((target, phone, olabel, weight))
        elif delay and state >= 0:
            final = np.inf
        for state, history, word, cost in sources:
            end = phones.offsets[state + 1]
            for index in range(phones.offsets[state], end + (delay > 0 and phones.final[state] < np.inf)):
                if index < end:
                    phone, olabel, weight, target = unpack(phones.arcs[index])
                else:
                    phone, olabel, weight, target = 0, 0, 0.0 + phones.final[state], -1
                window = history << _PHONE_BITS | phone
                place = (target, window & history_mask, olabel * delay) if phone else (-1, 0, 0)
                number = intern(keys, table, mix(mix(place[0] << 32 | place[2]) + place[1]))
                if number == len(places):
                    places.append(place)
                label = intern(windows, window_table, window)
                arcs.append((label, word if delay else olabel, cost + weight, number))
        states.append((len(arcs), final))
    return finish(arcs, states), windows


@helper
def _look_up(windows: list[int], context: ContextTables) -> np.ndarray:
    """[windows, HMM states]: rows of the transition model's tuples. Window 0 is a placeholder."""
    tuples = context.tuples
    rows = np.empty((len(windows), context.pdf_classes.shape[1]), np.int64)
    for number in range(1, len(windows)):
        window = windows[number]
        phone = window >> _PHONE_BITS * context.delay & _PHONE_MASK
        for state in range(rows.shape[1]):
            if context.pdf_classes[phone, state, 0] == NO_PDF:
                break
            forward_pdf = _descend(
                context.nodes, context.edges, context.width, window, context.pdf_classes[phone, state, 0]
            )
            loop_pdf = _descend(
                context.nodes, context.edges, context.width, window, context.pdf_classes[phone, state, 1]
            )
            wanted, low, high = (phone, state, forward_pdf, loop_pdf), 0, len(tuples) - 1
            while low < high:
                at = (low + high) // 2
                if (tuples[at, 0], tuples[at, 1], tuples[at, 2], tuples[at, 3]) < wanted:
                    low = at + 1
                else:
                    high = at
            if (tuples[low, 0], tuples[low, 1], tuples[low, 2], tuples[low, 3]) != wanted:
                raise DataError("the tree and the transition model do not match; take both from one system")
            rows[number, state] = low
    return rows


@helper
def _descend(nodes: np.ndarray, edges: np.ndarray, width: int, window: int, pdf_class: int) -> int:
    node = 0
    while nodes[node, 1] >= 0:
        key = nodes[node, 0]
        value = pdf_class if key < 0 else window >> _PHONE_BITS * (width - 1 - key) & _PHONE_MASK
        low, high, node = nodes[node, 2], nodes[node + 1, 2], nodes[node, 1]
        while low < high:
            at = (low + high) // 2
            if edges[at, 0] == value:
                node = edges[at, 1]
            if edges[at, 0] < value:
                low = at + 1
            else:
                high = at
    return nodes[node, 3]


@helper
def _add_hmms(graph: Graph, rows: np.ndarray, hmms: HmmTables) -> Graph:
    """Place p is a state of `graph`, or HMM state h of its arc a if p = states + a * HMM states + h."""
    arcs, states = new_graph()
    num_states, hmm_size = len(graph.final), rows.shape[1]
    keys, table = [0], [-1]  # place << 32 | 1 + the tuple just left
    while len(states) < len(keys) and num_states:
        place, left = keys[len(states)] >> 32, keys[len(states)] & 0xFFFFFFFF
        if place < num_states:
            begin, end, hmm_state, final = (
                graph.offsets[place],
                graph.offsets[place + 1],
                0,
                graph.final[place],
            )
        else:
            begin, hmm_state = divmod(place - num_states, hmm_size)
            end, final = begin + 1, np.inf
        for index in range(begin, end):
            window, olabel, weight, target = unpack(graph.arcs[index])
            if place >= num_states:
                olabel, weight = 0, 0.0
            row = rows[window, hmm_state]
            for label in range(hmms.first_ids[row], hmms.first_ids[row + 1]):
                step = hmms.next_state[label]
                if step >= 0:
                    arrival = num_states + index * hmm_size + step - 1 if step else target
                    cost = hmms.exit_costs[left] + weight + hmms.costs[label]
                    arcs.append((label, olabel, cost, intern(keys, table, arrival << 32 | row + 1)))
        if hmms.self_loops[left]:
            arcs.append((hmms.self_loops[left], 0, hmms.costs[hmms.self_loops[left]], len(states)))
        states.append((len(arcs), hmms.exit_costs[left] + final))
    return finish(arcs, states)

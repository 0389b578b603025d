"""Weighted acceptors inside Numba: the few operations that numerators need, without the GIL.

A numerator is built for every chunk of the corpus and has a few hundred arcs at most, so a call into OpenFst
would cost more than the work. Weights are tropical costs, and label 0 is epsilon.

Each construction numbers states as it first meets them, and expands them in that order. Its result is
therefore in breadth-first order with start state 0, which for a graph whose arcs each take one frame is the
order of time that Kaldi requires. A graph that accepts nothing has no states.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from chain.graph.fst_batch import start_at_zero
from chain.io.fst import ARC, Fst

kernel = njit(cache=True, nogil=True)
helper = njit(cache=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)  # only other kernels call it

Arc = tuple[int, int, float, int]  # ilabel, olabel, weight, nextstate


class Graph(NamedTuple):
    """The arrays of an `Fst` that starts at state 0, with the exact types that the kernels are compiled for."""

    offsets: np.ndarray
    arcs: np.ndarray
    final: np.ndarray


def to_graph(fst: Fst) -> Graph:
    fst = start_at_zero(fst)
    return Graph(np.array(fst.offsets, np.int64), np.array(fst.arcs, ARC), np.array(fst.final, np.float32))


def to_fst(graph: Graph) -> Fst:
    return Fst(0 if len(graph.final) else -1, *graph)


def min_path_length(fst: Fst) -> int | None:
    """The fewest arcs from the start to a final state; None if there is no such path."""
    length = _min_path_length(to_graph(fst)) if fst.start >= 0 else -1
    return length if length >= 0 else None


@kernel
def _min_path_length(graph: Graph) -> int:
    depth = np.full(len(graph.final), -1)
    depth[0] = 0
    queue = [0]
    for state in queue:
        if graph.final[state] < np.inf:
            return depth[state]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            target = unpack(graph.arcs[index])[3]
            if depth[target] < 0:
                depth[target] = depth[state] + 1
                queue.append(target)
    return -1


@helper
def unpack(arc: np.void) -> Arc:
    """An arc record as 64-bit numbers, so that each helper is compiled for one set of types."""
    ilabel, olabel, nextstate = np.int64(arc["ilabel"]), np.int64(arc["olabel"]), np.int64(arc["nextstate"])
    return ilabel, olabel, np.float64(arc["weight"]), nextstate  # type: ignore[return-value]


@helper
def mix(value: int) -> int:
    """The SplitMix64 finaliser: a one-to-one map of 64-bit integers that looks random."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@helper
def _slot(keys: list[int], table: list[int], key: int) -> int:
    mask = len(table) - 1
    slot = mix(key) & mask
    while table[slot] >= 0 and keys[table[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@helper
def intern(keys: list[int], table: list[int], key: int) -> int:
    """The position of `key` in `keys`, to which it is added if new. `table`, its hash index, starts as [-1]."""
    if 2 * len(keys) >= len(table):
        for slot in range(len(table)):
            table[slot] = -1
        for _ in range(max(256, 4 * len(table)) - len(table)):
            table.append(-1)
        for position in range(len(keys)):
            table[_slot(keys, table, keys[position])] = position
    slot = _slot(keys, table, key)
    if table[slot] < 0:
        table[slot] = len(keys)
        keys.append(key)
    return table[slot]


@helper
def new_graph() -> tuple[list[Arc], list[tuple[int, float]]]:
    """Empty lists for `finish`: the arcs, and for each state the end of its arcs and its final cost."""
    arcs, states = [(0, 0, 0.0, 0)], [(0, 0.0)]
    arcs.pop()
    states.pop()
    return arcs, states


@helper
def _can_finish(arcs: list[Arc], states: list[tuple[int, float]]) -> np.ndarray:
    """1 for each state that has a path to a final state."""
    last_in, earlier_in = np.full(len(states), -1), np.full(len(arcs), -1)
    source, stack, live = np.full(len(arcs), -1), np.full(len(states), -1), np.full(len(states), 0)
    index = size = 0
    for state in range(len(states)):
        while index < states[state][0]:
            target = arcs[index][3]
            source[index], earlier_in[index], last_in[target] = state, last_in[target], index
            index += 1
        if states[state][1] < np.inf:
            live[state], stack[size] = 1, state
            size += 1
    while size:
        size -= 1
        index = last_in[stack[size]]
        while index >= 0:
            if not live[source[index]]:
                live[source[index]], stack[size] = 1, source[index]
                size += 1
            index = earlier_in[index]
    return live


@helper
def finish(arcs: list[Arc], states: list[tuple[int, float]]) -> Graph:
    """The graph that the lists of `new_graph` describe, less the states that cannot reach a final state."""
    number = _can_finish(arcs, states)
    num_states = num_arcs = 0
    for state in range(len(states)):
        num_states += number[state]
        number[state] = num_states - 1 if number[state] else -1
    for index in range(len(arcs)):
        num_arcs += number[arcs[index][3]] >= 0
    graph = Graph(np.full(num_states + 1, 0), np.empty(num_arcs, ARC), np.empty(num_states, np.float32))
    index = size = 0
    for state in range(len(states)):
        while index < states[state][0]:
            ilabel, olabel, weight, target = arcs[index]
            index += 1
            if number[target] >= 0:
                arc = graph.arcs[size]
                arc["ilabel"], arc["olabel"] = ilabel, olabel
                arc["weight"], arc["nextstate"] = weight, number[target]
                size += 1
        if number[state] >= 0:
            graph.offsets[number[state] + 1], graph.final[number[state]] = size, states[state][1]
    return graph


@helper
def lower_cost(members: list[tuple[int, float]], position: np.ndarray, state: int, cost: float) -> bool:
    """Put (state, cost) in `members`, or lower the state's cost there. True if it lowered one.

    position: int [states], where each state is in `members`; stale entries are recognised.
    """
    at = position[state]
    if not (0 <= at < len(members) and members[at][0] == state):
        position[state] = len(members)
        members.append((state, cost))
        return False
    if cost < members[at][1]:
        members[at] = (state, cost)
        return True
    return False


@helper
def follow_epsilons(graph: Graph, members: list[tuple[int, float]], position: np.ndarray) -> None:
    """Add to `members` every state that epsilons lead to, each at its least cost (Bellman-Ford)."""
    for _pass in range(len(graph.final)):
        lowered = False
        at = 0
        while at < len(members):
            state, cost = members[at]
            for index in range(graph.offsets[state], graph.offsets[state + 1]):
                label, _, weight, target = unpack(graph.arcs[index])
                if label == 0:
                    lowered |= lower_cost(members, position, target, cost + weight)
            at += 1
        if not lowered:
            return


@kernel
def remove_epsilons(graph: Graph) -> Graph:
    """The same acceptor without epsilons. As in OpenFst, only the cheapest of identical arcs is kept."""
    arcs, states = new_graph()
    position = np.full(len(graph.final), -1)
    keys, table = [0], [-1]
    while len(states) < len(keys) and len(graph.final):
        members = [(keys[len(states)], 0.0)]
        position[members[0][0]] = 0
        follow_epsilons(graph, members, position)
        first, final = len(arcs), np.inf
        for state, cost in members:
            final = min(final, cost + graph.final[state])
            for index in range(graph.offsets[state], graph.offsets[state + 1]):
                label, olabel, weight, target = unpack(graph.arcs[index])
                if label != 0:
                    _add_cheapest(arcs, first, (label, olabel, cost + weight, intern(keys, table, target)))
        states.append((len(arcs), final))
    return finish(arcs, states)


@helper
def _add_cheapest(arcs: list[Arc], first: int, arc: Arc) -> None:
    for index in range(first, len(arcs)):
        if arcs[index][0] == arc[0] and arcs[index][3] == arc[3]:
            if arc[2] < arcs[index][2]:
                arcs[index] = arc
            return
    arcs.append(arc)


@kernel
def intersect(left: Graph, right: Graph) -> Graph:
    """The paths that both accept, with their costs added. `right` is epsilon-free and sorted by label."""
    arcs, states = new_graph()
    keys, table = [0], [-1]  # left state << 32 | right state
    while len(states) < len(keys) and len(left.final):
        state, other = keys[len(states)] >> 32, keys[len(states)] & 0xFFFFFFFF
        end = right.offsets[other + 1]
        for index in range(left.offsets[state], left.offsets[state + 1]):
            label, _, weight, target = unpack(left.arcs[index])
            if label == 0:
                arcs.append((label, label, weight, intern(keys, table, target << 32 | other)))
            match, high = right.offsets[other], end
            while match < high:
                middle = (match + high) // 2
                if right.arcs[middle]["ilabel"] < label:
                    match = middle + 1
                else:
                    high = middle
            while match < end and right.arcs[match]["ilabel"] == label:
                found = right.arcs[match]
                number = intern(keys, table, target << 32 | found["nextstate"])
                arcs.append((label, label, weight + found["weight"], number))
                match += 1
        states.append((len(arcs), 0.0 + left.final[state] + right.final[other]))
    return finish(arcs, states)

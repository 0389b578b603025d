"""Operations (see `chain.fst.builder`) on acceptors with tropical weights. Label 0 is epsilon."""

import numpy as np

from chain.fst.builder import (
    KEYS,
    SCRATCH,
    ZERO,
    Graph,
    Workspace,
    add_arc,
    add_state,
    begin,
    helper,
    intern,
    kernel,
    num_keys,
    to_graph,
    trim,
    unpack,
)
from chain.io.fst import Fst

# A set of states, each with a cost, is held in these rows of a workspace.
MEMBERS, _POSITION = SCRATCH, SCRATCH + 1
MEMBER_COSTS = 0


def min_path_length(fst: Fst) -> int | None:
    """The fewest arcs from the start to a final state; None if there is no such path."""
    depth, queue = np.full((2, fst.num_states), -1)
    length = _min_path_length(to_graph(fst), depth, queue) if fst.num_states else -1
    return length if length >= 0 else None


@kernel
def _min_path_length(graph: Graph, depth: np.ndarray, queue: np.ndarray) -> int:
    depth[0] = queue[0] = done = 0
    size = 1
    while done < size:
        state = queue[done]
        if graph.final[state] < np.inf:
            return depth[state]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            target = graph.arcs[index]["nextstate"]
            if depth[target] < 0:
                depth[target], queue[size] = depth[state] + 1, target
                size += 1
        done += 1
    return -1


@helper
def add_member(work: Workspace, size: int, state: int, cost: float) -> tuple[int, bool]:
    """Add a state to the set of `size` members, or lower its cost: the new size, and whether it lowered."""
    ints, costs = work
    at = ints[_POSITION, state]
    if not (0 <= at < size and ints[MEMBERS, at] == state):
        ints[_POSITION, state], ints[MEMBERS, size], costs[MEMBER_COSTS, size] = size, state, cost
        return size + 1, False
    is_lower = cost < costs[MEMBER_COSTS, at]
    if is_lower:
        costs[MEMBER_COSTS, at] = cost
    return size, is_lower


@helper
def follow_epsilons(graph: Graph, work: Workspace, size: int) -> int:
    """Add each state that epsilons lead to, at its least cost (Bellman-Ford). Returns the set's size."""
    for _pass in range(len(graph.final)):
        at, changed = 0, False
        while at < size:
            state, cost = work.ints[MEMBERS, at], work.costs[MEMBER_COSTS, at]
            for index in range(graph.offsets[state], graph.offsets[state + 1]):
                label, _, weight, target = unpack(graph.arcs[index])
                if label == 0:
                    size, lowered = add_member(work, size, target, cost + weight)
                    changed |= lowered
            at += 1
        if not changed:
            break
    return size


@kernel
def remove_epsilons(graph: Graph, out: Graph, work: Workspace) -> int:
    """As in OpenFst, only the cheapest of arcs with the same input label and next state is kept."""
    begin(graph, out, work.ints)
    state = ZERO
    while state < num_keys(work.ints):
        size = follow_epsilons(graph, work, add_member(work, ZERO, work.ints[KEYS, state], 0.0)[0])
        add_state(out, state, np.inf)
        for at in range(size):
            member, cost = work.ints[MEMBERS, at], work.costs[MEMBER_COSTS, at]
            out.final[state] = min(out.final[state], cost + graph.final[member])
            for index in range(graph.offsets[member], graph.offsets[member + 1]):
                label, olabel, weight, target = unpack(graph.arcs[index])
                if label != 0:
                    _add_cheapest(out, state, (label, olabel, cost + weight, intern(work.ints, target)))
        state += 1
    return trim(out, state, work.ints)


@helper
def _add_cheapest(out: Graph, state: int, arc: tuple[int, int, float, int]) -> None:
    for index in range(out.offsets[state], out.offsets[state + 1]):
        other = out.arcs[index]
        if other["ilabel"] == arc[0] and other["nextstate"] == arc[3]:
            other["weight"] = min(other["weight"], arc[2])
            return
    add_arc(out, state, arc)


@kernel
def intersect(left: Graph, right: Graph, out: Graph, work: Workspace) -> int:
    """The paths that both accept, with their costs added. `right` is epsilon-free and sorted by label."""
    ints = work.ints
    begin(left, out, ints)  # a key is left state << 32 | right state
    state = ZERO
    while state < num_keys(ints):
        own, other = ints[KEYS, state] >> 32, ints[KEYS, state] & 0xFFFFFFFF
        add_state(out, state, 0.0 + left.final[own] + right.final[other])
        end = right.offsets[other + 1]
        for index in range(left.offsets[own], left.offsets[own + 1]):
            label, _, weight, target = unpack(left.arcs[index])
            if label == 0:
                add_arc(out, state, (label, label, weight, intern(ints, target << 32 | other)))
            match, high = right.offsets[other], end
            while match < high:
                middle = (match + high) >> 1
                if right.arcs[middle]["ilabel"] < label:
                    match = middle + 1
                else:
                    high = middle
            while match < end and right.arcs[match]["ilabel"] == label:
                _, _, cost, partner = unpack(right.arcs[match])
                add_arc(out, state, (label, label, weight + cost, intern(ints, target << 32 | partner)))
                match += 1
        state += 1
    return trim(out, state, ints)

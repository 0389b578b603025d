"""Determinization and minimization of numerators, as operations of `chain.fst.builder`.

After determinization each label sequence has one path, with the least cost that it had before. That is what
keeps the numerator from counting a sequence twice. Minimization then only saves space.

Both algorithms give a state a signature, which is a set: of (state, residual cost) in the first, and of
(label, cost, class of the next state) in the second. A set is identified by the sum of 64-bit hashes of its
elements. The sum needs no sorting, and in a graph of 1,000 states two sets collide with probability 3e-14.
"""

import numpy as np

from chain.fst.acceptors import MEMBER_COSTS, MEMBERS, add_member, follow_epsilons
from chain.fst.builder import (
    KEYS,
    SCRATCH,
    ZERO,
    Full,
    Graph,
    Workspace,
    add_arc,
    add_state,
    begin,
    helper,
    intern,
    kernel,
    mix,
    num_keys,
    unpack,
)

MAX_STATES = 200_000  # Kaldi's limit: a chunk that needs more is given up
_STEPS_PER_UNIT = 2.0**14  # costs are equal if they round to the same step; Kaldi's are 16 times coarser
_NO_LABEL = 2**31

# Subset i has the states and residual costs from _BOUNDS[i] up to _BOUNDS[i + 1] of these workspace rows.
_POOL, _BOUNDS, _POOL_COSTS = SCRATCH + 2, SCRATCH + 3, MEMBER_COSTS + 1


@helper
def _hash(number: int, cost: float) -> int:
    return mix(mix(number) + int(np.floor(cost * _STEPS_PER_UNIT + 0.5)))


@kernel
def determinize(graph: Graph, out: Graph, work: Workspace) -> int:
    """An epsilon-free, deterministic equivalent, with arcs sorted by label; empty past `MAX_STATES`.

    Every state of `graph` must lie on a path, and its only cycles must be self-loops of cost 0.
    """
    ints, costs = work
    begin(graph, out, ints)
    state = ints[_BOUNDS, 0] = ZERO
    if len(graph.final):
        _store(work, state, follow_epsilons(graph, work, add_member(work, state, state, 0.0)[0]), 0.0)
    while state < num_keys(ints):
        if state == MAX_STATES:
            return 0
        final = np.inf
        for at in range(ints[_BOUNDS, state], ints[_BOUNDS, state + 1]):
            final = min(final, costs[_POOL_COSTS, at] + graph.final[ints[_POOL, at]])
        add_state(out, state, final)
        label = ZERO
        while True:
            label, size = _step(graph, work, state, label)
            if not size:
                break
            weight, signature, num_known = np.inf, 0, num_keys(ints)
            for at in range(size):
                weight = min(weight, costs[MEMBER_COSTS, at])
            for at in range(size):
                signature += _hash(ints[MEMBERS, at], costs[MEMBER_COSTS, at] - weight)
            target = intern(ints, np.int64(signature))
            if target == num_known:
                _store(work, target, size, weight)
            add_arc(out, state, (label, label, weight, target))
        state += 1
    return state


@helper
def _store(work: Workspace, subset: int, size: int, weight: float) -> None:
    """Make the set of members, with `weight` taken from their costs, the next subset."""
    ints, costs = work
    first = ints[_BOUNDS, subset]
    if first + size > ints.shape[1]:
        raise Full
    for at in range(size):
        ints[_POOL, first + at], costs[_POOL_COSTS, first + at] = (
            ints[MEMBERS, at],
            costs[MEMBER_COSTS, at] - weight,
        )
    ints[_BOUNDS, subset + 1] = first + size


@helper
def _step(graph: Graph, work: Workspace, subset: int, previous: int) -> tuple[int, int]:
    """Follow the least label above `previous` out of a subset: that label, and how many states it reaches."""
    least, size = _NO_LABEL, ZERO
    for at in range(work.ints[_BOUNDS, subset], work.ints[_BOUNDS, subset + 1]):
        state, cost = work.ints[_POOL, at], work.costs[_POOL_COSTS, at]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            if previous < label < least:
                least, size = label, ZERO
            if label == least:
                size = add_member(work, size, target, cost + weight)[0]
    return least, follow_epsilons(graph, work, size)


@kernel
def costs_to_end(graph: Graph, costs: np.ndarray, order: np.ndarray, waiting: np.ndarray) -> int:
    """Fill `order` with the states in topological order, self-loops aside, and `costs` with their least costs
    of finishing. All arrays are [states].

    Returns how many are in order, which is not all if there is another cycle or an unreachable state.
    """
    for state in range(len(graph.final)):
        waiting[state] = order[state] = 0
    for state in range(len(graph.final)):
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            waiting[graph.arcs[index]["nextstate"]] += graph.arcs[index]["nextstate"] != state
    done, size = 0, 1 if len(graph.final) and not waiting[0] else 0
    while done < size:
        for index in range(graph.offsets[order[done]], graph.offsets[order[done] + 1]):
            target = graph.arcs[index]["nextstate"]
            waiting[target] -= 1
            if waiting[target] == 0:
                order[size] = target
                size += 1
        done += 1
    for at in range(size):
        state = order[size - 1 - at]
        costs[state] = graph.final[state]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            _, _, weight, target = unpack(graph.arcs[index])
            if target != state:
                costs[state] = min(costs[state], weight + costs[target])
    return size


@helper
def _signature(graph: Graph, state: int, costs: np.ndarray, kept: np.ndarray) -> int:
    signature = _hash(ZERO, min(graph.final[state] - costs[state], 1e9))
    for index in range(graph.offsets[state], graph.offsets[state + 1]):
        label, _, weight, target = unpack(graph.arcs[index])
        signature += _hash(label << 32 | kept[target] + 1, weight + costs[target] - costs[state])
    return signature


@kernel
def minimize(graph: Graph, out: Graph, work: Workspace) -> int:
    """Push the costs of a result of `determinize` forward, and merge the states that have the same future."""
    ints, costs = work.ints, work.costs[0]
    order, kept, first_of_class = ints[SCRATCH], ints[SCRATCH + 1], ints[SCRATCH + 2]
    begin(graph, out, ints)
    size = costs_to_end(graph, costs, order, kept)
    costs[0] = 0.0  # the total goes on the first arcs
    for at in range(size):
        state, num_known = order[size - 1 - at], num_keys(ints)
        kept[state] = -1  # which a self-loop sees; then the state that stands for its class
        number = intern(ints, _signature(graph, state, costs, kept))
        if number == num_known:
            first_of_class[number] = kept[state] = state
            # A state that has, in place of a self-loop, an arc to this one is also of its class.
            first_of_class[intern(ints, _signature(graph, state, costs, kept))] = state
        kept[state] = first_of_class[number]

    begin(graph, out, ints)
    state = ZERO
    while state < num_keys(ints):
        old = ints[KEYS, state]
        add_state(out, state, graph.final[old] - costs[old])
        for index in range(graph.offsets[old], graph.offsets[old + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            add_arc(
                out, state, (label, label, weight + costs[target] - costs[old], intern(ints, kept[target]))
            )
        state += 1
    return state

"""Determinization and minimization of numerators, in the tropical semiring.

After determinization each label sequence has one path, with the least cost that it had before. That is what
keeps the numerator from counting a sequence twice. Minimization then only saves space.

Both algorithms give a state a signature, which is a set: of (state, residual cost) in the first, and of
(label, cost, class of the next state) in the second. A set is identified by the sum of 64-bit hashes of its
elements. The sum needs no sorting, and in a graph of 1,000 states two sets collide with probability 3e-14.
"""

import numpy as np

from chain.graph.acceptors import (
    Graph,
    finish,
    follow_epsilons,
    helper,
    intern,
    kernel,
    lower_cost,
    mix,
    new_graph,
    unpack,
)

MAX_STATES = 200_000  # Kaldi's limit: a chunk that needs more is given up
_STEPS_PER_UNIT = (
    2.0**14
)  # costs are equal if they round to the same step; Kaldi's steps are 16 times coarser
_NO_LABEL = 2**31


@helper
def _hash(number: int, cost: float) -> int:
    return mix(mix(number) + int(np.floor(cost * _STEPS_PER_UNIT + 0.5)))


@kernel
def determinize(graph: Graph) -> Graph:
    """An epsilon-free, deterministic equivalent, with arcs sorted by label; empty past `MAX_STATES`.

    The only cycles that `graph` may have are self-loops of cost 0.
    """
    arcs, states = new_graph()
    if not len(graph.final):
        return graph
    position = np.full(len(graph.final), 0)
    members = [(0, 0.0)]
    follow_epsilons(graph, members, position)
    pool, bounds = members.copy(), [0, len(members)]  # subset i is pool[bounds[i] : bounds[i + 1]]
    keys, table = [0], [-1]
    while len(states) < len(keys):
        if len(keys) > MAX_STATES:
            return finish(*new_graph())
        begin, end = bounds[len(states)], bounds[len(states) + 1]
        label = 0
        while True:
            label = _step(graph, pool, begin, end, label, members, position)
            if label == _NO_LABEL:
                break
            follow_epsilons(graph, members, position)
            weight, signature = np.inf, 0
            for _, cost in members:
                weight = min(weight, cost)
            for state, cost in members:
                signature += _hash(state, cost - weight)
            target = intern(keys, table, signature)
            if target == len(bounds) - 1:
                for state, cost in members:
                    pool.append((state, cost - weight))
                bounds.append(len(pool))
            arcs.append((label, label, weight, target))
        final = np.inf
        for at in range(begin, end):
            final = min(final, pool[at][1] + graph.final[pool[at][0]])
        states.append((len(arcs), final))
    return finish(arcs, states)


@helper
def _step(
    graph: Graph,
    pool: list[tuple[int, float]],
    begin: int,
    end: int,
    previous: int,
    members: list[tuple[int, float]],
    position: np.ndarray,
) -> int:
    """The least label above `previous` that leaves the subset `pool[begin:end]`. `members` gets its targets."""
    least = _NO_LABEL
    for at in range(begin, end):
        state, cost = pool[at]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            if previous < label < least:
                least = label
                members.clear()
            if label == least:
                lower_cost(members, position, target, cost + weight)
    return least


@kernel
def costs_to_end(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Each state's least cost of finishing, and the states in topological order, self-loops aside.

    The order is short of some states if the graph has any other cycle, or a state that cannot be reached.
    """
    num_states = len(graph.final)
    waiting, order = np.full(num_states, 0), np.full(num_states, 0)
    for state in range(num_states):
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            target = unpack(graph.arcs[index])[3]
            waiting[target] += target != state
    done, size = 0, 1 if num_states and not waiting[0] else 0
    while done < size:
        for index in range(graph.offsets[order[done]], graph.offsets[order[done] + 1]):
            target = unpack(graph.arcs[index])[3]
            waiting[target] -= 1
            if waiting[target] == 0:
                order[size] = target
                size += 1
        done += 1
    costs = np.empty(num_states, np.float64)
    for at in range(size - 1, -1, -1):
        state = order[at]
        costs[state] = graph.final[state]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            _, _, weight, target = unpack(graph.arcs[index])
            if target != state:
                costs[state] = min(costs[state], weight + costs[target])
    return costs, order[:size]


@kernel
def minimize(graph: Graph) -> Graph:
    """Merge the states of a result of `determinize` that have the same future, once costs are pushed forward."""
    if not len(graph.final):
        return graph
    costs, order = costs_to_end(graph)
    costs[0] = 0.0  # the total goes on the first arcs
    kept = np.full(len(order), -1)  # for each state, the one that stands for its class
    first_of_class = np.full(len(order), -1)
    keys, table = [0], [-1]
    for at in range(len(order) - 1, -1, -1):
        state = order[at]
        signature = (
            _hash(np.int64(0), graph.final[state] - costs[state]) if graph.final[state] < np.inf else 0
        )
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            signature += _hash(label << 32 | kept[target] + 1, weight + costs[target] - costs[state])
        number = intern(keys, table, signature) - 1
        if first_of_class[number] < 0:
            first_of_class[number] = state
        kept[state] = first_of_class[number]

    arcs, states = new_graph()
    keys, table = [kept[0]], [-1]
    while len(states) < len(keys):
        state = keys[len(states)]
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            arcs.append(
                (label, label, weight + costs[target] - costs[state], intern(keys, table, kept[target]))
            )
        states.append((len(arcs), graph.final[state] - costs[state]))
    return finish(arcs, states)

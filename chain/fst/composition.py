"""The kernels of composition. A state of the result is a key, and states are expanded as they are met."""

import numpy as np

from chain.fst.builder import Graph, add_arc, add_state, helper, kernel, unpack
from chain.fst.key_table import KeyTable, number_of

_LOW = 2**31 - 1


@helper
def _first_with(graph: Graph, low: int, high: int, olabel: int) -> int:
    """The first of the sorted arcs from `low` to `high` whose output label is not below `olabel`."""
    while low < high:
        middle = (low + high) >> 1
        if graph.arcs[middle]["olabel"] < olabel:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def compose(left: Graph, right: Graph, start: int, out: Graph, table: KeyTable) -> int:
    """`left` is sorted by output label. A key is left state << 32 | has moved << 31 | right state.

    Between two matches, `left` takes all its epsilons before `right` takes any, so that each pair of paths
    gives one path. "Has moved" says that `right` has begun.
    """
    state = number_of(table, start)
    while state < table.sizes[0]:
        key = table.keys[state]
        first, has_moved, second = key >> 32, key >> 31 & 1, key & _LOW
        add_state(out, state, np.float64(left.final[first]) + right.final[second])
        begin, end = left.offsets[first], left.offsets[first + 1]
        labelled = _first_with(left, begin, end, np.int64(1))
        if not has_moved:
            for index in range(begin, labelled):
                ilabel, olabel, weight, target = unpack(left.arcs[index])
                add_arc(out, state, (ilabel, olabel, weight, number_of(table, target << 32 | second)))
        if labelled < end or left.final[first] < np.inf:
            for index in range(right.offsets[second], right.offsets[second + 1]):
                label, olabel, cost, onward = unpack(right.arcs[index])
                if label == 0:
                    target = number_of(table, first << 32 | (labelled > begin) << 31 | onward)
                    add_arc(out, state, (label, olabel, cost, target))
                    continue
                match = _first_with(left, labelled, end, label)
                while match < end and left.arcs[match]["olabel"] == label:
                    ilabel, _, weight, target = unpack(left.arcs[match])
                    add_arc(
                        out, state, (ilabel, olabel, weight + cost, number_of(table, target << 32 | onward))
                    )
                    match += 1
        state += 1
    return state


@kernel
def pair_labels(
    graph: Graph, start: int, num_passed: int, out: Graph, table: KeyTable, pairs: KeyTable
) -> int:
    """Replace each input label by its pair with the one before, which is 0 at the start.

    Labels below `num_passed` stay, and count as nothing. A pair's label is `num_passed` plus the number of
    previous << 32 | label in `pairs`. A key is previous << 32 | state.
    """
    state = number_of(table, start)
    while state < table.sizes[0]:
        previous, old = table.keys[state] >> 32, table.keys[state] & _LOW
        add_state(out, state, np.float64(graph.final[old]))
        for index in range(graph.offsets[old], graph.offsets[old + 1]):
            label, olabel, weight, target = unpack(graph.arcs[index])
            if label < num_passed:
                target |= previous << 32
            else:
                label, target = num_passed + number_of(pairs, previous << 32 | label), label << 32 | target
            add_arc(out, state, (label, olabel, weight, number_of(table, target)))
        state += 1
    return state

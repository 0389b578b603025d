"""The kernels that walk a graph backwards: which states lead to an end, and which have the same future.

States start in one class. A state's signature is its class, its final cost and the set of its arcs, with
classes for their destinations. Each round splits the classes by signature, and looks only at states with an
arc to one that changed its class in the round before. The rest of a class keep its number, and a state that
is alone is done, so most are looked at a few times. A set is known by the sum of its elements' hashes.
"""

import numpy as np

from chain.fst.builder import Graph, helper, kernel, mix, unpack


@kernel
def list_sources(graph: Graph, firsts: np.ndarray, sources: np.ndarray) -> None:
    """The arcs into state s come from `sources[firsts[s] : firsts[s + 1]]`. firsts: zeros [states + 2]."""
    for index in range(len(graph.arcs)):
        firsts[graph.arcs[index]["nextstate"] + 2] += 1
    for state in range(len(graph.final)):
        firsts[state + 2] += firsts[state + 1]
    for state in range(len(graph.final)):
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            after = graph.arcs[index]["nextstate"] + 1
            sources[firsts[after]] = state
            firsts[after] += 1


@kernel
def spread(firsts: np.ndarray, neighbours: np.ndarray, seen: np.ndarray, stack: np.ndarray) -> None:
    """Mark in `seen` every state that can be reached from one that is marked."""
    size = 0
    for state in range(len(seen)):
        stack[size] = state
        size += seen[state]
    while size:
        size -= 1
        state = stack[size]
        for index in range(firsts[state], firsts[state + 1]):
            if not seen[neighbours[index]]:
                seen[neighbours[index]], stack[size] = True, neighbours[index]
                size += 1


@helper
def _cleared(slots: np.ndarray, count: int) -> int:
    """Empty enough of a hash table for `count` keys, and return the mask of that part."""
    size = 2
    while size < 2 * count:
        size *= 2
    for slot in range(size):
        slots[slot] = 0
    return size - 1


@helper
def _slot(slots: np.ndarray, mask: int, key: int) -> int:
    """Where `key`, which is odd, is or belongs."""
    slot = key >> 1 & mask
    while slots[slot] and slots[slot] != key:
        slot = (slot + 1) & mask
    return slot


@helper
def _signature(graph: Graph, state: int, classes: np.ndarray, seen: np.ndarray, repeated: np.ndarray) -> int:
    """Also marks in `repeated` the state's arcs that repeat an earlier one."""
    begin, end = graph.offsets[state], graph.offsets[state + 1]
    signature = mix((np.int64(classes[state]) << 32) + np.float32(graph.final[state]).view(np.int32))
    mask = _cleared(seen, end - begin)
    for index in range(begin, end):
        ilabel, olabel, weight, target = unpack(graph.arcs[index])
        key = (
            mix(
                mix(ilabel << 32 | olabel)
                + (np.int64(classes[target]) << 32)
                + np.float32(weight).view(np.int32)
            )
            | 1
        )
        slot = _slot(seen, mask, key)
        repeated[index] = seen[slot] != 0
        if not seen[slot]:
            seen[slot] = key
            signature += key >> 1
    return mix(signature) | 1


@kernel
def refine(
    graph: Graph,
    firsts: np.ndarray,
    sources: np.ndarray,
    rows: np.ndarray,
    tables: np.ndarray,
    repeated: np.ndarray,
) -> None:
    """Put each state's class in rows[0], and mark in `repeated` [arcs] all but one of a state's equal arcs.

    rows: int32 zeros [7, states]. tables: int64 [3, four times the states or the most arcs of one].
    """
    classes, sizes, num_resting, waiting = rows[0], rows[1], rows[2], rows[3]
    changed, new_classes, is_waiting = rows[4], rows[5], rows[6]
    signatures, class_of, seen = tables[0], tables[1], tables[2]
    num_classes = 1
    num_changed = sizes[0] = len(classes)
    while num_changed:
        count = 0
        if 16 * num_changed > len(classes):  # a sweep in order is quicker than following so many arcs back
            for state in range(len(classes)):
                if sizes[classes[state]] > 1:
                    waiting[count], num_resting[classes[state]] = state, 0
                    count += 1
        else:
            for at in range(num_changed):
                for index in range(firsts[changed[at]], firsts[changed[at] + 1]):
                    source = sources[index]
                    if not is_waiting[source] and sizes[classes[source]] > 1:
                        is_waiting[source], waiting[count] = 1, source
                        num_resting[classes[source]] -= 1
                        count += 1
        mask, num_changed = _cleared(signatures, count), 0
        for at in range(count):
            state = waiting[at]
            signature = _signature(graph, np.int64(state), classes, seen, repeated)
            slot = _slot(signatures, mask, signature)
            if not signatures[slot]:
                signatures[slot], class_of[slot] = signature, classes[state]
                if num_resting[classes[state]]:
                    class_of[slot] = num_classes
                    num_classes += 1
            num_resting[class_of[slot]] += 1
            is_waiting[state] = 0
            if class_of[slot] != classes[state]:
                changed[num_changed], new_classes[num_changed] = state, class_of[slot]
                num_changed += 1
        for at in range(num_changed):
            sizes[classes[changed[at]]] -= 1
            sizes[new_classes[at]] += 1
            classes[changed[at]] = new_classes[at]
    for state in range(len(classes)):  # those that were alone early have marks from coarser classes
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            if repeated[index] or len(classes) == 1:
                _signature(graph, np.int64(state), classes, seen, repeated)
                break

"""The kernel that determinizes transducers (Mohri, 1997).

A state of the result is a subset: states of the input, each with the cost and the output that are still owed
on the way to it. An arc pays the members' summed (or best) probability, and a label if all of them owe it
first. A subset that could pay another label at once has only an epsilon arc that does so. As in
`chain.fst.determinize`, a subset is known by the sum of its members' hashes, so nothing is sorted: among ten
million subsets, two collide with probability 3e-6.

An owed output is a number: 0 for none, the label itself for one label, and for more, -1 less the number of
first label << 32 | the rest in a table.
"""

from typing import NamedTuple

import numpy as np

from chain.fst.builder import ZERO, Full, Graph, add_arc, add_state, helper, kernel, mix, unpack
from chain.fst.key_table import KeyTable, new_table, number_of

_MEMBER = np.dtype([("state", "<i4"), ("owed", "<i4"), ("cost", "<f4")])
_MOVE = np.dtype([("state", "<i4"), ("owed", "<i4"), ("cost", "<f8"), ("earlier", "<i8")])
_MAX_OWED = 1000
_STEPS_PER_UNIT = 1024  # owed costs are equal if they round to the same step


class Failed(Exception):
    """The graph has no deterministic form."""


class Subsets(NamedTuple):
    """Subset i has `members[bounds[i] : bounds[i + 1]]`. The rest is scratch space.

    moves: the arcs out of one subset, in a linked list for each label. last_move: by label, where its list
    starts, plus 1. place: by state, where it may be in `members`.
    """

    table: KeyTable
    bounds: np.ndarray
    members: np.ndarray
    outputs: KeyTable
    stack: np.ndarray
    moves: np.ndarray
    last_move: np.ndarray
    labels: np.ndarray
    place: np.ndarray
    add_paths: bool


def new_subsets(graph: Graph, capacity: int, add_paths: bool) -> Subsets:
    num_labels = int(graph.arcs["ilabel"].max(initial=0)) + 1
    return Subsets(
        new_table(capacity),
        np.zeros(capacity + 1, np.int64),
        np.empty(capacity, _MEMBER),
        new_table(capacity),
        np.empty(_MAX_OWED, np.int64),
        np.empty(len(graph.arcs) + 1, _MOVE),
        np.zeros(num_labels, np.int32),
        np.empty(len(graph.arcs), np.int32),
        np.zeros(len(graph.final) + 1, np.int32),
        add_paths,
    )


@helper
def _plus(add_paths: bool, first: float, second: float) -> float:
    least = min(first, second)
    return (
        least
        if not add_paths or max(first, second) == np.inf
        else least - np.log1p(np.exp(-abs(first - second)))
    )


@helper
def _split(outputs: KeyTable, owed: int) -> tuple[int, int]:
    """The first label of an output, and the rest."""
    if owed >= 0:
        return owed, ZERO
    key = outputs.keys[-1 - owed]
    return key >> 32, key << 32 >> 32


@helper
def _append(outputs: KeyTable, stack: np.ndarray, owed: int, label: int) -> int:
    size = 0
    while owed:
        if size == _MAX_OWED:
            raise Failed
        stack[size], owed = _split(outputs, owed)
        size += 1
    for at in range(size):
        label = -1 - number_of(outputs, stack[size - 1 - at] << 32 | label & 0xFFFFFFFF)
    return label


@helper
def _add_arc_for(work: Subsets, last: int, out: Graph, state: int, label: int) -> None:
    """Add the arc that stands for the list of moves that ends at `last`."""
    members, num_known = work.members, work.table.sizes[0]
    begin = end = work.bounds[num_known]
    total, paid = np.inf, _split(work.outputs, np.int64(work.moves[last]["owed"]))[0]
    while last >= 0:
        move = work.moves[last]
        total, at = _plus(work.add_paths, total, move["cost"]), work.place[move["state"]]
        if _split(work.outputs, np.int64(move["owed"]))[0] != paid:
            paid = ZERO
        if begin <= at < end and members[at]["state"] == move["state"]:
            if members[at]["owed"] != move["owed"]:
                raise Failed
            members[at]["cost"] = _plus(work.add_paths, np.float64(members[at]["cost"]), move["cost"])
        elif end == len(members):
            raise Full
        else:
            members[end]["state"], members[end]["owed"] = move["state"], move["owed"]
            members[end]["cost"], work.place[move["state"]] = move["cost"], end
            end += 1
        last = move["earlier"]
    signature = 0
    for at in range(begin, end):
        member = members[at]
        member["cost"] = member["cost"] - total if end - begin > 1 else 0.0
        if paid:
            member["owed"] = _split(work.outputs, np.int64(member["owed"]))[1]
        steps = np.int64(np.floor(member["cost"] * _STEPS_PER_UNIT + 0.5))
        signature += mix(mix((np.int64(member["owed"]) << 32) + member["state"]) + steps)
    target = number_of(work.table, np.int64(signature))
    if target == num_known:
        work.bounds[target + 1] = end
    add_arc(out, state, (label, paid, total, target))


@helper
def _set_move(moves: np.ndarray, at: int, move: tuple[int, int, float, int]) -> None:
    moves[at]["state"], moves[at]["owed"], moves[at]["cost"], moves[at]["earlier"] = move


@kernel
def determinize(graph: Graph, start: int, max_states: int, out: Graph, work: Subsets) -> int:
    """Epsilon counts as a label. `graph` is trimmed, and has an extra last state that is only final."""
    members, moves, state, the_end = work.members, work.moves, ZERO, len(graph.final) - 1
    members[0]["state"], members[0]["owed"], members[0]["cost"] = start, 0, 0.0
    work.bounds[number_of(work.table, mix(mix(start))) + 1] = 1
    while state < work.table.sizes[0]:
        if state == max_states:
            raise Failed
        begin, end = work.bounds[state], work.bounds[state + 1]
        final, final_output, common = np.inf, ZERO, _split(work.outputs, np.int64(members[begin]["owed"]))[0]
        for at in range(begin, end):
            owed, cost = (
                np.int64(members[at]["owed"]),
                members[at]["cost"] + graph.final[members[at]["state"]],
            )
            if _split(work.outputs, owed)[0] != common:
                common = ZERO
            if cost < np.inf:
                if final < np.inf and owed != final_output:
                    raise Failed
                final, final_output = _plus(work.add_paths, final, np.float64(cost)), owed
        add_state(out, state, np.inf if common or final_output else final)
        if final_output and not common:
            _set_move(moves, ZERO, (the_end, final_output, final, ZERO - 1))
            _add_arc_for(work, ZERO, out, state, ZERO)
        num_moves = num_labels = ZERO
        for at in range(end - 1, begin - 1, -1):  # backwards, so that the lists keep the order of the arcs
            old, owed = np.int64(members[at]["state"]), np.int64(members[at]["owed"])
            if common:
                _set_move(moves, num_moves, (old, owed, np.float64(members[at]["cost"]), num_moves - 1))
                num_moves += 1
                continue
            for index in range(graph.offsets[old + 1] - 1, graph.offsets[old] - 1, -1):
                label, olabel, weight, target = unpack(graph.arcs[index])
                earlier = np.int64(work.last_move[label]) - 1
                if earlier < 0:
                    work.labels[num_labels] = label
                    num_labels += 1
                longer = _append(work.outputs, work.stack, owed, olabel) if olabel else owed
                _set_move(moves, num_moves, (target, longer, members[at]["cost"] + weight, earlier))
                num_moves += 1
                work.last_move[label] = num_moves
        if common:
            _add_arc_for(work, num_moves - 1, out, state, ZERO)
        for at in range(num_labels):
            label = np.int64(work.labels[num_labels - 1 - at])
            _add_arc_for(work, np.int64(work.last_move[label]) - 1, out, state, label)
            work.last_move[label] = 0
        state += 1
    return state

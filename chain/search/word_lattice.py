"""Determinization: from a search's lattice to Kaldi's, which has each word sequence once, with its best path.

A new state is a set of entries, one for each old state that the words so far can end in. An entry carries
what its best path holds beyond what the new arcs have already said: a graph cost, an acoustic cost and a
string of transition-ids. To expand a state, follow links without words from its entries, and group the links
with a word by that word. Each group makes an arc, which takes the group's least cost and its strings' common
prefix, to the set of what remains. Sets are told apart by a 64-bit hash, with costs rounded to `QUANTUM`.

The lowest old state of a set rises along every arc. Expanding sets in that order finds each one's best cost
from the start before it is expanded, so a link is followed only if the best path through it is within the
beam.
"""

import heapq
from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.io.lattice import CompactLattice
from chain.search.lattice import Lattice
from cudamatrix.jit import jit

QUANTUM = 1 / 1024
_WORK_PER_LINK, _SPARE_WORK = 100, 200_000  # old states visited and transition-ids copied
_ROUNDING = 1e-3  # keeps the best path whatever the order of summation


class _Entry(NamedTuple):
    state: int
    graph: float
    acoustic: float
    start: int  # of its string in the pool
    end: int


def determinize(lattice: Lattice, beam: float) -> tuple[CompactLattice, float]:
    """Also returns the beam, which is halved while the work is out of proportion, as with flat scores."""
    links = lattice.links
    offsets = offsets_of(np.bincount(links["source"], minlength=len(lattice.final)))
    max_work = _SPARE_WORK + _WORK_PER_LINK * len(links)
    while not len((found := _determinize(links, offsets, lattice.final, beam + _ROUNDING, max_work))[0]):
        if beam < _ROUNDING:  # exact ties, which no beam removes
            return determinize(lattice.only_best_path(), 0.0)
        beam = min(beam, 100) / 2
    return _assemble(*found), beam


def _assemble(arcs: np.ndarray, pool: np.ndarray, order: np.ndarray) -> CompactLattice:
    rank = np.argsort(order)
    ends = arcs[:, 1] < 0
    arcs = np.concatenate([arcs[~ends], arcs[ends]])  # the ends are in the order of their states already
    source, target, word, start, end = arcs[:, [0, 1, 2, 5, 6]].T.astype(np.int64)
    num_arcs, length = np.count_nonzero(~ends), end - start
    strings = pool[np.repeat(start - offsets_of(length)[:-1], length) + np.arange(length.sum())]
    final, finals = np.full((2, len(order)), np.inf), rank[source[num_arcs:]]
    final[:, finals] = arcs[num_arcs:, 3:5].T
    lengths = np.append(length[:num_arcs], np.zeros(len(order), np.int64))
    lengths[num_arcs + finals] = length[num_arcs:]
    kept = slice(num_arcs)
    graph, acoustic = arcs[kept, 3:5].T
    return CompactLattice.from_arcs(
        rank[source[kept]], rank[target[kept]], word[kept], graph, acoustic, lengths, strings, *final
    )


@jit()
def _determinize(
    links: np.ndarray, offsets: np.ndarray, final: np.ndarray, beam: float, max_work: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows (source, target or -1 to end, word, graph, acoustic, start, end), the pool, the states in order.

    There are no rows if that takes more than `max_work`.
    """
    to_end = final.astype(np.float64)
    for link in links[::-1]:
        to_end[link.source] = min(to_end[link.source], to_end[link.target] + link.graph + link.acoustic)
    sets, from_start, queue, known = [[_Entry(0, 0.0, 0.0, 0, 0)]], [0.0], [(0, 0)], {0: 0}
    pool, order, rows = [0][:0], [0][:0], [0.0][:0]
    costs, arrival = np.full((len(final), 2), np.inf), np.empty(len(final), np.int64)
    visited = 0
    while queue and visited + len(pool) <= max_work:
        source = heapq.heappop(queue)[1]
        order.append(source)
        entries, budget = sets[source], to_end[0] + beam - from_start[source]
        exits, last = _close(links, offsets, final, to_end, entries, budget, costs, arrival)
        while exits:
            word, group = exits[0][0], entries[:0]
            while exits and exits[0][0] == word:
                _, state, _, index = heapq.heappop(exits)
                if not group or group[-1].state != state:
                    group.append(_trace(links, final, entries, costs, arrival, word, state, index, pool))
            arc, rest, digest = _divide(group, pool)
            target = -1
            if word:
                if digest not in known:
                    known[digest] = len(sets)
                    heapq.heappush(queue, (rest[0].state, len(sets)))
                    sets.append(rest)
                    from_start.append(np.inf)
                target = known[digest]
                from_start[target] = min(from_start[target], from_start[source] + arc.graph + arc.acoustic)
            for value in (
                1.0 * source,
                1.0 * target,
                1.0 * word,
                arc.graph,
                arc.acoustic,
                1.0 * arc.start,
                1.0 * arc.end,
            ):
                rows.append(value)
        costs[entries[0].state : last + 1] = np.inf
        visited += last + 1 - entries[0].state
    return np.array(rows[:0] if queue else rows).reshape(-1, 7), np.array(pool), np.array(order)


@jit()
def _close(
    links: np.ndarray,
    offsets: np.ndarray,
    final: np.ndarray,
    to_end: np.ndarray,
    entries: list[_Entry],
    budget: float,
    costs: np.ndarray,
    arrival: np.ndarray,
) -> tuple[list[tuple[int, int, float, int]], int]:
    """Follow links without words, filling `costs` and `arrival` (a link, or ~i for entry i) by old state.

    Returns the last state reached, and before it a heap of the ways out: (word, next state, cost, link), or
    (0, 0, cost, final state).
    """
    exits = [(0, 0, 0.0, 0)][:0]
    for number, entry in enumerate(entries):
        costs[entry.state, 0], costs[entry.state, 1], arrival[entry.state] = (
            entry.graph,
            entry.acoustic,
            ~number,
        )
    state, last = entries[0].state, entries[-1].state
    while state <= last:
        so_far = costs[state, 0] + costs[state, 1]
        if so_far + final[state] < budget:
            heapq.heappush(exits, (0, 0, so_far + final[state], state))
        for index in range(offsets[state], offsets[state + 1] if so_far < np.inf else 0):
            link = links[index]
            target, cost = int(np.int64(link.target)), so_far + link.graph + link.acoustic
            if cost + to_end[target] >= budget:
                continue
            if link.word:
                heapq.heappush(exits, (int(np.int64(link.word)), target, cost, index))
            elif cost < costs[target, 0] + costs[target, 1]:
                costs[target, 0], costs[target, 1] = (
                    costs[state, 0] + link.graph,
                    costs[state, 1] + link.acoustic,
                )
                arrival[target], last = index, max(last, target)
        state += 1
    return exits, last


@jit()
def _trace(
    links: np.ndarray,
    final: np.ndarray,
    entries: list[_Entry],
    costs: np.ndarray,
    arrival: np.ndarray,
    word: int,
    state: int,
    way_out: int,
    pool: list[int],
) -> _Entry:
    """The entry for one way out, with its string added to the pool."""
    if word:
        link, index = links[way_out], way_out
        graph, acoustic = costs[link.source, 0] + link.graph, costs[link.source, 1] + link.acoustic
    else:
        graph, acoustic, index = costs[way_out, 0] + final[way_out], costs[way_out, 1], arrival[way_out]
    backwards = pool[:0]
    while index >= 0:
        if links[index].transition_id:
            backwards.append(links[index].transition_id)
        index = arrival[links[index].source]
    start = len(pool)
    for place in range(entries[~index].start, entries[~index].end):
        pool.append(pool[place])
    while backwards:
        pool.append(backwards.pop())
    return _Entry(state, graph, acoustic, start, len(pool))


@jit()
def _divide(group: list[_Entry], pool: list[int]) -> tuple[_Entry, list[_Entry], int]:
    """What the entries have in common, what remains of each, and the hash of that."""
    best, shared = group[0], group[0].end - group[0].start
    for entry in group:
        if entry.graph + entry.acoustic < best.graph + best.acoustic:
            best = entry
        limit, shared = min(shared, entry.end - entry.start), 0
        while shared < limit and pool[entry.start + shared] == pool[group[0].start + shared]:
            shared += 1
    rest, digest = group[:0], 1
    for entry in group:
        graph, acoustic = entry.graph - best.graph, entry.acoustic - best.acoustic
        rest.append(_Entry(entry.state, graph, acoustic, entry.start + shared, entry.end))
        for value in (~entry.state, round(graph / QUANTUM), round(acoustic / QUANTUM)):
            digest = mix(digest, value)
        for place in range(entry.start + shared, entry.end):
            digest = mix(digest, pool[place])
    return _Entry(0, best.graph, best.acoustic, best.start, best.start + shared), rest, digest


@jit()
def mix(digest: int, value: int) -> int:
    """One step of a hash. The offset keeps small numbers from cancelling."""
    mixed = np.uint64((digest + 0x243F6A8885A308D3) ^ value) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64(mixed ^ (mixed >> np.uint64(29))))

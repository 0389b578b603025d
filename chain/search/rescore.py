"""Rescoring a lattice: the costs of the graph's grammar go, and those of a larger n-gram model come.

The old cost of a word sequence is that of its best path through G, where backing off is allowed even to a
word that the history lists, as it was in the search. So a sequence leads to a set of G's states, each with
what it costs beyond the best of them. The new model backs off exactly, and is in one state. A state of the
result is a state of the lattice, such a set and a state of the new model, told apart by a 64-bit hash.

Nothing is pruned, and the result is that of Kaldi's `lattice-lmrescore --lm-scale=-1` and then
`lattice-lmrescore-const-arpa`. But a word that either model cannot give costs NEVER here.
"""

import heapq
from collections.abc import Mapping

import numpy as np

from chain.io.fst import Fst, offsets_of
from chain.io.lattice import CompactLattice
from chain.lm.ngram import NEVER, NgramModel, Trie, advance
from chain.search.grammar import Grammar, matches, prepare_grammar
from chain.search.lattice import Lattice
from chain.search.word_lattice import QUANTUM, determinize, mix
from cudamatrix.jit import jit


class Rescorer:
    """`old` is the graph's G, which errors call `name`; its output labels and the lattices' are ids of
    `words`.

    One object serves any number of threads.
    """

    def __init__(self, old: Fst, name: str, new: NgramModel, words: Mapping[str, int]) -> None:
        self._old, self._new = prepare_grammar(old, name, "olabel"), new
        self._ids = np.full(max(words.values(), default=0) + 2, -1, np.int32)
        self._ids[list(words.values())] = [new.index.get(word, -1) for word in words]

    def rescore(self, lattice: Lattice, beam: float) -> Lattice:
        """The word sequences within `beam` of the best, each with its best path and its new cost."""
        return Lattice.from_compact(self.rescore_compact(determinize(lattice, beam)[0]), lattice.is_complete)

    def rescore_compact(self, lattice: CompactLattice) -> CompactLattice:
        """The states of `lattice` must be in topological order, and those of the result are."""
        fst, new = lattice.fst, self._new
        ids = self._ids.take(fst.arcs["olabel"], mode="clip")
        rows, costs, states, end_costs = _expand(
            fst.offsets, fst.arcs, ids, self._old, new.trie, new.start, new.eos, new.unknown
        )
        source, target, arc = rows.T
        strings = np.concatenate([arc, fst.num_arcs + states])
        lengths = np.diff(lattice.string_offsets)[strings]
        starts = np.repeat(lattice.string_offsets[strings] - offsets_of(lengths)[:-1], lengths)
        return CompactLattice.from_arcs(
            *(
                source,
                target,
                fst.arcs["olabel"][arc],
                fst.arcs["weight"][arc] + costs,
                lattice.acoustic[arc],
            ),
            *(lengths, lattice.strings[starts + np.arange(len(starts))]),
            *(fst.final[states] + end_costs, lattice.final_acoustic[states]),
        )


@jit()
def _expand(
    offsets: np.ndarray,
    arcs: np.ndarray,
    ids: np.ndarray,
    old: Grammar,
    new: Trie,
    start: int,
    eos: int,
    unknown: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Rows (source, target, the lattice's arc) and the change in their costs; then, by new state, the
    lattice's state and the change in its final cost.
    """
    first = [(0, 0.0)][:0]
    _enter(old, old.start, 0.0, first)
    sets, histories, known, queue = [first], [start], {0: 0}, [(0, 0)]
    rows, costs, order, states, end_costs = [0][:0], [0.0][:0], [0][:0], [0][:0], [0.0][:0]
    while queue:
        state, source = heapq.heappop(queue)
        ending = np.inf
        for context, cost in sets[source]:
            ending = min(ending, cost + old.final[context])
        order.append(source)
        states.append(state)
        end_costs.append(advance(new, histories[source], eos)[0] - (ending if ending < np.inf else -NEVER))
        for arc in range(offsets[state], offsets[state + 1]):
            change, entries, history = 0.0, sets[source], histories[source]
            if arcs[arc].olabel:
                old_cost, entries = _follow(old, entries, arcs[arc].olabel)
                new_cost, history = _advance(new, history, ids[arc], unknown)
                change = new_cost - old_cost
            digest = mix(mix(1, arcs[arc].nextstate), history)
            for context, cost in entries:
                digest = mix(mix(digest, context), round(min(cost, NEVER) / QUANTUM))
            if digest not in known:
                known[digest] = len(sets)
                heapq.heappush(queue, (int(np.int64(arcs[arc].nextstate)), len(sets)))
                sets.append(entries)
                histories.append(history)
            rows.extend((source, known[digest], arc))
            costs.append(change)
    rank, table = np.empty(len(order), np.int64), np.array(rows).reshape(-1, 3)
    for place, source in enumerate(order):
        rank[source] = place
    for row in table:
        row[0], row[1] = rank[row[0]], rank[row[1]]
    return table, np.array(costs), np.array(states), np.array(end_costs)


@jit()
def _advance(new: Trie, history: int, word: int, unknown: int) -> tuple[float, int]:
    """As in Kaldi, a word that the model lacks leaves no history, and a history must have n-grams."""
    if word < 0:
        return advance(new, history, unknown)[0] if unknown >= 0 else NEVER, 0
    cost, node = advance(new, history, word)
    while node and new.children[node] == new.children[node + 1]:
        node = new.suffix[node]
    return cost, node


@jit()
def _follow(
    old: Grammar, entries: list[tuple[int, float]], word: int
) -> tuple[float, list[tuple[int, float]]]:
    """What a word adds to the least cost, and the set after it."""
    reached, least = entries[:0], np.inf
    for context, cost in entries:
        low, high = matches(old, context, word)
        for arc in old.arcs[low:high]:
            _enter(old, arc.nextstate, cost + arc.weight, reached)
    for _, cost in reached:
        least = min(least, cost)
    if least == np.inf:
        return -NEVER, entries
    return least, [(context, cost - least) for context, cost in reached]


@jit()
def _enter(old: Grammar, state: int, cost: float, entries: list[tuple[int, float]]) -> None:
    """Add the closure of a state to `entries`, which are sorted and hold each state once."""
    for entry in old.closure[old.closures[state] : old.closures[state + 1]]:
        place, new = 0, (int(np.int64(entry.state)), cost + entry.cost)
        while place < len(entries) and entries[place][0] < new[0]:
            place += 1
        if place == len(entries) or entries[place][0] != new[0]:
            entries.insert(place, new)
        elif new[1] < entries[place][1]:
            entries[place] = new

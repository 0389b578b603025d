"""A grammar, G, made ready for looking words up.

Its back-off arcs, whether they read #0 or nothing, are gathered into each state's closure: the states that
they lead to, the state itself included, with the least cost of getting there.
"""

from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.io.fst import Fst, offsets_of
from cudamatrix.jit import jit

_ENTRY = np.dtype([("state", "i4"), ("cost", "f4")])
_WORK_PER_STATE, _SPARE_WORK = 32, 10_000_000


class Grammar(NamedTuple):
    """Arcs with words, sorted by their `labels`. State s has closure[closures[s] : closures[s + 1]]."""

    start: int
    offsets: np.ndarray
    arcs: np.ndarray
    labels: np.ndarray
    final: np.ndarray
    closures: np.ndarray
    closure: np.ndarray


def prepare_grammar(fst: Fst, name: str, side: str) -> Grammar:
    """`side` names the field of the arcs, ilabel or olabel, by which words are looked up."""
    if not fst.num_states or fst.start < 0:
        raise DataError(f"{name}: the grammar is empty")
    has_word, sources = fst.arcs["olabel"] != 0, fst.sources
    arcs, word_sources = fst.arcs[has_word], sources[has_word]
    if not arcs[side].all():
        raise DataError(
            f"{name}: has an arc that writes a word but reads none; make it with chain-make-graph"
        )
    if (np.diff(keys := word_sources.astype(np.int64) << 32 | arcs[side]) < 0).any():
        arcs = arcs[np.argsort(keys, kind="stable")]
    offsets, silent_offsets = (
        offsets_of(np.bincount(part, minlength=fst.num_states)) for part in (word_sources, sources[~has_word])
    )
    closures, closure = _close(
        silent_offsets, fst.arcs[~has_word], _SPARE_WORK + _WORK_PER_STATE * fst.num_states
    )
    if not len(closure):
        raise DataError(f"{name}: has too many paths without words; remove them with fstrmepsilon")
    final = np.array(fst.final, np.float32)
    return Grammar(int(fst.start), offsets, arcs, arcs[side].copy(), final, closures, closure)


@jit(inline="always")
def lower_bound(values: np.ndarray, low: int, high: int, value: int) -> int:
    """The first place from `low` that holds at least `value`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@jit(_nrt=False, forceinline=True)
def matches(grammar: Grammar, state: int, label: int) -> tuple[int, int]:
    """The range of the arcs that leave `state` with `label`."""
    end = grammar.offsets[state + 1]
    low = high = lower_bound(grammar.labels, grammar.offsets[state], end, label)
    while high < end and grammar.labels[high] == label:
        high += 1
    return low, high


@jit()
def _close(offsets: np.ndarray, arcs: np.ndarray, max_work: int) -> tuple[np.ndarray, np.ndarray]:
    """The closures' offsets and entries; no entries if they take more than `max_work` arcs."""
    num_states = len(offsets) - 1
    closures, closure = np.zeros(num_states + 1, np.int64), np.empty(3 * num_states, _ENTRY)
    place, size = np.full(num_states, -1, np.int64), 0
    for state in range(num_states):
        if size + num_states > len(closure):
            closure = np.concatenate((closure, closure))
        first = index = place[state] = size
        closure[size].state, closure[size].cost, size = state, 0, size + 1
        while index < size:
            entry, index = closure[index], index + 1
            for number in range(offsets[entry.state], offsets[entry.state + 1]):
                target, cost = arcs[number].nextstate, entry.cost + arcs[number].weight
                max_work -= 1
                if max_work < 0:
                    return closures, closure[:0]
                if place[target] < first:
                    place[target], closure[size].state, closure[size].cost, size = (
                        size,
                        target,
                        cost,
                        size + 1,
                    )
                elif cost < closure[place[target]].cost:
                    closure[place[target]].cost, index = cost, min(index, place[target])
        closures[state + 1] = size
    return closures, closure[:size].copy()

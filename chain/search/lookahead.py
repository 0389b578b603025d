"""What lets the search compose HCL with G as it goes, and prune as well as in HCLG.

HCL writes a word only once its phones tell which it is, long after the search must have dropped unlikely
ones. So each state h of HCL comes with its reach: the words that can be written next, and the end of the
sentence if that can come first. With G in state g, the potential

    phi(h, g) = -log sum of the probabilities of the arcs and the end that g has within the reach of h

is charged in advance: each arc of the composition costs phi(target) - phi(source) more, which leaves the cost
of whole paths as it is. Where phi is infinite, no word can follow. This is the look-ahead of Allauzen, Riley
and Schalkwyk (2009). Words are numbered so that a reach is a few intervals, and running sums over G's arcs
give the probability of each.

Potentials are remembered in a table of fixed size, which all threads share without a lock: an entry is one
64-bit word that holds its value, and all of its key that its place does not tell. Reaches are numbered in the
order of HCL's states, and their entries for one g lie side by side, so the arcs of a state share cache lines.
"""

from typing import NamedTuple

import numpy as np

from chain.io.fst import offsets_of
from chain.search.grammar import Grammar, lower_bound
from chain.search.word_lattice import mix
from cudamatrix.jit import jit

_MEMO_BITS, _CONTEXT_BITS = 20, 30
_VALUE_BITS, _STEPS_PER_UNIT = 23, 256
_ZERO, _INFINITE = 1 << (_VALUE_BITS - 1), (1 << _VALUE_BITS) - 1
_LEAST_PROBABILITY = 1e-15  # that running sums can tell from 0


class LookaheadTables(NamedTuple):
    """States of HCL with the same reach share a set, whose intervals are [begins[i], ends[i]) for i from
    sets[set] up to sets[set + 1]. `sums` are those of each arc's probability and of its state's earlier
    arcs'.
    """

    grammar: Grammar
    sums: np.ndarray
    set_of: np.ndarray
    sets: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    final_label: int
    memo: np.ndarray


def prepare_lookahead(
    grammar: Grammar, offsets: np.ndarray, intervals: np.ndarray, final_label: int
) -> LookaheadTables:
    """State h of HCL reaches the ascending, half-open intervals[offsets[h] : offsets[h + 1]] of labels."""
    _, examples, set_of = np.unique(_digests(offsets, intervals), return_index=True, return_inverse=True)
    order = np.argsort(examples)
    examples, set_of = examples[order], np.argsort(order)[set_of]
    counts = offsets[examples + 1] - offsets[examples]
    sets = offsets_of(counts)
    kept = intervals[np.repeat(offsets[examples] - sets[:-1], counts) + np.arange(sets[-1])]
    begins, ends = np.ascontiguousarray(kept.T, np.int32)
    sums, memo = _running_sums(grammar.offsets, grammar.arcs), np.full(1 << _MEMO_BITS, -1, np.int64)
    return LookaheadTables(grammar, sums, set_of.astype(np.int32), sets, begins, ends, int(final_label), memo)


@jit(_nrt=False, forceinline=True)
def potential(lookahead: LookaheadTables, state: int, context: int) -> np.float32:
    """phi, rounded so that its differences are exact."""
    reach = lookahead.set_of[state]
    slot = (reach + (context * 0x1E3779B97F4A7C15 >> 32)) & ((1 << _MEMO_BITS) - 1)
    tag = np.int64(reach) >> _MEMO_BITS << _CONTEXT_BITS | context
    entry = lookahead.memo[slot]
    if entry >> _VALUE_BITS != tag:
        entry = lookahead.memo[slot] = tag << _VALUE_BITS | _encoded_potential(lookahead, reach, context)
    value = entry & _INFINITE
    return np.float32(np.inf if value == _INFINITE else (value - _ZERO) / _STEPS_PER_UNIT)


@jit(_nrt=False, forceinline=True)
def _encoded_potential(lookahead: LookaheadTables, reach: int, context: int) -> int:
    """Walk the arcs and the intervals together, each time skipping to where the other is."""
    labels, sums, begins, ends = lookahead.grammar.labels, lookahead.sums, lookahead.begins, lookahead.ends
    first_arc, last_arc = lookahead.grammar.offsets[context], lookahead.grammar.offsets[context + 1]
    interval, last_interval = lookahead.sets[reach], lookahead.sets[reach + 1]
    total, found, arc, final = 0.0, False, first_arc, lookahead.grammar.final[context]
    if final < np.inf:
        place = lower_bound(ends, interval, last_interval, lookahead.final_label + 1)
        if place < last_interval and begins[place] <= lookahead.final_label:
            total, found = np.exp(-np.float64(final)), True
    while arc < last_arc:
        interval = lower_bound(ends, interval, last_interval, labels[arc] + 1)
        if interval == last_interval:
            break
        low = lower_bound(labels, arc, last_arc, begins[interval])
        arc, interval = lower_bound(labels, low, last_arc, ends[interval]), interval + 1
        if low < arc:
            total, found = total + sums[arc - 1] - (sums[low - 1] if low > first_arc else 0), True
    if not found:
        return _INFINITE
    bounded = min(total, 1 / _LEAST_PROBABILITY) if total > _LEAST_PROBABILITY else _LEAST_PROBABILITY
    return _ZERO + round(-np.log(bounded) * _STEPS_PER_UNIT)


@jit()
def _running_sums(offsets: np.ndarray, arcs: np.ndarray) -> np.ndarray:
    sums = np.empty(len(arcs))
    for state in range(len(offsets) - 1):
        total = 0.0
        for arc in range(offsets[state], offsets[state + 1]):
            total += np.exp(-np.float64(arcs[arc].weight))
            sums[arc] = total
    return sums


@jit()
def _digests(offsets: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each state's intervals."""
    digests = np.ones(len(offsets) - 1, np.int64)
    for state in range(len(digests)):
        for index in range(offsets[state], offsets[state + 1]):
            digests[state] = mix(mix(digests[state], intervals[index, 0]), intervals[index, 1])
    return digests

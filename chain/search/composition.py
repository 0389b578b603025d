"""The composition of HCL with G, a state at a time, with the costs of `chain.search.lookahead`.

A state is one of HCL's together with one of G's, its context. An arc of HCL that writes a word moves G along
each arc with that word and then to each state of the closure, so G has no arcs without words to wait for. The
search begins in the context START, whose only arcs lead into the closure of G's start.

Arcs are kept in a buffer of fixed size, which is emptied when it is full. They depend on nothing but their
state, so what the buffer holds changes only the speed.
"""

from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.io.fst import ARC
from chain.search.grammar import matches
from chain.search.lookahead import LookaheadTables, potential
from cudamatrix.jit import jit

START = -1

_ENTRY = np.dtype([("state", "i4"), ("context", "i4"), ("begin", "i4"), ("end", "i4")])
_CAPACITY, _DIRECTORY_SIZE = 1 << 21, 1 << 18


class Composition(NamedTuple):
    """HCL, whose input labels above `highest` count as none, and G; then one thread's buffer.

    `contexts` are those that the `arcs` lead to. `directory` is a hash table with no chains: a state
    displaces another. `used` holds the number of arcs.
    """

    hcl_offsets: np.ndarray
    hcl_arcs: np.ndarray
    highest: int
    lookahead: LookaheadTables
    arcs: np.ndarray
    contexts: np.ndarray
    directory: np.ndarray
    used: np.ndarray


def new_composition(
    offsets: np.ndarray, arcs: np.ndarray, highest: int, lookahead: LookaheadTables
) -> Composition:
    directory = np.full(_DIRECTORY_SIZE, np.array((-1, 0, 0, 0), _ENTRY))
    buffer = np.empty(_CAPACITY, ARC), np.empty(_CAPACITY, np.int32), directory, np.zeros(1, np.int64)
    return Composition(offsets, arcs, highest, lookahead, *buffer)


@jit(_nrt=False, forceinline=True)
def place_of(composition: Composition, state: int, context: int) -> int:
    """In the directory."""
    return ((state * 0x2545F491 + context * 0x4F1BBCDD) >> 12) & (len(composition.directory) - 1)


@jit(_nrt=False, forceinline=True)
def arcs_of(composition: Composition, state: int, context: int) -> tuple[int, int]:
    """The range of `composition.arcs` that leave a state. It holds until the next call."""
    directory, used = composition.directory, composition.used
    entry = directory[place_of(composition, state, context)]
    if entry.state != state or entry.context != context:
        begin = used[0]
        _compose(composition, state, context)
        if used[0] == len(composition.arcs):
            for other in directory:
                other.state = -1
            begin = used[0] = 0
            _compose(composition, state, context)
            if used[0] == len(composition.arcs):
                raise DataError("HCLr.fst and Gr.fst give a state millions of arcs; make an HCLG.fst instead")
        entry.state, entry.context, entry.begin, entry.end = state, context, begin, used[0]
    return entry.begin, entry.end


@jit(_nrt=False)
def _compose(composition: Composition, state: int, context: int) -> None:
    lookahead, grammar = composition.lookahead, composition.lookahead.grammar
    if context == START:
        _enter(composition, 0, 0, 0.0, state, grammar.start)
        return
    paid = potential(lookahead, state, context)
    for arc in composition.hcl_arcs[composition.hcl_offsets[state] : composition.hcl_offsets[state + 1]]:
        label, cost = arc.ilabel * (arc.ilabel <= composition.highest), np.float64(arc.weight) - paid
        if not arc.olabel:
            _add(composition, label, 0, cost, arc.nextstate, context)
            continue
        low, high = matches(grammar, context, arc.olabel)
        for match in grammar.arcs[low:high]:
            _enter(composition, label, match.olabel, cost + match.weight, arc.nextstate, match.nextstate)


@jit(_nrt=False, forceinline=True)
def _enter(composition: Composition, label: int, word: int, cost: float, state: int, context: int) -> None:
    grammar = composition.lookahead.grammar
    for entry in grammar.closure[grammar.closures[context] : grammar.closures[context + 1]]:
        _add(composition, label, word, cost + entry.cost, state, entry.state)


@jit(_nrt=False, forceinline=True)
def _add(composition: Composition, label: int, word: int, cost: float, state: int, context: int) -> None:
    cost, place = cost + potential(composition.lookahead, state, context), composition.used[0]
    if cost < np.inf and place < len(composition.arcs):
        arc = composition.arcs[place]
        arc.ilabel, arc.olabel, arc.weight, arc.nextstate = label, word, cost, state
        composition.contexts[place], composition.used[0] = context, place + 1


@jit()
def final_costs(lookahead: LookaheadTables, tokens: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Of the tokens' states and contexts, given the `costs` of ending in HCL, which are overwritten."""
    for number, token in enumerate(tokens):
        if token.context == START:
            costs[number] = np.inf
        elif costs[number] < np.inf:
            paid = potential(lookahead, token.state, token.context)
            costs[number] += lookahead.grammar.final[token.context] - paid
    return costs

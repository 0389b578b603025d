"""Numbering a graph's states so that the shared-memory accesses of a warp seldom fall in one bank.

A thread's states come in runs with the same pdfs, which it looks up once. Which runs make up a warp decides
the conflicts of those look-ups. Their order within the warp is then still free, and decides the conflicts of
the sparse products. The states of a run tend to be read together, so a twist puts them into different banks.
"""

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.den_graph import FactoredGraph
from cudamatrix.jit import jit

WARP, TWISTS = 32, 8


def order_in_runs(graph: FactoredGraph, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """An order whose state k * threads + i is thread i's kth, and for each k its place in its run."""
    links = np.stack([graph.entry_pdf, graph.loop_pdf, graph.loop_weight.view(np.int32)], axis=1)
    _, link, sizes = np.unique(links, axis=0, return_inverse=True, return_counts=True)
    left, order, places = np.lexsort((link, -sizes[link])), [], []  # the commonest links first
    for length in range(TWISTS, 0, -1):
        _, first, group, sizes = np.unique(link[left], True, True, True)
        whole = np.flatnonzero(np.arange(len(left)) - first[group] < sizes[group] // length * length)
        if length > 1:
            whole = whole[: len(whole) - len(whole) % (length * threads)]
        runs, left = left[whole].reshape(-1, length), np.delete(left, whole)
        runs = runs[_order_by_pdfs(graph.entry_pdf[runs[:, 0]], graph.loop_pdf[runs[:, 0]])]
        order.append(runs.reshape(-1, threads, length).swapaxes(1, 2) if length > 1 else runs)
        places += [*range(length)] * -(-len(runs) // threads)
    return np.concatenate(order, axis=None), np.array(places)


def twists(size: int, threads: int) -> np.ndarray:
    """State s of that order lies in shared memory at s ^ twists[s]."""
    return np.arange(size) // threads % TWISTS


def _order_by_pdfs(entry_pdf: np.ndarray, loop_pdf: np.ndarray) -> np.ndarray:
    """An order in which each warp's entry pdfs, and its loop pdfs, are in different banks where possible."""
    pairs = entry_pdf % WARP * WARP + loop_pdf % WARP
    counts = np.bincount(pairs, minlength=WARP * WARP)
    return _spread(np.argsort(pairs, kind="stable"), counts, np.cumsum(counts))


def lanes_by_accesses(
    state: np.ndarray, group: np.ndarray, leader: np.ndarray, twist: np.ndarray, banks: int
) -> np.ndarray:
    """A new number for each state, in the same warp, that evens out each group of accesses over the banks.

    Access i is to `state[i]`, and belongs to `group[i]`. A state takes the lane of its run's `leader`.
    """
    counts, numbers = np.bincount(leader[state], minlength=len(leader)), np.full(len(leader), -1)
    loads = np.zeros((group.max() + 1, banks), np.int64)
    accesses = (group * TWISTS + twist[state])[np.argsort(leader[state].astype(np.uint16), kind="stable")]
    _balance(np.argsort(-counts, kind="stable"), offsets_of(counts), accesses, loads, numbers)
    return np.arange(len(leader)) // WARP * WARP + numbers[leader] % WARP


@jit()
def _spread(states: np.ndarray, counts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Keep taking a state from the least used pair of banks, and among those from the pair with most left."""
    order, used, left = states.copy(), np.zeros(2 * WARP, np.int64), np.zeros(2 * WARP, np.int64)
    for pair in range(len(counts)):
        left[pair // WARP] += counts[pair]
        left[WARP + pair % WARP] += counts[pair]
    for place in range(len(states)):
        for bank in range(2 * WARP if place % WARP == 0 else 0):
            used[bank] = 0
        best, best_cost = 0, 1 << 60
        for pair in range(WARP * WARP):
            entry, loop = pair // WARP, WARP + pair % WARP
            cost = ((used[entry] + used[loop]) << 24) - left[entry] - left[loop]
            if counts[pair] and cost < best_cost:
                best, best_cost = pair, cost
        order[place] = states[ends[best] - counts[best]]
        counts[best] -= 1
        for bank in (best // WARP, WARP + best % WARP):
            used[bank] += 1
            left[bank] -= 1
    return order


@jit()
def _balance(
    order: np.ndarray, offsets: np.ndarray, accesses: np.ndarray, loads: np.ndarray, numbers: np.ndarray
) -> None:
    """Give each state in turn the free lane whose bank its groups have used least."""
    taken, banks = np.zeros(len(numbers), np.int64), loads.shape[1]
    for state in order:
        best_cost, own = 1 << 60, accesses[offsets[state] : offsets[state + 1]]
        for number in range(state // WARP * WARP, state // WARP * WARP + WARP):
            if not taken[number]:
                cost, bank = 0, number % banks
                for access in own:
                    cost += loads[access // TWISTS, bank ^ access % TWISTS]
                if cost < best_cost:
                    numbers[state], best_cost = number, cost
        taken[numbers[state]] = 1
        for access in own:
            loads[access // TWISTS, numbers[state] % banks ^ access % TWISTS] += 1

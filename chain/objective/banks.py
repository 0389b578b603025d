"""Numbering a graph's states so that the shared-memory accesses of a warp seldom fall in one bank.

A warp owns 32 consecutive states. Which states those are decides its conflicts when it looks up their pdfs.
Their order within the 32 is then still free, and decides the conflicts of the sparse products.
"""

import numpy as np

from chain.io.fst import offsets_of
from cudamatrix.jit import jit

WARP = 32


def order_by_pdfs(entry_pdf: np.ndarray, loop_pdf: np.ndarray) -> np.ndarray:
    """An order in which each warp's entry pdfs, and its loop pdfs, are in different banks where possible."""
    pairs = entry_pdf % WARP * WARP + loop_pdf % WARP
    counts = np.bincount(pairs, minlength=WARP * WARP)
    return _spread(np.argsort(pairs, kind="stable"), counts, np.cumsum(counts))


def lanes_by_accesses(state: np.ndarray, group: np.ndarray, num_states: int, banks: int) -> np.ndarray:
    """A new number for each state, in the same warp, that evens out each group of accesses over the banks.

    Access i is to `state[i]`, and belongs to `group[i]`. `num_states` is a multiple of 32.
    """
    counts, numbers = np.bincount(state, minlength=num_states), np.full(num_states, -1)
    loads = np.zeros((group.max() + 1, banks), np.int64)
    groups = group[np.argsort(state.astype(np.uint16), kind="stable")]
    _balance(np.argsort(-counts, kind="stable"), offsets_of(counts), groups, loads, numbers)
    return numbers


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
    order: np.ndarray, offsets: np.ndarray, groups: np.ndarray, loads: np.ndarray, numbers: np.ndarray
) -> None:
    """Give each state in turn the free lane whose bank its groups have used least."""
    taken, banks = np.zeros(len(numbers), np.int64), loads.shape[1]
    for state in order:
        best_cost, own = 1 << 60, groups[offsets[state] : offsets[state + 1]]
        for number in range(state // WARP * WARP, state // WARP * WARP + WARP):
            if not taken[number]:
                cost, bank = 0, number % banks
                for group in own:
                    cost += loads[group, bank]
                if cost < best_cost:
                    numbers[state], best_cost = number, cost
        taken[numbers[state]] = 1
        for group in own:
            loads[group, numbers[state] % banks] += 1

"""Ordering a graph's states and arcs so that the shared-memory accesses of a warp seldom fall in one bank.

A thread's states come in runs with the same pdfs, which it looks up once. Which runs make up a warp decides
the conflicts of those look-ups. Their order within the warp is then still free, and decides the conflicts of
the sparse products.
"""

import numpy as np

from chain.io.fst import offsets_of
from chain.objective.den_graph import FactoredGraph
from cudamatrix.jit import jit

WARP, _LONGEST_RUN = 32, 8
_ROUNDS, _PARTNERS = 3, 256


def order_in_runs(graph: FactoredGraph, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """An order whose state k * threads + i is thread i's kth, and for each k its place in its run."""
    links = np.stack([graph.entry_pdf, graph.loop_pdf, graph.loop_weight.view(np.int32)], axis=1)
    _, link, sizes = np.unique(links, axis=0, return_inverse=True, return_counts=True)
    left, order, places = np.lexsort((link, -sizes[link])), [], []  # the commonest links first
    for length in range(_LONGEST_RUN, 0, -1):
        _, first, group, sizes = np.unique(link[left], True, True, True)
        whole = np.flatnonzero(np.arange(len(left)) - first[group] < sizes[group] // length * length)
        if length > 1:
            whole = whole[: len(whole) - len(whole) % (length * threads)]
        runs, left = left[whole].reshape(-1, length), np.delete(left, whole)
        loads = links[runs[:, 0], :2, None] % WARP == np.arange(WARP)
        runs = runs[even_groups(loads.reshape(-1, 2 * WARP), WARP)]
        order.append(runs.reshape(-1, threads, length).swapaxes(1, 2) if length > 1 else runs)
        places += [*range(length)] * -(-len(runs) // threads)
    return np.concatenate(order, axis=None), np.array(places)


def even_groups(loads: np.ndarray, size: int) -> np.ndarray:
    """An order of the items of `loads` [item, bank] in which each `size` together load all banks alike."""
    order, loads = np.arange(len(loads)), loads.astype(np.int32)
    _exchange(loads, np.add.reduceat(loads, order[::size], dtype=np.int32), order // size, order)
    return order


def lanes_by_accesses(state: np.ndarray, group: np.ndarray, leader: np.ndarray, banks: int) -> np.ndarray:
    """A new number for each state, in the same warp, that evens out each group of accesses over the banks.

    Access i is to `state[i]`, and belongs to `group[i]`. A state takes the lane of its run's `leader`.
    """
    counts, numbers = np.bincount(leader[state], minlength=len(leader)), np.full(len(leader), -1)
    loads = np.zeros((group.max() + 1, banks), np.int64)
    accesses = group[np.argsort(leader[state].astype(np.uint16), kind="stable")]
    _balance(np.argsort(-counts, kind="stable"), offsets_of(counts), accesses, loads, numbers)
    return np.arange(len(leader)) // WARP * WARP + numbers[leader] % WARP


def turns_by_banks(lane: np.ndarray, bank: np.ndarray, turns: np.ndarray, banks: int) -> np.ndarray:
    """A turn for each access, such that a lane makes one a turn, and a run of `banks` lanes seldom has two
    in one bank. Run r has `turns[r]` turns.
    """
    kind, turn = lane * banks + bank, np.empty(len(lane), np.int64)
    counts = np.bincount(kind, minlength=len(turns) * banks * banks)
    _match(counts, np.cumsum(counts), np.argsort(kind, kind="stable"), turns, banks, turn)
    return turn


@jit()
def _match(
    counts: np.ndarray, ends: np.ndarray, order: np.ndarray, turns: np.ndarray, banks: int, turn: np.ndarray
) -> None:
    """Each turn matches banks with lanes by augmenting paths, the fullest bank first. One that has more
    accesses than there are turns left is served twice, so that all such banks share their slow turns.
    """
    bank_of, left, need = np.zeros(banks, np.int64), np.zeros(banks, np.int64), np.zeros(banks, np.int64)
    queue, parent = np.zeros(banks + 1, np.int64), np.zeros(banks, np.int64)
    for run in range(len(turns)):
        first = run * banks * banks
        for remaining in range(turns[run], 0, -1):
            for i in range(banks):
                bank_of[i], left[i], need[i] = -1, 0, 0
            for i in range(banks * banks):
                left[i % banks] += counts[first + i]
                need[i // banks] += counts[first + i]
            while True:
                bank = 0
                for i in range(banks):
                    parent[i] = -2
                    if left[i] > left[bank]:
                        bank = i
                if left[bank] <= 0:
                    break
                left[bank] -= remaining
                queue[0], head, tail, best = -1, 0, 1, -1
                while head < tail and (best < 0 or need[best] < remaining):
                    wanted = bank_of[queue[head]] if head else bank
                    for lane in range(banks):
                        if parent[lane] == -2 and counts[first + lane * banks + wanted]:
                            parent[lane] = queue[head]
                            if bank_of[lane] >= 0:
                                queue[tail], tail = lane, tail + 1
                            elif best < 0 or need[lane] > need[best]:
                                best = lane
                    head += 1
                while best >= 0:
                    bank_of[best], best = bank_of[parent[best]] if parent[best] >= 0 else bank, parent[best]
            for lane in range(banks):
                kind = first + lane * banks + max(bank_of[lane], 0)
                while not counts[kind] and need[lane] == remaining:
                    kind += 1
                if bank_of[lane] >= 0 or need[lane] == remaining:
                    turn[order[ends[kind] - counts[kind]]] = remaining - 1
                    counts[kind] -= 1


@jit()
def _exchange(loads: np.ndarray, sums: np.ndarray, groups: np.ndarray, order: np.ndarray) -> None:
    """Swap items of two groups wherever that lowers the squares of the groups' `sums`. groups: by place."""
    step = 1 + len(order) // _PARTNERS
    for tried in range(_ROUNDS * len(order)):
        here = tried % len(order)
        for there in range(tried % step, len(order), step):
            ours, theirs, a, b = order[here], order[there], groups[here], groups[there]
            change = np.int32(0)  # Numba would widen it, and take several times as long
            for bank in range(loads.shape[1]):
                moved = np.int32(loads[theirs, bank] - loads[ours, bank])
                change = np.int32(change + moved * np.int32(sums[a, bank] - sums[b, bank] + moved))
            if change < 0 and a != b:
                order[here], order[there] = theirs, ours
                for bank in range(loads.shape[1]):
                    sums[a, bank] += loads[theirs, bank] - loads[ours, bank]
                    sums[b, bank] -= loads[theirs, bank] - loads[ours, bank]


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
                    cost += loads[access, bank]
                if cost < best_cost:
                    numbers[state], best_cost = number, cost
        taken[numbers[state]] = 1
        for access in own:
            loads[access, numbers[state] % banks] += 1

"""Numbering 64-bit keys in Numba, for graphs of any size.

The kernels behind `fst_ops` allocate nothing. They get arrays that are far larger than they are likely to
need, which costs no memory until it is written, and raise `Full` if that was not enough.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from chain.errors import DataError
from chain.fst.builder import Full, Graph, helper, mix
from chain.io.fst import ARC

T = TypeVar("T")

_FIRST_SLOTS = 64
_MAX_CAPACITY = 2**31 - 1


class KeyTable(NamedTuple):
    """keys: int64, in the order in which they came. sizes: how many there are, and how many slots are in use.

    slots: a hash table of positions in `keys`, plus 1.
    """

    keys: np.ndarray
    slots: np.ndarray
    sizes: np.ndarray


def new_table(capacity: int) -> KeyTable:
    slots = np.zeros(4 * capacity + _FIRST_SLOTS, np.int32)
    return KeyTable(np.empty(capacity, np.int64), slots, np.array([0, _FIRST_SLOTS]))


def new_graph(capacity: int) -> Graph:
    return Graph(np.empty(capacity + 1, np.int64), np.empty(capacity, ARC), np.empty(capacity, np.float32))


def with_capacity(attempt: Callable[[int], T], guess: int) -> T:
    """The result of `attempt` with the first capacity that is enough."""
    capacity = guess + 4096
    while True:
        try:
            return attempt(min(capacity, _MAX_CAPACITY))
        except Full:
            if capacity >= _MAX_CAPACITY:
                raise DataError("the graph needs billions of arcs; prune the language model") from None
            capacity *= 4


@helper
def number_of(table: KeyTable, key: int) -> int:
    """The position of `key` in `table.keys`, to which it is added if new."""
    keys, slots, sizes = table
    count, mask = sizes[0], sizes[1] - 1
    slot = mix(key) & mask
    while slots[slot]:
        if keys[slots[slot] - 1] == key:
            return np.int64(slots[slot] - 1)  # type: ignore[return-value]
        slot = (slot + 1) & mask
    if count == len(keys):
        raise Full
    keys[count], slots[slot], sizes[0] = key, count + 1, count + 1
    if 2 * count > mask:
        for slot in range(mask + 1):
            slots[slot] = 0
        sizes[1], mask = 2 * sizes[1], 2 * mask + 1
        for index in range(count + 1):
            slot = mix(keys[index]) & mask
            while slots[slot]:
                slot = (slot + 1) & mask
            slots[slot] = index + 1
    return count

"""Building small graphs in Numba, with no allocation and no GIL.

A numerator is built for every chunk of the corpus and has a few hundred arcs, so a call into OpenFst, or even
a memory allocation, would cost more than the work. An *operation* here is a kernel

    operation(inputs..., out: Graph, work: Workspace) -> number of states written to `out`

that raises `Full` if either is too small. `build` runs one from Python, with more room until it fits.

Operations number states as they first meet them (`intern`), and expand them in that order. A result is
therefore in breadth-first order from start state 0, which for a graph whose arcs each take one frame is the
order of time that Kaldi requires. A graph that accepts nothing has no states.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba import njit

from chain.errors import DataError
from chain.fst.fst_batch import start_at_zero
from chain.io.fst import ARC, Fst
from cudamatrix.jit import jit

T = TypeVar("T")

# Without Numba's runtime there is no reference counting, which took most of the time to run and to compile.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = jit(**_OPTIONS)
helper = njit(no_cpython_wrapper=True, **_OPTIONS)  # only kernels can call it

_USUAL_CAPACITY, MAX_CAPACITY = 1 << 14, 1 << 26  # powers of two
_COUNT, KEYS, _SLOTS, _TABLE, SCRATCH = range(5)  # rows of `Workspace.ints`
_NUM_SCRATCH_ROWS = 4
ZERO: Any = np.int64(0)  # for a literal 0, Numba would compile each helper a second time


class Full(Exception):
    """An operation needs more room."""


class Graph(NamedTuple):
    """The arrays of an `Fst` that starts at state 0, with the types that the kernels are compiled for."""

    offsets: np.ndarray
    arcs: np.ndarray
    final: np.ndarray


class Workspace(NamedTuple):
    """Uninitialised memory. ints: int64 [8, capacity]. costs: float64 [2, capacity]."""

    ints: np.ndarray
    costs: np.ndarray


def to_graph(fst: Fst) -> Graph:
    fst = start_at_zero(fst)
    return Graph(np.array(fst.offsets, np.int64), np.array(fst.arcs, ARC), np.array(fst.final, np.float32))


def to_fst(graph: Graph) -> Fst:
    return Fst(0 if len(graph.final) else -1, *graph)


class Room(NamedTuple):
    """Space for a result, for two graphs on the way to it, and to work in."""

    out: Graph
    spare: tuple[Graph, Graph]
    work: Workspace


def _new_room(capacity: int) -> Room:
    out, *spare = (
        Graph(np.empty(capacity + 1, np.int64), np.empty(capacity, ARC), np.empty(capacity, np.float32))
        for _ in range(3)
    )
    ints = np.empty((SCRATCH + _NUM_SCRATCH_ROWS, capacity), np.int64)
    return Room(out, (spare[0], spare[1]), Workspace(ints, np.empty((2, capacity))))


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.room = _new_room(_USUAL_CAPACITY)


_per_thread = _PerThread()


def with_room(attempt: Callable[[Room], T]) -> T:
    """The result of `attempt`, first in the room that this thread keeps, and then in ever larger ones."""
    room = _per_thread.room
    while True:
        try:
            return attempt(room)
        except Full:
            capacity = 4 * len(room.out.arcs)
        if capacity > MAX_CAPACITY:
            raise DataError(
                "a graph needs tens of millions of arcs; use shorter utterances or a smaller phone LM"
            )
        room = _new_room(capacity)


def build(operation: Callable[..., int], *inputs: object) -> Graph:
    """The result of an operation."""
    return with_room(lambda room: copy_out(room.out, operation(*inputs, room.out, room.work)))


def copy_out(out: Graph, num_states: int) -> Graph:
    offsets = out.offsets[: num_states + 1].copy()
    return Graph(
        offsets,
        np.frombuffer(bytearray(out.arcs[: offsets[-1]].tobytes()), ARC),
        out.final[:num_states].copy(),
    )


@helper
def used(out: Graph, num_states: int) -> Graph:
    """The part of `out` that an operation wrote, as input for the next."""
    return Graph(out.offsets[: num_states + 1], out.arcs[: out.offsets[num_states]], out.final[:num_states])


@helper
def unpack(arc: np.void) -> tuple[int, int, float, int]:
    """ilabel, olabel, weight and nextstate as 64-bit numbers, so that helpers are compiled for one type."""
    ilabel, olabel, nextstate = np.int64(arc["ilabel"]), np.int64(arc["olabel"]), np.int64(arc["nextstate"])
    return ilabel, olabel, np.float64(arc["weight"]), nextstate  # type: ignore[return-value]


@helper
def add_state(out: Graph, state: int, final: float) -> None:
    """Begin the next state of `out`; the arcs that are added now are its own."""
    if state >= len(out.final):
        raise Full
    out.offsets[0] = 0
    out.offsets[state + 1], out.final[state] = out.offsets[state], final


@helper
def add_arc(out: Graph, state: int, arc: tuple[int, int, float, int]) -> None:
    index = out.offsets[state + 1]
    if index >= len(out.arcs):
        raise Full
    record = out.arcs[index]
    record["ilabel"], record["olabel"], record["weight"], record["nextstate"] = arc
    out.offsets[state + 1] = index + 1


@helper
def mix(value: int) -> int:
    """The SplitMix64 finaliser: a one-to-one map of 64-bit integers that looks random."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@helper
def begin(graph: Graph, out: Graph, ints: np.ndarray) -> None:
    """Start an operation on `graph`: the key 0 becomes state 0, unless `graph` is empty."""
    if len(graph.final) > ints.shape[1]:
        raise Full
    out.offsets[0] = ints[_COUNT, 0] = 0
    if len(graph.final):
        intern(ints, ZERO)


@helper
def num_keys(ints: np.ndarray) -> int:
    return ints[_COUNT, 0]


@helper
def intern(ints: np.ndarray, key: int) -> int:
    """The position of `key` in the row `KEYS`, to which it is added if new.

    The hash table is never cleared: an entry counts only if the key that it points to points back at it.
    """
    count, mask = ints[_COUNT, 0], ints.shape[1] - 1
    slot = mix(key) & mask
    while 0 <= ints[_TABLE, slot] < count and ints[_SLOTS, ints[_TABLE, slot]] == slot:
        if ints[KEYS, ints[_TABLE, slot]] == key:
            return ints[_TABLE, slot]
        slot = (slot + 1) & mask
    if 2 * count > mask:
        raise Full
    ints[_TABLE, slot], ints[_SLOTS, count], ints[KEYS, count] = count, slot, key
    ints[_COUNT, 0] = count + 1
    return count


@helper
def trim(out: Graph, num_states: int, ints: np.ndarray) -> int:
    """Remove the states that cannot reach a final state. Returns how many are left."""
    if out.offsets[num_states] > ints.shape[1] or num_states > ints.shape[1]:
        raise Full
    last_in, earlier_in, source, stack, number = SCRATCH, SCRATCH + 1, SCRATCH + 2, SCRATCH + 3, KEYS
    size = 0
    for state in range(num_states):
        ints[last_in, state] = ints[number, state] = -1
    for state in range(num_states):
        for index in range(out.offsets[state], out.offsets[state + 1]):
            target = out.arcs[index]["nextstate"]
            ints[source, index], ints[earlier_in, index] = state, ints[last_in, target]
            ints[last_in, target] = index
        if out.final[state] < np.inf:
            ints[number, state], ints[stack, size] = 0, state
            size += 1
    while size:
        size -= 1
        index = ints[last_in, ints[stack, size]]
        while index >= 0:
            state = ints[source, index]
            if ints[number, state] < 0:
                ints[number, state], ints[stack, size] = 0, state
                size += 1
            index = ints[earlier_in, index]
    return _keep(out, ints[number, :num_states])


@helper
def _keep(out: Graph, number: np.ndarray) -> int:
    """Keep the states whose entry in `number` is not negative."""
    num_kept = size = index = 0
    for state in range(len(number)):
        if number[state] >= 0:
            number[state] = num_kept
            num_kept += 1
    for state in range(len(number)):
        while index < out.offsets[state + 1]:
            target = number[out.arcs[index]["nextstate"]]
            if target >= 0:
                out.arcs[size] = out.arcs[index]
                out.arcs[size]["nextstate"] = target
                size += 1
            index += 1
        if number[state] >= 0:
            out.offsets[number[state] + 1], out.final[number[state]] = size, out.final[state]
    return num_kept

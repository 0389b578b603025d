"""The body of OpenFst's "ngram" FST type, which holds a back-off model in half the room of a plain FST.

The states form a tree in breadth-first order, in which a history's parent is the history without its oldest
word, and so the state that it backs off to. State 0 is the empty history and state 1 the start. Arcs do not
record where they lead: to the longest history that the tree has. After three uint64 counts (S states, A word
arcs, F final states) come

    bits, each set padded to 64    1 0, then for each state a 1 for each child and a 0
                                   0, then for each state a 1 for each word arc and a 0
                                   for each state, whether it is final
    int32                          the oldest word of each state [S + 1], the word of each arc [A]
    float32                        costs of backing off [S + 1], of ending [F] and of the arcs [A + 1]
"""

import struct
from typing import NamedTuple

import numpy as np

from chain.io.stream import MAX_DIMENSION, Reader, Writer

_COUNTS = struct.Struct("<QQQ")
_MAX_HISTORY = 64


class NgramTables(NamedTuple):
    """By state: parent (0 for state 0), oldest word (0 for <s>), back-off and final cost, and number of arcs.

    By arc, sorted by state and word: word and cost.
    """

    parent: np.ndarray
    oldest: np.ndarray
    backoff: np.ndarray
    final: np.ndarray
    counts: np.ndarray
    words: np.ndarray
    costs: np.ndarray

    def targets(self) -> np.ndarray:
        """int32, by arc: the state that it leads to."""
        keys = np.append(self.parent[1:] << 32 | self.oldest[1:], np.iinfo(np.int64).max)
        sources = np.repeat(np.arange(len(self.counts)), self.counts)
        targets, moving, words = np.zeros(len(sources), np.int32), np.arange(len(sources)), self.words
        history = (self.parent == 0) * np.arange(len(self.parent))  # by state, its end of one word, then two
        while moving.size:
            wanted = targets[moving].astype(np.int64) << 32 | words
            found = np.searchsorted(keys, wanted)
            targets[moving[keys[found] == wanted]] = found[keys[found] == wanted] + 1
            moving, ends = moving[keys[found] == wanted], _inherited(history, self.parent)
            moving = moving[ends[sources[moving]] > 0]
            words = self.oldest[ends[sources[moving]]]
            history = (history[self.parent] > 0) * np.arange(len(self.parent))
        return targets

    @classmethod
    def read(cls, reader: Reader) -> "NgramTables":
        damaged = reader.error("the tables of an n-gram FST disagree; the file is damaged")
        num_states, num_arcs, num_final = reader.unpack(_COUNTS)
        if not (2 <= num_states <= MAX_DIMENSION and num_arcs <= MAX_DIMENSION and num_final <= num_states):
            raise damaged
        tree, futures, is_final = (
            np.unpackbits(reader.array(np.uint8, -(-size // 64) * 8), count=size, bitorder="little")
            for size in (2 * num_states + 1, num_arcs + num_states + 1, num_states)
        )
        oldest, words = reader.array(np.int32, num_states + 1)[:-1], reader.array(np.int32, num_arcs)
        backoff, ends, costs = (
            reader.array(np.float32, n) for n in (num_states + 1, num_final, num_arcs + 1)
        )
        children, counts = (np.diff(np.flatnonzero(bits == 0)) - 1 for bits in (tree, futures))
        if (len(children), len(counts), is_final.sum()) != (num_states, num_states, num_final):
            raise damaged
        parent = np.append(0, np.repeat(np.arange(num_states), children))
        if len(parent) != num_states or counts.sum() != num_arcs or oldest[1:].min() < 0:
            raise damaged
        deepest = num_states - 1
        for _ in range(_MAX_HISTORY):
            deepest = parent[deepest]
        if deepest or (np.diff(parent[1:] << 32 | oldest[1:]) <= 0).any():
            raise damaged
        final = np.full(num_states, np.inf, np.float32)
        final[is_final == 1] = ends
        return cls(parent, oldest, backoff[:-1], final, counts, words, costs[:-1])

    def write(self, writer: Writer) -> None:
        is_final = self.final < np.inf
        children = np.bincount(self.parent[1:], minlength=len(self.parent))
        writer.raw(_COUNTS.pack(len(self.parent), len(self.words), is_final.sum()))
        for bits in (_unary(np.append(1, children)), _unary(np.append(0, self.counts)), is_final):
            writer.raw(np.packbits(np.pad(bits, (0, -len(bits) % 64)), bitorder="little").tobytes())
        for values in ([-1], self.oldest[1:], [0], self.words):
            writer.raw(np.asarray(values, "<i4").tobytes())
        for costs in ([np.inf], self.backoff[1:], [0], self.final[is_final], self.costs, [0]):
            writer.raw(np.asarray(costs, "<f4").tobytes())


def _inherited(values: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """By state, its value or else the nearest of its ancestors' that is not 0."""
    for _ in range(_MAX_HISTORY):
        before, values = values, np.where(values > 0, values, values[parent])
        if np.array_equal(before, values):
            break
    return values


def _unary(counts: np.ndarray) -> np.ndarray:
    bits = np.ones(counts.sum() + len(counts), bool)
    bits[np.cumsum(counts + 1) - 1] = False
    return bits

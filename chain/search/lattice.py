"""The lattice that a search leaves, and its best path under an LM weight and an insertion penalty."""

from dataclasses import dataclass

import numpy as np

from chain.io.fst import offsets_of
from chain.io.lattice import CompactLattice
from chain.search.weights import Weights
from cudamatrix.jit import jit

LINK = np.dtype(
    [
        ("source", "i4"),
        ("target", "i4"),
        ("transition_id", "i4"),
        ("word", "i4"),
        ("graph", "f4"),
        ("acoustic", "f4"),
    ]
)


@dataclass(frozen=True)
class Lattice:
    """States are in topological order from the start, 0, and `links` (LINK) are sorted by source.

    final: float32 (states,), inf where not final. If no final state of the graph was reached, the lattice is
    not `is_complete` and all its last states are final.
    """

    links: np.ndarray
    final: np.ndarray
    is_complete: bool

    @classmethod
    def from_links(cls, links: np.ndarray, final: np.ndarray, is_complete: bool) -> "Lattice":
        """From links in which those into a state precede those out of it. They are renumbered in place."""
        last_arrival = np.full(len(final), -1)
        np.maximum.at(last_arrival, links["target"], np.arange(len(links)))
        order = np.argsort(last_arrival, kind="stable")
        rank = np.argsort(order)
        links["source"], links["target"] = rank[links["source"]], rank[links["target"]]
        return cls(links[np.argsort(links["source"], kind="stable")], final[order], is_complete)

    @classmethod
    def from_compact(cls, lattice: CompactLattice, is_complete: bool) -> "Lattice":
        """From one whose states are in topological order. An arc's first link takes its word and costs."""
        fst, last = lattice.fst, lattice.fst.num_states
        ends = np.flatnonzero(fst.final < np.inf)
        source = np.concatenate([fst.sources, ends])
        order = np.argsort(source, kind="stable")

        def column(on_arcs: np.ndarray, at_ends: np.ndarray | int) -> np.ndarray:
            return np.concatenate([on_arcs, np.broadcast_to(at_ends, len(ends))])[order]

        strings = column(np.arange(fst.num_arcs), fst.num_arcs + ends)
        lengths = np.diff(lattice.string_offsets)[strings]
        bounds = offsets_of(np.maximum(lengths, 1))
        links, firsts = np.zeros(bounds[-1], LINK), bounds[:-1]
        links["target"] = last + 1 + np.arange(len(links))
        links["source"] = links["target"] - 1
        links["source"][firsts] = source[order]
        links["target"][bounds[1:] - 1] = column(fst.arcs["nextstate"], last)
        links["word"][firsts] = column(fst.arcs["olabel"], 0)
        links["graph"][firsts] = column(fst.arcs["weight"], fst.final[ends])
        links["acoustic"][firsts] = column(lattice.acoustic, lattice.final_acoustic[ends])
        steps = np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)
        ids = lattice.strings[np.repeat(lattice.string_offsets[strings], lengths) + steps]
        links["transition_id"][np.repeat(firsts, lengths) + steps] = ids
        used = np.zeros(last + 1 + len(links), bool)
        used[0] = used[links["target"]] = True
        number = np.cumsum(used) - 1
        links["source"], links["target"] = number[links["source"]], number[links["target"]]
        final = np.full(number[-1] + 1, np.inf, np.float32)
        final[number[last]] = 0
        return cls.from_links(links, final, is_complete)

    def best_path(self, weights: Weights) -> np.ndarray:
        """Its links (LINK), in order."""
        scale, penalty = float(weights.lm_weight), float(weights.word_ins_penalty)
        return self.links[_best_path(self.links, self.final, scale, penalty)]

    def only_best_path(self) -> "Lattice":
        path = self.best_path(Weights())
        final = np.full(len(path) + 1, np.inf, np.float32)
        final[-1] = self.final[path["target"][-1] if len(path) else 0]
        path["source"], path["target"] = np.arange(len(path)), np.arange(1, len(final))
        return Lattice(path, final, self.is_complete)


@jit()
def _best_path(links: np.ndarray, final: np.ndarray, lm_weight: float, penalty: float) -> np.ndarray:
    to_end, leaving = np.empty(len(final)), np.empty(len(final), np.int32)
    for state in range(len(final)):
        to_end[state], leaving[state] = lm_weight * final[state], -1
    for index in range(len(links) - 1, -1, -1):
        link = links[index]
        cost = lm_weight * (link.graph + penalty * (link.word != 0)) + link.acoustic + to_end[link.target]
        if cost < to_end[link.source]:
            to_end[link.source], leaving[link.source] = cost, index
    path, length, index = np.empty(len(final), np.int32), 0, leaving[0]
    while index >= 0:
        path[length], length, index = index, length + 1, leaving[links[index].target]
    return path[:length]

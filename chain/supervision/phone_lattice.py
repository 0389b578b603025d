"""Phones with their times: what an alignment or a lattice says about an utterance."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chain.errors import DataError
from chain.fst.acceptors import remove_epsilons
from chain.fst.builder import Graph, build, kernel, to_fst, to_graph, unpack
from chain.fst.determinize import costs_to_end
from chain.fst.fst_batch import ranges
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import ARC, Fst
from chain.io.lattice import CompactLattice
from chain.supervision.supervision import MAX_FRAMES

INSIDE_WORD = -1
ALTERNATIVE = np.dtype([(name, "<i4") for name in ("source", "target", "phone", "first", "end")])


class PhoneAlignment(NamedTuple):
    """The best path's phones [k] and their durations [k] in frames.

    words [k]: the word that each phone begins, 0 for a silence between words, or else INSIDE_WORD.
    alternatives: the arcs of all good paths by source state, each with its frames. Empty if none were sought.
    """

    phones: np.ndarray
    durations: np.ndarray
    words: np.ndarray
    alternatives: np.ndarray = np.empty(0, ALTERNATIVE)

    @classmethod
    def without_words(cls, phones: np.ndarray, durations: np.ndarray) -> PhoneAlignment:
        return cls(phones, durations, np.full(len(phones), INSIDE_WORD))

    def lattice(self) -> PhoneLattice:
        if not len(arcs := self.alternatives):
            return PhoneLattice.from_alignment(self.phones, self.durations)
        final = np.full(max(arcs["source"].max(), arcs["target"].max()) + 1, np.inf)
        final[arcs["target"][arcs["end"] == self.durations.sum()]] = 0
        fst = Fst.from_arcs(arcs["source"], arcs["target"], arcs["phone"], 0, 0, final)
        return PhoneLattice(to_graph(fst), np.column_stack([arcs["first"], arcs["end"]]).astype(np.int64))

    def spoken_words(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each word, or 0 for a silence, with its phones."""
        phones, starts = self.phones.tolist(), np.flatnonzero(self.words != INSIDE_WORD).tolist()
        return [(int(self.words[a]), tuple(phones[a:b])) for a, b in pairwise([*starts, len(phones)])]


@dataclass(frozen=True)
class PhoneLattice:
    """An epsilon-free acceptor of phones. spans [arcs, 2]: each arc's first frame, and its last + 1."""

    graph: Graph
    spans: np.ndarray

    @property
    def num_frames(self) -> int:
        return int(self.spans.max())

    @classmethod
    def from_times(cls, graph: Graph, times: np.ndarray) -> PhoneLattice:
        """From the frame at which each state lies."""
        return cls(graph, np.column_stack([times[to_fst(graph).sources], times[graph.arcs["nextstate"]]]))

    @classmethod
    def from_alignment(cls, phones: ArrayLike, durations: ArrayLike) -> PhoneLattice:
        frames = np.asarray(durations, np.int64)
        if not len(frames) or frames.min() <= 0 or frames.sum() > MAX_FRAMES:
            raise DataError(
                f"an alignment needs phones of at least one frame, and at most {MAX_FRAMES} frames"
            )
        size = len(frames)
        arcs, final = np.zeros(size, ARC), np.full(size + 1, np.inf, np.float32)
        arcs["ilabel"], arcs["nextstate"], final[-1] = phones, np.arange(1, size + 1), 0
        offsets, times = np.arange(size + 2), np.zeros(size + 1, np.int64)
        offsets[-1], times[1:] = size, frames.cumsum()
        return cls.from_times(Graph(offsets, arcs, final), times)

    @classmethod
    def from_phones(cls, lattice: CompactLattice, lm_scale: float = 0.0) -> PhoneLattice:
        """From the output of `lattice-align-phones --replace-output-symbols=true`.

        Graph costs are kept at `lm_scale`, pushed towards the start so that the best path costs nothing.
        """
        fst = lattice.fst
        if not fst.arcs["ilabel"].all() or not lattice.arc_lengths.all() or lattice.final_lengths.any():
            raise DataError(
                "the lattice is not one of phones; see lattice-align-phones --replace-output-symbols"
            )
        graph, times, remaining = _timed(fst, lattice.arc_lengths)
        arcs, is_final = graph.arcs, graph.final < np.inf
        arcs["weight"] = lm_scale * (
            arcs["weight"] + remaining[arcs["nextstate"]] - remaining[to_fst(graph).sources]
        )
        graph.final[is_final] = lm_scale * (graph.final - remaining)[is_final]
        return cls.from_times(graph, times)

    @classmethod
    def from_words(cls, lattice: CompactLattice, transition_model: TransitionModel) -> PhoneLattice:
        """From any lattice of `transition_model`'s transition-ids, such as those of `align_fmllr_lats.sh`.

        The result has the lattice's phone sequences and times, and no costs.
        """
        ids, model = lattice.strings, transition_model
        if not 0 < ids.min(initial=1) <= ids.max(initial=1) <= model.num_transition_ids:
            raise DataError(
                f"the lattice has transition-ids up to {ids.max()}, but its model has "
                f"{model.num_transition_ids}; use the final.mdl that made the lattices"
            )
        positions = np.flatnonzero((model.hmm_state[ids] == 0) & ~model.is_self_loop[ids])
        starts, start_times, num_frames = _phone_starts(lattice, positions)
        # A state of `starts` lies just after a phone's first frame; the lattice's lies just before it.
        marked = np.zeros(starts.num_states, np.int64)
        marked[starts.arcs["nextstate"]] = starts.arcs["ilabel"] - 1
        times, phones = start_times[marked], model.phone[ids[positions[marked]]]
        if starts.final[0] < np.inf or start_times[starts.arcs["ilabel"][: starts.offsets[1]] - 1].any():
            raise DataError("the lattice starts inside a phone; use the final.mdl that made the lattices")
        last, inner = np.flatnonzero(starts.final < np.inf), slice(starts.offsets[1], None)
        source = np.append(starts.sources[inner], last)
        target = np.append(starts.arcs["nextstate"][inner], np.full(len(last), starts.num_states))
        times = np.append(times, num_frames)
        times[0] = 0
        number = np.cumsum(times > 0) * (times > 0)  # the phones of frame 0 share the start state
        final = np.append(np.full(number[-1], np.inf), 0)
        fst = Fst.from_arcs(number[source], number[target], phones[source], 0, 0, final)
        return cls.from_times(to_graph(fst), np.append(0, times[times > 0]))


def _phone_starts(lattice: CompactLattice, positions: np.ndarray) -> tuple[Fst, np.ndarray, int]:
    """An acceptor of the sequences in which phones can start, each start's frame, and the number of frames.

    Label k + 1 stands for `lattice.strings[positions[k]]`.
    """
    fst, finals = lattice.fst, np.flatnonzero(lattice.fst.final < np.inf)
    end = fst.num_states  # final strings become arcs to this new state
    strings = np.append(np.arange(fst.num_arcs), fst.num_arcs + finals)
    source, target = (
        np.append(fst.sources, finals),
        np.append(fst.arcs["nextstate"], np.full(len(finals), end)),
    )
    begin, lengths = lattice.string_offsets[strings], np.diff(lattice.string_offsets)[strings]
    final = np.append(np.full(end, np.inf), 0)
    whole = Fst.from_arcs(source, target, lengths, 0, 0, final, fst.start if end else 0)
    times = _timed(whole, whole.arcs["ilabel"])[1]
    times[[0, whole.start]] = times[[whole.start, 0]]

    # Each arc becomes a chain: one labelled arc and new state for each phone that starts in it, then epsilon.
    first = np.searchsorted(positions, begin)
    counts = np.searchsorted(positions, begin + lengths) - first
    marks, owner = ranges(first, counts), np.repeat(np.arange(len(counts)), counts)
    if not len(marks):
        raise DataError("the lattice has no phones; align the utterance again")
    start_times = np.zeros(len(positions), np.int64)
    start_times[marks] = times[source[owner]] + positions[marks] - begin[owner]
    before_mark = np.where(marks == first[owner], source[owner], end + marks)
    before_end = np.where(counts > 0, end + first + counts, source)
    labels = np.append(marks + 1, np.zeros_like(source))
    final = np.append(final, np.full(len(positions), np.inf))
    chains = Fst.from_arcs(
        np.append(before_mark, before_end),
        np.append(end + 1 + marks, target),
        labels,
        0,
        0,
        final,
        whole.start,
    )
    return to_fst(build(remove_epsilons, to_graph(chains))), start_times, int(times[end])


def _timed(fst: Fst, arc_lengths: np.ndarray) -> tuple[Graph, np.ndarray, np.ndarray]:
    """`fst` with its arcs' lengths as output labels; each state's time, and its least cost of finishing."""
    arcs = fst.arcs.copy()
    arcs["olabel"] = arc_lengths
    graph = to_graph(Fst(fst.start, fst.offsets, arcs, fst.final))
    costs, (order, waiting, times) = np.zeros(fst.num_states), np.zeros((3, fst.num_states), np.int64)
    is_acyclic = 0 < costs_to_end(graph, costs, order, waiting) == fst.num_states
    if not is_acyclic or (arcs["nextstate"] == fst.sources).any() or np.isinf(costs).any():
        raise DataError("the lattice is empty, cyclic or has states on no path; create it again")
    _add_up_times(graph, order, times)
    arrivals = times[to_fst(graph).sources] + graph.arcs["olabel"]
    if (arrivals != times[graph.arcs["nextstate"]]).any() or (
        times[graph.final < np.inf] != times.max()
    ).any():
        raise DataError("the paths of the lattice differ in length; create it again")
    return graph, times, costs


@kernel
def _add_up_times(graph: Graph, order: np.ndarray, times: np.ndarray) -> None:
    for state in order:
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            _, length, _, target = unpack(graph.arcs[index])
            times[target] = times[state] + length

"""Numerators that follow an alignment, give or take a few frames.

1. The utterance's phones are expanded into HMMs and unrolled over time, where a phone may occupy a frame only
   if the alignment has that phone within the tolerance. This is Kaldi's whole-utterance supervision.
2. A chunk is the part between two frames. It may start in any state of its first frame, and end in any of its
   last.
3. A constrained chunk keeps those limits on every frame. An unconstrained one keeps only its sequences of HMM
   states, each of any duration; the first may also have begun before the chunk. Its graph is much smaller.
4. Either is then normalised (`chain.supervision.normalization`).
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.errors import DataError, OptionError
from chain.fst.acceptors import intersect
from chain.fst.builder import (
    KEYS,
    SCRATCH,
    Full,
    Graph,
    Room,
    Workspace,
    add_arc,
    add_state,
    begin,
    build,
    copy_out,
    kernel,
    mix,
    trim,
    unpack,
    used,
    with_room,
)
from chain.fst.determinize import determinize, minimize
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst
from chain.options import option
from chain.supervision.hmm_expansion import HmmExpander, self_loop_ids
from chain.supervision.normalization import Normalizer
from chain.supervision.phone_lattice import PhoneLattice


@dataclass(frozen=True)
class SupervisionOptions:
    left_tolerance: int = option(5, "Frames by which a phone may start early, before subsampling", minimum=0)
    right_tolerance: int = option(5, "Frames by which a phone may end late, before subsampling", minimum=0)
    frame_subsampling_factor: int = option(1, "Frames of the alignment for each output frame", minimum=1)


class PdfLabels(NamedTuple):
    """By transition-id: its pdf + 1, that of the self-loop that may follow it or 0, and whether it is one."""

    label: np.ndarray
    loop_label: np.ndarray
    is_self_loop: np.ndarray
    num_pdfs: int

    @classmethod
    def of(cls, model: TransitionModel) -> "PdfLabels":
        label = model.pdf.astype(np.int64) + 1
        return cls(
            label,
            label[self_loop_ids(model)[model.tuple_index + 1]],
            model.is_self_loop.copy(),
            model.num_pdfs,
        )


class Unroller:
    """Step 1. Labels are pdf + 1, or transition-ids, which step 3 needs for unconstrained chunks."""

    def __init__(
        self, tree: Tree, transition_model: TransitionModel, opts: SupervisionOptions, convert_to_pdfs: bool
    ) -> None:
        if opts.left_tolerance + opts.right_tolerance + 1 < opts.frame_subsampling_factor:
            raise OptionError(
                f"with tolerances of {opts.left_tolerance} and {opts.right_tolerance} frames, a phone "
                f"can fall between output frames that are {opts.frame_subsampling_factor} apart; "
                "raise the tolerances"
            )
        self._opts = opts
        self._expander = HmmExpander(tree, transition_model, transition_scale=0.0)
        self._phone = transition_model.phone.astype(np.int64)
        self._label = (
            np.arange(len(self._phone)) if not convert_to_pdfs else PdfLabels.of(transition_model).label
        )
        self.label_dim = transition_model.num_pdfs if convert_to_pdfs else transition_model.num_transition_ids

    def num_frames(self, lattice: PhoneLattice) -> int:
        return -(-lattice.num_frames // self._opts.frame_subsampling_factor)

    def unroll(self, lattice: PhoneLattice, source: str = "the alignment") -> Graph:
        """Empty if there are too many phones for the frames."""
        opts = self._opts
        hmms = self._expander.expand(lattice.graph, source)
        allowed = np.zeros((self._phone[-1] + 1, self.num_frames(lattice)), np.bool_)
        window = opts.left_tolerance, opts.right_tolerance, opts.frame_subsampling_factor
        arguments = lattice.graph, lattice.spans, window, allowed, self._phone, self._label
        return build(_unroll, hmms, *arguments)


class ChunkCompiler:
    """All four steps. Threads may share one, and run in parallel."""

    def __init__(
        self,
        tree: Tree,
        transition_model: TransitionModel,
        normalization_fst: Fst,
        opts: SupervisionOptions,
        *,
        constrained: bool = False,
    ) -> None:
        self._unroller = Unroller(tree, transition_model, opts, convert_to_pdfs=constrained)
        self._normalizer = Normalizer(normalization_fst)
        self._normalizer.check(transition_model.num_pdfs)
        self._labels, self._constrained = PdfLabels.of(transition_model), constrained

    def chunks(self, lattice: PhoneLattice, starts: Sequence[int], widths: Sequence[int]) -> list[Fst | None]:
        """The numerators of chunks given in output frames: epsilon-free, normalised, with labels pdf + 1.

        None stands for a chunk with no path: it has too many phones, or none that the phone LM allows.
        """
        num_frames = self._unroller.num_frames(lattice)
        spans = np.array([starts, widths], np.int64).cumsum(axis=0)
        if not ((spans[0] >= 0) & (spans[0] < spans[1]) & (spans[1] <= num_frames)).all():
            raise DataError(
                f"chunks at {list(starts)} of widths {list(widths)} do not fit {num_frames} frames"
            )
        graph = self._unroller.unroll(lattice)
        if not len(graph.final):
            return [None] * len(starts)
        arguments = graph, frame_starts(graph), spans, self._constrained, self._labels, self._normalizer.graph
        places = np.zeros((len(starts) + 1, 2), np.int64)

        def attempt(room: Room) -> list[Fst | None]:
            _chunks(*arguments, room.spare, room.out, places, room.work)
            num_states, num_arcs = places[-1]
            room.out.offsets[num_states] = num_arcs
            offsets, arcs, final = copy_out(room.out, num_states)
            return [
                Fst(0, offsets[state:end], arcs[arc:last], final[state : end - 1]) if last > arc else None
                for (state, arc), (end, last) in itertools.pairwise(places.tolist())
            ]

        return with_room(attempt)


def frame_starts(graph: Graph) -> np.ndarray:
    """[frames + 2]: the first state of each frame boundary, then the number of states.

    Empty unless every arc takes one frame, and the states are in order of time and all on complete paths.
    """
    starts, is_entered = np.zeros((2, len(graph.final) + 2), np.int64)
    return starts[: _frame_starts(graph, starts, is_entered)]


@kernel
def _frame_starts(graph: Graph, starts: np.ndarray, is_entered: np.ndarray) -> int:
    t, starts[1], is_entered[0] = 0, 1, 1
    while starts[t] < starts[t + 1] <= len(graph.final):
        end = starts[t + 2] = starts[t + 1]
        for state in range(starts[t], end):
            has_arcs = graph.offsets[state] < graph.offsets[state + 1]
            if not is_entered[state] or has_arcs != (end < len(graph.final)):
                return 0
            for index in range(graph.offsets[state], graph.offsets[state + 1]):
                label, _, _, target = unpack(graph.arcs[index])
                if target < end or label == 0:
                    return 0
                starts[t + 2], is_entered[target] = max(starts[t + 2], target + 1), 1
        t += 1
    return t + 1


@kernel
def _chunks(
    graph: Graph,
    starts: np.ndarray,
    spans: np.ndarray,
    constrained: bool,
    labels: PdfLabels,
    normalization: Graph,
    spare: tuple[Graph, Graph],
    out: Graph,
    places: np.ndarray,
    work: Workspace,
) -> None:
    """Chunk n goes to `out` from the state and arc `places[n]` on, with one unused state after it."""
    a, b = spare
    for n in range(spans.shape[1]):
        state, arc = places[n, 0], places[n, 1]
        if state >= len(out.final):
            raise Full
        chunk = Graph(out.offsets[state:], out.arcs[arc:], out.final[state:-1])
        if constrained:
            size = cut(graph, starts, spans[0, n], spans[1, n], b, work)
            size = intersect(used(b, size), normalization, a, work)
        else:
            size = relax(graph, starts, spans[0, n], spans[1, n], labels, a, work)
        size = determinize(used(a, size), b, work)
        size = minimize(used(b, size), chunk if constrained else a, work)
        if not constrained:
            size = intersect(used(a, size), normalization, chunk, work)
        places[n + 1, 0], places[n + 1, 1] = state + size + 1, arc + chunk.offsets[size]


@kernel
def _unroll(
    hmms: Graph,
    phones: Graph,
    spans: np.ndarray,
    window: tuple[int, int, int],
    allowed: np.ndarray,
    phone_of: np.ndarray,
    label_of: np.ndarray,
    out: Graph,
    work: Workspace,
) -> int:
    """window: left and right tolerance, and subsampling factor. allowed: False [phones, output frames]."""
    left, right, factor = window
    num_frames = allowed.shape[1]
    for index in range(len(spans)):
        first, end = max(0, spans[index, 0] - left), spans[index, 1] + right
        for t in range(-(-first // factor), min(num_frames, -(-end // factor))):
            allowed[unpack(phones.arcs[index])[0], t] = True

    begin(hmms, out, work.ints)
    original, latest = work.ints[KEYS], work.ints[SCRATCH]  # a copy's state in `hmms`; a state's newest copy
    for state in range(len(hmms.final)):
        latest[state] = -1
    num_done, size = 0, min(1, len(hmms.final))
    for t in range(num_frames + 1):
        first_new = size
        for state in range(num_done, first_new):
            add_state(out, state, np.inf if t < num_frames else 0.0 + hmms.final[original[state]])
            for index in range(hmms.offsets[original[state]], hmms.offsets[original[state] + 1]):
                label, _, weight, target = unpack(hmms.arcs[index])
                if t < num_frames and allowed[phone_of[label], t]:
                    if latest[target] < first_new:
                        if size == len(original):
                            raise Full
                        latest[target], original[size] = size, target
                        size += 1
                    add_arc(out, state, (label_of[label], label_of[label], weight, latest[target]))
        num_done = first_new
    return trim(out, size, work.ints)


@kernel
def cut(graph: Graph, starts: np.ndarray, first: int, end: int, out: Graph, work: Workspace) -> int:
    """Step 2, in Kaldi's form: epsilons lead to the states of frame `first`, and there is one final state."""
    shift = starts[first] - 1
    last = starts[end] - shift
    for state in range(last + 1):
        add_state(out, state, np.inf if state < last else 0.0)
        if state == 0:
            for target in range(1, starts[first + 1] - shift):
                add_arc(out, state, (0, 0, 0.0, target))
        elif state < last:
            for index in range(graph.offsets[state + shift], graph.offsets[state + shift + 1]):
                label, _, weight, target = unpack(graph.arcs[index])
                add_arc(out, state, (label, label, weight, min(target - shift, last)))
    return last + 1


@kernel
def relax(
    graph: Graph, starts: np.ndarray, first: int, end: int, labels: PdfLabels, out: Graph, work: Workspace
) -> int:
    """Steps 2 and 3 for an unconstrained chunk, from transition-ids to pdfs; determinize the result.

    After the first frame, each unrolled self-loop becomes an epsilon, and each state gets a real self-loop.
    """
    shift = starts[first + 1] - 1
    size, loop_labels = starts[end + 1] - shift, work.ints[SCRATCH]
    if size > len(loop_labels):
        raise Full
    for state in range(size):
        is_last = state + shift >= starts[end]
        add_state(out, state, 0.0 if is_last else np.inf)
        low = graph.offsets[state + shift if state else starts[first]]
        for index in range(low, low if is_last else graph.offsets[state + shift + 1]):
            transition, _, weight, target = unpack(graph.arcs[index])
            label = 0 if state and labels.is_self_loop[transition] else labels.label[transition]
            add_arc(out, state, (label, label, weight, target - shift))
            loop_labels[target - shift] = labels.loop_label[transition]
        if state and loop_labels[state]:
            add_arc(out, state, (loop_labels[state], loop_labels[state], 0.0, state))
    return size


@kernel
def random_path(graph: Graph, starts: np.ndarray, first: int, seed: int, labels: np.ndarray) -> None:
    """Fill `labels` with those of a walk from frame `first` on that picks evenly among arcs."""
    low, high = graph.offsets[starts[first]], graph.offsets[starts[first + 1]]
    for t in range(len(labels)):
        labels[t], _, _, state = unpack(graph.arcs[low + mix(seed + t) % (high - low)])
        low, high = graph.offsets[state], graph.offsets[state + 1]

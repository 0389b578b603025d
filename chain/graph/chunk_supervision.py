"""Numerators that follow an alignment, give or take a few frames.

1. The utterance's phones are expanded into HMMs and unrolled over time, where a phone may occupy a frame only
   if the alignment has that phone within the tolerance. This is Kaldi's whole-utterance supervision.
2. A chunk is the part between two frames. It may start in any state of its first frame, and end in any of its
   last.
3. A constrained chunk keeps those limits on every frame. An unconstrained one keeps only its sequences of HMM
   states, each of any duration; the first may also have begun before the chunk. Its graph is much smaller.
4. Either is then normalised (`chain.graph.normalization`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.errors import DataError, OptionError
from chain.graph.acceptors import Graph, finish, intersect, kernel, mix, new_graph, to_fst, unpack
from chain.graph.determinize import determinize, minimize
from chain.graph.hmm_expansion import HmmExpander, self_loop_ids
from chain.graph.normalization import Normalizer
from chain.graph.phone_lattice import PhoneLattice
from chain.graph.transition_model import TransitionModel
from chain.graph.tree import Tree
from chain.io.fst import Fst
from chain.options import option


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

    @classmethod
    def of(cls, model: TransitionModel) -> "PdfLabels":
        label = model.pdf.astype(np.int64) + 1
        return cls(label, label[self_loop_ids(model)[model.tuple_index + 1]], model.is_self_loop.copy())


class Unroller:
    """Step 1. Labels are pdf + 1, or transition-ids, which step 3 needs for unconstrained chunks."""

    def __init__(
        self, tree: Tree, transition_model: TransitionModel, opts: SupervisionOptions, convert_to_pdfs: bool
    ) -> None:
        if opts.left_tolerance + opts.right_tolerance + 1 < opts.frame_subsampling_factor:
            raise OptionError(
                f"with tolerances of {opts.left_tolerance} and {opts.right_tolerance} frames, a phone can fall "
                f"between output frames that are {opts.frame_subsampling_factor} apart; raise the tolerances"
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

    def unroll(self, lattice: PhoneLattice) -> Graph:
        """Empty if there are too many phones for the frames."""
        opts = self._opts
        hmms = self._expander.expand(lattice.graph, "the alignment")
        allowed = np.zeros((self._phone[-1] + 1, self.num_frames(lattice)), np.bool_)
        window = opts.left_tolerance, opts.right_tolerance, opts.frame_subsampling_factor
        return _unroll(hmms, lattice.graph, lattice.times, window, allowed, self._phone, self._label)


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
        self._labels = None if constrained else PdfLabels.of(transition_model)

    def chunks(self, lattice: PhoneLattice, starts: Sequence[int], widths: Sequence[int]) -> list[Fst | None]:
        """The numerators of chunks given in output frames: epsilon-free, normalised, with labels pdf + 1.

        None stands for a chunk with no path: it has too many phones, or only sequences that the phone LM lacks.
        """
        num_frames = self._unroller.num_frames(lattice)
        spans = np.array([starts, widths], np.int64).cumsum(axis=0)
        if not ((0 <= spans[0]) & (spans[0] < spans[1]) & (spans[1] <= num_frames)).all():
            raise DataError(
                f"chunks at {list(starts)} of widths {list(widths)} do not fit {num_frames} frames"
            )
        graph = self._unroller.unroll(lattice)
        if not len(graph.final):
            return [None] * len(starts)
        if self._labels is None:
            graphs = _constrained_chunks(graph, spans, self._normalizer.graph)
        else:
            graphs = _unconstrained_chunks(graph, spans, self._labels, self._normalizer.graph)
        return [to_fst(chunk) if len(chunk.final) else None for chunk in graphs]


@kernel
def _constrained_chunks(graph: Graph, spans: np.ndarray, normalization: Graph) -> list[Graph]:
    firsts = first_states(graph)
    return [
        minimize(determinize(intersect(cut(graph, firsts, spans[0, n], spans[1, n]), normalization)))
        for n in range(spans.shape[1])
    ]


@kernel
def _unconstrained_chunks(
    graph: Graph, spans: np.ndarray, labels: PdfLabels, normalization: Graph
) -> list[Graph]:
    firsts = first_states(graph)
    return [
        intersect(
            minimize(determinize(relax(graph, firsts, spans[0, n], spans[1, n], labels))), normalization
        )
        for n in range(spans.shape[1])
    ]


@kernel
def _unroll(
    hmms: Graph,
    phones: Graph,
    times: np.ndarray,
    window: tuple[int, int, int],
    allowed: np.ndarray,
    phone_of: np.ndarray,
    label_of: np.ndarray,
) -> Graph:
    """window: left and right tolerance, and subsampling factor. allowed: all False [phones, output frames]."""
    left, right, factor = window
    num_frames = allowed.shape[1]
    for state in range(len(times)):
        for index in range(phones.offsets[state], phones.offsets[state + 1]):
            phone, _, _, target = unpack(phones.arcs[index])
            begin, end = max(0, times[state] - left), times[target] + right
            for t in range(-(-begin // factor), min(num_frames, -(-end // factor))):
                allowed[phone, t] = True

    arcs, states = new_graph()
    latest = np.full(len(hmms.final), -1)  # each state's most recent copy
    copies = [0]  # the state of `hmms` that each state of the result is a copy of
    for t in range(num_frames):
        first_new = len(copies)
        while len(states) < first_new:
            state = copies[len(states)]
            for index in range(hmms.offsets[state], hmms.offsets[state + 1]):
                label, _, weight, target = unpack(hmms.arcs[index])
                if allowed[phone_of[label], t]:
                    if latest[target] < first_new:
                        latest[target] = len(copies)
                        copies.append(target)
                    arcs.append((label_of[label], label_of[label], weight, latest[target]))
            states.append((len(arcs), np.inf))
    while len(states) < len(copies):
        states.append((len(arcs), 0.0 + hmms.final[copies[len(states)]]))
    return finish(arcs, states)


@kernel
def first_states(graph: Graph) -> np.ndarray:
    """[frames + 2]: the first state of each frame boundary, then the number of states.

    Empty unless every arc takes one frame, and the states are in order of time and all on complete paths.
    """
    firsts = np.full(len(graph.final) + 2, 0)
    is_entered = np.full(len(graph.final) + 1, 0)
    t, firsts[1], is_entered[0] = 0, 1, 1
    while firsts[t] < firsts[t + 1] <= len(graph.final):
        end = firsts[t + 2] = firsts[t + 1]
        for state in range(firsts[t], end):
            if not is_entered[state] or (graph.offsets[state] == graph.offsets[state + 1]) != (
                end == len(graph.final)
            ):
                return firsts[:0]
            for index in range(graph.offsets[state], graph.offsets[state + 1]):
                label, _, _, target = unpack(graph.arcs[index])
                if target < end or label == 0:
                    return firsts[:0]
                firsts[t + 2], is_entered[target] = max(firsts[t + 2], target + 1), 1
        t += 1
    return firsts[: t + 1]


@kernel
def cut(graph: Graph, firsts: np.ndarray, begin: int, end: int) -> Graph:
    """Step 2, in Kaldi's form: epsilons lead to the states of frame `begin`, and there is one final state."""
    arcs, states = new_graph()
    shift = firsts[begin] - 1
    for state in range(firsts[begin], firsts[begin + 1]):
        arcs.append((0, 0, 0.0, state - shift))
    states.append((len(arcs), np.inf))
    for state in range(firsts[begin], firsts[end]):
        for index in range(graph.offsets[state], graph.offsets[state + 1]):
            label, _, weight, target = unpack(graph.arcs[index])
            arcs.append((label, label, weight, min(target, firsts[end]) - shift))
        states.append((len(arcs), np.inf))
    states.append((len(arcs), 0.0))
    return finish(arcs, states)


@kernel
def relax(graph: Graph, firsts: np.ndarray, begin: int, end: int, labels: PdfLabels) -> Graph:
    """Steps 2 and 3 for an unconstrained chunk, from transition-ids to pdfs; determinize the result.

    After the first frame, each unrolled self-loop becomes an epsilon, and each state gets a real self-loop.
    """
    arcs, states = new_graph()
    shift = firsts[begin + 1] - 1
    loop_labels = np.full(firsts[end + 1] - shift, 0)
    for state in range(len(loop_labels)):
        first = graph.offsets[state + shift if state else firsts[begin]]
        last = graph.offsets[state + shift + 1] if state + shift < firsts[end] else first
        for index in range(first, last):
            transition, _, weight, target = unpack(graph.arcs[index])
            label = 0 if state and labels.is_self_loop[transition] else labels.label[transition]
            arcs.append((label, label, weight, target - shift))
            loop_labels[target - shift] = labels.loop_label[transition]
        if loop_labels[state]:
            arcs.append((loop_labels[state], loop_labels[state], 0.0, state))
        states.append((len(arcs), np.inf if state + shift < firsts[end] else 0.0))
    return finish(arcs, states)


@kernel
def random_path(graph: Graph, firsts: np.ndarray, begin: int, end: int, seed: int) -> np.ndarray:
    """int32 [end - begin]: the labels of a walk through a chunk that picks evenly among arcs."""
    labels = np.empty(end - begin, np.int32)
    first, last = graph.offsets[firsts[begin]], graph.offsets[firsts[begin + 1]]
    for t in range(end - begin):
        labels[t], _, _, state = unpack(graph.arcs[first + mix(seed + t) % (last - first)])
        first, last = graph.offsets[state], graph.offsets[state + 1]
    return labels

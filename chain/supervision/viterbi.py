"""The best paths through a transcript's graph, scored by Gaussian mixtures.

The forward pass keeps, for each frame, the states within a beam of the best, and scores only their pdfs. The
backward pass finds the best way on from each. Together they give the best path through every labelled arc,
so that one search yields both the alignment and how much worse each other pronunciation or silence is.

All arcs into a state have one pdf, as in any graph of conventional HMMs with Kaldi's reordered transitions.
"""

from typing import NamedTuple

import numpy as np

from chain.fst.builder import Graph
from chain.hmm.gmm import Mixtures, best_gaussian, compiled, extend

ACOUSTIC_SCALE = 0.1  # of log-likelihoods, beside the lexicon's costs and the beams
_WIDER, _ATTEMPTS = 4, 3
_TOKENS_A_FRAME = (64, 1024)

_TOKEN = np.dtype(
    [("state", "i4"), ("arc", "i4"), ("next", "i4"), ("end", "i4"), ("emission", "f4"), ("score", "f8")],
    align=True,
)
_LOST, _FULL, _FOUND = range(3)


class Paths(NamedTuple):
    """arcs [frames]: those of the best path.

    By output label, for the best path that has it: `excess`, its cost above the best path's or infinity, and
    `spans` [labels, 2], the frames at which it takes that label and the next one.
    """

    arcs: np.ndarray
    excess: np.ndarray
    spans: np.ndarray


def best_paths(
    graph: Graph, pdfs: np.ndarray, model: Mixtures, frames: np.ndarray, beam: float
) -> Paths | None:
    """`pdfs` are by input label. The beam widens until a path is complete; None if none is."""
    num_labels = int(graph.arcs["olabel"].max(initial=0)) + 1
    paths = Paths(
        np.empty(len(frames), np.int64), np.full(num_labels, np.inf), np.zeros((num_labels, 2), int)
    )
    starts, slots = np.zeros(len(frames) + 2, np.int64), np.empty(len(graph.final), np.int64)
    scored, z = np.empty((len(model.offsets), 2)), np.empty(model.gaussians.shape[1], np.float32)
    for attempt in range(_ATTEMPTS):
        for room in _TOKENS_A_FRAME:
            tokens = np.empty(room * len(frames) + len(graph.final), _TOKEN)
            slots[:], scored[:] = -1, -1
            width = float(beam * _WIDER**attempt)
            outcome = _forward(graph, pdfs, model, frames, width, tokens, starts, slots, scored, z)
            if outcome != _FULL:
                break
        if outcome == _FOUND:
            slots[:] = -1
            _backward(graph, tokens, starts, slots, paths)
            return paths._replace(excess=paths.excess - tokens[0]["score"])
    return None


@compiled
def _forward(
    graph: Graph,
    pdfs: np.ndarray,
    model: Mixtures,
    frames: np.ndarray,
    beam: float,
    tokens: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    scored: np.ndarray,
    z: np.ndarray,
) -> int:
    """The tokens from `starts[t]` on have taken t frames. A score is the least cost of arriving.

    slots: each state's newest token. scored: by pdf, the frame at which it was last scored, and that cost.
    """
    tokens[0].state, tokens[0].score = 0, 0.0
    starts[1], size, limit = 1, 1, np.inf
    for t in range(len(frames)):
        extend(frames[t], z)
        least = np.inf
        for token in tokens[starts[t] : starts[t + 1]]:
            if token.score > limit:
                continue
            for arc in graph.arcs[graph.offsets[token.state] : graph.offsets[token.state + 1]]:
                if slots[arc.nextstate] < starts[t + 1]:
                    if size == len(tokens):
                        return _FULL
                    pdf = pdfs[arc.ilabel]
                    if scored[pdf, 0] != t:
                        found = best_gaussian(model.gaussians, model.offsets[pdf], model.offsets[pdf + 1], z)
                        scored[pdf, 0], scored[pdf, 1] = t, -ACOUSTIC_SCALE * found[1]
                    new, slots[arc.nextstate] = tokens[size], size
                    new.state, new.emission, new.score = arc.nextstate, scored[pdf, 1], np.inf
                    size += 1
                target = tokens[slots[arc.nextstate]]
                target.score = min(target.score, token.score + arc.weight + target.emission)
                least = min(least, target.score)
        starts[t + 2], limit = size, least + beam
    for token in tokens[starts[len(frames)] : size]:
        if token.score + graph.final[token.state] < np.inf:
            return _FOUND
    return _LOST


@compiled
def _backward(graph: Graph, tokens: np.ndarray, starts: np.ndarray, slots: np.ndarray, paths: Paths) -> None:
    """Turns each token's score into the least cost of finishing, by its `arc` to the token `next`.

    A token's `end` is the frame at which that way on takes its first label.
    """
    num_frames = len(paths.arcs)
    for token in tokens[starts[num_frames] : starts[num_frames + 1]]:
        token.score, token.end = graph.final[token.state], num_frames
    for t in range(num_frames - 1, -1, -1):
        for number in range(starts[t + 1], starts[t + 2]):
            slots[tokens[number].state] = number
        for token in tokens[starts[t] : starts[t + 1]]:
            arrival, token.score = token.score, np.inf
            for index in range(graph.offsets[token.state], graph.offsets[token.state + 1]):
                arc = graph.arcs[index]
                number, label = slots[arc.nextstate], arc.olabel
                if not starts[t + 1] <= number < starts[t + 2]:
                    continue
                target = tokens[number]
                rest = target.score + arc.weight + target.emission
                if rest < token.score:
                    token.score, token.arc, token.next = rest, index, number
                    token.end = t if label else target.end
                if label and arrival + rest < paths.excess[label]:
                    paths.excess[label] = arrival + rest
                    paths.spans[label, 0], paths.spans[label, 1] = t, target.end
    number = 0
    for t in range(num_frames):
        paths.arcs[t], number = tokens[number].arc, tokens[number].next

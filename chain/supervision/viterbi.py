"""The best paths through a transcript's graph, scored by Gaussian mixtures.

The forward pass keeps, for each frame, the states within a beam of the best, and scores only their pdfs. That
gives the best path. A backward pass finds the best way on from each state, and so the best path through every
labelled arc: how much worse each other pronunciation or silence is.

All arcs into a state have one pdf, as in any graph of conventional HMMs with Kaldi's reordered transitions.
"""

from typing import NamedTuple

import numpy as np

from chain.fst.builder import Graph
from chain.hmm.gmm import WIDTH, Mixtures, best_gaussian, compiled, extend

ACOUSTIC_SCALE = 0.1  # of log-likelihoods, beside the lexicon's costs and the beams
_WIDER, _ATTEMPTS = 4, 3
_TOKENS_A_FRAME = (64, 1024)

_TOKEN = np.dtype(
    [("state", "i4"), ("arc", "i4"), ("source", "i4"), ("end", "i4"), ("emission", "f4"), ("score", "f8")],
    align=True,
)
_LOST, _FULL = -1, -2


class Paths(NamedTuple):
    """arcs [frames]: those of the best path.

    By output label, for the best path that has it: `excess`, its cost above the best path's or infinity, and
    `spans` [labels, 2], the frames at which it takes that label and the next one.
    """

    arcs: np.ndarray
    excess: np.ndarray
    spans: np.ndarray


def best_path(
    graph: Graph, pdfs: np.ndarray, model: Mixtures, frames: np.ndarray, beam: float
) -> np.ndarray | None:
    """Its arc at each frame, or None if no path is complete. `pdfs` are by input label."""
    found = _search(graph, pdfs, model, frames, beam)
    return None if found is None else found[0]


def best_paths(
    graph: Graph, pdfs: np.ndarray, model: Mixtures, frames: np.ndarray, beam: float
) -> Paths | None:
    """`best_path`, and the best through each output label."""
    if (found := _search(graph, pdfs, model, frames, beam)) is None:
        return None
    arcs, tokens, starts = found
    num_labels = int(graph.arcs["olabel"].max(initial=0)) + 1
    excess, spans = np.full(num_labels, np.inf), np.zeros((num_labels, 2), int)
    _backward(*graph, tokens, starts, np.full(len(graph.final), -1), excess, spans)
    return Paths(arcs, excess - tokens[0]["score"], spans)


def _search(
    graph: Graph, pdfs: np.ndarray, model: Mixtures, frames: np.ndarray, beam: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The best path, and the tokens and starts of `_forward`. The beam widens until a path is complete."""
    path, starts = np.empty(len(frames), np.int64), np.zeros(len(frames) + 2, np.int64)
    slots, scored = np.empty(len(graph.final), np.int64), np.empty((len(model.offsets), 2))
    for attempt in range(_ATTEMPTS):
        for room in _TOKENS_A_FRAME:
            tokens = np.empty(room * len(frames) + len(graph.final), _TOKEN)
            scratch = tokens, starts, slots, scored, np.zeros(WIDTH, np.float32)
            # Named tuples are spread out, since Numba holds the interpreter for long to find their types.
            outcome = _forward(*graph, pdfs, *model, frames, float(beam * _WIDER**attempt), *scratch, path)
            if outcome != _FULL:
                break
        if outcome >= 0:
            return path, tokens, starts
    return None


@compiled
def _forward(
    offsets: np.ndarray,
    arcs: np.ndarray,
    final: np.ndarray,
    pdfs: np.ndarray,
    mixtures: np.ndarray,
    gaussians: np.ndarray,
    frames: np.ndarray,
    beam: float,
    tokens: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    scored: np.ndarray,
    z: np.ndarray,
    path: np.ndarray,
) -> int:
    """Returns the best path's last token. The tokens from `starts[t]` on have taken t frames.

    A token's score is the least cost of arriving, by its `arc` from the token `source`.
    slots: each state's newest token. scored: by pdf, the frame at which it was last scored, and that cost.
    """
    for state in range(len(slots)):
        slots[state] = -1
    for pdf in range(len(scored)):
        scored[pdf, 0] = -1
    tokens[0].state, tokens[0].score = 0, 0.0
    starts[1], size, limit = 1, 1, np.inf
    for t in range(len(frames)):
        extend(frames[t], z)
        least, first_new = np.inf, size
        for source in range(starts[t], first_new):
            token = tokens[source]
            if token.score > limit:
                continue
            for index in range(offsets[token.state], offsets[token.state + 1]):
                arc = arcs[index]
                if slots[arc.nextstate] < first_new:
                    if size == len(tokens):
                        return _FULL
                    pdf = pdfs[arc.ilabel]
                    if scored[pdf, 0] != t:
                        found = best_gaussian(gaussians, mixtures[pdf], mixtures[pdf + 1], z)
                        scored[pdf, 0], scored[pdf, 1] = t, -ACOUSTIC_SCALE * found[1]
                    new, slots[arc.nextstate] = tokens[size], size
                    new.state, new.emission, new.score = arc.nextstate, scored[pdf, 1], np.inf
                    size += 1
                target = tokens[slots[arc.nextstate]]
                score = token.score + arc.weight + target.emission
                if score < target.score:
                    target["score"], target["arc"], target["source"] = score, index, source
                    least = min(least, score)
        starts[t + 2], limit = size, least + beam
    best, least = _LOST, np.inf
    for last in range(starts[len(frames)], size):
        total = tokens[last].score + final[tokens[last].state]
        if total < least:
            best, least = last, total
    number = best
    for t in range(len(frames) - 1 if best >= 0 else -1, -1, -1):
        path[t], number = tokens[number].arc, tokens[number].source
    return best


@compiled
def _backward(
    offsets: np.ndarray,
    arcs: np.ndarray,
    final: np.ndarray,
    tokens: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    excess: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Turns each token's score into the least cost of finishing.

    A token's `end` is the frame at which that way on takes its first label.
    """
    num_frames = len(starts) - 2
    for token in tokens[starts[num_frames] : starts[num_frames + 1]]:
        token.score, token.end = final[token.state], num_frames
    for t in range(num_frames - 1, -1, -1):
        for number in range(starts[t + 1], starts[t + 2]):
            slots[tokens[number].state] = number
        for token in tokens[starts[t] : starts[t + 1]]:
            arrival, token.score = token.score, np.inf
            for arc in arcs[offsets[token.state] : offsets[token.state + 1]]:
                number, label = slots[arc.nextstate], arc.olabel
                if not starts[t + 1] <= number < starts[t + 2]:
                    continue
                target = tokens[number]
                rest = target.score + arc.weight + target.emission
                if rest < token.score:
                    token.score, token.end = rest, t if label else target.end
                if label and arrival + rest < excess[label]:
                    excess[label] = arrival + rest
                    spans[label, 0], spans[label, 1] = t, target.end

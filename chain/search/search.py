"""Viterbi beam search over a graph on transition-ids, leaving a lattice.

A token is a graph state at a frame boundary, with the cost of the best path to it. A link is an arc taken
between two tokens. For each frame, the tokens within the beam follow their emitting arcs, and the new tokens
then follow arcs without input. States are given levels so that those arcs always lead to a higher one; taking
tokens by level expands each once, with its final cost. So every token's incoming links are stored before its
outgoing ones, and one sweep over the links, in either direction, is a pass over the lattice.

A link's slack is how much worse than the best the best path through it is:

    slack(link) = cost(source) + weight + acoustic - cost(target) + slack(target)

and a token's slack is the least of its links'. Whenever the arrays fill up, links with more slack than the
lattice beam are dropped, giving the newest tokens no slack, since any of them may still win. Memory therefore
follows the size of the lattice and not that of the search.
"""

from dataclasses import dataclass

import numpy as np

from chain.errors import DataError
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst
from chain.options import option
from chain.search.lattice import LINK, Lattice
from cudamatrix.jit import jit

_TOKEN = np.dtype([("cost", "f8"), ("state", "i4"), ("next_in_level", "i4")])
_STEP = np.dtype([("source", "i4"), ("target", "i4"), ("arc", "i4"), ("acoustic", "f4")])
_FRAME, _FIRST, _TOKENS, _LINKS = range(4)  # the cursor: next frame, its first token, and what is in use
_INITIAL_CAPACITY = 1 << 17
_FULL = -np.inf
_BEAM_MARGIN = 0.5  # widens the beam that a limit on tokens implies, so that the limit itself decides


@dataclass(frozen=True)
class SearchOptions:
    beam: float = option(15.0, "Drop paths that cost this much more than the best", above=0)
    max_active: int = option(7000, "Most states to keep at a frame", minimum=1, maximum=1e9)
    min_active: int = option(200, "Fewest states to keep at a frame", minimum=0, maximum=1e9)
    lattice_beam: float = option(8.0, "Lattices keep paths within this cost of the best", minimum=0)


class SearchGraph:
    """A graph made ready for search. One object serves any number of threads."""

    def __init__(self, fst: Fst, transition_model: TransitionModel, name: str) -> None:
        labels, highest = fst.arcs["ilabel"], transition_model.num_transition_ids
        if not fst.num_states or fst.start < 0:
            raise DataError(f"{name}: the graph is empty")
        if labels.min(initial=0) < 0 or labels.max(initial=0) > highest:
            raise DataError(
                f"{name}: has input label {labels.max()}, but the model has only {highest} "
                "transition-ids; make the graph again from this model with chain-make-graph"
            )
        self.fst = fst
        self._offsets, self._arcs = (
            fst.offsets.astype(np.int64),
            np.require(fst.arcs, requirements=["C", "A", "W"]),
        )
        self._pdfs = transition_model.pdf.astype(np.int32)
        self._num_pdfs = transition_model.num_pdfs
        self._levels = _epsilon_levels(fst, name)
        self._num_levels = int(self._levels.max()) + 1

    def search(self, scores: np.ndarray, opts: SearchOptions) -> Lattice | None:
        """scores: float32 (frames, pdfs), log-likelihoods. None if every path dies before the last frame."""
        assert scores.shape[1] == self._num_pdfs
        scores = np.require(scores, np.float32, ["C", "A", "W"])
        tokens, links = np.empty(_INITIAL_CAPACITY, _TOKEN), np.empty(_INITIAL_CAPACITY, _STEP)
        tokens[0] = (0.0, self.fst.start, -1)
        cursor = np.array([-1, 0, 1, 0])
        token_of_state = np.zeros(self.fst.num_states, np.int32)
        heads = np.empty(self._num_levels, np.int32)
        beams = (float(opts.beam), opts.max_active, min(opts.min_active, opts.max_active))
        graph = (self._offsets, self._arcs, self._pdfs, self._levels)
        stopped_at = -1
        while not _advance(*graph, scores, *beams, tokens, links, token_of_state, heads, cursor):
            newest_slack = np.zeros(cursor[_TOKENS] - cursor[_FIRST])
            _prune(self._arcs, tokens, links, cursor, newest_slack, float(opts.lattice_beam))
            if cursor[_FRAME] == stopped_at or 4 * max(cursor[_TOKENS], cursor[_LINKS]) > len(links):
                tokens, links = (np.concatenate([array, np.empty_like(array)]) for array in (tokens, links))
            stopped_at = cursor[_FRAME]
        return self._finish(tokens, links, cursor, float(opts.lattice_beam))

    def _finish(
        self, tokens: np.ndarray, links: np.ndarray, cursor: np.ndarray, beam: float
    ) -> Lattice | None:
        last = tokens[cursor[_FIRST] : cursor[_TOKENS]]
        if not len(last):
            return None
        is_complete = bool(np.isfinite(self.fst.final[last["state"]]).any())
        totals = last["cost"] + (self.fst.final[last["state"]] if is_complete else 0)
        _prune(self._arcs, tokens, links, cursor, totals - totals.min(), beam)
        final = np.full(cursor[_TOKENS], np.inf, np.float32)
        ends = slice(cursor[_FIRST], cursor[_TOKENS])
        final[ends] = self.fst.final[tokens["state"][ends]] if is_complete else 0
        steps = links[: cursor[_LINKS]]
        arcs = self._arcs[steps["arc"]]
        columns = [
            steps["source"],
            steps["target"],
            arcs["ilabel"],
            arcs["olabel"],
            arcs["weight"],
            steps["acoustic"],
        ]
        return Lattice.from_links(np.rec.fromarrays(columns, LINK).view(LINK, np.ndarray), final, is_complete)


def _epsilon_levels(fst: Fst, name: str) -> np.ndarray:
    """By state, the length of the longest path without input that ends in it; -1 if no such arc leaves it."""
    arcs = np.flatnonzero(fst.arcs["ilabel"] == 0)
    sources, targets = np.searchsorted(fst.offsets, arcs, side="right") - 1, fst.arcs["nextstate"][arcs]
    levels = np.full(fst.num_states, -1, np.int32)
    level = 0
    while len(sources):
        levels[sources] = level
        follows = np.isin(sources, targets)
        if follows.all():
            raise DataError(f"{name}: has a cycle of arcs without input; remove its epsilon loops")
        sources, targets, level = sources[follows], targets[follows], level + 1
    return levels


@jit()
def _advance(
    offsets: np.ndarray,
    arcs: np.ndarray,
    pdfs: np.ndarray,
    levels: np.ndarray,
    scores: np.ndarray,
    beam: float,
    max_active: int,
    min_active: int,
    tokens: np.ndarray,
    links: np.ndarray,
    token_of_state: np.ndarray,
    heads: np.ndarray,
    cursor: np.ndarray,
) -> bool:
    """Search on from the cursor; frame -1 only leaves the start state. False if a frame did not fit."""
    while cursor[_FRAME] < len(scores) and cursor[_FIRST] < cursor[_TOKENS]:
        ahead = cursor.copy()
        best, cutoff, limit = _cutoff(tokens, cursor[_FIRST], cursor[_TOKENS], beam, max_active, min_active)
        if cursor[_FRAME] >= 0:
            row = scores[cursor[_FRAME]]
            limit = _emit(offsets, arcs, pdfs, row, best, cutoff, limit, tokens, links, token_of_state, ahead)
        if limit == _FULL or not _follow_epsilons(
            offsets, arcs, levels, limit, tokens, links, token_of_state, heads, ahead
        ):
            return False
        ahead[_FRAME] += 1
        for field in range(len(cursor)):
            cursor[field] = ahead[field]
    return True


@jit()
def _emit(
    offsets: np.ndarray,
    arcs: np.ndarray,
    pdfs: np.ndarray,
    scores: np.ndarray,
    best: int,
    cutoff: float,
    beam: float,
    tokens: np.ndarray,
    links: np.ndarray,
    token_of_state: np.ndarray,
    cursor: np.ndarray,
) -> float:
    """Make the next frame's tokens from those up to `cutoff`. Returns their limit in cost, or _FULL."""
    first, end, num_links = cursor[_FIRST], cursor[_TOKENS], cursor[_LINKS]
    num_tokens, limit, state = end, np.inf, tokens[best].state
    for arc in range(offsets[state], offsets[state + 1]):  # a first bound, from the best token
        if arcs[arc].ilabel:
            limit = min(limit, tokens[best].cost + arcs[arc].weight - scores[pdfs[arcs[arc].ilabel]] + beam)
    for source in range(first, end):
        state, so_far = tokens[source].state, tokens[source].cost
        if so_far > cutoff:
            continue
        if max(num_tokens, num_links) + offsets[state + 1] - offsets[state] > len(links):
            return _FULL
        for arc in range(offsets[state], offsets[state + 1]):
            if arcs[arc].ilabel:
                acoustic = -scores[pdfs[arcs[arc].ilabel]]
                cost = so_far + arcs[arc].weight + acoustic
                if cost < limit:
                    limit = min(limit, cost + beam)
                    target = _reach(tokens, token_of_state, end, num_tokens, arcs[arc].nextstate, cost)
                    _record(links[num_links], source, target, arc, acoustic)
                    num_tokens, num_links = max(num_tokens, target + 1), num_links + 1
    cursor[_FIRST], cursor[_TOKENS], cursor[_LINKS] = end, num_tokens, num_links
    return limit


@jit()
def _follow_epsilons(
    offsets: np.ndarray,
    arcs: np.ndarray,
    levels: np.ndarray,
    limit: float,
    tokens: np.ndarray,
    links: np.ndarray,
    token_of_state: np.ndarray,
    heads: np.ndarray,
    cursor: np.ndarray,
) -> bool:
    """Add what the newest tokens reach without input, under the cost `limit`. False if that does not fit."""
    first, num_tokens, num_links = cursor[_FIRST], cursor[_TOKENS], cursor[_LINKS]
    heads[:] = -1
    for token in range(first, num_tokens):
        _enlist(tokens, heads, levels, token)
    for level in range(len(heads)):
        source = heads[level]
        while source >= 0:
            state, so_far = tokens[source].state, tokens[source].cost
            if max(num_tokens, num_links) + offsets[state + 1] - offsets[state] > len(links):
                return False
            for arc in range(offsets[state], offsets[state + 1]):
                cost = so_far + arcs[arc].weight
                if arcs[arc].ilabel == 0 and cost < limit:
                    target = _reach(tokens, token_of_state, first, num_tokens, arcs[arc].nextstate, cost)
                    _record(links[num_links], source, target, arc, np.float32(0))
                    num_links += 1
                    if target == num_tokens:
                        _enlist(tokens, heads, levels, target)
                        num_tokens += 1
            source = tokens[source].next_in_level
    cursor[_TOKENS], cursor[_LINKS] = num_tokens, num_links
    return True


@jit()
def _reach(
    tokens: np.ndarray, token_of_state: np.ndarray, first: int, end: int, state: int, cost: float
) -> int:
    """The token of `state` among tokens[first:end], or a new one at `end`. Stale entries need no clearing."""
    token = token_of_state[state]
    if first <= token < end and tokens[token].state == state:
        tokens[token].cost = min(tokens[token].cost, cost)
        return token
    token_of_state[state], tokens[end].state, tokens[end].cost = end, state, cost
    return end


@jit()
def _record(link: np.record, source: int, target: int, arc: int, acoustic: np.float32) -> None:
    link["source"], link["target"], link["arc"], link["acoustic"] = source, target, arc, acoustic


@jit()
def _enlist(tokens: np.ndarray, heads: np.ndarray, levels: np.ndarray, token: int) -> None:
    level = levels[tokens[token].state]
    if level >= 0:
        tokens[token].next_in_level, heads[level] = heads[level], token


@jit()
def _cutoff(
    tokens: np.ndarray, first: int, end: int, beam: float, max_active: int, min_active: int
) -> tuple[int, float, float]:
    """The best of tokens[first:end], the highest cost that survives, and the beam for the next frame."""
    costs, best = np.empty(end - first), first
    for token in range(first, end):
        costs[token - first] = tokens[token].cost
        if tokens[token].cost < tokens[best].cost:
            best = token
    within = 0
    for cost in costs:
        within += cost <= tokens[best].cost + beam
    if min_active <= within <= max_active:
        return best, tokens[best].cost + beam, beam
    keep = max_active if within > max_active else min_active
    cutoff = _select(costs, keep - 1) if keep <= len(costs) else np.inf
    return best, cutoff, cutoff - tokens[best].cost + _BEAM_MARGIN


@jit()
def _select(values: np.ndarray, rank: int) -> float:
    """The value that sorting would put at `rank`, by Hoare's method; np.partition is slow to compile."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if right < rank:
            low = left
        if rank < left:
            high = right
    return values[rank]


@jit()
def _prune(
    arcs: np.ndarray,
    tokens: np.ndarray,
    links: np.ndarray,
    cursor: np.ndarray,
    newest_slack: np.ndarray,
    beam: float,
) -> None:
    """Drop the links and tokens with more slack than `beam`, and close the gaps."""
    first, end, num_links = cursor[_FIRST], cursor[_TOKENS], cursor[_LINKS]
    slack = np.empty(end)
    for token in range(end):
        slack[token] = newest_slack[token - first] if token >= first else np.inf
    for index in range(num_links - 1, -1, -1):
        link = links[index]
        excess = tokens[link.source].cost + arcs[link.arc].weight + link.acoustic - tokens[link.target].cost
        excess += slack[link.target]
        slack[link.source] = min(slack[link.source], excess)
        if excess > beam or excess == np.inf:
            link.arc = -1
    place, kept = np.empty(end, np.int32), 0
    for token in range(end):
        place[token] = kept
        if slack[token] <= beam and slack[token] < np.inf:
            tokens[kept] = tokens[token]
            kept += 1
    cursor[_FIRST], cursor[_TOKENS], kept = place[first], kept, 0
    for link in links[:num_links]:
        if link.arc >= 0:
            _record(links[kept], place[link.source], place[link.target], link.arc, link.acoustic)
            kept += 1
    cursor[_LINKS] = kept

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

With a look-ahead graph (`chain.search.lookahead`), a token is a state of HCL together with a state of G, its
context. `chain.search.composition` works out the arcs of such a pair when the search comes to it.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst
from chain.options import option
from chain.search.composition import START, Composition, arcs_of, final_costs, new_composition
from chain.search.lattice import LINK, Lattice
from chain.search.lookahead import LookaheadTables
from cudamatrix.jit import jit

_TOKEN = np.dtype([("cost", "f8"), ("state", "i4"), ("context", "i4"), ("next_in_level", "i4")])
_FRAME, _FIRST, _TOKENS, _LINKS = range(4)  # the cursor: next frame, its first token, and what is in use
_INITIAL_CAPACITY = 1 << 17  # a power of two
_BEAM_MARGIN = 0.5  # widens the beam that a limit on tokens implies, so that the limit itself decides


@dataclass(frozen=True)
class SearchOptions:
    beam: float = option(15.0, "Drop paths that cost this much more than the best", above=0)
    max_active: int = option(7000, "Most states to keep at a frame", minimum=1, maximum=1e9)
    min_active: int = option(200, "Fewest states to keep at a frame", minimum=0, maximum=1e9)
    lattice_beam: float = option(8.0, "Lattices keep paths within this cost of the best", minimum=0)


class _Arrays(NamedTuple):
    """pdfs: by transition-id. levels: by state, see `_epsilon_levels`."""

    offsets: np.ndarray
    arcs: np.ndarray
    pdfs: np.ndarray
    levels: np.ndarray


class SearchGraph:
    """A graph made ready for search. One object serves any number of threads.

    `fst` is HCLG, or HCL if there is a `lookahead`; then its input labels `disambig` count as no input.
    """

    def __init__(
        self,
        fst: Fst,
        transition_model: TransitionModel,
        name: str,
        lookahead: LookaheadTables | None = None,
        disambig: Sequence[int] = (),
    ) -> None:
        assert lookahead is not None or not disambig
        labels, highest = fst.arcs["ilabel"], transition_model.num_transition_ids
        if not fst.num_states or fst.start < 0:
            raise DataError(f"{name}: the graph is empty")
        arcs = np.require(fst.arcs, requirements=["C", "A", "W"])
        others = labels[(labels < 0) | (labels > highest)]
        if (
            len(unknown := others[~np.isin(others, disambig)])
            or min(disambig, default=highest + 1) <= highest
        ):
            raise DataError(
                f"{name}: has input label {max(unknown, default=None) or min(disambig)}, but the model has "
                f"{highest} transition-ids; make the graph again from this model with chain-make-graph"
            )
        pdfs = transition_model.pdf.astype(np.int32)
        silent = np.flatnonzero((labels == 0) | (labels > highest))
        if lookahead is not None:  # such as the loops for #0, arcs with a word that G lacks are never taken
            words = arcs["olabel"][silent]
            silent = silent[(words == 0) | np.isin(words, lookahead.grammar.labels)]
        self.fst, self.lookahead, self.num_pdfs = fst, lookahead, transition_model.num_pdfs
        self.arrays = _Arrays(
            np.asarray(fst.offsets, np.int64), arcs, pdfs, _epsilon_levels(fst, silent, name)
        )
        self.num_levels = max(2, int(self.arrays.levels.max()) + 1)
        self._local = threading.local()

    def composition(self) -> Composition | None:
        """This thread's own."""
        if self.lookahead is not None and not hasattr(self._local, "composition"):
            offsets, arcs, pdfs, _ = self.arrays
            self._local.composition = new_composition(offsets, arcs, len(pdfs) - 1, self.lookahead)
        return getattr(self._local, "composition", None)

    def begin(self, opts: SearchOptions) -> "Search":
        return Search(self, opts)

    def search(self, scores: np.ndarray, opts: SearchOptions) -> Lattice | None:
        """A whole utterance at once."""
        search = self.begin(opts)
        search.advance(scores)
        return search.finish()


class Search:
    """The search of one utterance. Its results do not depend on how the scores are cut into chunks."""

    def __init__(self, graph: SearchGraph, opts: SearchOptions) -> None:
        self._graph, self._lattice_beam = graph, float(opts.lattice_beam)
        self._beams = float(opts.beam), opts.max_active, min(opts.min_active, opts.max_active)
        self._tokens, self._links = np.empty(_INITIAL_CAPACITY, _TOKEN), np.empty(_INITIAL_CAPACITY, LINK)
        self._tokens[0] = (0.0, graph.fst.start, START, -1)
        self._cursor = np.array([-1, 0, 1, 0])
        self._table = np.zeros(2 * _INITIAL_CAPACITY, np.int32)
        self._heads = np.empty(graph.num_levels, np.int32)
        self.advance(np.zeros((0, graph.num_pdfs), np.float32))

    def advance(self, scores: np.ndarray) -> None:
        """Take the next frames. scores: (frames, pdfs), log-likelihoods."""
        graph, cursor, stopped_at = self._graph, self._cursor, None
        assert scores.shape[1] == graph.num_pdfs
        fixed = (
            graph.arrays,
            graph.composition(),
            np.require(scores, np.float32, ["C", "A", "W"]),
            *self._beams,
        )
        while not _advance(*fixed, self._tokens, self._links, self._table, self._heads, cursor):
            _prune(self._tokens, self._links, cursor, np.zeros(len(self._newest)), self._lattice_beam)
            if cursor[_FRAME] == stopped_at or 4 * max(cursor[_TOKENS], cursor[_LINKS]) > len(self._links):
                self._tokens = _doubled(self._tokens, cursor[_TOKENS])
                self._links = _doubled(self._links, cursor[_LINKS])
            self._table, stopped_at = np.zeros(2 * len(self._tokens), np.int32), cursor[_FRAME]
        cursor[_FRAME] = 0

    def best_path(self) -> np.ndarray:
        """The links (LINK) that lead to the best token so far, whether or not a sentence can end there."""
        if not len(self._newest):
            return self._links[:0].copy()
        best = self._cursor[_FIRST] + self._newest["cost"].argmin()
        return self._links[_trace_back(self._tokens, self._links[: self._cursor[_LINKS]], best)]

    @property
    def final_relative_cost(self) -> float:
        """How much more the best path that ends here costs than the best of all; inf if none can."""
        costs, ends = self._newest["cost"], self._final_costs(self._newest)
        return float((costs + ends).min() - costs.min()) if len(costs) else np.inf

    def finish(self) -> Lattice | None:
        """The lattice so far, as if the utterance ended here. None if every path has died."""
        if not len(self._newest):
            return None
        is_complete = bool(np.isfinite(ends := self._final_costs(self._newest)).any())
        totals = self._newest["cost"] + (ends if is_complete else 0)
        cursor = self._cursor.copy()
        tokens, links = self._tokens[: cursor[_TOKENS]].copy(), self._links[: cursor[_LINKS]].copy()
        _prune(tokens, links, cursor, totals - totals.min(), self._lattice_beam)
        final = np.full(cursor[_TOKENS], np.inf, np.float32)
        final[cursor[_FIRST] :] = self._final_costs(tokens[cursor[_FIRST] : len(final)]) if is_complete else 0
        return Lattice.from_links(links[: cursor[_LINKS]], final, is_complete)

    @property
    def _newest(self) -> np.ndarray:
        return self._tokens[self._cursor[_FIRST] : self._cursor[_TOKENS]]

    def _final_costs(self, tokens: np.ndarray) -> np.ndarray:
        lookahead, costs = self._graph.lookahead, self._graph.fst.final[tokens["state"]]
        return costs if lookahead is None else final_costs(lookahead, tokens, costs)


def _doubled(array: np.ndarray, used: int) -> np.ndarray:
    larger = np.empty(2 * len(array), array.dtype)
    larger[:used] = array[:used]
    return larger


def _epsilon_levels(fst: Fst, silent: np.ndarray, name: str) -> np.ndarray:
    """By state, 2 + the length of the longest path of `silent` arcs to it; 0 if no such arc leaves it."""
    sources, targets = np.searchsorted(fst.offsets, silent, side="right") - 1, fst.arcs["nextstate"][silent]
    levels = np.zeros(fst.num_states, np.int32)
    level = 2
    while len(sources):
        levels[sources] = level
        follows = np.isin(sources, targets)
        if follows.all():
            raise DataError(f"{name}: has a cycle of arcs without input; remove its epsilon loops")
        sources, targets, level = sources[follows], targets[follows], level + 1
    return levels


@jit()
def _advance(
    graph: _Arrays,
    composition: Composition | None,
    scores: np.ndarray,
    beam: float,
    max_active: int,
    min_active: int,
    tokens: np.ndarray,
    links: np.ndarray,
    table: np.ndarray,
    heads: np.ndarray,
    cursor: np.ndarray,
) -> bool:
    """Search on from the cursor; frame -1 only leaves the start. False if a frame did not fit.

    `heads` begin the lists of tokens to expand: at level 0 the last frame's survivors, best first so that it
    sets a limit at once, at level 1 the start, and then the new tokens by level.
    """
    while cursor[_FRAME] < len(scores) and cursor[_FIRST] < cursor[_TOKENS]:
        first, end = cursor[_FIRST], cursor[_TOKENS]
        best, cutoff, next_beam = _cutoff(tokens, first, end, beam, max_active, min_active)
        heads[:], heads[int(cursor[_FRAME] < 0)], last = -1, best, best
        for token in range(first, end):
            if tokens[token].cost <= cutoff and token != best:
                tokens[last].next_in_level, last = token, token
        tokens[last].next_in_level = -1
        if not _expand(graph, composition, scores, next_beam, tokens, links, table, heads, cursor):
            return False
    return True


@jit(_nrt=False)  # counting references to the arrays would take most of the time
def _expand(
    graph: _Arrays,
    composition: Composition | None,
    scores: np.ndarray,
    beam: float,
    tokens: np.ndarray,
    links: np.ndarray,
    table: np.ndarray,
    heads: np.ndarray,
    cursor: np.ndarray,
) -> bool:
    """Make one frame's tokens, and move the cursor on if they fit."""
    offsets, arcs, pdfs, levels = graph
    frame, first, num_links = cursor[_FRAME], cursor[_TOKENS], cursor[_LINKS]
    num_tokens, limit = first, beam if frame < 0 else np.inf
    for level in range(len(heads)):
        source = heads[level]
        while source >= 0:
            token = tokens[source]
            if composition is None:
                begin, end = offsets[token.state], offsets[token.state + 1]
            else:
                arcs, (begin, end) = composition.arcs, arcs_of(composition, token.state, token.context)
            if max(num_tokens, num_links) + end - begin > len(links):
                return False
            for index in range(begin, end):
                arc = arcs[index]
                if (arc.ilabel == 0) == (level == 0):
                    continue
                acoustic = -scores[frame, pdfs[arc.ilabel]] if arc.ilabel else np.float32(0)
                cost = token.cost + arc.weight + acoustic
                if not cost < limit:
                    continue
                if level == 0:
                    limit = min(limit, cost + beam)
                state, context = arc.nextstate, START if composition is None else composition.contexts[index]
                slot = _slot(tokens, table, first, state, context)
                if table[slot] < first:
                    new = tokens[num_tokens]
                    new.cost, new.state, new.context = cost, state, context
                    if levels[state]:
                        new.next_in_level, heads[levels[state]] = heads[levels[state]], num_tokens
                    table[slot], num_tokens = num_tokens, num_tokens + 1
                target, link, num_links = table[slot], links[num_links], num_links + 1
                tokens[target].cost = min(tokens[target].cost, cost)
                link.source, link.target, link.transition_id = source, target, arc.ilabel
                link.word, link.graph, link.acoustic = arc.olabel, arc.weight, acoustic
            source = token.next_in_level
    cursor[_FRAME], cursor[_TOKENS], cursor[_LINKS] = frame + 1, num_tokens, num_links
    cursor[_FIRST] = 0 if frame < 0 else first
    return True


@jit(inline="always")
def _slot(tokens: np.ndarray, table: np.ndarray, first: int, state: int, context: int) -> int:
    """A token's place in the hash table, near its neighbours'. Tokens before `first` count as gaps."""
    slot = (state + (((state >> 3) * 0x2545F491 + context * 0x4F1BBCDD) >> 8)) & (len(table) - 1)
    while table[slot] >= first and (
        tokens[table[slot]].state != state or tokens[table[slot]].context != context
    ):
        slot = (slot + 1) & (len(table) - 1)
    return slot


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
def _trace_back(tokens: np.ndarray, links: np.ndarray, token: int) -> np.ndarray:
    """The numbers of the links on the best path to `token`."""
    path, start = np.empty(len(links), np.int32), len(links)
    for index in range(len(links) - 1, -1, -1):
        link = links[index]
        if (
            link.target == token
            and tokens[link.source].cost + link.graph + link.acoustic == tokens[token].cost
        ):
            token, start = link.source, start - 1
            path[start] = index
    return path[start:]


@jit()
def _prune(
    tokens: np.ndarray, links: np.ndarray, cursor: np.ndarray, newest_slack: np.ndarray, beam: float
) -> None:
    """Drop the links and tokens with more slack than `beam`, and close the gaps."""
    first, end, num_links = cursor[_FIRST], cursor[_TOKENS], cursor[_LINKS]
    slack = np.empty(end)
    for token in range(end):
        slack[token] = newest_slack[token - first] if token >= first else np.inf
    for index in range(num_links - 1, -1, -1):
        link = links[index]
        excess = tokens[link.source].cost + link.graph + link.acoustic - tokens[link.target].cost
        excess += slack[link.target]
        slack[link.source] = min(slack[link.source], excess)
        if excess > beam or excess == np.inf:
            link.source = -1
    place, kept = np.empty(end, np.int32), 0
    for token in range(end):
        place[token] = kept
        if slack[token] <= beam and slack[token] < np.inf:
            tokens[kept] = tokens[token]
            kept += 1
    cursor[_FIRST], cursor[_TOKENS], kept = place[first], kept, 0
    for link in links[:num_links]:
        if link.source >= 0:
            link.source, link.target = place[link.source], place[link.target]
            links[kept] = link
            kept += 1
    cursor[_LINKS] = kept

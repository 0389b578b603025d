"""The search's compiled loops, which pass tokens through the graph and prune their links.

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

A graph is far larger than the processor's caches, so what a token needs is asked for a few tokens ahead.
"""

from typing import NamedTuple

import numpy as np

from chain.search.composition import START, Composition, arcs_of, place_of
from cudamatrix.jit import jit
from cudamatrix.prefetch import prefetch

TOKEN = np.dtype([("cost", "f8"), ("state", "i4"), ("context", "i4"), ("next_in_level", "i4")])
FRAME, FIRST, TOKENS, LINKS = range(4)  # the cursor: next frame, its first token, and what is in use

_TOKENS_AHEAD, _ARCS_AHEAD, _ARCS_A_CACHE_LINE = 4, 16, 4
_BEAM_MARGIN = 0.5  # widens the beam that a limit on tokens implies, so that the limit itself decides


class GraphArrays(NamedTuple):
    """pdfs: by transition-id. levels: by state, 0 if no arc without input leaves it."""

    offsets: np.ndarray
    arcs: np.ndarray
    pdfs: np.ndarray
    levels: np.ndarray


@jit()
def pass_tokens(
    graph: GraphArrays,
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
    while cursor[FRAME] < len(scores) and cursor[FIRST] < cursor[TOKENS]:
        first, end = cursor[FIRST], cursor[TOKENS]
        best, cutoff, next_beam = _cutoff(tokens, first, end, beam, max_active, min_active)
        heads[:], heads[int(cursor[FRAME] < 0)], last = -1, best, best
        for token in range(first, end):
            if tokens[token].cost <= cutoff and token != best:
                tokens[last].next_in_level, last = token, token
        tokens[last].next_in_level = -1
        if not _expand(graph, composition, scores, next_beam, tokens, links, table, heads, cursor):
            return False
    return True


@jit(_nrt=False)  # counting references to the arrays would take most of the time
def _expand(
    graph: GraphArrays,
    composition: Composition | None,
    scores: np.ndarray,
    beam: float,
    tokens: np.ndarray,
    links: np.ndarray,
    table: np.ndarray,
    heads: np.ndarray,
    cursor: np.ndarray,
) -> bool:
    """Make one frame's tokens, and move the cursor on if they fit.

    Each link of a level first gets a token of its own. Meanwhile the memory that merging them needs arrives.
    """
    offsets, arcs, pdfs, levels = graph
    frame, first, num_links = cursor[FRAME], cursor[TOKENS], cursor[LINKS]
    num_tokens, limit = first, beam if frame < 0 else np.inf
    for level in range(len(heads)):
        first_link, unmerged = num_links, num_tokens
        source = near = far = heads[level]
        for _ in range(2 * _TOKENS_AHEAD):
            far = _prefetch_range(graph, composition, tokens, far)
        for _ in range(_TOKENS_AHEAD):
            near = _prefetch_arcs(graph, composition, tokens, near)
        while source >= 0:
            far = _prefetch_range(graph, composition, tokens, far)
            near = _prefetch_arcs(graph, composition, tokens, near)
            token = tokens[source]
            if composition is None:
                begin, end = offsets[token.state], offsets[token.state + 1]
            else:
                arcs, (begin, end) = composition.arcs, arcs_of(composition, token.state, token.context)
            if max(unmerged, num_links) + end - begin > len(links):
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
                new, link = tokens[unmerged], links[num_links]
                unmerged, num_links = unmerged + 1, num_links + 1
                new.cost, new.state = cost, arc.nextstate
                new.context = START if composition is None else composition.contexts[index]
                link.source, link.transition_id = source, arc.ilabel
                link.word, link.graph, link.acoustic = arc.olabel, arc.weight, acoustic
                prefetch(table, _home(table, new.state, new.context))
                prefetch(levels, new.state)
            source = token.next_in_level
        num_tokens = _merge(tokens, first, num_tokens, links[first_link:num_links], table, levels, heads)
    cursor[FRAME], cursor[TOKENS], cursor[LINKS] = frame + 1, num_tokens, num_links
    cursor[FIRST] = 0 if frame < 0 else first
    return True


@jit(_nrt=False, forceinline=True)
def _merge(
    tokens: np.ndarray,
    first: int,
    end: int,
    links: np.ndarray,
    table: np.ndarray,
    levels: np.ndarray,
    heads: np.ndarray,
) -> int:
    """Merge the links' own tokens, which lie from `end` on, into the frame's tokens[first:end].

    Returns the new end. `table` is a hash table, in which tokens before `first` count as gaps.
    """
    for own, link in enumerate(links, end):
        cost, state, context = tokens[own].cost, tokens[own].state, tokens[own].context
        slot = _home(table, state, context)
        while table[slot] >= first and (
            tokens[table[slot]].state != state or tokens[table[slot]].context != context
        ):
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < first:
            new = tokens[end]
            new.cost, new.state, new.context = cost, state, context
            if levels[state]:
                new.next_in_level, heads[levels[state]] = heads[levels[state]], end
            table[slot], end = end, end + 1
        link.target = table[slot]
        tokens[link.target].cost = min(tokens[link.target].cost, cost)
    return end


@jit(_nrt=False, forceinline=True)
def _prefetch_range(
    graph: GraphArrays, composition: Composition | None, tokens: np.ndarray, number: int
) -> int:
    """Start to load where a token's arcs are. Returns the next token; -1 stands for none."""
    if number < 0:
        return number
    token = tokens[number]
    if composition is None:
        prefetch(graph.offsets, token.state)
    else:
        prefetch(composition.directory, place_of(composition, token.state, token.context))
    return token.next_in_level


@jit(_nrt=False, forceinline=True)
def _prefetch_arcs(
    graph: GraphArrays, composition: Composition | None, tokens: np.ndarray, number: int
) -> int:
    """The same for the arcs themselves."""
    if number < 0:
        return number
    token, arcs = tokens[number], graph.arcs
    if composition is None:
        begin, end = graph.offsets[token.state], graph.offsets[token.state + 1]
    else:
        entry = composition.directory[place_of(composition, token.state, token.context)]
        arcs, begin, end = composition.arcs, entry.begin, entry.end
        prefetch(composition.contexts, begin)
    for index in range(0, _ARCS_AHEAD, _ARCS_A_CACHE_LINE):
        prefetch(arcs, min(begin + index, end - 1))
    return token.next_in_level


@jit(inline="always")
def _home(table: np.ndarray, state: int, context: int) -> int:
    """A token's first place to try in the hash table, near its neighbours'."""
    return (state + (((state >> 3) * 0x2545F491 + context * 0x4F1BBCDD) >> 8)) & (len(table) - 1)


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
def trace_back(tokens: np.ndarray, links: np.ndarray, token: int) -> np.ndarray:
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
def prune(
    tokens: np.ndarray, links: np.ndarray, cursor: np.ndarray, newest_slack: np.ndarray, beam: float
) -> None:
    """Drop the links and tokens with more slack than `beam`, and close the gaps."""
    first, end, num_links = cursor[FIRST], cursor[TOKENS], cursor[LINKS]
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
    cursor[FIRST], cursor[TOKENS], kept = place[first], kept, 0
    for link in links[:num_links]:
        if link.source >= 0:
            link.source, link.target = place[link.source], place[link.target]
            links[kept] = link
            kept += 1
    cursor[LINKS] = kept

"""Viterbi beam search over a graph on transition-ids, leaving a lattice. tokens.py has the method."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chain.errors import DataError
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst
from chain.options import option
from chain.search.composition import START, Composition, final_costs, new_composition
from chain.search.lattice import LINK, Lattice
from chain.search.lookahead import LookaheadTables
from chain.search.tokens import (
    FIRST,
    FRAME,
    LINKS,
    TOKEN,
    TOKENS,
    GraphArrays,
    pass_tokens,
    prune,
    trace_back,
)

_INITIAL_CAPACITY = 1 << 17  # a power of two


@dataclass(frozen=True)
class SearchOptions:
    beam: float = option(15.0, "Drop paths that cost this much more than the best", above=0)
    max_active: int = option(7000, "Most states to keep at a frame", minimum=1, maximum=1e9)
    min_active: int = option(200, "Fewest states to keep at a frame", minimum=0, maximum=1e9)
    lattice_beam: float = option(8.0, "Lattices keep paths within this cost of the best", minimum=0)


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
        self.arrays = GraphArrays(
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
        self._tokens, self._links = np.empty(_INITIAL_CAPACITY, TOKEN), np.empty(_INITIAL_CAPACITY, LINK)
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
        while not pass_tokens(*fixed, self._tokens, self._links, self._table, self._heads, cursor):
            prune(self._tokens, self._links, cursor, np.zeros(len(self._newest)), self._lattice_beam)
            if cursor[FRAME] == stopped_at or 4 * max(cursor[TOKENS], cursor[LINKS]) > len(self._links):
                self._tokens = _doubled(self._tokens, cursor[TOKENS])
                self._links = _doubled(self._links, cursor[LINKS])
            self._table, stopped_at = np.zeros(2 * len(self._tokens), np.int32), cursor[FRAME]
        cursor[FRAME] = 0

    def best_path(self) -> np.ndarray:
        """The links (LINK) that lead to the best token so far, whether or not a sentence can end there."""
        if not len(self._newest):
            return self._links[:0].copy()
        best = self._cursor[FIRST] + self._newest["cost"].argmin()
        return self._links[trace_back(self._tokens, self._links[: self._cursor[LINKS]], best)]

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
        tokens, links = self._tokens[: cursor[TOKENS]].copy(), self._links[: cursor[LINKS]].copy()
        prune(tokens, links, cursor, totals - totals.min(), self._lattice_beam)
        final = np.full(cursor[TOKENS], np.inf, np.float32)
        final[cursor[FIRST] :] = self._final_costs(tokens[cursor[FIRST] : len(final)]) if is_complete else 0
        return Lattice.from_links(links[: cursor[LINKS]], final, is_complete)

    @property
    def _newest(self) -> np.ndarray:
        return self._tokens[self._cursor[FIRST] : self._cursor[TOKENS]]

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

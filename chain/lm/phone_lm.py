"""The phone language model of the denominator graph, by Kaldi's method.

The model is an unsmoothed n-gram, so an unseen phone costs no arc. Every history starts as a state of its
own. States are then merged into their back-off history (the same without its oldest phone), in the order that
loses the least likelihood of the training data, until those left are the histories of `no_prune_ngram_order`
and `num_extra_lm_states` more. A merged state is gone: there are no back-off arcs.

With counts c and their total C, a state's log-likelihood is sum(c log c) - C log C. Keeping that sum makes
the loss of a merge cost time in the size of the smaller state alone. Kaldi ranks losses in single precision
and ties by state number; doing the same gives its model exactly.
"""

from __future__ import annotations

import functools
import heapq
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from chain.errors import DataError, OptionError
from chain.io.collector import many_objects
from chain.io.fst import Fst
from chain.lang.lang import Lang
from chain.lang.topology import MAX_PHONE
from chain.options import option

logger = logging.getLogger(__name__)

DRAWS = 5
_EDGE = 0  # the start of a sentence in a history, and its end as a prediction
_ABSENT = -1  # what precedes the start
_BATCH_PHONES = 1 << 17
_STAGES = 4  # all losses are computed afresh this many times

History = tuple[int, ...]


@dataclass(frozen=True)
class PhoneLmOptions:
    ngram_order: int = option(4, "Order of the phone n-gram", minimum=2, maximum=10)
    num_extra_lm_states: int = option(
        1000, "States beyond those that are never pruned; often 2000", minimum=0
    )
    no_prune_ngram_order: int = option(3, "Histories of n-grams up to this order are all kept", minimum=1)


_DEFAULTS = PhoneLmOptions()


def flat_start_phone_sequences(
    lang: Lang, transcripts: Iterable[np.ndarray], seed: int = 0, draws: int = DRAWS
) -> Iterator[np.ndarray]:
    """`draws` ways to say each transcript of word ids, for when there are no alignments yet.

    An unsmoothed model forbids whatever it has not seen, so the draws are stratified. In five of them, each
    gap between words has a silence once and each end of the utterance four times, and each word goes through
    its pronunciations in turn.
    """
    rng = np.random.default_rng(seed)
    silence = (lang.optional_silence,) if lang.optional_silence else ()
    for words in transcripts:
        choices = [lang.pronunciations[word] for word in np.asarray(words).tolist()]
        turns = rng.integers(1 << 30, size=len(choices)).tolist()
        gaps = rng.integers(DRAWS, size=len(choices) + 1).tolist()
        for draw in range(draws):
            pauses = [gap == draw % DRAWS for gap in gaps]
            pauses[0], pauses[-1] = not pauses[0], not pauses[-1]
            phones = list(silence if pauses[0] else ())
            for pronunciations, turn, pause in zip(choices, turns, pauses[1:], strict=True):
                phones += pronunciations[(turn + draw) % len(pronunciations)].phones
                if pause:
                    phones += silence
            yield np.array(phones or silence, np.int32)


@many_objects()
def estimate_phone_lm(
    sequences: Iterable[np.ndarray], opts: PhoneLmOptions = _DEFAULTS, source: str = "the phone sequences"
) -> Fst:
    """A deterministic, epsilon-free acceptor of phones, with arcs sorted by label. `source` is for errors."""
    if opts.no_prune_ngram_order > opts.ngram_order:
        raise OptionError(
            f"--no-prune-ngram-order={opts.no_prune_ngram_order} is above --ngram-order={opts.ngram_order}; "
            "lower it"
        )
    ngrams, counts = _count_ngrams(_padded_batches(sequences, opts.ngram_order, source), opts.ngram_order)
    if not (ngrams[:, -1] != _EDGE).any():
        raise DataError(
            f"{source}: there are no phones to estimate a language model from; check the alignments"
        )
    model = _Model(ngrams, counts, opts.no_prune_ngram_order)
    model.prune(opts.num_extra_lm_states)
    return model.to_fst()


def _count_ngrams(batches: Iterable[np.ndarray], order: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct n-grams [n, order] in order of first appearance, and their counts.

    New n-grams wait until they are as many as the distinct ones, so memory follows the model's size, and time
    the corpus's.
    """
    ngrams, counts = np.empty((0, order), np.int32), np.empty(0, np.int64)
    waiting: list[np.ndarray] = []
    for phones in batches:
        found = np.lib.stride_tricks.sliding_window_view(phones, order)
        waiting.append(found[(found[:, -1] != _ABSENT) & (found[:, -2] != _ABSENT)])
        if sum(map(len, waiting)) >= len(ngrams):
            ngrams, counts = _add_ngrams(ngrams, counts, waiting)
            waiting = []
    return _add_ngrams(ngrams, counts, waiting) if waiting else (ngrams, counts)


def _add_ngrams(
    ngrams: np.ndarray, counts: np.ndarray, found: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    ngrams = np.concatenate([ngrams, *found])
    counts = np.pad(counts, (0, len(ngrams) - len(counts)), constant_values=1)
    _, first, group = np.unique(_codes(ngrams), return_index=True, return_inverse=True)
    appearance = np.argsort(first)
    return ngrams[first[appearance]], np.bincount(group, counts).astype(np.int64)[appearance]


def _padded_batches(sequences: Iterable[np.ndarray], order: int, source: str) -> Iterator[np.ndarray]:
    """Sequences end to end, each with its edges and enough padding that no n-gram spans two."""
    before, after = np.array([_ABSENT] * (order - 1) + [_EDGE], np.int32), np.array([_EDGE], np.int32)
    pieces: list[np.ndarray] = []
    size = 0
    for number, phones in enumerate(sequences, start=1):
        if len(phones) and not 0 < np.min(phones) <= np.max(phones) <= MAX_PHONE:
            raise DataError(
                f"{source}: entry {number} has a phone outside 1 to {MAX_PHONE}; see ali-to-phones"
            )
        pieces += before, np.asarray(phones, np.int32), after
        size += len(phones) + order
        if size >= _BATCH_PHONES:
            yield np.concatenate(pieces)
            pieces, size = [], 0
    if pieces:
        yield np.concatenate(pieces)


def _codes(rows: np.ndarray) -> np.ndarray:
    """One integer for each row, equal only for equal rows."""
    base, codes = int(rows.max()) + 2, np.zeros(len(rows), np.int64)
    for column in rows.T:
        if codes.max() >= 2**62 // base:
            codes = np.unique(codes, return_inverse=True)[1]
        codes = codes * base + (column - _ABSENT)
    return codes


@functools.lru_cache(1 << 14)
def _entropy_term(count: int) -> float:
    return count * math.log(count) if count else 0.0


@dataclass(eq=False, slots=True)
class _State:
    number: int
    history: History
    backoff: _State | None = None
    counts: dict[int, int] = field(default_factory=dict)
    total: int = 0
    terms: float = 0.0  # sum(c log c)
    unmerged: int = 0  # the total of the longer histories that end in this one
    queued: bool = False

    def merged_terms(self, other: _State) -> float:
        """`terms` as it would be with the counts of `other` added."""
        mine, term = self.counts.get, _entropy_term
        changes = [term((own := mine(phone, 0)) + count) - term(own) for phone, count in other.counts.items()]
        return self.terms + sum(changes)

    def loss(self) -> float:
        """The log-likelihood that merging into the back-off state would lose."""
        parent = self.backoff
        assert parent is not None
        if not parent.total:
            return 1e-15 * self.total  # none; the rarest history goes first
        if len(self.counts) == 1 and self.counts.keys() == parent.counts.keys():
            return 0.0
        merged = np.float32(parent.merged_terms(self) - _entropy_term(parent.total + self.total))
        return max(0.0, -float(merged - self.log_likelihood() - parent.log_likelihood()))

    def log_likelihood(self) -> np.float32:
        return np.float32(self.terms - _entropy_term(self.total) if len(self.counts) > 1 else 0.0)


class _Model:
    def __init__(self, ngrams: np.ndarray, counts: np.ndarray, no_prune_order: int) -> None:
        self.states: dict[History, _State] = {}
        self.no_prune_order = no_prune_order
        for (*padded, phone), count in zip(ngrams.tolist(), counts.tolist(), strict=True):
            state = self._state(tuple(padded[padded.count(_ABSENT) :]))
            state.counts[phone] = count
            state.total += count
            state.terms += _entropy_term(count)
        for state in self.states.values():
            shorter = state.backoff
            while shorter is not None:
                shorter.unmerged += state.total
                shorter = shorter.backoff
        self.num_active = sum(state.total > 0 for state in self.states.values())

    def _state(self, history: History) -> _State:
        state = self.states.get(history)
        if state is None:
            state = self.states[history] = _State(len(self.states), history)
            if len(history) >= self.no_prune_order:
                state.backoff = self._state(history[1:])
        return state

    def prune(self, num_extra_states: int) -> None:
        num_basic = sum(len(history) == self.no_prune_order - 1 for history in self.states)
        initial, target = self.num_active, num_basic + num_extra_states
        for stage in range(1, _STAGES + 1):
            self._merge_down_to(initial - (initial - target) * stage // _STAGES)
        logger.info(
            "In LM [hard] backoff, target num states was %d + --num-extra-lm-states=%d = %d, "
            "pruned from %d to %d",
            *(num_basic, num_extra_states, target, initial, self.num_active),
        )

    def _merge_down_to(self, target: int) -> None:
        queue: list[tuple[float, int, _State]] = []

        def offer(state: _State) -> None:
            state.queued = self._can_merge(state)
            if state.queued:
                heapq.heappush(queue, (state.loss(), -state.number, state))

        for state in self.states.values():
            offer(state)
        while queue and self.num_active > target:
            queued_loss, tie, state = heapq.heappop(queue)
            loss = state.loss()
            if abs(loss - queued_loss) > 1e-3 * (loss + queued_loss):  # its back-off state has grown since
                heapq.heappush(queue, (loss, tie, state))
            elif not (parent := self._merge(state)).queued:
                offer(parent)

    def _can_merge(self, state: _State) -> bool:
        """False while a longer history needs this one, to back off to or to be reached from."""
        if state.backoff is None or not state.total or state.unmerged:
            return False
        for phone in state.counts:
            if (other := self.states.get((*state.history, phone))) and other.total + other.unmerged:
                return False
        return True

    def _merge(self, state: _State) -> _State:
        parent = state.backoff
        assert parent is not None
        self.num_active -= parent.total > 0
        parent.terms = parent.merged_terms(state)
        for phone, count in state.counts.items():
            parent.counts[phone] = parent.counts.get(phone, 0) + count
        parent.total += state.total
        parent.unmerged -= state.total
        state.counts, state.total, state.queued = {}, 0, False
        return parent

    def to_fst(self) -> Fst:
        active = [state for state in self.states.values() if state.total]
        numbers = {state.history: number for number, state in enumerate(active)}

        def longest_suffix(history: History) -> int:
            return next(numbers[history[i:]] for i in range(len(history) + 1) if history[i:] in numbers)

        events = [
            (number, phone, count, state.total, longest_suffix((*state.history, phone)) if phone else -1)
            for number, state in enumerate(active)
            for phone, count in sorted(state.counts.items())
        ]
        source, phone, count, total, target = np.array(events, np.int64).T
        cost, is_arc = -np.log(count / total), phone != _EDGE
        final = np.full(len(active), np.inf, np.float32)
        final[source[~is_arc]] = cost[~is_arc]
        logger.info("Total number of phone instances seen was %d", count.sum())
        logger.info("Perplexity on training data is: %g", math.exp(cost @ count / count.sum()))
        logger.info("Created phone language model with %d states and %d arcs.", len(active), is_arc.sum())
        source, target, phone, cost = source[is_arc], target[is_arc], phone[is_arc], cost[is_arc]
        return Fst.from_arcs(source, target, phone, phone, cost, final, start=longest_suffix((_EDGE,)))

"""A decision tree of left biphones or triphones, grown from aligned frames.

A cluster of n frames is scored by their log-likelihood under one diagonal Gaussian, which up to a constant
per frame is -n/2 sum_d log var_d. It needs only the sums of 1, x and x^2, which add when clusters merge.

Questions: the phone sets are merged bottom-up, always the two that lose least likelihood. Every cluster on
the way is a question, as are the lang folder's extra questions (word position, stress).

Growth: each phone set starts with a leaf for each pdf-class. The leaf whose best question, about any phone
of the window, gains most is split, until the limit is reached or no split is worth making.
Silence is never split.
"""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from chain.hmm.flat_tree import set_of_phone
from chain.hmm.tree import PDF_CLASS, Node, Split, Table, Tree, select
from chain.hmm.tree_stats import TreeStats
from chain.lang.lang import Lang
from cudamatrix.jit import jit

logger = logging.getLogger(__name__)

_VARIANCE_FLOOR = 0.01  # of the variance over all frames
_MIN_GAIN_PER_DIM = 2.0  # splitting at random gains 1 a dimension on average
_MAX_DEPTH = 200


@dataclass
class _Cluster:
    rows: np.ndarray  # of the statistics
    depth: int = 0
    key: int = 0  # with `question`, its best split
    question: int = 0
    children: list[_Cluster] = field(default_factory=list)  # yes and no, once split


class _Grower:
    def __init__(self, stats: TreeStats, lang: Lang, min_count: float) -> None:
        self.events, self.sums = stats.totals()
        self.width, self.num_classes, self.min_count = stats.context_width, stats.num_classes, min_count
        self.dim = self.sums.shape[1] // 2
        means, squares = np.split(self.sums[:, 1:].sum(axis=0) / self.sums[:, 0].sum(), 2)
        self.floor = _VARIANCE_FLOOR * np.maximum(squares - means**2, 1e-8)
        self.sets = set_of_phone(lang.phone_sets)[self.events[:, 1]]
        questions = [*self._phone_clusters(lang), *lang.extra_questions]
        self.questions = np.zeros((len(questions) + 1, lang.real_phones[-1] + 1), bool)  # [question, phone]
        for row, phones in zip(self.questions, [*questions, (0,)], strict=True):
            row[list(phones)] = True
        # The edge of an utterance counts as silence, and has the last question to itself.
        self.questions[:-1, 0] = self.questions[:-1, lang.optional_silence]

    def grow(self, roots: list[_Cluster], num_splits: int) -> float:
        """Make the best splits, at most `num_splits`. Returns the gain in log-likelihood per frame."""
        queue: list[tuple[float, int, _Cluster]] = []
        order = count()

        def offer(clusters: list[_Cluster]) -> None:
            for cluster in clusters:
                if (gain := self._choose_split(cluster)) > _MIN_GAIN_PER_DIM * self.dim:
                    heapq.heappush(queue, (-gain, next(order), cluster))

        offer(roots)
        total = 0.0
        while queue and num_splits > 0:
            loss, _, cluster = heapq.heappop(queue)
            yes = self.questions[cluster.question, self.events[cluster.rows, cluster.key]]
            cluster.children = [_Cluster(cluster.rows[side], cluster.depth + 1) for side in (yes, ~yes)]
            offer(cluster.children)
            total, num_splits = total - loss, num_splits - 1
        return total / self.sums[:, 0].sum()

    def node(self, cluster: _Cluster, pdfs: Iterator[int]) -> Node:
        if not cluster.children:
            return next(pdfs)
        yes, no = (self.node(child, pdfs) for child in cluster.children)
        return Split(cluster.key, tuple(np.flatnonzero(self.questions[cluster.question]).tolist()), yes, no)

    def _choose_split(self, cluster: _Cluster) -> float:
        """Note the cluster's best question, and return its gain."""
        if cluster.depth == _MAX_DEPTH:
            return 0.0
        gains, least = np.zeros((self.width, len(self.questions))), float(max(self.min_count, 1))
        frames = _find_gains(self.events, self.sums, cluster.rows, self.questions, self.floor, least, gains)
        # Questions that divide the data alike must tie exactly, so that the first wins on every machine.
        best = int(np.argmax(gains >= gains.max() - 1e-9 * frames))
        cluster.key, cluster.question = divmod(best, len(self.questions))
        return float(gains.flat[best])

    def _phone_clusters(self, lang: Lang) -> list[tuple[int, ...]]:
        """The phone sets, and every union formed in merging them down to two."""
        members = list(lang.phone_sets)
        clusters = members.copy()
        sums = np.zeros((len(members), self.num_classes, self.sums.shape[1]))  # a Gaussian for each
        np.add.at(sums, (self.sets, self.events[:, -1]), self.sums)
        scores = _scores(sums, self.floor)
        alive = np.ones(len(members), bool)

        def losses_with(i: int) -> np.ndarray:
            loss = scores + scores[i] - _scores(sums + sums[i], self.floor)
            return np.where(alive & (np.arange(len(members)) != i), loss, np.inf)

        losses = np.array([losses_with(i) for i in range(len(members))])
        for _ in range(len(members) - 2):
            kept, gone = divmod(int(losses.argmin()), len(members))
            members[kept] += members[gone]
            clusters.append(members[kept])
            sums[kept] += sums[gone]
            scores[kept] = _scores(sums[kept, None], self.floor)[0]
            alive[gone] = False
            losses[gone] = losses[:, gone] = np.inf
            losses[kept] = losses[:, kept] = losses_with(kept)
        return clusters


@jit(error_model="numpy")
def _find_gains(
    events: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    questions: np.ndarray,
    floor: np.ndarray,
    least: float,
    gains: np.ndarray,
) -> float:
    """Fill gains [key, question] where both sides get `least` frames, and return the frames of `rows`."""
    num_phones, size = questions.shape[1], sums.shape[1]
    total, yes, no = np.zeros(size), np.empty(size), np.empty(size)
    for row in rows:
        _add(total, sums[row])
    whole = _score(total, floor)
    for key in range(len(gains) if total[0] >= 2 * least else 0):
        places, phones = np.full(num_phones, -1), np.empty(num_phones, np.int64)
        by_phone, seen = np.zeros((min(num_phones, len(rows)), size)), 0
        for row in rows:
            phone = events[row, key]
            if places[phone] < 0:
                places[phone], phones[seen] = seen, phone
                seen += 1
            _add(by_phone[places[phone]], sums[row])
        for question in range(len(questions)):
            frames = 0.0
            for place in range(seen):
                frames += questions[question, phones[place]] * by_phone[place, 0]
            if min(frames, total[0] - frames) < least:
                continue
            yes[:] = 0
            for place in range(seen):
                if questions[question, phones[place]]:
                    _add(yes, by_phone[place])
            for d in range(size):
                no[d] = total[d] - yes[d]
            gains[key, question] = _score(yes, floor) + _score(no, floor) - whole
    return total[0]


@jit(_nrt=False)
def _add(total: np.ndarray, row: np.ndarray) -> None:
    for d in range(len(row)):
        total[d] += row[d]


@jit(error_model="numpy", _nrt=False)
def _score(sums: np.ndarray, floor: np.ndarray) -> float:
    """A cluster's log-likelihood. One logarithm serves as many variances as cannot overflow."""
    dim, share, product, logs = len(floor), 1 / max(sums[0], 1), 1.0, 0.0
    for d in range(dim):
        product *= max(sums[1 + dim + d] * share - (sums[1 + d] * share) ** 2, floor[d])
        if not 1e-100 < product < 1e100:
            product, logs = 1.0, logs + math.log(product)
    return -0.5 * sums[0] * (logs + math.log(product))


@jit()
def _scores(sums: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """For [clusters, pdf-classes, sums], with a Gaussian for each pdf-class."""
    scores = np.zeros(len(sums))
    for cluster in range(len(sums)):
        for pdf_class in range(sums.shape[1]):
            scores[cluster] += _score(sums[cluster, pdf_class], floor)
    return scores


def build_tree(stats: TreeStats, lang: Lang, max_leaves: int, min_count: float = 20) -> Tree:
    """A tree with at most `max_leaves` pdfs, or one for each phone set and pdf-class if that is more.

    No split leaves fewer than `min_count` frames on a side. A noise phone with fewer frames than that shares
    the pdfs of optional silence, since pdfs that training never reaches would match anything.
    """
    grower = _Grower(stats, lang, min_count)
    silence = set(lang.silence_phones)
    pause = int(set_of_phone(lang.phone_sets)[lang.optional_silence])
    counts = np.bincount(grower.sets, grower.sums[:, 0], len(lang.phone_sets))
    roots: dict[int, list[_Cluster]] = {}
    speech = []
    for index, phones in enumerate(lang.phone_sets):
        is_silence = silence.issuperset(phones)
        if is_silence and counts[index] < min_count and index != pause:
            continue
        in_set = grower.sets == index
        roots[index] = [
            _Cluster(np.flatnonzero(in_set & (grower.events[:, -1] == c))) for c in range(stats.num_classes)
        ]
        speech += [] if is_silence else roots[index]
    gain = grower.grow(speech, max_leaves - stats.num_classes * len(roots))
    pdfs = count()
    nodes = {
        i: Table(PDF_CLASS, tuple(grower.node(root, pdfs) for root in group)) for i, group in roots.items()
    }
    cases = [(phones, nodes.get(i, nodes[pause])) for i, phones in enumerate(lang.phone_sets)]
    tree = Tree(stats.context_width, 1, select(1, cases))
    logger.debug(
        "Built a tree of %d leaves from %d frames; context gains %.3f in log-likelihood a frame",
        *(tree.num_pdfs, counts.sum(), gain),
    )
    return tree

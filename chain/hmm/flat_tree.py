"""Trees for a flat start, which need no alignments. The chain topology has two pdf-classes."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from chain.hmm.tree import PDF_CLASS, Node, Table, Tree, select

PhoneSets = Sequence[Sequence[int]]


def monophone_tree(phone_sets: PhoneSets, num_classes: int = 2) -> Tree:
    """A pdf for each set of phones and pdf-class, whatever the context."""
    return Tree(1, 0, select(0, [(phones, _pdfs(i, num_classes)) for i, phones in enumerate(phone_sets)]))


def tied_biphone_tree(
    phone_sets: PhoneSets,
    phone_sequences: Iterable[np.ndarray],
    min_biphone_count: int = 100,
    min_monophone_count: int = 20,
) -> Tree:
    """A left-biphone tree tied by counts, with the pdfs that Kaldi's `gmm-init-biphone` gives.

    Two pdfs go to each set of phones at the start of an utterance, and to each pair of sets that
    `phone_sequences` hold at least `min_biphone_count` times. Rarer pairs share two pdfs for their central
    set if that occurs more than `min_monophone_count` times, and otherwise two pdfs common to all rare sets.
    """
    counts = _biphone_counts(phone_sets, phone_sequences)
    pairs = map(_pdfs, count())
    backed_off: dict[int | None, Node] = {}
    cases = []
    for central, phones in enumerate(phone_sets):
        lefts: dict[Node, list[int]] = {next(pairs): [0]}
        backoff = central if counts[:, central].sum() > min_monophone_count else None
        for left, left_phones in enumerate(phone_sets):
            if counts[left, central] >= min_biphone_count:
                node: Node = next(pairs)
            elif backoff in backed_off:
                node = backed_off[backoff]
            else:
                node = backed_off[backoff] = next(pairs)
            lefts.setdefault(node, []).extend(left_phones)
        # The largest set goes last, where `select` need not list it.
        by_size = sorted(lefts.items(), key=lambda item: len(item[1]))
        cases.append((phones, select(0, [(values, node) for node, values in by_size])))
    return Tree(2, 1, select(1, cases))


def _pdfs(index: int, num_classes: int = 2) -> Table:
    return Table(PDF_CLASS, tuple(range(num_classes * index, num_classes * (index + 1))))


def set_of_phone(phone_sets: PhoneSets) -> np.ndarray:
    """By phone, the index of its set. Phone 0, the edge of an utterance, gets `len(phone_sets)`."""
    table = np.full(max(map(max, phone_sets)) + 1, len(phone_sets))
    for index, phones in enumerate(phone_sets):
        table[list(phones)] = index
    return table


def _biphone_counts(phone_sets: PhoneSets, phone_sequences: Iterable[np.ndarray]) -> np.ndarray:
    """[left set or edge, central set]."""
    table = set_of_phone(phone_sets)
    counts = np.zeros((len(phone_sets) + 1, len(phone_sets)), np.int64)
    for phones in phone_sequences:
        sets = table[np.append(0, phones).astype(np.intp)]
        np.add.at(counts, (sets[:-1], sets[1:]), 1)
    return counts

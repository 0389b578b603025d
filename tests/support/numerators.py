"""Small random systems, and plain ways to compare the acceptors that are built from them."""

import math
from collections import defaultdict

import numpy as np

from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import PDF_CLASS, Split, Table, Tree
from chain.io.fst import Fst
from chain.lang.topology import HmmState, Topology, chain_topology
from chain.objective import reference

PHONES = [1, 2, 3, 4]
CONTEXTS = [(1, 0), (2, 1), (2, 0), (3, 1), (3, 2)]

# Three states, of which the second may be skipped and the first has no self-loop.
LONG_HMM = (
    HmmState(0, 0, ((1, 0.7), (2, 0.3))),
    HmmState(1, 1, ((1, 0.6), (2, 0.4))),
    HmmState(2, 2, ((2, 0.25), (3, 0.75))),
    HmmState(-1, -1, ()),
)


def random_system(width=2, central=1, *, long_hmms=False, phones=PHONES):
    """A tree that asks about every position of its context, and its transition model."""
    rng, pdfs = np.random.default_rng(width + central), iter(range(10_000))
    topology = Topology((LONG_HMM,), dict.fromkeys(phones, 0)) if long_hmms else chain_topology(phones)

    def subtree(keys):
        if not keys:
            return next(pdfs)
        values = sorted(rng.choice([0, *phones], len(phones) // 2, replace=False).tolist())
        return Split(keys[0], tuple(values), subtree(keys[1:]), subtree(keys[1:]))

    def root(phone):
        others = [key for key in range(width) if key != central]
        return Table(PDF_CLASS, tuple(subtree(others) for _ in range(3 if long_hmms else 2)))

    tree = Tree(
        width,
        central,
        Table(central, tuple(root(p) if p in phones else None for p in range(max(phones) + 1))),
    )
    return tree, TransitionModel.from_tree(tree, topology)


def random_phones(count, seed=0, phones=PHONES):
    rng = np.random.default_rng(seed)
    return [rng.choice(phones, rng.integers(1, 12)).astype(np.int32) for _ in range(count)]


def acceptor(arcs, final):
    """arcs: (source, next state, label, cost). final: {state: cost}."""
    source, target, label, cost = zip(*arcs, strict=True) if arcs else [()] * 4
    costs = [final.get(state, math.inf) for state in range(1 + max([0, *source, *target, *final]))]
    return Fst.from_arcs(source, target, label, label, cost, costs)


def paths(fst, max_length):
    """For each sequence of up to `max_length` labels, the costs of its paths. Epsilons must not loop."""
    found, stack = defaultdict(list), [(fst.start, (), 0.0)] if fst.num_states else []
    while stack:
        state, labels, cost = stack.pop()
        if fst.final[state] < math.inf:
            found[labels].append(cost + float(fst.final[state]))
        for label, _, weight, target in fst.arcs[fst.offsets[state] : fst.offsets[state + 1]].tolist():
            if not label or len(labels) < max_length:
                stack.append((target, (*labels, label) if label else labels, cost + weight))
    return dict(found)


def best_costs(fst, max_length):
    return {labels: min(costs) for labels, costs in paths(fst, max_length).items()}


def assert_same_posteriors(actual, expected, num_frames, atol=1e-4):
    """On random scores, both graphs give the same total and the same posteriors, so the same training."""
    num_pdfs = max(actual.arcs["ilabel"].max(), expected.arcs["ilabel"].max())
    scores = np.random.default_rng(0).normal(size=(num_frames, num_pdfs))
    ours, theirs = reference.numerator(actual, scores), reference.numerator(expected, scores)
    assert np.isfinite(theirs.log_prob)
    assert abs(ours.log_prob - theirs.log_prob) <= atol * num_frames
    np.testing.assert_allclose(ours.occupancy, theirs.occupancy, atol=10 * atol)

"""Giving numerator paths the probabilities that they have in the denominator graph.

`normalization.fst` is the denominator graph with the initial and final probabilities that training uses.
Intersected with it, a numerator is a subset of the denominator, so the objective is at most 0.

As in Kaldi, a constrained graph is then determinized, which keeps the best denominator path of each pdf
sequence, and a per-sequence graph is not, which keeps them all.
"""

import dataclasses

import numpy as np

from chain.errors import DataError, FormatError
from chain.fst.acceptors import intersect, min_path_length, remove_epsilons
from chain.fst.builder import Graph, build, to_fst, to_graph
from chain.fst.determinize import determinize, minimize
from chain.hmm.transition_model import TransitionModel
from chain.io.files import describe
from chain.io.fst import Fst, read_fst
from chain.supervision.supervision import Supervision

_INITIAL_STEPS = 100


def initial_probs(den_fst: Fst) -> np.ndarray:
    """float32 [states]: the mean of the first 100 distributions of a random walk from the start state."""
    source, target = den_fst.sources.astype(np.intp), den_fst.arcs["nextstate"].astype(np.intp)
    weight = np.exp(-den_fst.arcs["weight"].astype(np.float64))
    mass = np.bincount(source, weight, den_fst.num_states) + np.exp(-den_fst.final.astype(np.float64))
    step = weight / np.maximum(mass, np.finfo(np.float64).tiny)[source]
    current: np.ndarray = np.zeros(den_fst.num_states)
    total = np.zeros(den_fst.num_states)
    current[den_fst.start] = 1
    for _ in range(_INITIAL_STEPS):
        if not current.sum() > 0:
            raise DataError(
                f"the denominator graph has no path of {_INITIAL_STEPS} frames; see chain-make-den-fst"
            )
        current /= current.sum()
        total += current
        current = np.bincount(target, current[source] * step, den_fst.num_states)
    return (total / _INITIAL_STEPS).astype(np.float32)


class Normalizer:
    """`scale` multiplies the costs of the normalization FST, and `name` stands for it in errors."""

    def __init__(self, fst: Fst, scale: float = 1.0, name: str = "the normalization FST") -> None:
        labels = fst.arcs["ilabel"]
        if not fst.num_arcs or not labels.all() or (labels != fst.arcs["olabel"]).any():
            raise FormatError(
                f"{name}: expected an acceptor without epsilons; make it with chain-make-den-fst"
            )
        self.name, self.num_pdfs = name, int(labels.max())
        arcs, final = fst.arcs.take(np.lexsort((labels, fst.sources))), fst.final.copy()
        for costs in (arcs["weight"], final):
            np.multiply(costs, scale, out=costs, where=costs < np.inf)
        self.graph = to_graph(Fst(fst.start, fst.offsets, arcs, final))

    @classmethod
    def read(cls, name: str, scale: float = 1.0) -> "Normalizer":
        return cls(read_fst(name), scale, describe(name))

    def check(self, num_pdfs: int) -> None:
        if self.num_pdfs > num_pdfs:
            raise DataError(
                f"{self.name} uses {self.num_pdfs} pdfs, but the supervision has {num_pdfs}; "
                "make both from one tree"
            )

    def intersect(self, graph: Graph) -> Graph:
        return build(intersect, graph, self.graph)

    def normalize(self, supervision: Supervision) -> Supervision | None:
        """None if the denominator graph has none of the supervision's paths that fit its frames."""
        self.check(supervision.label_dim)
        if supervision.num_sequences != 1:
            raise DataError(
                f"{supervision.source}: is a merged example; normalise examples before merging them"
            )
        fst, frames = supervision.graphs[0], supervision.frames_per_sequence
        if supervision.is_end_to_end:
            graph = self.intersect(build(remove_epsilons, to_graph(fst)))
        elif (fst.arcs["nextstate"] > fst.sources).all():
            graph = build(minimize, build(determinize, self.intersect(to_graph(fst))))
        else:
            raise FormatError(f"{supervision.source}: its states are not in order of time; create it again")
        needed = min_path_length(to_fst(graph))
        if needed is None or needed > frames:
            return None
        if supervision.is_end_to_end:
            result = Supervision.per_sequence([to_fst(graph)], [frames], supervision.label_dim)
        else:
            result = Supervision.constrained(to_fst(graph), frames, supervision.label_dim)
        return dataclasses.replace(
            result, weight=supervision.weight, alignment_pdfs=supervision.alignment_pdfs
        )


def to_pdf_labels(graph: Graph, transition_model: TransitionModel) -> Graph:
    """The acceptor of pdf + 1 for a graph whose input labels are transition-ids."""
    arcs = graph.arcs.copy()
    arcs["ilabel"] = arcs["olabel"] = transition_model.pdf[arcs["ilabel"]] + 1
    return Graph(graph.offsets, arcs, graph.final)


def training_graph_to_pdfs(fst: Fst, transition_model: TransitionModel, source: str) -> Graph:
    """An epsilon-free acceptor of pdf + 1 for a graph from `compile-train-graphs`; `source` names it."""
    largest = fst.arcs["ilabel"].max(initial=0)
    if largest > transition_model.num_transition_ids:
        raise DataError(
            f"{source}: has transition-id {largest}, but the transition model has only "
            f"{transition_model.num_transition_ids}; compile the graphs with this model"
        )
    return to_pdf_labels(build(remove_epsilons, to_graph(fst)), transition_model)

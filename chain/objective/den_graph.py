"""The denominator graph, and its factored form.

In a chain graph the arcs into a state carry very few pdfs: as a rule one for entry and one for the self-loop.
Giving a state one copy for each pdf that enters it makes that exact. The copies have the same future, so they
share the state's self-loop and outgoing arcs. With p = exp(output), one frame of the forward pass is then

    next[d] = p[entry_pdf[d]] * (W alpha)[d] + p[loop_pdf[d]] * loop_weight[d] * alpha[d]

for a sparse matrix W that does not depend on the frame. An arc costs one gather, and posteriors are found for
each state rather than for each arc.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from chain.errors import DataError
from chain.io.files import Name
from chain.io.fst import Fst, offsets_of, read_fst
from chain.objective.numerator_batch import NumeratorBatch
from cudamatrix.device import Device
from cudamatrix.jit import jit
from cudamatrix.workspace import Need

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KINDS_OF_WORK = 4096
MAX_FACTORED_ARCS = 100_000_000
MIN_COST = -20.0  # an arc "probability" above e^20 could overflow float32 beside an output of 30


@dataclass(frozen=True, eq=False)
class FactoredGraph:
    """W[dest, source] = weight, over arcs [A]; the other arrays are by state [S]. All are 32-bit."""

    source: np.ndarray
    dest: np.ndarray
    weight: np.ndarray
    entry_pdf: np.ndarray
    loop_pdf: np.ndarray
    loop_weight: np.ndarray  # 0 where a state has no self-loop
    initial: np.ndarray
    original: np.ndarray  # the state of the FST that this is a copy of

    @property
    def num_states(self) -> int:
        return len(self.initial)

    @property
    def entering(self) -> np.ndarray:
        """W initial"""
        return np.bincount(
            self.dest, self.weight.astype(np.float64) * self.initial[self.source], self.num_states
        )

    def reordered(self, order: np.ndarray) -> FactoredGraph:
        """The graph whose state i is `order[i]`. The number `num_states` stands for a state with no mass."""
        position = np.empty(self.num_states + 1, np.int32)
        position[order] = np.arange(len(order))
        by_state = (self.entry_pdf, self.loop_pdf, self.loop_weight, self.initial, self.original)
        return FactoredGraph(
            position[self.source],
            position[self.dest],
            self.weight,
            *(np.pad(a, (0, 1))[order] for a in by_state),
        )


class DenominatorGraph:
    """The graph of all phone sequences, shared by every minibatch and usable on any device.

    `fst` is an epsilon-free acceptor whose labels are pdf + 1. `name` is what messages call it.
    """

    def __init__(self, fst: Fst, num_pdfs: int, name: str = "the denominator graph") -> None:
        _check(fst, num_pdfs, name)
        self.fst, self.num_pdfs, self.name = fst, num_pdfs, name
        self.num_states = fst.num_states
        self.initial_probs = _initial_probs(fst, name)
        self.factored = _factor(fst, self.initial_probs, name)
        self._unused_pdfs = np.flatnonzero(np.bincount(fst.arcs["ilabel"] - 1, minlength=num_pdfs) == 0)
        self._layouts: dict[Hashable, Any] = {}

    @classmethod
    def read(cls, name: Name, num_pdfs: int) -> DenominatorGraph:
        """Read Kaldi's `den.fst` for a network with `num_pdfs` outputs."""
        return cls(read_fst(name), num_pdfs, str(name))

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own layouts, which hold device addresses."""
        return self.__dict__ | {"_layouts": {}}

    def layout(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(self.factored, *arguments)`, computed once: the graph as one back end wants it."""
        key = (build, *arguments)
        if key not in self._layouts:
            self._layouts[key] = build(self.factored, *arguments)
        return self._layouts[key]

    def need(self, device: Device, *work: Hashable) -> Need:
        """That of some work with this graph. The card's limits choose the back end."""
        return self.layout(_needs)(device, device.shared_memory_per_block, device.num_multiprocessors, work)

    def check_outputs(self, num_outputs: int) -> None:
        if num_outputs != self.num_pdfs:
            raise DataError(
                f"the network has {num_outputs} outputs, but {self.name} was read for {self.num_pdfs} pdfs; "
                "make both from one tree"
            )

    def check(self, numerators: NumeratorBatch) -> None:
        """Refuse numerators made with another tree. Warn, once, if they use pdfs that this graph lacks."""
        if numerators.num_pdfs != self.num_pdfs:
            raise DataError(
                f"the examples have {numerators.num_pdfs} pdfs, but {self.name} was read for a model with "
                f"{self.num_pdfs}; make the model, the graph and the examples from one tree"
            )
        unused = self._unused_pdfs
        if unused.size and (lacking := unused[numerators.used_pdfs[unused]]).size:
            self._unused_pdfs = unused[:0]
            logger.warning(
                "The examples use %d pdfs, such as %d, that %s lacks. Was that den.fst made with them?",
                *(lacking.size, lacking[0], self.name),
            )


def _needs(_: FactoredGraph) -> Callable[..., Need]:
    return functools.lru_cache(_KINDS_OF_WORK)(lambda *_: Need())


def _check(fst: Fst, num_pdfs: int, name: str) -> None:
    labels = fst.arcs["ilabel"]
    if fst.num_arcs == 0 or fst.start < 0:
        raise DataError(f"{name} is empty; give the den.fst that chain-make-den-fst writes")
    if labels.min() < 1:
        raise DataError(f"{name} has epsilon arcs; give the den.fst that chain-make-den-fst writes")
    if labels.max() > num_pdfs:
        raise DataError(
            f"{name} needs at least {labels.max()} pdfs, but the model has {num_pdfs}; "
            "make both from one tree"
        )
    if not ((fst.arcs["weight"] >= MIN_COST).all() and (fst.final >= MIN_COST).all()):
        raise DataError(
            f"{name} has a cost that is NaN or below {MIN_COST:g}; make it again with chain-make-den-fst"
        )


def _initial_probs(fst: Fst, name: str) -> np.ndarray:
    """Kaldi's: the mean of the first 100 distributions of a random walk from the start state."""
    source, weight = fst.sources, np.exp(-fst.arcs["weight"].astype(np.float64))
    mass = np.bincount(source, weight, fst.num_states) + np.exp(-fst.final.astype(np.float64))
    step = weight / np.maximum(mass, np.finfo(np.float64).tiny)[source]
    probs = _walk(source, fst.arcs["nextstate"].copy(), step, fst.start, np.zeros(fst.num_states))
    if not np.isfinite(probs).all():
        raise DataError(f"{name} has no path of 100 frames; give the den.fst that chain-make-den-fst writes")
    return probs.astype(np.float32)


@jit(error_model="numpy")
def _walk(source: np.ndarray, dest: np.ndarray, step: np.ndarray, start: int, mean: np.ndarray) -> np.ndarray:
    current, following = mean.copy(), mean.copy()
    following[start], total = 1.0, 1.0
    for _ in range(100):
        for state in range(len(mean)):
            current[state], following[state] = following[state] / total, 0.0
            mean[state] += current[state] / 100
        total = 0.0
        for arc in range(len(step)):
            flow = current[source[arc]] * step[arc]
            following[dest[arc]] += flow
            total += flow
    return mean


def _factor(fst: Fst, initial_probs: np.ndarray, name: str) -> FactoredGraph:
    source, dest, pdf = fst.sources, fst.arcs["nextstate"].astype(np.int64), fst.arcs["ilabel"] - 1
    weight = np.exp(-fst.arcs["weight"].astype(np.float64)).astype(np.float32)

    # A state's likeliest self-loop is its own. Any other enters it, like an arc from elsewhere.
    loops = np.flatnonzero(source == dest)
    loops = loops[np.argsort(-weight[loops], kind="stable")]
    loops = loops[np.unique(source[loops], return_index=True)[1]]
    loop_pdf, loop_weight = np.zeros(fst.num_states, np.int32), np.zeros(fst.num_states, np.float32)
    loop_pdf[source[loops]], loop_weight[source[loops]] = pdf[loops], weight[loops]
    entering = np.setdiff1d(np.flatnonzero(weight), loops, assume_unique=True)
    source, dest, pdf, weight = source[entering], dest[entering], pdf[entering], weight[entering]

    # One copy for each (state, entry pdf), and one for each state that nothing enters.
    unentered = np.flatnonzero(np.bincount(dest, minlength=fst.num_states) == 0)
    copies, copy_of_arc = np.unique(np.concatenate([dest << 32 | pdf, unentered << 32]), return_inverse=True)
    original, entry_pdf = copies >> 32, copies.astype(np.int32)
    first_copy = offsets_of(np.bincount(original))
    initial = np.zeros(len(copies), np.float32)
    initial[first_copy[:-1]] = initial_probs

    repeats = np.diff(first_copy)[source]
    if (num_arcs := int(repeats.sum())) > MAX_FACTORED_ARCS:
        raise DataError(
            f"{name} is too large: with one entry pdf a state it has {num_arcs} arcs, and the limit is "
            f"{MAX_FACTORED_ARCS}; use a smaller phone LM"
        )
    arc = np.repeat(np.arange(len(source)), repeats)
    from_copy = first_copy[source[arc]] + np.arange(num_arcs) - offsets_of(repeats)[arc]
    arcs = from_copy.astype(np.int32), copy_of_arc[arc].astype(np.int32), weight[arc]
    by_state = entry_pdf, loop_pdf[original], loop_weight[original], initial, original.astype(np.int32)
    return FactoredGraph(*arcs, *by_state)

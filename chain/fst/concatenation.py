"""Constrained numerators end to end: the graph of a merged example, state for state as Kaldi numbers it.

Kaldi joins the graphs with epsilons, removes those, and sorts the states breadth first. So each final state
of one graph takes over the first arcs of the next, whose start state goes; and since OpenFst's epsilon
removal reverses the arcs of every state, the search sees them last to first. Here all the graphs are searched
together, one frame at a time.
"""

import numpy as np

from chain.errors import FormatError
from chain.fst.fst_batch import FstBatch, ranges
from chain.io.fst import Fst, offsets_of


def concatenate(graphs: FstBatch, num_frames: np.ndarray, name: str) -> Fst:
    """num_frames [N]: the length of every path through each graph. `name` says where they are from."""
    if not np.diff(graphs.state_offsets).all():
        raise FormatError(f"{name}: a numerator graph has no states; create the examples again")
    if not graphs.arcs["ilabel"].all():
        graphs = FstBatch.from_fsts([_without_first_epsilons(fst) for fst in graphs])
    starts, targets, degree = graphs.state_offsets[:-1], graphs.targets, np.diff(graphs.offsets)
    owner = np.repeat(np.arange(len(graphs)), np.diff(graphs.state_offsets))
    order, time = _search(graphs.offsets, targets, starts, int(num_frames.max()))
    is_last = time == num_frames[owner]
    source_time = time.repeat(degree)
    if (
        not graphs.arcs["ilabel"].all()
        or ((time[targets] != source_time + 1) & (source_time >= 0)).any()
        or (is_last != (graphs.final < np.inf)).any()
        or (is_last != (degree == 0))[order].any()
    ):
        raise FormatError(
            f"{name}: a numerator graph does not take one arc a frame; create the examples again"
        )

    order = order[np.argsort(owner[order].astype(np.min_scalar_type(len(graphs))), kind="stable")]  # by radix
    order = order[(time[order] > 0) | (order == 0)]
    number = np.empty(len(time), np.int32)
    number[order] = np.arange(len(order))
    is_joint = is_last[order] & (owner[order] < len(graphs) - 1)
    donor = np.where(is_joint, graphs.state_offsets[owner[order] + 1], order)  # whose arcs each state has
    counts, final = degree[donor], graphs.final[order]
    chosen = ranges(graphs.offsets[donor + 1] - 1, counts, step=-1)
    arcs = graphs.arcs.take(chosen)
    arcs["nextstate"] = number[targets[chosen]]
    arcs["weight"] += np.where(is_joint, final, np.float32(0)).repeat(counts)
    return Fst(0, offsets_of(counts), arcs, np.where(is_joint, np.float32(np.inf), final))


def _search(
    offsets: np.ndarray, targets: np.ndarray, starts: np.ndarray, num_frames: int
) -> tuple[np.ndarray, np.ndarray]:
    """The states in the order that a breadth-first search finds them, and each one's depth or -1."""
    degree, first_arc, turns = np.diff(offsets), offsets[:-1], np.arange(len(targets))
    found_by = np.full(len(degree), len(targets))  # the turn of the first arc into each state
    found_by[starts] = -1
    layers, num_seen = [starts], 0
    while len(layer := layers[-1]) and len(layers) <= num_frames:
        counts = degree[layer]
        ends = counts.cumsum()
        turn = turns[num_seen : num_seen + ends[-1]]
        # A state's arcs take their turns last to first, so arc + turn is the same for them all.
        reached = targets[(first_arc[layer] + ends + (num_seen - 1)).repeat(counts) - turn]
        np.minimum.at(found_by, reached, turn)
        layers.append(reached[found_by[reached] == turn])
        num_seen += len(turn)
    order, time = np.concatenate(layers), np.full(len(degree), -1)
    time[order] = np.arange(len(layers)).repeat([len(layer) for layer in layers])
    return order, time


def _without_first_epsilons(fst: Fst) -> Fst:
    """A chunk that is yet to be normalised starts with epsilons. Of identical arcs, the cheapest stays."""
    first = fst.arcs[: fst.offsets[1]]
    entries = first[first["ilabel"] == 0][::-1]
    counts = np.diff(fst.offsets)[entries["nextstate"]]
    adopted = fst.arcs[ranges(fst.offsets[entries["nextstate"]], counts)]
    adopted["weight"] += entries["weight"].repeat(counts)
    arcs = np.concatenate([first[first["ilabel"] != 0], adopted, fst.arcs[len(first) :]])
    source = np.zeros(len(arcs), np.int32)
    source[len(arcs) - fst.num_arcs + len(first) :] = fst.sources[len(first) :]
    identity = np.column_stack([source, arcs["ilabel"], arcs["nextstate"]])
    _, kept, group = np.unique(identity, axis=0, return_index=True, return_inverse=True)
    np.minimum.at(arcs["weight"], kept[group], arcs["weight"].copy())
    kept.sort()
    return Fst(0, offsets_of(np.bincount(source[kept], minlength=fst.num_states)), arcs[kept], fst.final)

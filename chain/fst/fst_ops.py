"""FST algorithms, from `Fst` to `Fst`. Weights are negated logs, and no function changes its argument."""

from collections.abc import Sequence

import numpy as np

from chain.errors import DataError
from chain.fst import composition, partition, subsets
from chain.fst.builder import Graph, kernel
from chain.fst.key_table import new_graph, new_table, with_capacity
from chain.io.fst import ARC, Fst, offsets_of

DELTA = 1 / 1024  # OpenFst's default tolerance for equal weights
MAX_COST = 1e5  # Beyond this, float32 sums lose that tolerance, and the algorithms may never end.

_MAX_EPSILON_PATH = 10_000
_NOT_DETERMINIZABLE = (
    "the graph cannot be determinized; remove the grammar's epsilon loops and ambiguous cycles, "
    "and give each word sequence one output"
)


def compose(left: Fst, right: Fst) -> Fst:
    """The composition, which may have states that lead nowhere. It is quick if `left` has few branchings."""
    if left.start < 0 or right.start < 0:
        return keep_states(left, np.zeros(left.num_states, bool))
    first, second = _graph(checked_costs(arc_sort(left, "olabel"))), _graph(checked_costs(right))

    def attempt(capacity: int) -> Fst:
        out, start = new_graph(capacity), left.start << 32 | right.start
        return _result(out, composition.compose(first, second, start, out, new_table(capacity)))

    return with_capacity(attempt, 2 * left.num_arcs + 8 * right.num_arcs)


def compose_context(
    fst: Fst, context_width: int, central_position: int, disambig_phones: Sequence[int] = ()
) -> tuple[Fst, int, np.ndarray]:
    """Replace the phones on the input side by phones in context.

    Also returns n and windows [m, context_width]. Labels 1 to n - 1 are the disambiguation symbols in order,
    and label n + i is `windows[i]`. A window with 0 at its centre stands in while right context is awaited.
    """
    labels = fst.arcs["ilabel"]
    num_passed, the_end = len(disambig_phones) + 1, max(int(labels.max(initial=0)), *disambig_phones, 0) + 1
    numbers = num_passed + np.arange(the_end + 1, dtype=np.int32)
    numbers[[0, *disambig_phones]] = range(num_passed)
    windows = np.append(np.arange(the_end), 0)[:, None]
    fst = with_arcs(fst, ilabel=numbers[labels])
    for _ in range(context_width - 1 - central_position):
        fst = _ending_in(fst, numbers[the_end])
    if context_width == 1:
        windows[np.bincount(labels, minlength=len(windows)) * (numbers >= num_passed) == 0] = 0
    for _ in range(context_width - 1):  # a window is a pair of windows that are one phone shorter
        fst, pairs = _pair_labels(fst, num_passed)
        previous = np.where((pairs >> 32 > 0)[:, None], windows[np.maximum((pairs >> 32) - num_passed, 0)], 0)
        windows = np.column_stack([previous[:, 0], windows[(pairs & 0xFFFFFFFF) - num_passed]])
    return fst, num_passed, windows


def _ending_in(fst: Fst, label: int) -> Fst:
    """The same paths, each with one more arc."""
    finals = np.flatnonzero(fst.final < np.inf)
    added = np.zeros(len(finals), ARC)
    added["ilabel"], added["weight"], added["nextstate"] = label, fst.final[finals], fst.num_states
    offsets = offsets_of(np.append(np.diff(fst.offsets) + (fst.final < np.inf), 0))
    final = np.append(np.full(fst.num_states, np.inf), 0).astype(np.float32)
    return Fst(fst.start, offsets, np.insert(fst.arcs, fst.offsets[finals + 1], added), final)


def _pair_labels(fst: Fst, num_passed: int) -> tuple[Fst, np.ndarray]:
    def attempt(capacity: int) -> tuple[Fst, np.ndarray]:
        out, pairs = new_graph(capacity), new_table(capacity)
        size = composition.pair_labels(_graph(fst), fst.start, num_passed, out, new_table(capacity), pairs)
        return _result(out, size), pairs.keys[: pairs.sizes[0]]

    return with_capacity(attempt, 8 * fst.num_arcs)


def determinize(fst: Fst, *, add_paths: bool = True) -> Fst:
    """Determinize a trimmed FST, with epsilon as a label like any other.

    Paths that merge add their probabilities; without `add_paths`, the cheapest stands for all. A graph that
    has no deterministic form shows as growth without end.
    """
    if fst.start < 0:
        return fst
    offsets, arcs, final = _graph(checked_costs(fst))
    graph = Graph(np.append(offsets, len(arcs)), arcs, np.append(final, np.float32(0)))
    max_states = 4 * (fst.num_states + fst.num_arcs) + 5000

    def attempt(capacity: int) -> Fst:
        out, work = new_graph(capacity), subsets.new_subsets(graph, capacity, add_paths)
        return _result(out, subsets.determinize(graph, fst.start, max_states, out, work))

    try:
        return with_capacity(attempt, 8 * fst.num_arcs)
    except subsets.Failed:
        raise DataError(_NOT_DETERMINIZABLE) from None


def minimize_encoded(fst: Fst, delta: float = DELTA) -> Fst:
    """Merge the states of a trimmed FST whose futures have equal labels and weights, rounded to `delta`."""
    if fst.start < 0:
        return fst
    step = np.float32(delta)
    weight, final = (
        np.floor(costs / step + np.float32(0.5)) * step for costs in (fst.arcs["weight"], fst.final)
    )
    graph = _graph(Fst(fst.start, fst.offsets, with_arcs(fst, weight=weight).arcs, final))
    rows, repeated = np.zeros((7, fst.num_states), np.int32), np.zeros(fst.num_arcs, bool)
    tables = np.empty((3, 4 * max(fst.num_states, np.diff(fst.offsets).max())), np.int64)
    partition.refine(graph, *_sources(graph), rows, tables, repeated)
    classes, first = rows[0], rows[1]
    first[classes[::-1]] = np.arange(fst.num_states)[::-1]
    stand_in = first[classes]
    graph.arcs["nextstate"] = stand_in[graph.arcs["nextstate"]]
    return keep_states(
        Fst(int(stand_in[fst.start]), *graph), stand_in == np.arange(fst.num_states), ~repeated
    )


def remove_epsilons(fst: Fst, *, add_paths: bool = False) -> Fst:
    """Remove arcs with epsilon on both sides, and trim. Of paths that merge only the cheapest is kept, unless
    `add_paths` asks for the sum of their probabilities.
    """
    is_epsilon = (fst.arcs["ilabel"] == 0) & (fst.arcs["olabel"] == 0)
    rest = keep_arcs(fst, ~is_epsilon)
    sources, reached, costs = _epsilon_paths(keep_arcs(checked_costs(fst), is_epsilon), add_paths)
    path, arcs = arcs_out_of(rest, reached)
    columns = [sources[path], *(arcs[name] for name in ("ilabel", "olabel", "nextstate"))]
    (source, ilabel, olabel, nextstate), weight = _merged(columns, arcs["weight"] + costs[path], add_paths)
    _, final = _merged([sources], costs + fst.final[reached], add_paths)
    return connect(Fst.from_arcs(source, nextstate, ilabel, olabel, weight, final, fst.start))


def _epsilon_paths(epsilons: Fst, add_paths: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """First state, last state and cost, for each pair that a path joins. Each round adds one arc."""
    states = np.arange(epsilons.num_states)
    moving = states[np.diff(epsilons.offsets) > 0]
    pairs, costs = [moving, moving], np.zeros(len(moving))
    for _ in range(_MAX_EPSILON_PATH):
        path, arcs = arcs_out_of(epsilons, pairs[1])
        longer = [np.append(moving, pairs[0][path]), np.append(moving, arcs["nextstate"])]
        before = costs
        pairs, costs = _merged(
            longer, np.append(np.zeros(len(moving)), costs[path] + arcs["weight"]), add_paths
        )
        if len(costs) == len(before) and np.allclose(costs, before, rtol=0, atol=1e-6):
            still = np.setdiff1d(states, moving)
            return (
                np.append(pairs[0], still),
                np.append(pairs[1], still),
                np.append(costs, np.zeros(len(still))),
            )
    raise DataError(_NOT_DETERMINIZABLE)


def _merged(columns: list[np.ndarray], costs: np.ndarray, add: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct rows, sorted, and for each the least cost or the cost of the summed probabilities."""
    order = np.lexsort(columns[::-1])
    firsts = np.flatnonzero(np.any([np.diff(column[order], prepend=-1) for column in columns], axis=0))
    merged = -(np.logaddexp if add else np.maximum).reduceat(-costs[order], firsts)
    return [column[order[firsts]] for column in columns], merged


def arcs_out_of(fst: Fst, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arcs of each of `states` in turn, after their states' positions in `states`."""
    positions, numbers = expand_ranges(fst.offsets[states], fst.offsets[states + 1] - fst.offsets[states])
    return positions, fst.arcs.take(numbers)


def expand_ranges(firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the numbers of each range in turn: which range it is, and the number."""
    positions = np.repeat(np.arange(len(firsts)), counts)
    return positions, np.arange(len(positions)) + (firsts - offsets_of(counts)[:-1])[positions]


def connect(fst: Fst) -> Fst:
    """Keep the states that lie on a complete path, and their arcs of finite cost."""
    if (fst.arcs["weight"] == np.inf).any():
        fst = keep_arcs(fst, fst.arcs["weight"] < np.inf)
    graph, stack = _graph(fst), np.empty(fst.num_states + 1, np.int32)
    reached, ending = np.arange(fst.num_states) == fst.start, graph.final < np.inf
    partition.spread(graph.offsets, graph.arcs["nextstate"].copy(), reached, stack)
    partition.spread(*_sources(graph), ending, stack)
    return fst if (reached & ending).all() else keep_states(fst, reached & ending)


def keep_states(fst: Fst, keep: np.ndarray, arcs: np.ndarray | bool = True) -> Fst:
    """The states that the mask `keep` selects, in their order, with those of `arcs` that join them."""
    number = np.cumsum(keep, dtype=np.int32) - 1
    kept = keep_arcs(fst, np.repeat(keep, np.diff(fst.offsets)) & keep[fst.arcs["nextstate"]] & arcs)
    kept.arcs["nextstate"] = number[kept.arcs["nextstate"]]
    start = int(number[fst.start]) if keep.any() else -1
    return Fst(start, kept.offsets[np.append(keep, True)], kept.arcs, fst.final[keep])


def reverse(fst: Fst) -> Fst:
    """The reversed paths, from a new start state 0 with an epsilon arc to each former final state."""
    finals = np.flatnonzero(np.isfinite(fst.final))
    zeros = np.zeros_like(finals)
    final = np.full(fst.num_states + 1, np.inf, np.float32)
    final[fst.start + 1] = 0
    return Fst.from_arcs(
        np.append(zeros, fst.arcs["nextstate"] + 1),
        np.append(finals, fst.sources) + 1,
        np.append(zeros, fst.arcs["ilabel"]),
        np.append(zeros, fst.arcs["olabel"]),
        np.append(fst.final[finals], fst.arcs["weight"]),
        final,
    )


def arc_sort(fst: Fst, by: str = "ilabel") -> Fst:
    """Sort each state's arcs by "ilabel" or "olabel"."""
    order = np.argsort(fst.sources.astype(np.int64) << 32 | fst.arcs[by], kind="stable")
    return Fst(fst.start, fst.offsets, fst.arcs.take(order), fst.final)


def with_arcs(fst: Fst, **fields: np.ndarray) -> Fst:
    """A copy with new values for some of ilabel, olabel, weight and nextstate."""
    arcs = np.ascontiguousarray(fst.arcs).view(np.int32).copy().view(ARC)  # far quicker than field by field
    for name, values in fields.items():
        arcs[name] = values
    return Fst(fst.start, fst.offsets, arcs, fst.final)


def keep_arcs(fst: Fst, keep: np.ndarray) -> Fst:
    """The same states, with the arcs that the mask `keep` selects."""
    return Fst(fst.start, offsets_of(keep)[fst.offsets], fst.arcs.compress(keep), fst.final)


def push_special(fst: Fst, delta: float = DELTA, max_iterations: int = 200) -> Fst:
    """Reweight a trimmed FST so that every state's probabilities, the final one included, have one sum.

    Let M[s, t] be the probability from s to t, with a final probability counted as an arc to the start, and
    v the leading eigenvector of M. Scaling M[s, t] by v[t] / v[s] makes each row sum to the eigenvalue, and
    leaves the weight of a complete path as it was. Unlike ordinary pushing, this works when the total
    probability is infinite. The power method finds v, on M + 0.1 I so that it converges for periodic graphs,
    and stops when the log sums are within `delta` of one another.
    """
    sources, targets = fst.sources, fst.arcs["nextstate"].copy()
    probability, final_probability = (  # any v keeps the paths' weights, so extremes may be cut off
        np.exp(-np.maximum(costs, -100, dtype=np.float64)) for costs in (fst.arcs["weight"], fst.final)
    )
    v, product = np.ones(fst.num_states), np.empty(fst.num_states)
    for _ in range(max_iterations):
        if _power_step(
            _graph(fst).offsets, targets, probability, final_probability, fst.start, v, product
        ) <= np.exp(delta):
            break
        np.maximum(product / product.max(), 1e-200, out=v)
    potential = -np.log(v)
    pushed = with_arcs(fst, weight=fst.arcs["weight"] + potential[targets] - potential[sources])
    final = fst.final + potential[fst.start] - potential
    return Fst(fst.start, fst.offsets, pushed.arcs, final.astype(np.float32))


@kernel
def _power_step(
    offsets: np.ndarray,
    targets: np.ndarray,
    probability: np.ndarray,
    final: np.ndarray,
    start: int,
    v: np.ndarray,
    out: np.ndarray,
) -> float:
    """Put (M + 0.1 I) v in `out`. Returns the ratio of the largest to the smallest of (M v) / v."""
    least, most = np.inf, 0.0
    for state in range(len(v)):
        total = 0.0
        for index in range(offsets[state], offsets[state + 1]):
            total += probability[index] * v[targets[index]]
        total += final[state] * v[start]
        least, most, out[state] = (
            min(least, total / v[state]),
            max(most, total / v[state]),
            total + 0.1 * v[state],
        )
    return most / least


def remove_local_epsilons(fst: Fst) -> Fst:
    """Remove those input-epsilon arcs that can go without adding an arc: the only arcs out of their states.

    The arcs into such a state take over its arc's destination, weight and output label, unless both arcs
    have an output label. Each round shortens every chain of such arcs by one.
    """
    while True:
        only = fst.offsets[:-1][(np.diff(fst.offsets) == 1) & np.isinf(fst.final)]
        only = only[fst.arcs["ilabel"][only] == 0]
        way_out = np.full(fst.num_states, -1)
        way_out[fst.sources[only]] = only
        targets = fst.arcs["nextstate"]
        first = np.flatnonzero((way_out[targets] >= 0) & (targets != fst.sources))
        second = fst.arcs[way_out[targets[first]]]
        mergeable = (fst.arcs["olabel"][first] == 0) | (second["olabel"] == 0)
        first, second = first[mergeable], second[mergeable]
        if not first.size:
            return connect(fst)
        fst = with_arcs(fst)
        fst.arcs["olabel"][first] += second["olabel"]
        fst.arcs["weight"][first] += second["weight"]
        fst.arcs["nextstate"][first] = second["nextstate"]


def checked_costs(fst: Fst) -> Fst:
    """`fst`, once it is known that its costs are within `MAX_COST`."""
    for costs in (fst.arcs["weight"], fst.final):
        if (extreme := costs[~(np.abs(costs) <= MAX_COST) & (costs != np.inf)]).size:
            raise DataError(
                f"has a cost of {extreme[0]:g}, and the limit is {MAX_COST:g}; correct its weights"
            )
    return fst


def _graph(fst: Fst) -> Graph:
    """The arrays, with the types that the kernels are compiled for."""
    arrays = ((fst.offsets, np.dtype(np.int64)), (fst.arcs, ARC), (fst.final, np.dtype(np.float32)))
    return Graph(*(np.require(array, dtype, ["C", "W"]) for array, dtype in arrays))


def _result(out: Graph, num_states: int) -> Fst:
    return Fst(0, out.offsets[: num_states + 1], out.arcs[: out.offsets[num_states]], out.final[:num_states])


def _sources(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    firsts, sources = np.zeros(len(graph.final) + 2, np.int64), np.empty(len(graph.arcs), np.int32)
    partition.list_sources(graph, firsts, sources)
    return firsts, sources

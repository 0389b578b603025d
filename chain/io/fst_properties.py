"""The property bits of an OpenFst header.

Most properties have a bit for yes and the next bit for no. With neither set the property is unknown, and
OpenFst works it out when it needs it. So we state only what a look-ahead graph needs, and all of a compact
acceptor's, which are part of the bytes of Kaldi's examples.
"""

import numpy as np

EXPANDED, MUTABLE = 1, 2
INPUT_SORTED, OUTPUT_SORTED = 1 << 28, 1 << 30
NGRAM = 0x25A5_5555_0001  # what every FST of the n-gram type states

# The position of each "yes" bit.
_YES = {
    "acceptor": (16,),
    "deterministic": (18, 20),
    "has epsilons": (22, 24, 26),
    "label sorted": (28, 30),
    "weighted": (32,),
    "cyclic": (34,),
    "start is on a cycle": (36,),
    "topologically sorted": (38,),
    "accessible": (40,),
    "coaccessible": (42,),
    "string": (44,),
    "has weighted cycles": (46,),
}


def acceptor_properties(start: int, sources: np.ndarray, arcs: np.ndarray, final: np.ndarray) -> int:
    """The bits of an acceptor. Those about paths stay unknown if it has a cycle longer than a self-loop."""
    num_states, labels, targets = len(final), arcs["ilabel"], arcs["nextstate"]
    keys = sources.astype(np.int64) << 32 | labels
    is_final, is_loop = final != np.inf, targets == sources
    has_cost = (arcs["weight"] != 0) & (arcs["weight"] != np.inf)
    in_a_row = start <= 0 and (targets == sources + 1).all() and not is_final[:-1].any()
    facts = {
        "acceptor": True,
        "deterministic": np.diff(np.sort(keys, kind="stable")).all(),  # the quickest on nearly sorted keys
        "has epsilons": not labels.all(),
        "label sorted": (np.diff(keys) >= 0).all(),
        "weighted": has_cost.any() or final[is_final].any(),
        "topologically sorted": (targets > sources).all(),
        "string": in_a_row and (np.bincount(sources, minlength=num_states)[~is_final] == 1).all(),
    }
    tails, heads = sources[~is_loop], targets[~is_loop]
    if _is_acyclic(num_states, tails, heads):
        # Without cycles, a walk backwards ends at a state with no way in, and one forwards with no way out.
        no_way_in = np.flatnonzero(np.bincount(heads, minlength=num_states) == 0)
        facts |= {
            "cyclic": is_loop.any(),
            "start is on a cycle": (sources[is_loop] == start).any(),
            "has weighted cycles": has_cost[is_loop].any(),
            "accessible": (no_way_in == start).all(),
            "coaccessible": is_final[np.bincount(tails, minlength=num_states) == 0].all(),
        }
    return sum(1 << (bit + (not holds)) for name, holds in facts.items() for bit in _YES[name])


def _is_acyclic(num_states: int, tails: np.ndarray, heads: np.ndarray) -> bool:
    """tails: ascending. Removes states with no way in, until none or only cycles are left."""
    if (heads > tails).all():
        return True
    ways_in, targets = np.bincount(heads, minlength=num_states).tolist(), heads.tolist()
    offsets = np.searchsorted(tails, np.arange(num_states + 1)).tolist()
    removed = [state for state, count in enumerate(ways_in) if not count]
    for state in removed:
        for target in targets[offsets[state] : offsets[state + 1]]:
            ways_in[target] -= 1
            if not ways_in[target]:
                removed.append(target)
    return len(removed) == num_states

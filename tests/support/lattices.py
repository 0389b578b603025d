"""Reading what the decoder writes."""

import numpy as np


def lattice_paths(lattice):
    """Every path of a CompactLattice, as (words, graph cost, acoustic cost, transition-ids)."""
    fst, bounds = lattice.fst, lattice.string_offsets

    def string(index):
        return tuple(lattice.strings[bounds[index] : bounds[index + 1]].tolist())

    def extend(state, words, graph, acoustic, ids):
        if np.isfinite(fst.final[state]):
            last = string(fst.num_arcs + state)
            yield (
                words,
                graph + float(fst.final[state]),
                acoustic + float(lattice.final_acoustic[state]),
                ids + last,
            )
        for index in range(fst.offsets[state], fst.offsets[state + 1]):
            word, _, weight, target = fst.arcs[index].tolist()
            costs = graph + weight, acoustic + float(lattice.acoustic[index])
            yield from extend(target, (*words, word), *costs, ids + string(index))

    return list(extend(fst.start, (), 0.0, 0.0, ()))

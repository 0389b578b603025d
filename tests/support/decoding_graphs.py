"""Small lexicons and language models, and a plain way to compare the weighted languages of graphs."""

import heapq
import math

import numpy as np

from chain.graph.hclg import GraphOptions, make_graph
from chain.hmm.flat_tree import tied_biphone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import write_fst
from chain.io.stream import write_object
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.lang.topology import chain_topology

LEXICON = """\
a AH
a(2) EY
an AE N
and AE N D
cat K AE T
to T UW
two T UW
"""

ARPA = """\
\\data\\
ngram 1=8
ngram 2=4

\\1-grams:
-99 <s> -0.3
-0.9 </s>
-0.7 a -0.2
-1.1 an -0.1
-0.8 and -0.4
-0.9 cat -0.25
-1.0 to
-1.2 two -0.3

\\2-grams:
-0.3 <s> a
-0.2 a cat
-0.4 cat and
-0.5 cat </s>

\\end\\
"""


def make_model(folder, text=LEXICON, lookahead=True, grammar=None, **options):
    """A folder with a transition model, its tree and its graph. The lang folder is beside them."""
    (folder / "model").mkdir(parents=True)
    (folder / "lexicon.txt").write_text(text)
    (folder / "lm.arpa").write_text(ARPA)
    lang = prepare_lang(folder / "lexicon.txt", folder / "lang", LangOptions(**options))
    tree = tied_biphone_tree(lang.phone_sets, [], min_biphone_count=0)
    model = TransitionModel.from_tree(tree, chain_topology(lang.real_phones))
    write_object(folder / "model/final.mdl", model.write)
    write_object(folder / "model/tree", tree.write)
    if grammar:
        write_fst(folder / "G.fst", grammar(lang.words))
    path = folder / ("G.fst" if grammar else "lm.arpa")
    make_graph(lang, path, tree, model, folder / "model/graph", GraphOptions(lookahead=lookahead))
    return lang, tree, model


def arcs_from(fst, state):
    return fst.arcs[fst.offsets[state] : fst.offsets[state + 1]].tolist()


def random_path(fst, rng):
    """The input and output labels, without epsilons, of a random walk from the start to a final state."""
    state, inputs, outputs = fst.start, [], []
    while True:
        arcs = arcs_from(fst, state)
        if math.isfinite(fst.final[state]) and (not arcs or rng.random() < 0.4):
            return [label for label in inputs if label], [label for label in outputs if label]
        ilabel, olabel, _, state = arcs[rng.integers(len(arcs))]
        inputs.append(ilabel)
        outputs.append(olabel)


def path_cost(fst, inputs, outputs):
    """The cost of the cheapest path with these labels; infinite if there is none. Weights may be negative."""
    inputs, outputs = [*inputs, None], [*outputs, None]
    best, queue, result = {}, [(0, 0, 0.0, fst.start)], math.inf
    while queue:
        i, o, cost, state = heapq.heappop(queue)
        if best.get((i, o, state), math.inf) <= cost:
            continue
        best[i, o, state] = cost
        if inputs[i] is None and outputs[o] is None:
            result = min(result, cost + float(fst.final[state]))
        for ilabel, olabel, weight, target in arcs_from(fst, state):
            if ilabel in (0, inputs[i]) and olabel in (0, outputs[o]):
                heapq.heappush(queue, (i + (ilabel != 0), o + (olabel != 0), cost + weight, target))
    return result


def assert_same_language(first, second, *, tolerance_per_label=0.0, paths=40):
    """Random paths of either graph cost the same in the other."""
    rng = np.random.default_rng(0)
    for fst in (first, second):
        for _ in range(paths):
            inputs, outputs = random_path(fst, rng)
            difference = abs(path_cost(first, inputs, outputs) - path_cost(second, inputs, outputs))
            assert difference <= 1e-4 + tolerance_per_label * (len(inputs) + 1), (inputs, outputs)

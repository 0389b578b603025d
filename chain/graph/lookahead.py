"""Look-ahead graphs, which Vosk composes as it decodes, and which take its run-time grammars.

    HCLr = self-loops(min(erase-disambig(H o C o det(L))))

A word's label comes out only once its phones tell it from all others. So that the language model can prune
before that, each state lists the labels that can come next. Words are numbered anew in the order of their
phones, which makes those lists a few intervals. Determinization keeps the best of the paths that merge: their
sum would favour a phone for the number of words that start with it. The grammar backs off by epsilons.
"""

import numpy as np

from chain.errors import DataError
from chain.fst import fst_ops
from chain.graph.hmm_fst import add_self_loops, erase_disambig, with_hmms
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.fst import Fst, offsets_of
from chain.io.fst_lookahead import Lookahead
from chain.io.fst_ngram import NgramTables
from chain.io.text import SymbolTable
from chain.lang.lang import Lang
from chain.lm.ngram import NEVER, NgramModel


def renumbered_words(lang: Lang) -> tuple[SymbolTable, np.ndarray]:
    """The words in the order of their phones, and by old id the new one. The rest, such as #0, come last."""
    spoken = sorted(lang.pronunciations, key=lambda word: lang.pronunciations[word][0].phones)
    old = [0, *spoken, *sorted(set(lang.words.values()).difference(spoken, [0]))]
    labels = np.zeros(max(old) + 1, np.int32)
    labels[old] = np.arange(len(old))
    return SymbolTable(map(lang.words.symbol, old)), labels


def make_hcl(
    lexicon: Fst, disambig_phones: list[int], tree: Tree, model: TransitionModel, final_label: int
) -> Lookahead:
    """From L with disambiguation symbols. Its words are below `final_label`, and other labels are dropped."""
    lexicon = fst_ops.keep_arcs(lexicon, lexicon.arcs["olabel"] < final_label)
    graph = fst_ops.minimize_encoded(fst_ops.determinize(fst_ops.connect(lexicon), add_paths=False))
    graph = erase_disambig(with_hmms(graph, disambig_phones, tree, model, add_paths=False), model)
    graph = add_self_loops(fst_ops.minimize_encoded(fst_ops.remove_local_epsilons(graph)), model)
    graph = fst_ops.arc_sort(graph, "olabel")
    return Lookahead(graph, *_next_labels(graph, final_label), final_label)


def _next_labels(graph: Fst, final_label: int) -> tuple[np.ndarray, np.ndarray]:
    """A state has the labels of its own arcs, and those of the states that its other arcs lead to.

    Each round takes the states whose successors are all done.
    """
    sources, labels = graph.sources, graph.arcs["olabel"]
    is_passed = (labels == 0) & (graph.arcs["nextstate"] != sources)
    passing, labelled = fst_ops.keep_arcs(graph, is_passed), fst_ops.keep_arcs(graph, labels > 0)
    backward = Fst.from_arcs(passing.arcs["nextstate"], passing.sources, 0, 0, 0, graph.final)
    num_waiting = np.diff(passing.offsets)
    states = np.flatnonzero(num_waiting == 0)
    firsts, counts = np.zeros((2, graph.num_states), np.int64)
    found, size = np.empty((graph.num_states, 2), np.int64), 0
    while states.size:
        owners, arcs = fst_ops.arcs_out_of(labelled, states)
        ending = np.flatnonzero(graph.final[states] < np.inf)
        own = np.append(arcs["olabel"], np.full(len(ending), final_label))
        heirs, arcs = fst_ops.arcs_out_of(passing, states)
        arc, places = fst_ops.expand_ranges(firsts[arcs["nextstate"]], counts[arcs["nextstate"]])
        owners = np.concatenate([owners, ending, heirs[arc]])
        joined = _joined(np.concatenate([own[:, None] + [0, 1], found[places]]) | owners[:, None] << 32)
        counts[states] = np.bincount(joined[:, 0] >> 32, minlength=len(states))
        firsts[states] = size + offsets_of(counts[states])[:-1]
        if size + len(joined) > len(found):
            found = np.resize(found, (2 * (size + len(joined)), 2))
        found[size : size + len(joined)], size = joined & 0xFFFFFFFF, size + len(joined)
        states, times = np.unique(fst_ops.arcs_out_of(backward, states)[1]["nextstate"], return_counts=True)
        num_waiting[states] -= times
        states = states[num_waiting[states] == 0]
    if num_waiting.any():
        raise DataError("a look-ahead graph cannot have loops inside a word or a phone; make a static one")
    return offsets_of(counts), found[fst_ops.expand_ranges(firsts, counts)[1]].astype(np.int32)


def _joined(intervals: np.ndarray) -> np.ndarray:
    """The union of half-open intervals [n, 2], as the fewest, in order."""
    begins, ends = np.sort(intervals, axis=0).T
    is_first = np.append(True, begins[1:] > ends[:-1])[: len(begins)]
    return np.column_stack([begins[is_first], ends[np.roll(is_first, -1)]])


def ngram_tables(model: NgramModel, words: SymbolTable) -> NgramTables:
    """The model in the form of OpenFst's n-gram type. Every end of a history is a state there."""
    trie, parents = model.trie, model.parents()
    labels = np.array([words.get(word, 0) for word in model.words], np.int64)
    labels[model.bos] = 0
    is_state = (np.diff(trie.children) > 0) | (trie.backoff != 0)
    is_state[0], is_state[model.start] = False, True
    nodes = rest = np.flatnonzero(is_state)
    state, keys = np.zeros(len(parents), np.int64), [np.zeros(1, np.int64)]
    while nodes.size:  # each round goes one word further back in every history
        level, place = np.unique(state[nodes] << 32 | labels[trie.word[rest]], return_inverse=True)
        state[nodes] = sum(map(len, keys)) + place
        keys.append(level)
        nodes, rest = nodes[parents[rest] > 0], parents[rest][parents[rest] > 0]
    parent, oldest = np.divmod(np.concatenate(keys), 1 << 32)
    backoff, final = np.zeros(len(parent), np.float32), np.full(len(parent), np.inf, np.float32)
    backoff[state[is_state]] = trie.backoff[is_state]
    nodes = np.arange(1, len(parents))
    ends = nodes[trie.word[1:] == model.eos]
    final[state[parents[ends]]] = trie.cost[ends]
    nodes = nodes[(trie.word[1:] != model.eos) & (trie.word[1:] != model.bos) & (trie.cost[1:] < NEVER)]
    sources, futures = state[parents[nodes]], labels[trie.word[nodes]]
    order = np.argsort(sources << 32 | futures)
    counts = np.bincount(sources, minlength=len(parent))
    return NgramTables(parent, oldest, backoff, final, counts, futures[order], trie.cost[nodes[order]])

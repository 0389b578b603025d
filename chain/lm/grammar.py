"""The grammar G, from an n-gram model or an FST file, and the model of a G.

G has a state for each history that some word follows, and an arc for each n-gram; </s> is a final cost.
Back-off arcs have #0 as their input label, which keeps G deterministic. An arc to a history that no word
follows goes on to its back-off state at once. The costs are those of Kaldi's `arpa2fst --disambig-symbol=#0`.
"""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from chain.errors import DataError, FormatError
from chain.io.fst import MAGIC, Fst
from chain.io.stream import Reader
from chain.io.text import SymbolTable, open_unpacked
from chain.lm.arpa import parse_arpa
from chain.lm.ngram import BOS, EOS, MAX_ORDER, NEVER, UNKNOWN_SPELLINGS, NgramModel
from chain.text.forms import known_forms

logger = logging.getLogger(__name__)

_NOT_WORDS = ("<eps>", "#0")


def read_grammar(path: Path, words: Mapping[str, int], oov: int | None = None) -> Fst:
    """G over the ids of `words`, from an ARPA or FST file. `oov` is the lexicon's unknown word."""
    with open_unpacked(path) as file:
        if not file.peek(len(MAGIC)).startswith(MAGIC):
            return compile_grammar(for_lexicon(parse_arpa(file, str(path)), words, oov, str(path)), words)
        reader = Reader(file, str(path))
        reader.is_whole_file = True
        grammar = Fst.read(reader)
    unknown = np.setdiff1d(np.append(grammar.arcs["ilabel"], grammar.arcs["olabel"]), [0, *words.values()])
    if unknown.size:
        raise DataError(
            f"{path}: has word {unknown[0]}, which words.txt lacks; compile it with this words.txt"
        )
    if not (np.append(grammar.arcs["weight"], grammar.final) > -np.inf).all():
        raise FormatError(f"{path}: has a weight that is not a number, or minus infinity; compile it again")
    return grammar


def for_lexicon(
    model: NgramModel, words: Mapping[str, int], oov: int | None = None, name: str = "the language model"
) -> NgramModel:
    """The part of `model` that `words` can say, with its words in their sequence. The rest is counted.

    The model's unknown word takes the spelling of the lexicon's, which is `oov` or else a usual one. Any
    other takes the Unicode form of the lexicon's.
    """
    spellings = [word for word, id in words.items() if id == oov]
    spellings += [word for word in UNKNOWN_SPELLINGS if word in words]
    if spellings and (model.unknown_word not in words or spellings[0] in model.index):
        model = model.with_unknown(spellings[0])
    if forms := {form: word for word, form in known_forms(model.words, words).items()}:
        new = {word: form for form, word in forms.items() if form not in model.index}
        model = dataclasses.replace(model, words=[new.get(word, word) for word in model.words])
    known = {word for word in model.words if word in words and word not in _NOT_WORDS} | {BOS, EOS}
    lacking = sorted(set(model.words) - known - set(UNKNOWN_SPELLINGS))
    examples = " ".join(word if word.isprintable() else ascii(word) for word in lacking[:10])
    if lacking and all(word[0] in "<[" for word in known):
        raise DataError(f"{name}: none of its words ({examples}) is in the lexicon; check their case")
    part = model.with_words(sorted(known, key=lambda word: (words.get(word, np.inf), word)))
    if lacking:
        logger.warning(
            "%s: skipped %d n-grams, as the lexicon lacks %d of its %d words, such as: %s",
            *(name, model.num_ngrams - part.num_ngrams, len(lacking), len(model.words), examples),
        )
    return part


def _nearest_states(model: NgramModel, state: np.ndarray) -> np.ndarray:
    """Give each node whose `state` is -1 that of its suffix. Returns the costs of backing off so far."""
    trie, skipped = model.trie, np.zeros(len(state), np.float32)
    for level in model.levels:
        passed = level.start + np.flatnonzero(state[level] < 0)
        state[passed] = state[trie.suffix[passed]]
        skipped[passed] = trie.backoff[passed] + skipped[trie.suffix[passed]]
    return skipped


def compile_grammar(model: NgramModel, words: Mapping[str, int]) -> Fst:
    """G from a model that `for_lexicon` gave. State 0 is the empty history, and arcs are sorted by word."""
    if "#0" not in words:
        raise DataError("words.txt lacks #0; make it with chain-prepare-lang")
    trie, parents = model.trie, model.parents()
    is_state = np.diff(trie.children) > 0
    is_state[model.start] = model.order > 1 or trie.backoff[model.start] != 0
    states = np.flatnonzero(is_state)
    state = np.where(is_state, np.cumsum(is_state, dtype=np.int32) - 1, -1)
    skipped = _nearest_states(model, state)
    nodes = np.arange(1, len(parents))
    ends = nodes[trie.word[1:] == model.eos]
    nodes = nodes[(trie.word[1:] != model.eos) & (trie.word[1:] != model.bos)]
    final = np.full(len(states), np.inf, np.float32)
    final[state[parents[ends]]] = trie.cost[ends]
    labels = np.array([words.get(word, 0) for word in model.words], np.int32)[trie.word[nodes]]
    histories, shorter = states[1:], trie.suffix[states[1:]]
    return Fst.from_arcs(
        np.append(state[parents[nodes]], state[histories]),
        np.append(state[nodes], state[shorter]),
        np.append(labels, np.full(len(histories), words["#0"], np.int32)),
        np.append(labels, np.zeros(len(histories), np.int32)),
        np.append(trie.cost[nodes] + skipped[nodes], trie.backoff[histories] + skipped[shorter]),
        final,
        state[model.start],
    )


def grammar_model(grammar: Fst, words: SymbolTable, name: str = "the grammar") -> NgramModel:
    """The model of a back-off grammar, as arpa2fst or OpenGrm makes it. Back-off arcs read #0 or nothing.

    A state's history is the shortest string that leads to it from the unigram state, or from the start.
    """
    problem = DataError(f"{name}: is not a back-off n-gram model; give the ARPA file that it was made from")
    arcs, sources = grammar.arcs, grammar.sources
    backs_off = np.isin(arcs["ilabel"], [0, words.get("#0", 0)])
    num_backoffs = np.bincount(sources[backs_off], minlength=grammar.num_states)
    labels = np.unique(arcs["ilabel"][~backs_off])
    if np.count_nonzero(num_backoffs == 0) != 1 or num_backoffs.max() > 1:
        raise problem
    if (
        not np.isin(labels, list(words.values())).all()
        or np.isin([words.get(BOS, 0), words.get(EOS, 0)], labels).any()
    ):
        raise problem
    root, spellings = int(num_backoffs.argmin()), [*map(words.symbol, labels.tolist()), BOS, EOS]
    bos, eos = len(labels), len(labels) + 1
    # The n-grams, whose `target` is -1 after </s>. The root gets those that it lacks, <s> among them.
    ends, kept = np.flatnonzero(grammar.final < np.inf), ~backs_off
    source = np.append(sources[kept], ends)
    word = np.append(np.searchsorted(labels, arcs["ilabel"][kept]), np.full(len(ends), eos))
    lacking = np.setdiff1d(np.arange(len(spellings)), word[source == root])
    source, word = np.append(source, np.full(len(lacking), root)), np.append(word, lacking)
    cost = np.minimum(
        np.concatenate([arcs["weight"][kept], grammar.final[ends], np.full(len(lacking), NEVER)]), NEVER
    )
    first = np.where(lacking == bos, grammar.start, root)
    target = np.concatenate([arcs["nextstate"][kept], np.full(len(ends), -1), first])
    target[word == eos] = -1

    node = np.full(grammar.num_states + 1, -1)  # by state
    node[[root, -1]] = 0
    listed: list[np.ndarray] = []
    size, oldest = 1, 0
    while len(level := np.flatnonzero(node[source] >= oldest)):
        keys = node[source[level]] << 32 | word[level]
        level = level[np.argsort(keys)]
        if len(listed) == MAX_ORDER or not np.diff(np.sort(keys)).all():
            raise problem
        new = np.flatnonzero(node[target[level]] < 0)
        node[target[level[new]]] = size + new
        listed.append(level)
        oldest, size = size, size + len(level)
    source, word, cost, target = (values[np.concatenate(listed)] for values in (source, word, cost, target))
    reached = backs_off & (node[sources] > 0)
    histories, backoff = node[sources[reached]], np.zeros(size, np.float32)
    backoff[histories] = np.minimum(arcs["weight"][reached], NEVER)
    parent, word, cost = (np.append(0, values) for values in (node[source], word, cost))
    model = NgramModel.from_nodes(spellings, parent, word, cost, backoff)

    state = np.full(size, -1)
    state[0] = root
    state[histories] = sources[reached]
    _nearest_states(model, state)
    goes_astray = (state[1:] != target) & (target >= 0)
    if goes_astray.any() or (state[model.trie.suffix[histories]] != arcs["nextstate"][reached]).any():
        raise problem
    return model

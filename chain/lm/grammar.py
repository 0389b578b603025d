"""The grammar G, from an n-gram model or an FST file.

G has a state for each history that some word follows, and an arc for each n-gram; </s> is a final cost.
Back-off arcs have #0 as their input label, which keeps G deterministic. An arc to a history that no word
follows goes on to its back-off state at once. The costs are those of Kaldi's `arpa2fst --disambig-symbol=#0`.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from chain.errors import DataError, FormatError
from chain.io.fst import MAGIC, Fst
from chain.io.stream import Reader
from chain.io.text import open_unpacked
from chain.lm.arpa import parse_arpa
from chain.lm.ngram import BOS, EOS, UNKNOWN_SPELLINGS, NgramModel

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

    The model's unknown word takes the spelling of the lexicon's, which is `oov` or else a usual one.
    """
    spellings = [word for word, id in words.items() if id == oov]
    spellings += [word for word in UNKNOWN_SPELLINGS if word in words]
    own = model.words[model.unknown] if model.unknown >= 0 else None
    if own and own not in words and spellings and spellings[0] not in model.index:
        model = NgramModel([spellings[0] if word == own else word for word in model.words], model.trie)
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


def compile_grammar(model: NgramModel, words: Mapping[str, int]) -> Fst:
    """G from a model that `for_lexicon` gave. State 0 is the empty history, and arcs are sorted by word."""
    if "#0" not in words:
        raise DataError("words.txt lacks #0; make it with chain-prepare-lang")
    trie, parents = model.trie, model.parents()
    is_state = np.diff(trie.children) > 0
    is_state[model.start] = model.order > 1 or trie.backoff[model.start] != 0
    states = np.flatnonzero(is_state)
    state, skipped = np.cumsum(is_state, dtype=np.int32) - 1, np.zeros(len(parents), np.float32)
    for level in model.levels:
        passed = level.start + np.flatnonzero(~is_state[level])
        state[passed] = state[trie.suffix[passed]]
        skipped[passed] = trie.backoff[passed] + skipped[trie.suffix[passed]]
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

"""Kaldi's ConstArpaLm, the `G.carpa` with which Kaldi and Vosk rescore lattices.

Its words are the ids of a `words.txt`, and its values natural logs. After the ids of <s>, </s> and the
unknown word, and the order, comes a block of int32. Each unigram has a record there, as has each other n-gram
with children or a back-off weight, in depth-first sequence:

    log-probability, log back-off weight, number of children, then (word, link) for each child

An even link is the float32 log-probability of a child with no record. An odd link 2 d + 1 says that its
record starts d places after this one, and -(2 i + 1) that the overflow table's entry i has its place. That
table and the one of unigrams, by word, hold int64 places counted from 1, with 0 for none.
"""

import struct

import numpy as np

from chain.errors import DataError
from chain.io.files import Name, describe
from chain.io.stream import Reader, Writer, read_object, write_object
from chain.io.text import SymbolTable
from chain.lm.grammar import for_lexicon
from chain.lm.ngram import BOS, EOS, MAX_ORDER, NgramModel
from cudamatrix.jit import jit

MAX_PLACES = 1 << 30  # of a block that we write, so that it needs no overflow table

_INT64 = struct.Struct("<bq")
_PIECE = 1 << 24


def read_const_arpa(name: Name, words: SymbolTable) -> NgramModel:
    return read_object(name, lambda reader: parse_const_arpa(reader, words))


def parse_const_arpa(reader: Reader, words: SymbolTable) -> NgramModel:
    reader.expect("<ConstArpaLm>", "<LmInfo>")
    bos, eos, unknown, order = (
        reader.int32(),
        reader.int32(),
        reader.int32(),
        reader.count("orders", MAX_ORDER),
    )
    reader.expect("</LmInfo>", "<LmStates>")
    block, size = bytearray(), reader.unpack(_INT64)[1]
    for done in range(0, size, _PIECE):
        block += reader.raw(4 * min(_PIECE, size - done))
    reader.expect("</LmStates>", "<LmUnigram>")
    unigrams = reader.array("<i8", reader.count("words")) - 1
    reader.expect("</LmUnigram>", "<LmOverflow>")
    overflow = reader.array("<i8", reader.count("far links")) - 1
    reader.expect("</LmOverflow>", "</ConstArpaLm>")
    labels = np.flatnonzero(unigrams >= 0)
    if (words.get(BOS), words.get(EOS)) != (bos, eos) or not np.isin(labels, list(words.values())).all():
        raise DataError(f"{reader.name}: was made with another words.txt; give the one that belongs to it")
    ids = np.full(len(unigrams), -1, np.int32)
    ids[labels] = np.arange(len(labels))
    values = np.frombuffer(block, "<i4")
    parent, word, logs = _walk(values, unigrams[labels], overflow, ids, order)
    del values, block
    if not len(parent) or not np.isin([bos, eos], labels).all() or not np.isfinite(logs).all():
        raise reader.error("its n-grams are damaged; copy or create it again")
    np.negative(logs, out=logs)
    model = NgramModel.from_nodes([words.symbol(id) for id in labels.tolist()], parent, word, *logs)
    return model.with_unknown(words.symbol(unknown)) if unknown in labels else model


@jit()
def _walk(
    block: np.ndarray, unigrams: np.ndarray, overflow: np.ndarray, ids: np.ndarray, order: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parent, word and two logs of each node, breadth first; none if a link or a count is wrong."""
    room = 1 + len(unigrams) + len(block) // 2  # pages that stay unused cost no memory
    parent, word, place = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.int64)
    bits = np.empty((2, room), np.int32)
    logs, size = bits.view(np.float32), 1 + len(unigrams)
    damaged = parent[:0], word[:0], logs[:, :0]
    parent[0] = word[0] = bits[0, 0] = bits[1, 0] = 0
    for id, first in enumerate(unigrams):
        parent[1 + id], word[1 + id], place[1 + id] = 0, id, first
    level_end = size
    for node in range(1, room):
        if node == size:
            break
        if node == level_end:
            order, level_end = order - 1, size
        start = place[node]
        if start < 0:
            continue
        if order < 1 or start > len(block) - 3 or not 0 <= block[start + 2] <= (len(block) - start - 3) // 2:
            return damaged
        bits[0, node], bits[1, node], previous = block[start], block[start + 1], -1
        for at in range(start + 3, start + 3 + 2 * block[start + 2], 2):
            label, link = block[at], np.int64(block[at + 1])
            if label <= previous or size == room or (link & 1 and -link >> 1 >= len(overflow)):
                return damaged
            previous = label
            if label < len(ids) and ids[label] >= 0:
                parent[size], word[size], bits[0, size], bits[1, size] = node, ids[label], link, 0
                place[size] = (
                    -1 if not link & 1 else start + (link >> 1) if link > 0 else overflow[-link >> 1]
                )
                size += 1
    return parent[:size], word[:size], logs[:, :size]


def write_const_arpa(name: Name, model: NgramModel, words: SymbolTable, oov: int | None = None) -> None:
    """The part of `model` that `words` can say. `oov` is the lexicon's unknown word."""
    if missing := {BOS, EOS} - words.keys():
        raise DataError(f"words.txt lacks {' '.join(sorted(missing))}; make it with chain-prepare-lang")
    model = for_lexicon(model, words, oov)
    trie, parents, levels = model.trie, model.parents(), model.levels
    labels = np.array([words[word] for word in model.words], np.int32)
    num_children = np.diff(trie.children)
    has_record = (num_children > 0) | (trie.backoff != 0) | (parents == 0)
    own = np.where(has_record, 3 + 2 * num_children.astype(np.int64), 0)
    own[0] = 0
    if own.sum() > MAX_PLACES:
        raise DataError(f"{describe(name)}: would be over 4 GiB; prune the language model")
    total, place = own.copy(), np.zeros_like(own)  # `total` is with all that descends from a node
    for level in reversed(levels):
        np.add.at(total, parents[level], total[level].copy())
    before = np.cumsum(total) - total
    for level in levels:
        above = parents[level]
        place[level] = place[above] + own[above] + before[level] - before[trie.children[above]]
    block, logs = np.empty(total[0], "<i4"), (-trie.cost).view(np.int32)
    records = np.flatnonzero(own)
    for offset, values in enumerate((logs, (0 - trie.backoff).view(np.int32), num_children)):
        block[place[records] + offset] = values[records]
    nodes = np.arange(levels[0].stop, len(parents))
    above = parents[nodes]
    slots = place[above] + 3 + 2 * (nodes - trie.children[above])
    block[slots] = labels[trie.word[nodes]]
    block[slots + 1] = np.where(has_record[nodes], 2 * (place[nodes] - place[above]) + 1, logs[nodes] & ~1)
    unigrams = np.zeros(labels.max() + 1, "<i8")
    unigrams[labels] = place[levels[0]] + 1

    def write(writer: Writer) -> None:
        writer.token("<ConstArpaLm>", "<LmInfo>")
        unknown = labels[model.unknown] if model.unknown >= 0 else -1
        for number in (words[BOS], words[EOS], unknown, model.order + trie.backoff[levels[-1]].any()):
            writer.int32(int(number))
        writer.token("</LmInfo>", "<LmStates>")
        writer.raw(_INT64.pack(8, len(block)))
        writer.raw(block.data)
        writer.token("</LmStates>", "<LmUnigram>")
        writer.int32(len(unigrams))
        writer.raw(unigrams.data)
        writer.token("</LmUnigram>", "<LmOverflow>")
        writer.int32(0)
        writer.token("</LmOverflow>", "</ConstArpaLm>")

    write_object(name, write)

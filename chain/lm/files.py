"""A language model from whichever file holds it."""

from pathlib import Path

from chain.io.fst import MAGIC
from chain.io.stream import Reader
from chain.io.text import SymbolTable, open_unpacked
from chain.lm.arpa import parse_arpa
from chain.lm.const_arpa import parse_const_arpa
from chain.lm.grammar import grammar_model, read_grammar
from chain.lm.ngram import NgramModel


def read_model(path: Path, words: SymbolTable) -> NgramModel:
    """From an ARPA file, or from a G.carpa or G.fst over the ids of `words`."""
    with open_unpacked(path) as file:
        start = file.peek(len(MAGIC))
        if start.startswith(b"\0B"):
            reader = Reader(file, str(path))
            reader.begin_object()
            return parse_const_arpa(reader, words)
        if not start.startswith(MAGIC):
            return parse_arpa(file, str(path))
    return grammar_model(read_grammar(path, words), words, str(path))

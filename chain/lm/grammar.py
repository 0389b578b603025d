"""The grammar G, from an ARPA language model (plain or gzipped) or an FST file.

kaldilm compiles ARPA models. It aborts the interpreter on a malformed one, so it gets a checked copy and a
process of its own. Back-off arcs have #0 as their input label, which keeps G deterministic.
"""

import gzip
import logging
import math
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from chain.errors import DataError, FormatError
from chain.io.files import open_input
from chain.io.fst import MAGIC, Fst, read_fst
from chain.io.text import SymbolTable, read_lines, write_lines

logger = logging.getLogger(__name__)

MAX_ORDER = 32

_GZIP_MAGIC = b"\x1f\x8b"
_KENLM_MAGIC = b"mmap lm "
_COMPILE = (
    "import sys, kaldilm; "
    "kaldilm.arpa2fst(sys.argv[1], sys.argv[2], disambig_symbol='#0', read_symbol_table=sys.argv[3])"
)


def read_grammar(path: Path, words: SymbolTable) -> Fst:
    """G over the ids of `words`. An ARPA model's n-grams with other words are skipped and counted."""
    with tempfile.TemporaryDirectory() as folder:
        plain = _unzipped(path, Path(folder, path.name)) if _starts_with(path, _GZIP_MAGIC) else path
        if _starts_with(plain, _KENLM_MAGIC):
            raise FormatError(f"{path}: is in KenLM's binary form; give the ARPA file that it was built from")
        if not _starts_with(plain, MAGIC):
            return _compile(_ArpaChecker(path, words).lines(plain), path, words)
        grammar = read_fst(plain)
    unknown = np.setdiff1d(np.append(grammar.arcs["ilabel"], grammar.arcs["olabel"]), [0, *words.values()])
    if unknown.size:
        raise DataError(
            f"{path}: has word {unknown[0]}, which words.txt lacks; compile it with this words.txt"
        )
    if not (np.append(grammar.arcs["weight"], grammar.final) > -np.inf).all():
        raise FormatError(f"{path}: has a weight that is not a number, or minus infinity; compile it again")
    return grammar


def _starts_with(path: Path, magic: bytes) -> bool:
    with open_input(path) as file:
        return file.read(len(magic)) == magic


def _unzipped(path: Path, copy: Path) -> Path:
    try:
        with gzip.open(path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path}: cannot be unzipped ({error}); copy or create it again") from None
    return copy


def _compile(lines: Iterator[str], path: Path, words: SymbolTable) -> Fst:
    with tempfile.TemporaryDirectory() as folder:
        arpa, fst, symbols = (Path(folder, name) for name in ("lm.arpa", "G.fst", "words.txt"))
        write_lines(arpa, lines)
        words.write(symbols)
        result = subprocess.run(
            [sys.executable, "-c", _COMPILE, arpa, fst, symbols],
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
        )
        if result.returncode != 0:
            reason = " ".join(result.stderr.split()[-30:])
            raise FormatError(f"{path}: cannot be compiled (status {result.returncode}): {reason}")
        return read_fst(fst)


class _ArpaChecker:
    """Checks an ARPA file while passing on the lines that kaldilm needs, in their plainest form."""

    def __init__(self, name: Path, words: SymbolTable) -> None:
        self.name = name
        self.vocabulary = set(words) - {"<eps>", "#0"}
        self.declared: dict[int, int] = {}
        self.found: Counter[int] = Counter()
        self.unigrams: set[str] = set()
        self.num_skipped = 0
        if missing := {"#0", "<s>", "</s>"} - set(words):
            raise DataError(f"words.txt lacks {' '.join(sorted(missing))}; make it with chain-prepare-lang")

    def lines(self, path: Path) -> Iterator[str]:
        lines = read_lines(path)
        if not any(fields == ["\\data\\"] for _, fields in lines):  # passes over any preamble
            raise FormatError(
                f"{self.name}: has no \\data\\ line; give an ARPA language model or a binary G.fst"
            )
        yield "\\data\\"
        order = 0
        for number, fields in lines:
            if fields == ["\\end\\"]:
                self._finish(order)
                yield "\\end\\"
                return
            if fields == [f"\\{order + 1}-grams:"] and order + 1 in self.declared:
                order += 1
                yield fields[0]
            elif order == 0:
                yield self._declaration(fields, number)
            elif self._is_usable(fields, order, number):
                yield " ".join(fields)
        raise FormatError(f"{self.name}: ends before its \\end\\ line; copy or create it again")

    def _declaration(self, fields: list[str], number: int) -> str:
        order = len(self.declared) + 1
        match = re.fullmatch(rf"ngram{order}=([0-9]{{1,9}})", "".join(fields))
        if not match or order > MAX_ORDER:
            raise FormatError(f"{self.name}:{number}: expected 'ngram {order}=COUNT' or '\\1-grams:'")
        self.declared[order] = int(match[1])
        return f"ngram {order}={match[1]}"

    def _is_usable(self, fields: list[str], order: int, number: int) -> bool:
        ngram = fields[1 : order + 1]
        try:
            weights = [float(fields[0]), *map(float, fields[order + 1 :])]
        except ValueError:
            weights = []
        if len(ngram) < order or not 0 < len(weights) <= 2 or not math.isfinite(sum(weights)):
            raise FormatError(
                f"{self.name}:{number}: expected a finite log-probability, {order} word(s) and an optional "
                "back-off weight"
            )
        self.found[order] += 1
        if order == 1:
            self.unigrams.add(ngram[0])
        usable = self.vocabulary.issuperset(ngram)
        self.num_skipped += not usable
        return usable

    def _finish(self, order: int) -> None:
        if order < len(self.declared):
            raise FormatError(
                f"{self.name}: has no \\{order + 1}-grams: section, though its header has a count"
            )
        for n, declared in self.declared.items():
            if self.found[n] > declared:
                raise FormatError(
                    f"{self.name}: has {self.found[n]} {n}-grams; correct its 'ngram {n}={declared}'"
                )
            if self.found[n] < declared:
                logger.warning(
                    "%s: has %d %d-grams, though its header says %d", self.name, self.found[n], n, declared
                )
        if missing := {"<s>", "</s>"} - self.unigrams:
            raise FormatError(f"{self.name}: has no 1-gram for {' or '.join(sorted(missing))}; add one")
        unknown = sorted(self.unigrams - self.vocabulary)
        examples = " ".join(unknown[:10])
        if unknown and not any(word[0] not in "<[" for word in self.unigrams & self.vocabulary):
            raise DataError(
                f"{self.name}: none of its words ({examples}) is in the lexicon; check their case"
            )
        if self.num_skipped:
            logger.warning(
                "%s: skipped %d n-grams, as the lexicon lacks %d of its %d words, such as: %s",
                *(self.name, self.num_skipped, len(unknown), len(self.unigrams), examples),
            )

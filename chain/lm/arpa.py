"""ARPA files, as SRILM, KenLM, IRSTLM and CMU Sphinx write them.

After any preamble come `\\data\\`, a line `ngram N=COUNT` for each order, then their sections `\\N-grams:`,
and `\\end\\`. An n-gram's line is its log10 probability, its words, and perhaps its log10 back-off weight.
Spaces and tabs part the fields, and so does a no-break space unless it is inside a 1-gram's word. Python
reads the few other lines and Numba the n-grams, where a word is known by a 64-bit hash of its bytes.
"""

import io
import logging
import math
import re
from collections.abc import Iterator

import numpy as np

from chain.errors import FormatError
from chain.io.files import Name, describe
from chain.io.text import COLOUR_CODE, MAX_LINE_CHARACTERS, not_text, open_packed, open_unpacked
from chain.lm.ngram import BOS, EOS, MAX_ORDER, NEVER, NgramModel, Ngrams, Trie
from cudamatrix.jit import jit

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 1 << 22
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NO_BREAK = "\xa0".encode()
_JOINED_FIELD = re.compile(rb"(?<!\S)\S*\xc2\xa0\S*")
_DECIMAL = re.compile(rb"-[0-9.]+([eE][-+]?[0-9]+)?|[0-9]+\.[0-9]+")
_COST_PER_LOG10 = -math.log(10)
_OTHER_FORMS = {
    rb"mmap lm ": "KenLM's binary form; give the ARPA file that it was built from",
    rb"Trie Language Model|.{4}Darpa Trigram LM": (
        "CMU Sphinx's binary form; make an ARPA file of it with sphinx_lm_convert -ofmt arpa"
    ),
    rb"\0B<ConstArpaLm>": "Kaldi's form for rescoring; give the ARPA file that it was made from",
    rb"SRILM_BINARY_NGRAM": "SRILM's binary form; make an ARPA file of it with ngram -write-lm",
    rb"Q?blmt|\s*[iq]ARPA\s": "one of IRSTLM's own forms; make an ARPA file of it with compile-lm --text=yes",
}
_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\t\n +-.0e"
_I, _N, _F = b"inf"


def read_arpa(name: Name) -> NgramModel:
    with open_unpacked(name) as file:
        return parse_arpa(file, describe(name))


def parse_arpa(file: io.BufferedReader, name: str) -> NgramModel:
    for start, form in _OTHER_FORMS.items():
        if re.match(start, file.peek(64), re.DOTALL):
            raise FormatError(f"{name}: is in {form}")
    text = io.TextIOWrapper(file, encoding="latin-1")  # for its line ends; the bytes stay as they are
    model = _Parser(text, name).model()
    text.detach()
    return model


class _Parser:
    def __init__(self, text: io.TextIOWrapper, name: str) -> None:
        self.text, self.name = text, name
        self.block, self.position, self.num_lines = b"", 0, 0
        self.words: list[str] = []
        self.joined: set[bytes] = set()  # the words that hold a no-break space

    def model(self) -> NgramModel:
        while (line := self._line()) != b"\\data\\":
            if not line:
                raise FormatError(
                    f"{self.name}: has no \\data\\ line; give an ARPA model in UTF-8, or a binary G.fst"
                )
        counts: list[int] = []
        while (line := self._line()) != b"\\1-grams:" or not counts:
            match = re.fullmatch(rb"ngram\s*%d\s*=\s*([0-9]{1,10})" % (len(counts) + 1), line)
            if not match or len(counts) == MAX_ORDER:
                raise self._error(line, f"'ngram {len(counts) + 1}=COUNT' or '\\1-grams:'")
            counts.append(int(match[1]))
        orders = list(self._orders(counts))
        if missing := {BOS, EOS} - set(self.words):
            raise FormatError(f"{self.name}: has no 1-gram for {' or '.join(sorted(missing))}; add one")
        model = NgramModel.from_ngrams(self.words, orders)
        inside = sum(
            np.count_nonzero(
                (part.words[:, 1:] == model.bos).any(1) | (part.words[:, :-1] == model.eos).any(1)
            )
            for part in orders
        )  # IRSTLM and Sphinx list n-grams across the ends of sentences, which nothing can use
        if lost := sum(len(part.cost) for part in orders) - inside - model.num_ngrams:
            logger.warning(
                "%s: skipped %d n-grams that are repeated, or whose history or words are not listed",
                *(self.name, lost),
            )
        return model

    def _orders(self, counts: list[int]) -> Iterator[Ngrams]:
        for order, declared in enumerate(counts, 1):
            blocks = list(self._ngrams(order))
            ngrams = Ngrams(*map(np.concatenate, zip(*blocks, strict=True)))
            if order == len(counts):
                ngrams.backoff[:] = 0
            line, found = self._line(), len(ngrams.cost)
            if line == b"\\end\\" and any(counts[order:]):
                raise FormatError(
                    f"{self.name}: has no \\{order + 1}-grams: section, though its header has a count"
                )
            if line != b"\\end\\" and (line != b"\\%d-grams:" % (order + 1) or order == len(counts)):
                raise self._error(
                    line, f"a finite log-probability, {order} word(s) and an optional back-off weight"
                )
            if found > declared:
                raise FormatError(
                    f"{self.name}: has {found} {order}-grams; correct its 'ngram {order}={declared}'"
                )
            if found < declared:
                logger.warning(
                    "%s: has %d %d-grams, though its header says %d", self.name, found, order, declared
                )
            yield self._number_words(ngrams) if order == 1 else ngrams
            if line == b"\\end\\":
                return

    def _ngrams(self, order: int) -> Iterator[Ngrams]:
        """Up to the first line that is not an n-gram. Unigrams come with hashes for words."""
        while True:
            self._fill()
            if _NO_BREAK in self.block:
                self._part_fields(order)
            size = self.block.count(b"\n", self.position)
            hashes, spans = np.empty((size, order), np.uint64), np.empty((size, 2), np.int64)
            costs = np.zeros((2, size), np.float32)
            size, end = _scan(np.frombuffer(self.block, np.uint8), self.position, hashes, spans, costs)
            if order == 1:
                self.words += [self._word(*span) for span in spans[:size].tolist()]
            self.num_lines += self.block.count(b"\n", self.position, end)
            self.position = end
            words = hashes[:size] if order == 1 else _look_up(hashes[:size], self.hashes, self.slots)
            yield Ngrams(words, costs[0, :size], costs[1, :size])
            if end < len(self.block) or not self.block:
                return

    def _part_fields(self, order: int) -> None:
        """At no-break spaces, as far as the block holds this section."""

        def part(field: re.Match[bytes]) -> bytes:
            parts = field[0].split(_NO_BREAK)
            if order == 1 and all(parts) and not any(map(_DECIMAL.fullmatch, (parts[0], parts[-1]))):
                self.joined.add(field[0])
            return field[0] if field[0] in self.joined else b" ".join(parts)

        done = self.block[: self.position]
        section, *rest = self.block[self.position :].partition(b"\\%d-grams:" % (order + 1))
        self.block = b"".join([done, _JOINED_FIELD.sub(part, section), *rest])

    def _word(self, start: int, end: int) -> str:
        try:
            return self.block[start:end].decode()
        except UnicodeDecodeError:
            raise self._not_text(start) from None

    def _not_text(self, place: int) -> FormatError:
        number = self.num_lines + self.block.count(b"\n", self.position, place) + 1
        return not_text(f"{self.name}:{number}", is_nul=self.block[place] == 0)

    def _number_words(self, unigrams: Ngrams) -> Ngrams:
        firsts = np.sort(np.unique(unigrams.words, return_index=True)[1])
        self.words, self.hashes = [self.words[i] for i in firsts], unigrams.words[firsts, 0]
        for mark in (BOS, EOS):  # models in capitals may have these in capitals too
            if mark not in self.words and mark.upper() in self.words:
                self.words[self.words.index(mark.upper())] = mark
        self.slots = _hash_table(self.hashes, 1 << (2 * len(firsts)).bit_length())
        return unigrams._replace(words=_look_up(unigrams.words, self.hashes, self.slots))

    def _fill(self) -> bool:
        """Have some whole lines to read, unless the file has ended."""
        if self.position == len(self.block):
            block, rest = self.text.read(_BLOCK_BYTES), self.text.readline(MAX_LINE_CHARACTERS)
            if len(rest) == MAX_LINE_CHARACTERS:
                raise FormatError(f"{self.name}: has a line over {MAX_LINE_CHARACTERS} characters long")
            self.block, self.position = COLOUR_CODE.sub("", block + rest).encode("latin-1"), 0
            if (nul := self.block.find(0)) >= 0:
                raise self._not_text(nul)
            if self.block and not self.block.endswith(b"\n"):
                self.block += b"\n"
        return bool(self.block)

    def _line(self) -> bytes:
        """The next line that is not blank; empty at the end of the file."""
        while self._fill():
            start, self.position = self.position, self.block.index(b"\n", self.position) + 1
            self.num_lines += 1
            line = self.block[start : self.position].removeprefix(_BYTE_ORDER_MARK)
            if line := line.replace(_NO_BREAK, b" ").strip():
                return line
        return b""

    def _error(self, line: bytes, expected: str) -> FormatError:
        if not line:
            return FormatError(f"{self.name}: ends before its \\end\\ line; copy or create it again")
        return FormatError(f"{self.name}:{self.num_lines}: expected {expected}")


@jit()
def _scan(
    data: np.ndarray, position: int, hashes: np.ndarray, spans: np.ndarray, costs: np.ndarray
) -> tuple[int, int]:
    """Read lines while they are n-grams or blank. Returns the number of n-grams and where they end.

    Fills hashes [n-grams, order], the spans [n-grams, 2] of the last words, and costs [2, n-grams].
    """
    count, order = 0, hashes.shape[1]
    while position < len(data):
        i, fields = position, 0
        while data[i] != _NEWLINE:
            if data[i] == _SPACE or data[i] == _TAB:
                i += 1
                continue
            start, code = i, np.uint64(0xCBF29CE484222325)
            while data[i] != _SPACE and data[i] != _TAB and data[i] != _NEWLINE:
                code = (code ^ np.uint64(data[i])) * np.uint64(0x9E3779B97F4A7C15)
                code ^= code >> np.uint64(32)
                i += 1
            if 0 < fields <= order:
                hashes[count, fields - 1], spans[count, 0], spans[count, 1] = code, start, i
            else:
                cost = _cost(data, start, i)
                if fields > order + 1 or not abs(cost) < 1e30:
                    return count, position
                costs[min(fields, 1), count] = cost
            fields += 1
        if 0 < fields <= order:
            break
        count += fields > 0
        position = i + 1
    return count, position


@jit()
def _cost(data: np.ndarray, i: int, end: int) -> float:
    """From the text of a log10 value; NaN if it is not one."""
    sign = -1.0 if data[i] == _MINUS else 1.0
    i += data[i] == _MINUS or data[i] == _PLUS
    if sign < 0 and end - i >= 3 and data[i] | 32 == _I and data[i + 1] | 32 == _N and data[i + 2] | 32 == _F:
        return NEVER
    value, scale, digits, in_fraction = 0.0, 1.0, 0, False
    while i < end and data[i] | 32 != _E:
        if _ZERO <= data[i] <= _ZERO + 9:
            value, digits = 10 * value + (np.int64(data[i]) - _ZERO), digits + 1
            scale *= 10 if in_fraction else 1
        elif data[i] == _POINT and not in_fraction:
            in_fraction = True
        else:
            return np.nan
        i += 1
    if i < end:
        base = 0.1 if data[i + 1] == _MINUS else 10.0
        i += 1 + (data[i + 1] == _MINUS or data[i + 1] == _PLUS)
        exponent = 0.0 if i < end else np.nan
        for digit in data[i:end]:
            exponent = 10 * exponent + (np.int64(digit) - _ZERO) if _ZERO <= digit <= _ZERO + 9 else np.nan
        value *= base**exponent
    return sign * value / scale * _COST_PER_LOG10 + 0.0 if digits else np.nan


@jit()
def _hash_table(hashes: np.ndarray, size: int) -> np.ndarray:
    slots = np.full(size, -1, np.int32)
    for word, code in enumerate(hashes):
        slots[_slot(code, hashes, slots)] = word
    return slots


@jit()
def _slot(code: int, hashes: np.ndarray, slots: np.ndarray) -> int:
    slot = np.int64(code) & (len(slots) - 1)
    while slots[slot] >= 0 and hashes[slots[slot]] != code:
        slot = (slot + 1) & (len(slots) - 1)
    return int(slot)


@jit()
def _look_up(codes: np.ndarray, hashes: np.ndarray, slots: np.ndarray) -> np.ndarray:
    words = np.empty(codes.shape, np.int32)
    for i in range(codes.shape[0]):
        for j in range(codes.shape[1]):
            words[i, j] = slots[_slot(codes[i, j], hashes, slots)]
    return words


def write_arpa(name: Name, model: NgramModel) -> None:
    """With six decimals, and packed if `name` ends in .gz, .xz or .bz2."""
    spellings = [word.encode() for word in model.words]
    letters, ends = np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
    levels, parents = model.levels, model.parents()
    if model.trie.backoff[levels[-1]].any():  # readers ignore the weights of the highest order
        levels = [*levels, slice(0, 0)]
    line_bytes = len(levels) * (int(np.diff(ends).max()) + 1) + 64
    buffer = np.empty(_BLOCK_BYTES + line_bytes, np.uint8)
    with open_packed(name) as file:
        file.write(b"\\data\\\n")
        for order, level in enumerate(levels, 1):
            file.write(b"ngram %d=%d\n" % (order, level.stop - level.start))
        for order, level in enumerate(levels, 1):
            file.write(b"\n\\%d-grams:\n" % order)
            node = level.start
            while node < level.stop:
                node, size = _print(model.trie, parents, node, level.stop, order, letters, ends, buffer)
                file.write(buffer[:size].data)
        file.write(b"\n\\end\\\n")


@jit()
def _print(
    trie: Trie,
    parents: np.ndarray,
    node: int,
    stop: int,
    order: int,
    letters: np.ndarray,
    ends: np.ndarray,
    buffer: np.ndarray,
) -> tuple[int, int]:
    """Write about a block of lines, from `node` on. Returns the next node and the number of bytes."""
    size, words = 0, np.empty(order, np.int32)
    while node < stop and size < _BLOCK_BYTES:
        size, ancestor = _print_log10(trie.cost[node], buffer, size), node
        for n in range(order):
            words[order - 1 - n], ancestor = trie.word[ancestor], parents[ancestor]
        for n, word in enumerate(words):
            buffer[size] = _SPACE if n else _TAB
            size += 1
            for i in range(ends[word], ends[word + 1]):
                buffer[size] = letters[i]
                size += 1
        if trie.backoff[node] != 0:
            buffer[size] = _TAB
            size = _print_log10(trie.backoff[node], buffer, size + 1)
        buffer[size] = _NEWLINE
        node, size = node + 1, size + 1
    return node, size


@jit()
def _print_log10(cost: float, buffer: np.ndarray, size: int) -> int:
    millionths = round(min(abs(cost / _COST_PER_LOG10), 1e9) * 1e6)
    if cost > 0 and millionths:
        buffer[size] = _MINUS
        size += 1
    digits = 7
    while millionths >= 10**digits:
        digits += 1
    for place in range(digits):
        buffer[size + digits - place - (place >= 6)] = _ZERO + millionths % 10
        millionths //= 10
    buffer[size + digits - 6] = _POINT
    return size + digits + 1

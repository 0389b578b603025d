"""A lang folder, ours or Kaldi's: phones, words, pronunciations and the lexicon transducer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.errors import DataError, FormatError
from chain.io.collector import many_objects
from chain.io.fst import Fst, read_fst
from chain.io.text import SymbolTable, read_lines
from chain.lang.lexicon import Entry
from chain.lang.topology import MAX_PHONE

BOUNDARIES = {"": "nonword", "_B": "begin", "_E": "end", "_I": "internal", "_S": "singleton"}  # by suffix


class Pronunciation(NamedTuple):
    phones: tuple[int, ...]
    cost: float  # -log of its probability relative to the word's likeliest pronunciation


class _Pronunciations(Mapping[int, list[Pronunciation]]):
    """A word's costs are found when it is first asked for, since a corpus uses little of a large lexicon."""

    def __init__(self, variants: dict[int, list], with_costs: Callable[..., list[Pronunciation]]) -> None:
        self._variants, self._with_costs = variants, with_costs
        self._found: dict[int, list[Pronunciation]] = {}

    def __getitem__(self, word: int) -> list[Pronunciation]:
        if word not in self._found:
            self._found[word] = self._with_costs(word, sorted(self._variants[word]))
        return self._found[word]

    def __contains__(self, word: object) -> bool:
        return word in self._variants

    def __iter__(self) -> Iterator[int]:
        return iter(self._variants)

    def __len__(self) -> int:
        return len(self._variants)


@dataclass(frozen=True)
class Lang:
    """Beyond the two symbol tables, each file is read when it is first needed."""

    directory: Path
    phones: SymbolTable
    words: SymbolTable

    @classmethod
    def read(cls, directory: str | Path) -> Lang:
        directory = Path(directory)
        phones, words = (SymbolTable.read(_file(directory, name)) for name in ("phones.txt", "words.txt"))
        if not 1 < phones.next_id <= MAX_PHONE + 1:
            raise FormatError(f"{directory / 'phones.txt'}: must number phones from 1 to at most {MAX_PHONE}")
        return cls(directory, phones, words)

    @cached_property
    def real_phones(self) -> list[int]:
        """The phones that have an HMM: all but epsilon and the disambiguation symbols."""
        return sorted(set(self.phones.values()) - {0, *self.disambig_phones})

    @cached_property
    def disambig_phones(self) -> list[int]:
        return sorted(phone for name, phone in self.phones.items() if name.startswith("#"))

    @cached_property
    def silence_phones(self) -> list[int]:
        return [phone for row in self._phone_rows("silence") for phone in row]

    @cached_property
    def optional_silence(self) -> int:
        rows = self._phone_rows("optional_silence")
        if [len(row) for row in rows] != [1]:
            raise FormatError(f"{self.directory / 'phones/optional_silence.int'}: expected one phone")
        return rows[0][0]

    @cached_property
    def phone_sets(self) -> list[tuple[int, ...]]:
        """Groups of phones that share the root of a tree, such as a phone's word-position variants."""
        sets = self._phone_rows("sets")
        if sorted(phone for phones in sets for phone in phones) != self.real_phones:
            raise FormatError(
                f"{self.directory / 'phones/sets.int'}: must list each phone of phones.txt once"
            )
        return sets

    @cached_property
    def extra_questions(self) -> list[tuple[int, ...]]:
        """Further sets that a tree may ask about, such as all word-initial phones."""
        exists = (self.directory / "phones/extra_questions.int").exists()
        return self._phone_rows("extra_questions") if exists else []

    @cached_property
    def word_boundary(self) -> dict[int, str]:
        """By phone: begin, end, internal, singleton or nonword. Empty if phones have no word positions."""
        path = self.directory / "phones/word_boundary.int"
        return read_word_boundary(path) if path.exists() else {}

    @cached_property
    def oov(self) -> int | None:
        """The word that stands for any word outside the lexicon."""
        path = self.directory / "oov.txt"
        names = [fields[0] for _, fields in read_lines(path)] if path.exists() else []
        if names and names[0] not in self.words:
            raise FormatError(f"{path}: {names[0]} is not in words.txt")
        return self.words[names[0]] if names else None

    @cached_property
    @many_objects()
    def pronunciations(self) -> Mapping[int, list[Pronunciation]]:
        """By word id."""
        path = _file(self.directory, "phones/align_lexicon.int")
        ids = {str(phone): phone for phone in self.real_phones}
        variants: dict[int, list[tuple[int, ...]]] = {}
        for number, fields in read_lines(path):
            try:
                word, phones = int(fields[0]), tuple(map(ids.__getitem__, fields[2:]))
            except (KeyError, ValueError):
                _integers(path, number, fields)
                raise FormatError(f"{path}:{number}: has a phone that is not in phones.txt") from None
            if word and phones:
                variants.setdefault(word, []).append(phones)
        if self.oov is not None and self.oov not in variants:
            raise FormatError(f"{path}: lacks the word of oov.txt; make the folder with chain-prepare-lang")
        return _Pronunciations(variants, self._with_costs)

    @cached_property
    def silence_probability(self) -> float:
        """The probability of optional silence, read from the lexicon transducer.

        Where each word has its own, this is their median: words that were never heard have the overall one.
        """
        fst = self._lexicon
        if self.has_pauses:
            ends = fst.arcs[fst.offsets[fst.start + 1] :]
            ends = ends[(ends["nextstate"] == self._after_silence) & (ends["olabel"] == 0)]
            return round(float(np.exp(-np.median(ends["weight"]))), 6)
        arcs = _arcs_from(fst, fst.start)
        if arcs["olabel"].any():
            return 0.0
        to_words = [_arcs_from(fst, state)["olabel"].any() for state in arcs["nextstate"]]
        without_silence = arcs["weight"][(arcs["ilabel"] == 0) & to_words]
        return 1 - float(np.exp(-without_silence).sum())

    @cached_property
    def has_pauses(self) -> bool:
        """Whether each word has silence probabilities of its own."""
        return self._after_silence is not None

    @cached_property
    def is_plain(self) -> bool:
        """Whether `entries` and one silence probability are all that the lexicon transducer holds.

        Kaldi's can also hold a phone LM for the unknown word.
        """
        return not self.has_pauses and int((np.diff(self._lexicon.offsets) > 2).sum()) <= 1

    def entries(self) -> list[Entry]:
        """The pronunciations by name, with their word positions."""
        names = {phone: name for name, phone in self.phones.items()}
        return [
            Entry(self.words.symbol(word), tuple(map(names.__getitem__, phones)), math.exp(-cost))
            for word, variants in self.pronunciations.items()
            for phones, cost in variants
        ]

    def word_ids(self, words: Iterable[str]) -> np.ndarray:
        """int32 [n]. A word with no pronunciation becomes the unknown word."""
        ids = []
        for word in words:
            word_id = self.words.get(word)
            if word_id not in self.pronunciations:
                word_id = self.oov
            if word_id is None:
                raise DataError(
                    f"{self.directory}: has neither the word {word} nor an unknown word (oov.txt)"
                )
            ids.append(word_id)
        return np.array(ids, np.int32)

    def lexicon_fst(self, *, disambig: bool = False) -> Fst:
        """Phones to words: `L.fst`, or `L_disambig.fst`, which can be determinized."""
        path = _file(self.directory, "L_disambig.fst" if disambig else "L.fst")
        fst = read_fst(path)
        if fst.start < 0 or not len(_arcs_from(fst, fst.start)):
            raise FormatError(f"{path}: accepts no words; make the folder again with chain-prepare-lang")
        for side, table, name in (("ilabel", self.phones, "phones.txt"), ("olabel", self.words, "words.txt")):
            if len(unknown := table.lacking(fst.arcs[side])):
                raise FormatError(
                    f"{path}: has the label {unknown[0]}, which {name} lacks; take both from one lang folder"
                )
        return fst

    @cached_property
    def _lexicon(self) -> Fst:
        return self.lexicon_fst()

    @cached_property
    def _after_silence(self) -> int | None:
        """The state where words start after silence, if they have one apart from that after a word."""
        fst = self._lexicon
        arcs = _arcs_from(fst, fst.start)
        loops = {state for state in arcs["nextstate"].tolist() if _arcs_from(fst, state)["olabel"].any()}
        if len(loops) != 2 or arcs["olabel"].any():
            return None
        arcs = fst.arcs[fst.offsets[fst.start + 1] :]  # some versions of Kaldi swap the start's two arcs
        targets = arcs["nextstate"][arcs["ilabel"] == self.optional_silence]
        return next(iter(targets[np.isin(targets, list(loops))].tolist()), None)

    @cached_property
    def _word_arcs(self) -> tuple[np.ndarray, np.ndarray]:
        """The words of the lexicon transducer's arcs, sorted, and the numbers of those arcs."""
        labels = self._lexicon.arcs["olabel"]
        arcs = np.flatnonzero(labels)
        arcs = arcs[np.argsort(labels[arcs], kind="stable")]
        return labels[arcs].astype(np.int64), arcs

    def _with_costs(self, word: int, variants: list[tuple[int, ...]]) -> list[Pronunciation]:
        if len(variants) == 1:
            return [Pronunciation(variants[0], 0.0)]
        costs = [self._path_cost(word, phones) for phones in variants]
        if math.inf in costs:
            raise FormatError(
                f"{self.directory}: L.fst lacks a pronunciation of word {word} in phones/align_lexicon.int; "
                "make the folder again with chain-prepare-lang"
            )
        return [
            Pronunciation(phones, cost - min(costs)) for phones, cost in zip(variants, costs, strict=True)
        ]

    def _path_cost(self, word: int, phones: tuple[int, ...]) -> float:
        """The cost of one pronunciation in the lexicon transducer, the only file that records it.

        Where it depends on whether silence came before, it is that of the mean probability.
        """
        fst, (words, numbers) = self._lexicon, self._word_arcs
        numbers = numbers[words.searchsorted(word) : words.searchsorted(word, "right")]
        if (state := self._after_silence) is None:
            return self._cost_from(numbers, phones)
        paused = (fst.offsets[state] <= numbers) & (numbers < fst.offsets[state + 1])
        shares = (self.silence_probability, 1 - self.silence_probability)
        costs = (self._cost_from(numbers[paused], phones), self._cost_from(numbers[~paused], phones))
        mean = sum(share * math.exp(-max(cost, -100)) for share, cost in zip(shares, costs, strict=True))
        return -math.log(mean) if mean > 0 else math.inf

    def _cost_from(self, first_arcs: np.ndarray, phones: tuple[int, ...]) -> float:
        fst = self._lexicon
        paths = [(0.0, fst.arcs[first_arcs].tolist())]  # (cost, arcs that may follow)
        for phone in phones:
            paths = [
                (cost + weight, _arcs_within_word(fst, state))
                for cost, arcs in paths
                for ilabel, _, weight, state in arcs
                if ilabel == phone
            ]
        after_word = (0, self.optional_silence)
        return min(
            (cost for cost, arcs in paths if all(arc[0] in after_word for arc in arcs)), default=math.inf
        )

    def _phone_rows(self, name: str) -> list[tuple[int, ...]]:
        path = _file(self.directory, f"phones/{name}.int")
        rows = [_integers(path, number, fields) for number, fields in read_lines(path)]
        if unknown := {phone for row in rows for phone in row} - set(self.real_phones):
            raise FormatError(f"{path}: phone {min(unknown)} is not in phones.txt")
        return rows


def read_word_boundary(path: Path) -> dict[int, str]:
    places = {}
    for number, fields in read_lines(path):
        if len(fields) != 2 or fields[1] not in BOUNDARIES.values():
            raise FormatError(f"{path}:{number}: expected a phone's id and its place, such as '7 begin'")
        places[_integers(path, number, fields[:1])[0]] = fields[1]
    return places


def _file(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise DataError(
            f"{directory}: has no {name}, so it is not a lang folder; make one with chain-prepare-lang"
        )
    return directory / name


def _integers(path: Path, number: int, fields: list[str]) -> tuple[int, ...]:
    try:
        return tuple(map(int, fields))
    except ValueError:
        raise FormatError(f"{path}:{number}: expected whole numbers") from None


def _arcs_from(fst: Fst, state: int) -> np.ndarray:
    return fst.arcs[fst.offsets[state] : fst.offsets[state + 1]]


def _arcs_within_word(fst: Fst, state: int) -> list[tuple[int, int, float, int]]:
    """A state's arcs, or none if words start there."""
    arcs = _arcs_from(fst, state)[:3].tolist()
    return [] if len(arcs) > 2 or any(arc[1] for arc in arcs) else arcs

"""Write a lang folder with the files and numbering of Kaldi's `prepare_lang.sh`, and a chain topology."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, OptionError
from chain.io.folders import check_output_folder, output_folder
from chain.io.fst import write_fst
from chain.io.stream import write_object
from chain.io.text import SymbolTable, split_fields, write_lines
from chain.lang.dictionary import POSITION, Dictionary, read_dictionary
from chain.lang.lang import Lang
from chain.lang.lexicon import Entry
from chain.lang.lexicon_fst import Silence, make_disambiguated_fst, make_lexicon_fst
from chain.lang.topology import MAX_PHONE, chain_topology
from chain.options import option

logger = logging.getLogger(__name__)

_BOUNDARIES = {"": "nonword", "_B": "begin", "_E": "end", "_I": "internal", "_S": "singleton"}
_ALWAYS = (
    "phones.txt",
    "words.txt",
    "oov.txt",
    "topo",
    "L.fst",
    "L_disambig.fst",
    "phones/align_lexicon.int",
)
_MAYBE = ("phones/word_boundary.txt", "phones/word_boundary.int")


@dataclass(frozen=True)
class LangOptions:
    oov: str | None = option(
        None, "The word for words outside the lexicon, added if absent; by default <unk>, <UNK> or [unk]"
    )
    sil_prob: float = option(
        0.5,
        "Probability of silence between words, unless the lexicon has its own; 0 for none",
        minimum=0,
        maximum=0.999,
    )
    position_dependent_phones: bool | None = option(
        None, "Mark phones with their place in the word; by default true, or as in --phone-symbol-table"
    )
    phone_symbol_table: Path | None = option(None, "An existing model's phones.txt, whose phone ids are kept")


@dataclass(frozen=True)
class _PhoneSet:
    """The dictionary's phones, with their word positions if they have any."""

    dictionary: Dictionary
    positional: bool

    @property
    def silence(self) -> list[str]:
        return self.expand(self.dictionary.silence)

    @property
    def nonsilence(self) -> list[str]:
        return self.expand(self.dictionary.nonsilence)

    def expand(self, phones: Iterable[str]) -> list[str]:
        """The variants of `phones`. Silence also occurs bare, between words."""
        if not self.positional:
            return list(phones)
        silence = self.dictionary.silence
        return [phone + suffix for phone in phones for suffix in _BOUNDARIES if suffix or phone in silence]

    def pronounce(self, entry: Entry) -> Entry:
        if not self.positional:
            return entry
        suffixes = ["_S"] if len(entry.phones) == 1 else ["_B", *["_I"] * (len(entry.phones) - 2), "_E"]
        return entry._replace(phones=tuple(map(str.__add__, entry.phones, suffixes)))

    def questions(self) -> list[list[str]]:
        questions = [self.expand(group) for group in self.dictionary.extra_questions]
        if self.positional:
            for phones in (self.nonsilence, self.silence):
                questions += [
                    [phone for phone in phones if _suffix(phone) == suffix] for suffix in _BOUNDARIES
                ]
        return [phones for phones in questions if phones]


def prepare_lang(source: Path, directory: Path, opts: LangOptions | None = None) -> Lang:
    """Make the lang folder `directory` from a lexicon file or a Kaldi dict folder."""
    opts = opts or LangOptions()
    if opts.oov is not None and (
        split_fields(opts.oov) != [opts.oov] or opts.oov in ("<eps>", "#0", "<s>", "</s>")
    ):
        raise OptionError(f"--oov={opts.oov}: give one word that is not a reserved symbol")
    check_output_folder(directory, "lang", _ALWAYS, _MAYBE)
    phone_set, phones = _read_phones(source, opts)
    dictionary = phone_set.dictionary
    entries = [phone_set.pronounce(entry) for entry in dictionary.entries]
    words = SymbolTable(["<eps>", *(entry.word for entry in entries), "#0", "<s>", "</s>"])
    probability = opts.sil_prob and (dictionary.silence_probability or opts.sil_prob)
    silence = Silence(dictionary.optional_silence, probability, dictionary.sentence)
    disambiguated = make_disambiguated_fst(entries, silence, phones, words)
    if (directory / "G.fst").exists() and not _has_words(directory, words):
        logger.warning("%s was made for the earlier words.txt; make it again", directory / "G.fst")

    with output_folder(directory, "lang", _ALWAYS, _MAYBE) as folder:
        phones.write(folder / "phones.txt")
        words.write(folder / "words.txt")
        write_lines(folder / "oov.txt", [dictionary.oov])
        write_lines(folder / "oov.int", [str(words[dictionary.oov])])
        topology = chain_topology(phones[name] for name in phone_set.silence + phone_set.nonsilence)
        write_object(folder / "topo", topology.write, binary=False)
        write_fst(folder / "L.fst", make_lexicon_fst(entries, silence, phones, words))
        write_fst(folder / "L_disambig.fst", disambiguated)
        (folder / "phones").mkdir()
        _write_phone_files(folder / "phones", phone_set, phones)
        _write_word_files(folder / "phones", [*entries, Entry("<eps>", (silence.phone,))], phones, words)
    logger.info(
        "Wrote %s: %d words, %d pronunciations, %d phones",
        *(directory, len(words) - 4, len(entries), len(topology.phones)),
    )
    return Lang(directory, phones, words)


def _has_words(directory: Path, words: SymbolTable) -> bool:
    return (directory / "words.txt").exists() and SymbolTable.read(directory / "words.txt") == words


def _read_phones(source: Path, opts: LangOptions) -> tuple[_PhoneSet, SymbolTable]:
    """The dictionary with its phones, and the table that numbers them."""
    table_path, positional = opts.phone_symbol_table, opts.position_dependent_phones
    table = None if table_path is None else SymbolTable.read(table_path)
    names = None
    if table is not None:
        names = [name for name in sorted(table, key=table.__getitem__)[1:] if not name.startswith("#")]
        if table.get("<eps>") != 0 or not names:
            raise DataError(f"{table_path}: expected a phones.txt, with '<eps> 0' and then the phones")
        found = any(map(POSITION.search, names))
        if positional not in (None, found):
            raise OptionError(f"--position-dependent-phones contradicts {table_path}; leave the option out")
        positional = found
    phone_set = _PhoneSet(read_dictionary(source, opts.oov, names), positional is not False)
    dictionary = phone_set.dictionary
    marked = [name for name in dictionary.silence + dictionary.nonsilence if _suffix(name)]
    if marked and phone_set.positional:
        raise DataError(
            f"{source}: the phone {marked[0]} has a word position already; remove _B, _E, _I and _S"
        )
    all_phones = phone_set.silence + phone_set.nonsilence
    if table is None:
        phones = SymbolTable(["<eps>", *all_phones])
    elif differing := set(all_phones).symmetric_difference(names or ()):
        raise DataError(
            f"{table_path} and {source} differ in {min(differing)}; check which phones are silence"
        )
    else:
        phones = table
    if phones.next_id > MAX_PHONE:
        raise DataError(
            f"{source}: has over {MAX_PHONE} phones; check that each line is a word and its phones"
        )
    return phone_set, phones


def _write_phone_files(folder: Path, phone_set: _PhoneSet, phones: SymbolTable) -> None:
    def write(name: str, rows: Iterable[Sequence[str]], form: str = "{}") -> None:
        rows = list(rows)
        write_lines(folder / f"{name}.txt", (form.format(" ".join(row)) for row in rows))
        write_lines(folder / f"{name}.int", (form.format(_numbers(row, phones)) for row in rows))

    dictionary = phone_set.dictionary
    lists = {
        "silence": phone_set.silence,
        "nonsilence": phone_set.nonsilence,
        "context_indep": phone_set.silence,
        "optional_silence": [dictionary.optional_silence],
        "disambig": [name for name in phones if name.startswith("#")],
    }
    for name, members in lists.items():
        write(name, ([phone] for phone in members))
        write_lines(folder / f"{name}.csl", [_numbers(members, phones).replace(" ", ":")])
    sets = [sorted(phone_set.expand(group), key=phones.__getitem__) for group in dictionary.roots]
    write("sets", sets)
    write("roots", sets, "shared split {}")
    write("extra_questions", phone_set.questions())
    if phone_set.positional:
        kinds = [(name, _BOUNDARIES[_suffix(name)]) for name in phone_set.silence + phone_set.nonsilence]
        write_lines(folder / "word_boundary.txt", (f"{name} {kind}" for name, kind in kinds))
        write_lines(folder / "word_boundary.int", (f"{phones[name]} {kind}" for name, kind in kinds))


def _write_word_files(folder: Path, entries: list[Entry], phones: SymbolTable, words: SymbolTable) -> None:
    entries = sorted(entries)
    write_lines(folder / "align_lexicon.txt", (" ".join([e.word, e.word, *e.phones]) for e in entries))
    write_lines(
        folder / "align_lexicon.int",
        (f"{words[e.word]} {words[e.word]} {_numbers(e.phones, phones)}" for e in entries),
    )
    write_lines(folder / "wdisambig.txt", ["#0"])
    write_lines(folder / "wdisambig_phones.int", [str(phones["#0"])])
    write_lines(folder / "wdisambig_words.int", [str(words["#0"])])


def _numbers(names: Iterable[str], table: SymbolTable) -> str:
    return " ".join(str(table[name]) for name in names)


def _suffix(phone: str) -> str:
    return phone[-2:] if POSITION.search(phone) else ""

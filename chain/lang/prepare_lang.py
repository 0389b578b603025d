"""Write a lang folder with the files and numbering of Kaldi's `prepare_lang.sh`, and a chain topology."""

import copy
import dataclasses
import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from chain.errors import DataError, OptionError
from chain.io.collector import many_objects
from chain.io.folders import output_folder
from chain.io.fst import write_fst
from chain.io.stream import write_object
from chain.io.text import SymbolTable, split_fields, write_lines
from chain.lang.dictionary import POSITION, Dictionary, read_dictionary
from chain.lang.lang import BOUNDARIES, Lang
from chain.lang.lexicon import Entry
from chain.lang.lexicon_fst import Silence, make_disambiguated_fst, make_lexicon_fst
from chain.lang.topology import MAX_PHONE, chain_topology
from chain.options import option

logger = logging.getLogger(__name__)

ORIGIN = "transitions_checksum"  # of the model whose phones these are, for one that has no phones.txt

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
        return [phone + suffix for phone in phones for suffix in BOUNDARIES if suffix or phone in silence]

    def pronounce(self, entries: list[Entry]) -> list[Entry]:
        if not self.positional:
            return entries
        names = self.dictionary.silence + self.dictionary.nonsilence
        first, inner, last, only = ({name: name + end for name in names} for end in ("_B", "_I", "_E", "_S"))

        def placed(phones: tuple[str, ...]) -> tuple[str, ...]:
            if len(phones) == 1:
                return (only[phones[0]],)
            return (first[phones[0]], *map(inner.__getitem__, phones[1:-1]), last[phones[-1]])

        return [Entry(e.word, placed(e.phones), e.probability, e.pauses) for e in entries]

    def questions(self) -> list[list[str]]:
        questions = [self.expand(group) for group in self.dictionary.extra_questions]
        if self.positional:
            for phones in (self.nonsilence, self.silence):
                questions += [
                    [phone for phone in phones if _suffix(phone) == suffix] for suffix in BOUNDARIES
                ]
        return [phones for phones in questions if phones]


@many_objects()
def prepare_lang(source: Path, directory: Path, opts: LangOptions | None = None) -> Lang:
    """Make the lang folder `directory` from a lexicon file or a Kaldi dict folder."""
    opts = opts or LangOptions()
    if opts.oov is not None and (
        split_fields(opts.oov) != [opts.oov] or opts.oov in ("<eps>", "#0", "<s>", "</s>")
    ):
        raise OptionError(f"--oov={opts.oov}: give one word that is not a reserved symbol")
    is_recovered = (
        all((directory / name).exists() for name in (ORIGIN, "lexicon.txt"))
        and not (directory / "num_pdfs").exists()
    )
    if is_recovered and directory.resolve() in (source.resolve(), source.resolve().parent):
        raise DataError(f"{directory}: holds a model's own lexicon, which would be lost; name another folder")
    with lang_folder(directory) as folder:
        table = None if opts.phone_symbol_table is None else SymbolTable.read(opts.phone_symbol_table)
        names, positional = None, opts.position_dependent_phones
        if table is not None:
            names = phone_names(table, str(opts.phone_symbol_table))
            if positional not in (None, positional := any(map(POSITION.search, names))):
                raise OptionError(
                    f"--position-dependent-phones contradicts {opts.phone_symbol_table}; leave the option out"
                )
        dictionary = read_dictionary(source, opts.oov, names)
        probability = opts.sil_prob and (dictionary.silence_probability or opts.sil_prob)
        dictionary = dataclasses.replace(dictionary, silence_probability=probability)
        lang = write_lang(folder, dictionary, positional is not False, table, source)
        if opts.phone_symbol_table and (origin := opts.phone_symbol_table.with_name(ORIGIN)).exists():
            shutil.copyfile(origin, folder / ORIGIN)
        if (directory / "G.fst").exists() and not _has_words(directory, lang.words):
            logger.warning("%s was made for the earlier words.txt; make it again", directory / "G.fst")
    return reported(lang, directory, dictionary)


def lang_folder(directory: Path, *more: str) -> AbstractContextManager[Path]:
    """The `output_folder` of a lang folder, which is also to get the files `more`."""
    return output_folder(directory, "lang", _ALWAYS, [*_MAYBE, *more])


def reported(lang: Lang, directory: Path, dictionary: Dictionary) -> Lang:
    """`lang` at its final place."""
    logger.info(
        "Wrote %s: %d words, %d pronunciations, %d phones",
        *(directory, len(lang.words) - 4, len(dictionary.entries), len(lang.real_phones)),
    )
    return Lang(directory, lang.phones, lang.words)


def phone_names(table: SymbolTable, name: str) -> list[str]:
    """Those of a phones.txt that have an HMM, in order."""
    names = [phone for phone in sorted(table, key=table.__getitem__)[1:] if not phone.startswith("#")]
    if table.get("<eps>") != 0 or not names:
        raise DataError(f"{name}: expected a phones.txt, with '<eps> 0' and then the phones")
    return names


def write_lang(
    folder: Path, dictionary: Dictionary, positional: bool, table: SymbolTable | None, source: Path
) -> Lang:
    """Fill the empty `folder`. `table` has the phone ids to keep, and `source` is named in errors."""
    phone_set = _PhoneSet(dictionary, positional)
    phones = _numbered_phones(phone_set, table, source)
    entries = phone_set.pronounce(dictionary.entries)
    words = SymbolTable(["<eps>", *(entry.word for entry in entries), "#0", "<s>", "</s>"])
    silence = Silence(dictionary.optional_silence, dictionary.silence_probability or 0.0, dictionary.sentence)
    write_fst(folder / "L_disambig.fst", make_disambiguated_fst(entries, silence, phones, words))
    write_fst(folder / "L.fst", make_lexicon_fst(entries, silence, phones, words))
    phones.write(folder / "phones.txt")
    words.write(folder / "words.txt")
    write_lines(folder / "oov.txt", [dictionary.oov])
    write_lines(folder / "oov.int", [str(words[dictionary.oov])])
    topology = chain_topology(phones[name] for name in phone_set.silence + phone_set.nonsilence)
    write_object(folder / "topo", topology.write, binary=False)
    (folder / "phones").mkdir()
    _write_phone_files(folder / "phones", phone_set, phones)
    _write_word_files(folder / "phones", [*entries, Entry("<eps>", (silence.phone,))], phones, words)
    return Lang(folder, phones, words)


def _has_words(directory: Path, words: SymbolTable) -> bool:
    return (directory / "words.txt").exists() and SymbolTable.read(directory / "words.txt") == words


def _numbered_phones(phone_set: _PhoneSet, table: SymbolTable | None, source: Path) -> SymbolTable:
    dictionary = phone_set.dictionary
    marked = [name for name in dictionary.silence + dictionary.nonsilence if _suffix(name)]
    if marked and phone_set.positional:
        raise DataError(
            f"{source}: the phone {marked[0]} has a word position already; remove _B, _E, _I and _S"
        )
    all_phones = phone_set.silence + phone_set.nonsilence
    if table is not None and (differing := set(all_phones) ^ set(phone_names(table, str(source)))):
        raise DataError(
            f"{source} and the phone table differ in {min(differing)}; check which phones are silence"
        )
    phones = SymbolTable(["<eps>", *all_phones]) if table is None else copy.deepcopy(table)
    if phones.next_id > MAX_PHONE:
        raise DataError(
            f"{source}: has over {MAX_PHONE} phones; check that each line is a word and its phones"
        )
    return phones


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
        kinds = [(name, BOUNDARIES[_suffix(name)]) for name in phone_set.silence + phone_set.nonsilence]
        write_lines(folder / "word_boundary.txt", (f"{name} {kind}" for name, kind in kinds))
        write_lines(folder / "word_boundary.int", (f"{phones[name]} {kind}" for name, kind in kinds))


def _write_word_files(folder: Path, entries: list[Entry], phones: SymbolTable, words: SymbolTable) -> None:
    entries, ids = sorted(entries), {name: str(id) for name, id in phones.items()}
    write_lines(folder / "align_lexicon.txt", (" ".join([e.word, e.word, *e.phones]) for e in entries))
    write_lines(
        folder / "align_lexicon.int",
        (" ".join([word := str(words[e.word]), word, *map(ids.__getitem__, e.phones)]) for e in entries),
    )
    write_lines(folder / "wdisambig.txt", ["#0"])
    write_lines(folder / "wdisambig_phones.int", [str(phones["#0"])])
    write_lines(folder / "wdisambig_words.int", [str(words["#0"])])


def _numbers(names: Iterable[str], table: SymbolTable) -> str:
    return " ".join(str(table[name]) for name in names)


def _suffix(phone: str) -> str:
    return phone[-2:] if POSITION.search(phone) else ""

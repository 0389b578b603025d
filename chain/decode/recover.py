"""What a model was made from, read back from its graph: lexicon, language model and phone table."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chain.decode.graph_dir import PENALTY_FILE
from chain.errors import DataError, FormatError
from chain.experiment.folder import Experiment
from chain.fst import fst_ops
from chain.graph.hclg import renumbered
from chain.graph.recover_lexicon import recover_lexicon
from chain.io.collector import many_objects
from chain.io.conf import read_conf
from chain.io.fst import Fst, read_fst, write_fst
from chain.io.fst_lookahead import read_symbols
from chain.io.text import SymbolTable, read_lines, write_lines
from chain.lang.dictionary import POSITION, Dictionary, make_dictionary
from chain.lang.lang import BOUNDARIES, Lang, read_word_boundary
from chain.lang.lexicon import Entry, write_lexicon
from chain.lang.prepare_lang import ORIGIN, lang_folder, phone_names, reported, write_lang
from chain.lang.probabilities import PRONUNCIATIONS, with_probabilities
from chain.search.weights import Weights

logger = logging.getLogger(__name__)

_USUAL_NAMES = {"SIL1": "SIL", "SIL2": "SPN"}


@dataclass(frozen=True)
class Sources:
    """Each part is worked out when it is first needed. `folder` is the model's graph folder."""

    experiment: Experiment
    folder: Path

    @classmethod
    def open(cls, path: Path) -> "Sources":
        experiment = Experiment.open(path, ("transitions", "graph"))
        return cls(experiment, experiment.path("graph"))

    @property
    def is_static(self) -> bool:
        return (self.folder / "HCLG.fst").exists()

    @cached_property
    def penalty(self) -> float:
        """What an export has added to the cost of each word."""
        path = self.folder / PENALTY_FILE
        return read_conf(path, Weights()).word_ins_penalty if path.exists() else 0.0

    @cached_property
    def words(self) -> SymbolTable:
        inside = None if self.is_static else read_symbols(self._file("Gr.fst"))
        return inside or SymbolTable.read(self._file("words.txt"))

    @cached_property
    def word_boundary(self) -> dict[int, str]:
        for path in (self.folder / "phones/word_boundary.int", self.folder / "word_boundary.int"):
            if path.exists():
                places = read_word_boundary(path)
                if sorted(places) != self.experiment.transition_model.topology.phones:
                    raise DataError(f"{path}: does not list the model's phones; copy the model again")
                return places
        if self.experiment.has_phones and any(map(POSITION.search, table := self.experiment.phones)):
            names = phone_names(table, str(self.experiment.path("phones")))
            return {table[name]: BOUNDARIES.get(name[-2:], "nonword") for name in names}
        raise DataError(
            f"{self.folder}: lacks phones/word_boundary.int, so the graph does not show where words end; "
            "copy the model again, or ask its publisher for the lexicon"
        )

    @cached_property
    def phones(self) -> SymbolTable:
        """Without a phones.txt: SIL, SPN, SIL3, ... and P1, P2, ..., from runs of word positions."""
        if self.experiment.has_phones:
            return self.experiment.phones
        suffixes = {place: suffix for suffix, place in BOUNDARIES.items()}
        pairs, counts, taken, root = [("<eps>", 0)], Counter[str](), set(suffixes), ""
        for phone, place in sorted(self.word_boundary.items()):
            if place in taken or place == "nonword":
                counts[kind := "SIL" if place == "nonword" else "P"] += 1
                root, taken = _USUAL_NAMES.get(name := f"{kind}{counts[kind]}", name), set()
            taken.add(place)
            pairs.append((root + suffixes[place], phone))
        logger.info("The model has no phones.txt of its own, so its phones are named SIL, SPN, P1, P2, ...")
        return SymbolTable.from_ids(pairs)

    @cached_property
    def dictionary(self) -> Dictionary:
        experiment, path = self.experiment, self.folder / ("HCLG.fst" if self.is_static else "HCLr.fst")
        if experiment.has_tree_file and experiment.tree.central_position < experiment.tree.context_width - 1:
            raise DataError(
                f"{path}: has right context, so its lexicon cannot be read back; give the lexicon"
            )
        graph, parts = read_fst(path), (experiment.transition_model, self.word_boundary, self.phones)
        words = self.words if self.is_static else self._labels
        try:
            entries, silence = recover_lexicon(graph, *parts, words, has_grammar=self.is_static)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        if self.is_static and (self.folder / PRONUNCIATIONS).exists():
            entries, silence = with_probabilities(entries, silence, self.folder / PRONUNCIATIONS)
        roots = {name: POSITION.sub("", name) for name in self.phones}
        entries = sorted(Entry(e.word, tuple(map(roots.__getitem__, e.phones)), *e[2:]) for e in entries)
        return dataclasses.replace(
            make_dictionary(entries, path, None, phone_names(self.phones, str(self.folder / "phones.txt"))),
            optional_silence=silence.phone,
            silence_probability=silence.probability,
            sentence=silence.sentence,
        )

    @cached_property
    def grammar(self) -> Fst | None:
        """Over `words`, without the penalty. A static graph does not show it, but may have it beside it."""
        if not self.is_static:
            fst = self._lookahead_grammar
            return with_word_cost(fst_ops.with_arcs(fst, ilabel=fst.arcs["olabel"]), -self.penalty)
        paths = (self.folder / "G.fst", self.experiment.directory / "rescore/G.fst")
        return next((self._checked(read_fst(path), path) for path in paths if path.exists()), None)

    @cached_property
    def _lookahead_grammar(self) -> Fst:
        return self._checked(read_fst(path := self._file("Gr.fst")), path)

    @property
    def _labels(self) -> SymbolTable:
        """The words as HCLr.fst numbers them. Kaldi's plain Gr.fst maps its labels to those of words.txt."""
        arcs = self._lookahead_grammar.arcs
        arcs = arcs.compress(arcs["olabel"] != 0)
        if (arcs["ilabel"] == arcs["olabel"]).all():
            return self.words
        labels = dict(zip(arcs["olabel"].tolist(), arcs["ilabel"].tolist(), strict=True))
        if (path := self.folder / "relabel").exists():  # which also has the words that the grammar lacks
            for number, fields in read_lines(path):
                if len(fields) != 2 or not "".join(fields).isdecimal():
                    raise FormatError(f"{path}:{number}: expected two numbers; remove the file")
                labels.setdefault(*map(int, fields))
        ids = set(self.words.values())
        words = {label: self.words.symbol(id) for id, label in labels.items() if id in ids}
        return SymbolTable.from_ids(zip(words.values(), words, strict=True))

    def _checked(self, grammar: Fst, path: Path) -> Fst:
        if len(self.words.lacking(grammar.arcs["olabel"])):
            raise DataError(f"{path}: has words that the graph's table lacks; copy the model again")
        return grammar

    def _file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise DataError(f"{self.folder}: lacks {name}; copy the model again")
        return self.folder / name


def with_word_cost(grammar: Fst, cost: float) -> Fst:
    return fst_ops.with_arcs(grammar, weight=grammar.arcs["weight"] + cost * (grammar.arcs["olabel"] != 0))


@many_objects()
def recover_lang(model_dir: Path, directory: Path) -> Lang:
    """Make a model's own lang folder. It also gets lexicon.txt, to read or edit, and the grammar G.fst."""
    sources = Sources.open(model_dir)
    if directory.resolve().is_relative_to(sources.folder.resolve()):
        raise DataError(f"{directory}: is in the model's graph folder; name another folder")
    with lang_folder(directory, "lexicon.txt", "G.fst", ORIGIN) as folder:
        dictionary = sources.dictionary
        lang = write_lang(folder, dictionary, True, sources.phones, sources.folder)
        write_lexicon(folder / "lexicon.txt", dictionary.entries)
        write_lines(folder / ORIGIN, [sources.experiment.transition_model.checksum])
        if sources.grammar is not None:
            write_fst(folder / "G.fst", renumbered(sources.grammar, sources.words, lang.words))
    return reported(lang, directory, dictionary)

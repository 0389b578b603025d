"""Teach a model new words: a copy of its folder, with the graph made again from a larger lexicon and LM."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.decode.recover import Sources, with_word_cost
from chain.errors import DataError, FormatError
from chain.g2p.model import G2p
from chain.graph.hclg import decoding_lexicon, write_lookahead_graph, write_static_graph
from chain.io.collector import many_objects
from chain.io.folders import output_folder
from chain.io.fst import Fst, write_fst
from chain.io.stream import shown, write_object
from chain.io.text import SymbolTable, read_lines
from chain.lang.dictionary import Dictionary
from chain.lang.lang import Lang
from chain.lang.lexicon import MAX_PHONES_PER_WORD, VARIANT, Entry
from chain.lang.prepare_lang import write_lang
from chain.lm import mix, new_words
from chain.lm.const_arpa import read_const_arpa, write_const_arpa
from chain.lm.estimate import estimate
from chain.lm.grammar import compile_grammar, for_lexicon, grammar_model
from chain.lm.ngram import BOS, EOS, NgramModel
from chain.options import group, option
from chain.text.forms import folded, known_forms
from chain.text.normalize import Normalizer, TextOptions
from chain.text.sentences import read_sentences

logger = logging.getLogger(__name__)

_NUM_GUESSES, _LEAST_ODDS, _LETTERS_OF_ONE_PHONE = 2, 0.02, 3
_LEAST_PROBABILITY, _MOST_PROBABILITY, _LEAST_IN_ALL, _MOST_IN_ALL = 1e-4, 1e-3, 0.02, 0.1
_OF_TYPICAL = 1 / 3
_LEAST_WEIGHT, _MOST_WEIGHT, _HELD_OUT = 0.05, 0.5, 10


@dataclass(frozen=True)
class AddWordsOptions:
    text: Path | None = option(None, "Sentences like those to be recognised: a text file or a data folder")
    text_weight: float | None = option(
        None, "The share of --text in the LM. Default: fitted, from 0.05 to 0.5", above=0, maximum=0.99
    )
    word_prob: float | None = option(
        None,
        "The probability of each listed word. Default: 0.0001 to 0.001",
        above=0,
        maximum=0.5,
    )
    spelling: TextOptions = group(TextOptions())


@many_objects()
def add_words(model_dir: Path, words_path: Path, out_dir: Path, opts: AddWordsOptions) -> list[Entry]:
    """Returns the pronunciations that were guessed."""
    sources = Sources.open(model_dir)
    top = sources.experiment.directory
    if out_dir.resolve().is_relative_to(top.resolve()) or top.resolve().is_relative_to(out_dir.resolve()):
        raise DataError(f"{out_dir}: holds the model or is inside it; name a folder beside it")
    if (top / "rnnlm").is_dir():
        raise DataError(f"{top / 'rnnlm'}: cannot learn words; give a copy of the model without this folder")
    graph_place = sources.folder.relative_to(top)
    kept = [path.relative_to(top) for path in _files(top)]
    graphs = [str(graph_place / name) for name in ("HCLG.fst", "HCLr.fst", "Gr.fst", "words.txt")]
    with output_folder(out_dir, "adapted", [], [*graphs, "rescore/G.carpa"]) as folder:
        normalizer = Normalizer(opts.spelling.language, sources.words)
        listed = _read_words(words_path, normalizer, sources)
        sentences = list(read_sentences(opts.text, normalizer)) if opts.text else []
        if not listed and not sentences:
            raise DataError(f"{words_path}: holds no words; write one on each line")
        if sources.grammar is None:
            raise DataError(
                f"{sources.folder}: lacks G.fst, and HCLG.fst does not show its language model; "
                "make a new graph with chain-make-graph"
            )
        model = grammar_model(sources.grammar, sources.words, str(sources.folder))
        spoken = {word for sentence in sentences for word in sentence if normalizer.can_say(word)}
        dictionary, guessed = _with_words(sources.dictionary, listed, spoken, words_path)
        adapt = _adapter(
            listed, sentences, {entry.word: len(entry.phones) for entry in dictionary.entries}, opts
        )
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            lang = write_lang(Path(scratch), dictionary, True, sources.phones, sources.folder)
            grammar = compile_grammar(for_lexicon(adapt(model), lang.words, lang.oov), lang.words)
            grammar, words = _write_graph(folder / graph_place, sources, lang, grammar)
        if (top / "rescore/G.fst").exists():
            (folder / "rescore").mkdir()
            write_fst(folder / "rescore/G.fst", grammar)
        if (top / "rescore/G.carpa").exists():
            (folder / "rescore").mkdir(exist_ok=True)
            model = adapt(read_const_arpa(top / "rescore/G.carpa", sources.words))
            write_const_arpa(folder / "rescore/G.carpa", model, words, words[dictionary.oov])
        if not sources.experiment.has_tree_file:
            place = folder / ("am/tree" if (top / "am").is_dir() else "tree")
            place.parent.mkdir(exist_ok=True)
            write_object(place, sources.experiment.tree.write)
        for path in kept:
            if not (folder / path).exists() and path != graph_place / "phones/align_lexicon.int":
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(top / path, folder / path)
    num_new = len(dictionary.entries) - len(sources.dictionary.entries)
    logger.info(
        "Wrote %s, with %d more pronunciations, of which %d are guessed", out_dir, num_new, len(guessed)
    )
    return guessed


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All but hidden ones, also behind links, as long as those do not lead in a circle."""
    above = (*above, folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and not any(place.is_relative_to(path.resolve()) for place in above):
            yield from _files(path, above)


def _read_words(path: Path, normalizer: Normalizer, sources: Sources) -> dict[str, set[tuple[str, ...]]]:
    """By word, as the model would spell it, the pronunciations that are given."""
    lines = [(number, fields) for number, (text,) in read_lines(path, -1) if (fields := text.split())]
    phones = sources.dictionary.silence + sources.dictionary.nonsilence
    listed: dict[str, set[tuple[str, ...]]] = {}
    like_phones = {_like_a_phone(phone) for phone in phones}
    forms = known_forms((field for _, fields in lines for field in fields[1:]), phones)
    for number, (written, *rest) in lines:
        if written == "#":
            continue
        word, rest = VARIANT.sub("", written), [forms.get(field, field) for field in rest]
        if like_phones.isdisjoint(map(_like_a_phone, rest)):
            word, rest = " ".join([word, *rest]), []  # a name of several words
        elif unknown := [phone for phone in rest if phone not in phones]:
            raise FormatError(
                f"{path}:{number}: {shown(unknown[0])} is no phone of the model; write one word a line, "
                f"alone or with some of: {' '.join(phones)}"
            )
        elif len(rest) == 1 and word == written and len(word) > _LETTERS_OF_ONE_PHONE:
            raise FormatError(
                f"{path}:{number}: {shown(rest[0])} may be a word or a phone; give each word its own line, "
                f"or for a pronunciation write {word}(1) {rest[0]}"
            )
        parts = normalizer.words(word)
        if word in ("<eps>", "#0", BOS, EOS) or not (parts or rest) or len(rest) > MAX_PHONES_PER_WORD:
            raise FormatError(
                f"{path}:{number}: {shown(word)} cannot be a word of the model; remove the line"
            )
        if rest:
            is_recased = len(parts) == 1 and folded(parts[0]) == folded(word)
            listed.setdefault(parts[0] if is_recased else word, set()).add(tuple(rest))
        else:
            listed |= {part: listed.get(part, set()) for part in parts}
    normalizer.report(path)
    return listed


def _like_a_phone(text: str) -> str:
    """Without case and stress, which a line of phones may have got wrong."""
    return text.casefold().rstrip("0123456789") or text


def _with_words(
    dictionary: Dictionary, listed: dict[str, set[tuple[str, ...]]], spoken: set[str], path: Path
) -> tuple[Dictionary, list[Entry]]:
    """The larger dictionary, and its guessed entries. A word of the text that defies a guess is left out."""
    known = {entry.word for entry in dictionary.entries}
    given = [Entry(word, phones) for word, variants in listed.items() for phones in variants]
    guessed, unsaid = [], []
    if lacking := sorted((listed.keys() | spoken) - known - {entry.word for entry in given}):
        noises, roots = (
            set(dictionary.silence),
            {phone: group[0] for group in dictionary.roots for phone in group},
        )
        g2p = G2p.train(entry[:2] for entry in dictionary.entries + given if noises.isdisjoint(entry.phones))
        for word in lacking:
            guessed += (guesses := _best_guesses(word, g2p.guesses(word), roots))
            unsaid += [] if guesses else [word]
    if refused := [word for word in unsaid if word in listed]:
        raise DataError(
            f"{path}: the model's words do not show how to say {' '.join(refused[:20])}; write each with its "
            f"phones, from: {' '.join(dictionary.nonsilence)}"
        )
    if unsaid:
        logger.warning(
            "Skipped %d words of the text with unknown letters: %s", len(unsaid), " ".join(unsaid[:10])
        )
    entries = {entry[:2]: entry for entry in given + guessed + dictionary.entries}
    entries |= {entry[:2]: entries[entry[:2]]._replace(probability=1.0) for entry in given}
    return dataclasses.replace(dictionary, entries=sorted(entries.values())), guessed


def _best_guesses(word: str, odds: dict[tuple[str, ...], float], roots: dict[str, str]) -> list[Entry]:
    """Those that differ in more than stress or tone. At full weight, a doubtful one takes others' words."""
    distinct: dict[tuple[str, ...], Entry] = {}
    for phones, share in odds.items():
        if (probability := share / next(iter(odds.values()))) >= _LEAST_ODDS:
            distinct.setdefault(tuple(map(roots.get, phones, phones)), Entry(word, phones, probability))
    return list(distinct.values())[:_NUM_GUESSES]


def _adapter(
    listed: Iterable[str], sentences: list[list[str]], lexicon: dict[str, int], opts: AddWordsOptions
) -> Callable[[NgramModel], NgramModel]:
    """What is done to each of the model's LMs. `lexicon` has each word's number of phones."""

    def own_model(part: list[list[str]]) -> NgramModel:
        """Without an unknown word, which in a short text would be far too likely."""
        model = estimate(part, is_word=lexicon.__contains__)
        return model.with_words([word for word in model.words if word in lexicon or word in (BOS, EOS)])

    def adapt(model: NgramModel) -> NgramModel:
        if sentences:
            weight = opts.text_weight or _LEAST_WEIGHT
            if opts.text_weight is None and len(sentences) >= _HELD_OUT:
                rest = [sentence for number, sentence in enumerate(sentences) if number % _HELD_OUT]
                fitted = mix.fit_weights([model, own_model(rest)], sentences[::_HELD_OUT])[1]
                weight = float(np.clip(fitted, _LEAST_WEIGHT, _MOST_WEIGHT))
            logger.info("The %d sentences of %s have weight %.2f", len(sentences), opts.text, weight)
            model = mix.mix([model, own_model(sentences)], [1 - weight, weight])
        if not (words := list(listed)):
            return model
        chances = (
            np.full(len(words), opts.word_prob) if opts.word_prob else _probabilities(words, model, lexicon)
        )
        return new_words.add_words(model, dict(zip(words, chances.tolist(), strict=True)))

    return adapt


def _probabilities(words: list[str], model: NgramModel, lexicon: dict[str, int]) -> np.ndarray:
    """Each word's follows that of the typical spoken word of its length, within limits.

    Words are heard wrongly in proportion to the sum, so a short list gets more for each and a long one less.
    The least is that of the model's median word if that is more.
    """
    costs, lengths = (
        model.trie.cost[model.levels[0]].astype(float),
        [lexicon.get(word, 0) for word in model.words],
    )
    mass, summed = (
        np.bincount(lengths, np.exp(-costs) * term, MAX_PHONES_PER_WORD + 1) for term in (1, costs)
    )
    typical = _OF_TYPICAL * np.exp(-summed / np.maximum(mass, 1e-30)) * (mass > 1e-30)
    least = max(_LEAST_PROBABILITY, np.exp(-np.median(costs)))
    chances = np.maximum(typical[[lexicon[word] for word in words]], _LEAST_IN_ALL / len(words))
    chances = np.maximum(np.minimum(chances, _MOST_PROBABILITY), least)
    return chances * min(1, max(_MOST_IN_ALL, len(words) / (len(words) + len(model.words))) / chances.sum())


def _write_graph(folder: Path, sources: Sources, lang: Lang, grammar: Fst) -> tuple[Fst, SymbolTable]:
    """A graph of the source's kind, and its tables. Returns the grammar and the words, as it numbers them."""
    experiment, lexicon = sources.experiment, decoding_lexicon(lang)
    folder.mkdir(exist_ok=True)
    write = write_static_graph if sources.is_static else write_lookahead_graph
    grammar = with_word_cost(grammar, sources.penalty)
    _, grammar, words = write(folder, lang, grammar, experiment.tree, experiment.transition_model, lexicon)
    grammar = with_word_cost(grammar, -sources.penalty)
    words.write(folder / "words.txt")
    lang.phones.write(folder / "phones.txt")
    if (sources.folder / "G.fst").exists():
        write_fst(folder / "G.fst", grammar)
    for name in ("align_lexicon.txt", "disambig.txt", "disambig.int"):
        if (sources.folder / "phones" / name).exists():
            (folder / "phones").mkdir(exist_ok=True)
            shutil.copyfile(lang.directory / "phones" / name, folder / "phones" / name)
    return grammar, words

"""A lexicon for the words of some texts: looked up, guessed, or spelled in letters."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import regex

from chain.errors import DataError
from chain.g2p.model import G2p
from chain.io.folders import output_file
from chain.lang.lexicon import Entry, read_lexicon, write_lexicon
from chain.options import group, option
from chain.text.forms import folded
from chain.text.normalize import Normalizer, TextOptions, is_said
from chain.text.sentences import read_sentences, transcript_words

logger = logging.getLogger(__name__)

_MAX_LETTERS, _SHOWN = 250, 10
_HANGUL = regex.compile(r"\p{Hangul}+")


@dataclass(frozen=True)
class LexiconOptions:
    lexicon: Path | None = option(None, "Known pronunciations, from which the other words' are guessed")
    text: TextOptions = group(TextOptions())


def make_lexicon(sources: Sequence[Path], lexicon: Path, opts: LexiconOptions) -> list[Entry]:
    """Each source is a text file or a data folder, whose words keep their spelling."""
    with output_file(lexicon) as place:
        known = read_lexicon(opts.lexicon) if opts.lexicon else []
        listed, spoken = {folded(entry.word) for entry in known}, transcript_words(sources)
        kept = [word for word in spoken if is_said(word) or folded(word) in listed]
        normalizer, counts = Normalizer(opts.text.language, kept), Counter[str]()
        for source in sources:
            for sentence in read_sentences(source, normalizer):
                counts.update(sentence)
        words = [word for word, _ in counts.most_common() if is_said(word) or folded(word) in listed]
        if opts.lexicon:
            entries = _looked_up(words, known, opts.lexicon)
        else:
            entries = _spelled(words, kept or words, normalizer)
        if not entries:
            raise DataError(
                f"{sources[0]}: none of its words can be pronounced; check the text and --lexicon"
            )
        _report_missing(words, spoken, {entry.word for entry in entries}, normalizer)
        write_lexicon(place, sorted(entries))
    logger.info("Wrote %s: %d pronunciations", lexicon, len(entries))
    return entries


def _looked_up(words: list[str], known: list[Entry], name: Path) -> list[Entry]:
    """A word that is not known as it is written gets the pronunciations of all its other cases."""
    exact, alike = defaultdict(list), defaultdict(list)
    for entry in known:
        exact[entry.word].append(entry)
        alike[folded(entry.word)].append(entry)
    found = {
        (word, entry.phones): entry._replace(word=word)
        for word in words
        for entry in exact.get(word) or alike.get(folded(word)) or []
    }
    if not (new := [word for word in words if folded(word) not in alike]):
        return list(found.values())
    try:
        g2p = G2p.train(entry[:2] for entry in known)
    except DataError as error:
        raise DataError(f"{name}: {error}") from None
    guesses = [Entry(word, phones) for word in new for phones in g2p.pronounce(word)]
    logger.info(
        "%s has %d of the %d words. Guessed %d, of which the commonest are: %s",
        *(name, len(words) - len(new), len(words), len(guesses)),
        ", ".join(f"{entry.word} ({' '.join(entry.phones)})" for entry in guesses[:_SHOWN]),
    )
    return [*found.values(), *guesses]


def _spelled(words: list[str], heard: list[str], normalizer: Normalizer) -> list[Entry]:
    """Letters as phones. No model learns one that is not in the `heard` words, so it loses its accent."""

    def letters(word: str) -> list[str]:
        text = _HANGUL.sub(lambda match: unicodedata.normalize("NFD", match[0]), normalizer.fold(word))
        return [letter for letter in text if unicodedata.category(letter)[0] in "LMN"]

    alphabet = {letter for word in heard for letter in letters(word)}
    if len(alphabet) > _MAX_LETTERS:
        logger.warning(
            "The %d letters make too many phones to train well; give pronunciations with --lexicon",
            len(alphabet),
        )
    entries = (
        Entry(word, tuple(x if x in alphabet else unicodedata.normalize("NFD", x)[0] for x in letters(word)))
        for word in words
    )
    return [entry for entry in entries if alphabet.issuperset(entry.phones)]


def _report_missing(
    words: Iterable[str], spoken: Iterable[str], written: set[str], normalizer: Normalizer
) -> None:
    if missing := [word for word in words if word not in written]:
        logger.warning(
            "Left out %d words with letters whose sound is not known, such as: %s",
            *(len(missing), " ".join(missing[:_SHOWN])),
        )
    if raw := [word for word in spoken if word not in written and normalizer.words(word) != [word]]:
        logger.warning(
            "%d words of the transcripts would be trained as the unknown word, such as: %s; "
            "chain-import normalises transcripts",
            *(len(raw), " ".join(raw[:_SHOWN])),
        )

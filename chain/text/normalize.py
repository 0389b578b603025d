"""Text as people write it, to words as they are said: for transcripts, LM text, added words and scoring.

Words are in lower case and NFC. Punctuation goes, and a hyphen parts words. Marks of spelling stay: accents
and vowel signs, and inside a word the apostrophe, the middle dot and the zero-width joiners. In a script
without spaces each character, with its marks, is a word. Numbers become words if the language is known.

What is left is unsaid: symbols, times, codes, web addresses, notes in [ ] or < >. It stays as one word, which
no lexicon of ours will hold, and is counted. Normalising twice changes nothing.

With a vocabulary, a word that it holds as written is left alone, and other words take its spelling and case.
"""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import regex

from chain.errors import OptionError
from chain.options import option
from chain.text.numbers import NumberSpeller

logger = logging.getLogger(__name__)

_UNSPACED_LETTER = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Tibetan}\p{lb=SA}]&&[\p{L}\p{Nl}]--\u02bc]"
)
_LETTER = rf"[\p{{L}}--{_UNSPACED_LETTER}]"
_SIGN = r"[\p{N}\p{S}%&@#§‰--\p{Han}--[|~^\p{Sk}]]"
_JOINER = r"['·\u05f3\u05f4\u200c\u200d]"
_NOTE = r"\[[^\[\]]{1,80}\]|<[^<>\s][^<>]{0,80}>"
_WORD = rf"{_LETTER}(?:{_LETTER}|\p{{M}}|{_JOINER}(?={_LETTER})|[\u05f3\u200d])*"
_INSIDE = rf"{_JOINER}(?={_LETTER})|(?<=\d)[-.,:/\u202f](?=\d)|(?<=\p{{L}}{{2}})\.(?={_LETTER}{{2}})"

_NOTES = regex.compile(_NOTE)
_SAID = regex.compile(rf"(?V1)(?:{_UNSPACED_LETTER}\p{{M}}*)+|{_WORD}(?:-{_WORD})*")
UNSPACED = regex.compile(rf"(?V1)({_UNSPACED_LETTER}\p{{M}}*)")
_PIECE = regex.compile(
    rf"(?V1){_NOTE}|^\*$|(?P<unspaced>(?:{_UNSPACED_LETTER}\p{{M}}*)+)"
    rf"|(?:^[-.](?=\d))?(?:{_LETTER}|{_SIGN})(?:{_LETTER}|{_SIGN}|[\p{{M}}\u05f3\u200d]|{_INSIDE})*"
)
_CHUNK = regex.compile(r"(?:\S|(?<=\d)\u202f(?=\d{3}))+")
_THOUSANDS_SPACE = regex.compile(r"(?<=\d)[\xa0\u2009](?=\d{3}\b)")
_TYPOGRAPHY = regex.compile(r"[\u0132\u0133\u017f\ufb00-\ufdff\ufe70-\uffef]+")  # ligatures and widths
_UNSEEN = regex.compile(r"(?V1)[\p{Cf}\p{Variation_Selector}\u0640\u055b\u055c\u055e--[\u200b-\u200d]]")
_APOSTROPHE = regex.compile(r"[\u2018\u2019`\xb4]|(?<=\p{L})\u02bc(?=\p{L})")
_HEBREW_QUOTE = regex.compile(r'(?<=\p{Hebrew})"(?=\p{Hebrew})')
_LANGUAGE_CODE = regex.compile(r"[a-zA-Z]{2,3}([-_][a-zA-Z0-9]{2,8})*")

_RESERVED = {"<s>", "</s>", "<eps>", "#0"}
_TITLES = {
    "en": {"mr": "mister", "mrs": "missus"},
    "es": {"sr": "señor", "sra": "señora", "srta": "señorita"},
    "fr": {"mme": "madame", "mlle": "mademoiselle"},
}
_MAX_REMEMBERED, _MAX_WORD_CHARACTERS, _SHOWN = 1 << 20, 60, 10


@dataclass(frozen=True)
class TextOptions:
    language: str | None = option(None, "The code of the language, such as en or pt-BR, to say numbers in")


def is_said(word: str) -> bool:
    """Whether a word that the normaliser gave is made of letters, so that its sound can be guessed."""
    return len(word) <= _MAX_WORD_CHARACTERS and bool(_SAID.fullmatch(word))


def split_unspaced(words: Iterable[str]) -> list[str]:
    """The units of scoring: words, but characters in the scripts that have no spaces."""
    return [part for word in words for part in ([word] if word.isascii() else UNSPACED.split(word)) if part]


class Normalizer:
    """`unsaid` counts what could not be said, and `spelled` the pairs of written and spoken forms."""

    def __init__(self, language: str | None = None, vocabulary: Iterable[str] = ()) -> None:
        if language and not _LANGUAGE_CODE.fullmatch(language):
            raise OptionError(f"--language={language}: give the language's code, such as en, es or pt-BR")
        self.language = language
        self.unsaid: Counter[str] = Counter()
        self.spelled: Counter[tuple[str, str]] = Counter()
        self._base_language = regex.split("[-_]", (language or "").lower())[0]
        rules = NumberSpeller.rules_for(language) if language else None
        self._numbers = NumberSpeller(rules) if rules else None
        self.vocabulary = frozenset(vocabulary) - _RESERVED
        capitals, small = (sum(map(test, self.vocabulary)) for test in (str.isupper, str.islower))
        self._in_capitals = capitals > small
        self._spellings = {
            self.fold(word): word for word in sorted(self.vocabulary, reverse=self._in_capitals)
        }  # of two that differ in case, the one in the usual case comes last
        self._remembered: dict[str, list[str]] = {}

    def words(self, text: str) -> list[str]:
        if "[" in text or "<" in text:
            text = _NOTES.sub(self._set_apart, text)
        spaced_digits = "\xa0" in text or "\u2009" in text or "\u202f" in text
        chunks = _CHUNK.findall(_THOUSANDS_SPACE.sub("\u202f", text)) if spaced_digits else text.split()
        words: list[str] = []
        for chunk in chunks:
            known = self._remembered.get(chunk)
            words += self._chunk_words(chunk) if known is None else known
        return words

    def can_say(self, word: str) -> bool:
        """Whether a word that `words` gave is in the vocabulary, or else made of letters."""
        return word in self.vocabulary or is_said(word)

    def report(self, name: object) -> None:
        """Log what was spelled out and what could not be said in the text called `name`, and count anew."""
        if self.spelled:
            logger.info(
                "%s: spelled out %d numbers and titles, such as: %s",
                *(name, self.spelled.total()),
                ", ".join(f"{written} as '{said}'" for (written, said), _ in self.spelled.most_common(5)),
            )
        if self.unsaid:
            remedy = "write them as they are spoken"
            if not self._numbers and any(word.isdecimal() for word in self.unsaid):
                remedy += (
                    f" (no rules say numbers in {self.language})" if self.language else ", or give --language"
                )
            logger.warning(
                "%s: cannot say %d symbols, numbers and notes, such as: %s; %s",
                *(name, self.unsaid.total()),
                *(" ".join(word[:40] for word, _ in self.unsaid.most_common(_SHOWN)), remedy),
            )
        self.spelled.clear()
        self.unsaid.clear()

    def _set_apart(self, note: regex.Match[str]) -> str:
        text = note[0]
        return " " if text in _RESERVED else f" {text[0]}{'_'.join(text[1:-1].split()) or '_'}{text[-1]} "

    def _chunk_words(self, chunk: str) -> list[str]:
        """The words of what stands between two spaces."""
        words, is_plain = [], True
        for piece in [chunk] if chunk in self.vocabulary else self._pieces(self.fold(chunk)):
            if piece in self.vocabulary and piece == chunk:
                words.append(piece)
            elif spoken := self._spoken(piece):
                self.spelled[piece, spoken] += 1
                words += map(self._respelled, self._pieces(self.fold(spoken)))
                is_plain = False
            else:
                words.append(self._respelled(piece))
                if piece not in self._spellings and piece != "<unk>" and not is_said(piece):
                    self.unsaid[piece] += 1
                    is_plain = False
        if is_plain and len(chunk) <= _MAX_WORD_CHARACTERS and len(self._remembered) < _MAX_REMEMBERED:
            self._remembered[chunk] = words
        return words

    def fold(self, text: str) -> str:
        """In lower case and NFC, with one form of each mark that is typed in several."""
        if not text.isascii() or "`" in text:
            text = _TYPOGRAPHY.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
            text = unicodedata.normalize("NFC", _UNSEEN.sub("", text))
            text = _HEBREW_QUOTE.sub("\u05f4", _APOSTROPHE.sub("'", text)).replace("\u2011", "-")
        if self._base_language in ("az", "tr"):
            text = text.replace("I", "\u0131")
        return unicodedata.normalize("NFC", text.replace("\u0130", "i").lower())

    def _pieces(self, text: str) -> Iterator[str]:
        """Its words and the like, without punctuation. A compound that the vocabulary holds stays whole."""
        if text.isascii() and (bare := text.strip(".,;:!?\"'()")).isalpha():  # most are, and this is quicker
            yield bare
            return
        matches = list(_PIECE.finditer(text))
        if len(matches) > 1 and (whole := text[matches[0].start() : matches[-1].end()]) in self._spellings:
            yield whole
            return
        for match in matches:
            if match["unspaced"]:
                yield from self._longest_words(UNSPACED.findall(match[0]))
            elif match[0] not in _RESERVED:
                yield match[0]

    def _longest_words(self, characters: list[str]) -> Iterator[str]:
        start = 0
        while start < len(characters):
            ends = range(min(len(characters), start + 12), start + 1, -1) if self._spellings else ()
            end = next((end for end in ends if "".join(characters[start:end]) in self._spellings), start + 1)
            yield "".join(characters[start:end])
            start = end

    def _spoken(self, piece: str) -> str | None:
        if self._numbers and piece[0].isdecimal() and piece not in self._spellings:
            return self._numbers.spell(piece)
        title = _TITLES.get(self._base_language, {}).get(piece)
        return title if title in self._spellings or piece not in self._spellings else None

    def _respelled(self, word: str) -> str:
        if word in self._spellings:
            return self._spellings[word]
        word = word.replace("\u202f", "")
        if not self._in_capitals or not is_said(word):
            return word
        return (word.replace("i", "\u0130") if self._base_language in ("az", "tr") else word).upper()

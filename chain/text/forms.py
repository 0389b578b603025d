"""Words that are the same but for their Unicode form: an accent may be part of its letter or follow it."""

import unicodedata
from collections.abc import Collection, Iterable


def known_forms(words: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """For each of `words` that `known` has only in another form, that form."""
    if not (lacking := {word for word in words if not word.isascii() and word not in known}):
        return {}
    forms = {unicodedata.normalize("NFC", word): word for word in known if not word.isascii()}
    return {word: form for word in lacking if (form := forms.get(unicodedata.normalize("NFC", word)))}


def folded(word: str) -> str:
    """What is left of a word when its case, its form and its kind of apostrophe do not count."""
    return unicodedata.normalize("NFC", word.casefold()).replace("\u2019", "'")

"""What is wrong with a data folder, gathered so that all of it is reported at once."""

import enum
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

_EXAMPLES = 3


class Severity(enum.Enum):
    NOTE = "used"
    SKIP = "skipped"
    FATAL = "must be fixed"


@dataclass(frozen=True)
class Kind:
    """A kind of problem. `title` follows a count in the report."""

    title: str
    remedy: str
    severity: Severity = Severity.SKIP


@dataclass(frozen=True)
class Problem:
    kind: Kind
    key: str
    detail: str


def by_kind(problems: list[Problem]) -> dict[Kind, list[Problem]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.kind].append(problem)
    return groups


def describe(kind: Kind, problems: list[Problem]) -> str:
    """One line with the count, a few examples and the remedy."""
    examples = [f"{visible(problem.key)} ({problem.detail})" for problem in problems[:_EXAMPLES]]
    if len(problems) > _EXAMPLES:
        examples.append("...")
    return f"{len(problems)} {kind.title}, {kind.severity.value}: {', '.join(examples)}; {kind.remedy}"


def visible(text: str) -> str:
    """With no-break spaces, control characters and the like spelled out."""
    return text if text.isprintable() else repr(text)


def describe_unknown(unknown: Counter[str], vocabulary: Collection[str]) -> str:
    """The commonest of the words that a vocabulary lacks, and whether they are only spelled another way."""
    commonest = ", ".join(f"{visible(word)} ({count})" for word, count in unknown.most_common(10))
    known = {_letters(word): word for word in vocabulary}
    if alike := [word for word, _ in unknown.most_common() if _letters(word) and _letters(word) in known]:
        return (
            f"{commonest}; {len(alike)} of them, such as {visible(alike[0])}, match a known word "
            f"({known[_letters(alike[0])]}) but for case or punctuation, so spell them alike"
        )
    return commonest


def _letters(word: str) -> str:
    folded = unicodedata.normalize("NFC", word.casefold())
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] not in "PC")

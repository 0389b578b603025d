"""What is wrong with a data folder, gathered so that all of it is reported at once."""

import enum
from collections import defaultdict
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
    examples = [f"{problem.key} ({problem.detail})" for problem in problems[:_EXAMPLES]]
    if len(problems) > _EXAMPLES:
        examples.append("...")
    return f"{len(problems)} {kind.title}, {kind.severity.value}: {', '.join(examples)}; {kind.remedy}"

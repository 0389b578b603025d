"""The part of the page about decoding: word error rates, the commonest errors and the worst utterances."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from chain.report.decodes import Decode, Mistake, Totals, Utterance
from chain.report.history import History
from chain.report.markup import Content, note, number, table, tag
from chain.report.training import named

_KINDS = {"S": "Substitutions", "D": "Deletions", "I": "Insertions"}
_MAX_WORDS = 200


def recognition(histories: Sequence[History]) -> list[Element]:
    pairs = [(history, decode) for history in histories for decode in history.decodes]
    if not pairs:
        return [note("No scored decode yet. Give chain-decode an output folder inside the experiment's.")]
    pairs.sort(key=lambda pair: pair[1].totals.data)  # rows that compare are together
    names = [
        tag("span", named(history) if len(histories) > 1 else None, decode.name) for history, decode in pairs
    ]
    widest = max(1.0, *(max(decode.totals.wer, *decode.totals.confidence_interval) for _, decode in pairs))
    heads = ["Decode", "WER", "", "95% interval", "Sub", "Del", "Ins", "Words", "LM weight, penalty"]
    rows = [_row(name, decode.totals, widest) for name, (_, decode) in zip(names, pairs, strict=True)]
    details = [
        _errors(name, decode, is_open=not position)
        for position, (name, (_, decode)) in enumerate(zip(names, pairs, strict=True))
        if decode.totals.commonest_errors
    ]
    return [table(heads, rows, numeric=(1, 3, 4, 5, 6, 7)), *details]


def _row(name: Element, totals: Totals, widest: float) -> list[Content]:
    counts = totals.substitutions, totals.deletions, totals.insertions
    low, high = totals.confidence_interval
    if totals.weights_from == totals.data:
        source = tag("small", "chosen on this set, so the WER is optimistic", cls="warning")
    else:
        source = tag("small", totals.weights_from and f"from {totals.weights_from}")
    return [
        tag("span", name, tag("small", totals.data)),
        tag("b", f"{totals.wer:.2f}%"),
        _bar([100 * count / max(totals.words, 1) / widest for count in counts], low / widest, high / widest),
        f"{low:.1f} to {high:.1f}",
        *(tag("span", number(count), cls=kind) for count, kind in zip(counts, _KINDS, strict=True)),
        number(totals.words),
        tag("span", f"{totals.lm_weight:g}, {number(totals.word_ins_penalty, 'g')}", source),
    ]


def _bar(shares: list[float], low: float, high: float) -> Element:
    """The three kinds of error end to end, and the interval under them."""
    parts = (
        tag("rect", x=f"{sum(shares[:n]):.1%}", width=f"{shares[n]:.1%}", height=12, cls=kind)
        for n, kind in enumerate(_KINDS)
    )
    return tag("svg", *parts, tag("line", x1=f"{low:.1%}", x2=f"{high:.1%}", y1=17, y2=17), cls="bar")


def _errors(name: Element, decode: Decode, *, is_open: bool) -> Element:
    lists = []
    for kind, title in _KINDS.items():
        mistakes = [mistake for mistake in decode.totals.commonest_errors if _kind(mistake) == kind]
        items = (tag("li", tag("b", number(mistake.count)), _words(mistake)) for mistake in mistakes)
        lists.append(tag("div", tag("h4", title, cls=kind), tag("ul", *items)) if mistakes else None)
    worst = [
        tag("h3", "Utterances with the most errors"),
        note("The reference is above, and what was heard below."),
    ]
    return tag(
        "details",
        tag("summary", "Errors of ", name),
        tag("h3", "Commonest errors"),
        tag("div", *lists, cls="mistakes"),
        *(worst if decode.worst else ()),
        *map(_alignment, decode.worst),
        open="" if is_open else None,
    )


def _kind(mistake: Mistake) -> str:
    return "I" if mistake.reference is None else "D" if mistake.hypothesis is None else "S"


def _words(mistake: Mistake) -> Element:
    arrow = " \N{RIGHTWARDS ARROW} " if _kind(mistake) == "S" else None
    return tag("span", tag("bdi", mistake.reference), arrow, tag("bdi", mistake.hypothesis))


def _alignment(utterance: Utterance) -> Element:
    columns = []
    for reference, hypothesis, kind in utterance.columns[:_MAX_WORDS]:
        above, below = "" if kind == "I" else reference, "" if kind == "D" else hypothesis
        columns.append(
            tag("span", tag("span", above), tag("span", below), cls=kind if kind in _KINDS else None)
        )
    cut = f"; the first {_MAX_WORDS} words" if len(utterance.columns) > _MAX_WORDS else ""
    heading = tag("small", tag("bdi", utterance.key), f", {utterance.errors:,} wrong{cut}")
    return tag("div", heading, tag("div", *columns, dir="auto"), cls="alignment")

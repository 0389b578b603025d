"""Elements of the page, and numbers as text. A string only ever becomes text, so none is escaped by hand."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Content = str | Element | None

MISSING = "\N{EN DASH}"


def tag(name: str, *children: Content, **attributes: object) -> Element:
    """`cls` is the attribute `class`, and `_` in a name stands for `-`. What is None is left out."""
    names = {"class" if key == "cls" else key.replace("_", "-"): value for key, value in attributes.items()}
    element = Element(name, {key: str(value) for key, value in names.items() if value is not None})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + (child or "")
        else:
            element.text = (element.text or "") + (child or "")
    return element


def table(heads: Sequence[str], rows: Iterable[Sequence[Content]], numeric: Sequence[int] = ()) -> Element:
    """`numeric` are the columns that are aligned to the right."""

    def row(cell: str, contents: Sequence[Content]) -> Element:
        cells = (tag(cell, item, cls="number" if n in numeric else None) for n, item in enumerate(contents))
        return tag("tr", *cells)

    body = tag("tbody", *(row("td", contents) for contents in rows))
    return tag("div", tag("table", tag("thead", row("th", heads)), body), cls="scroll")


def note(*children: Content) -> Element:
    return tag("p", *children, cls="note")


def number(value: float | None, form: str = ",.0f") -> str:
    return MISSING if value is None else f"{value + 0:{form}}".replace("-", "\N{MINUS SIGN}")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

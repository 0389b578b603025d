"""Phonetic context trees: Kaldi's `ContextDependency`, the `tree` file.

A tree maps a window of phones (0 beyond either end of the utterance) and a pdf-class to a pdf. Each inner
node looks at one key: a position in the window, or -1 for the pdf-class. The file lists nodes in preorder:

    ContextDependency WIDTH CENTRAL_POSITION ToPdf NODE EndContextDependency
    NODE = CE pdf  |  SE key [ values ] { YES NO }  |  TE key size ( NODE ... )  |  NULL
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chain.errors import DataError
from chain.io.stream import Reader, Writer, shown
from chain.lang.topology import MAX_PHONE

PDF_CLASS = -1
MAX_CONTEXT_WIDTH = 7
MAX_DEPTH = 300
MAX_PDFS = 1 << 24


@dataclass(frozen=True, eq=False)
class Split:
    """Go to `yes` if the key has one of `values`, which are sorted."""

    key: int
    values: tuple[int, ...]
    yes: Node
    no: Node

    @cached_property
    def mask(self) -> int:
        return bit_mask(self.values)


@dataclass(frozen=True, eq=False)
class Table:
    """Go to `children[value of the key]`."""

    key: int
    children: tuple[Node, ...]


Node = Split | Table | int | None  # a leaf is its pdf; None has no answer
Contexts = tuple[int, ...]  # for each position of the window, a bit mask of phones


@dataclass(frozen=True, eq=False)
class Tree:
    context_width: int
    central_position: int
    root: Node

    @cached_property
    def num_pdfs(self) -> int:
        return int(self.flat.answer.max()) + 1

    def pdfs(self, windows: np.ndarray, pdf_class: int | np.ndarray) -> np.ndarray:
        """int32 [n]: the pdf of each row of `windows` [n, context_width]. `pdf_class` is a scalar or [n]."""
        events = np.empty((len(windows), self.context_width + 1), np.int64)
        events[:, :PDF_CLASS] = windows
        events[:, PDF_CLASS] = pdf_class
        pdfs = self.flat.look_up(events)
        if (pdfs < 0).any():
            *window, missing_class = events[pdfs.argmin()].tolist()
            raise DataError(
                f"the tree has no pdf for phones {window} and pdf-class {missing_class}; "
                "use the tree, the model and the phones.txt of one system"
            )
        return pdfs

    def leaves(self, contexts: Contexts, pdf_class: int) -> Iterator[tuple[int, Contexts]]:
        """Each pdf that a window in `contexts` can reach, with the part of `contexts` that reaches it."""
        pending: list[tuple[Node, Contexts]] = [(self.root, (*contexts, 1 << pdf_class))]
        while pending:
            node, masks = pending.pop()
            if isinstance(node, int):
                yield node, masks[:PDF_CLASS]
            elif node is not None:
                for child, mask in _branches(node, masks[node.key]):
                    narrowed = list(masks)
                    narrowed[node.key] = mask
                    pending.append((child, tuple(narrowed)))

    @cached_property
    def flat(self) -> FlatTree:
        return FlatTree(self.root)

    @classmethod
    def read(cls, reader: Reader) -> Tree:
        reader.expect("ContextDependency")
        width, central_position = reader.int32(), reader.int32()
        if not 0 <= central_position < width <= MAX_CONTEXT_WIDTH:
            raise reader.error(
                f"context width {width} with central position {central_position} is not a valid "
                f"context of at most {MAX_CONTEXT_WIDTH} phones"
            )
        reader.expect("ToPdf")
        root = _read_node(reader, width, depth=0)
        reader.expect("EndContextDependency")
        return cls(width, central_position, root)

    def write(self, writer: Writer) -> None:
        writer.token("ContextDependency")
        writer.int32(self.context_width)
        writer.int32(self.central_position)
        writer.token("ToPdf")
        _write_node(writer, self.root)
        writer.token("EndContextDependency")


def bit_mask(values: Sequence[int]) -> int:
    return sum(1 << value for value in set(values))


def select(key: int, cases: Sequence[tuple[Sequence[int], Node]]) -> Node:
    """A balanced tree of splits that sends each set of values to its node. The last takes any others."""
    if len(cases) == 1:
        return cases[0][1]
    first, second = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    values = tuple(sorted(value for values, _ in first for value in values))
    return Split(key, values, select(key, first), select(key, second))


def _branches(node: Split | Table, mask: int) -> Iterator[tuple[Node, int]]:
    """The children that the values in `mask` lead to, each with its share of them."""
    if isinstance(node, Split):
        if yes := mask & node.mask:
            yield node.yes, yes
        if yes != mask:
            yield node.no, mask ^ yes
        return
    mask &= (1 << len(node.children)) - 1
    while mask:
        value = mask.bit_length() - 1
        mask ^= 1 << value
        yield node.children[value], 1 << value


class FlatTree:
    """The nodes as arrays, so that many events descend together, one level at a time.

    Node 0 is the root. Node i goes to `targets[j]` where `edges[j] == i << 32 | value`, and to `default[i]`
    for any other value.
    """

    def __init__(self, root: Node) -> None:
        nodes = [root]
        numbers = {root: 0}
        edges: list[int] = []
        targets: list[int] = []

        def number(node: Node) -> int:
            if node not in numbers:
                numbers[node] = len(nodes)
                nodes.append(node)
            return numbers[node]

        default = []
        for index, node in enumerate(nodes):  # grows as children are numbered
            if isinstance(node, Split):
                edges += [index << 32 | value for value in node.values]
                targets += [number(node.yes)] * len(node.values)
            elif isinstance(node, Table):
                edges += range(index << 32, index << 32 | len(node.children))
                targets += map(number, node.children)
            default.append(number(node.no if isinstance(node, Split) else None))
        self.edges = np.array([*edges, len(nodes) << 32], np.int64)  # the last keeps every search in range
        self.targets = np.array([*targets, 0], np.int64)
        self.default = np.array(default, np.int64)
        self.is_inner = np.array([isinstance(node, Split | Table) for node in nodes])
        self.key = np.array([node.key if isinstance(node, Split | Table) else 0 for node in nodes])
        self.answer = np.array([node if isinstance(node, int) else -1 for node in nodes], np.int32)

    def look_up(self, events: np.ndarray) -> np.ndarray:
        """The pdf of each row of `events` (window, then pdf-class), or -1."""
        at = np.zeros(len(events), np.int64)
        moving = np.flatnonzero(self.is_inner[at])
        while moving.size:
            node = at[moving]
            wanted = node << 32 | events[moving, self.key[node]]
            found = np.searchsorted(self.edges, wanted)
            at[moving] = child = np.where(
                self.edges[found] == wanted, self.targets[found], self.default[node]
            )
            moving = moving[self.is_inner[child]]
        return self.answer[at]


def _read_node(reader: Reader, width: int, depth: int) -> Node:
    kind = reader.token()
    if kind == "NULL":
        return None
    if kind == "CE":
        pdf = reader.int32()
        if not 0 <= pdf < MAX_PDFS:
            raise reader.error(f"the tree has a leaf with pdf {pdf}, outside 0 to {MAX_PDFS - 1}")
        return pdf
    if kind not in ("SE", "TE"):
        raise reader.error(f"expected a tree node (CE, SE, TE or NULL), found {shown(kind)}")
    if depth == MAX_DEPTH:
        raise reader.error(f"the tree is more than {MAX_DEPTH} levels deep")
    key = reader.int32()
    if not PDF_CLASS <= key < width:
        raise reader.error(f"the tree asks about position {key} of a context of width {width}")
    if kind == "TE":
        size = reader.uint32()
        reader.expect("(")
        children = [_read_node(reader, width, depth + 1) for _ in range(size)]
        reader.expect(")")
        return Table(key, tuple(children))
    values = sorted(set(reader.int_vector().tolist()))
    if values and not 0 <= values[0] <= values[-1] <= MAX_PHONE:
        raise reader.error(f"the tree asks about a phone outside 0 to {MAX_PHONE}")
    reader.expect("{")
    yes, no = _read_node(reader, width, depth + 1), _read_node(reader, width, depth + 1)
    reader.expect("}")
    return Split(key, tuple(values), yes, no)


def _write_node(writer: Writer, node: Node) -> None:
    if node is None:
        writer.token("NULL")
    elif isinstance(node, int):
        writer.token("CE")
        writer.int32(node)
    elif isinstance(node, Split):
        writer.token("SE")
        writer.int32(node.key)
        writer.int_vector(np.array(node.values, np.int32))
        _write_children(writer, "{", (node.yes, node.no), "}")
    else:
        writer.token("TE")
        writer.int32(node.key)
        writer.uint32(len(node.children))
        _write_children(writer, "(", node.children, ")")


def _write_children(writer: Writer, opening: str, children: Sequence[Node], closing: str) -> None:
    writer.token(opening)
    for child in children:
        _write_node(writer, child)
    writer.token(closing)
    writer.newline()

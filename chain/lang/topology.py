"""HMM topologies: Kaldi's `HmmTopology`, the `topo` file.

Each phone has an entry: a list of states, entered at state 0 and left at the last, which emits nothing.
A frame is emitted on each transition. A self-loop emits the pdf of its state's self-loop pdf-class, and
any other transition that of the forward pdf-class. In a conventional HMM the two classes are equal.

The text form lists each entry with its phones. The binary form holds the sorted phones, the entry of
each phone id (-1 for none), a -1 if any state has two classes, and then the entries.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.io.stream import Reader, Writer

MAX_PHONE = 65_535
NO_PDF = -1


class HmmState(NamedTuple):
    forward_pdf_class: int
    self_loop_pdf_class: int
    transitions: tuple[tuple[int, float], ...]  # (next state, probability)


Entry = tuple[HmmState, ...]


@dataclass(frozen=True)
class Topology:
    entries: tuple[Entry, ...]
    entry_index: dict[int, int]  # by phone

    @property
    def phones(self) -> list[int]:
        return sorted(self.entry_index)

    @property
    def is_hmm(self) -> bool:
        """Whether every state emits one pdf on all of its transitions."""
        return all(s.forward_pdf_class == s.self_loop_pdf_class for entry in self.entries for s in entry)

    def entry(self, phone: int) -> Entry:
        return self.entries[self.entry_index[phone]]

    def entry_of_phone(self) -> np.ndarray:
        """int32 [largest phone + 1]: each phone's index in `entries`, -1 where there is no such phone."""
        table = np.full(max(self.entry_index) + 1, -1, np.int32)
        table[list(self.entry_index)] = list(self.entry_index.values())
        return table

    @classmethod
    def read(cls, reader: Reader) -> Topology:
        reader.expect("<Topology>")
        entries, entry_index = _read_binary(reader) if reader.binary else _read_text(reader)
        reader.expect("</Topology>")
        if not entry_index or not all(0 < phone <= MAX_PHONE for phone in entry_index):
            raise reader.error(f"a topology needs phones, numbered from 1 to at most {MAX_PHONE}")
        if set(entry_index.values()) != set(range(len(entries))):
            raise reader.error("the topology has a phone without an entry, or an entry without a phone")
        for index, entry in enumerate(entries):
            if problem := _entry_problem(entry):
                raise reader.error(f"topology entry {index} {problem}")
        return cls(tuple(entries), entry_index)

    def write(self, writer: Writer) -> None:
        writer.token("<Topology>")
        writer.newline()
        if writer.binary:
            self._write_binary(writer)
        else:
            self._write_text(writer)
        writer.token("</Topology>")
        writer.newline()

    def _write_binary(self, writer: Writer) -> None:
        is_hmm = self.is_hmm
        writer.int_vector(np.array(self.phones, np.int32))
        writer.int_vector(self.entry_of_phone())
        if not is_hmm:
            writer.int32(-1)
        writer.int32(len(self.entries))
        for entry in self.entries:
            writer.int32(len(entry))
            for state in entry:
                writer.int32(state.forward_pdf_class)
                if not is_hmm:
                    writer.int32(state.self_loop_pdf_class)
                writer.int32(len(state.transitions))
                for next_state, probability in state.transitions:
                    writer.int32(next_state)
                    writer.float32(probability)

    def _write_text(self, writer: Writer) -> None:
        def line(token: str) -> None:
            writer.token(token)
            writer.newline()

        class_tokens = ["<PdfClass>"] if self.is_hmm else ["<ForwardPdfClass>", "<SelfLoopPdfClass>"]
        entry_of_phone = self.entry_of_phone()
        for index, entry in enumerate(self.entries):
            line("<TopologyEntry>")
            line("<ForPhones>")
            for phone in np.flatnonzero(entry_of_phone == index).tolist():
                writer.int32(phone)
            writer.newline()
            line("</ForPhones>")
            for number, state in enumerate(entry):
                writer.token("<State>")
                writer.int32(number)
                if state.forward_pdf_class != NO_PDF:
                    for token, pdf_class in zip(class_tokens, state[:2], strict=False):
                        writer.token(token)
                        writer.int32(pdf_class)
                for next_state, probability in state.transitions:
                    writer.token("<Transition>")
                    writer.int32(next_state)
                    writer.float32(probability)
                line("</State>")
            line("</TopologyEntry>")


def chain_topology(phones: Iterable[int]) -> Topology:
    """The topology of chain models: a phone emits pdf-class 0 once and pdf-class 1 on each further frame."""
    entry = (HmmState(0, 1, ((0, 0.5), (1, 0.5))), HmmState(NO_PDF, NO_PDF, ()))
    return Topology((entry,), dict.fromkeys(phones, 0))


def _read_binary(reader: Reader) -> tuple[list[Entry], dict[int, int]]:
    phones = reader.int_vector().tolist()
    entry_index = {phone: index for phone, index in enumerate(reader.int_vector().tolist()) if index != -1}
    if phones != list(entry_index):
        raise reader.error("the topology's list of phones disagrees with its table of entries")
    num_entries = reader.int32()
    is_hmm = num_entries != -1
    if not is_hmm:
        num_entries = reader.int32()

    def state() -> HmmState:
        forward = reader.int32()
        self_loop = forward if is_hmm else reader.int32()
        transitions = tuple((reader.int32(), reader.float32()) for _ in range(reader.int32()))
        return HmmState(forward, self_loop, transitions)

    return [tuple(state() for _ in range(reader.int32())) for _ in range(num_entries)], entry_index


def _read_text(reader: Reader) -> tuple[list[Entry], dict[int, int]]:
    entries: list[Entry] = []
    entry_index: dict[int, int] = {}
    while reader.peek_token() != "</Topology>":
        reader.expect("<TopologyEntry>", "<ForPhones>")
        while not reader.accept("</ForPhones>"):
            phone = reader.int32()
            if phone in entry_index:
                raise reader.error(f"phone {phone} is listed twice in the topology")
            entry_index[phone] = len(entries)
        states: list[HmmState] = []
        while not reader.accept("</TopologyEntry>"):
            states.append(_read_text_state(reader, len(states)))
        entries.append(tuple(states))
    return entries, entry_index


def _read_text_state(reader: Reader, number: int) -> HmmState:
    reader.expect("<State>")
    if reader.int32() != number:
        raise reader.error(f"expected state {number}: an entry's states are numbered in order from 0")
    forward = self_loop = NO_PDF
    if reader.accept("<PdfClass>"):
        forward = self_loop = reader.int32()
    elif reader.accept("<ForwardPdfClass>"):
        forward = reader.int32()
        reader.expect("<SelfLoopPdfClass>")
        self_loop = reader.int32()
    transitions = []
    while reader.accept("<Transition>"):
        transitions.append((reader.int32(), reader.float32()))
    reader.expect("</State>")
    return HmmState(forward, self_loop, tuple(transitions))


def _entry_problem(entry: Entry) -> str | None:
    if len(entry) < 2 or entry[-1] != (NO_PDF, NO_PDF, ()):
        return "must end in a state that has no pdf-class and no transitions, after at least one other"
    classes = {pdf_class for state in entry[:-1] for pdf_class in state[:2]}
    if classes != set(range(len(classes))):
        return "must give every state but the last a pdf-class, numbered without gaps from 0"
    for number, state in enumerate(entry[:-1]):
        targets = {target for target, _ in state.transitions}
        if len(targets) != len(state.transitions) or not all(0 <= target < len(entry) for target in targets):
            return f"has a repeated or unknown destination in state {number}"
        if not targets - {number}:
            return f"has no way out of state {number}"
        if not all(0 < probability <= 1 for _, probability in state.transitions):
            return f"has a probability outside (0, 1] in state {number}"
    return None

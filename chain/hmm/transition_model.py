"""Kaldi's `TransitionModel`: the numbering of HMM transitions that graphs, alignments and lattices use.

A tuple (phone, HMM state, forward pdf, self-loop pdf) exists for each combination that the tree allows.
Tuples are sorted, and their transitions, in the topology's order, take consecutive transition-ids from 1.

The file holds the topology, the tuples (as triples if the two pdfs are always equal) and the
log-probability of each transition-id. It opens every `.mdl` file, GMM or neural.
"""

from __future__ import annotations

import zlib

import numpy as np

from chain.errors import DataError
from chain.hmm.tree import MAX_PDFS, Tree, bit_mask
from chain.io.stream import Reader, Writer, shown
from chain.lang.topology import Topology

_SIZED_INT = np.dtype([("size", "i1"), ("value", "<i4")])


class TransitionModel:
    """Arrays indexed by transition-id have an unused entry 0, whose pdf is -1 and whose phone is 0.

    tuples: int32 [n, 4]. first_ids: [n + 1], each tuple's first transition-id.
    By transition-id: tuple_index, phone, hmm_state, next_state, pdf, is_self_loop, log_probs, and is_final,
    which marks transitions that leave the phone.
    """

    def __init__(self, topology: Topology, tuples: np.ndarray, log_probs: np.ndarray | None = None) -> None:
        """Without `log_probs`, transitions have the topology's probabilities."""
        self.topology = topology
        self.tuples = tuples
        self.num_pdfs = int(tuples[:, 2:].max()) + 1
        flat = _FlatTopology(topology)
        state = flat.states(tuples)
        sizes = np.diff(flat.first_transition)[state]
        self.first_ids = np.append(1, 1 + np.cumsum(sizes)).astype(np.int32)
        self.num_transition_ids = int(self.first_ids[-1]) - 1

        row = np.repeat(np.arange(len(tuples), dtype=np.int32), sizes)
        transition = (flat.first_transition[state] - self.first_ids[:-1])[row] + np.arange(1, len(row) + 1)
        phone, hmm_state, forward_pdf, self_loop_pdf = tuples[row].T
        next_state = flat.next_state[transition]
        is_self_loop = next_state == hmm_state
        self.tuple_index = np.insert(row, 0, -1)
        self.phone = np.insert(phone, 0, 0)
        self.hmm_state = np.insert(hmm_state, 0, -1)
        self.next_state = np.insert(next_state, 0, -1)
        self.pdf = np.insert(np.where(is_self_loop, self_loop_pdf, forward_pdf), 0, -1)
        self.is_self_loop = np.insert(is_self_loop, 0, False)
        self.is_final = np.insert(flat.is_final[transition], 0, False)
        self.log_probs = np.insert(flat.log_prob[transition], 0, 0) if log_probs is None else log_probs

    @classmethod
    def from_tree(cls, tree: Tree, topology: Topology) -> TransitionModel:
        tuples: set[tuple[int, int, int, int]] = set()
        contexts = [bit_mask([0, *topology.phones])] * tree.context_width
        for phone in topology.phones:
            contexts[tree.central_position] = 1 << phone
            for number, state in enumerate(topology.entry(phone)[:-1]):
                found = {
                    (phone, number, forward_pdf, self_loop_pdf)
                    for forward_pdf, reaching in tree.leaves(tuple(contexts), state.forward_pdf_class)
                    for self_loop_pdf, _ in tree.leaves(reaching, state.self_loop_pdf_class)
                }
                if not found:
                    raise DataError(f"the tree has no pdf for state {number} of the topology's phone {phone}")
                tuples |= found
        return cls(topology, np.array(sorted(tuples), np.int32))

    @property
    def checksum(self) -> str:
        """Of what the transition-ids mean. Models that can share a decoding graph have the same."""
        return f"{zlib.crc32(np.stack([self.phone, self.pdf]).astype('<i4').tobytes()):08x}"

    def checked_phones(self, phones: np.ndarray) -> np.ndarray:
        """`phones`, once it is known that the model has all of them."""
        unknown = np.setdiff1d(phones, self.topology.phones)
        if unknown.size:
            raise DataError(f"the model has no phone {unknown[0]}; use the phones.txt it was trained with")
        return phones

    def tuple_indexes(self, tree: Tree, windows: np.ndarray, hmm_state: int = 0) -> np.ndarray:
        """[n]: the row of `tuples` for one HMM state of each window of phones [n, context width]."""
        phones = self.checked_phones(windows[:, tree.central_position])
        distinct, inverse = np.unique(phones, return_inverse=True)
        states = [self.topology.entry(phone)[hmm_state][:2] for phone in distinct.tolist()]
        classes = np.array(states, np.int32).reshape(-1, 2)[inverse]
        wanted = np.column_stack(
            [phones, np.full_like(phones, hmm_state), *(tree.pdfs(windows, column) for column in classes.T)]
        )
        rows = np.searchsorted(_sort_keys(self.tuples), _sort_keys(wanted)).clip(max=len(self.tuples) - 1)
        if not np.array_equal(self.tuples[rows], wanted):
            raise DataError("the tree and the transition model do not match; take both from one system")
        return rows

    def phone_segments(self, alignment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The phones of an alignment [frames] of transition-ids, and their durations in frames.

        The alignment is in Kaldi's default order, where a state's self-loops follow its forward transition.
        """
        forward = np.flatnonzero(~self.is_self_loop[alignment])
        starts = forward[np.append(True, self.is_final[alignment[forward]])[:-1]]
        return self.phone[alignment[starts]], np.diff(starts, append=len(alignment)).astype(np.int32)

    @classmethod
    def read(cls, reader: Reader) -> TransitionModel:
        reader.expect("<TransitionModel>")
        topology = Topology.read(reader)
        tuples = _read_tuples(reader)
        reader.expect("<LogProbs>")
        log_probs = reader.vector()
        reader.expect("</LogProbs>", "</TransitionModel>")
        if problem := _problem(topology, tuples, log_probs):
            raise reader.error(f"the transition model {problem}")
        return cls(topology, tuples, log_probs)

    def write(self, writer: Writer) -> None:
        name, tuples = ("Triples", self.tuples[:, :3]) if self.topology.is_hmm else ("Tuples", self.tuples)
        writer.token("<TransitionModel>")
        writer.newline()
        self.topology.write(writer)
        writer.token(f"<{name}>")
        writer.int32(len(tuples))
        writer.newline()
        if writer.binary:
            records = np.empty(tuples.shape, _SIZED_INT)
            records["size"], records["value"] = 4, tuples
            writer.raw(records.tobytes())
        else:
            writer.text("".join(" ".join(map(str, row)) + " \n" for row in tuples.tolist()))
        for token in (f"</{name}>", "<LogProbs>"):
            writer.token(token)
            writer.newline()
        writer.vector(self.log_probs)
        for token in ("</LogProbs>", "</TransitionModel>"):
            writer.token(token)
            writer.newline()


class _FlatTopology:
    """The states of all entries end to end, and the transitions of all states likewise."""

    def __init__(self, topology: Topology) -> None:
        states = [(state, len(entry) - 1) for entry in topology.entries for state in entry]
        transitions = [(*transition, last) for state, last in states for transition in state.transitions]
        next_state, probability, last_state = np.array(transitions).T
        self.entry_of_phone = topology.entry_of_phone()
        self.first_state = np.cumsum([0, *map(len, topology.entries)])
        self.first_transition = np.cumsum([0, *(len(state.transitions) for state, _ in states)])
        self.next_state = next_state.astype(np.int32)
        self.is_final = next_state == last_state
        self.log_prob = np.log(probability).astype(np.float32)

    def states(self, tuples: np.ndarray) -> np.ndarray:
        return self.first_state[self.entry_of_phone[tuples[:, 0]]] + tuples[:, 1]


def _sort_keys(tuples: np.ndarray) -> np.ndarray:
    """Byte strings that compare as the rows of non-negative integers [n, 4] do."""
    return np.ascontiguousarray(tuples, ">i4").view("S16").ravel()


def _read_tuples(reader: Reader) -> np.ndarray:
    token = reader.token()
    if token not in ("<Tuples>", "<Triples>"):
        raise reader.error(f"expected <Tuples> or <Triples>, found {shown(token)}")
    width = 4 if token == "<Tuples>" else 3
    size = reader.int32()
    if size <= 0:
        raise reader.error(f"the transition model claims {size} states")
    if reader.binary:
        records = np.frombuffer(reader.raw(size * width * _SIZED_INT.itemsize), _SIZED_INT)
        if (records["size"] != 4).any():
            raise reader.error("the transition model's states are not 32-bit integers")
        values = records["value"]
        reader.expect("</" + token[1:])
    else:
        text, _ = reader.until(b"<")
        reader.expect("/" + token[1:])
        values = reader.numbers(text.split(), np.int32)
        if len(values) != size * width:
            raise reader.error(f"the transition model's {size} states have {len(values)} numbers in all")
    return np.ascontiguousarray(values.reshape(size, width)[:, [0, 1, 2, width - 1]], np.int32)


def _problem(topology: Topology, tuples: np.ndarray, log_probs: np.ndarray) -> str | None:
    if not np.isin(tuples[:, 0], topology.phones).all():
        return "has a phone that its topology lacks"
    flat = _FlatTopology(topology)
    num_emitting = np.diff(flat.first_state)[flat.entry_of_phone[tuples[:, 0]]] - 1
    if tuples.min() < 0 or (tuples[:, 1] >= num_emitting).any() or tuples.max() >= MAX_PDFS:
        return "has an HMM state or a pdf that is out of range"
    keys = _sort_keys(tuples)
    if (keys[1:] <= keys[:-1]).any():
        return "lists its states out of order"
    num_ids = np.diff(flat.first_transition)[flat.states(tuples)].sum()
    if len(log_probs) != num_ids + 1:
        return f"has {num_ids} transitions but {len(log_probs) - 1} probabilities"
    if not (np.isfinite(log_probs) & (log_probs <= 0)).all():
        return "has a probability outside (0, 1]"
    return None

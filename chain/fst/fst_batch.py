"""Many small FSTs in one set of flat arrays, so that a minibatch costs no Python object per sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chain.errors import FormatError
from chain.io.fst import ARC, Fst, offsets_of, split_compact
from chain.io.stream import Reader


@dataclass(frozen=True, eq=False)
class FstBatch(Sequence[Fst]):
    """FST n has the states from `state_offsets[n]` up to `state_offsets[n + 1]`, and starts at the first.

    state_offsets: int64 [N + 1]. offsets: int64 [S + 1], the arcs of each state of the batch.
    arcs: `ARC` [A], whose next states count from the start of their own FST. final: float32 [S].
    """

    state_offsets: np.ndarray
    offsets: np.ndarray
    arcs: np.ndarray
    final: np.ndarray

    def __len__(self) -> int:
        return len(self.state_offsets) - 1

    def __getitem__(self, index: int) -> Fst:  # type: ignore[override]
        number = range(len(self))[index]
        begin, end = self.state_offsets[number : number + 2]
        offsets = self.offsets[begin : end + 1]
        arcs = self.arcs[offsets[0] : offsets[-1]]
        return Fst(0 if end > begin else -1, offsets - offsets[0], arcs, self.final[begin:end])

    @property
    def sources(self) -> np.ndarray:
        """[A]: the state of the batch that each arc leaves."""
        return np.repeat(np.arange(len(self.final)), np.diff(self.offsets))

    @property
    def targets(self) -> np.ndarray:
        """[A]: the state of the batch that each arc enters."""
        return self.arcs["nextstate"] + self.for_arcs(self.state_offsets[:-1])

    def for_arcs(self, values: np.ndarray) -> np.ndarray:
        """One value for each FST [N], repeated for each of its arcs [A]."""
        return np.repeat(values, np.diff(self.offsets[self.state_offsets]))

    @classmethod
    def from_fsts(cls, fsts: Sequence[Fst]) -> FstBatch:
        if isinstance(fsts, FstBatch):
            return fsts
        fsts = [start_at_zero(fst) for fst in fsts]
        state_offsets = offsets_of([fst.num_states for fst in fsts])
        ends = np.concatenate([[0], *(fst.offsets[1:] for fst in fsts)])
        ends[1:] += np.repeat(offsets_of([fst.num_arcs for fst in fsts])[:-1], np.diff(state_offsets))
        arcs = np.frombuffer(bytearray().join(fst.arcs.tobytes() for fst in fsts), ARC)
        final = np.concatenate([np.empty(0, np.float32), *(fst.final for fst in fsts)])
        return cls(state_offsets, ends, arcs, final)

    @classmethod
    def from_compact(cls, files: Sequence[bytes], name: str) -> FstBatch:
        """Parse the results of `read_compact_bytes` all at once. `name` stands for them in errors."""
        parts = [*map(split_compact, files)]
        if any(start != 0 or size == 0 for start, size, _ in parts):
            return cls.from_fsts([Fst.read(Reader.from_bytes(file, name)) for file in files])
        bodies = [(body, 4 * size + 4) for _, size, body in parts]
        firsts = np.frombuffer(b"".join([body[:split] for body, split in bodies]), "<u4").astype(np.int64)
        elements = np.frombuffer(b"".join([body[split:] for body, split in bodies]), "<i4").reshape(-1, 3)

        sizes = np.array([size for _, size, _ in parts])
        state_offsets = offsets_of(sizes)
        list_starts = state_offsets[:-1] + np.arange(len(files))  # each FST has one more offset than states
        counts = np.delete(np.diff(firsts), list_starts[1:] - 1)
        if firsts[list_starts].any() or counts.min() < 0:
            raise FormatError(f"{name}: the states of an FST are out of order; the file is damaged")
        firsts, is_arc = offsets_of(counts), elements[:, 0] != -1
        marks = np.flatnonzero(~is_arc)
        final = np.full(len(counts), np.inf, np.float32)
        final[np.searchsorted(firsts, marks, "right") - 1] = elements[marks, 1].view(np.float32)
        words = np.empty((len(elements) - len(marks), 4), np.int32)
        words[:, 1:] = elements.compress(is_arc, axis=0)
        words[:, 0] = words[:, 1]
        batch = cls(state_offsets, firsts - np.searchsorted(marks, firsts), words.ravel().view(ARC), final)

        if (batch.arcs["nextstate"].view(np.uint32) >= batch.for_arcs(sizes)).any():
            raise FormatError(f"{name}: an arc leads outside its FST; the file is damaged")
        if not ((batch.arcs["weight"] > -np.inf).all() and (final > -np.inf).all()):
            raise FormatError(f"{name}: an FST has a cost that is NaN or minus infinity; create it again")
        return batch


def start_at_zero(fst: Fst) -> Fst:
    """`fst` with the numbers of its start state and state 0 exchanged."""
    if fst.start <= 0:
        return fst
    number, arcs = np.arange(fst.num_states), fst.arcs
    number[[0, fst.start]] = fst.start, 0
    source, nextstate = number[fst.sources], number[arcs["nextstate"]]
    return Fst.from_arcs(source, nextstate, arcs["ilabel"], arcs["olabel"], arcs["weight"], fst.final[number])


def ranges(begins: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """For each i in turn, `counts[i]` integers from `begins[i]` on, `step` apart."""
    ends = counts.cumsum()
    total = int(ends[-1]) if len(ends) else 0
    return (begins - step * (ends - counts)).repeat(counts) + np.arange(0, step * total, step)

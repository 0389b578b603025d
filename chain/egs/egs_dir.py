"""Minibatches from a folder of examples that Kaldi's `get_egs.sh` or `get_egs_e2e.sh` wrote.

The archives are read through once, which finds any damage before training starts and leaves 12 bytes of index
for each example. An epoch is then a plan over that index, so it can start anywhere at no cost:

- The archives come in a random order, and so do the examples of each; reading stays within a file or two.
- Each archive has a frame shift that moves on by one in every epoch, as in Kaldi's scripts.
- Examples of one shape and shift fill minibatches in that order. The last of each kind may be smaller, so
that
  every example is used.
"""

import itertools
import logging
import re
from array import array
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from zlib import crc32

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.egs.example import IVECTOR, ChainExample
from chain.egs.merging import merge_inputs, merge_outputs, require_single_sequence
from chain.egs.minibatch import to_minibatch
from chain.egs.packed import PackedExample, packed_example_holder
from chain.errors import DataError, FormatError
from chain.io.background import ordered_map
from chain.io.table import ArchiveFile
from chain.io.text import read_lines
from chain.supervision.supervision import merge_supervision

logger = logging.getLogger(__name__)

_WORKERS = 3  # most of merging is decompression, which leaves the interpreter free


@dataclass(frozen=True)
class _Archive:
    """offsets: int64 [examples], where each key starts. kinds: int32 [examples], which shape each has."""

    path: Path
    offsets: np.ndarray
    kinds: np.ndarray
    checksum: int


class EgsDir:
    """The context is what a network may use, the frame for shifts included. `num_frames` counts outputs."""

    def __init__(self, path: Path, archives: Iterable[Path]) -> None:
        self.path = path
        self._kinds: dict[Hashable, int] = {}
        self._samples: list[ChainExample] = []  # one of each kind
        self._archives = [self._index(archive) for archive in archives]
        counts = sum(np.bincount(archive.kinds, minlength=len(self._samples)) for archive in self._archives)
        frames = [sample.supervision.frames_per_sequence for sample in self._samples]
        self.num_examples, self.num_frames = int(np.sum(counts)), int(np.dot(counts, frames))
        self.feature_dim, self.ivector_dim, self.num_pdfs, self.frame_subsampling_factor = _sizes(
            self._samples[0]
        )
        self.left_context, self.right_context = map(min, zip(*map(_context, self._samples), strict=True))
        for name in ("feat_dim", "ivector_dim", "num_pdfs"):
            found = self.feature_dim if name == "feat_dim" else getattr(self, name)
            if (stated := _read_info(path, name)) not in (None, found):
                raise DataError(
                    f"{path}/info/{name} says {stated}, but the examples have {found}; create them again"
                )
        self._validation = [self._index(file) for file in [path / "valid_diagnostic.cegs"] if file.exists()]

    @classmethod
    def read(cls, path: Path) -> "EgsDir":
        count = _read_info(path, "num_archives")
        if not count:
            raise DataError(
                f"{path}: has no info/num_archives; give the egs folder that Kaldi's get_egs.sh wrote"
            )
        logger.info("Indexing the %d archives of %s", count, path)
        return cls(path, (path / f"cegs.{number}.ark" for number in range(1, count + 1)))

    def fingerprint(self) -> str:
        """Changes if the training examples do."""
        return " ".join(f"{len(archive.offsets)}:{archive.checksum:08x}" for archive in self._archives)

    def num_minibatches(self, minibatch_size: int) -> int:
        """In every epoch."""
        counts = np.zeros((self.frame_subsampling_factor, len(self._samples)), np.int64)
        for number, archive in enumerate(self._archives):
            counts[number % len(counts)] += np.bincount(archive.kinds, minlength=len(self._samples))
        return int(np.ceil(counts / minibatch_size).sum())

    def minibatches(
        self, epoch: int, minibatch_size: int, seed: int, start: int = 0, stride: int = 1
    ) -> Iterator[Minibatch]:
        """Every training example once; or one in every `stride` of those minibatches, from `start` on."""
        rng, factor = np.random.default_rng([seed % 2**32, epoch]), self.frame_subsampling_factor
        visits = (
            (
                self._archives[number],
                rng.permutation(len(self._archives[number].offsets)),
                (number + epoch) % factor,
            )
            for number in rng.permutation(len(self._archives)).tolist()
        )
        return _load(itertools.islice(_plan(visits, minibatch_size), start, None, stride))

    def validation(self, minibatch_size: int) -> Iterator[Minibatch]:
        """The examples of `valid_diagnostic.cegs`, if there is one."""
        visits = [(archive, np.arange(len(archive.offsets)), 0) for archive in self._validation]
        return _load(_plan(visits, minibatch_size))

    def _index(self, path: Path) -> _Archive:
        offsets, kinds, checksum = array("q"), array("i"), 0
        with closing(ArchiveFile(path, packed_example_holder())) as file:
            for offset, key, example in file.scan():
                if (kind := self._kinds.get(example.form.structure)) is None:
                    kind = self._add_kind(f"{key} of {path}", example)
                offsets.append(offset)
                kinds.append(kind)
                checksum = crc32(example.data, checksum)
        if not offsets:
            raise DataError(f"{path}: holds no examples; create the folder again")
        return _Archive(path, np.asarray(offsets), np.asarray(kinds), checksum)

    def _add_kind(self, name: str, packed: PackedExample) -> int:
        example = packed.unpack(name)
        require_single_sequence(name, example)
        if "input" not in to_minibatch(example, name).inputs:
            raise DataError(f"example {name} has no input named 'input'")
        if self._samples and _sizes(example) != _sizes(self._samples[0]):
            raise DataError(
                f"example {name} has {_sizes(example)} features, i-vector values, pdfs and inputs to an "
                f"output, but earlier ones have {_sizes(self._samples[0])}; do not mix examples"
            )
        self._samples.append(example)
        return self._kinds.setdefault(packed.form.structure, len(self._kinds))


def _read_info(path: Path, name: str) -> int | None:
    if not (file := path / "info" / name).exists():
        return None
    text = " ".join(field for _, fields in read_lines(file) for field in fields)
    if not re.fullmatch("[0-9]{1,9}", text):
        raise FormatError(f"{file}: expected one whole number, found {text[:40]!r}")
    return int(text)


def _sizes(example: ChainExample) -> tuple[int, int, int, int]:
    dims = {part.name: part.features.shape[1] for part in example.inputs}
    return (
        dims["input"],
        dims.get(IVECTOR, 0),
        example.supervision.label_dim,
        example.outputs[0].indexes.times.step,
    )


def _context(example: ChainExample) -> tuple[int, int]:
    """The input frames before the first output frame and after the last."""
    inputs = next(part.indexes.times for part in example.inputs if part.name == "input")
    outputs = example.outputs[0].indexes.times
    return outputs[0] - inputs[0], inputs[-1] - outputs[-1]


# A minibatch's frame shift, and the file and offset of each of its examples.
_Members = tuple[int, list[tuple[Path, int]]]


def _plan(visits: Iterable[tuple[_Archive, np.ndarray, int]], minibatch_size: int) -> Iterator[_Members]:
    """visits: each archive, the order of its examples and its shift."""
    waiting: dict[tuple[int, int], list[tuple[Path, int]]] = {}
    for archive, order, shift in visits:
        for offset, kind in zip(archive.offsets[order].tolist(), archive.kinds[order].tolist(), strict=True):
            places = waiting.setdefault((shift, kind), [])
            places.append((archive.path, offset))
            if len(places) == minibatch_size:
                yield shift, waiting.pop((shift, kind))
    for (shift, _), places in waiting.items():
        yield shift, places


def _load(plan: Iterable[_Members]) -> Iterator[Minibatch]:
    holder = packed_example_holder()

    def load(members: _Members) -> Minibatch:
        shift, places = members
        keys, examples = [], []
        for path, group in itertools.groupby(places, key=lambda place: place[0]):
            with closing(ArchiveFile(path, holder)) as file:
                for _, offset in group:
                    key, packed = file.entry_at(offset)
                    keys.append(key)
                    examples.append(packed.unpack(f"{path}: key {key}"))
        outputs = [example.outputs[0] for example in examples]
        # A constrained graph also serves as a per-sequence one, and those merge at no cost.
        graphs = [replace(part.supervision, is_end_to_end=True) for part in outputs]
        output = merge_outputs(outputs, merge_supervision(graphs))
        return to_minibatch(ChainExample(merge_inputs(examples), (output,)).shifted(shift), keys)

    return ordered_map(load, plan, _WORKERS, 2 * _WORKERS)

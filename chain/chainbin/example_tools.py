"""Copying, shuffling, merging and sampling streams of examples, as Kaldi's programs do."""

import dataclasses
import logging
import os
import random
import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import BinaryIO
from urllib.parse import parse_qs

import numpy as np

from chain.egs.example import ChainExample, ExampleInput, ExampleOutput
from chain.egs.indexes import Indexes
from chain.egs.merging import MinibatchRules, group_examples, merge_packed, require_single_sequence
from chain.egs.packed import PackedExample, packed_example_holder, read_packed_examples
from chain.errors import DataError
from chain.io.background import prefetch
from chain.io.files import copy_file
from chain.io.forked import ForkedPool
from chain.io.holders import FLOAT, TOKEN
from chain.io.stream import Reader, Writer
from chain.io.table import Holder, RandomAccessTable, TableWriter
from chain.options import option

logger = logging.getLogger(__name__)

Entry = tuple[str, PackedExample]

_MAX_SHIFT = 1 << 20
_MAX_MERGERS = 8  # about what one process can keep supplied


class NoExamplesError(DataError):
    """There is nothing to write. Kaldi's programs exit with 1 then."""


@dataclass(frozen=True)
class CopyOptions:
    random: bool = option(False, "Choose each example's output at random instead of in turn")
    keep_proportion: float = option(1.0, "Mean number of copies of each example", minimum=0, maximum=1e6)
    srand: int = option(0, "Seed for --random and --keep-proportion")
    frame_shift: int = option(
        0,
        "Add this to the times of every input but the i-vector; outputs move by the nearest multiple of the "
        "frame subsampling factor",
        minimum=-_MAX_SHIFT,
        maximum=_MAX_SHIFT,
    )
    left_context: int = option(-1, "Keep at most this many frames before the first output", minimum=-1)
    right_context: int = option(-1, "Keep at most this many frames after the last output", minimum=-1)
    weights: str = option("", "Table of a factor for each example's supervision weight")
    outputs: str = option("", "Table of a new name, such as output-0, for each example's output")


@dataclass(frozen=True)
class ShuffleOptions:
    srand: int = option(0, "Seed for the order")
    buffer_size: int = option(
        0, "Hold at most this many examples; 0 holds all, for a full shuffle", minimum=0
    )


@dataclass(frozen=True)
class MergeOptions:
    minibatch_size: str = option(
        "64",
        "Allowed sizes, such as 128, 128,64 or 1:64; the smaller ones serve once the input has ended. "
        "150=32,16/300=16,8 chooses by the nearest number of input frames",
    )
    compress: bool = option(False, "Compress the merged features, with loss")
    multilingual_eg: bool = option(
        False, "Name the output after ?lang=NAME in each key, and keep that in the new keys"
    )


@dataclass(frozen=True)
class SubsetOptions:
    n: int = option(1000, "Number of examples to keep", minimum=0)
    srand: int = option(0, "Seed for the choice and the order")
    randomize_order: bool = option(True, "Shuffle the chosen examples")


def copy_examples(rspecifier: str, wspecifiers: Sequence[str], opts: CopyOptions) -> None:
    rng, read, written = random.Random(opts.srand), 0, 0
    whole, fraction = divmod(opts.keep_proportion, 1)
    with ExitStack() as tables:
        writers = [tables.enter_context(TableWriter(name, packed_example_holder())) for name in wspecifiers]
        with _Editor(opts) as editor:
            for key, example in _read_some(rspecifier):
                read += 1
                if (edited := editor.edit(key, example)) is None:
                    continue
                for _ in range(int(whole) + (rng.random() < fraction)):
                    index = rng.randrange(len(writers)) if opts.random else written % len(writers)
                    writers[index].write(key, edited)
                    written += 1
        logger.info("Read %d neural-network training examples, wrote %d", read, written)
        if not written:
            raise NoExamplesError(f"no examples are left of the {read} in {rspecifier}")


def shuffle_examples(rspecifier: str, wspecifier: str, opts: ShuffleOptions) -> None:
    count = 0
    with TableWriter(wspecifier, packed_example_holder()) as writer:
        for key, example in _shuffled(_read_some(rspecifier), opts):
            writer.write(key, example)
            count += 1
    how = "using a buffer (partial randomization)" if opts.buffer_size else ""
    logger.info("Shuffled order of %d neural-network training examples %s", count, how)


def merge_example_table(rspecifier: str, wspecifier: str, opts: MergeOptions) -> None:
    """This process sorts examples into minibatches. Given enough cores, others merge them."""
    rules, entries, count = MinibatchRules.parse(opts.minibatch_size), _read_some(rspecifier), 0
    if opts.multilingual_eg:
        entries = ((key, _with_language(key, example)) for key, example in entries)
    # Once it has freed a block this large, glibc reuses a minibatch's buffers instead of mapping new pages.
    np.empty(30 << 20, np.uint8)
    with _Merger(rspecifier, opts) as merger, TableWriter(wspecifier, _MERGED) as writer:
        for members, merged in merger.map(group_examples(entries, rules)):
            key = f"merged-{count}-{len(members)}"
            if opts.multilingual_eg:
                key += f"?lang={members[0][1].form.example.outputs[0].name.partition('-')[2]}"
            writer.write(key, merged)
            count += 1
        if not count:
            raise NoExamplesError(
                f"no examples fill a minibatch of {opts.minibatch_size}; allow less, as in 1:64"
            )


def subset_examples(rspecifier: str, wspecifier: str, opts: SubsetOptions) -> None:
    rng, read = random.Random(opts.srand), 0
    chosen: list[Entry] = []
    with TableWriter(wspecifier, packed_example_holder()) as writer:
        for read, entry in enumerate(_read_some(rspecifier), 1):  # reservoir sampling
            if read <= opts.n:
                chosen.append(entry)
            elif (slot := rng.randrange(read)) < opts.n:
                chosen[slot] = entry
        if opts.randomize_order:
            rng.shuffle(chosen)
        for key, example in chosen:
            writer.write(key, example)
    logger.info("Selected a subset of %d out of %d nnet3+chain training examples", len(chosen), read)


def _num_mergers() -> int:
    """None on a small machine, where passing minibatches between processes would only add work."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return min(cores - 2, _MAX_MERGERS) if cores >= 4 else 0


class _Merger(ExitStack):
    """Merges minibatches in this process, or sends them as archives to others and gets files back."""

    def __init__(self, source: str, opts: MergeOptions) -> None:
        super().__init__()
        self._source, self._compress, self._holder = source, opts.compress, packed_example_holder()
        workers = _num_mergers()
        self._pool = self.enter_context(ForkedPool(self._serve, workers)) if workers else None

    def map(
        self, minibatches: Iterable[list[Entry]]
    ) -> Iterator[tuple[list[Entry], ChainExample | BinaryIO]]:
        if self._pool is None:
            yield from ((members, self._merge(members)) for members in minibatches)
            return
        sent: deque[list[Entry]] = deque()

        def archive(members: list[Entry]) -> bytes:
            sent.append(members)
            return b"".join([part for key, example in members for part in (f"{key} ".encode(), example.data)])

        # One thread reads while this one writes, and after each write would wait 5 ms for its turn.
        self.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(2e-4)
        jobs = self.enter_context(closing(prefetch(map(archive, minibatches))))
        yield from ((sent.popleft(), file) for file in self._pool.map(jobs))

    def _merge(self, members: list[Entry]) -> ChainExample:
        source = f"{self._source}: key {members[0][0]}" + " or an example merged with it" * (len(members) > 1)
        return merge_packed([example for _, example in members], source, self._compress)

    def _serve(self, archive: bytes, result: BinaryIO) -> None:
        reader, members = Reader.from_bytes(archive, self._source), []
        while key := reader.key():
            reader.binary = True
            members.append((key, self._holder.read(reader)))
        self._merge(members).write(Writer(result))


def _write_merged(merged: ChainExample | BinaryIO, writer: Writer) -> None:
    if isinstance(merged, ChainExample):
        merged.write(writer)
    elif writer.binary:
        copy_file(merged, writer.file)
    else:
        ChainExample.read(Reader(merged, "a merged example")).write(writer)


_MERGED: Holder[ChainExample | BinaryIO] = Holder(ChainExample.read, _write_merged)


def _read_some(rspecifier: str) -> Iterator[Entry]:
    entries = read_packed_examples(rspecifier)
    if (first := next(entries, None)) is None:
        raise NoExamplesError(f"there are no examples in {rspecifier}")
    yield first
    yield from entries


def _shuffled(entries: Iterable[Entry], opts: ShuffleOptions) -> Iterator[Entry]:
    """Each example takes a random slot and pushes out the one that was there, so output starts early."""
    rng = random.Random(opts.srand)
    slots: dict[int, Entry] = {}
    for count, entry in enumerate(entries):
        slot = rng.randrange(opts.buffer_size) if opts.buffer_size else count
        if slot in slots:
            yield slots[slot]
        slots[slot] = entry
    rest = list(slots.values())
    rng.shuffle(rest)
    yield from rest


def _with_language(key: str, packed: PackedExample) -> PackedExample:
    if not (languages := parse_qs(key.rpartition("?")[2]).get("lang")):
        raise DataError(
            f"example {key} names no language, but --multilingual-eg needs keys such as utt?lang=en"
        )
    inputs, (first, *others) = packed.unpack(key)
    return PackedExample.pack(ChainExample(inputs, (first._replace(name=f"output-{languages[0]}"), *others)))


class _Editor(ExitStack):
    """The changes that `CopyOptions` ask for in each example."""

    def __init__(self, opts: CopyOptions) -> None:
        super().__init__()
        self._opts, self._skipped, self._warned = opts, 0, False
        self._weights = self.enter_context(RandomAccessTable(opts.weights, FLOAT)) if opts.weights else None
        self._names = self.enter_context(RandomAccessTable(opts.outputs, TOKEN)) if opts.outputs else None
        self.callback(self._report)

    def edit(self, key: str, packed: PackedExample) -> PackedExample | None:
        """None if the table of weights or names lacks the key."""
        if self._weights is not None or self._names is not None:
            weight = 1.0 if self._weights is None else self._weights.get(key)
            name = "output" if self._names is None else self._names.get(key)
            if weight is None or name is None:
                logger.warning(
                    "No %s for example key %s", "weight" if weight is None else "new output-name", key
                )
                self._skipped += 1
                return None
            packed = PackedExample.pack(_reweighted_and_renamed(key, packed.unpack(key), weight, name))
        if self._opts.frame_shift:
            packed = packed.shifted(self._opts.frame_shift)
        if max(self._opts.left_context, self._opts.right_context) >= 0:
            require_single_sequence(key, example := packed.unpack(key))
            times = _main_output(key, example).indexes.times
            inputs = [
                self._trimmed(key, part, times) if part.name == "input" else part for part in example.inputs
            ]
            packed = PackedExample.pack(example._replace(inputs=tuple(inputs)))
        return packed

    def _trimmed(self, key: str, part: ExampleInput, output_times: range) -> ExampleInput:
        left, right, times = self._opts.left_context, self._opts.right_context, part.indexes.times
        first = output_times[0] - left if left >= 0 else times[0]
        last = output_times[-1] + right if right >= 0 else times[-1]
        if (first < times[0] or last > times[-1]) and not self._warned:
            found = output_times[0] - times[0], times[-1] - output_times[-1]
            logger.warning(
                "Example %s has less context than asked for: %d left, %d right (said once)", key, *found
            )
            self._warned = True
        rows = slice(bisect_left(times, first), bisect_right(times, last))
        if not times[rows]:
            raise DataError(f"example {key} has no input frames within that context; ask for more")
        return ExampleInput(part.name, Indexes(times[rows]), part.to_array()[0, rows])

    def _report(self) -> None:
        if self._skipped:
            logger.warning("Skipped %d examples that --weights or --outputs does not list", self._skipped)


def _main_output(key: str, example: ChainExample) -> ExampleOutput:
    for output in example.outputs:
        if output.name == "output":
            return output
    raise DataError(f"example {key} has no output named 'output', which these options act on")


def _reweighted_and_renamed(key: str, example: ChainExample, weight: float, name: str) -> ChainExample:
    old = _main_output(key, example)
    product = float(np.float32(old.supervision.weight * weight))
    new = old._replace(name=name, supervision=dataclasses.replace(old.supervision, weight=product))
    return example._replace(outputs=tuple(new if output is old else output for output in example.outputs))

"""Merging examples of the same shape into minibatches, by Kaldi's --minibatch-size rules."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chain.egs.example import ChainExample, ExampleInput, ExampleOutput, Features
from chain.egs.indexes import Indexes
from chain.egs.packed import PackedExample
from chain.errors import DataError, OptionError
from chain.fst.concatenation import concatenate
from chain.io.compressed import CompressedMatrix, decompress
from chain.supervision.supervision import Supervision, merge_supervision

logger = logging.getLogger(__name__)

_SIZES = r"[0-9]{1,9}(:[0-9]{1,9})?(,[0-9]{1,9}(:[0-9]{1,9})?)*"
_RULES = re.compile(rf"{_SIZES}|[0-9]{{1,9}}={_SIZES}(/[0-9]{{1,9}}={_SIZES})*")


@dataclass(frozen=True)
class MinibatchRules:
    """Example size -> the allowed minibatch sizes, as (smallest, largest) spans."""

    spans: dict[int, list[tuple[int, int]]]

    @classmethod
    def parse(cls, text: str) -> "MinibatchRules":
        """`64`, `1:64`, `128,64` or `150=32,16/300=16,8`."""
        rules = [rule.rpartition("=")[::2] for rule in text.split("/")] if _RULES.fullmatch(text) else []
        spans = {
            int(size or 0): [(int(span.split(":")[0]), int(span.split(":")[-1])) for span in sizes.split(",")]
            for size, sizes in rules
        }
        ordered = all(0 < low <= high for allowed in spans.values() for low, high in allowed)
        if not rules or len(spans) < len(rules) or not ordered:
            raise OptionError(
                f"--minibatch-size={text}: expected sizes such as 64, 1:64, 128,64 or 150=32,16/300=8"
            )
        return cls(spans)

    def largest(self, example_size: int, available: int = 2**31) -> int:
        """The largest minibatch that the nearest rule allows of `available` examples; 0 if none."""
        nearest = min(self.spans, key=lambda size: abs(size - example_size))
        return max((min(high, available) for low, high in self.spans[nearest] if low <= available), default=0)


def example_size(example: ChainExample) -> int:
    """What the rules go by: the most rows of any input or output."""
    return max(indexes.num_rows for indexes in example.indexes)


def merge_inputs(examples: Sequence[ChainExample], compress: bool = False) -> tuple[ExampleInput, ...]:
    """The inputs of single sequences of one structure, sequence after sequence, sorted by name."""
    columns = zip(*([part.features for part in example.inputs] for example in examples), strict=True)
    return _inputs_like(examples[0].inputs, columns, compress)


def merge_outputs(parts: Sequence[ExampleOutput], supervision: Supervision) -> ExampleOutput:
    """`supervision` is that of all `parts` together."""
    weights = [part.deriv_weights for part in parts if part.deriv_weights is not None]
    return _output_like(parts[0], supervision, np.array(weights))


def merge_examples(examples: Sequence[ChainExample], compress: bool = False) -> ChainExample:
    """One example of all these single sequences, which must have the same shapes."""
    outputs = [
        merge_outputs(parts, merge_supervision([part.supervision for part in parts]))
        for parts in zip(*(example.outputs for example in examples), strict=True)
    ]
    return ChainExample(merge_inputs(examples, compress), tuple(outputs))


def merge_packed(members: Sequence[PackedExample], source: str, compress: bool = False) -> ChainExample:
    """As `merge_examples`, without the cost of unpacking each. source: what to call them in errors."""
    count, first = len(members), members[0].form
    if count == 1 or not first.is_shared:
        return merge_examples([member.unpack(source) for member in members], compress)
    inputs, (output,) = first.example
    like, graphs = output.supervision, [data[form.graph] for form, data in members]
    frames, label_dim = like.frames_per_sequence, like.label_dim
    supervision = Supervision(like.weight, count, frames, label_dim, True, graphs, source=source)
    if not like.is_end_to_end:
        fst = concatenate(supervision.graphs, supervision.lengths, source)
        supervision = Supervision.constrained(fst, frames, label_dim, num_sequences=count, weight=like.weight)
    weights = np.frombuffer(b"".join([data[form.weights] for form, data in members]), np.float32)
    columns = ([member.features(index) for member in members] for index in range(len(inputs)))
    return ChainExample(
        _inputs_like(inputs, columns, compress),
        (_output_like(output, supervision, weights.reshape(count, -1)),),
    )


def require_single_sequence(key: str, example: ChainExample) -> None:
    if any(indexes.num_sequences > 1 for indexes in example.indexes):
        raise DataError(f"example {key} is already merged; use the examples that it was merged from")


def _inputs_like(
    inputs: Sequence[ExampleInput], columns: Iterable[Sequence[Features]], compress: bool
) -> tuple[ExampleInput, ...]:
    """columns: for each of `inputs`, the matrix of each sequence."""
    merged = []
    for (name, indexes, _), matrices in zip(inputs, columns, strict=True):
        rows = _stack(matrices)
        features = CompressedMatrix.compress(rows) if compress else rows
        merged.append(ExampleInput(name, Indexes(indexes.times, len(matrices)), features))
    return tuple(sorted(merged, key=lambda part: part.name))


def _output_like(output: ExampleOutput, supervision: Supervision, weights: np.ndarray) -> ExampleOutput:
    """weights: [sequences, frames], or empty."""
    count = supervision.num_sequences
    indexes = Indexes(output.indexes.times, count, time_major=count > 1)
    return ExampleOutput(output.name, indexes, supervision, weights.T.ravel() if weights.size else None)


def _stack(matrices: Sequence[Features]) -> np.ndarray:
    packed = [matrix for matrix in matrices if isinstance(matrix, CompressedMatrix)]
    if len(packed) == len(matrices) and len({matrix.format for matrix in packed}) == 1:
        return decompress(packed).reshape(-1, packed[0].shape[1])
    return np.concatenate([m if isinstance(m, np.ndarray) else m.to_array() for m in matrices])


@dataclass
class _Pool:
    """The examples of one structure."""

    example_size: int
    full_size: int
    waiting: list[tuple[str, PackedExample]]
    minibatches: Counter[int]

    def take(self, count: int) -> list[tuple[str, PackedExample]]:
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        self.minibatches[count] += 1
        return taken


def group_examples(
    examples: Iterable[tuple[str, PackedExample]], rules: MinibatchRules
) -> Iterator[list[tuple[str, PackedExample]]]:
    """The members of each minibatch: the largest allowed until the input ends, then ever smaller ones.

    As in Kaldi, what then fills no allowed size is discarded, and the counts are logged.
    """
    pools: dict[Hashable, _Pool] = {}
    for key, example in examples:
        if (pool := pools.get(shape := example.form.structure)) is None:
            require_single_sequence(key, example.form.example)
            size = example_size(example.form.example)
            pool = pools[shape] = _Pool(size, rules.largest(size), [], Counter())
        pool.waiting.append((key, example))
        if len(pool.waiting) == pool.full_size:
            yield pool.take(pool.full_size)
    for pool in pools.values():
        while count := rules.largest(pool.example_size, len(pool.waiting)):
            yield pool.take(count)
    if pools:
        _log_counts(sorted(pools.values(), key=lambda pool: pool.example_size))


def _log_counts(pools: list[_Pool]) -> None:
    merged = [sum(size * count for size, count in pool.minibatches.items()) for pool in pools]
    discarded = sum(len(pool.waiting) for pool in pools)
    total, minibatches = sum(merged) + discarded, sum(pool.minibatches.total() for pool in pools)
    frames = sum(
        pool.example_size * (count + len(pool.waiting)) for pool, count in zip(pools, merged, strict=True)
    )
    entries = []
    for pool in pools:
        sizes = ",".join(f"{size}->{count}" for size, count in sorted(pool.minibatches.items()))
        entries.append(f"{pool.example_size}={{{sizes},d={len(pool.waiting)}}}")
    logger.info("Merged specific eg types as follows [input frames={minibatch size->count,d=discarded}]")
    logger.info("%s", ",".join(entries))
    logger.info(
        "Processed %d egs of avg. size %.4g into %d minibatches, discarding %.4g%% of egs.  "
        "Avg minibatch size was %.4g, #distinct types of egs/minibatches was %d/%d",
        *(total, frames / total, minibatches, 100 * discarded / total, sum(merged) / max(minibatches, 1)),
        *(len(pools), sum(len(pool.minibatches) for pool in pools)),
    )

"""Minibatches cut from stored features and graphs, in an order that the seed and the epoch fix.

Every minibatch shape costs the trainer a compilation, and padding costs it arithmetic. So examples are sorted
by length into buckets, in which none is much shorter than the longest, and all are padded to that. A bucket
is filled up to whole minibatches from the next shorter one, so each epoch uses each example exactly once.

An output frame stands for `factor` input frames. Each example's features are shifted by one of `factor`
offsets around zero, and by the next one in the next epoch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.batches.stores import ExampleStore, FeatureStore
from chain.io.background import ordered_map
from chain.nnet.inputs import NnetInput
from chain.supervision.supervision import Supervision

_LENGTH_RATIO = 1.25  # of a bucket's longest example to its shortest, before it is filled up
_READERS = 4


class Bucket(NamedTuple):
    examples: np.ndarray
    num_minibatches: int
    width: int


def make_buckets(
    examples: np.ndarray, lengths: np.ndarray, max_sequences: int, max_frames: int
) -> list[Bucket]:
    """A minibatch has up to `max_sequences`, and up to `max_frames` with padding if it has several."""
    order = np.argsort(-lengths, kind="stable")
    examples, lengths = examples[order], lengths[order]
    buckets = []
    while len(examples):
        width = int(lengths[0])
        size = min(max(max_frames // width, 1), max_sequences)
        count = -(-int(np.count_nonzero(lengths * _LENGTH_RATIO > width)) // size)
        if 0 < len(examples) - count * size < size:
            count += 1  # the few that are left would make a poor minibatch of their own
        buckets.append(Bucket(examples[: count * size], count, width))
        examples, lengths = examples[count * size :], lengths[count * size :]
    return buckets


@dataclass(frozen=True)
class MinibatchCutter:
    """`keys` name the utterances. `context` is the network's, to the left and the right."""

    features: FeatureStore
    examples: ExampleStore
    keys: Sequence[str]
    num_pdfs: int
    context: tuple[int, int]
    factor: int

    def cut(self, examples: np.ndarray, width: int, shifts: np.ndarray | int = 0) -> Minibatch:
        entries = self.examples.index[examples]
        utterances, starts, lengths = entries["utterance"], entries["first"] * self.factor, entries["length"]
        times = np.arange(-self.context[0], (width - 1) * self.factor + self.context[1] + 1)
        inputs = {
            "input": NnetInput(times, self.features.frames(utterances, times[:, None] + (starts + shifts)))
        }
        if self.features.ivector_dim:
            ivectors = self.features.ivectors(utterances, starts + lengths * self.factor // 2)
            inputs["ivector"] = NnetInput(np.zeros(1, np.int64), ivectors[None])
        graphs = self.examples.graphs(examples)
        supervision = Supervision.per_sequence(graphs, lengths, self.num_pdfs, frames_per_sequence=width)
        return Minibatch(inputs, supervision, None, self.factor, [self.keys[n] for n in utterances.tolist()])


@dataclass(frozen=True)
class CorpusMinibatches:
    cutter: MinibatchCutter
    training: list[Bucket]
    held_out: list[Bucket]
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return sum(bucket.num_minibatches for bucket in self.training)

    def epoch(self, epoch: int, start: int = 0, stride: int = 1) -> Iterator[Minibatch]:
        """One in every `stride` of the epoch's minibatches, from `start` on; skipping costs nothing."""
        rng, factor = np.random.default_rng([self.seed, epoch]), self.cutter.factor
        plan = [
            (examples, bucket.width)
            for bucket in self.training
            for examples in np.array_split(rng.permutation(bucket.examples), bucket.num_minibatches)
        ]

        def cut(step: int) -> Minibatch:
            examples, width = plan[step]
            return self.cutter.cut(examples, width, (examples + epoch) % factor - factor // 2)

        return ordered_map(cut, rng.permutation(len(plan))[start::stride], _READERS, _READERS)

    def validation(self) -> Iterator[Minibatch]:
        for bucket in self.held_out:
            for examples in np.array_split(bucket.examples, bucket.num_minibatches):
                yield self.cutter.cut(examples, bucket.width)

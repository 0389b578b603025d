"""Cutting utterances into chunks of a few widths, by the rules of Kaldi's example programs.

An utterance gets any number of chunks of the first width, and at most two of the others. Each such split has
a natural duration: its widths, less the overlap asked for. The splits whose duration is nearest to the
utterance's are equally likely, where a lost frame counts twice as much as a repeated one. Spare frames then
become gaps, spread evenly, and missing ones become overlaps, in proportion to the narrower neighbour.
"""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.errors import OptionError
from chain.options import option

logger = logging.getLogger(__name__)

_MAX_FRAMES = 1 << 20
_MAX_WIDTHS, _MAX_WIDTH_RATIO = 20, 100
_NEARLY_AS_GOOD = 1.9999  # frames of cost
_FRAMES_PER_HOUR = 360_000


@dataclass(frozen=True)
class ChunkOptions:
    left_context: int = option(0, "Input frames before each chunk", minimum=0, maximum=_MAX_FRAMES)
    right_context: int = option(0, "Input frames after each chunk", minimum=0, maximum=_MAX_FRAMES)
    left_context_initial: int = option(
        -1, "If not negative, the left context of an utterance's first chunk", maximum=_MAX_FRAMES
    )
    right_context_final: int = option(
        -1, "If not negative, the right context of an utterance's last chunk", maximum=_MAX_FRAMES
    )
    num_frames: str = option(
        "1",
        "Chunk widths in input frames, the usual one first, such as 150,110,100; each is rounded up to a "
        "multiple of the subsampling factor. -1 keeps utterances whole",
    )
    num_frames_overlap: int = option(0, "Overlap to aim for between chunks of the first width", minimum=0)
    frame_subsampling_factor: int = option(1, "Input frames for each output frame", minimum=1, maximum=1000)

    def widths(self) -> list[int]:
        """Empty if utterances are kept whole."""
        if self.num_frames == "-1":
            return []
        words, factor = self.num_frames.split(","), self.frame_subsampling_factor
        if not all(word.isdecimal() and len(word) < 10 and 0 < int(word) <= _MAX_FRAMES for word in words):
            raise OptionError(
                f"--num-frames={self.num_frames}: expected -1, or widths up to {_MAX_FRAMES} such as 150,110"
            )
        return [-(-int(word) // factor) * factor for word in words]

    def context(self, *, is_first: bool, is_last: bool) -> tuple[int, int]:
        return (
            self.left_context_initial if is_first and self.left_context_initial >= 0 else self.left_context,
            self.right_context_final if is_last and self.right_context_final >= 0 else self.right_context,
        )


class Chunk(NamedTuple):
    """In input frames. weights: float32 [output frames], 1 over the number of chunks that share the frame."""

    first_frame: int
    num_frames: int
    left_context: int
    right_context: int
    weights: np.ndarray


class UtteranceSplitter:
    """Splits utterances, and keeps totals for `report`."""

    def __init__(self, opts: ChunkOptions) -> None:
        self._opts, self._widths = opts, opts.widths()
        self._num_utterances = self._num_frames = self._num_repeated = 0
        self._counts: Counter[int] = Counter()
        if self._widths:
            self._stride = self._widths[0] - opts.num_frames_overlap
            if len(self._widths) > _MAX_WIDTHS or self._stride * _MAX_WIDTH_RATIO < max(self._widths):
                raise OptionError(
                    f"--num-frames={opts.num_frames} --num-frames-overlap={opts.num_frames_overlap}: give "
                    f"at most {_MAX_WIDTHS} widths, of which the first, less the overlap, is at least 1% of "
                    "the widest"
                )
            self._longest = (
                2 * max(self._widths) + self._widths[0]
            )  # past this, only the first width is added
            self._splits = self._list_splits()
            self._durations = np.array([self._duration(split) for split in self._splits])
            self._widest = np.array([split[-1] for split in self._splits])

    def split(self, num_frames: int, rng: np.random.Generator) -> list[Chunk]:
        """The chunks in order; none if the utterance is too short. The last may pass its end by part of an
        output frame."""
        factor = self._opts.frame_subsampling_factor
        num_outputs = -(-num_frames // factor)
        widths = self._choose_widths(num_frames, rng)
        sizes = np.array(widths, np.int64) // factor
        starts = _place(sizes, num_outputs, rng) if self._widths else np.zeros_like(sizes)
        spans = [
            slice(start, start + size) for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
        ]
        sharers = np.zeros(num_outputs, np.float32)
        for span in spans:
            sharers[span] += 1
        self._num_utterances += 1
        self._num_frames += num_frames
        self._num_repeated += factor * sum(max(0, a.stop - b.start) for a, b in itertools.pairwise(spans))
        self._counts.update(widths)
        return [
            Chunk(
                span.start * factor,
                width,
                *self._opts.context(is_first=span is spans[0], is_last=span is spans[-1]),
                1 / sharers[span],
            )
            for span, width in zip(spans, widths, strict=True)
        ]

    def report(self) -> None:
        num_chunks, in_chunks = self._counts.total(), sum(self._counts.elements())
        logger.info(
            "Split %d utts, with total length %d frames (%g hours assuming 100 frames per second) "
            "into %d chunks.",
            *(self._num_utterances, self._num_frames, self._num_frames / _FRAMES_PER_HOUR, num_chunks),
        )
        if not num_chunks:
            return
        overlap, output = 100 * self._num_repeated / self._num_frames, 100 * in_chunks / self._num_frames
        logger.info(
            "Average chunk length was %g frames; overlap between adjacent chunks was %g%% of input length; "
            "length of output was %g%% of input length (minus overlap = %g%%).",
            *(in_chunks / num_chunks, overlap, output, output - overlap),
        )
        if len(self._counts) > 1:
            shares = (f"{w} = {100 * w * n / in_chunks:.4g}%" for w, n in sorted(self._counts.items()))
            logger.info("Output frames are distributed among chunk-sizes as follows: %s", ", ".join(shares))

    def _duration(self, split: tuple[int, ...]) -> float:
        """split: widths in ascending order."""
        return sum(split) - self._opts.num_frames_overlap / self._widths[0] * sum(split[:-1])

    def _list_splits(self) -> list[tuple[int, ...]]:
        first, *others = self._widths
        splits = set()
        for count in range(3):
            for split in itertools.combinations_with_replacement(sorted(others), count):
                while self._duration(split) <= self._longest + first:
                    splits.add(split)
                    split = tuple(sorted([*split, first]))
        return sorted(splits - {()})

    def _choose_widths(self, num_frames: int, rng: np.random.Generator) -> list[int]:
        if not self._widths:
            return [num_frames] if num_frames >= self._opts.frame_subsampling_factor else []
        repeats = max(0, -(-(num_frames - self._longest) // self._stride))
        rest = num_frames - repeats * self._stride
        excess = self._durations - rest
        costs = np.where(self._widest <= rest, np.maximum(excess, -2 * excess), np.inf)
        choices = np.flatnonzero(costs < costs.min() + _NEARLY_AS_GOOD)
        if not len(choices):
            return []
        split = self._splits[choices[rng.integers(len(choices))]]
        return sorted([*split, *[self._widths[0]] * repeats], reverse=bool(rng.integers(2)))


def _place(sizes: np.ndarray, total: int, rng: np.random.Generator) -> np.ndarray:
    """The first frame of each chunk, so that they span at most `total` frames."""
    spare = total - int(sizes.sum())
    if spare >= 0:
        share, left_over = divmod(spare, len(sizes) + 1)
        gaps = rng.permutation(share + (np.arange(len(sizes) + 1) < left_over))[:-1]
    else:
        narrower = np.minimum(sizes[:-1], sizes[1:])
        overlaps = -spare * narrower // narrower.sum()
        overlaps[: -spare - overlaps.sum()] += 1
        gaps = np.append(0, -overlaps)
    return np.cumsum(gaps + sizes) - sizes

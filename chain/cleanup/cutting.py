"""Cutting a long recording with a loose transcript into segments whose words can be trusted.

The recording is recognised with the model's own graph, which knows nothing of the transcript, and the two are
aligned by edit distance. Where they agree, the words stand. Where they differ, both versions are aligned with
the audio, together with the agreed word on each side, and the transcript stands unless it fits clearly worse.
So an error of the recogniser costs nothing, and an error of the transcript costs only the words around it.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chain.data.features import NetworkInput
from chain.decode.align import Aligner
from chain.decode.stream import Decoder, Endpointer
from chain.decode.transcripts import Word
from chain.lang.lang import Lang
from chain.text.scoring import aligned_places

_MARGIN, _MARGIN_PER_WORD = 3.0, 3.0  # log-likelihood by which the transcript may fit worse
_LONGEST_DISPUTE, _LONGEST_SEGMENT, _SHORTEST_SEGMENT = 30.0, 15.0, 1.0  # seconds
_LONGEST_PAUSE, _PADDING = 2.0, 0.25
_BLOCK_FRAMES, _STEP_FRAMES = 800, 16


class Stretch(NamedTuple):
    """The transcript's words from `first` up to `last`, at these seconds of the audio."""

    first: int
    last: int
    start: float
    end: float
    heard: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cutter:
    decoder: Decoder
    aligner: Aligner
    lang: Lang

    def cut(self, item: NetworkInput, words: Sequence[str]) -> tuple[list[Stretch], list[Stretch]]:
        """The segments, and the stretches where the transcript is in doubt."""
        heard, seconds = self._recognise(item), self._num_frames(item) * self.decoder.frame_seconds
        pairs = aligned_places(words, [word.text for word in heard])
        agreed = [(r, h) for r, h in pairs if min(r, h) >= 0 and words[r] == heard[h].text]
        runs: list[list[Stretch]] = [[]]
        doubts = []
        for (r0, h0), (r1, h1) in itertools.pairwise([(-1, -1), *agreed, (len(words), len(heard))]):
            left, right = heard[max(h0, 0) : h0 + 1], heard[h1 : h1 + 1]
            if r1 - r0 > 1 or h1 - h0 > 1:
                written, said = words[r0 + 1 : r1], [word.text for word in heard[h0 + 1 : h1]]
                if (times := self._confirm(item, left, written, said, right)) is None:
                    start, end = left[0].end if left else 0, right[0].start if right else seconds
                    doubts.append(Stretch(r0 + 1, r1, start, end, tuple(said)))
                    runs.append([])
                else:
                    runs[-1] += [Stretch(r, r + 1, *span) for r, span in enumerate(times, r0 + 1)]
            runs[-1] += [Stretch(r1, r1 + 1, word.start, word.end) for word in right]
        segments = [segment for run in runs if run for segment in _split(run)]
        padded = _padded(segments, heard, seconds)
        return [segment for segment in padded if segment.end - segment.start >= _SHORTEST_SEGMENT], doubts

    def _num_frames(self, item: NetworkInput) -> int:
        return -(-len(item.features) // self.decoder.model.factor)

    def _recognise(self, item: NetworkInput) -> list[Word]:
        search, words = Endpointer(self.decoder), []
        for first in range(0, self._num_frames(item), _BLOCK_FRAMES):
            scores = self.decoder.model.outputs.between(item, first, first + _BLOCK_FRAMES)
            for step in range(0, len(scores), _STEP_FRAMES):
                words += search.advance(scores[step : step + _STEP_FRAMES])
        return words + search.present()

    def _confirm(
        self, item: NetworkInput, left: list[Word], written: Sequence[str], said: list[str], right: list[Word]
    ) -> list[tuple[float, float]] | None:
        """The times of the `written` words, if they fit the audio between the two agreed words, if any."""
        step = self.decoder.frame_seconds
        first = round(left[0].start / step) if left else 0
        end = round(right[0].end / step) if right else self._num_frames(item)
        is_known = all(self.lang.words.get(word) in self.lang.pronunciations for word in written)
        if not is_known or max(len(written), 1) > end - first or (end - first) * step > _LONGEST_DISPUTE:
            return None
        scores, around = self.decoder.model.outputs.between(item, first, end), [w.text for w in left + right]
        ids = [self.lang.word_ids([*around[: len(left)], *w, *around[len(left) :]]) for w in (written, said)]
        ours, rival = (self.aligner.align_scores(scores, words, item.utterance.key) for words in ids)
        margin = _MARGIN + _MARGIN_PER_WORD * min(len(written), len(said))
        if ours is None or (rival is not None and rival.log_likelihood - ours.log_likelihood > margin):
            return None
        spans = ours.word_spans(ids[0], self.lang)[len(left) :][: len(written)]
        return [((first + start) * step, (first + stop) * step) for start, stop in spans]


def _split(run: list[Stretch]) -> Iterator[Stretch]:
    """Join a run of words into segments, each ending at the longest pause that leaves it a fair length."""
    first = 0
    while first < len(run):
        last, start = first + 1, run[first].start
        while (
            last < len(run)
            and run[last].end - start <= _LONGEST_SEGMENT
            and _pause(run, last) <= _LONGEST_PAUSE
        ):
            last += 1
        if last < len(run) and _pause(run, last) <= _LONGEST_PAUSE:
            places = [place for place in range(first + 1, last + 1) if run[-1].end - run[place].start >= 2]
            places = [place for place in places if run[place - 1].end - start >= 2]
            last = max(places, key=lambda place: (_pause(run, place), place), default=last)
        yield Stretch(run[first].first, run[last - 1].last, start, run[last - 1].end)
        first = last


def _pause(run: list[Stretch], place: int) -> float:
    return run[place].start - run[place - 1].end


def _padded(segments: list[Stretch], heard: list[Word], seconds: float) -> Iterator[Stretch]:
    """With some of the silence on each side, up to halfway to the next word."""
    ends = sorted([*(word.end for word in heard), *(segment.end for segment in segments)])
    starts = sorted([*(word.start for word in heard), *(segment.start for segment in segments)])
    for segment in segments:
        before, after = (
            bisect.bisect_right(ends, segment.start + 1e-3),
            bisect.bisect_left(starts, segment.end - 1e-3),
        )
        earliest = (ends[before - 1] + segment.start) / 2 if before else 0
        latest = (starts[after] + segment.end) / 2 if after < len(starts) else seconds
        yield segment._replace(
            start=max(earliest, segment.start - _PADDING), end=min(latest, segment.end + _PADDING)
        )

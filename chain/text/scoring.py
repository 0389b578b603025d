"""Word error rates. In scripts without spaces, each character counts as a word."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.io.text import write_lines
from chain.text.normalize import UNSPACED, split_unspaced
from cudamatrix.jit import jit

Words = tuple[str, ...]

_BOOTSTRAP_SAMPLES = 2000
_COMMONEST = 30


@dataclass(frozen=True)
class Score:
    """By utterance: its reference and hypothesis aligned as pairs of words, with None opposite an extra word.

    counts: int (utterances, 4): correct words, substitutions, insertions and deletions. An utterance that
    is missing from the hypotheses counts as all deletions. `remarks` qualify the WER, and stand beside it.
    """

    alignments: dict[str, list[tuple[str | None, str | None]]]
    counts: np.ndarray
    num_missing: int
    remarks: tuple[str, ...] = ()
    by_character: bool = False

    @classmethod
    def compute(cls, references: Mapping[str, Words], hypotheses: Mapping[str, Words]) -> "Score":
        alignments = {key: _align(words, hypotheses.get(key, ())) for key, words in references.items()}
        counts = [np.bincount([_kind(*pair) for pair in pairs], minlength=4) for pairs in alignments.values()]
        num_missing = len(references.keys() - hypotheses.keys())
        by_character = any(UNSPACED.search("".join(words)) for words in references.values())
        return cls(alignments, np.array(counts).reshape(-1, 4), num_missing, by_character=by_character)

    @property
    def errors(self) -> np.ndarray:
        return self.counts[:, 1:].sum(axis=1)

    @property
    def words(self) -> np.ndarray:
        return self.counts[:, [0, 1, 3]].sum(axis=1)

    @property
    def wer(self) -> float:
        """In percent."""
        return _percent(self.errors, self.words)

    def confidence_interval(self) -> tuple[float, float]:
        """The middle 95% of the WERs of test sets drawn, with replacement, from these utterances."""
        rng, errors, words = np.random.default_rng(0), self.errors, self.words
        draws = (rng.integers(len(words), size=len(words)) for _ in range(_BOOTSTRAP_SAMPLES))
        low, high = np.percentile([_percent(errors[draw], words[draw]) for draw in draws], [2.5, 97.5])
        return float(low), float(high)

    def lines(self) -> list[str]:
        """The three lines of Kaldi's compute-wer, then the confidence interval."""
        _, substitutions, insertions, deletions = self.counts.sum(axis=0)
        wrong, total = np.count_nonzero(self.errors), len(self.counts)
        remarks = (
            ["PARTIAL"] * bool(self.num_missing) + ["by character"] * self.by_character + [*self.remarks]
        )
        return [
            f"%WER {self.wer:.2f} [ {self.errors.sum()} / {self.words.sum()}, {insertions} ins, "
            f"{deletions} del, {substitutions} sub ]" + "".join(f" [{remark}]" for remark in remarks),
            f"%SER {100 * wrong / total:.2f} [ {wrong} / {total} ]",
            f"Scored {total} sentences, {self.num_missing} not present in hyp.",
            "95% confidence interval: {:.2f} to {:.2f}".format(*self.confidence_interval()),
        ]

    def write(self, folder: Path, settings: Mapping[str, object]) -> None:
        """Write wer, per_utt, and wer.json, which also records `settings`."""
        write_lines(folder / "wer", self.lines())
        write_lines(folder / "per_utt", self._per_utterance())
        write_lines(
            folder / "wer.json", [json.dumps(self._summary() | dict(settings), indent=2, ensure_ascii=False)]
        )

    def _summary(self) -> dict[str, object]:
        _, substitutions, insertions, deletions = self.counts.sum(axis=0).tolist()
        mistakes = Counter(pair for pairs in self.alignments.values() for pair in pairs if pair[0] != pair[1])
        return {
            "wer": self.wer,
            "confidence_interval": self.confidence_interval(),
            "errors": int(self.errors.sum()),
            "words": int(self.words.sum()),
            "insertions": insertions,
            "deletions": deletions,
            "substitutions": substitutions,
            "utterances": len(self.counts),
            "missing_utterances": self.num_missing,
            "commonest_errors": [
                {"reference": reference, "hypothesis": hypothesis, "count": count}
                for (reference, hypothesis), count in mistakes.most_common(_COMMONEST)
            ],
        }

    def _per_utterance(self) -> list[str]:
        """Four lines an utterance, as in Kaldi's scoring_kaldi/wer_details/per_utt."""
        lines = []
        for (key, pairs), counts in zip(self.alignments.items(), self.counts.tolist(), strict=True):
            columns = [(ref or "***", hyp or "***", "CSID"[_kind(ref, hyp)]) for ref, hyp in pairs]
            for row, name in enumerate(("ref", "hyp", "op ")):
                cells = (column[row].center(max(map(len, column))) for column in columns)
                lines.append(f"{key} {name}  {'  '.join(cells)}".rstrip(" "))
            lines.append(f"{key} #csid {' '.join(map(str, counts))}")
        return lines


def count_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    return sum(ref != hyp for ref, hyp in _align(reference, hypothesis))


def aligned_places(reference: Sequence[str], hypothesis: Sequence[str]) -> list[list[int]]:
    """The places in both of each pair of the cheapest edit, with -1 opposite an extra word."""
    ids: dict[str, int] = {}
    ref, hyp = (
        np.array([ids.setdefault(word, len(ids)) for word in words], np.int32)
        for words in (reference, hypothesis)
    )
    return _cheapest_edits(ref, hyp, math.isqrt(len(hyp)) + 1).tolist()


def _align(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str | None, str | None]]:
    ref, hyp = split_unspaced(reference), split_unspaced(hypothesis)
    return [(None if r < 0 else ref[r], None if h < 0 else hyp[h]) for r, h in aligned_places(ref, hyp)]


@jit()
def _cheapest_edits(ref: np.ndarray, hyp: np.ndarray, stride: int) -> np.ndarray:
    """`aligned_places`, of words as numbers.

    Row h of the table has the edit distance of hyp[:h] from each start of `ref`. Only every `stride`th row is
    kept, and the way back computes those between again, so memory grows as len(ref) * sqrt(len(hyp)).
    Ties go to an insertion, then a deletion, which gives the counts of Kaldi's compute-wer.
    """
    kept = np.empty((len(hyp) // stride + 1, len(ref) + 1), np.int32)
    rows = np.empty((stride + 1, len(ref) + 1), np.int32)
    for r in range(len(ref) + 1):
        kept[0, r] = r
    for block in range(1, len(kept)):
        _fill_rows(kept[block - 1], ref, hyp[(block - 1) * stride : block * stride], rows)
        for r in range(len(ref) + 1):
            kept[block, r] = rows[stride, r]
    path = np.empty((len(ref) + len(hyp), 2), np.int32)
    r, h, first, step = len(ref), len(hyp), len(hyp), len(path)
    while r or h:
        if h and h == first:
            first = (h - 1) // stride * stride
            _fill_rows(kept[first // stride], ref[:r], hyp[first:h], rows)
        inserted = h > 0 and rows[h - first, r] == rows[h - first - 1, r] + 1
        deleted = not inserted and (h == 0 or rows[h - first, r] == rows[h - first, r - 1] + 1)
        r, h, step = r - (not inserted), h - (not deleted), step - 1
        path[step, 0], path[step, 1] = -1 if inserted else r, -1 if deleted else h
    return path[step:]


@jit()
def _fill_rows(first: np.ndarray, ref: np.ndarray, hyp: np.ndarray, rows: np.ndarray) -> None:
    for r in range(len(ref) + 1):
        rows[0, r] = first[r]
    for h, word in enumerate(hyp):
        above, row = rows[h], rows[h + 1]
        row[0] = distance = above[0] + 1
        for r in range(len(ref)):
            distance = min(distance + 1, min(above[r + 1] + 1, above[r] + (ref[r] != word)))
            row[r + 1] = distance


def _kind(reference: str | None, hypothesis: str | None) -> int:
    """The column of `Score.counts`."""
    return 2 if reference is None else 3 if hypothesis is None else int(reference != hypothesis)


def _percent(errors: np.ndarray, words: np.ndarray) -> float:
    return 100 * int(errors.sum()) / max(1, int(words.sum()))

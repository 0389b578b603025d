"""Word error rates."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import kaldialign
import numpy as np

from chain.io.text import write_lines

Words = tuple[str, ...]

_GAP = " "  # which no word can be
_BOOTSTRAP_SAMPLES = 2000
_COMMONEST = 30


@dataclass(frozen=True)
class Score:
    """By utterance: its reference and hypothesis aligned as pairs of words, with None opposite an extra word.

    counts: int (utterances, 4): correct words, substitutions, insertions and deletions. An utterance that
    is missing from the hypotheses counts as all deletions.
    """

    alignments: dict[str, list[tuple[str | None, str | None]]]
    counts: np.ndarray
    num_missing: int

    @classmethod
    def compute(cls, references: Mapping[str, Words], hypotheses: Mapping[str, Words]) -> "Score":
        alignments = {key: _align(words, hypotheses.get(key, ())) for key, words in references.items()}
        counts = [np.bincount([_kind(*pair) for pair in pairs], minlength=4) for pairs in alignments.values()]
        return cls(alignments, np.array(counts).reshape(-1, 4), len(references.keys() - hypotheses.keys()))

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
        return [
            f"%WER {self.wer:.2f} [ {self.errors.sum()} / {self.words.sum()}, {insertions} ins, "
            f"{deletions} del, {substitutions} sub ]{' [PARTIAL]' if self.num_missing else ''}",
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


def _align(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str | None, str | None]]:
    pairs = kaldialign.align(reference, hypothesis, _GAP)
    return [(None if ref == _GAP else ref, None if hyp == _GAP else hyp) for ref, hyp in pairs]


def _kind(reference: str | None, hypothesis: str | None) -> int:
    """The column of `Score.counts`."""
    return 2 if reference is None else 3 if hypothesis is None else int(reference != hypothesis)


def _percent(errors: np.ndarray, words: np.ndarray) -> float:
    return 100 * int(errors.sum()) / max(1, int(words.sum()))

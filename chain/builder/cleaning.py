"""What `chain-build` trains on, before and after `chain-clean`. Amounts of speech are counted in words."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from chain.data.data_dir import DataDir, Utterance
from chain.data.importers.importer import DATA_FILES, SECONDS_PER_WORD
from chain.data.reading import measure
from chain.decode.align import MISMATCH_FILE
from chain.io.folders import output_folder
from chain.io.text import read_keyed

logger = logging.getLogger(__name__)

LONGEST_SECONDS = 300

_LONG_SECONDS, _FEW_WORDS, _ENOUGH_WORDS = 120, 100, 1000
_LEAST_GAIN = 0.05  # as shares of what the first model was trained on
_LEAST_WRONG, _MOST_WRONG = 0.03, 0.5


def short_utterances(data: DataDir) -> list[Utterance]:
    """Those to train a first model on, or none if they are too few to make one that can cut the others."""
    lengths = [_seconds(u) for u in data.utterances]
    for limit in (_LONG_SECONDS, LONGEST_SECONDS):
        short = [u for u, seconds in zip(data.utterances, lengths, strict=True) if seconds <= limit]
        if _words(short) >= min(_ENOUGH_WORDS, _words(data.utterances) / 2):
            return short
    return []


def worth_training(data: DataDir, first: Sequence[Utterance], cleaned: DataDir) -> list[Utterance]:
    """The utterances for a second model, or none if it would be no better than that trained on `first`.

    A model that rejects half of its own training set is no judge of transcripts.
    """
    if not first:
        return list(cleaned.utterances)
    long = {u.key for u in data.utterances} - {u.key for u in first}
    rejected = read_keyed(cleaned.path / MISMATCH_FILE).keys() - {u.key for u in cleaned.utterances}
    wrong = _words(u for u in first if u.key in rejected) / _words(first)
    gained = [u for u in cleaned.utterances if u.key.rpartition("-")[0] in long]
    logger.info(
        "%.1f%% of the words trained on are in transcripts that do not fit; long recordings add %d words",
        *(100 * wrong, _words(gained)),
    )
    if _LEAST_WRONG < wrong < _MOST_WRONG:
        return list(cleaned.utterances)
    return [*first, *gained] if _words(gained) > _LEAST_GAIN * _words(first) else []


def write_sets(path: Path, like: DataDir, sets: Mapping[str, Sequence[Utterance]]) -> None:
    """A data folder under `path` for each set that has utterances."""
    with output_folder(path, "import", [], DATA_FILES) as folder:
        for name, utterances in sets.items():
            if utterances:
                (folder / name).mkdir()
                in_order = tuple(sorted(utterances, key=lambda u: u.key))
                dataclasses.replace(like, utterances=in_order).write(folder / name)


def _seconds(utterance: Utterance) -> float:
    """A file is opened only if its transcript is long."""
    if utterance.end is not None:
        return utterance.end - utterance.start
    count = _words([utterance])
    length = measure(f"{utterance.audio}") if count > _FEW_WORDS else ""
    return count * SECONDS_PER_WORD if isinstance(length, str) else length - utterance.start


def _words(utterances: Iterable[Utterance]) -> int:
    return sum(len(u.words or ()) for u in utterances)

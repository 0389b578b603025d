"""Synthetic feature folders, in which each phone is a noisy point, and `chain-train` runs on them."""

import os
import statistics
import sys
from pathlib import Path

import numpy as np

from chain.experiment.metrics import ProgressRecord, read_metrics
from chain.io.compressed import CompressedMatrix
from chain.io.holders import GENERAL_MATRIX
from chain.io.table import TableWriter
from chain.io.text import write_lines
from chain.lang.prepare_lang import prepare_lang

BIN = Path(__file__).parent.parent / "bin"
CHAIN_TRAIN = (sys.executable, str(BIN / "chain-train"))

_PHONES_A_WORD, _DIM = 4, 40


def importing_from(*folders: Path) -> dict[str, str]:
    """This process's environment, with these folders first on Python's path."""
    places = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, places))}


def write_corpus(folder: Path, hours: float, *, num_phones: int, num_words: int) -> list[str]:
    """Utterances of 5 to 15 seconds; an hour takes 30 MB. Returns the three arguments of chain-train."""
    rng = np.random.default_rng(0)
    spellings = rng.integers(num_phones, size=(num_words, _PHONES_A_WORD)) + 1
    means = rng.standard_normal((num_phones + 1, _DIM), np.float32)  # the first is silence
    (folder / "data").mkdir(parents=True)
    entries = (f"w{word} " + " ".join(f"p{phone}" for phone in row) for word, row in enumerate(spellings))
    write_lines(folder / "lexicon.txt", entries)
    prepare_lang(folder / "lexicon.txt", folder / "lang")
    text, frames = list[str](), 0
    with TableWriter(f"ark,scp:{folder}/data/feats.ark,{folder}/data/feats.scp", GENERAL_MATRIX) as table:
        while frames < 360_000 * hours:
            key, words = f"u{len(text):07d}", rng.integers(num_words, size=rng.integers(13, 40))
            phones = np.pad(spellings[words].ravel(), 1)
            features = means[phones.repeat(rng.integers(6, 14, len(phones)))]
            features += rng.standard_normal(features.shape, np.float32)
            table.write(key, CompressedMatrix.compress(features))
            text.append(f"{key} " + " ".join(f"w{word}" for word in words))
            frames += len(features)
    write_lines(folder / "data/text", text)
    return [str(folder / name) for name in ("data", "lang", "exp")]


def frames_per_second(exp_dir: Path) -> float:
    """The median round of the training stage, with its validation. Padding does not count."""
    rounds = [record for record in read_metrics(exp_dir) if isinstance(record, ProgressRecord)]
    return statistics.median(record.frames_per_second for record in rounds if record.stage == "training")

"""How chain-train's peak host memory and speed change with the size of the corpus.

    python -m benchmarks.scale --hours=10,100 /tmp/scale --use-gpu=no

The features are synthetic: each phone is a noisy point. Every size gets the same network and tree, and about
the same number of steps. Options that this script does not know go to chain-train. An hour takes 60 MB.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from chain.experiment.metrics import ProgressRecord, read_metrics
from chain.graph.prepare_lang import prepare_lang
from chain.io.compressed import CompressedMatrix
from chain.io.holders import MATRIX
from chain.io.table import TableWriter
from chain.io.text import write_lines

CHAIN_TRAIN = [sys.executable, "-c", "import sys; from chain.cli.chain_train import main; sys.exit(main())"]

_PHONES, _WORDS, _PHONES_A_WORD, _DIM = 20, 200, 4, 40
_OPTIONS = [
    "--dim=128",
    "--bottleneck-dim=32",
    "--layers=4",
    "--leaves=200",
    "--minibatch-size=64",
    "--held-out=20",
]
_TRAINED_HOURS, _FLAT_START_HOURS = 4, 2


def write_corpus(folder: Path, hours: float) -> None:
    """The folders data and lang, with utterances of 5 to 15 seconds."""
    rng = np.random.default_rng(0)
    spellings, means = rng.integers(1, _PHONES, (_WORDS, _PHONES_A_WORD)), rng.normal(size=(_PHONES, _DIM))
    (folder / "data").mkdir(parents=True)
    write_lines(
        folder / "lexicon.txt", (f"w{w} " + " ".join(f"p{p}" for p in row) for w, row in enumerate(spellings))
    )
    prepare_lang(folder / "lexicon.txt", folder / "lang")
    text, frames = [], 0
    with TableWriter(f"ark,scp:{folder}/data/feats.ark,{folder}/data/feats.scp", MATRIX) as table:
        while frames < 360_000 * hours:
            key, words = f"u{len(text):07d}", rng.integers(_WORDS, size=rng.integers(13, 40))
            phones = np.pad(spellings[words].ravel(), 1)
            features = means[phones.repeat(rng.integers(6, 14, len(phones)))].astype(np.float32)
            table.write(
                key, CompressedMatrix.compress(features + rng.standard_normal(features.shape, np.float32))
            )
            text.append(f"{key} " + " ".join(f"w{word}" for word in words))
            frames += len(features)
    write_lines(folder / "data/text", text)


def measure(folder: Path, hours: float, options: list[str]) -> tuple[float, float]:
    """The whole command's peak resident memory in MB, and the median speed of its training stage."""
    epochs = [
        f"--epochs={_TRAINED_HOURS / hours}",
        f"--flat-start-epochs={_FLAT_START_HOURS / min(hours, 50)}",
    ]
    folders = [str(folder / name) for name in ("data", "lang", "exp")]
    with subprocess.Popen([*CHAIN_TRAIN, *_OPTIONS, *epochs, *options, *folders]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("chain-train failed")
    rounds = [record for record in read_metrics(folder / "exp") if isinstance(record, ProgressRecord)]
    return usage.ru_maxrss / 1024, statistics.median(
        r.frames_per_second for r in rounds if r.stage == "training"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("scratch_dir", type=Path)
    parser.add_argument("--hours", default="10,100", help="the sizes to compare")
    args, options = parser.parse_known_args()
    for hours in map(float, args.hours.split(",")):
        folder = args.scratch_dir / f"{hours:g}h"
        write_corpus(folder, hours)
        memory, speed = measure(folder, hours, options)
        shutil.rmtree(folder)
        print(f"{hours:g} hours: peak memory {memory:.0f} MB, {speed:,.0f} frames/s", flush=True)


if __name__ == "__main__":
    main()

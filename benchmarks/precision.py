"""Train on a corpus in fp32 and in bf16, and compare the objectives of the first 200 steps. Needs a GPU.

    python -m benchmarks.precision data/train data/lang --epochs=2

Options that this script does not know go to chain-train. The runs have the same tree and supervision. A
control run, in fp32 with the xent weight changed by one part in a million, shows how far training drifts with
no loss of precision. The exit status is 1 if bf16 is ever over 2% from fp32.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.corpus import CHAIN_TRAIN
from benchmarks.step import INTERVAL
from chain.experiment.metrics import ProgressRecord, read_metrics

STEPS, TOLERANCE = 200, 0.02
RUNS = {
    "fp32": ["--precision=fp32", "--xent-regularize=0.1"],
    "bf16": ["--precision=bf16", "--xent-regularize=0.1"],
    "control": ["--precision=fp32", "--xent-regularize=0.1000001"],
}


def objectives(exp_dir: Path) -> np.ndarray:
    """The mean of each interval. A step has the objective of its round."""
    rounds = [r for r in read_metrics(exp_dir) if isinstance(r, ProgressRecord) and r.stage == "training"]
    by_step = np.repeat([r.train_objective for r in rounds], np.diff([0, *(r.step for r in rounds)]))
    if len(by_step) < STEPS:
        sys.exit(f"the run has {len(by_step)} steps, and {STEPS} are needed; give it more --epochs")
    return by_step[:STEPS].reshape(-1, INTERVAL).mean(axis=1)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data_dir")
    parser.add_argument("lang_dir")
    args, options = parser.parse_known_args()
    means = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, settings in RUNS.items():
            folder = Path(scratch, name)
            words = [*CHAIN_TRAIN, "--use-gpu=yes", *options, *settings, args.data_dir, args.lang_dir]
            if status := subprocess.run([*words, str(folder)]).returncode:
                return status
            means[name] = objectives(folder)
    gaps = {name: np.abs(values / means["fp32"] - 1) for name, values in means.items()}
    print(
        f"{'Up to step':10}", *(f"{step:8}" for step in range(INTERVAL, STEPS + 1, INTERVAL)), " Largest gap"
    )
    for name, values in means.items():
        print(f"{name:10}", *(f"{value:8.4f}" for value in values), f"{gaps[name].max():12.2%}")
    return int(gaps["bf16"].max() > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

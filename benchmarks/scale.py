"""How chain-train's peak host memory and speed change with the size of the corpus.

    python -m benchmarks.scale --hours=10,100 /tmp/scale

The features are synthetic. Every size gets the same network and tree size, and about the same number of
steps. Options that this script does not know go to chain-train. An hour takes 60 MB of disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.corpus import CHAIN_TRAIN, frames_per_second, write_corpus

_OPTIONS = "--dim=128 --bottleneck-dim=32 --layers=4 --leaves=200 --minibatch-size=64 --held-out=20"


def measure(folder: Path, hours: float, trained_hours: float, options: list[str]) -> tuple[float, float]:
    """The whole command's peak resident memory in MB, and the speed of its training stage."""
    folders = write_corpus(folder, hours, num_phones=20, num_words=200)
    epochs = f"--epochs={trained_hours / hours}"
    with subprocess.Popen([*CHAIN_TRAIN, *_OPTIONS.split(), epochs, *options, *folders]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("chain-train failed")
    return usage.ru_maxrss / 1024, frames_per_second(folder / "exp")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("scratch_dir", type=Path)
    parser.add_argument("--hours", default="10,100", help="the sizes to compare")
    parser.add_argument("--trained-hours", type=float, default=10, help="how much each run trains on")
    args, options = parser.parse_known_args()
    for hours in map(float, args.hours.split(",")):
        folder = args.scratch_dir / f"{hours:g}h"
        memory, speed = measure(folder, hours, args.trained_hours, options)
        shutil.rmtree(folder)
        print(f"{hours:g} hours: peak memory {memory:.0f} MB, {speed:,.0f} frames/s", flush=True)


if __name__ == "__main__":
    main()

"""The Mini LibriSpeech recipe by stage, with empty caches, and how long chain-train leaves the GPU idle.

    python -m benchmarks.whole_run OUT_DIR --corpus DIR --lexicon FILE --lm FILE

Options go to egs/mini_librispeech/run.sh. GPU 0 is idle while nvidia-smi sees no kernel running, so nothing
else may use it. The exit status is 1 if the run takes over 5 minutes, or the GPU idles for over 40 s.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from chain.experiment.metrics import StageRecord, read_metrics

MOST_SECONDS, MOST_IDLE = 300, 40

_RECIPE = Path(__file__).parents[1] / "egs/mini_librispeech/run.sh"
_SAMPLER = [
    "nvidia-smi",
    "--id=0",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "--loop-ms=100",
]
_STAGE, _TRAINING, _TRAINED = re.compile(r"run\.sh: stage \d at \d+ s: (.*)"), "training", "The model is"


def run_recipe(command: list[str], caches: Path) -> tuple[list[tuple[str, float]], float, float]:
    """The recipe's stages with their seconds; then those of chain-train, and those in which the GPU idled."""
    environment = os.environ | {name: str(caches / name) for name in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR")}
    starts = []
    with ExitStack() as stack:
        recipe = stack.enter_context(
            subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        )
        for line in recipe.stderr or ():
            sys.stderr.write(line)
            if stage := _STAGE.search(line):
                starts.append((stage[1], time.perf_counter()))
                if stage[1].startswith(_TRAINING):
                    sampler = stack.enter_context(subprocess.Popen(_SAMPLER, stdout=subprocess.PIPE))
                    stack.callback(sampler.kill)
            elif _TRAINED in line:
                training = time.perf_counter() - starts[-1][1]
                sampler.terminate()
                percents = [*map(int, sampler.communicate()[0].split())]
    if recipe.returncode:
        sys.exit(recipe.returncode)
    spans = itertools.pairwise([*starts, ("", time.perf_counter())])
    idle = training * (1 - sum(percents) / len(percents) / 100)
    return [(name, end - start) for (name, start), (_, end) in spans], training, idle


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("out_dir", type=Path, help="a new folder")
    args, options = parser.parse_known_args()
    if args.out_dir.exists():
        parser.error(f"{args.out_dir} exists, and its run would be resumed")
    with tempfile.TemporaryDirectory() as caches:
        command = [str(_RECIPE), "--use-gpu", "yes", "--out", str(args.out_dir), *options]
        stages, training, idle = run_recipe(command, Path(caches))
    records = [
        record for record in read_metrics(args.out_dir / "exp/chain") if isinstance(record, StageRecord)
    ]
    total = sum(seconds for _, seconds in stages)
    rows = [*stages, ("in all", total), *((f"chain-train: {r.stage}", r.seconds) for r in records)]
    for name, seconds in [*rows, ("chain-train: in all", training), ("chain-train: the GPU is idle", idle)]:
        print(f"| {name:<40} | {seconds:6.1f} |")
    return int(total > MOST_SECONDS or idle > MOST_IDLE)


if __name__ == "__main__":
    sys.exit(main())

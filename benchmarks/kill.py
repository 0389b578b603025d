"""Kill `chain-train` at random moments, resume it each time, and compare its model with an undisturbed run's.

    python -m benchmarks.kill --kills=20 data/train data/lang /tmp/kills --epochs=4 --use-gpu=no

Options that this script does not know go to chain-train. The disturbed run writes a checkpoint after every
step, so that many kills land in the middle of one. Its moments are spread over the work.
"""

import argparse
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.corpus import CHAIN_TRAIN
from chain.experiment.metrics import METRICS, ProgressRecord, read_metrics

_POLL_SECONDS = 0.002


def count_records(exp_dir: Path) -> int:
    path = exp_dir / METRICS
    return path.read_bytes().count(b"\n") if path.exists() else 0


def kill_after(command: list[str], exp_dir: Path, records: int, delay: float) -> bool:
    """SIGKILL the command `delay` seconds after it has begun work and the run has that many records.

    False if it has finished by then.
    """
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        log = []
        for line in process.stderr:
            log.append(line)
            if "training on" in line:
                break
        while process.poll() is None and count_records(exp_dir) < records:
            time.sleep(_POLL_SECONDS)
        time.sleep(delay)
        process.kill()
        log += process.stderr
    if process.returncode not in (0, -signal.SIGKILL):
        sys.exit("".join(log))
    return process.returncode != 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data_dir")
    parser.add_argument("lang_dir")
    parser.add_argument(
        "scratch_dir", type=Path, help="gets the subfolders whole and killed, which are replaced"
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args, options = parser.parse_known_args()
    whole, killed = args.scratch_dir / "whole", args.scratch_dir / "killed"
    for folder in (whole, killed):
        shutil.rmtree(folder, ignore_errors=True)
    command = [*CHAIN_TRAIN, *options, args.data_dir, args.lang_dir]
    subprocess.run([*command, str(whole)], check=True)
    records = read_metrics(whole)
    rounds = [record for record in records if isinstance(record, ProgressRecord)]
    round_seconds = rounds[-1].seconds / sum(record.stage == rounds[-1].stage for record in rounds)

    rng, kills, torn = random.Random(args.seed), 0, 0
    command += ["--checkpoint-seconds=0", str(killed)]
    for moment in sorted(rng.randrange(1, len(records) - 2) for _ in range(args.kills)):
        kills += kill_after(command, killed, moment, rng.uniform(0, round_seconds))
        unfinished = [path.name for path in killed.rglob(".*.tmp")]
        torn += any("checkpoint" in name for name in unfinished)
        print(
            f"kill {kills}: after {count_records(killed)} of {len(records)} records", *unfinished, flush=True
        )
    subprocess.run(command, check=True)
    same = (whole / "final.mdl").read_bytes() == (killed / "final.mdl").read_bytes()
    verdict = "is the same" if same else "DIFFERS"
    print(f"{kills} kills, {torn} in the middle of a checkpoint: final.mdl {verdict}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())

"""Time the copy, shuffle and merge programs, alone and as the pipe that feeds training, beside Kaldi's.

    python benchmarks/egs_pipe.py CEGS_ARK [--examples 25600] [--kaldi-bin DIR]

The unmerged examples of CEGS_ARK are repeated up to the given number. Rates leave out start-up, which is
timed on the archive as it is and shown apart. Each figure is the best of three runs. "CPU" counts processor
time only: on a busy machine, or one with fewer cores than the pipe has programs, it is the steadier figure.
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chain.data.example import read_chain_examples
from chain.data.example_minibatch import to_minibatch

OUR_BIN = Path(__file__).resolve().parent.parent / "bin"
STAGES = {
    "copy": "nnet3-chain-copy-egs --frame-shift=1",
    "shuffle": "nnet3-chain-shuffle-egs --buffer-size=5000",
    "merge": "nnet3-chain-merge-egs --minibatch-size=1:128",
}


def run(commands: list[str], source: str, folder: Path, sink: str = "/dev/null") -> tuple[float, float]:
    """Wall and processor seconds of `commands` as one pipe."""
    line = f"<{shlex.quote(source)} " + " | ".join(f"{command} ark:- ark:-" for command in commands)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    words = ["bash", "-o", "pipefail", "-c", f"{line} >{shlex.quote(sink)}"]
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(words, env=os.environ | {"PATH": path}, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def best(commands: list[str], source: str, folder: Path) -> tuple[float, float]:
    wall, cpu = zip(*(run(commands, source, folder) for _ in range(3)), strict=True)
    return min(wall), min(cpu)


def time_reading(merged: str) -> None:
    start, used, count = time.perf_counter(), time.process_time(), 0
    for key, example in read_chain_examples(f"ark:{merged}"):
        to_minibatch(example, key).supervision.graphs  # noqa: B018 (graphs are parsed on first use)
        count += 1
    wall, cpu = 1000 * (time.perf_counter() - start) / count, 1000 * (time.process_time() - used) / count
    print(f"reading a merged minibatch for the trainer: {wall:.1f} ms ({cpu:.1f} ms CPU)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive")
    parser.add_argument("--examples", type=int, default=25600)
    parser.add_argument("--kaldi-bin", type=Path, default=os.environ.get("KALDI_BIN"))
    args = parser.parse_args()
    count = sum(1 for _ in read_chain_examples(f"ark:{args.archive}"))
    repeats = max(args.examples // count, 2)
    toolkits = {"ours": OUR_BIN} | ({"Kaldi": args.kaldi_bin} if args.kaldi_bin else {})
    cases = {name: [command] for name, command in STAGES.items()} | {"pipe": list(STAGES.values())}

    with tempfile.TemporaryDirectory() as scratch:
        repeated, merged = f"{scratch}/repeated.ark", f"{scratch}/merged.ark"
        Path(repeated).write_bytes(Path(args.archive).read_bytes() * repeats)
        print(f"{count * repeats} examples, {os.cpu_count()} cores")
        print(f"{'':16}{'start-up s':>12}{'CPU':>8}{'examples/s':>14}{'per CPU s':>12}")
        for case, commands in cases.items():
            for toolkit, folder in toolkits.items():
                short, long = best(commands, args.archive, folder), best(commands, repeated, folder)
                wall, cpu = (count * (repeats - 1) / (b - a) for a, b in zip(short, long, strict=True))
                print(
                    f"{case:8}{toolkit:8}{short[0]:12.2f}{short[1]:8.2f}{wall:14,.0f}{cpu:12,.0f}", flush=True
                )
        run([STAGES["merge"]], repeated, OUR_BIN, merged)
        time_reading(merged)


if __name__ == "__main__":
    main()

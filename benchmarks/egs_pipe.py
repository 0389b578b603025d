"""Time the copy, shuffle and merge programs, alone and as the pipe that feeds training, beside Kaldi's.

    python -m benchmarks.egs_pipe CEGS_ARK... [--examples 25600] [--repeats 3] [--kaldi DIR]

The unmerged examples of each archive are repeated up to the given number. A program alone is held to one
core; the pipe may use them all. Output goes down a real pipe. Rates leave out start-up, which is timed on the
archive as it is and shown apart. Each figure is the best of the repeats. "CPU" counts processor time only: on
a busy machine it is the steadier figure. Linux only.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.corpus import importing_from
from chain.egs.example import read_chain_examples
from chain.egs.merging import merge_packed
from chain.egs.minibatch import to_minibatch
from chain.egs.packed import read_packed_examples
from chain.errors import ChainError
from chain.io.files import enlarge_pipe
from chain.io.stream import to_bytes

ROOT = Path(__file__).resolve().parent.parent
STAGES = {
    "copy": "nnet3-chain-copy-egs --frame-shift=1",
    "shuffle": "nnet3-chain-shuffle-egs --buffer-size=5000",
    "merge": "nnet3-chain-merge-egs --minibatch-size=1:128",
}


class Seconds(NamedTuple):
    wall: float
    cpu: float


def run(commands: list[str], source: Path, programs: Path) -> Seconds:
    """`commands` as one pipe, whose output is read and dropped."""
    line = " | ".join(f"{command} ark:- ark:-" for command in commands)
    one_core = ["taskset", "-c", str(max(os.sched_getaffinity(0)))] if len(commands) == 1 else []
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    env, (output, sink) = importing_from(ROOT) | {"PATH": path}, os.pipe()
    enlarge_pipe(sink)
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with source.open("rb") as file, tempfile.TemporaryFile("w+") as log, open(output, "rb", 0) as pipe:
        words, block = [*one_core, "bash", "-o", "pipefail", "-c", line], bytearray(1 << 20)
        process = subprocess.Popen(words, env=env, stdin=file, stdout=sink, stderr=log)
        os.close(sink)
        while pipe.readinto(block):
            pass
        if process.wait():
            log.seek(0)
            raise ChainError(f"'{line}' failed:\n{log.read()}")
    return Seconds(time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)


def best(commands: list[str], source: Path, programs: Path, repeats: int) -> Seconds:
    return Seconds(*map(min, zip(*(run(commands, source, programs) for _ in range(repeats)), strict=True)))


def reading_ms(archive: Path, scratch: Path, count: int = 20) -> float:
    """The processor time in which the trainer reads and parses one merged minibatch."""
    examples = [example for _, example in read_packed_examples(f"ark:{archive}")]
    members = [example for example in examples if example.form.structure == examples[0].form.structure]
    merged = merge_packed((members * 128)[:128], str(archive))
    (scratch / "merged.ark").write_bytes((b"merged \0B" + to_bytes(merged.write)) * count)
    start = time.process_time()
    for key, example in read_chain_examples(f"ark:{scratch}/merged.ark"):
        to_minibatch(example, key).supervision.graphs  # noqa: B018 (graphs are parsed on first use)
    return 1000 * (time.process_time() - start) / count


def report(archive: Path, toolkits: dict[str, Path], examples: int, repeats: int, scratch: Path) -> None:
    if not (count := sum(1 for _ in read_packed_examples(f"ark:{archive}"))):
        raise ChainError(f"{archive}: holds no examples")
    copies, repeated = max(examples // count, 2), scratch / "repeated.ark"
    repeated.write_bytes(archive.read_bytes() * copies)
    print(f"\n{archive}: {count * copies} examples, {len(os.sched_getaffinity(0))} cores")
    print(f"{'':16}{'start-up s':>12}{'CPU':>8}{'examples/s':>14}{'per CPU s':>12}")
    for case, commands in (
        {name: [line] for name, line in STAGES.items()} | {"pipe": [*STAGES.values()]}
    ).items():
        for toolkit, programs in toolkits.items():
            short, long = (best(commands, source, programs, repeats) for source in (archive, repeated))
            wall, cpu = (count * (copies - 1) / (b - a) for a, b in zip(short, long, strict=True))
            print(
                f"{case:8}{toolkit:8}{short.wall:12.2f}{short.cpu:8.2f}{wall:14,.0f}{cpu:12,.0f}", flush=True
            )
    print(f"The trainer reads a minibatch of 128 in {reading_ms(archive, scratch):.1f} ms of CPU.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.egs_pipe", description=(__doc__ or "").partition("\n")[0]
    )
    parser.add_argument("archives", nargs="+", type=Path, metavar="CEGS_ARK")
    parser.add_argument("--examples", type=int, default=25600)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kaldi", type=Path, metavar="DIR", help="the folder of Kaldi's programs")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.kaldi and not (args.kaldi / "nnet3-chain-merge-egs").exists():
        parser.error(f"{args.kaldi} has no nnet3-chain-merge-egs")
    toolkits = {"ours": ROOT / "bin"} | ({"Kaldi": args.kaldi.resolve()} if args.kaldi else {})
    with tempfile.TemporaryDirectory() as scratch:
        for archive in args.archives:
            report(archive, toolkits, args.examples, args.repeats, Path(scratch))


if __name__ == "__main__":
    try:
        main()
    except (ChainError, OSError) as error:
        sys.exit(f"python -m benchmarks.egs_pipe: {error}")

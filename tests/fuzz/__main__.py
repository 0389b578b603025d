"""Feed mutations of valid files to our parsers. Each must give a result or a one-line ChainError.

    PYTHONPATH=tests python -m fuzz --inputs 100000 [--seed 0] [--only examples model] [--keep FOLDER]

An input gets 10 s of processor time, and the process 2 GB of address space. Any other exception, a numerical
warning, either limit and the death of the interpreter count as a failure. The first input for each place that
fails is saved under FOLDER.
"""

import argparse
import faulthandler
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # each thread reserves address space

from fuzz.folders import make_folder_targets
from fuzz.mutations import mutate
from fuzz.targets import make_targets
from fuzz.vosk_graphs import make_vosk_targets

from chain.errors import ChainError

MEMORY_BYTES, BLOCKED_SECONDS = 2 * 10**9, 120


class Fuzzer:
    """Inputs are tried in a forked process, since no handler can stop a library that hangs or crashes."""

    def __init__(self, name, target, seed, cpu_seconds):
        self.name, self.target, self.seed, self.cpu_seconds = name, target, seed, cpu_seconds
        self.valid = [
            (s, s.read_bytes()) if isinstance(s, Path) else (Path("input"), s) for s in target.seeds
        ]
        for path, data in self.valid:
            path.write_bytes(data)
            target.use(path)

    def run(self, count):
        """Returns the number of failures."""
        outcomes, slowest = Counter(), 0.0
        while outcomes.total() < count:
            for seconds, outcome in self.in_a_process(range(outcomes.total(), count)):
                kind, slowest = outcome.partition(": ")[0], max(slowest, seconds)
                if kind not in ("read", "refused", *outcomes):
                    path, _, data = self.input(outcomes.total())
                    saved = Path(f"failed-{self.name}-{outcomes.total()}-{path.name}").resolve()
                    saved.write_bytes(data)
                    print(f"FAILED {saved}: {outcome}", flush=True)
                outcomes[kind] += 1
        failed = count - outcomes["read"] - outcomes["refused"]
        counts = f"{outcomes['read']} read, {outcomes['refused']} refused, {failed} failed"
        print(f"{self.name}: {counts}; slowest {slowest:.2f} s", flush=True)
        return failed

    def input(self, number):
        """The file, its valid content and its mutated one."""
        rng = random.Random(f"{self.seed} {self.name} {number}")
        path, original = rng.choice(self.valid)
        while (data := mutate(original, rng)) == original or (self.target.names_files and b"|" in data):
            pass
        return path, original, data

    def in_a_process(self, numbers):
        """The seconds and the outcome of each input, up to one that ends the process."""
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                with open(writing, "w", buffering=1, errors="backslashreplace") as pipe:
                    for number in numbers:
                        print(*self.attempt(number), file=pipe)
                os._exit(0)
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading) as pipe:
            for line in pipe:
                seconds, outcome = line.rstrip().split(" ", 1)
                yield float(seconds), outcome
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            yield 0.0, f"ended by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        for path, data in self.valid:
            path.write_bytes(data)

    def attempt(self, number):
        """The seconds, children's included, and "read", "refused", or what went wrong and where."""
        path, original, data = self.input(number)
        path.write_bytes(data)
        start, outcome = sum(os.times()[:4]), "read"
        signal.setitimer(signal.ITIMER_PROF, self.cpu_seconds)
        signal.alarm(BLOCKED_SECONDS)
        try:
            self.target.use(path)
        except Exception as error:
            is_ours = isinstance(error, ChainError) and "\n" not in str(error)
            outcome = (
                "refused" if is_ours else f"{type(error).__name__} at {place(error)}: {str(error)[:80]!r}"
            )
        seconds = sum(os.times()[:4]) - start
        path.write_bytes(original)
        return seconds, outcome if seconds < self.cpu_seconds else "too slow"


def place(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if f"{os.sep}chain{os.sep}" in frame.filename] or frames)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", type=int, default=100_000, help="shared evenly among the targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=10, help="of processor time for each input")
    parser.add_argument("--only", nargs="+", metavar="TARGET")
    parser.add_argument("--keep", type=os.path.abspath, metavar="FOLDER")
    args = parser.parse_args()
    os.chdir(folder := tempfile.mkdtemp(prefix="fuzz-", dir=args.keep))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a mutated name may be "-"
    logging.disable()
    targets = make_targets() | make_folder_targets() | make_vosk_targets()
    fuzzers = [Fuzzer(name, targets[name], args.seed, args.seconds) for name in args.only or targets]
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    sys.unraisablehook = lambda error: (sys.__unraisablehook__(error), os._exit(1))  # it prints a traceback
    warnings.simplefilter("error", RuntimeWarning)
    each = -(-args.inputs // len(fuzzers))
    failed = sum(fuzzer.run(each) for fuzzer in fuzzers)
    print(f"{each * len(fuzzers)} inputs, {failed} failed")
    if not failed:
        shutil.rmtree(folder)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""The training step, through `nnet3-chain-train`: ours, and Kaldi's at its fastest settings.

Both read the same archive, in which every minibatch is a different random draw from the examples. A step's
time is that between the first and the last of the program's periodic log lines, over the minibatches between
them: it includes reading the examples, and leaves out start-up and the natural gradient's first, costlier
minibatches.
"""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.example import CHAIN_EXAMPLE, read_chain_examples
from chain.data.example_merging import merge_examples
from chain.errors import ChainError
from chain.io.table import TableWriter

ROOT = Path(__file__).parent.parent
OURS = (sys.executable, str(ROOT / "bin/nnet3-chain-train"))
DISTINCT_MINIBATCHES = 40

_OPTIONS = (
    "--leaky-hmm-coefficient=0.1",
    "--xent-regularize=0.1",
    "--l2-regularize=0",
    "--apply-deriv-weights=false",
    "--max-param-change=2",
)
_INTERVAL = re.compile(r"objective function for 'output' for minibatches \d+-(\d+) is (\S+)")


@dataclass(frozen=True)
class Run:
    """`objectives`: the mean of each interval. `peak_bytes`: the growth of the card's used memory."""

    step_ms: float
    seconds: float
    objectives: list[float]
    peak_bytes: int


@dataclass(frozen=True)
class Workload:
    model: Path
    den_fst: Path
    folder: Path
    entries: Sequence[str]

    @classmethod
    def create(
        cls, model: Path, den_fst: Path, examples: Path, num_sequences: int, folder: Path
    ) -> "Workload":
        pool = [example for _, example in read_chain_examples(f"ark:{examples}")]
        rng = np.random.default_rng(0)
        with TableWriter(f"ark,scp:{folder}/merged.ark,{folder}/merged.scp", CHAIN_EXAMPLE) as writer:
            for index in range(DISTINCT_MINIBATCHES):
                chosen = rng.integers(len(pool), size=num_sequences)
                writer.write(f"merged-{index}", merge_examples([pool[i] for i in chosen]))
        lines = (folder / "merged.scp").read_text().splitlines()
        return cls(model, den_fst, folder, [line.split(maxsplit=1)[1] for line in lines])

    def run(
        self, program: Sequence[str], minibatches: int, interval: int, env: Mapping[str, str] | None = None
    ) -> Run:
        table = self.folder / "run.scp"
        table.write_text("".join(f"m{i} {self.entries[i % len(self.entries)]}\n" for i in range(minibatches)))
        files = self.model, self.den_fst, f"scp,bg:{table}", self.folder / "trained.raw"
        words = [*program, *_OPTIONS, f"--print-interval={interval}", *map(str, files)]
        marks, log = [], []
        with _MemoryWatch() as memory:
            start = time.perf_counter()
            with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=env) as job:
                for line in job.stderr or ():
                    log.append(line)
                    if match := _INTERVAL.search(line):
                        marks.append((time.perf_counter(), int(match[1]), float(match[2])))
            seconds = time.perf_counter() - start
        if job.returncode:
            raise ChainError(f"{program[-1]} exited with {job.returncode}:\n{''.join(log[-10:])}")
        step = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1]) if len(marks) > 1 else np.nan
        return Run(1000 * step, seconds, [mark[2] for mark in marks], memory.peak_bytes)

    def run_ours(self, minibatches: int, interval: int, *options: str) -> Run:
        return self.run([*OURS, *options], minibatches, interval)

    def run_kaldi(self, kaldi_bin: Path, minibatches: int, interval: int) -> Run:
        program = str(kaldi_bin / "nnet3-chain-train"), "--cuda-use-tf32-compute=true"
        return self.run(program, minibatches, interval, os.environ | {"OPENBLAS_NUM_THREADS": "1"})


class _MemoryWatch:
    """Polls the card's used memory, so that a child's CUDA context and libraries count too."""

    def __init__(self) -> None:
        from cupy.cuda.runtime import memGetInfo

        self._free = lambda: memGetInfo()[0]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll)
        self._before, self.peak_bytes = self._free(), 0

    def __enter__(self) -> "_MemoryWatch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _poll(self) -> None:
        while not self._done.wait(0.1):
            self.peak_bytes = max(self.peak_bytes, self._before - self._free())

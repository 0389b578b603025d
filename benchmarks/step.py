"""The training step, through `nnet3-chain-train`: ours, and Kaldi's at its fastest settings.

Both read the same archive, in which every minibatch is a different random draw from the examples. A step's
time is that between the first and the last of the program's periodic log lines, over the minibatches between
them: it includes reading the examples, and leaves out start-up and the natural gradient's first, costlier
minibatches.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Result, Setup
from benchmarks.corpus import BIN
from benchmarks.graphs import EXAMPLES, FRAMES, read_graph
from benchmarks.networks import NETWORKS
from chain.egs.example import CHAIN_EXAMPLE, read_chain_examples
from chain.egs.merging import merge_examples
from chain.errors import ChainError
from chain.io.table import TableWriter
from chain.nnet.model import write_model
from chain.nnet.natural_gradient import INITIAL_REFRESHES
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import ComponentNode
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.trainer.program import OUTPUT, XENT_OUTPUT, output_times

OURS = (sys.executable, str(BIN / "nnet3-chain-train"))
DISTINCT_MINIBATCHES = 40
INTERVAL, OUR_INTERVALS, KALDI_INTERVALS = 40, 11, 3
SUBSAMPLING = 3
LEARNING_RATE = 0.00045  # with which each job of Kaldi's LibriSpeech recipe starts its network
TOLERANCE = 0.05  # of our objective from Kaldi's; the precisions differ, and Kaldi's update is random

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
    """first_seconds: from the program's start to the end of its first interval.

    objectives: the mean of each interval. peak_bytes: the growth of the card's used memory.
    """

    step_ms: float
    first_seconds: float
    objectives: list[float]
    peak_bytes: int | None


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
        self, program: Sequence[str], intervals: int, interval: int, env: Mapping[str, str] | None = None
    ) -> Run:
        table, minibatches = self.folder / "run.scp", intervals * interval + 1  # the next one brings the line
        table.write_text("".join(f"m{i} {self.entries[i % len(self.entries)]}\n" for i in range(minibatches)))
        files = self.model, self.den_fst, f"scp,bg:{table}", self.folder / "trained.raw"
        words = [*program, *_OPTIONS, f"--print-interval={interval}", *map(str, files)]
        marks, log = [], []
        with nullcontext() if "--use-gpu=no" in program else _MemoryWatch() as memory:
            start = time.perf_counter()
            with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=env) as job:
                for line in job.stderr or ():
                    log.append(line)
                    if match := _INTERVAL.search(line):
                        marks.append((time.perf_counter(), int(match[1]), float(match[2])))
        if job.returncode:
            raise ChainError(f"{shlex.join(program)} exited with {job.returncode}: {''.join(log[-3:])}")
        step = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1]) if len(marks) > 1 else np.nan
        return Run(
            1000 * step,
            marks[0][0] - start,
            [mark[2] for mark in marks],
            memory.peak_bytes if memory else None,
        )

    def run_ours(self, intervals: int, interval: int, *options: str) -> Run:
        return self.run([*OURS, *options], intervals, interval)

    def run_kaldi(self, kaldi_bin: Path, intervals: int, interval: int, *options: str) -> Run:
        program = str(kaldi_bin / "nnet3-chain-train"), *options
        return self.run(program, intervals, interval, os.environ | {"OPENBLAS_NUM_THREADS": "1"})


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


@cache
def network(
    setup: Setup, name: str = "20M", seed: int = 0, learning_rate: float | None = LEARNING_RATE
) -> Nnet:
    """None leaves the rates of a new network, at which the objective has spikes, in Kaldi too."""
    graph, xconfig, _ = NETWORKS[name]
    num_pdfs = read_graph(setup.graphs.path(graph, "den.fst")).num_pdfs
    nnet = nnet_from_xconfig(xconfig, seed, variables={"num_targets": num_pdfs})
    if learning_rate is not None:
        nnet.set_learning_rate(learning_rate)
    return nnet


@cache
def workload(name: str, num_sequences: int, setup: Setup) -> Workload:
    (folder := setup.scratch / f"step-{name}-{num_sequences}").mkdir()
    write_model(folder / "0.raw", network(setup, name))
    den_fst, examples = (
        setup.graphs.path(NETWORKS[name].graph, x) for x in ("den.fst", EXAMPLES["constrained"])
    )
    return Workload.create(folder / "0.raw", den_fst, examples, num_sequences, folder)


@cache
def our_run(name: str, num_sequences: int, setup: Setup, precision: str) -> Run:
    return workload(name, num_sequences, setup).run_ours(OUR_INTERVALS, INTERVAL, f"--precision={precision}")


@cache
def _kaldi_run(name: str, num_sequences: int, setup: Setup) -> Run | None:
    work, tf32 = workload(name, num_sequences, setup), "--cuda-use-tf32-compute=true"
    return work.run_kaldi(setup.kaldi, KALDI_INTERVALS, INTERVAL, tf32) if setup.kaldi else None


def largest_gap(ours: Run, reference: Run) -> float:
    """Between the objectives of the intervals that both have, relative to the reference's."""
    return max(abs(a / b - 1) for a, b in zip(ours.objectives, reference.objectives, strict=False))


def step(name: str, num_sequences: int, precision: str, setup: Setup) -> Result:
    timed, checked = (
        (our_run(each, num_sequences, setup, precision), _kaldi_run(each, num_sequences, setup))
        for each in (name, NETWORKS[name].checked_as or name)
    )
    result = replace(_timed(*timed), error=_checked(*checked))
    limit_ms = num_sequences * _flops_of_a_sequence(network(setup, name)) / setup.flops_per_ms
    return replace(result, limit_ms=limit_ms if precision == "auto" else None)


def step_on_one_core(name: str, num_sequences: int, setup: Setup) -> Result:
    """Kaldi trains on one core. The first interval holds the natural gradient's costlier minibatches."""
    work, counts = workload(name, num_sequences, setup), (2, INITIAL_REFRESHES + 2, "--use-gpu=no")
    ours = work.run([*OURS, counts[2]], *counts[:2], os.environ | {"OMP_NUM_THREADS": "1"})
    kaldi = work.run_kaldi(setup.kaldi, *counts) if setup.kaldi else None
    return replace(_timed(ours, kaldi), error=_checked(ours, kaldi))


def _timed(ours: Run, kaldi: Run | None) -> Result:
    return Result(ours.step_ms, kaldi.step_ms if kaldi else None, peak_bytes=ours.peak_bytes)


def _checked(ours: Run, kaldi: Run | None) -> float | None:
    if kaldi is None:
        return None
    if not (gap := largest_gap(ours, kaldi)) <= TOLERANCE:
        raise ChainError(f"our objectives are {ours.objectives}, but Kaldi's {kaldi.objectives}")
    return gap


def _flops_of_a_sequence(nnet: Nnet) -> int:
    """A weight is used in three products, of two operations each, for each frame that its layer computes."""
    times = nnet.required_times(output_times([OUTPUT, XENT_OUTPUT], FRAMES, SUBSAMPLING))
    layers = nnet.updatable_components()
    return sum(
        6 * layers[node.component].parameters[0].size * len(times[name])
        for name, node in nnet.nodes.items()
        if isinstance(node, ComponentNode) and node.component in layers
    )


CASES = [
    Case("step/20M-128", partial(step, "20M", 128, "auto"), 5, 20),
    Case("step/20M-64", partial(step, "20M", 64, "auto"), 5, 20),
    Case("step/5M-64", partial(step, "5M", 64, "auto"), 5, 25),
    Case("step/cnn-128", partial(step, "cnn", 128, "auto"), 5, 20),
    Case("step/20M-128-tf32", partial(step, "20M", 128, "tf32")),
    Case("one-core/step-5M-16", partial(step_on_one_core, "5M", 16), needs_gpu=False),
]

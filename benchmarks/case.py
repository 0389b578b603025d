"""What a benchmark case is given, and what it reports."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.graphs import Graphs
from cudamatrix.blas import gemm
from cudamatrix.device import BFLOAT16, Device


class NotMeasured(Exception):
    """What a case lacks on this machine."""


@dataclass(frozen=True)
class Setup:
    graphs: Graphs
    kaldi: Path | None  # the folder of Kaldi's programs
    device: Device
    scratch: Path
    baseline: Path | None = None  # a checkout of version 0.1.0

    @cached_property
    def bytes_per_ms(self) -> float:
        """The rate of a large copy on the device, counting what it reads and what it writes."""
        source, destination = (self.device.xp.ones(1 << 28, "float32") for _ in range(2))
        return 2 * source.nbytes / median_ms(self.device, lambda: self.device.xp.copyto(destination, source))

    @cached_property
    def flops_per_ms(self) -> float:
        """The rate of a large matrix product on the device, in the precision that training takes."""
        size, dtype = 8192, BFLOAT16 if self.device.has_bfloat16 else np.dtype(np.float32)
        host = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
        a, b, c = (self.device.array(host) for _ in range(3))
        return 2 * size**3 / median_ms(self.device, lambda: gemm(c, a, b))


@dataclass(frozen=True)
class Result:
    ours_ms: float
    kaldi_ms: float | None = None
    limit_ms: float | None = None  # what the hardware needs at least
    peak_bytes: int | None = None
    error: float | None = None  # the largest: against float64, or for a step against Kaldi's objective


@dataclass(frozen=True)
class Case:
    """`must` and `aim` are the speed-ups over Kaldi that we require and that we work towards."""

    name: str
    measure: Callable[[Setup], Result]
    must: float | None = None
    aim: float | None = None
    needs_gpu: bool = True


@dataclass(frozen=True)
class Budget:
    """A figure with no rival, which must lie from `least` to `most`. `form` formats it."""

    name: str
    measure: Callable[[Setup], float]
    form: str
    least: float | None = None
    most: float | None = None
    needs_gpu: bool = True


def median_ms(device: Device, work: Callable[[], object], runs: int = 15) -> float:
    """Wall time from an idle device to an idle device, after one run to warm up."""
    times = []
    for _ in range(runs + 1):
        device.synchronize()
        start = time.perf_counter()
        work()
        device.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def gpu_seconds(gpu: Device, work: Callable[[], object], *, lead_gigabytes: int = 20) -> float:
    """The GPU's own time for one call, as a median over runs of ten.

    The calls queue up while it clears that much memory, so the host's speed does not count.
    """
    cuda, calls, times, scratch = gpu.xp.cuda, 10, [], gpu.empty(2**28)
    work()
    for _ in range(7):
        start, stop = cuda.Event(), cuda.Event()
        for _ in range(lead_gigabytes):
            gpu.fill_zero(scratch)
        work()
        start.record()
        for _ in range(calls):
            work()
        stop.record()
        stop.synchronize()
        times.append(cuda.get_elapsed_time(start, stop) / 1000 / calls)
    return statistics.median(times)

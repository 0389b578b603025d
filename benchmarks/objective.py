"""The denominator and the whole objective, beside Kaldi's. Each result is checked before it is timed.

Both sides get Gaussian outputs of deviation 2 and a leak of 0.1, and are timed on the host from call to
finished result. Kaldi's side is chain-time.cc, which docs/performance.md says how to build.
"""

import json
import multiprocessing
import os
import subprocess
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.case import Case, NotMeasured, Result, Setup, gpu_seconds, median_ms
from benchmarks.graphs import EXAMPLES, read_graph
from chain.egs.example import CHAIN_EXAMPLE, read_chain_examples
from chain.egs.merging import merge_examples
from chain.errors import ChainError
from chain.io.table import TableWriter
from chain.objective import reference
from chain.objective.den_graph import DenominatorGraph
from chain.objective.denominator import DenominatorComputation
from chain.objective.eager import compute_chain_objf_and_deriv
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.numerator_split import sequence_graphs
from chain.objective.objective import ChainObjective
from chain.objective.options import ChainTrainingOptions
from chain.supervision.supervision import Supervision
from cudamatrix.device import CPU, Array, Device, as_array
from cudamatrix.matrix import CuMatrix

OPTS = ChainTrainingOptions(leaky_hmm_coefficient=0.1)
TOLERANCE = 1e-4
CHECKED_SEQUENCE = 1


def denominator(name: str, num_sequences: int, frames: int, setup: Setup) -> Result:
    """Clearing the derivative, then `DenominatorComputation` from its construction to its `backward`."""
    path = setup.graphs.path(name, "den.fst")
    graph = read_graph(path)
    return replace(
        _time_denominator(setup.device, path, num_sequences, frames),
        kaldi_ms=_kaldi(setup.kaldi, path, graph.num_pdfs, num_sequences, frames).get("denominator_ms"),
        limit_ms=_least_bytes(graph, num_sequences * frames, matrices=2) / setup.bytes_per_ms,
    )


def denominator_on_one_core(name: str, num_sequences: int, frames: int, setup: Setup) -> Result:
    path = setup.graphs.path(name, "den.fst")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_time_on_one_core, path, num_sequences, frames).result()
    words = "--use-gpu=no", "--runs=1", path, read_graph(path).num_pdfs, num_sequences, frames
    return replace(result, kaldi_ms=_kaldi(setup.kaldi, *words).get("denominator_ms"))


def objective(kind: str, how: str, setup: Setup) -> Result:
    """how: "call" is `compute_chain_objf_and_deriv` on a `Supervision`, so includes the host's work on it.

    "prepared" is what a training step runs, a background thread having packed and uploaded the numerators.
    "torch" is `ChainLoss` and its backward pass, with an xent output, since the call gives both derivatives.
    """
    device, path = setup.device, setup.graphs.path("large", "den.fst")
    graph, (supervision, merged) = read_graph(path), _minibatch(kind, setup)
    count, frames = supervision.num_sequences, supervision.frames_per_sequence
    scores = _scores(graph, count * frames)
    numerator = sequence_graphs(supervision)[CHECKED_SEQUENCE]
    expected = reference.objective(OPTS, graph.fst, numerator, scores[CHECKED_SEQUENCE::count]).deriv

    expected = -expected if how == "torch" else expected

    makers = {"call": _call, "prepared": _prepared, "torch": _torch_loss}
    result = _time(device, lambda: makers[how](graph, supervision, device, device.array(scores)), expected)
    return replace(
        result,
        kaldi_ms=_kaldi(setup.kaldi, path, graph.num_pdfs, count, frames, merged).get("objective_ms"),
        limit_ms=_least_bytes(graph, count * frames, matrices=3) / setup.bytes_per_ms,
        peak_bytes=None if how == "torch" else result.peak_bytes,
    )


def torch_loss_over_call(setup: Setup) -> float:
    """The ratio of their times on the GPU, which is what they add to a step whose host runs ahead."""
    device, graph = setup.device, read_graph(setup.graphs.path("large", "den.fst"))
    supervision, _ = _minibatch("unconstrained", setup)
    output = device.array(_scores(graph, supervision.num_sequences * supervision.frames_per_sequence))
    works = (make(graph, supervision, device, output) for make in (_torch_loss, _call))
    loss, call = (gpu_seconds(device, work, lead_gigabytes=400) for work in works)
    return loss / call


@cache
def _minibatch(kind: str, setup: Setup) -> tuple[Supervision, str]:
    """Of 128 examples, and its archive for Kaldi."""
    examples = read_chain_examples(f"ark:{setup.graphs.path('large', EXAMPLES[kind])}")
    example = merge_examples([each for _, each in islice(examples, 128)])
    with TableWriter(merged := f"ark:{setup.scratch}/{kind}.ark", CHAIN_EXAMPLE) as writer:
        writer.write("merged", example)
    return example.supervision, merged


Work = Callable[[], Array]  # returns the checked sequence's derivative [T, pdfs], as a view


def _call(graph: DenominatorGraph, supervision: Supervision, device: Device, output: Array) -> Work:
    rows = slice(CHECKED_SEQUENCE, None, supervision.num_sequences)
    return lambda: compute_chain_objf_and_deriv(OPTS, graph, supervision, output).deriv[rows]


def _prepared(graph: DenominatorGraph, supervision: Supervision, device: Device, output: Array) -> Work:
    batch = NumeratorBatch.from_supervision(supervision)
    step = ChainObjective(OPTS, graph, device, batch.num_sequences, batch.num_frames, batch.capacity)
    deriv, posteriors = (CuMatrix(device.empty(output.shape)) for _ in range(2))
    write = partial(step.write_posteriors, posteriors)
    run = partial(step.run, device.array(batch.data), CuMatrix(output), deriv, write)
    replay = device.capture(run)

    def work(keep_alive: object = run) -> Array:
        replay()
        return deriv.array[CHECKED_SEQUENCE :: batch.num_sequences]

    return work


def _torch_loss(graph: DenominatorGraph, supervision: Supervision, device: Device, output: Array) -> Work:
    if not find_spec("torch"):
        raise NotMeasured("needs PyTorch")
    import torch

    from chain.torch import ChainLoss

    scores = (
        torch.from_dlpack(output).unflatten(0, (-1, supervision.num_sequences)).transpose(0, 1).contiguous()
    )
    criterion = ChainLoss(graph, replace(OPTS, xent_regularize=0.1))
    xent = scores.log_softmax(2).requires_grad_()

    def work() -> Array:
        loss = criterion(scores.requires_grad_(), supervision, xent, reduction="sum")
        return torch.autograd.grad(loss, (scores, xent))[0][CHECKED_SEQUENCE]

    return work


def _time_on_one_core(path: Path, num_sequences: int, frames: int) -> Result:
    os.environ["OMP_NUM_THREADS"] = "1"
    return _time_denominator(CPU, path, num_sequences, frames)


def _time_denominator(device: Device, path: Path, num_sequences: int, frames: int) -> Result:
    graph, rows = read_graph(path), slice(CHECKED_SEQUENCE, None, num_sequences)
    scores = _scores(graph, num_sequences * frames)

    def make() -> Work:
        output, deriv = device.array(scores), device.empty(scores.shape)

        def work() -> Array:
            device.fill_zero(deriv)
            computation = DenominatorComputation(OPTS, graph, num_sequences, output)
            computation.forward()
            computation.backward(-1.0, deriv)
            return deriv[rows]

        return work

    expected = reference.denominator(graph.fst, graph.initial_probs, scores[rows], OPTS.leaky_hmm_coefficient)
    return _time(device, make, -expected.occupancy)


def _time(device: Device, make: Callable[[], Work], expected: np.ndarray) -> Result:
    """Peak memory counts the output and the derivatives too."""
    if device.is_gpu:
        pool = device.xp.get_default_memory_pool()
        pool.free_all_blocks()
        before, work = pool.total_bytes(), make()
        actual, peak = work(), pool.total_bytes() - before
    else:
        make()()  # compiles
        tracemalloc.start()
        work = make()
        actual, peak = work(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    error = float(np.abs(device.to_host(as_array(actual)) - expected).max())
    if not error <= TOLERANCE:
        raise ChainError(f"the derivative is {error:g} from the float64 reference, beyond {TOLERANCE:g}")
    return Result(median_ms(device, work, 15 if device.is_gpu else 5), peak_bytes=peak, error=error)


def _scores(graph: DenominatorGraph, rows: int) -> np.ndarray:
    return 2 * np.random.default_rng(0).standard_normal((rows, graph.num_pdfs), np.float32)


def _least_bytes(graph: DenominatorGraph, rows: int, matrices: int) -> int:
    """Each matrix of the output's shape is read or written once, and the alphas are written and read."""
    return 4 * rows * (matrices * graph.num_pdfs + 2 * graph.num_states)


@cache
def _kaldi(folder: Path | None, *words: object) -> dict[str, float]:
    if folder is None or not (folder / "chain-time").exists():
        return {}
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([folder / "chain-time", *map(str, words)], env=env, capture_output=True, text=True)
    if done.returncode:
        raise ChainError(f"{folder}/chain-time exited with {done.returncode}: {done.stderr.strip()[-300:]}")
    return json.loads(done.stdout.splitlines()[-1])


CASES = [
    *(Case(f"objective/{kind}", partial(objective, kind, "prepared"), 4, 10) for kind in EXAMPLES),
    *(Case(f"objective-call/{kind}", partial(objective, kind, "call"), 4, 10) for kind in EXAMPLES),
    Case("torch-loss/unconstrained", partial(objective, "unconstrained", "torch")),
    Case("denominator/large", partial(denominator, "large", 128, 50), 6.5, 10),
    Case("denominator/large-64", partial(denominator, "large", 64, 50)),
    Case("denominator/small", partial(denominator, "small", 128, 50), 5, 12),
    Case("denominator/medium", partial(denominator, "medium", 128, 50), 5, 12),
    Case("denominator/wsj", partial(denominator, "wsj", 128, 700), 5, 12),
    Case("denominator/xlarge", partial(denominator, "xlarge", 128, 50), 4, 8),
    Case("one-core/large-64", partial(denominator_on_one_core, "large", 64, 50), 6, 15, needs_gpu=False),
]

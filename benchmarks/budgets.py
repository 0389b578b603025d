"""What the step's speed must not cost: memory, accuracy, start-up time, or the rest of `chain-train`."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from benchmarks.case import Budget, Setup
from benchmarks.corpus import CHAIN_TRAIN, frames_per_second, write_corpus
from benchmarks.graphs import FRAMES
from benchmarks.objective import torch_loss_over_call
from benchmarks.step import INTERVAL, SUBSAMPLING, Workload, largest_gap, our_run, workload
from chain.errors import ChainError
from chain.nnet.model import write_model
from chain.nnet.xconfig.network import nnet_from_xconfig

NUM_SEQUENCES = 128
_HOURS, _STEPS = 2, 1000
_SEEDS = range(3)
_RECIPE_RATE = 0.00045  # with which each job of Kaldi's LibriSpeech recipe starts this network
_PHONES, _WORDS = 50, 20_000  # which give a denominator graph of about large's size


def peak_gigabytes(setup: Setup) -> float:
    return our_run(NUM_SEQUENCES, setup).peak_bytes / 1e9


def gap_from_fp32(setup: Setup) -> float:
    """The worst of several runs, each from its own random network, at the learning rate of a recipe."""
    gaps, timed = [], workload(NUM_SEQUENCES, setup)
    for seed in _SEEDS:
        nnet = nnet_from_xconfig(setup.graphs.path("large", "network.xconfig").read_text(), seed)
        nnet.set_learning_rate(_RECIPE_RATE)
        write_model(model := timed.folder / "seeded.raw", nnet)
        gaps.append(_gap(replace(timed, model=model)))
    return max(gaps)


def gap_at_initial_rates(setup: Setup) -> float:
    """At the timed step's rates the objective has spikes, which any rounding moves. So it has no bound."""
    return _gap(workload(NUM_SEQUENCES, setup))


def _gap(work: Workload) -> float:
    """The largest over the first 200 steps, between bf16's and fp32's mean objectives of an interval."""
    runs = {
        name: work.run_ours(200 // INTERVAL, INTERVAL, f"--precision={name}") for name in ("bf16", "fp32")
    }
    for name, run in runs.items():
        print(f"Objectives in {name}:", *run.objectives, file=sys.stderr)
    return largest_gap(runs["bf16"], runs["fp32"])


def seconds_to_first_step(setup: Setup) -> float:
    """From the start of the process to the end of that step."""
    our_run(NUM_SEQUENCES, setup)  # fills the kernel cache
    return workload(NUM_SEQUENCES, setup).run_ours(1, 1).first_seconds


def share_kept_by_chain_train(setup: Setup) -> float:
    """Of the step's frames per second, with the same network and tree, from a synthetic feature folder."""
    frames, xconfig = NUM_SEQUENCES * FRAMES * SUBSAMPLING, setup.graphs.path("large", "network.xconfig")
    folders = write_corpus(setup.scratch / "corpus", _HOURS, num_phones=_PHONES, num_words=_WORDS)
    options = [
        f"--xconfig={xconfig}",
        f"--tree-dir={xconfig.parent}",
        f"--minibatch-size={NUM_SEQUENCES}",
        f"--epochs={_STEPS * frames / (360_000 * _HOURS)}",
        "--flat-start-epochs=1",
        "--initial-learning-rate=0.00025",
    ]
    done = subprocess.run([*CHAIN_TRAIN, *options, *folders], capture_output=True, text=True)
    if done.returncode:
        raise ChainError(f"chain-train exited with {done.returncode}: {done.stderr.splitlines()[-1]}")
    benchmark = 1000 * frames / our_run(NUM_SEQUENCES, setup).step_ms
    return frames_per_second(setup.scratch / "corpus/exp") / benchmark


BUDGETS = [
    *(
        Budget(f"budget/torch-loss/{clock}", partial(torch_loss_over_call, clock), "{:.0%}", most=1.1)
        for clock in ("host", "gpu")
        if find_spec("torch")
    ),
    Budget("budget/gpu-memory", peak_gigabytes, "{:.2f} GB", most=6),
    Budget("budget/gap-from-fp32", gap_from_fp32, "{:.2%}", most=0.02),
    Budget("figure/gap-at-initial-rates", gap_at_initial_rates, "{:.2%}"),
    Budget("budget/first-step", seconds_to_first_step, "{:.1f} s", most=5),
    Budget("budget/chain-train", share_kept_by_chain_train, "{:.0%}", least=0.8),
]

"""The step's gain over version 0.1.0, and what it must not cost: memory, accuracy or the rest of a run."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.case import Budget, NotMeasured, Setup
from benchmarks.corpus import CHAIN_TRAIN, frames_per_second, importing_from, write_corpus
from benchmarks.graphs import FRAMES
from benchmarks.networks import NETWORKS
from benchmarks.objective import torch_loss_over_call
from benchmarks.step import INTERVAL, OUR_INTERVALS, SUBSAMPLING, largest_gap, network, our_run, workload
from chain.errors import ChainError
from chain.hmm.transition_model import TransitionModel
from chain.io.stream import read_object
from chain.io.text import SymbolTable
from chain.lang.lang import Lang
from chain.nnet.model import write_model
from chain.nnet.nnet import Nnet

NUM_SEQUENCES = 128
_HOURS, _STEPS = 2, 1000
_SEEDS = range(3)
_PHONES, _WORDS = 50, 20_000  # which give a denominator graph of about large's size


def gain_over_baseline(name: str, num_sequences: int, setup: Setup) -> float:
    if setup.baseline is None:
        raise NotMeasured("needs --baseline")
    program = sys.executable, str(setup.baseline / "bin/nnet3-chain-train")
    environment = importing_from(setup.baseline)
    before = workload(name, num_sequences, setup).run(program, OUR_INTERVALS, INTERVAL, environment)
    return before.step_ms / our_run(name, num_sequences, setup, "auto").step_ms


def peak_gigabytes(setup: Setup) -> float:
    return (our_run("20M", NUM_SEQUENCES, setup, "auto").peak_bytes or 0) / 1e9


def gap_from_fp32(setup: Setup) -> float:
    """The worst of several runs, each from its own random network."""
    return max(_gap(network(setup, seed=seed), setup) for seed in _SEEDS)


def gap_at_initial_rates(setup: Setup) -> float:
    """Any rounding moves the spikes of such a run, so this figure has no bound."""
    return _gap(network(setup, learning_rate=None), setup)


def _gap(nnet: Nnet, setup: Setup) -> float:
    """The largest over the first 200 steps, between bf16's and fp32's mean objectives of an interval."""
    work = replace(workload("20M", NUM_SEQUENCES, setup), model=setup.scratch / "compared.raw")
    write_model(work.model, nnet)
    runs = {
        name: work.run_ours(200 // INTERVAL, INTERVAL, f"--precision={name}") for name in ("bf16", "fp32")
    }
    for name, run in runs.items():
        print(f"Objectives in {name}:", *run.objectives, file=sys.stderr)
    return largest_gap(runs["bf16"], runs["fp32"])


def seconds_to_first_step(setup: Setup) -> float:
    """From the start of the process to the end of that step."""
    our_run("20M", NUM_SEQUENCES, setup, "auto")  # fills the kernel cache
    return workload("20M", NUM_SEQUENCES, setup).run_ours(1, 1).first_seconds


def _large_tree(setup: Setup, lang: Lang) -> Path:
    """A folder with the large graph's tree, whose first phones get the names of the lang folder's."""
    (folder := setup.scratch / "tree").mkdir()
    for name in ("tree", "0.trans_mdl"):
        shutil.copyfile(setup.graphs.path("large", name), folder / name)
    last = int(read_object(folder / "0.trans_mdl", TransitionModel.read).phone.max())
    names = [*map(lang.phones.symbol, lang.real_phones)]
    SymbolTable(["<eps>", *names, *(f"unused{n}" for n in range(len(names), last))]).write(
        folder / "phones.txt"
    )
    return folder


def share_kept_by_chain_train(setup: Setup) -> float:
    """Of the step's frames per second, with the same network and tree, from a synthetic feature folder."""
    frames, xconfig = NUM_SEQUENCES * FRAMES * SUBSAMPLING, setup.scratch / "network.xconfig"
    xconfig.write_text(NETWORKS["20M"].xconfig)
    folders = write_corpus(setup.scratch / "corpus", _HOURS, num_phones=_PHONES, num_words=_WORDS)
    tree_dir = _large_tree(setup, Lang.read(folders[1]))
    options = [
        f"--xconfig={xconfig}",
        f"--tree-dir={tree_dir}",
        f"--minibatch-size={NUM_SEQUENCES}",
        f"--epochs={_STEPS * frames / (360_000 * _HOURS)}",
        "--initial-learning-rate=0.00025",
    ]
    done = subprocess.run([*CHAIN_TRAIN, *options, *folders], capture_output=True, text=True)
    if done.returncode:
        raise ChainError(f"chain-train exited with {done.returncode}: {done.stderr.splitlines()[-1]}")
    benchmark = 1000 * frames / our_run("20M", NUM_SEQUENCES, setup, "auto").step_ms
    return frames_per_second(setup.scratch / "corpus/exp") / benchmark


BUDGETS = [
    Budget("gain/20M-128", partial(gain_over_baseline, "20M", 128), "{:.2f}x", least=1.3),
    Budget("gain/5M-64", partial(gain_over_baseline, "5M", 64), "{:.2f}x", least=1.4),
    Budget("gain/cnn-128", partial(gain_over_baseline, "cnn", 128), "{:.2f}x", least=1.7),
    Budget("budget/torch-loss", torch_loss_over_call, "{:.0%}", most=1.1),
    Budget("budget/gpu-memory", peak_gigabytes, "{:.2f} GB", most=6),
    Budget("budget/gap-from-fp32", gap_from_fp32, "{:.2%}", most=0.02),
    Budget("figure/gap-at-initial-rates", gap_at_initial_rates, "{:.2%}"),
    Budget("budget/first-step", seconds_to_first_step, "{:.1f} s", most=5),
    Budget("budget/chain-train", share_kept_by_chain_train, "{:.0%}", least=0.8),
]

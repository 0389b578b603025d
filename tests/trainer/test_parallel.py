"""Training on several MPI ranks."""

import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.experiment.metrics import ProgressRecord, read_metrics
from chain.trainer.schedule import Schedule
from support.tiny import flags, train_tiny

# chain-train, whose rank 1 gets a signal before its seventh step.
SIGNALLED = """
import itertools, signal, sys
from mpi4py import MPI
from chain.cli.chain_train import main
from chain.trainer.step import Trainer

step, calls = Trainer.step, itertools.count(1)

def watched(*arguments, **keywords):
    if MPI.COMM_WORLD.rank == 1 and next(calls) == 7:
        signal.raise_signal({number:d})
    step(*arguments, **keywords)

Trainer.step = watched
sys.exit(main())
"""


@pytest.fixture(scope="module")
def mpirun(command_env):
    """Run `chain-train` on so many ranks, and return its log."""
    if not (shutil.which("mpirun") and find_spec("mpi4py")):
        (pytest.fail if os.environ.get("CHAIN_REQUIRE_KALDI") else pytest.skip)("needs mpirun and mpi4py")
    permissions = ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"]
    env = command_env | {f"OMPI_{name}": "1" for name in permissions}

    def run_job(ranks, *arguments, program=("chain-train",), succeeds=True):
        words = ["mpirun", "-n", str(ranks), *program, *flags(), *arguments]
        job = subprocess.run(words, env=env, capture_output=True, text=True, timeout=300)
        assert (job.returncode == 0) == succeeds and "Traceback" not in job.stderr, job.stderr
        return job.stderr

    return run_job


@pytest.fixture(scope="module")
def two_ranks(mpirun, tiny_corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    mpirun(2, tiny_corpus.data, tiny_corpus.lang, folder)
    return folder


def rounds(exp_dir):
    return [r for r in read_metrics(exp_dir) if isinstance(r, ProgressRecord) and r.stage == "training"]


@given(st.integers(1, 5000), st.integers(1, 70), st.none() | st.integers(1, 200), st.data())
def test_each_step_from_any_place_goes_to_one_rank(num_steps, num_ranks, period, data):
    schedule = Schedule(num_steps, 0.1, 0.01, 0.3, 0.2, 20_000_000, num_ranks, period)
    start = done = data.draw(st.integers(0, num_steps))
    taken, ends = [[] for _ in range(num_ranks)], []
    while span := schedule.span(done):
        for rank, steps in enumerate(taken):
            steps += schedule.share(span, rank)
        ends.append(done := span.stop)
    assert taken == [[s for s in range(start, num_steps) if s % num_ranks == r] for r in range(num_ranks)]
    assert {step for step in range(start + 1, num_steps + 1) if schedule.ends_round(step)} <= set(ends)


def test_two_ranks_share_the_work(two_ranks, tiny_experiment):
    def frames(records):
        seconds = [0, *(record.seconds for record in records)]
        return sum(
            r.frames_per_second * (r.seconds - since) for r, since in zip(records, seconds, strict=False)
        )

    ours, alone = rounds(two_ranks), rounds(tiny_experiment)
    assert [record.step for record in ours] == [record.step for record in alone]
    assert frames(ours) == pytest.approx(frames(alone))
    assert (two_ranks / "final.mdl").read_bytes() != (tiny_experiment / "final.mdl").read_bytes()


def test_two_ranks_learn_as_one_does(mpirun, two_ranks, tiny_corpus, tiny_experiment, tmp_path):
    """On average over seeds, since one run of 60 steps varies by as much as the bound."""
    runs = [(two_ranks, tiny_experiment)]
    for seed in (1, 2):
        mpirun(2, f"--srand={seed}", tiny_corpus.data, tiny_corpus.lang, folder := tmp_path / f"two{seed}")
        runs.append((folder, train_tiny(tiny_corpus, tmp_path / f"one{seed}", srand=seed)))
    ours, alone = np.mean(
        [[[r.train_objective for r in rounds(run)] for run in pair] for pair in runs], axis=0
    )
    assert ours[-1] == pytest.approx(alone[-1], abs=(alone[-1] - alone[0]) / 4)


def test_a_lost_rank_ends_the_job_which_resumes_exactly(mpirun, two_ranks, tiny_corpus, tmp_path):
    arguments = "--checkpoint-seconds=0", tiny_corpus.data, tiny_corpus.lang, tmp_path
    for number, expected in ((signal.SIGKILL, "step 10/"), (signal.SIGTERM, "saved after step 26")):
        program = sys.executable, "-c", SIGNALLED.format(number=number)
        assert expected in mpirun(2, *arguments, program=program, succeeds=False)
        assert not (tmp_path / "final.mdl").exists()
    other = shutil.copytree(tmp_path, tmp_path.with_name("three_ranks"))
    assert "resuming after step" in mpirun(2, *arguments)
    assert (tmp_path / "final.mdl").read_bytes() == (two_ranks / "final.mdl").read_bytes()
    assert [r.train_objective for r in rounds(tmp_path)] == [r.train_objective for r in rounds(two_ranks)]

    log = mpirun(3, *arguments[:-1], other)
    assert "over 3 ranks" in log and "resuming after step" in log
    assert rounds(other)[-1].step == rounds(two_ranks)[-1].step
    assert rounds(other)[-1].train_objective > rounds(other)[1].train_objective


def test_an_error_on_rank_0_ends_every_rank(mpirun, tiny_corpus, tmp_path):
    log = mpirun(2, tmp_path / "absent", tiny_corpus.lang, tmp_path / "exp", succeeds=False)
    assert log.count("ERROR (chain-train)") == 1 and "absent" in log


def test_ranks_that_cannot_find_each_other_are_refused(tiny_corpus, tmp_path, command_env):
    words = ["chain-train", tiny_corpus.data, tiny_corpus.lang, tmp_path / "exp"]
    done = subprocess.run(
        words, env=command_env | {"SLURM_STEP_NUM_TASKS": "2"}, capture_output=True, text=True
    )
    assert done.returncode == 255 and "SLURM_STEP_NUM_TASKS=2 says" in done.stderr
    assert not (tmp_path / "exp").exists()

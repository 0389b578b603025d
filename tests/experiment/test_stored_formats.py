"""Folders of each released format still resume and decode.

`PYTHONPATH=.:tests python tests/experiment/test_stored_formats.py` stores those of the current format. Run it
once, when FORMAT_VERSION goes up; the archives of earlier formats never change.
"""

import contextlib
import itertools
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from chain import train
from chain.experiment.metrics import ProgressRecord, read_metrics
from chain.experiment.record import FORMAT_VERSION
from chain.nnet.model import read_nnet
from chain.trainer.step import Trainer
from support.tiny import make_tiny_corpus

STORED = Path(__file__).parent / "stored"
OPTIONS = {"use_gpu": "no", "dim": 16, "bottleneck_dim": 8, "layers": 1, "leaves": 20, "speed_perturb": False}
OPTIONS |= {"epochs": 20, "flat_start_epochs": 12, "minibatch_size": 8, "initial_learning_rate": 0.02}
STEPS_LEFT = 3


def count_steps(folder, stop_at=None):
    step, counter = Trainer.step, itertools.count(1)

    def counted(trainer, prepared, learning_rate):
        if next(counter) == stop_at:
            signal.raise_signal(signal.SIGINT)
        step(trainer, prepared, learning_rate)

    with mock.patch.object(Trainer, "step", counted):
        train("train", "lang", folder, **OPTIONS)
    return next(counter) - 1


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / f"format-{request.param}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def test_a_stopped_run_goes_on_from_its_checkpoint(stored):
    assert count_steps("stopped") == STEPS_LEFT
    ours, theirs = (read_nnet(f"{name}/final.mdl").updatable_components() for name in ("stopped", "finished"))
    for name, component in theirs.items():
        np.testing.assert_allclose(ours[name].parameters[0], component.parameters[0], atol=1e-4)


@pytest.mark.parametrize("lost", [["chunk_examples"], ["chunk_examples", "../normalization.fst"]])
def test_a_run_that_stopped_before_training_keeps_its_recipe(stored, lost, caplog):
    """With its tree it also keeps its alignments, and so trains as the finished run did."""
    for name in ["training_checkpoint.npz", *lost]:
        Path("stopped/work", name).unlink()
    steps = count_steps("stopped")
    rounds = [
        r for r in read_metrics(Path("finished")) if isinstance(r, ProgressRecord) and r.stage == "training"
    ]
    assert Path("stopped/network.xconfig").read_text() == Path("finished/network.xconfig").read_text()
    assert steps == rounds[0].num_steps
    assert ("alignment starts again" in caplog.text) == (len(lost) > 1 and stored == 1)
    if len(lost) == 1:  # later rounds drift apart from the rounding of the machine that stored them
        first = next(
            r
            for r in read_metrics(Path("stopped"))
            if isinstance(r, ProgressRecord) and r.stage == "training"
        )
        assert first.train_objective == pytest.approx(rounds[0].train_objective, rel=1e-4)


def test_a_finished_run_stays_finished_and_decodes(stored, run):
    assert count_steps("finished") == 0
    run("chain-make-graph", "lang", "lm.arpa", "finished", "graph")
    run("chain-decode", "--use-gpu=no", "finished", "graph", "train", "decode")
    assert float(Path("decode/wer").read_text().split()[1]) < 20


def store():
    def anonymous(member):
        is_lock = member.name.endswith(".lock")  # which names the machine
        return None if is_lock else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make_tiny_corpus(Path())
        with contextlib.suppress(KeyboardInterrupt):
            count_steps("stopped", stop_at=count_steps("finished") - STEPS_LEFT)
        with tarfile.open(STORED / f"format-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            for name in ("train", "lang", "lm.arpa", "stopped", "finished"):
                archive.add(name, filter=anonymous)


if __name__ == "__main__":
    store()

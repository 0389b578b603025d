"""Stopping, resuming, and faults in the middle of training."""

import dataclasses
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
import soundfile

from chain.errors import ChainError, DataError, FormatError
from chain.experiment.lock import locked
from chain.experiment.metrics import ProgressRecord, read_metrics
from chain.options import option
from chain.pipeline.options import TrainOptions
from chain.trainer.checkpoint import Checkpoint
from chain.trainer.step import Trainer
from support.audio import write_files
from support.tiny import flags, train_tiny

FLAT = {"flat_start_only": True, "leaves": None, "speed_perturb": False}


def same_model(first, second):
    return (first / "final.mdl").read_bytes() == (second / "final.mdl").read_bytes()


def curve(exp_dir):
    rounds = [record for record in read_metrics(exp_dir) if isinstance(record, ProgressRecord)]
    return [dataclasses.replace(record, seconds=0, frames_per_second=0) for record in rounds]


def before_steps(monkeypatch, action):
    """Call `action(count, prepared)` before each training step; `count` goes on over stages and runs."""
    step, calls = Trainer.step, []

    def watched(trainer, prepared, learning_rate):
        calls.append(None)
        action(len(calls), prepared)
        step(trainer, prepared, learning_rate)

    monkeypatch.setattr(Trainer, "step", watched)


def test_interrupts_save_and_the_run_ends_the_same(tiny_corpus, tiny_experiment, tmp_path, monkeypatch):
    final = curve(tiny_experiment)[-1].num_steps
    moments = (1, 10, 23, final - 3, final)
    before_steps(monkeypatch, lambda count, _: count in moments and signal.raise_signal(signal.SIGINT))
    for step in moments:
        with pytest.raises(KeyboardInterrupt):
            train_tiny(tiny_corpus, tmp_path)
        assert Checkpoint.load(tmp_path / "work/training_checkpoint.npz").step == step
        assert len(list(tmp_path.glob("work/*checkpoint*"))) == 1
    train_tiny(tiny_corpus, tmp_path)
    assert same_model(tmp_path, tiny_experiment)
    assert curve(tmp_path) == curve(tiny_experiment)


def test_sigterm_and_sigkill_of_the_command(tiny_corpus, tiny_experiment, tmp_path, command_env):
    def stop(number, after, *options):
        words = ["chain-train", *flags(), *options, tiny_corpus.data, tiny_corpus.lang, tmp_path]
        with subprocess.Popen(words, env=command_env, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if after in line)
            process.send_signal(number)
            rest = process.stderr.read()
        assert process.returncode in (-number, 128 + number)
        return rest

    assert "saved after step" in stop(signal.SIGTERM, "training: step")
    stop(signal.SIGKILL, "training: step 30/", "--checkpoint-seconds=0")
    (tmp_path / ".final.mdl.0123.tmp").touch()
    train_tiny(tiny_corpus, tmp_path)
    assert same_model(tmp_path, tiny_experiment)
    assert curve(tmp_path) == curve(tiny_experiment)
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_finished_run_is_left_as_it_is(tiny_corpus, tiny_experiment, tmp_path):
    copy = shutil.copytree(tiny_experiment, tmp_path / "moved")
    written = (copy / "final.mdl").stat().st_mtime_ns
    train_tiny(tiny_corpus, copy, checkpoint_seconds=5)
    assert (copy / "final.mdl").stat().st_mtime_ns == written


def test_changed_options_are_refused_with_the_difference(tiny_corpus, tiny_experiment, tmp_path):
    with pytest.raises(ChainError, match=r"--srand was 0 and is 1; --epochs was 6.0 and is unset"):
        train_tiny(tiny_corpus, shutil.copytree(tiny_experiment, tmp_path / "exp"), srand=1, epochs=None)


def test_changed_data_is_refused_with_the_difference(tiny_corpus, tiny_experiment, tmp_path):
    data = shutil.copytree(tiny_corpus.data, tmp_path / "data")
    samples, rate = soundfile.read(data / "u05.wav")
    soundfile.write(data / "u05.wav", samples / 2, rate)
    wavs = (data / "wav.scp").read_text().replace(str(tiny_corpus.data), str(data)).splitlines()
    text = (data / "text").read_text().splitlines()
    write_files(data, {"wav.scp": wavs[1:], "text": [text[1] + " am", *text[2:]]})
    message = r"gone or unusable \(u00\); .* other words \(u01\); .* other audio or features \(u05\)"
    with pytest.raises(ChainError, match=message):
        train_tiny(
            dataclasses.replace(tiny_corpus, data=data), shutil.copytree(tiny_experiment, tmp_path / "exp")
        )


def test_a_second_run_is_refused(tiny_corpus, tmp_path):
    with locked(tmp_path), pytest.raises(ChainError, match=f"in use by process {os.getpid()}"):
        train_tiny(tiny_corpus, tmp_path)


def test_a_damaged_checkpoint_is_named(tmp_path):
    path = tmp_path / "checkpoint.npz"
    Checkpoint(3, 1.5, 2, {"a/b": np.arange(1000)}).save(path)
    assert Checkpoint.load(path).trainer["a/b"].sum() == 499_500
    whole = path.read_bytes()
    for damaged in (b"", whole[:-30], whole[:2000] + b"\xff" + whole[2001:]):
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"checkpoint.npz: is damaged"):
            Checkpoint.load(path)


def test_minibatches_that_do_not_fit_are_split(tiny_corpus, tmp_path, monkeypatch, caplog):
    trained = []

    def with_little_memory(_, prepared):
        if prepared.shape.num_sequences > 3:
            raise MemoryError
        trained.append(prepared.shape.num_sequences)

    before_steps(monkeypatch, with_little_memory)
    train_tiny(tiny_corpus, tmp_path, **FLAT, epochs=8)
    assert sum(trained) == 8 * 22
    assert "Out of memory" in caplog.text
    assert curve(tmp_path)[0].train_objective < curve(tmp_path)[-1].train_objective < 0


def test_no_room_for_one_sequence_is_an_error(tiny_corpus, tmp_path, monkeypatch):
    before_steps(monkeypatch, lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(ChainError, match="out of memory for one sequence"):
        train_tiny(tiny_corpus, tmp_path, **FLAT)


@pytest.mark.parametrize("period, stops", [(10, False), (2, True)])
def test_bad_gradients_are_skipped_unless_frequent(tiny_corpus, tmp_path, monkeypatch, period, stops):
    def poison(count, prepared):
        if count % period == 0:
            prepared.inputs["input"][:] = np.nan

    before_steps(monkeypatch, poison)
    if stops:
        with pytest.raises(DataError, match="5 of 10 steps were skipped"):
            train_tiny(tiny_corpus, tmp_path, **FLAT)
        assert not (tmp_path / "final.mdl").exists()
    else:
        train_tiny(tiny_corpus, tmp_path, **FLAT)
        assert curve(tmp_path)[0].skipped_steps == 1
        assert curve(tmp_path)[0].valid_objective < curve(tmp_path)[-1].valid_objective < 0


def test_a_resumed_run_keeps_its_defaults_whatever_they_have_become(
    tiny_corpus, tiny_experiment, tmp_path, monkeypatch
):
    train_tiny(tiny_corpus, tmp_path, prepare_only=True)
    later = dataclasses.make_dataclass(
        "Later",
        [("average_last", float, option(0.6, "")), ("novel", int, option(1, ""))],
        bases=(TrainOptions,),
        frozen=True,
    )
    for module in ("pipeline", "settings"):
        monkeypatch.setattr(f"chain.pipeline.{module}.TrainOptions", later)
    monkeypatch.setattr("chain.pipeline.recipe._DECAY", 3)
    monkeypatch.setattr("chain.pipeline.network.FULL_RATE_LAYERS", -1)
    train_tiny(tiny_corpus, tmp_path)
    assert same_model(tmp_path, tiny_experiment)


def test_a_refused_run_changes_nothing(tiny_corpus, tiny_experiment, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}

    folder = shutil.copytree(tiny_experiment, tmp_path / "exp")
    (folder / "skipped.txt").write_text("u99 was unreadable\n")
    before = contents()
    with pytest.raises(ChainError, match="was begun with other"):
        train_tiny(dataclasses.replace(tiny_corpus, data=tiny_corpus.test), folder)
    assert contents() == before


def test_a_damaged_final_model_is_named(tiny_corpus, tiny_experiment, tmp_path):
    os.truncate(shutil.copytree(tiny_experiment, tmp_path / "exp") / "final.mdl", 5000)
    with pytest.raises(FormatError, match=r"final\.mdl"):
        train_tiny(tiny_corpus, tmp_path / "exp")


def test_a_folder_whose_data_was_refused_can_be_used_again(tiny_corpus, tmp_path):
    data = shutil.copytree(tiny_corpus.data, tmp_path / "data")
    for kept in (5, 6):
        write_files(data, {"text": (tiny_corpus.data / "text").read_text().splitlines()[:kept]})
        with pytest.raises(DataError, match="without a transcript"):
            train_tiny(dataclasses.replace(tiny_corpus, data=data), tmp_path / "exp")
        assert len((tmp_path / "exp/skipped.txt").read_text().splitlines()) == 24 - kept
    assert (train_tiny(tiny_corpus, tmp_path / "exp", prepare_only=True) / "skipped.txt").read_text() == ""


@pytest.mark.parametrize("name", ["conf/mfcc.conf", "network.xconfig", "skipped_mine.txt", "work/notes"])
def test_the_users_files_in_a_new_folder_are_kept(tiny_corpus, tmp_path, name):
    write_files(tmp_path, {name: ["mine"]})
    with pytest.raises(ChainError, match="would be lost"):
        train_tiny(tiny_corpus, tmp_path)
    assert (tmp_path / name).read_text() == "mine\n"

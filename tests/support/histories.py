"""Experiment folders with made-up metrics and decodes, for the report."""

import dataclasses

from chain.experiment.metrics import MetricsLog, ProgressRecord, SkippedRecord, StageRecord
from chain.experiment.record import Record
from chain.text.scoring import Score


def progress(number, rounds, **changes):
    """Round `number`, from 1, of a stage of 8 epochs in which the objective rises in a line to 0."""
    share = number / rounds
    record = ProgressRecord(
        stage="training",
        step=10 * number,
        num_steps=10 * rounds,
        epoch=8 * share,
        seconds=30.0 * number,
        learning_rate=0.001 * 0.1**share,
        dropout=0.0,
        frames_per_second=20_000.0,
        train_objective=share - 1,
        train_xent=2 * share - 3,
        valid_objective=share / 2 - 1,
        valid_xent=share - 3,
        dropped_sequences=0,
        skipped_steps=0,
        parameter_change={"tdnn1.affine": 0.1 / number, "output.affine": 0.2},
    )
    return dataclasses.replace(record, **changes)


def write_history(folder, records, **settings):
    folder.mkdir(parents=True)
    log = MetricsLog(folder)
    for record in records:
        log.write(record)
    Record({f"--{name}": value for name, value in settings.items()}).write(folder)
    return folder


def write_decode(folder, references, hypotheses, weights_from=None):
    """Each of the two maps a key to its text."""
    folder.mkdir(parents=True)
    sides = ({key: tuple(text.split()) for key, text in side.items()} for side in (references, hypotheses))
    settings = {"lm_weight": 1.0, "word_ins_penalty": 0.0, "weights_from": weights_from, "data": "data/test"}
    Score.compute(*sides).write(folder, settings)


def whole_history(folder, word="one"):
    """Every kind of record and of error, with `word` wherever a user's text can be."""
    records = [
        StageRecord("data", 0.0, {"utterances": 98, "hours": 0.5, "epochs": 8}),
        SkippedRecord("data", f"without {word}", 2, 100, "utterances"),
        *(progress(n, 3, skipped_steps=1, parameter_change={word: 0.1 / n}) for n in (1, 2, 3)),
        StageRecord("training", 95.0, {"parameters": 1234, "device": word}),
    ]
    write_history(folder, records, epochs="None", pattern=word)
    references = {word: f"{word} a b c d", "u2": "e", "u3": "f g"}
    write_decode(folder / "decode", references, {word: "two a b c d h", "u3": "f g"})
    (folder / "final.mdl").touch()
    return folder

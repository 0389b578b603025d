"""Bringing the record and the scratch files of an earlier format up to date.

Format 1 did not say which options were given, nor what those that follow the corpus came to. Both follow from
its defaults, which are kept here. Options that came later get the value that does what format 1 did.
"""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from chain.batches.records import RecordFile
from chain.batches.stores import AlignmentStore
from chain.data.data_dir import DataDir
from chain.experiment.record import FORMAT_VERSION, Record
from chain.lang.lang import Lang
from chain.pipeline.alignment import ALIGNMENTS
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import sizes_and_rates
from chain.pipeline.settings import recipe_settings
from chain.pipeline.stages import has_graphs
from chain.supervision.phone_lattice import PhoneAlignment

logger = logging.getLogger(__name__)

_DEFAULTS_1 = {
    "--average-last": "0.2",
    "--backstitch-training-scale": "0.0",
    "--chunk-width": "150",
    "--constrained": "false",
    "--dropout": "0.3",
    "--flat-start-only": "false",
    "--freq-mask": "0.5",
    "--l2-regularize": "0.0",
    "--leaky-hmm-coefficient": "0.1",
    "--learning-rate-factors": "",
    "--max-param-change": "2.0",
    "--num-extra-lm-states": "2000",
    "--online-ivector-period": "10",
    "--out-of-range-regularize": "0.01",
    "--precision": "auto",
    "--resample": "false",
    "--spec-augment": "true",
    "--speed-perturb": "true",
    "--srand": "0",
    "--time-mask": "0.2",
    "--tolerance": "2",
    "--volume-perturb": "true",
    "--xent-regularize": "0.1",
}
_TABLE_1 = {
    "hours": (0.05, 0.7, 5, 100, 1000),
    "dim": (128, 384, 768, 1024, 1536),
    "bottleneck_dim": (32, 64, 96, 128, 160),
    "layers": (6, 8, 12, 13, 16),
    "leaves": (100, 200, 2000, 4000, 7000),
    "epochs": (20, 36, 24, 15, 12),
    "minibatch_size": (16, 32, 64, 128, 128),
    "initial_learning_rate": (0.003, 0.003, 0.0015, 0.0005, 0.00025),
    "parameter_l2": (0.03, 0.015, 0.015, 0.01, 0.008),
}
_LATER_OPTIONS = {
    "--convolution": "false",
    "--held-out-speakers": "false",
    "--ivector-dim": "0",
    "--lattice-beam": "0.0",
    "--noisy-copies": "0",
}
_SEGMENT_1 = np.dtype([("phone", "<i4"), ("duration", "<i4")])


def with_later_options(record: Record, num_ranks: int) -> Record:
    """What can be said before the data is read. Format 1 divided the weight decay among the ranks."""
    if record.version == FORMAT_VERSION:
        return record
    options = {name: value for name, value in record.settings.items() if name.startswith("--")}
    given = frozenset(name for name, value in options.items() if value != _DEFAULTS_1.get(name, "None"))
    settings = {name: value for name, value in record.settings.items() if value != "None"}
    later = _LATER_OPTIONS | {"--l2-regularize-factor": str(1 / num_ranks)}
    if given.isdisjoint(["--init", "--egs-dir"]):
        later["--cmvn"] = "none"
    return Record(later | settings, given, record.version)


def with_recipe(record: Record, hours: float, opts: TrainOptions) -> Record:
    """`hours` count every copy that the data holds."""
    if record.version == FORMAT_VERSION:
        return record
    return dataclasses.replace(
        record, settings=record.settings | recipe_settings(sizes_and_rates(hours, opts, _TABLE_1))
    )


def decoded_otherwise(record: Record, data: DataDir) -> set[str]:
    """The utterances in lossy formats, of which format 1 summed the samples of another decoder."""
    if record.version == FORMAT_VERSION:
        return set()
    return {
        u.key for u in data.utterances if f"{u.audio}".lower().endswith((".mp3", ".ogg", ".oga", ".opus"))
    }


def misread_lang(record: Record, lang: Lang) -> bool:
    """Format 1 took Kaldi's silence probabilities for other numbers, and its digest is of those."""
    return record.version < FORMAT_VERSION and lang.has_pauses


def migrate_folder(directory: Path, record: Record, inputs: Mapping[str, str]) -> None:
    """Of an unfinished run. The record comes last, so that a killed migration is done again."""
    if record.version == FORMAT_VERSION:
        return
    work = directory / "work"
    if not (directory / "frame_subsampling_factor").exists():  # nothing says how the features were made
        (work / "features").unlink(missing_ok=True)
    if has_graphs(directory):
        if (work / "alignments").exists():
            AlignmentStore.write(work / ALIGNMENTS, 1, _old_alignments(RecordFile(work / "alignments")))
    elif (directory / "flat_start").exists():
        logger.warning("%s: the flat-start stage no longer exists, so alignment starts again", directory)
    Record(record.settings | dict(inputs), record.given).write(directory)


def _old_alignments(store: RecordFile) -> Iterator[tuple[int, PhoneAlignment]]:
    for entry in store.index[:, None]:
        segments = store.gather(entry["offset"], entry["phones"], _SEGMENT_1)
        yield (
            int(entry["utterance"][0]),
            PhoneAlignment.without_words(segments["phone"], segments["duration"]),
        )

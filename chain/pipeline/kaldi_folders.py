"""Kaldi's tree and lattice folders, whose tables are numbered gzip files beside their model."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.io.holders import INT_VECTOR
from chain.io.lattice import COMPACT_LATTICE
from chain.io.table import Holder, read_table
from chain.pipeline.corpus import Corpus
from chain.pipeline.run import Run
from chain.supervision.phone_lattice import PhoneLattice

T = TypeVar("T")

_LENGTH_TOLERANCE = 1  # output frames by which a lattice and its features may differ


def archives(directory: Path, kind: str) -> list[Path]:
    """The files KIND.1.gz, KIND.2.gz and so on."""
    paths = sorted(directory.glob(f"{kind}.[0-9]*.gz"))
    if not paths:
        script = {"ali": "steps/nnet3/chain/build_tree.sh", "lat": "steps/align_fmllr_lats.sh"}[kind]
        raise DataError(f"{directory}: has no {kind}.1.gz; expected a folder that Kaldi's {script} made")
    return paths


def aligned_phones(tree_dir: Experiment) -> Iterator[np.ndarray]:
    model = tree_dir.transition_model
    for key, alignment in _read(tree_dir.directory, "ali", INT_VECTOR):
        if not 0 < alignment.min(initial=1) <= alignment.max(initial=1) <= model.num_transition_ids:
            raise DataError(
                f"{tree_dir.directory}: the alignment of {key} is not of {tree_dir.path('transitions')}"
            )
        yield model.phone_segments(alignment)[0]


def lattice_rate(lat_dir: Experiment, factor: int) -> int:
    """Frames of the lattices for each output frame. Those of a chain model are subsampled already."""
    if not (lat_dir.directory / "frame_subsampling_factor").exists():
        return factor
    if factor % lat_dir.frame_subsampling_factor:
        raise DataError(
            f"{lat_dir.directory}: its frame_subsampling_factor does not divide the model's {factor}"
        )
    return factor // lat_dir.frame_subsampling_factor


def phone_lattices(run: Run, corpus: Corpus, lat_dir: Experiment) -> Iterator[tuple[int, PhoneLattice]]:
    """Those of the corpus's utterances, with their numbers."""
    numbers = {utterance.key: number for number, utterance in enumerate(corpus.data.utterances)}
    skipped, rate = dict.fromkeys(numbers, "have no lattice"), lattice_rate(lat_dir, corpus.factor)
    for key, words in _read(lat_dir.directory, "lat", COMPACT_LATTICE):
        if key not in skipped:
            continue
        try:
            lattice = PhoneLattice.from_words(words, lat_dir.transition_model)
        except DataError as error:
            raise DataError(f"{lat_dir.directory}: {key}: {error}") from None
        if abs(-(-lattice.num_frames // rate) - corpus.output_frames(numbers[key])) > _LENGTH_TOLERANCE:
            skipped[key] = "have a lattice of another length"
        else:
            del skipped[key]
            yield numbers[key], lattice
    run.report_skipped("lattices", skipped, len(numbers), "utterances")


def _read(directory: Path, kind: str, holder: Holder[T]) -> Iterator[tuple[str, T]]:
    for path in archives(directory, kind):
        yield from read_table(f"ark:gzip -dc < {shlex.quote(str(path))} |", holder)

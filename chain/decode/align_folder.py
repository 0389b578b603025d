"""Aligning a data folder. The output folder gets

ali.1.gz                a transition-id for each output frame; with num_jobs, final.mdl, tree, phones.txt
                        and frame_subsampling_factor, this is an alignment folder of Kaldi's
words.ctm, phones.ctm   RECORDING 1 START DURATION TOKEN, in seconds from the start of the recording
skipped.txt             the utterances that were not aligned, and why
"""

import gzip
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from chain.data.check import write_skipped
from chain.data.data_dir import DataDir, Utterance
from chain.data.features import network_inputs
from chain.decode.align import Aligner, Alignment
from chain.decode.model import Model, ModelOptions, needs_of
from chain.errors import DataError
from chain.graph.folders import updated_directory
from chain.graph.lang import Lang
from chain.graph.supervision_compiler import SupervisionCompiler
from chain.io.files import open_output
from chain.io.holders import INT_VECTOR
from chain.io.text import write_lines

logger = logging.getLogger(__name__)

Aligned = list[tuple[Utterance, Alignment]]


def align_folder(exp_dir: Path, lang_dir: Path, data_dir: Path, out_dir: Path, opts: ModelOptions) -> None:
    data, lang = DataDir.read(data_dir), Lang.read(lang_dir)
    model = Model(exp_dir, opts, ("tree", *needs_of(data)))
    experiment = model.experiment
    if out_dir.resolve() in (path.resolve() for path in (experiment.directory, lang_dir, data_dir)):
        raise DataError(f"{out_dir}: is one of the inputs; name another folder for the alignments")
    experiment.check_phones(lang)
    compiler = SupervisionCompiler(lang, experiment.tree, model.transition_model)
    checked = model.check(data, lang)
    aligner = Aligner(
        model.nnet, model.transition_model, compiler, model.device, model.factor, opts.frames_per_chunk
    )
    inputs = network_inputs(checked.data, checked.front_end, opts.srand)
    aligned, skipped = [], dict(checked.skipped)
    with updated_directory(out_dir) as folder:
        for item, alignment in aligner.align(
            (item, lang.word_ids(item.utterance.words or ())) for item in inputs
        ):
            if alignment is None:
                skipped[item.utterance.key] = "no path through its words has its length"
            else:
                aligned.append((item.utterance, alignment))
        if not aligned:
            raise DataError(
                f"{data_dir}: no utterance could be aligned; check the transcripts and {lang_dir}"
            )
        _write_kaldi_folder(folder, aligned, model, lang)
        _write_ctms(folder, aligned, lang, model.factor * checked.front_end.frame_seconds)
        write_skipped(folder / "skipped.txt", skipped)
    logger.info("Aligned %d utterances to %s; %d skipped", len(aligned), out_dir, len(skipped))


def word_spans(phones: Sequence[int], words: Sequence[int], lang: Lang) -> list[tuple[int, int]]:
    """The range of `phones` that spells each word. Any others are optional silence."""
    layers: list[dict[int, tuple[int, int]]] = [{0: (0, 0)}]  # a word's end: its start, the last one's end
    for word in words:
        ends: dict[int, tuple[int, int]] = {}
        for before in layers[-1]:
            has_silence = before < len(phones) and phones[before] == lang.optional_silence
            for start in range(before, before + 1 + has_silence):
                for spelling, _ in lang.pronunciations[word]:
                    if tuple(phones[start : start + len(spelling)]) == spelling:
                        ends.setdefault(start + len(spelling), (start, before))
        layers.append(ends)
    spans, end = [], max(layers[-1])
    for layer in reversed(layers[1:]):
        start, before = layer[end]
        spans.append((start, end))
        end = before
    return spans[::-1]


def _write_kaldi_folder(folder: Path, aligned: Aligned, model: Model, lang: Lang) -> None:
    with open_output(folder / "ali.1.gz") as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as archive:
        for utterance, alignment in sorted(aligned, key=lambda entry: entry[0].key):
            archive.write(f"{utterance.key} ".encode())
            INT_VECTOR.store(alignment.transition_ids, cast(BinaryIO, archive), binary=True)
    write_lines(folder / "num_jobs", ["1"])
    write_lines(folder / "frame_subsampling_factor", [str(model.factor)])
    lang.phones.write(folder / "phones.txt")
    shutil.copyfile(model.experiment.path("model"), folder / "final.mdl")
    shutil.copyfile(model.experiment.path("tree"), folder / "tree")


def _write_ctms(folder: Path, aligned: Aligned, lang: Lang, frame_seconds: float) -> None:
    """A word outside the lexicon keeps its spelling in the transcript."""
    with open_output(folder / "words.ctm") as word_file, open_output(folder / "phones.ctm") as phone_file:
        for utterance, alignment in sorted(
            aligned, key=lambda entry: (entry[0].recording or entry[0].key, entry[0].start)
        ):
            name, words, phones = (
                utterance.recording or utterance.key,
                utterance.words or (),
                alignment.phones.tolist(),
            )
            times = utterance.start + frame_seconds * np.append(0, np.cumsum(alignment.durations))
            for word, (first, end) in zip(
                words, word_spans(phones, lang.word_ids(words).tolist(), lang), strict=True
            ):
                word_file.write(_ctm_line(name, times[first], times[end], word))
            for index, phone in enumerate(phones):
                phone_file.write(_ctm_line(name, times[index], times[index + 1], lang.phones.symbol(phone)))


def _ctm_line(recording: str, start: float, end: float, token: str) -> bytes:
    return f"{recording} 1 {start:.3f} {end - start:.3f} {token}\n".encode()

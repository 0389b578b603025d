"""Aligning a data folder. The output folder gets

ali.1.gz                a transition-id for each output frame; with num_jobs, final.mdl, tree, phones.txt
                        and frame_subsampling_factor, this is an alignment folder of Kaldi's
words.ctm, phones.ctm   RECORDING 1 START DURATION TOKEN, in seconds from the start of the recording
utt2mismatch            how badly each transcript fits its audio; see `chain.decode.align`
skipped.txt             the utterances that were not aligned, and why
"""

import gzip
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from chain.data.check import write_skipped
from chain.data.data_dir import DataDir, Utterance
from chain.decode.align import MISMATCH_FILE, Aligner, Alignment, write_mismatches
from chain.decode.model import Model, ModelOptions, needs_of
from chain.errors import DataError
from chain.io.files import open_output
from chain.io.folders import output_folder
from chain.io.holders import INT_VECTOR
from chain.io.stream import write_object
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.nnet.model import write_model
from chain.supervision.compiler import SupervisionCompiler

logger = logging.getLogger(__name__)

_FILES = ["ali.1.gz", "num_jobs", "final.mdl", "tree", "phones.txt", "frame_subsampling_factor"]
_FILES += ["words.ctm", "phones.ctm", "skipped.txt"]

Aligned = list[tuple[Utterance, Alignment]]
Span = tuple[str, int, int]  # a token, its first output frame and the one after its last


def align_folder(exp_dir: Path, lang_dir: Path, data_dir: Path, out_dir: Path, opts: ModelOptions) -> None:
    if out_dir.resolve() in (path.resolve() for path in (exp_dir, lang_dir, data_dir)):
        raise DataError(f"{out_dir}: is one of the inputs; name another folder for the alignments")
    with output_folder(out_dir, "alignment", _FILES, [MISMATCH_FILE]) as folder:
        data, lang = DataDir.read(data_dir), Lang.read(lang_dir)
        model = Model(exp_dir, opts, ("tree", *needs_of(data)))
        model.experiment.check_phones(lang)
        compiler = SupervisionCompiler(lang, model.experiment.tree, model.transition_model)
        aligner = Aligner(model.outputs, compiler)
        checked, inputs = model.inputs(data, folder, lang)
        aligned, skipped = [], dict(checked.skipped)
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
        write_mismatches(folder, {utterance.key: alignment.mismatch for utterance, alignment in aligned})
        write_skipped(folder / "skipped.txt", skipped)
    logger.info("Aligned %d utterances to %s; %d skipped", len(aligned), out_dir, len(skipped))


def _write_kaldi_folder(folder: Path, aligned: Aligned, model: Model, lang: Lang) -> None:
    with open_output(folder / "ali.1.gz") as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as archive:
        for utterance, alignment in sorted(aligned, key=lambda entry: entry[0].key):
            archive.write(f"{utterance.key} ".encode())
            INT_VECTOR.store(alignment.transition_ids, cast(BinaryIO, archive), binary=True)
    write_lines(folder / "num_jobs", ["1"])
    write_lines(folder / "frame_subsampling_factor", [str(model.factor)])
    lang.phones.write(folder / "phones.txt")
    write_model(folder / "final.mdl", model.experiment.model)
    write_object(folder / "tree", model.experiment.tree.write)


def _write_ctms(folder: Path, aligned: Aligned, lang: Lang, frame_seconds: float) -> None:
    def lines(spans: Callable[[Utterance, Alignment, Lang], Iterator[Span]]) -> Iterator[str]:
        for utterance, alignment in in_time:
            for token, first, end in spans(utterance, alignment, lang):
                start, duration = utterance.start + first * frame_seconds, (end - first) * frame_seconds
                yield f"{utterance.recording or utterance.key} 1 {start:.3f} {duration:.3f} {token}"

    in_time = sorted(aligned, key=lambda entry: (entry[0].recording or entry[0].key, entry[0].start))
    write_lines(folder / "words.ctm", lines(_word_spans))
    write_lines(folder / "phones.ctm", lines(_phone_spans))


def _phone_spans(_: Utterance, alignment: Alignment, lang: Lang) -> Iterator[Span]:
    bounds = [0, *np.cumsum(alignment.durations).tolist()]
    return zip(map(lang.phones.symbol, alignment.phones.tolist()), bounds, bounds[1:], strict=False)


def _word_spans(utterance: Utterance, alignment: Alignment, lang: Lang) -> Iterator[Span]:
    """A word outside the lexicon keeps its spelling."""
    words = utterance.words or ()
    return (
        (word, *span)
        for word, span in zip(words, alignment.word_spans(lang.word_ids(words), lang), strict=True)
    )

"""`chain-clean`: a data folder of the speech whose transcripts match it. The output folder also gets

utt2mismatch    the mismatch of each utterance that was short enough to be judged whole, as in `chain-align`
to_check.tsv    what was set aside, for a person to check
skipped.txt     the utterances that could not be read, and why
"""

import csv
import dataclasses
import io
import itertools
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chain.cleanup.cutting import Cutter
from chain.data.check import write_skipped
from chain.data.data_dir import DataDir, Utterance
from chain.data.features import NetworkInput
from chain.decode.align import MISMATCH_FILE, Aligner, write_mismatches
from chain.decode.model import Model, ModelOptions
from chain.decode.recover import Sources
from chain.decode.stream import Decoder
from chain.errors import DataError
from chain.g2p.model import G2p
from chain.io.background import ordered_map
from chain.io.folders import output_folder
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.lang.lexicon import Entry
from chain.lang.prepare_lang import write_lang
from chain.options import group, option
from chain.supervision.compiler import SupervisionCompiler
from chain.text.normalize import Normalizer, TextOptions, is_said
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

_ALWAYS = ("wav.scp", "text", "utt2spk", "spk2utt", MISMATCH_FILE, "to_check.tsv", "skipped.txt")
_MAYBE = ("segments", "feats.scp")
_LEAST_LIMIT, _MOST_LIMIT, _QUARTILES = 0.2, 1.5, 3
_G2P_ENTRIES = 30_000  # enough to confirm a word, though not the best guess at it


@dataclass(frozen=True)
class CleanOptions:
    max_seconds: float = option(40.0, "Longer utterances are cut into segments", minimum=15)
    max_mismatch: float | None = option(
        None,
        "Shorter ones are set aside above this mismatch. Default: from what is usual in the data",
        minimum=0,
    )
    lang: Path | None = option(None, "A lang folder of the model. Default: the lexicon inside its graph")
    graph: Path | None = option(None, "The graph folder. Default: the model's own")
    text: TextOptions = group(TextOptions())
    model: ModelOptions = group(ModelOptions())


@dataclass
class _Verdict:
    """`doubts` are rows of to_check.tsv."""

    kept: list[Utterance] = field(default_factory=list)
    doubts: list[list[object]] = field(default_factory=list)
    mismatch: float | None = None
    seconds: float = 0.0


def clean(model_dir: Path, data_dir: Path, out_dir: Path, opts: CleanOptions) -> None:
    data = dataclasses.replace(DataDir.read(data_dir), has_features=False)
    if not (data.has_audio and data.has_text):
        raise DataError(f"{data_dir}: needs wav.scp and text, since transcripts are compared with the audio")
    if out_dir.resolve() == data_dir.resolve():
        raise DataError(f"{out_dir}: is the input; name another folder for the cleaned data")
    with (
        output_folder(out_dir, "data", _ALWAYS, _MAYBE) as folder,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        model = Model(model_dir, opts.model, ("features", "tree"))
        graph_dir = opts.graph or (
            model.experiment.find("graph") if opts.lang else model.experiment.path("graph")
        )
        lang, normalizer = _lexicon(model, graph_dir, data, Path(scratch), opts)
        compiler = SupervisionCompiler(lang, model.experiment.tree, model.transition_model)
        aligner = Aligner(model.outputs, compiler)
        checked, inputs = model.inputs(data, folder)
        limit = opts.max_seconds / checked.front_end.frame_seconds
        cutter = None
        if max(checked.num_frames.values()) > limit:
            cutter = Cutter(Decoder.open(model, graph_dir), aligner, lang)

        def judge(job: tuple[NetworkInput, list[list[str]]]) -> tuple[str, _Verdict]:
            item, spoken = job
            if cutter is not None and len(item.features) > limit and any(spoken):
                return item.utterance.key, _cut(cutter, item, spoken)
            return item.utterance.key, _judge_whole(model, aligner, lang, item, spoken)

        jobs = ((item, [normalizer.words(token) for token in item.utterance.words or ()]) for item in inputs)
        verdicts = dict(sorted(ordered_map(judge, jobs, num_threads(), 2 * num_threads())))
        _set_aside(verdicts.values(), opts.max_mismatch)
        _write(folder, data, verdicts)
        write_skipped(folder / "skipped.txt", checked.skipped)
    logger.info(
        "Kept %.2f of %.2f hours, as %d utterances; %s lists the %d places that were set aside; %d skipped",
        *(sum(verdict.seconds for verdict in verdicts.values()) / 3600, checked.hours),
        *(sum(len(verdict.kept) for verdict in verdicts.values()), out_dir / "to_check.tsv"),
        *(sum(len(verdict.doubts) for verdict in verdicts.values()), len(checked.skipped)),
    )


def _lexicon(
    model: Model, graph_dir: Path | None, data: DataDir, scratch: Path, opts: CleanOptions
) -> tuple[Lang, Normalizer]:
    """The given lang folder, or the graph's words and guesses at the transcripts' other words."""
    if opts.lang is not None or graph_dir is None:
        model.experiment.check_phones(lang := Lang.read(opts.lang or ""))
        return lang, Normalizer(opts.text.language, lang.words)
    sources = Sources(model.experiment, graph_dir)
    entries = sources.dictionary.entries
    normalizer = Normalizer(opts.text.language, (entry.word for entry in entries))
    words = {word for u in data.utterances for token in u.words or () for word in normalizer.words(token)}
    normalizer.report(data.path / "text")
    if new := sorted(filter(is_said, words - normalizer.vocabulary)):
        g2p = G2p.train(entry[:2] for entry in entries[:: 1 + len(entries) // _G2P_ENTRIES])
        entries = sorted(
            [*entries, *(Entry(word, phones) for word in new for phones in g2p.pronounce(word, 3))]
        )
        logger.info(
            "Guessed the sound of %d words that the model lacks, such as: %s", len(new), " ".join(new[:10])
        )
    dictionary = dataclasses.replace(sources.dictionary, entries=entries)
    return write_lang(scratch, dictionary, True, sources.phones, graph_dir), normalizer


def _judge_whole(
    model: Model, aligner: Aligner, lang: Lang, item: NetworkInput, spoken: list[list[str]]
) -> _Verdict:
    utterance, seconds = item.utterance, len(item.features) * model.front_end.frame_seconds
    if not (words := [word for token in spoken for word in token]):
        return _Verdict(doubts=[_row(utterance, 0, seconds, "no transcript", utterance.words or ())])
    scores = model.outputs.between(item, 0, len(item.features))
    alignment = aligner.align_scores(scores, lang.word_ids(words), utterance.key)
    return _Verdict([utterance], [], np.inf if alignment is None else alignment.mismatch, seconds)


def _set_aside(verdicts: Collection[_Verdict], limit: float | None) -> None:
    """The best quarter of the data shows how well right transcripts fit this model."""
    whole = [(verdict, verdict.mismatch) for verdict in verdicts if verdict.mismatch is not None]
    if limit is None:
        usual = np.percentile([mismatch for _, mismatch in whole] or [0], 25, method="lower")
        limit = min(_LEAST_LIMIT + _QUARTILES * float(usual), _MOST_LIMIT)
    if whole:
        logger.info("Utterances with a mismatch above %.2f are set aside", limit)
    for verdict, mismatch in whole:
        if mismatch > limit:
            why = f"mismatch {mismatch:.2f}" if mismatch < np.inf else "too many words for its length"
            utterance = verdict.kept.pop()
            verdict.doubts.append(_row(utterance, 0, verdict.seconds, why, utterance.words or ()))
            verdict.seconds = 0


def _cut(cutter: Cutter, item: NetworkInput, spoken: list[list[str]]) -> _Verdict:
    utterance, verdict = item.utterance, _Verdict()
    words, owners = [word for token in spoken for word in token], [n for n, t in enumerate(spoken) for _ in t]

    def as_written(first: int, last: int) -> Iterator[str]:
        """The transcript's own tokens, but for one that is kept only in part."""
        for owner, places in itertools.groupby(range(first, last), owners.__getitem__):
            part = [words[place] for place in places]
            yield from [(utterance.words or ())[owner]] if part == spoken[owner] else part

    segments, doubts = cutter.cut(item, words)
    duration = len(item.features) * cutter.decoder.model.front_end.frame_seconds
    for first, last, start, end, _ in segments:
        key, kept = f"{utterance.key}-{round(100 * start):07}", tuple(as_written(first, last))
        start, end = (round(utterance.start + min(seconds, duration), 3) for seconds in (start, end))
        verdict.kept.append(dataclasses.replace(utterance, key=key, words=kept, start=start, end=end))
        verdict.seconds += end - start
    for first, last, start, end, heard in doubts:
        verdict.doubts.append(
            _row(utterance, start, end, "other words were heard", [*as_written(first, last)], heard)
        )
    return verdict


def _row(
    utterance: Utterance,
    start: float,
    end: float,
    why: str,
    written: Sequence[str],
    heard: Sequence[str] = (),
) -> list[object]:
    times = [f"{utterance.start + seconds:.2f}" for seconds in (start, end)]
    return [utterance.key, utterance.audio, *times, why, " ".join(written), " ".join(heard)]


def _write(folder: Path, data: DataDir, verdicts: dict[str, _Verdict]) -> None:
    if not (kept := tuple(utterance for verdict in verdicts.values() for utterance in verdict.kept)):
        raise DataError(f"{data.path}: no transcript matches its audio; check them, and the model's language")
    dataclasses.replace(data, utterances=kept).write(folder)
    write_mismatches(folder, {key: v.mismatch for key, v in verdicts.items() if v.mismatch is not None})
    table = csv.writer(text := io.StringIO(), "excel-tab", lineterminator="\n")
    table.writerow(["utterance", "audio", "start", "end", "why", "transcript", "heard"])
    table.writerows(row for verdict in verdicts.values() for row in verdict.doubts)
    write_lines(folder / "to_check.tsv", [text.getvalue().removesuffix("\n")])

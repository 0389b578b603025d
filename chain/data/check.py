"""The one check before any long work: read all the data once, and report every problem together."""

import dataclasses
import logging
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.data_dir import DataDir, Utterance
from chain.data.features import map_sources, read_features
from chain.data.problems import Kind, Problem, Severity, by_kind, describe, describe_unknown, visible
from chain.errors import ChainError, DataError
from chain.feat.audio import Audio, read_audio
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.ivector import IvectorExtractor
from chain.feat.mfcc import MfccOptions
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.options import option

logger = logging.getLogger(__name__)

MAX_OVERSHOOT = 0.5  # seconds by which a segment may pass its recording's end, as in Kaldi
MAX_IVECTOR_MISMATCH = 50  # frames

NO_AUDIO = Kind("utterances without audio", "add them to wav.scp, or to segments if there is one")
NO_FEATURES = Kind("utterances without features", "add them to feats.scp, or remove it to use the audio")
UNREADABLE = Kind(
    "unreadable utterances", "relative paths start at the current folder, and a command ends in |"
)
DAMAGED = Kind(
    "utterances in a missing, cut-off or damaged archive",
    "compute them again, or remove them from feats.scp; relative paths start at the current folder",
    Severity.FATAL,
)
WRONG_RATE = Kind("utterances at another sample rate", "convert them, or pass --resample=true")
RESAMPLED = Kind("utterances at another sample rate", "they are resampled", Severity.NOTE)
CHANNELS = Kind("utterances with several channels", "only the first channel is read", Severity.NOTE)
CUT_OFF = Kind("utterances in cut-off audio files", "what is there is read", Severity.NOTE)
PAST_END = Kind("segments past the end of their recording", "correct their times")
EMPTY = Kind("utterances shorter than one frame", "remove them")
NON_FINITE = Kind("utterances with NaN or infinite features", "compute them again")
WRONG_DIM = Kind("utterances with features of another size", "compute them with the model's conf/mfcc.conf")
BAD_IVECTORS = Kind("utterances without usable i-vectors", "check --online-ivectors and its period")
NO_TEXT = Kind("utterances without a transcript", "add them to text")
EMPTY_TEXT = Kind("empty transcripts", "give their words, or a word for silence")
UNKNOWN_WORDS = Kind("utterances with words outside the lexicon", "add the words, or an unknown-word entry")
TOO_SHORT = Kind("utterances too short for their words", "check their transcripts and times")


@dataclass(frozen=True)
class CheckOptions:
    resample: bool = option(False, "Resample audio that is not at the model's sample rate")
    max_skipped: float = option(
        0.1, "Stop if over this share of utterances is unusable", minimum=0, maximum=1
    )
    max_oov_rate: float = option(0.1, "Stop if over this share of words is not in the lexicon", minimum=0)


@dataclass(frozen=True)
class CheckedData:
    """The usable utterances, and the front end with the MFCC settings of their features, if known."""

    data: DataDir
    front_end: FrontEnd
    num_frames: dict[str, int]
    feature_dim: int
    skipped: dict[str, str]
    checksums: dict[str, int]  # of each usable utterance's samples or given features

    @property
    def hours(self) -> float:
        return sum(self.num_frames.values()) * self.front_end.frame_seconds / 3600

    @property
    def can_perturb(self) -> bool:
        return not self.data.has_features and not isinstance(self.front_end.ivectors, IvectorArchive)


@dataclass(frozen=True, slots=True)
class _Measure:
    """`length` samples at a sample rate of `form`, or `length` frames of `form` features."""

    key: str
    length: int
    form: int
    checksum: int


def check_data(
    data: DataDir,
    front_end: FrontEnd,
    opts: CheckOptions,
    *,
    lang: Lang | None = None,
    frame_subsampling_factor: int = 3,
    feature_dim: int | None = None,
    prefer_audio: bool = False,
    report: Path | None = None,
) -> CheckedData:
    """Log each kind of problem once, and list the skipped utterances in `report`. Raise if there are many.

    Transcripts are checked if there is a `lang`, and features against the model's `feature_dim` if given.
    `prefer_audio` sets feats.scp aside when the same features can be computed from the audio.
    """
    data = _choose_source(data, front_end.mfcc, prefer_audio)
    problems = list(data.problems)
    measures = _measure(data, problems)
    if data.has_features:
        mfcc = front_end.mfcc or data.mfcc
        found_dim = feature_dim or _commonest_form(measures, default=0)
        num_frames = _feature_frames(measures, found_dim, problems)
    else:
        rate = _commonest_form(measures, default=16000)
        default = MfccOptions.high_resolution(min(rate, 16000) if opts.resample else rate)
        mfcc = front_end.mfcc or data.mfcc or default
        found_dim = mfcc.num_ceps
        num_frames = _audio_frames(measures, mfcc, opts.resample, problems)
    check_feature_dim(found_dim, feature_dim, front_end)
    problems += [Problem(EMPTY, key, "no frames") for key, count in num_frames.items() if not count]
    if isinstance(front_end.ivectors, IvectorArchive):
        problems += _ivector_problems(front_end.ivectors, num_frames)
    reasons = []
    if lang is not None:
        problems += _transcript_problems(data, lang, num_frames, frame_subsampling_factor)
        reasons += _check_vocabulary(data, lang, opts.max_oov_rate)
    front_end = dataclasses.replace(front_end, mfcc=mfcc)
    skipped = _report(data, problems, num_frames, front_end.frame_seconds, report)
    _stop_if_unusable(data, problems, len(skipped), opts.max_skipped, reasons)
    usable = {key: num_frames[key] for key in sorted(num_frames) if key not in skipped}
    checksums = {measure.key: measure.checksum for measure in measures if measure.key in usable}
    return CheckedData(data.subset(usable), front_end, usable, found_dim, skipped, checksums)


def _choose_source(data: DataDir, mfcc: MfccOptions | None, prefer_audio: bool) -> DataDir:
    if not data.has_features:
        return data
    differs = mfcc is not None and data.mfcc is not None and not mfcc.same_features(data.mfcc)
    if differs and not data.has_audio:
        raise DataError(
            f"{data.path}/conf/mfcc.conf: differs from the model's; compute the features with that one"
        )
    if data.has_audio and (differs or (prefer_audio and (mfcc or data.mfcc) is not None)):
        return dataclasses.replace(data, has_features=False)
    return data


def _measure(data: DataDir, problems: list[Problem]) -> list[_Measure]:
    def inspect(group: list[Utterance]) -> list[_Measure | Problem]:
        try:
            return list(_inspect_features(group) if data.has_features else _inspect_audio(group))
        except ChainError as error:
            kind = DAMAGED if data.has_features else UNREADABLE
            return [Problem(kind, utterance.key, str(error)) for utterance in group]

    explained = {problem.key for problem in problems if problem.kind.severity is Severity.SKIP}
    present = {u.key for u in data.utterances if (u.features if data.has_features else u.audio)}
    absent = NO_FEATURES if data.has_features else NO_AUDIO
    problems += [
        Problem(absent, key, "no entry") for key in {u.key for u in data.utterances} - present - explained
    ]
    findings = list(map_sources(inspect, data.subset(present)))
    problems += [finding for finding in findings if isinstance(finding, Problem)]
    return [finding for finding in findings if isinstance(finding, _Measure)]


def _inspect_features(group: list[Utterance]) -> Iterator[_Measure | Problem]:
    features = read_features(group[0])
    for utterance in group:
        if not features.size:
            yield Problem(EMPTY, utterance.key, "no frames")
        elif not np.isfinite(features).all():
            yield Problem(NON_FINITE, utterance.key, f"{utterance.features}")
        else:
            yield _Measure(utterance.key, len(features), features.shape[1], zlib.crc32(features.tobytes()))


def _inspect_audio(group: list[Utterance]) -> Iterator[_Measure | Problem]:
    assert group[0].audio is not None
    audio = read_audio(group[0].audio)
    for utterance in group:
        yield from _inspect_segment(utterance, audio)


def _inspect_segment(utterance: Utterance, audio: Audio) -> Iterator[_Measure | Problem]:
    last = utterance.start if utterance.end is None else utterance.end
    if last > audio.seconds + MAX_OVERSHOOT:
        yield Problem(PAST_END, utterance.key, f"reaches {last:g} s of {audio.seconds:.2f} s")
        return
    if audio.num_channels > 1:
        yield Problem(CHANNELS, utterance.key, f"{audio.num_channels} channels")
    if audio.is_cut_off:
        yield Problem(CUT_OFF, utterance.key, f"{utterance.audio} ends at {audio.seconds:.2f} s")
    samples = audio.segment(utterance.start, utterance.end)
    yield _Measure(utterance.key, len(samples), audio.rate, zlib.crc32(samples.data))


def _commonest_form(measures: list[_Measure], default: int) -> int:
    counts = Counter(measure.form for measure in measures)
    return max(sorted(counts), key=counts.__getitem__, default=default)


def _feature_frames(measures: list[_Measure], dim: int, problems: list[Problem]) -> dict[str, int]:
    problems += [Problem(WRONG_DIM, m.key, f"{m.form} columns, not {dim}") for m in measures if m.form != dim]
    return {m.key: m.length for m in measures if m.form == dim}


def _audio_frames(
    measures: list[_Measure], mfcc: MfccOptions, resample: bool, problems: list[Problem]
) -> dict[str, int]:
    for measure in measures:
        if measure.form != mfcc.sample_frequency:
            kind = RESAMPLED if resample or mfcc.accepts(measure.form) else WRONG_RATE
            problems.append(Problem(kind, measure.key, f"{measure.form} Hz, not {mfcc.sample_frequency:g}"))
    return {m.key: mfcc.num_frames(round(m.length * mfcc.sample_frequency / m.form)) for m in measures}


def check_feature_dim(found: int, expected: int | None, front_end: FrontEnd) -> None:
    if expected not in (None, found):
        raise DataError(f"the model takes {expected} features a frame, not {found}; give its --mfcc-config")
    extractor, stats = front_end.ivectors, front_end.cmvn.global_stats
    if found and isinstance(extractor, IvectorExtractor) and extractor.feature_dim != found:
        raise DataError(f"{extractor.folder}: takes {extractor.feature_dim} features a frame, not {found}")
    if found and stats is not None and stats.shape[1] - 1 != found:
        raise DataError(f"the model's global_cmvn.stats is for {stats.shape[1] - 1} features, not {found}")


def _ivector_problems(archive: IvectorArchive, num_frames: dict[str, int]) -> Iterator[Problem]:
    with archive.open() as table:
        for key, count in num_frames.items():
            if key not in table:
                yield Problem(BAD_IVECTORS, key, "no entry")
                continue
            rows, dim = (ivectors := table[key]).shape
            if (
                dim != archive.dim
                or abs(rows * archive.period - count) > MAX_IVECTOR_MISMATCH + archive.period
            ):
                yield Problem(BAD_IVECTORS, key, f"{rows} by {dim} for {count} frames")
            elif not np.isfinite(ivectors).all():
                yield Problem(BAD_IVECTORS, key, "NaN or infinite")


def _transcript_problems(
    data: DataDir, lang: Lang, num_frames: dict[str, int], factor: int
) -> Iterator[Problem]:
    """Each phone takes at least one output frame."""
    shortest = {word: min(len(p.phones) for p in choices) for word, choices in lang.pronunciations.items()}
    absent = "no entry" if data.has_text else "the file named text is missing or empty"
    for utterance in data.utterances:
        key, words = utterance.key, utterance.words
        if not words:
            yield Problem(NO_TEXT, key, absent) if words is None else Problem(EMPTY_TEXT, key, "no words")
        elif lang.oov is None and (unknown := [word for word in words if not _is_known(word, lang)]):
            yield Problem(UNKNOWN_WORDS, key, unknown[0])
        elif num_frames.get(key):
            needed = sum(shortest[word] for word in lang.word_ids(words).tolist())
            if (found := -(-num_frames[key] // factor)) < needed:
                yield Problem(TOO_SHORT, key, f"{needed} phones in {found} output frames")


def _is_known(word: str, lang: Lang) -> bool:
    return lang.words.get(word) in lang.pronunciations


def _check_vocabulary(data: DataDir, lang: Lang, max_rate: float) -> list[str]:
    """Log the words outside the lexicon. Returns a reason to stop if there are too many."""
    counts = Counter(word for utterance in data.utterances for word in utterance.words or ())
    unknown = Counter({word: count for word, count in counts.items() if not _is_known(word, lang)})
    if not unknown:
        return []
    rate = unknown.total() / counts.total()
    commonest = describe_unknown(unknown, [word for word in lang.words if _is_known(word, lang)])
    fate = "" if lang.oov is None else f", read as {lang.words.symbol(lang.oov)}"
    logger.warning(
        "%s/text: %d of %d words (%.1f%%) are outside the lexicon%s: %s",
        *(data.path, unknown.total(), counts.total(), 100 * rate, fate, commonest),
    )
    if rate <= max_rate:
        return []
    example = visible(unknown.most_common(1)[0][0])
    return [
        f"{rate:.1%} of the words, such as {example}, are outside the lexicon (add them, or raise "
        f"--max-oov-rate={max_rate:g})"
    ]


def _report(
    data: DataDir,
    problems: list[Problem],
    num_frames: dict[str, int],
    frame_seconds: float,
    report: Path | None,
) -> dict[str, str]:
    """Log the problems, and return the reasons for skipping by key."""
    problems.sort(key=lambda problem: problem.key)
    for kind, group in by_kind(problems).items():
        logger.warning("%s: %s", data.path, describe(kind, group))
    skipped: dict[str, str] = {}
    for problem in problems:
        if problem.kind.severity is Severity.SKIP:
            skipped.setdefault(problem.key, f"{problem.kind.title}: {problem.detail}")
    if report is not None:
        write_skipped(report, skipped)
    if skipped:
        hours = sum(num_frames.get(key, 0) for key in skipped) * frame_seconds / 3600
        listed = "" if report is None else f"; {report} lists them"
        logger.warning(
            "%s: %d of %d utterances (%.3f hours) are unusable%s",
            data.path,
            len(skipped),
            len(data),
            hours,
            listed,
        )
    return skipped


def write_skipped(path: Path, skipped: dict[str, str]) -> None:
    write_lines(path, (f"{key} {' '.join(reason.split())}" for key, reason in sorted(skipped.items())))


def _stop_if_unusable(
    data: DataDir, problems: list[Problem], num_skipped: int, max_skipped: float, reasons: list[str]
) -> None:
    too_many = num_skipped > math.ceil(max_skipped * len(data)) or num_skipped == len(data)
    stopping = (Severity.FATAL, Severity.SKIP) if too_many else (Severity.FATAL,)
    kinds = [
        f"{len(group)} {kind.title}, such as {visible(group[0].key)} ({group[0].detail}; {kind.remedy})"
        for kind, group in by_kind(problems).items()
        if kind.severity in stopping
    ]
    if too_many and num_skipped < len(data):
        reasons = [*reasons, f"to go on without them, raise --max-skipped={max_skipped:g}"]
    if kinds or reasons:
        raise DataError(f"{data.path}: {'; '.join(kinds + reasons)}")

"""The one check before any long work: read all the data once, and report every problem together."""

import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.data_dir import DataDir, Utterance
from chain.data.origins import Origins
from chain.data.problems import Kind, Problem, Severity, by_kind, describe, describe_unknown, visible
from chain.data.reading import DAMAGED, AudioReader, AudioTask, Reading, read_given_features
from chain.data.source import choose_source
from chain.errors import DataError
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.ivector import IvectorExtractor
from chain.io.text import write_lines
from chain.lang.lang import Lang
from chain.options import option
from chain.text.forms import known_forms

logger = logging.getLogger(__name__)

MAX_IVECTOR_MISMATCH = 50  # frames

NO_AUDIO = Kind("utterances without audio", "add them to wav.scp, or to segments if there is one")
NO_FEATURES = Kind("utterances without features", "add them to feats.scp, or remove it to use the audio")
BAD_IVECTORS = Kind("utterances without usable i-vectors", "check --online-ivectors and its period")
NO_TEXT = Kind("utterances without a transcript", "add them to text")
EMPTY_TEXT = Kind("empty transcripts", "give their words, or a word for silence")
UNKNOWN_WORDS = Kind("utterances with words outside the lexicon", "add the words, or an unknown-word entry")
TOO_SHORT = Kind("utterances too short for their words", "check their transcripts and times")


@dataclass(frozen=True)
class CheckOptions:
    resample: bool = option(False, "Accept audio below the model's sample rate")
    channel: int | None = option(None, "Read only this channel, from 0. Default: those with sound", minimum=0)
    max_skipped: float = option(
        0.1, "Stop if over this share of utterances is unusable", minimum=0, maximum=1
    )
    max_oov_rate: float = option(0.1, "Stop if over this share of words is not in the lexicon", minimum=0)


@dataclass(frozen=True)
class CheckedData:
    """The usable utterances, and the front end with the MFCC settings of their features, if known.

    copies: the utterances to use, perturbed if that was asked for. The rest describes `data`.
    """

    data: DataDir
    copies: DataDir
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
        return _can_perturb(self.data, self.front_end)


def check_data(
    data: DataDir,
    front_end: FrontEnd,
    opts: CheckOptions,
    *,
    lang: Lang | None = None,
    frame_subsampling_factor: int = 3,
    feature_dim: int | None = None,
    perturb: Callable[[DataDir], DataDir] | None = None,
    keep: Callable[[Utterance, np.ndarray], None] | None = None,
    seed: int = 0,
    report: Path | None = None,
    counting: Callable[[Iterator[Reading], int], Iterator[Reading]] = lambda readings, _: readings,
) -> CheckedData:
    """Log each kind of problem once, and list the skipped utterances in `report`. Raise if there are many.

    Transcripts are checked if there is a `lang`, and features against the model's `feature_dim` if given.
    perturb: makes the copies, unless features or i-vectors are given. Audio is then preferred to feats.scp.
    keep: is called with each usable copy and its raw features, in a fixed order. `seed` makes their noise.
    counting: passes on the readings, given about how many there are, to show progress.
    """
    channel = front_end.mfcc.channel if opts.channel is None and front_end.mfcc else opts.channel
    origins = Origins.read(data) if data.has_features else Origins({})
    with ExitStack() as stack:
        data = origins.with_own_archive(data if channel is None else data.with_channel(channel))
        reader = stack.enter_context(closing(AudioReader(data)))
        if lang is not None and not data.has_features:
            _ = reader.workers(), lang.pronunciations  # which are read while the processes start
        prefer_audio = perturb is not None or opts.channel is not None
        source = choose_source(data, front_end.mfcc, feature_dim, reader, origins, prefer_audio)
        data, front_end = source.data, dataclasses.replace(front_end, mfcc=source.mfcc)
        check_feature_dim(source.dim, feature_dim, front_end)
        as_written, data = data, data if lang is None else _with_known_spellings(data, lang)
        copies = perturb(data) if perturb and _can_perturb(data, front_end) else data
        problems = [*data.problems, *_absent(data)]
        reasons = [] if lang is None else _check_vocabulary(data, lang, opts.max_oov_rate)
        if reasons or any(problem.kind.severity is Severity.FATAL for problem in problems):
            keep = None  # the pass only completes the report
        checks = []
        if data.has_features or source.mfcc is None:
            readings = read_given_features(data, source.dim)
            checks.append(_origin_check(origins))
        else:
            task = AudioTask(source.mfcc, seed, opts.resample, lang is not None, keep is not None)
            readings = reader.read(copies, task)
        if isinstance(front_end.ivectors, IvectorArchive):
            checks.append(_ivector_check(front_end.ivectors, stack))
        if lang is not None:
            problems += _transcript_problems(data, lang)
            checks.append(_length_check(data, lang, frame_subsampling_factor))
        counted = counting(stack.enter_context(closing(readings)), len(data))
        num_frames, checksums = _gather(counted, checks, problems, copies, keep)
    skipped = _report(data, problems, num_frames, front_end.frame_seconds, report)
    _stop_if_unusable(data, problems, len(skipped), opts.max_skipped, reasons)
    usable = {key: num_frames[key] for key in sorted(num_frames) if key not in skipped}
    copies = copies.subset(u.key for u in copies.utterances if u.source_key in usable)
    checksums = {key: checksums[key] for key in usable}
    return CheckedData(as_written.subset(usable), copies, front_end, usable, source.dim, skipped, checksums)


def _can_perturb(data: DataDir, front_end: FrontEnd) -> bool:
    return not data.has_features and not isinstance(front_end.ivectors, IvectorArchive)


def _with_known_spellings(data: DataDir, lang: Lang) -> DataDir:
    """Words take the lexicon's Unicode form. A no-break space parts two, unless the lexicon joins them."""
    written = {word for u in data.utterances for word in u.words or () if not word.isascii()}
    forms = known_forms(written.union(*map(str.split, written)), lang.words)

    def respelled(u: Utterance) -> Utterance:
        if not u.words or written.isdisjoint(u.words):
            return u
        whole = (forms.get(word, word) for word in u.words)
        parts = (part for word in whole for part in ([word] if word in lang.words else word.split()))
        return dataclasses.replace(u, words=tuple(forms.get(part, part) for part in parts))

    return dataclasses.replace(data, utterances=tuple(map(respelled, data.utterances)))


def _absent(data: DataDir) -> list[Problem]:
    explained = {problem.key for problem in data.problems if problem.kind.severity is Severity.SKIP}
    keys = [u.key for u in data.utterances if not (u.features if data.has_features else u.audio)]
    kind = NO_FEATURES if data.has_features else NO_AUDIO
    return [Problem(kind, key, "no entry") for key in keys if key not in explained]


def _gather(
    readings: Iterator[Reading],
    checks: list[Callable[[Reading], None]],
    problems: list[Problem],
    copies: DataDir,
    keep: Callable[[Utterance, np.ndarray], None] | None,
) -> tuple[dict[str, int], dict[str, int]]:
    """The frames and the checksum of each utterance that was read."""
    skipped = {problem.key for problem in problems if problem.kind.severity is Severity.SKIP}
    by_key, num_frames, checksums = {u.key: u for u in copies.utterances}, {}, {}
    for reading in readings:
        num_frames[reading.key], checksums[reading.key] = reading.num_frames, reading.checksum
        for check in checks if reading.is_usable else ():
            check(reading)
        problems += reading.problems
        if keep is not None and reading.is_usable and reading.key not in skipped:
            for key, features in reading.features.items():
                keep(by_key[key], features)
    return num_frames, checksums


def check_feature_dim(found: int, expected: int | None, front_end: FrontEnd) -> None:
    if expected not in (None, found):
        raise DataError(f"the model takes {expected} features a frame, not {found}; give its --mfcc-config")
    extractor, stats = front_end.ivectors, front_end.cmvn.global_stats
    if found and isinstance(extractor, IvectorExtractor) and extractor.feature_dim != found:
        raise DataError(f"{extractor.folder}: takes {extractor.feature_dim} features a frame, not {found}")
    if found and stats is not None and stats.shape[1] - 1 != found:
        raise DataError(f"the model's global_cmvn.stats is for {stats.shape[1] - 1} features, not {found}")


def _origin_check(origins: Origins) -> Callable[[Reading], None]:
    def check(reading: Reading) -> None:
        if origins.are_other_features(reading.key, reading.checksum):
            reading.report(DAMAGED, "the archive now holds other features than were computed for this folder")

    return check


def _ivector_check(archive: IvectorArchive, stack: ExitStack) -> Callable[[Reading], None]:
    table = stack.enter_context(archive.open())

    def check(reading: Reading) -> None:
        if reading.key not in table:
            reading.report(BAD_IVECTORS, "no entry")
            return
        rows, dim = (ivectors := table[reading.key]).shape
        mismatch = abs(rows * archive.period - reading.num_frames)
        if dim != archive.dim or mismatch > MAX_IVECTOR_MISMATCH + archive.period:
            reading.report(BAD_IVECTORS, f"{rows} by {dim} for {reading.num_frames} frames")
        elif not np.isfinite(ivectors).all():
            reading.report(BAD_IVECTORS, "NaN or infinite")

    return check


def _transcript_problems(data: DataDir, lang: Lang) -> Iterator[Problem]:
    absent = "no entry" if data.has_text else "the file named text is missing or empty"
    for utterance in data.utterances:
        key, words = utterance.key, utterance.words
        if not words:
            yield Problem(NO_TEXT, key, absent) if words is None else Problem(EMPTY_TEXT, key, "no words")
        elif lang.oov is None and (unknown := [word for word in words if not _is_known(word, lang)]):
            yield Problem(UNKNOWN_WORDS, key, unknown[0])


def _length_check(data: DataDir, lang: Lang, factor: int) -> Callable[[Reading], None]:
    """Each phone takes at least one output frame."""
    transcripts = {u.key: u.words or () for u in data.utterances}

    @functools.cache
    def shortest(word: str) -> int:
        number = lang.words[word] if _is_known(word, lang) else lang.oov
        return 0 if number is None else min(len(choice.phones) for choice in lang.pronunciations[number])

    def check(reading: Reading) -> None:
        needed, found = sum(map(shortest, transcripts[reading.key])), -(-reading.num_frames // factor)
        if found < needed:
            reading.report(TOO_SHORT, f"{needed} phones in {found} output frames")

    return check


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
    lines = (f"{key} {' '.join(reason.split())}" for key, reason in sorted(skipped.items()))
    write_lines(path, (line.encode(errors="backslashreplace").decode() for line in lines))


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

"""Decoding a data folder. The output folder gets

text                the words of each utterance
lat.1.gz            Kaldi's lattices, with unscaled acoustic costs
weights.conf        the LM weight and the penalty that gave the text
skipped.txt         the utterances that were not decoded, and why
wer, wer.json, per_utt      given transcripts
"""

import dataclasses
import functools
import gzip
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chain.data.check import write_skipped
from chain.data.data_dir import DataDir
from chain.data.features import NetworkInput
from chain.data.problems import Severity, by_kind, describe, describe_unknown
from chain.decode.graph_dir import GraphDir
from chain.decode.model import Model, ModelOptions, needs_of
from chain.decode.rescoring import read_rescorer
from chain.errors import ChainError, DataError, OptionError
from chain.experiment.folder import Experiment
from chain.io.background import ordered_map
from chain.io.files import name_as_text, open_output
from chain.io.folders import output_folder
from chain.io.holders import MATRIX
from chain.io.stream import to_bytes
from chain.io.table import read_table
from chain.io.text import write_lines
from chain.options import group, option
from chain.search.lattice import Lattice
from chain.search.rescore import Rescorer
from chain.search.search import SearchOptions
from chain.search.weights import WEIGHTS_FILE, WeightOptions, Weights, best_candidate, candidates_around
from chain.search.word_lattice import determinize
from chain.text.normalize import Normalizer, TextOptions
from chain.text.scoring import Score, Words
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

Outputs = Iterator[tuple[str, np.ndarray]]

_ALWAYS, _MAYBE = ("text", WEIGHTS_FILE, "skipped.txt"), ("lat.1.gz", "wer", "wer.json", "per_utt")
_QUEUED_UTTERANCES = 32  # keeps the search busy while the network runs its next batch


@dataclass(frozen=True)
class DecodeOptions:
    search: SearchOptions = group(SearchOptions())
    weights: WeightOptions = group(WeightOptions())
    dev: Path | None = option(None, "Choose the LM weight and the penalty on this data folder")
    tune: bool = option(False, "Choose them on DATA_DIR itself, which must not be a test set")
    rescore: Path | None = option(
        None, "Rescore with this larger ARPA model. Default: a Vosk model's rescore/"
    )
    write_lattices: bool = option(True, "Write OUT_DIR/lat.1.gz")
    scores: str | None = option(None, "Table of another network's outputs (output frames by pdfs) to decode")
    text: TextOptions = group(TextOptions())
    model: ModelOptions = group(ModelOptions())


@dataclass
class _Decoded:
    key: str
    words: list[Words] = field(default_factory=list)
    is_complete: bool = False
    is_narrowed: bool = False
    archive_entry: bytes = b""


@dataclass
class _Results:
    """`words` has, for each utterance, its words under each of the candidate weights."""

    words: dict[str, list[Words]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)
    narrowed: list[str] = field(default_factory=list)

    def add(self, decoded: _Decoded) -> None:
        if not decoded.words:
            self.skipped[decoded.key] = "no path of the graph is as long as the utterance"
            return
        self.words[decoded.key] = decoded.words
        if not decoded.is_complete:
            self.incomplete.append(decoded.key)
        if decoded.is_narrowed:
            self.narrowed.append(decoded.key)


def decode(
    exp_dir: Path, graph_dir: Path, data_dir: Path, out_dir: Path, opts: DecodeOptions
) -> Score | None:
    """Returns the score if the data has transcripts."""
    started = time.monotonic()
    data, dev = DataDir.read(data_dir), None if opts.dev is None else DataDir.read(opts.dev)
    _check_request(data, dev, out_dir, opts)
    with output_folder(out_dir, "decoding", _ALWAYS, _MAYBE) as folder:
        if opts.scores is None:
            model = Model(exp_dir, opts.model, needs_of(data, dev or data))
            experiment = model.experiment
        else:
            experiment = Experiment.open(exp_dir, ["transitions"])
        weights, graph = opts.weights.resolve(experiment.weights), GraphDir.read(graph_dir, experiment)
        rescorer = _rescorer(graph, opts.rescore)
        remarks = _remarks(data, dev, graph, rescorer, opts)
        search = functools.partial(_search, graph, rescorer, opts.search)
        if opts.scores is None:
            checked, inputs = model.inputs(data, folder)
            outputs, results = _network_outputs(model, inputs), _Results(skipped=dict(checked.skipped))
        else:
            results = _Results()
            outputs = _given_outputs(opts.scores, experiment.transition_model.num_pdfs, data, results)
        normalizer = Normalizer(opts.text.language, graph.words)
        data, dev = _as_said(data, normalizer), dev and _as_said(dev, normalizer)
        _warn_of_unknown_words(data, graph)
        candidates = candidates_around(weights) if opts.tune or dev is not None else [weights]
        if dev is not None:
            on_dev, dev_outputs = _Results(), _network_outputs(model, model.inputs(dev, folder)[1])
            search(dev_outputs, candidates, on_dev, None)
            candidates = [_choose(dev, on_dev, candidates)]
        lattices = folder / "lat.1.gz" if opts.write_lattices else None
        search(outputs, candidates, results, lattices)
        weights = _choose(data, results, candidates) if opts.tune else candidates[0]
        hypotheses = _hypotheses(results, candidates.index(weights))
        score = _write_results(folder, data, hypotheses, results.skipped, weights, remarks, opts)
    _log_summary(results, weights, time.monotonic() - started)
    return score


def _check_request(data: DataDir, dev: DataDir | None, out_dir: Path, opts: DecodeOptions) -> None:
    if opts.tune + (dev is not None) + (opts.weights != WeightOptions()) > 1:
        raise OptionError("--dev, --tune and given weights each decide the weights; use one of them")
    if dev is not None and opts.scores is not None:
        raise OptionError(
            "--dev needs the network; with --scores, decode that set with --tune, then use --weights"
        )
    if (tuned_on := data if opts.tune else dev) is not None and not tuned_on.has_text:
        raise DataError(f"{tuned_on.path}: has no text, and choosing weights needs transcripts")
    if out_dir.resolve() == data.path.resolve():
        raise DataError(f"{out_dir}: is a data folder, whose text would be overwritten; name another folder")


def _rescorer(graph: GraphDir, given: Path | None) -> Rescorer | None:
    """The first pass of a model is worth a score even if its second cannot be read."""
    try:
        return read_rescorer(graph, given)
    except ChainError as error:
        if given is not None:
            raise
        logger.warning("%s", error)
        return None


def _remarks(
    data: DataDir, dev: DataDir | None, graph: GraphDir, rescorer: Rescorer | None, opts: DecodeOptions
) -> tuple[str, ...]:
    """What a reader of the WER must know about it."""
    remarks = []
    shared = set() if dev is None else _references(dev).items() & _references(data).items()
    if opts.tune or shared or _tuning_set(opts.weights.weights) == data.path.resolve():
        remarks.append("WEIGHTS TUNED ON THIS SET")
    for name, path in graph.second_passes.items():
        if name != "rescore" or rescorer is None:
            logger.warning("%s/ is not used, so Vosk may make fewer errors", path)
            remarks.append(f"WITHOUT {name}/")
    return tuple(remarks)


def _tuning_set(decode_dir: Path | None) -> Path | None:
    """The data folder on which an earlier decode's weights were chosen, if it says so."""
    if decode_dir is not None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Path(json.loads((decode_dir / "wer.json").read_bytes())["weights_from"]).resolve()
    return None


def _as_said(data: DataDir, normalizer: Normalizer) -> DataDir:
    """With transcripts in the graph's spelling and case, and without punctuation."""
    utterances = [
        u if u.words is None else dataclasses.replace(u, words=tuple(normalizer.words(" ".join(u.words))))
        for u in data.utterances
    ]
    normalizer.report(data.path / "text")
    return dataclasses.replace(data, utterances=tuple(utterances))


def _warn_of_unknown_words(data: DataDir, graph: GraphDir) -> None:
    words = [word for reference in _references(data).values() for word in reference]
    if unknown := Counter(word for word in words if word not in graph.words):
        logger.warning(
            "%s/text: %d of %d words are not in the graph, and count as errors: %s",
            *(data.path, unknown.total(), len(words), describe_unknown(unknown, graph.words)),
        )


def _network_outputs(model: Model, inputs: Iterator[NetworkInput]) -> Outputs:
    for item, scores in model.outputs.compute(inputs):
        yield item.utterance.key, scores


def _given_outputs(rspecifier: str, num_pdfs: int, data: DataDir, results: _Results) -> Outputs:
    """The table's matrices for the utterances of `data`."""
    for kind, problems in by_kind(list(data.problems)).items():
        if kind.severity is Severity.FATAL:
            raise DataError(f"{data.path}: {describe(kind, problems)}")
    wanted, others = {utterance.key for utterance in data.utterances}, 0
    for key, scores in read_table(rspecifier, MATRIX):
        if key not in wanted:
            others += 1
        elif scores.size and scores.shape[1] != num_pdfs:
            raise DataError(
                f"{rspecifier}: {key} has {scores.shape[1]} columns, but the model has {num_pdfs} pdfs"
            )
        elif not np.isfinite(scores).all():
            raise DataError(f"{rspecifier}: {key} has scores that are NaN or infinite")
        elif scores.size:
            wanted.remove(key)
            yield key, scores
    if len(wanted) == len(data):
        raise DataError(f"{rspecifier}: has no scores for any utterance of {data.path}")
    if others:
        logger.warning(
            "%s: %d entries are not utterances of %s, and were left out", rspecifier, others, data.path
        )
    results.skipped |= dict.fromkeys(sorted(wanted), "no scores")


def _search(
    graph: GraphDir,
    rescorer: Rescorer | None,
    opts: SearchOptions,
    outputs: Outputs,
    candidates: Sequence[Weights],
    results: _Results,
    lattice_file: Path | None,
) -> None:
    def search_one(job: tuple[str, np.ndarray]) -> _Decoded:
        return _search_one(*job, graph, rescorer, candidates, opts, with_lattice=lattice_file is not None)

    with ExitStack() as stack:
        archive = None if lattice_file is None else stack.enter_context(open_output(lattice_file))
        for decoded in ordered_map(search_one, outputs, num_threads(), _QUEUED_UTTERANCES + num_threads()):
            results.add(decoded)
            if archive is not None:
                archive.write(decoded.archive_entry)
    if not results.words:
        raise DataError(
            "no path of the graph is as long as any utterance; make it again with chain-make-graph"
        )


def _search_one(
    key: str,
    scores: np.ndarray,
    graph: GraphDir,
    rescorer: Rescorer | None,
    candidates: Sequence[Weights],
    opts: SearchOptions,
    with_lattice: bool,
) -> _Decoded:
    if (lattice := graph.graph.search(scores, opts)) is None:
        return _Decoded(key)
    decoded = _Decoded(key, is_complete=lattice.is_complete)
    if with_lattice or rescorer:
        compact, beam = determinize(lattice, opts.lattice_beam)
        decoded.is_narrowed = beam < opts.lattice_beam
    if rescorer:
        compact = rescorer.rescore_compact(compact)
        lattice = Lattice.from_compact(compact, lattice.is_complete)
    if with_lattice:  # each entry is a gzip member of its own, so that all cores compress
        decoded.archive_entry = gzip.compress(f"{key} ".encode() + to_bytes(compact.write), 3, mtime=0)
    distinct: dict[Words, Words] = {}  # most candidates agree, and share one tuple
    found = (graph.best_words(lattice, weights) for weights in candidates)
    decoded.words = [distinct.setdefault(words, words) for words in found]
    return decoded


def _references(data: DataDir) -> dict[str, Words]:
    return {utterance.key: utterance.words for utterance in data.utterances if utterance.words is not None}


def _hypotheses(results: _Results, candidate: int) -> dict[str, Words]:
    return {key: results.words[key][candidate] for key in sorted(results.words)}


def _choose(data: DataDir, results: _Results, candidates: Sequence[Weights]) -> Weights:
    best = best_candidate(_references(data), results.words)
    chosen, default = (Score.compute(_references(data), _hypotheses(results, index)) for index in (best, 0))
    logger.info(
        "On %s the best weights give %.2f%% errors, and the defaults %.2f%%",
        data.path,
        chosen.wer,
        default.wer,
    )
    return candidates[best]


def _write_results(
    folder: Path,
    data: DataDir,
    hypotheses: dict[str, Words],
    skipped: dict[str, str],
    weights: Weights,
    remarks: tuple[str, ...],
    opts: DecodeOptions,
) -> Score | None:
    write_lines(folder / "text", (" ".join([key, *words]) for key, words in hypotheses.items()))
    weights.write(folder)
    write_skipped(folder / "skipped.txt", skipped)
    if not data.has_text:
        return None
    references = _references(data)
    if unscored := sorted(hypotheses.keys() - references.keys()):
        logger.warning(
            "%d utterances, such as %s, have no transcript and are not scored", len(unscored), unscored[0]
        )
    source = data.path if opts.tune else opts.dev or opts.weights.weights
    score = dataclasses.replace(Score.compute(references, hypotheses), remarks=remarks)
    origins = {"weights_from": source and name_as_text(source), "data": name_as_text(data.path)}
    score.write(folder, dataclasses.asdict(weights) | origins)
    return score


def _log_summary(results: _Results, weights: Weights, seconds: float) -> None:
    for keys, event in (
        (sorted(results.skipped), "were not decoded; skipped.txt says why"),
        (results.incomplete, "reached no final state and may end in part of a word; widen --beam"),
        (results.narrowed, "have too many word sequences within --lattice-beam, and got narrower lattices"),
    ):
        if keys:
            logger.warning("%d utterances, such as %s, %s", len(keys), keys[0], event)
    logger.info(
        "Decoded %d utterances in %.1f s with LM weight %g and penalty %g; %d skipped",
        *(len(results.words), seconds, weights.lm_weight, weights.word_ins_penalty, len(results.skipped)),
    )

"""Making Kaldi's examples from features and supervision, and normalising them, one utterance at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeVar

import numpy as np

from chain.chainbin.chunking import Chunk, UtteranceSplitter
from chain.chainbin.example_options import ExampleOptions, GetEgsOptions, NormalizeOptions
from chain.chainbin.tally import NO_PATH, TOO_MANY_PHONES, Skip, Tally
from chain.egs.example import (
    CHAIN_EXAMPLE,
    IVECTOR,
    ChainExample,
    ExampleInput,
    ExampleOutput,
    Features,
    read_chain_examples,
)
from chain.errors import DataError
from chain.fst.acceptors import min_path_length
from chain.fst.builder import to_fst
from chain.hmm.transition_model import TransitionModel
from chain.io.compressed import CompressedMatrix
from chain.io.holders import FST, GENERAL_MATRIX, MATRIX, VECTOR
from chain.io.stream import read_object
from chain.io.table import Holder, RandomAccessTable, TableWriter, read_table
from chain.supervision.chunk_supervision import PdfLabels
from chain.supervision.normalization import Normalizer, training_graph_to_pdfs
from chain.supervision.splitter import SupervisionSplitter
from chain.supervision.supervision import SUPERVISION, Supervision

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_LENGTH_CHANGE = 4  # frames by which a whole utterance is cut or padded to reach a listed length


def write_chunk_examples(
    normalization_fst: str | None,
    features_rspecifier: str,
    supervision_rspecifier: str,
    wspecifier: str,
    opts: GetEgsOptions,
) -> None:
    """Cut each utterance into chunks. Without `normalization_fst`, they need `normalize_examples` later."""
    splitter = UtteranceSplitter(opts.examples.chunks)
    normalizer = _read_normalizer(normalization_fst, opts.normalize)
    model = read_object(opts.transition_model, TransitionModel.read) if opts.transition_model else None
    labels = None if model is None else PdfLabels.of(model)
    utterances, chunks = Tally("utterances"), Tally("chunks")
    with ExitStack() as files:
        writer = files.enter_context(TableWriter(wspecifier, CHAIN_EXAMPLE))
        supervisions = files.enter_context(RandomAccessTable(supervision_rspecifier, SUPERVISION))
        weight_table = _optional_table(files, opts.deriv_weights_rspecifier, VECTOR)
        maker = _ExampleMaker(opts.examples, files)
        for key, features in read_table(features_rspecifier, GENERAL_MATRIX):
            num_frames = features.shape[0]
            try:
                whole = _look_up(supervisions, key, "supervision")
                ivectors = maker.check(key, features)
                weights = _deriv_weights(weight_table, key, whole, opts)
                pieces = splitter.split(_usable_frames(num_frames, whole, opts), maker.rng)
                if not pieces:
                    raise Skip("too few frames for a chunk (see --num-frames)", f"it has {num_frames}")
            except Skip as skip:
                utterances.skip(key, skip, num_frames)
                continue
            utterances.num_done += 1
            for chunk, part in _cut(whole, weights, pieces, labels, maker):
                name = _chunk_key(key, chunk, opts.long_key)
                if part is not None and normalizer is not None:
                    part = normalizer.normalize(part)
                if part is None:
                    chunks.skip(name, Skip(NO_PATH), chunk.num_frames)
                else:
                    writer.write(name, maker.example(features, ivectors, chunk, part))
                    chunks.num_done += 1
        splitter.report()
        utterances.finish(features_rspecifier)
        chunks.finish(supervision_rspecifier)


def write_utterance_examples(
    normalization_fst: str | None,
    features_rspecifier: str,
    graphs_rspecifier: str,
    transition_model: str,
    wspecifier: str,
    opts: ExampleOptions,
) -> None:
    """One flat-start example for each training graph. An utterance near a listed length gets that length."""
    lengths, factor = opts.chunks.widths(), opts.chunks.frame_subsampling_factor
    context = opts.chunks.context(is_first=True, is_last=True)
    normalizer = _read_normalizer(normalization_fst, NormalizeOptions())
    model = read_object(transition_model, TransitionModel.read)
    tally, num_changed, num_unlisted = Tally("utterances"), 0, 0
    with ExitStack() as files:
        writer = files.enter_context(TableWriter(wspecifier, CHAIN_EXAMPLE))
        feature_table = files.enter_context(RandomAccessTable(features_rspecifier, MATRIX))
        maker = _ExampleMaker(opts, files)
        for key, training_graph in read_table(graphs_rspecifier, FST):
            graph = training_graph_to_pdfs(training_graph, model, f"{graphs_rspecifier}: key {key}")
            length = 0
            try:
                features = _look_up(feature_table, key, "features")
                ivectors, length = maker.check(key, features), _listed_length(len(features), lengths)
                whole = Supervision.per_sequence([to_fst(graph)], [-(-length // factor)], model.num_pdfs)
                supervision = _with_a_path(whole, normalizer)
            except Skip as skip:
                tally.skip(key, skip, length)
                continue
            chunk = Chunk(0, length, *context, np.ones(whole.frames_per_sequence, np.float32))
            writer.write(key, maker.example(features, ivectors, chunk, supervision))
            tally.num_done += 1
            num_changed += length != len(features)
            num_unlisted += length not in lengths
        tally.finish(graphs_rspecifier)
    logger.info(
        "Wrote %d examples; %d were cut or padded to a length in --num-frames, and %d have another length",
        *(tally.num_done, num_changed, num_unlisted),
    )


def normalize_examples(
    normalization_fst: str, rspecifier: str, wspecifier: str, opts: NormalizeOptions
) -> None:
    normalizer, tally = Normalizer.read(normalization_fst, opts.normalization_fst_scale), Tally("examples")
    with TableWriter(wspecifier, CHAIN_EXAMPLE) as writer:
        for key, example in read_chain_examples(rspecifier):
            if len(example.outputs) != 1:
                raise DataError(
                    f"{rspecifier}: key {key}: has several outputs; normalise each language by itself"
                )
            supervision = normalizer.normalize(example.supervision)
            if supervision is None:
                times = example.outputs[0].indexes.times
                tally.skip(key, Skip(NO_PATH), len(times) * times.step)
            else:
                writer.write(key, example.with_supervision(supervision))
                tally.num_done += 1
        logger.info("Added normalization to %d egs; had errors on %d", tally.num_done, tally.num_skipped)
        tally.finish(rspecifier)


class _ExampleMaker:
    """Joins a chunk's features, i-vector and supervision. Its table of i-vectors is closed with `files`."""

    def __init__(self, opts: ExampleOptions, files: ExitStack) -> None:
        self.opts, self.rng = opts, np.random.default_rng(opts.srand % 2**32)
        self._ivectors = _optional_table(files, opts.online_ivectors or opts.ivectors, MATRIX)

    def check(self, key: str, features: Features) -> np.ndarray | None:
        """The utterance's i-vectors, if there are to be any. Raises `Skip` if its inputs are unusable."""
        values = features if isinstance(features, np.ndarray) else features.to_array()
        if not values.size or not np.isfinite(values).all():
            raise Skip("features that are empty, NaN or infinite (compute them again)")
        if self._ivectors is None:
            return None
        ivectors = _look_up(self._ivectors, key, "i-vectors")
        if not ivectors.size or not np.isfinite(ivectors).all():
            raise Skip("i-vectors that are empty, NaN or infinite (extract them again)")
        if abs(len(values) - len(ivectors) * self.opts.online_ivector_period) > self.opts.length_tolerance:
            detail = f"{len(ivectors)} i-vectors for {len(values)} frames"
            raise Skip("i-vectors of the wrong length (see --online-ivector-period)", detail)
        return ivectors

    def example(
        self, features: Features, ivectors: np.ndarray | None, chunk: Chunk, supervision: Supervision
    ) -> ChainExample:
        """Frames beyond either end of the utterance repeat the one at that end."""
        first, num_rows = chunk.first_frame - chunk.left_context, features.shape[0]
        stop = chunk.first_frame + chunk.num_frames + chunk.right_context
        rows = np.arange(first, stop).clip(0, num_rows - 1)
        if isinstance(features, np.ndarray):
            window = self._stored(features[rows])
        else:
            window = features.select_rows(rows)
        inputs = [ExampleInput.from_features("input", -chunk.left_context, window)]
        if ivectors is not None:  # as in Kaldi, from the chunk's start to an utterance's length after it
            row = (first + int(self.rng.integers(num_rows))) // self.opts.online_ivector_period
            ivector = self._stored(ivectors.take([row], 0, mode="clip"))
            inputs.append(ExampleInput.from_features(IVECTOR, 0, ivector))
        output = ExampleOutput.from_supervision(
            supervision, chunk.weights, self.opts.chunks.frame_subsampling_factor
        )
        return ChainExample(tuple(inputs), (output,))

    def _stored(self, values: np.ndarray) -> Features:
        return CompressedMatrix.compress(values) if self.opts.compress else values


def _read_normalizer(name: str | None, opts: NormalizeOptions) -> Normalizer | None:
    return None if name is None else Normalizer.read(name, opts.normalization_fst_scale)


def _optional_table(files: ExitStack, rspecifier: str, holder: Holder[T]) -> RandomAccessTable[T] | None:
    return files.enter_context(RandomAccessTable(rspecifier, holder)) if rspecifier else None


def _look_up(table: RandomAccessTable[T], key: str, what: str) -> T:
    if (value := table.get(key)) is None:
        raise Skip(f"no {what}")
    return value


def _usable_frames(num_frames: int, supervision: Supervision, opts: GetEgsOptions) -> int:
    factor, num_outputs = opts.examples.chunks.frame_subsampling_factor, supervision.frames_per_sequence
    if abs(-(-num_frames // factor) - num_outputs) > opts.supervision_length_tolerance:
        detail = f"{num_outputs} output frames for {num_frames} input frames"
        raise Skip("supervision of the wrong length (see --frame-subsampling-factor)", detail)
    return min(num_frames, num_outputs * factor)


def _deriv_weights(
    table: RandomAccessTable[np.ndarray] | None, key: str, supervision: Supervision, opts: GetEgsOptions
) -> np.ndarray:
    """At least one weight for each output frame."""
    num_outputs = supervision.frames_per_sequence
    if table is None:
        return np.ones(num_outputs, np.float32)
    weights = _look_up(table, key, "derivative weights")
    if abs(len(weights) - num_outputs) > opts.supervision_length_tolerance or not np.isfinite(weights).all():
        detail = f"{len(weights)} weights for {num_outputs} output frames"
        raise Skip("derivative weights of the wrong length, or not finite", detail)
    return np.pad(weights, (0, num_outputs))


def _cut(
    whole: Supervision,
    weights: np.ndarray,
    chunks: list[Chunk],
    labels: PdfLabels | None,
    maker: _ExampleMaker,
) -> Iterator[tuple[Chunk, Supervision | None]]:
    """Each chunk, with `weights` applied to its own, and its part of the supervision."""
    splitter = SupervisionSplitter(whole, labels)
    for chunk in chunks:
        first, size = chunk.first_frame // maker.opts.chunks.frame_subsampling_factor, len(chunk.weights)
        weighted = chunk._replace(weights=chunk.weights * weights[first : first + size])
        yield weighted, splitter.chunk(first, size, maker.rng)


def _chunk_key(key: str, chunk: Chunk, is_long: bool) -> str:
    if is_long:
        return f"{key}-{chunk.first_frame}-{chunk.left_context}-{chunk.num_frames}-{chunk.right_context}-v1"
    return f"{key}-{chunk.first_frame}"


def _listed_length(length: int, listed: list[int]) -> int:
    nearest = min(listed, key=lambda candidate: abs(candidate - length), default=length)
    return nearest if abs(nearest - length) <= _MAX_LENGTH_CHANGE else length


def _with_a_path(supervision: Supervision, normalizer: Normalizer | None) -> Supervision:
    """An utterance's supervision, normalised if there is a normalizer. Raises `Skip` if it has no path."""
    needed, num_frames = min_path_length(supervision.e2e_fsts[0]), supervision.frames_per_sequence
    if needed is None:
        raise Skip("an empty training graph")
    if needed > num_frames:
        raise Skip(TOO_MANY_PHONES, f"it needs {needed} output frames, but has {num_frames}")
    result = supervision if normalizer is None else normalizer.normalize(supervision)
    if result is None:
        raise Skip(NO_PATH)
    return result

"""`chain-transcribe`: audio files, or a live stream, to timed words."""

import glob
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from chain.data.importers.entries import Files
from chain.decode import transcripts
from chain.decode.recognizer import Recognizer
from chain.errors import ChainError, DataError, OptionError
from chain.io.background import ordered_map
from chain.io.files import name_as_text, open_output
from chain.io.folders import output_folder
from chain.options import UseGpu, group, option
from chain.search.weights import WeightOptions, Weights
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

_LIVE = Path("-")


@dataclass(frozen=True)
class TranscribeOptions:
    format: transcripts.Format = option("text", "All but text have times; json and ctm have confidences too")
    out_dir: Path | None = option(None, "Write a file for each recording there, not to standard output")
    graph: Path | None = option(None, "The graph folder. Default: the model's own")
    weights: WeightOptions = group(WeightOptions())
    beam: float | None = option(None, "Lower is faster. Default: a Vosk model's own, or 15", above=0)
    resample: bool = option(False, "Accept audio of a lower rate than the model's")
    use_gpu: UseGpu = option("optional", "Whether the network runs on a GPU")


def transcribe(model_dir: Path, sources: Sequence[Path], opts: TranscribeOptions) -> None:
    """A file that cannot be read does not stop the others, but the call raises at its end."""
    sources = [recording for source in sources for recording in _recordings(source)]
    keys = _keys(sources, opts)
    suffix = "txt" if opts.format == "text" else opts.format
    names = {source: f"{key}.{suffix}" for source, key in keys.items()}
    output = opts.out_dir and output_folder(
        opts.out_dir, "transcript", [], [*map(glob.escape, names.values())], adds=True
    )
    with output or nullcontext() as folder:
        recognizer, failed = _recognizer(model_dir, opts), 0

        def pieces(source: Path) -> Iterator[str]:
            return _pieces(recognizer, source, keys[source], opts.format, len(keys) > 1 and folder is None)

        def whole(source: Path) -> tuple[Path, list[str] | ChainError]:
            try:
                return source, list(pieces(source))
            except ChainError as error:
                return source, error

        results = ordered_map(whole, sources, num_threads(), 4 * num_threads())
        for source, result in results if len(sources) > 1 else [(sources[0], pieces(sources[0]))]:
            if isinstance(result, ChainError):
                logger.error("%s", result)
                failed += 1
                continue
            with open_output("-" if folder is None else folder / names[source]) as file:
                for piece in result:
                    file.write(piece.encode())
                    file.flush()
    if failed:
        raise DataError(f"{failed} of {len(sources)} files could not be transcribed")


def _recordings(source: Path) -> list[Path]:
    if source == _LIVE or not source.is_dir():
        return [source]
    if not (recordings := Files(source).recordings):
        raise DataError(f"{source}: holds no audio or video files; name a recording, or a folder of some")
    return recordings


def _keys(sources: Sequence[Path], opts: TranscribeOptions) -> dict[Path, str]:
    """A name for each recording that is one word: the file's, with as many folders as tell them apart."""
    if len(sources) > 1 and _LIVE in sources:
        raise OptionError("- reads a live stream, so it must be the only AUDIO")
    if len(sources) > 1 and opts.format in ("srt", "vtt") and opts.out_dir is None:
        raise OptionError(f"each recording needs an {opts.format} file of its own; add --out-dir=FOLDER")
    for depth in range(1, max(len(source.parts) for source in sources) + 1):
        tails = [Path(*source.parts[-depth:]) for source in sources]
        keys = [re.sub(r"[\s/]+", "_", name_as_text(tail.parent / tail.stem)) for tail in tails]
        if len(set(keys)) == len(sources):
            return dict(zip(sources, keys, strict=True))
    twice = next(source for source, key in zip(sources, keys, strict=True) if keys.count(key) > 1)
    raise OptionError(f"{twice}: another AUDIO has the same name; give each recording once")


def _recognizer(model_dir: Path, opts: TranscribeOptions) -> Recognizer:
    given = opts.weights if opts.weights.weights is None else opts.weights.resolve(Weights())
    return Recognizer(
        model_dir,
        opts.graph,
        lm_weight=given.lm_weight,
        word_ins_penalty=given.word_ins_penalty,
        beam=opts.beam,
        resample=opts.resample,
        use_gpu=opts.use_gpu,
    )


def _pieces(
    recognizer: Recognizer, source: Path, key: str, form: transcripts.Format, among_others: bool
) -> Iterator[str]:
    utterances = recognizer.utterances(None if source == _LIVE else source)
    utterances = itertools.chain(list(itertools.islice(utterances, 1)), utterances)  # fail before a header
    match form:
        case "text":
            return (
                transcripts.as_keyed_text(utterances, key)
                if among_others
                else transcripts.as_text(utterances)
            )
        case "json" if source == _LIVE:
            return ("".join(transcripts.as_json([words], key)) for words in utterances)
        case "json":
            return transcripts.as_json(utterances, name_as_text(source))
        case "ctm":
            return transcripts.as_ctm(utterances, key)
    return transcripts.as_srt(utterances) if form == "srt" else transcripts.as_vtt(utterances)

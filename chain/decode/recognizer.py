"""Audio to words, from Python."""

import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from chain.decode.model import Model, ModelOptions
from chain.decode.score_stream import recording_stats
from chain.decode.stream import Decoder, Stream
from chain.decode.transcripts import Word
from chain.errors import DataError
from chain.feat.audio import Audio, Resampler, audio_blocks
from chain.io.files import describe
from chain.options import UseGpu, format_value

logger = logging.getLogger(__name__)

_FRAMES_PER_CHUNK = 51


class Recognizer:
    """A model and its graph. Any number of threads may share one.

    >>> recognizer = Recognizer("vosk-model")
    >>> recognizer.recognize("call.wav")
    ['RUBOUT', 'G', 'M']

    Each call stands alone: a model that normalises by speaker takes its statistics from that one recording.
    """

    def __init__(
        self,
        exp_dir: str | Path,
        graph_dir: str | Path | None = None,
        *,
        lm_weight: float | None = None,
        word_ins_penalty: float | None = None,
        beam: float | None = None,
        resample: bool = False,
        use_gpu: UseGpu = "optional",
    ) -> None:
        """`exp_dir` is a folder of chain-train, Kaldi or Vosk. What is None is the model's own.

        `resample` accepts audio of a lower rate than the model's.
        """
        given = {"lm-weight": lm_weight, "word-ins-penalty": word_ins_penalty, "beam": beam}
        values = {name: format_value(value) for name, value in given.items() if value is not None}
        opts = ModelOptions(use_gpu=use_gpu, frames_per_chunk=_FRAMES_PER_CHUNK)
        model = Model(Path(exp_dir), opts, ("features",) if graph_dir else ("features", "graph"))
        self._mfcc, self._resample = model.mfcc, resample
        self._decoder = Decoder.open(model, Path(graph_dir) if graph_dir else None, values)

    @property
    def sample_rate(self) -> int:
        return round(self._mfcc.sample_frequency)

    def recognize(self, audio: str | Path | np.ndarray, *, sample_rate: int | None = None) -> list[str]:
        """The words of `transcribe`, as plain strings."""
        return [word.text for word in self.transcribe(audio, sample_rate=sample_rate)]

    def transcribe(self, audio: str | Path | np.ndarray, *, sample_rate: int | None = None) -> list[Word]:
        """The timed words of a file, or of samples (samples,) that are int16 or floats from -1 to 1.

        `sample_rate` is that of the samples, and by default the model's.
        """
        if isinstance(audio, np.ndarray):
            sound = Audio.from_samples(audio, sample_rate or self.sample_rate)
            utterances = self._utterances(lambda: iter([sound]), "the samples", can_repeat=True)
        else:
            utterances = self.utterances(Path(audio))
        return [word for words in utterances for word in words]

    def stream(self, sample_rate: int | None = None) -> Stream:
        """A stream for audio that comes in pieces. It gives the words that `transcribe` gives the whole."""
        rate = sample_rate or self.sample_rate
        self._check_rate(Audio.from_samples(np.zeros(0), rate).rate, "the stream")
        return Stream(self._decoder, rate)

    def utterances(self, source: Path | None) -> Iterator[list[Word]]:
        """The words between each two pauses of a file, or of standard input, as they become final."""
        name = source or "-"
        return self._utterances(lambda: audio_blocks(name), describe(name), bool(source and source.is_file()))

    def _utterances(
        self, read: Callable[[], Iterator[Audio]], name: str, can_repeat: bool
    ) -> Iterator[list[Word]]:
        blocks, stats, peak = read(), None, 0.0
        first = next(blocks)
        self._check_rate(first.rate, name)
        if can_repeat and self._decoder.model.front_end.cmvn.mode in ("speaker", "utterance"):
            resampler = Resampler(first.rate, self._mfcc.sample_frequency)
            stats = recording_stats((resampler.accept(block.samples) for block in read()), self._mfcc)
        stream = Stream(self._decoder, first.rate, stats)
        for block in itertools.chain([first], blocks):
            peak = max(peak, np.abs(block.samples).max(initial=0))
            yield from stream.utterances(block.samples)
        yield from stream.utterances(np.zeros(0, np.float32), last=True)
        if block.is_cut_off:
            logger.warning(
                "%s: is cut off or damaged at %.1f s; words are missing", name, block.intact_seconds
            )
        if 0 < peak <= 1:
            logger.warning("%s: too faint to recognise; float samples should reach from -1 to 1", name)

    def _check_rate(self, rate: int, name: str) -> None:
        if not (self._resample or self._mfcc.accepts(rate)):
            raise DataError(
                f"{name}: {rate} Hz lacks a band that this {self.sample_rate} Hz model listens to; to accept "
                "more errors, pass --resample (in Python, resample=True)"
            )

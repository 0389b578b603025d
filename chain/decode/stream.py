"""Recognising audio of any length as it comes.

An utterance ends at a pause, by Kaldi's rules: the surer the graph is that a sentence may end there, the
shorter the pause. Speech that goes on too long is cut between two words, and searched again from there.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chain.decode.graph_dir import GraphDir
from chain.decode.model import Model
from chain.decode.rescoring import read_rescorer
from chain.decode.score_stream import ScoreStream
from chain.decode.transcripts import Word
from chain.decode.word_times import TimedWord, timed_words
from chain.errors import ChainError, OptionError
from chain.feat.audio import Audio, Resampler
from chain.options import with_options
from chain.search.lattice import Lattice
from chain.search.rescore import Rescorer
from chain.search.search import SearchOptions
from chain.search.weights import WeightOptions, Weights

logger = logging.getLogger(__name__)

_PAUSES = ((0.5, 2.0), (1.0, 8.0), (2.0, np.inf))  # seconds, and the most that ending may cost
_ONLY_SILENCE, _LONGEST = 5.0, 20.0  # seconds
_CUT_BETWEEN = 6.0, 1.0  # seconds before the present
_BLOCK = 1 << 20  # samples


@dataclass(frozen=True)
class Decoder:
    """What all streams of a recogniser share."""

    model: Model
    graph: GraphDir
    rescorer: Rescorer | None
    search: SearchOptions
    weights: Weights
    silence: frozenset[int]

    @classmethod
    def open(cls, model: Model, graph_dir: Path | None, given: Mapping[str, str] | None = None) -> "Decoder":
        """The graph, and the options of the weights and the search that are not `given`, are the model's.

        But a narrow lattice beam is widened, since it only makes words seem sure.
        """
        experiment, given = model.experiment, dict(given or {})
        weights, search = with_options(WeightOptions(), given), with_options(SearchOptions(), given)
        try:
            search = with_options(search, (experiment.vosk_settings or {}) | given)
        except OptionError as error:
            raise OptionError(f"{experiment.directory}/conf/model.conf: {error}") from None
        search = replace(search, lattice_beam=max(search.lattice_beam, SearchOptions().lattice_beam))
        graph = GraphDir.read(graph_dir or experiment.path("graph"), experiment)
        if path := graph.second_passes.get("rnnlm"):
            logger.warning("%s/ is not used, so Vosk may make fewer errors", path)
        _ = model.outputs  # now, so that threads share it
        silence = frozenset(graph.silence_phones(experiment))
        return cls(model, graph, read_rescorer(graph), search, weights.resolve(experiment.weights), silence)

    @property
    def frame_seconds(self) -> float:
        return self.model.factor * self.model.mfcc.window_shift / self.model.mfcc.sample_frequency

    def words(self, lattice: Lattice | None) -> list[TimedWord]:
        if lattice is None:
            return []
        if self.rescorer is not None:
            lattice = self.rescorer.rescore(lattice, self.search.lattice_beam)
        weights, boundary = self.graph.remaining(self.weights), self.graph.word_boundary
        return timed_words(lattice, weights, self.model.transition_model, boundary, self.silence)


class Stream:
    """One recording on its way to words. `Recognizer.stream` makes one; use it from one thread at a time."""

    def __init__(self, decoder: Decoder, sample_rate: int, stats: np.ndarray | None = None) -> None:
        self._rate, self._resampler = sample_rate, Resampler(sample_rate, decoder.model.mfcc.sample_frequency)
        self._scores, self._search = ScoreStream(decoder.model, stats), Endpointer(decoder)
        self._is_finished = False

    def accept(self, samples: np.ndarray) -> list[Word]:
        """Take one channel of int16 samples, or floats from -1 to 1. Returns the words that became final."""
        audio = Audio.from_samples(np.asarray(samples), self._rate)
        return [word for words in self.utterances(audio.samples) for word in words]

    def finish(self) -> list[Word]:
        """End the audio. Returns the remaining words."""
        return [word for words in self.utterances(np.zeros(0, np.float32), last=True) for word in words]

    @property
    def partial(self) -> list[Word]:
        """The best guess at the words that are not final yet."""
        return [] if self._is_finished else self._search.present()

    def utterances(self, samples: np.ndarray, *, last: bool = False) -> Iterator[list[Word]]:
        """The words of each utterance that ends within these float32 samples on the scale of int16."""
        if self._is_finished:
            raise ChainError("this stream is finished; make another with Recognizer.stream")
        self._is_finished = last
        for first in range(0, len(samples), _BLOCK):
            chunks = self._scores.accept(self._resampler.accept(samples[first : first + _BLOCK]))
            yield from filter(None, map(self._search.advance, chunks))
        if last:
            chunks = self._scores.accept(self._resampler.finish(), last=True)
            yield from filter(None, map(self._search.advance, chunks))
            yield from filter(None, [self._search.present()])


class Endpointer:
    """The search of a recording's scores, one utterance after another. One may end after each `advance`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._search = decoder, decoder.graph.graph.begin(decoder.search)
        self._first = self._end = 0  # the output frames of the present utterance
        self._present: list[Word] | None = []
        self._recent = np.zeros((0, decoder.model.transition_model.num_pdfs), np.float32)

    def present(self) -> list[Word]:
        """The words of the present utterance, if it ended now."""
        if self._present is None:
            self._present = self._placed(self._decoder.words(self._search.finish()))
        return list(self._present)

    def advance(self, scores: np.ndarray) -> list[Word]:
        """Search these frames. Returns the words of the utterance, if it ends with them."""
        decoder = self._decoder
        earliest, latest = (round(seconds / decoder.frame_seconds) for seconds in _CUT_BETWEEN)
        self._search.advance(scores)
        self._present = None
        self._end, self._recent = self._end + len(scores), np.concatenate([self._recent[-earliest:], scores])
        cut = length = self._end - self._first
        if not (at_pause := self._is_at_pause()) and length * decoder.frame_seconds < _LONGEST:
            return []
        words = decoder.words(self._search.finish())
        if not at_pause:
            starts = [word.start for word in words[1:]] + [length]
            gaps = [(start - word.end, word.end, start) for word, start in zip(words, starts, strict=False)]
            if gaps := [gap for gap in gaps if length - earliest <= gap[1] <= length - latest]:
                cut = sum(max(gaps)[1:]) // 2
        final = self._placed([word for word in words if word.end <= cut])
        self._first, self._search = self._first + cut, decoder.graph.graph.begin(decoder.search)
        self._search.advance(self._recent[len(self._recent) - (length - cut) :])
        return final

    def _is_at_pause(self) -> bool:
        decoder, labels = self._decoder, self._search.best_path()["transition_id"]
        phones = decoder.model.transition_model.phone[labels[labels != 0]]
        speech = np.flatnonzero(~np.isin(phones, list(decoder.silence)))
        if not len(speech):
            return not len(phones) or len(phones) * decoder.frame_seconds >= _ONLY_SILENCE
        pause = (len(phones) - 1 - speech[-1]) * decoder.frame_seconds
        return any(pause >= least and self._search.final_relative_cost <= most for least, most in _PAUSES)

    def _placed(self, words: list[TimedWord]) -> list[Word]:
        def seconds(frame: int) -> float:
            return round((self._first + frame) * self._decoder.frame_seconds, 3)

        symbol = self._decoder.graph.words.symbol
        return [Word(symbol(w.word), seconds(w.start), seconds(w.end), round(w.confidence, 6)) for w in words]

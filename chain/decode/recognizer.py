"""Audio to words, from Python."""

from pathlib import Path

import numpy as np

from chain.data.data_dir import Utterance
from chain.data.features import features_from_audio, network_input
from chain.decode.graph_dir import GraphDir
from chain.decode.model import Model, ModelOptions
from chain.errors import DataError, OptionError
from chain.feat.audio import Audio, read_audio
from chain.options import UseGpu
from chain.search.search import SearchOptions
from chain.search.weights import WeightOptions


class Recognizer:
    """A model and its graph.

    >>> recognizer = Recognizer("exp/chain", "exp/chain/graph")
    >>> recognizer.recognize("call.wav")
    ['RUBOUT', 'G', 'M']

    Each call stands alone: a model that normalises by speaker takes its statistics from that one utterance.
    """

    def __init__(
        self,
        exp_dir: str | Path,
        graph_dir: str | Path,
        *,
        lm_weight: float | None = None,
        word_ins_penalty: float | None = None,
        beam: float = 15.0,
        resample: bool = False,
        use_gpu: UseGpu = "optional",
    ) -> None:
        """`exp_dir` is a folder of chain-train, Kaldi or Vosk. `resample` accepts audio at any rate."""
        if not ((lm_weight is None or lm_weight > 0) and beam > 0):
            raise OptionError(f"lm_weight and beam must be above 0, not {lm_weight} and {beam}")
        model = Model(Path(exp_dir), ModelOptions(use_gpu=use_gpu), ("features",))
        self._graph = GraphDir.read(Path(graph_dir), model.experiment)
        self._mfcc, self._front_end, self._outputs = model.mfcc, model.front_end, model.outputs
        self._weights, self._search = (
            WeightOptions(lm_weight, word_ins_penalty).resolve(model.experiment.weights),
            SearchOptions(beam),
        )
        self._resample = resample

    @property
    def sample_rate(self) -> int:
        return round(self._mfcc.sample_frequency)

    def recognize(self, audio: str | Path | np.ndarray, *, sample_rate: int | None = None) -> list[str]:
        """The words of a file, or of samples (samples,) that are int16 or floats from -1 to 1.

        `sample_rate` is that of the samples, and by default the model's.
        """
        if isinstance(audio, np.ndarray):
            name, sound = "the samples", Audio.from_samples(audio, sample_rate or self.sample_rate)
        else:
            name, sound = str(audio), read_audio(Path(audio))
        if not (self._resample or self._mfcc.accepts(sound.rate)):
            raise DataError(
                f"{name}: {sound.rate} Hz, but the model takes {self.sample_rate}; pass resample=True"
            )
        utterance = Utterance(key="audio", speaker="audio")
        features = features_from_audio(utterance, sound, self._mfcc, seed=0)
        ((_, scores),) = self._outputs.compute([network_input(utterance, features, self._front_end)])
        lattice = self._graph.graph.search(scores, self._search)
        return [] if lattice is None else list(self._graph.best_words(lattice, self._weights))

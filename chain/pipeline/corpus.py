"""The checked corpus as training sees it: perturbed copies, their features, and what is held out."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.batches.batching import CorpusMinibatches, MinibatchCutter, make_buckets
from chain.batches.stores import ExampleStore, FeatureStore
from chain.data.augment import keyed_generator, perturb
from chain.data.check import CheckedData
from chain.data.data_dir import DataDir
from chain.data.features import network_inputs
from chain.errors import OptionError
from chain.feat.front_end import FrontEnd
from chain.lang.lang import Lang
from chain.nnet.nnet import Nnet
from chain.pipeline.network import Interface
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe
from chain.pipeline.run import Run

logger = logging.getLogger(__name__)

SPEEDS = (0.9, 1.0, 1.1)
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.02, 300


@dataclass(frozen=True)
class Corpus:
    """Arrays and numbers go by an utterance's place in `data`. `factor` is the frame subsampling factor.

    is_held_out: no copy of such an utterance is trained on. `hours` are those before perturbation.
    """

    data: DataDir
    lang: Lang
    front_end: FrontEnd
    features: FeatureStore
    is_held_out: np.ndarray
    hours: float
    factor: int

    def key(self, number: int) -> str:
        return self.data.utterances[number].key

    def word_ids(self, number: int) -> np.ndarray:
        return self.lang.word_ids(self.data.utterances[number].words or ())

    def output_frames(self, number: int) -> int:
        return -(-int(self.features.num_frames[number]) // self.factor)

    def interface(self, num_pdfs: int) -> Interface:
        return Interface(self.features.dim, self.features.ivector_dim, num_pdfs, self.front_end.mfcc)

    def minibatches(self, path: Path, nnet: Nnet, recipe: Recipe, opts: TrainOptions) -> CorpusMinibatches:
        """Of the examples stored in `path`. Validation takes the held-out utterances at their own speed."""
        store, utterances = ExampleStore(path), self.data.utterances
        context = np.max(
            [nnet.context(name) for name in ("output", "output-xent") if name in nnet.nodes], axis=0
        )
        keys = [utterance.key for utterance in utterances]
        cutter = MinibatchCutter(self.features, store, keys, nnet.dim("output"), tuple(context), self.factor)
        is_held_out = self.is_held_out[store.index["utterance"]]
        if is_held_out.all():
            raise OptionError("every usable utterance is held out for validation; lower --held-out")
        is_original = np.array([utterance.speed == 1 for utterance in utterances])[store.index["utterance"]]
        limits = recipe.minibatch_size, recipe.minibatch_size * (opts.chunk_width // self.factor)
        training, validation = (
            make_buckets(np.flatnonzero(chosen), store.index["length"][chosen], *limits)
            for chosen in (~is_held_out, is_held_out & is_original)
        )
        return CorpusMinibatches(cutter, training, validation, opts.srand)


def perturbed_data(checked: CheckedData, opts: TrainOptions) -> DataDir:
    if not wants_perturbation(opts):
        return checked.data
    if not checked.can_perturb:
        logger.info("Speed and volume are not perturbed, since features or i-vectors are given")
        return checked.data
    speeds = SPEEDS if opts.speed_perturb else (1.0,)
    return perturb(checked.data, speeds=speeds, volume=opts.volume_perturb, seed=opts.srand)


def wants_perturbation(opts: TrainOptions) -> bool:
    return (opts.speed_perturb or opts.volume_perturb) and not opts.lat_dir


def prepare_corpus(
    run: Run, data: DataDir, front_end: FrontEnd, lang: Lang, hours: float, factor: int
) -> Corpus:
    """The features stage."""
    path = run.work / "features"
    if not path.exists():
        with run.stage("features") as details:
            numbers = {utterance.key: number for number, utterance in enumerate(data.utterances)}
            inputs = network_inputs(data, front_end, run.opts.srand)
            FeatureStore.write(path, ((numbers[item.utterance.key], item) for item in inputs))
            details.update(utterances=len(data), megabytes=round(path.stat().st_size / 1e6))
    return Corpus(data, lang, front_end, FeatureStore(path), _hold_out(data, run.opts), hours, factor)


def _hold_out(data: DataDir, opts: TrainOptions) -> np.ndarray:
    keys = sorted({utterance.source_key for utterance in data.utterances})
    count = min(round(_HELD_OUT_SHARE * len(keys)), _MAX_HELD_OUT) if opts.held_out is None else opts.held_out
    held_out = {keys[n] for n in keyed_generator(opts.srand, "held out", "").permutation(len(keys))[:count]}
    logger.info("%d of %d utterances are held out for validation", len(held_out), len(keys))
    return np.array([utterance.source_key in held_out for utterance in data.utterances])

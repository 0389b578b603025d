"""The checked corpus as training sees it: perturbed copies, their features, and what is held out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from chain.batches.batching import CorpusMinibatches, MinibatchCutter, make_buckets
from chain.batches.stores import ExampleStore, FeatureStore
from chain.data.augment import keyed_generator, perturb
from chain.data.data_dir import DataDir
from chain.errors import OptionError
from chain.feat.front_end import FrontEnd
from chain.io.workers import Workers
from chain.lang.lang import Lang
from chain.nnet.nnet import Nnet
from chain.pipeline.cepstra import Cepstra
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.02, 300


@dataclass(frozen=True)
class Corpus:
    """Arrays and numbers go by an utterance's place in `data`. `factor` is the frame subsampling factor.

    is_held_out: no copy of such an utterance is trained on. workers: for the stages that go through it all.
    """

    data: DataDir
    lang: Lang
    front_end: FrontEnd
    features: FeatureStore
    is_held_out: np.ndarray
    factor: int
    workers: Workers

    @cached_property
    def clean_numbers(self) -> list[int]:
        """Of the copies with no noise, room or telephone. Those of one utterance come together."""
        numbers = (number for number, u in enumerate(self.data.utterances) if u.key == u.clean_key)
        return sorted(numbers, key=self.source_key)

    @cached_property
    def copies(self) -> dict[int, list[int]]:
        """By clean copy, those that have its timing, itself included."""
        copies: dict[str, list[int]] = {}
        for number, utterance in enumerate(self.data.utterances):
            copies.setdefault(utterance.clean_key, []).append(number)
        return {number: copies[self.key(number)] for number in self.clean_numbers}

    @cached_property
    def cepstra(self) -> Cepstra:
        are_mfcc = self.front_end.mfcc is not None
        return Cepstra(self.features, self.data, self.clean_numbers, are_mfcc, self.workers)

    def key(self, number: int) -> str:
        return self.data.utterances[number].key

    def source_key(self, number: int) -> str:
        return self.data.utterances[number].source_key

    def word_ids(self, number: int) -> np.ndarray:
        return self.lang.word_ids(self.data.utterances[number].words or ())

    def output_frames(self, number: int) -> int:
        return -(-int(self.features.num_frames[number]) // self.factor)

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
        is_original = np.array([utterance.is_original for utterance in utterances])[store.index["utterance"]]
        limits = recipe.minibatch_size, recipe.minibatch_size * (opts.chunk_width // self.factor)
        training, validation = (
            make_buckets(np.flatnonzero(chosen), store.index["length"][chosen], *limits)
            for chosen in (~is_held_out, is_held_out & is_original)
        )
        return CorpusMinibatches(cutter, training, validation, opts.srand)


def perturbation(opts: TrainOptions) -> Callable[[DataDir], DataDir] | None:
    """What makes the copies that are trained on. Kaldi's lattices fit only the data as it is."""
    corrupts = opts.augment.noisy_copies > 0 or opts.augment.telephone
    if opts.lat_dir or not (opts.speed_perturb or opts.volume_perturb or corrupts):
        return None
    return partial(
        perturb, speeds=opts.speeds, volume=opts.volume_perturb, seed=opts.srand, augment=opts.augment
    )


def hold_out(data: DataDir, opts: TrainOptions) -> np.ndarray:
    """By utterance, whether it is for validation: whole speakers if several fit, or else at random."""
    keys = sorted({utterance.source_key for utterance in data.utterances})
    count = min(round(_HELD_OUT_SHARE * len(keys)), _MAX_HELD_OUT) if opts.held_out is None else opts.held_out
    held_out = {keys[n] for n in keyed_generator(opts.srand, "held out", "").permutation(len(keys))[:count]}
    speakers = _small_speakers(data, count, opts.srand) if opts.held_out_speakers else []
    whose = ""
    if len(speakers) > 1 and 2 * sum(map(len, speakers)) > count:
        held_out = set().union(*speakers)
        whose = f": all those of {len(speakers)} speakers" * (len(speakers) < len(held_out))
    logger.info("%d of %d utterances are held out for validation%s", len(held_out), len(keys), whose)
    return np.array([utterance.source_key in held_out for utterance in data.utterances])


def _small_speakers(data: DataDir, room: int, seed: int) -> list[list[str]]:
    """The keys of random speakers: as many as fit into `room`, of which none takes over half."""
    keys: dict[str, list[str]] = {}
    for utterance in data.utterances:
        if utterance.is_original:
            keys.setdefault(utterance.speaker, []).append(utterance.key)
    candidates, chosen = [group for group in keys.values() if 2 * len(group) <= room], []
    for number in keyed_generator(seed, "held out speakers", "").permutation(len(candidates)):
        if len(candidates[number]) <= room:
            chosen.append(candidates[number])
            room -= len(chosen[-1])
    return chosen

"""The stored features as the aligner's Gaussians and the tree model them."""

from functools import partial

import numpy as np

from chain.batches.stores import FeatureStore
from chain.data.data_dir import DataDir
from chain.feat.cepstra import NUM_CEPSTRA, principal_axes, with_deltas
from chain.io.workers import Workers

_SAMPLE = 200  # utterances that give the principal axes


class Cepstra:
    """Of the utterances with these `numbers`. Each speaker's mean, which stands for the channel, is 0."""

    def __init__(
        self, features: FeatureStore, data: DataDir, numbers: list[int], are_mfcc: bool, workers: Workers
    ) -> None:
        self._features = features
        self._axes = np.eye(features.dim, NUM_CEPSTRA, dtype=np.float32)
        if not are_mfcc:
            sample = map(features.utterance, numbers[:: 1 + len(numbers) // _SAMPLE])
            self._axes = principal_axes(np.concatenate([frames - frames.mean(axis=0) for frames in sample]))
        self._speakers = np.unique([u.speaker for u in data.utterances], return_inverse=True)[1]
        sums = np.zeros((self._speakers.max() + 1, features.dim))
        totals = workers.map_in_batches(partial(_total, features), numbers)
        np.add.at(sums, self._speakers[numbers], np.array(list(totals)))
        counts = np.bincount(self._speakers[numbers], features.num_frames[numbers], len(sums))
        self._means = (sums / np.maximum(counts, 1)[:, None]).astype(np.float32)

    def __call__(self, number: int) -> np.ndarray:
        centred = self._features.utterance(number) - self._means[self._speakers[number]]
        return with_deltas(centred @ self._axes[:, : centred.shape[1]])


def _total(features: FeatureStore, number: int) -> np.ndarray:
    return features.utterance(number).sum(axis=0)

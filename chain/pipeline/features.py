"""The stages from raw features to what the network is given: normalised features, and i-vectors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from chain.batches.stores import FeatureStore
from chain.data.check import CheckedData
from chain.data.features import RawFeatures
from chain.errors import DataError
from chain.experiment.folder import describe_model
from chain.feat.ivector import IvectorExtractor
from chain.feat.ivector_training import train_ivector_extractor
from chain.lang.lang import Lang
from chain.pipeline.run import Run
from cudamatrix.threads import one_blas_thread

FEATURES = "features"


class _Utterances(Sequence):
    def __init__(self, raw: RawFeatures) -> None:
        self._raw = raw

    def __len__(self) -> int:
        return len(self._raw.utterances)

    def __getitem__(self, number: Any) -> Any:
        return self._raw[self._raw.utterances[number].key]


def store_features(
    run: Run, checked: CheckedData, raw: RawFeatures, ivector_dim: int, lang: Lang, factor: int
) -> FeatureStore:
    """Also describes the model's front end in its folder, with an extractor trained here if one is wanted."""
    path, front_end = run.work / FEATURES, checked.front_end
    if not path.exists():
        if ivector_dim and front_end.ivectors is None:
            with run.stage("i-vector extractor"):
                extractor = train_ivector_extractor(_Utterances(raw), seed=run.opts.srand, dim=ivector_dim)
                extractor.write(run.work / "ivector")
            front_end = dataclasses.replace(front_end, ivectors=IvectorExtractor(run.work / "ivector"))
        with run.stage("features") as details, one_blas_thread:
            front_end = raw.with_global_stats(front_end)
            describe_model(run.directory, front_end, lang, factor)
            numbers = {utterance.key: number for number, utterance in enumerate(checked.copies.utterances)}
            inputs = run.progress.counting(raw.network_inputs(front_end), len(numbers))
            FeatureStore.write(path, ((numbers[item.utterance.key], item) for item in inputs))
            details.update(utterances=len(numbers), megabytes=round(path.stat().st_size / 1e6))
    if len(store := FeatureStore(path)) != len(checked.copies):
        raise DataError(f"{path}: holds other utterances than the data gives; train in a new folder")
    return store

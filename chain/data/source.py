"""Whether a folder's features come from feats.scp or from its audio, and with which settings."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from chain.data.data_dir import DataDir
from chain.data.origins import Origins
from chain.data.reading import AudioReader, random_sample, read_features
from chain.errors import ChainError, DataError
from chain.feat.mfcc import MfccOptions

logger = logging.getLogger(__name__)

MODEL_RATE = 16000  # of a new model, unless its audio has less
GMM_DIMS = (13, 16)  # the MFCCs of Kaldi's GMM stages, without and with pitch


@dataclass(frozen=True)
class Source:
    """`data.has_features` tells which it is. `mfcc` is None for given features that are not known MFCCs."""

    data: DataDir
    mfcc: MfccOptions | None
    dim: int


def choose_source(
    data: DataDir,
    mfcc: MfccOptions | None,
    dim: int | None,
    reader: AudioReader,
    origins: Origins,
    prefer_audio: bool,
) -> Source:
    """`mfcc` and `dim` are the model's, where known. `prefer_audio` counts if it gives the same features."""
    if not data.has_features:
        return _from_audio(data, mfcc or data.mfcc, reader)
    found = _given_dim(data)
    theirs = data.mfcc if data.mfcc and data.mfcc.num_ceps == found else None
    wanted = dim or (mfcc.num_ceps if mfcc and data.has_audio else found)
    settings = mfcc or theirs
    settings = settings if settings and settings.num_ceps == wanted else None
    differs = mfcc is not None and data.mfcc is not None and not mfcc.same_features(data.mfcc)
    stale = origins.first_stale(data)
    is_gmm = mfcc is None and dim is None and found in GMM_DIMS
    if (is_gmm or (settings and (differs or stale or found != wanted or prefer_audio))) and reader.sample():
        if is_gmm or found not in (0, wanted):
            logger.warning(
                "%s: the %d features of feats.scp, with any pitch, are not used; the model's MFCCs are "
                "computed from the audio",
                *(data.path, found),
            )
        elif stale:
            logger.warning("%s: feats.scp is not used, as the audio of %s has changed", data.path, stale.key)
        return _from_audio(data, None if is_gmm else settings, reader)
    if differs:
        raise DataError(
            f"{data.path}/conf/mfcc.conf: differs from the model's; compute the features with that one"
        )
    if stale:
        raise DataError(
            f"{data.path}/feats.scp: is older than the audio of {stale.key} ({stale.audio}); compute the "
            "features again, or remove wav.scp to use them as they are"
        )
    if is_gmm:
        logger.warning(
            "%s: its %d features look like the MFCCs of a GMM, where chain models take 40; there is no "
            "readable audio to compute those from",
            *(data.path, found),
        )
    return Source(data, settings, wanted)


def _from_audio(data: DataDir, mfcc: MfccOptions | None, reader: AudioReader) -> Source:
    if mfcc is None:
        rate = _commonest(min(clip.rate, MODEL_RATE) for clip in reader.sample())
        mfcc = MfccOptions.high_resolution(rate or MODEL_RATE)
    return Source(dataclasses.replace(data, has_features=False), mfcc, mfcc.num_ceps)


def _given_dim(data: DataDir) -> int:
    dims = []
    for utterance in random_sample([u for u in data.utterances if u.features]):
        with suppress(ChainError):
            dims.append(read_features(utterance).shape[1])
    return _commonest(filter(None, dims))


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)

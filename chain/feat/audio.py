"""One channel of sound from an entry of wav.scp: a file, a pipe, or an offset into a wave archive.

Of several channels, one that is nearly silent or that repeats another is left out, and the rest are added. So
a stereo recording gives its first channel, as in Kaldi, speech on one side gives that side, and a call with a
speaker on each side gives both. The choice follows the last several seconds, so it also works on a stream.
"""

import dataclasses
import io
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soxr

from chain.errors import DataError, FormatError
from chain.feat.media import INT16_SCALE, open_media
from chain.io.files import Name, describe, locate, open_input

MAX_SAMPLES = 1 << 31  # 37 hours at 16 kHz
MIN_RATE, MAX_RATE = 1000, 768_000

_MAX_OVERLOAD = 10  # floats beyond this are on another scale, not merely loud
_BLOCK, _LIVE_SECONDS = 1 << 20, 0.05
_SILENT, _AS_LOUD = 1e-3, 0.1  # a channel's power, as a share of the loudest's
_REPEATED = 0.5  # correlation
_MEMORY_SECONDS = 10


@dataclass(frozen=True)
class Audio:
    """`samples` are float32 on the scale of 16-bit integers, whatever the file's format.

    intact_seconds: the time in the file at which it is cut off or damaged, if it is.
    """

    samples: np.ndarray
    rate: int
    num_channels: int = 1
    intact_seconds: float | None = None

    @classmethod
    def from_samples(cls, samples: np.ndarray, rate: int) -> "Audio":
        """From int16 samples, or floats from -1 to 1."""
        if samples.ndim != 1 or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
            raise DataError(
                f"expected one channel of int16 or float samples, found {samples.dtype} {samples.shape}"
            )
        if not MIN_RATE <= rate <= MAX_RATE:
            raise DataError(f"the sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}")
        if samples.dtype == np.int16:
            return cls(samples.astype(np.float32), rate)
        if not np.abs(samples).max(initial=0) <= _MAX_OVERLOAD:
            raise DataError("float samples must be finite and from -1 to 1; pass int16 samples as int16")
        return cls(samples.astype(np.float32) * INT16_SCALE, rate)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def is_cut_off(self) -> bool:
        return self.intact_seconds is not None

    def segment(self, start: float, end: float | None) -> np.ndarray:
        return self.samples[round(start * self.rate) : None if end is None else round(end * self.rate)]


def read_audio(
    name: Name,
    start: float = 0.0,
    end: float | None = None,
    *,
    channel: int | None = None,
    content: bytes | None = None,
) -> Audio:
    """From `start` to `end` seconds. Most formats jump there, so a range of a long file costs little.

    channel: counted from 0. content: what `read_content` gave, so that a command need not run again.
    """
    origin = max(0, math.floor(start) - 1)
    size = _BLOCK if end is None else min(_BLOCK, math.ceil(end - origin + 1) * 8000)
    parts, count = [], 0
    with _open(name, content) as file, closing(_blocks(file, name, channel, size, origin)) as blocks:
        for block in blocks:
            parts.append(block.samples)
            count += len(block.samples)
            first = round(start * block.rate) - origin * block.rate
            last = count if end is None else round(end * block.rate) - origin * block.rate
            if count > MAX_SAMPLES:
                raise DataError(f"{describe(name)}: more than {MAX_SAMPLES} samples; split the recording")
            if count > last:
                break
    return dataclasses.replace(block, samples=np.concatenate(parts)[first:last])


def audio_blocks(name: Name, *, channel: int | None = None) -> Iterator[Audio]:
    """A recording of any length in blocks, which a pipe gives as they arrive.

    The last block may be empty, and only it says whether the file is cut off.
    """
    is_in_archive = (locate(name) or (None, 0))[1] > 0
    with _open(name, None) if is_in_archive else open_input(name) as file:
        yield from _blocks(file, name, channel, _BLOCK if file.seekable() else None, 0)


def audio_seconds(path: Path) -> float:
    """As the file gives it. One that does not, such as a browser's recording, is decoded."""
    with open_input(path) as file, open_media(file, str(path), path.suffix) as media:
        return media.seconds or sum(block.shape[1] for block in media.blocks(_BLOCK)) / max(media.rate, 1)


def read_content(name: Name) -> bytes | None:
    """The bytes of a pipe or of an archive's entry; None for a plain file, which is read in place."""
    path, offset = locate(name) or (None, 0)
    if path is not None and not offset and path.is_file():
        return None
    with open_input(name) as file:
        head = file.read(8)  # RIFF and the size of the rest
        return head + file.read(int.from_bytes(head[4:], "little") if offset else -1)


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    return samples if rate == new_rate else soxr.resample(samples, rate, new_rate)


class Resampler:
    """`resample` for float32 samples that come in pieces."""

    def __init__(self, rate: float, new_rate: float) -> None:
        self._stream = None if rate == new_rate else soxr.ResampleStream(rate, new_rate, 1)

    def accept(self, samples: np.ndarray) -> np.ndarray:
        return samples if self._stream is None else self._stream.resample_chunk(samples)

    def finish(self) -> np.ndarray:
        nothing = np.zeros(0, np.float32)
        return nothing if self._stream is None else self._stream.resample_chunk(nothing, last=True)


@contextmanager
def _open(name: Name, content: bytes | None) -> Iterator[BinaryIO]:
    """Some formats keep their index at the end, so a pipe is read whole."""
    content = read_content(name) if content is None else content
    with open_input(name) if content is None else io.BytesIO(content) as file:
        yield file


def _blocks(
    file: BinaryIO, name: Name, channel: int | None, size: int | None, start: int
) -> Generator[Audio, None, None]:
    label, location = describe(name), locate(name)
    with open_media(file, label, location[0].suffix if location else "") as media:
        if not MIN_RATE <= media.rate <= MAX_RATE:
            raise FormatError(f"{label}: its header gives a sample rate of {media.rate} Hz")
        rate, count = media.recorded_rate, 1
        resampler, mixer = Resampler(media.rate, rate), _Mixer(media.rate)
        for block in media.blocks(size or round(_LIVE_SECONDS * media.rate), start):
            if not np.abs(block).max() <= _MAX_OVERLOAD * INT16_SCALE:
                raise DataError(
                    f"{label}: some samples are NaN or far beyond full scale; floats must be from -1 to 1"
                )
            if (channel or 0) >= (count := len(block)):
                raise DataError(f"{label}: has no channel {channel}; its {count} are counted from 0")
            mono = block[channel or 0] if channel is not None or count == 1 else mixer.mix(block)
            yield Audio(resampler.accept(mono), rate, count)
        yield Audio(resampler.finish(), rate, count, media.intact_seconds)


class _Mixer:
    def __init__(self, rate: int) -> None:
        self._memory, self._products = _MEMORY_SECONDS * rate, np.zeros((1, 1))

    def mix(self, block: np.ndarray) -> np.ndarray:
        centred = block - block.mean(axis=1, keepdims=True)
        recent = np.einsum("it,jt->ij", centred, centred, dtype=np.float64)
        self._products = products = self._products * math.exp(-block.shape[1] / self._memory) + recent
        powers = products.diagonal()
        repeats = products**2 >= _REPEATED**2 * np.outer(powers, powers)
        first, *others = np.argsort(-np.minimum(powers, _AS_LOUD * powers.max()), kind="stable").tolist()
        chosen = [first]
        for other in others:
            if powers[other] > _SILENT * powers.max() and not repeats[other, chosen].any():
                chosen.append(other)
        return block[chosen].sum(axis=0)

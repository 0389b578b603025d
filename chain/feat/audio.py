"""Audio from the entries of wav.scp: files that libsndfile reads, pipes, and offsets into wave archives."""

import io
import re
from dataclasses import dataclass

import numpy as np
import soundfile
import soxr

from chain.errors import DataError, FormatError
from chain.io.files import Name, locate, open_input

MAX_SAMPLES = 1 << 31  # 37 hours at 16 kHz
MIN_RATE, MAX_RATE = 1000, 768_000
_INT16_SCALE = 32768
_MAX_OVERLOAD = 10  # floats beyond this are on another scale, not merely loud
_MAX_SAMPLE = 1e6  # in a float file; the power spectrum stays well within float32
_BLOCK = 1 << 20
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write WAV to a pipe put a size above this in the header.
_SHORT_DATA_CHUNK = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)


@dataclass(frozen=True)
class Audio:
    """`samples` are the first channel, float32 on the scale of 16-bit integers whatever the file's format."""

    samples: np.ndarray
    rate: int
    num_channels: int = 1
    is_cut_off: bool = False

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
        return cls(samples.astype(np.float32) * _INT16_SCALE, rate)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def segment(self, start: float, end: float | None) -> np.ndarray:
        return self.samples[round(start * self.rate) : None if end is None else round(end * self.rate)]


class _Content(io.BytesIO):
    """A damaged header makes libsndfile seek before the start, in a callback that must not raise."""

    def seek(self, offset: int, whence: int = 0, /) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return super().seek(0, io.SEEK_END)


def read_audio(name: Name) -> Audio:
    location = locate(name)
    in_archive = location is not None and location[1] > 0
    with open_input(name) as file:
        content = file.read(8)  # RIFF and the size of the rest
        content += file.read(int.from_bytes(content[4:], "little") if in_archive else -1)
    try:
        with soundfile.SoundFile(_Content(content)) as sound:
            return _decode(sound, name)
    except soundfile.LibsndfileError as error:
        raise FormatError(f"{name}: not readable as audio: {error.error_string.rstrip('.')}") from None


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    return samples if rate == new_rate else soxr.resample(samples, rate, new_rate)


def _decode(sound: soundfile.SoundFile, name: Name) -> Audio:
    """Read block by block, since a header's length may be wrong."""
    if not MIN_RATE <= sound.samplerate <= MAX_RATE:
        raise FormatError(f"{name}: its header gives a sample rate of {sound.samplerate} Hz")
    blocks = [np.zeros(0, np.float32)]
    while len(block := sound.read(_BLOCK // sound.channels, dtype="float32", always_2d=True)):
        if not np.abs(block[:, 0]).max() <= _MAX_SAMPLE:
            raise DataError(f"{name}: some samples are NaN or infinite, or far beyond full scale")
        blocks.append(block[:, 0] * np.float32(_INT16_SCALE))
        if sound.tell() > MAX_SAMPLES:
            raise DataError(f"{name}: more than {MAX_SAMPLES} samples; split the recording")
    samples = np.concatenate(blocks)
    promised = _SHORT_DATA_CHUNK.search(sound.extra_info)
    is_cut_off = promised is not None and int(promised[1]) < _UNKNOWN_SIZE
    return Audio(samples, sound.samplerate, sound.channels, is_cut_off)

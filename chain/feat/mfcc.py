"""Kaldi's MFCC features, many frames at a time.

Each frame x of the signal is dithered, centred, pre-emphasised (x[i] -= p x[i-1]), windowed and padded. Then

    features = lifter * DCT(log(mel_banks |FFT(x)|^2))

where the banks are triangles, evenly spaced on the scale mel(f) = 1127 ln(1 + f / 700). Every step is one
NumPy call over a block of frames.
"""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from chain.errors import OptionError
from chain.feat.audio import MAX_RATE, MIN_RATE
from chain.io.conf import read_conf
from chain.options import group, option
from cudamatrix.threads import one_blas_thread

_BLOCK_FRAMES = 256  # keeps a block's intermediate arrays in the cache
_NOISE_WINDOWS = 32
_EPSILON = float(np.finfo(np.float32).eps)
_WITHOUT_EFFECT = (
    "vtln-low",
    "vtln-high",
    "debug-mel",
    "max-feature-vectors",
    "output-format",
    "min-duration",
)

Window = Literal["povey", "hamming", "hanning", "sine", "blackman", "rectangular"]


@dataclass(frozen=True)
class MfccOptions:
    """The settings of mfcc.conf, with Kaldi's defaults."""

    sample_frequency: float = option(16000.0, "Sample rate in Hz", minimum=MIN_RATE, maximum=MAX_RATE)
    frame_length: float = option(25.0, "Frame length in ms", minimum=2, maximum=1000)
    frame_shift: float = option(10.0, "Frame shift in ms", minimum=1, maximum=1000)
    snip_edges: bool = option(True, "Keep only whole frames; otherwise reflect the signal at its ends")
    dither: float = option(1.0, "Standard deviation of the noise added to each frame", minimum=0, maximum=1e5)
    remove_dc_offset: bool = option(True, "Subtract each frame's mean")
    preemphasis_coefficient: float = option(0.97, "Pre-emphasis", minimum=0, maximum=1)
    window_type: Window = option("povey", "Window function")
    blackman_coeff: float = option(0.42, "Constant of the Blackman window", minimum=0, maximum=1)
    round_to_power_of_two: bool = option(True, "Pad frames to a power of two for the FFT")
    num_mel_bins: int = option(23, "Number of mel banks", minimum=3, maximum=1000)
    low_freq: float = option(20.0, "Lower edge of the banks in Hz", minimum=0)
    high_freq: float = option(0.0, "Upper edge in Hz; zero or less counts from half the sample rate")
    num_ceps: int = option(13, "Number of cepstral coefficients", minimum=1)
    cepstral_lifter: float = option(22.0, "Scaling of the higher coefficients", minimum=0, maximum=1e5)
    use_energy: bool = option(True, "Replace the first coefficient by the log energy")
    raw_energy: bool = option(True, "Take the energy before pre-emphasis and windowing")
    energy_floor: float = option(0.0, "Least energy", minimum=0, maximum=1e30)
    htk_compat: bool = option(False, "Put the first coefficient last, scaled as HTK does")
    allow_downsample: bool = option(False, "For Kaldi; here audio of a higher rate is always resampled")
    allow_upsample: bool = option(False, "Resample audio of a lower rate")
    # It describes the recordings and not the model, so it is read but never written.
    channel: int | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.num_ceps > self.num_mel_bins:
            raise OptionError(f"--num-ceps={self.num_ceps} is more than --num-mel-bins={self.num_mel_bins}")
        if not self.low_freq < self.upper_edge <= self.sample_frequency / 2:
            raise OptionError(
                f"--low-freq={self.low_freq:g} and --high-freq={self.high_freq:g} "
                f"are not a band below half of --sample-frequency={self.sample_frequency:g}"
            )

    @classmethod
    def read(cls, path: Path) -> "MfccOptions":
        file = read_conf(path, _MfccFile(), ignored=_WITHOUT_EFFECT)
        if file.subtract_mean or file.vtln_warp != 1:
            raise OptionError(
                f"{path}: --subtract-mean and --vtln-warp are not computed here; supply feats.scp"
            )
        return dataclasses.replace(file.mfcc, channel=None if file.channel < 0 else file.channel)

    @classmethod
    def high_resolution(cls, rate: int) -> "MfccOptions":
        """The 40 coefficients of Kaldi's chain recipes: up to 3.8 kHz for telephone speech, else 7.6 kHz."""
        low, high = (40.0, -200.0) if rate <= 8000 else (20.0, -400.0 if rate <= 16000 else 7600.0)
        return cls(float(rate), use_energy=False, num_mel_bins=40, num_ceps=40, low_freq=low, high_freq=high)

    @property
    def upper_edge(self) -> float:
        return self.high_freq if self.high_freq > 0 else self.sample_frequency / 2 + self.high_freq

    @property
    def window_size(self) -> int:
        return int(self.sample_frequency * 0.001 * self.frame_length)

    @property
    def window_shift(self) -> int:
        return int(self.sample_frequency * 0.001 * self.frame_shift)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window_size - 1).bit_length() if self.round_to_power_of_two else self.window_size

    def accepts(self, rate: int) -> bool:
        """Audio of a lower rate lacks a band that the model listens to."""
        return rate >= self.sample_frequency or self.allow_upsample

    def same_features(self, other: "MfccOptions") -> bool:
        """Whether a model trained with these settings can take features made with the others."""
        free = {"dither": 0, "allow_downsample": False, "allow_upsample": False, "channel": None}
        return dataclasses.asdict(self) | free == dataclasses.asdict(other) | free

    def num_frames(self, num_samples: int) -> int:
        if self.snip_edges:
            return max(0, 1 + (num_samples - self.window_size) // self.window_shift)
        return (num_samples + self.window_shift // 2) // self.window_shift


@dataclass(frozen=True)
class _MfccFile:
    """mfcc.conf may also hold the options of the program compute-mfcc-feats."""

    mfcc: MfccOptions = group(MfccOptions())
    channel: int = option(-1, "", minimum=-1)
    subtract_mean: bool = option(False, "")
    vtln_warp: float = option(1.0, "")


@one_blas_thread
def compute_mfcc(samples: np.ndarray, opts: MfccOptions, rng: np.random.Generator) -> np.ndarray:
    """float32 (frames, num_ceps) from samples on the scale of 16-bit integers. `rng` makes the dither."""
    features = np.empty((opts.num_frames(len(samples)), opts.num_ceps), np.float32)
    if len(features):
        frames = _frames(samples.astype(np.float32, copy=False), opts)
        for first in range(0, len(features), _BLOCK_FRAMES):
            block = slice(first, min(first + _BLOCK_FRAMES, len(features)))
            features[block] = _cepstra(frames[block], opts, rng)
    return features


def _frames(samples: np.ndarray, opts: MfccOptions) -> np.ndarray:
    """A view (at least num_frames, window_size) of the signal."""
    size, shift = opts.window_size, opts.window_shift
    if not opts.snip_edges:
        first = shift // 2 - size // 2
        samples = np.pad(samples, size, mode="symmetric")[size + first :]
    return np.lib.stride_tricks.sliding_window_view(samples, size)[::shift]


def _cepstra(frames: np.ndarray, opts: MfccOptions, rng: np.random.Generator) -> np.ndarray:
    window, banks, dct = _tables(opts)
    frames = _dithered(frames, opts, rng) if opts.dither else frames.copy()
    if opts.remove_dc_offset:
        frames -= frames.mean(axis=1, keepdims=True)
    samples, emphasised = frames.ravel(), np.empty_like(frames)
    later = emphasised.ravel()[1:]  # as one row, which is quicker
    np.subtract(samples[1:], np.multiply(samples[:-1], opts.preemphasis_coefficient, out=later), out=later)
    emphasised[:, 0] = (1 - opts.preemphasis_coefficient) * frames[:, 0]
    padded = np.zeros((len(frames), opts.fft_size), np.float32)
    emphasised = np.multiply(emphasised, window, out=padded[:, : opts.window_size])
    parts = np.fft.rfft(padded, norm="ortho").view(np.float32)  # unscaled, it works in float64
    cepstra = np.log(np.maximum(np.square(parts, out=parts) @ banks, _EPSILON)) @ dct
    if opts.use_energy:
        signal = frames if opts.raw_energy else emphasised
        energy = np.einsum("ij,ij->i", signal, signal)
        cepstra[:, 0] = np.log(np.maximum(energy, max(_EPSILON, opts.energy_floor)))
    if opts.htk_compat:
        cepstra[:, 0] *= 1 if opts.use_energy else 2**0.5
        cepstra = np.roll(cepstra, -1, axis=1)
    return cepstra


def _dithered(frames: np.ndarray, opts: MfccOptions, rng: np.random.Generator) -> np.ndarray:
    """Each frame takes a random stretch of one run of noise. New noise for each would double the time."""
    noise = opts.dither * rng.standard_normal(_NOISE_WINDOWS * opts.window_size, dtype=np.float32)
    stretches = np.lib.stride_tricks.sliding_window_view(noise, opts.window_size)
    chosen = stretches[rng.integers(len(stretches), size=len(frames))]
    return np.add(chosen, frames, out=chosen)


@functools.cache
def _tables(opts: MfccOptions) -> tuple[np.ndarray, ...]:
    """The banks take the real and the imaginary parts of an orthonormal FFT."""
    banks = opts.fft_size * _mel_banks(opts).repeat(2, axis=0)
    return tuple(table.astype(np.float32) for table in (_window(opts), banks, _liftered_dct(opts)))


def _window(opts: MfccOptions) -> np.ndarray:
    angle = np.linspace(0, 2 * np.pi, opts.window_size)
    hanning = 0.5 - 0.5 * np.cos(angle)
    return {
        "povey": hanning**0.85,
        "hanning": hanning,
        "hamming": 0.54 - 0.46 * np.cos(angle),
        "sine": np.sin(angle / 2),
        "blackman": hanning + (0.5 - opts.blackman_coeff) * (np.cos(2 * angle) - 1),
        "rectangular": np.ones_like(angle),
    }[opts.window_type]


def _mel_banks(opts: MfccOptions) -> np.ndarray:
    """(FFT bins, num_mel_bins)."""

    def mel(hertz: np.ndarray | float) -> np.ndarray:
        return 1127 * np.log1p(hertz / 700)

    edges, width = np.linspace(mel(opts.low_freq), mel(opts.upper_edge), opts.num_mel_bins + 2, retstep=True)
    bins = mel(np.fft.rfftfreq(opts.fft_size, 1 / opts.sample_frequency))
    return np.maximum(0, 1 - np.abs(bins[:, None] - edges[1:-1]) / width)


def _liftered_dct(opts: MfccOptions) -> np.ndarray:
    """(num_mel_bins, num_ceps)."""
    size, order = opts.num_mel_bins, np.arange(opts.num_ceps)
    dct = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, order)) * np.sqrt(
        np.where(order, 2, 1) / size
    )
    lifter = opts.cepstral_lifter
    return dct * (1 + lifter / 2 * np.sin(np.pi * order / lifter)) if lifter else dct

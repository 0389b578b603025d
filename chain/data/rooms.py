"""Random rooms and microphones, as filters that keep the timing of speech.

Sound reaches a microphone directly, over a distance d, and from each mirror image of its source in the walls
of a box (Allen and Berkley, 1979). An image at distance r arrives (r - d) / c later, with d / r of the
amplitude. Space holds one image in each volume V, so dense echoes are Gaussian noise with

    4 pi r^2 c / V  echoes a second  *  (d / r)^2  =  4 pi c d^2 / V

of the direct sound's energy in each second. Only the early images are therefore computed. Absorption takes
60 dB from all echoes in the reverberation time, which is shorter at high frequencies.
"""

import numpy as np

LEAD = 64  # taps before the direct sound, for the ringing of zero-phase filters

_SPEED_OF_SOUND = 343.0
_EARLY_SECONDS = 0.05
_MAX_REVERBERATION = 1.0  # seconds
_BAND_CENTRES = (250.0, 1500.0, 7000.0)


def random_room(rate: float, rng: np.random.Generator) -> np.ndarray:
    """The response of a room, from a closet to a hall, and a microphone. The direct sound is at `LEAD`."""
    size = np.exp(rng.uniform(np.log([2.5, 2.5, 2.3]), np.log([15, 12, 4.5])))
    source, microphone = rng.uniform(0.1, 0.9, (2, 3)) * size
    apart = np.linalg.norm(microphone - source)
    distance = min(apart, np.exp(rng.uniform(np.log(0.3), np.log(4.0))))
    microphone = source + (microphone - source) * distance / apart
    absorption = np.exp(rng.uniform(np.log(0.1), np.log(0.7)))
    surface = 2 * size @ np.roll(size, 1)
    seconds = min(0.161 * size.prod() / (surface * absorption), _MAX_REVERBERATION)  # Sabine's formula

    length = 1 << int(LEAD + max(0.7 * seconds, _EARLY_SECONDS) * rate).bit_length()
    echoes = rng.standard_normal(length, np.float32)
    echoes *= np.sqrt(4 * np.pi * _SPEED_OF_SOUND * distance**2 / (size.prod() * rate))
    early = _early_echoes(size, source, microphone, rate, rng)
    echoes[:LEAD], echoes[LEAD : LEAD + len(early)] = 0, early

    time = np.maximum(np.arange(length, dtype=np.float32) - LEAD, 0) / np.float32(rate)
    times = (seconds * np.array([rng.uniform(0.8, 1.3), 1, rng.uniform(0.4, 0.9)])).astype(np.float32)
    bands = np.fft.rfft(echoes * np.exp(-6.9 * time / times[:, None]))
    hertz = np.fft.rfftfreq(length, 1 / rate)
    spectrum = np.exp(-2j * np.pi * LEAD / rate * hertz)
    for band, weights in zip(bands, np.eye(len(bands)), strict=True):
        spectrum += band * np.interp(hertz, _BAND_CENTRES, weights)
    return np.fft.irfft(spectrum * random_gains(hertz, 3.0, rng)).astype(np.float32)


def random_gains(hertz: np.ndarray, decibels: float, rng: np.random.Generator) -> np.ndarray:
    """A frequency response that strays by about `decibels`, independently in each octave."""
    octaves = 62.5 * 2.0 ** (np.arange(9) + rng.uniform(-0.5, 0.5))
    return np.interp(hertz, octaves, 10 ** (rng.normal(0, decibels, len(octaves)) / 20)).astype(np.float32)


def apply_filter(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve by overlap and add, with tap `LEAD` as time zero. The length stays."""
    taps = len(response)
    step, total = 3 * taps, len(samples) + LEAD
    blocks = np.zeros((-(-total // step), step), np.float32)
    blocks.reshape(-1)[: len(samples)] = samples
    spectra = np.fft.rfft(np.pad(blocks, ((0, 0), (0, taps))), norm="ortho")  # unscaled, it works in float64
    spectra *= np.fft.rfft(response, step + taps)
    filtered = np.fft.irfft(spectra, norm="ortho")
    filtered[1:, :taps] += filtered[:-1, step:]
    return filtered[:, :step].reshape(-1)[LEAD:total]


def _early_echoes(
    size: np.ndarray, source: np.ndarray, microphone: np.ndarray, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """From the time of the direct sound, and without it. Random signs keep a constant from building up."""
    distance = np.linalg.norm(microphone - source)
    reach = distance + _SPEED_OF_SOUND * _EARLY_SECONDS
    squares = []
    for side, at, to in zip(size, source, microphone, strict=True):
        cells = 2 * side * np.arange(-(count := int(reach / (2 * side)) + 1), count + 1)
        squares.append((np.concatenate([cells + at, cells - at]) - to) ** 2)
    paths = np.sqrt(sum(np.ix_(*squares))).ravel()
    paths = paths[(paths > distance + 1e-6) & (paths < reach)]
    delays = np.ceil((paths - distance) / _SPEED_OF_SOUND * rate).astype(int)
    amplitudes = rng.choice([-1, 1], len(paths)) * distance / paths
    return np.bincount(delays, amplitudes, int(_EARLY_SECONDS * rate))

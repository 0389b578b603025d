"""A small formant synthesiser: phones in, samples out.

Each phone is a few segments with targets for three formants, the strength of voicing, and a band of noise.
The targets are smoothed over time, so that neighbouring phones colour one another. Every 5 ms they give two
spectral envelopes, which filter a pulse train and white noise by overlap-add.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE = 16_000
HOP = 80
WINDOW = 4 * HOP
FREQUENCIES = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE).astype(np.float32)
BANDWIDTHS = np.array([90, 110, 170, 250], np.float32)


def sonorant(ms, f1, f2, f3, voicing=1.0):
    """A segment: milliseconds, three formants in Hz, voicing, noise, and its centre and width in Hz."""
    return (ms, f1, f2, f3, voicing, 0.0, 3000, 2000)


def fricative(ms, f2, noise, centre, width, voicing=0.0):
    return (ms, 320, f2, 2600, voicing, noise, centre, width)


def plosive(f2, centre, width):
    return [fricative(55, f2, 0.0, centre, width), fricative(35, f2, 0.5, centre, width)]


PHONES = {
    "AA": [sonorant(140, 730, 1090, 2440)],
    "AH": [sonorant(90, 620, 1220, 2550)],
    "AO": [sonorant(140, 570, 840, 2410)],
    "AY": [sonorant(110, 700, 1200, 2550), sonorant(70, 420, 1900, 2550)],
    "EH": [sonorant(100, 530, 1760, 2480)],
    "EY": [sonorant(90, 480, 1800, 2520), sonorant(70, 330, 2150, 2700)],
    "IH": [sonorant(85, 400, 1900, 2570)],
    "IY": [sonorant(130, 280, 2250, 2950)],
    "OW": [sonorant(90, 540, 1050, 2300), sonorant(70, 430, 820, 2300)],
    "UW": [sonorant(140, 310, 950, 2240)],
    "L": [sonorant(70, 330, 1050, 2880, 0.6)],
    "R": [sonorant(75, 340, 1100, 1450, 0.7)],
    "W": [sonorant(70, 290, 610, 2150, 0.6)],
    "Y": [sonorant(70, 260, 2100, 3020, 0.6)],
    "N": [sonorant(80, 250, 1450, 2500, 0.35)],
    "F": [fricative(100, 1100, 0.12, 3500, 3500)],
    "TH": [fricative(95, 1400, 0.1, 5500, 2500)],
    "S": [fricative(110, 1500, 0.5, 5800, 1100)],
    "V": [fricative(65, 1100, 0.08, 3500, 3500, voicing=0.25)],
    "Z": [fricative(85, 1500, 0.3, 5800, 1100, voicing=0.25)],
    "K": plosive(1990, 2200, 600),
    "P": plosive(900, 900, 900),
    "T": plosive(1700, 4200, 1200),
    "SIL": [fricative(200, 1500, 0.0, 3000, 2000)],
}


@dataclass(frozen=True)
class Voice:
    pitch: float  # Hz
    tract: float  # scales every resonance
    pace: float  # scales every duration
    tilt: float  # of the source's spectrum, as a power of frequency
    breath: float
    accent: dict  # by phone, a factor for each formant

    @classmethod
    def random(cls, rng):
        height = rng.uniform()  # shorter vocal tracts go with higher pitch
        return cls(
            pitch=90 * 2.5**height * rng.uniform(0.9, 1.1),
            tract=0.9 + 0.25 * height + rng.uniform(-0.03, 0.03),
            pace=rng.uniform(0.85, 1.2),
            tilt=rng.uniform(-0.3, 0.3),
            breath=rng.uniform(0.02, 0.15),
            accent={phone: rng.normal(1, 0.03, 3) for phone in PHONES},
        )


def speak(phones, voice, rng):
    """Samples in [-1, 1], at a random level and with background noise at 15 to 35 dB below the speech."""
    tracks = _tracks(phones, voice, rng)
    voicing, noise, centre, width = tracks[:, 3:].T[..., None]
    formants = np.column_stack([tracks[:, :3], np.full(len(tracks), 3600 * voice.tract, np.float32)])
    resonances = 1 / np.sqrt(1 + (2 * (FREQUENCIES - formants[..., None]) / BANDWIDTHS[:, None]) ** 2)
    tract = np.einsum("tfk,f->tk", resonances, np.float32([1, 0.55, 0.3, 0.15]))
    tract *= voicing * (1 + FREQUENCIES / 1000) ** (voice.tilt - 0.5)
    hiss = 0.25 * noise * np.exp(-0.5 * ((FREQUENCIES - centre) / width) ** 2) + voice.breath * tract

    length = (len(tracks) - 1) * HOP + WINDOW
    spectra = tract * _spectra(_pulses(length, voice.pitch, rng)) + hiss * _spectra(rng.normal(size=length))
    speech = _overlap_add(spectra)
    colour = (1 + FREQUENCIES / 300) ** -rng.uniform(0, 1)
    background = _overlap_add(colour * _spectra(rng.normal(size=length)))
    mixture = speech / speech.std() + background / background.std() * 10 ** (-rng.uniform(15, 35) / 20)
    return mixture / np.abs(mixture).max() * rng.uniform(0.1, 0.9)


def _tracks(phones, voice, rng):
    """[frames, 7]: a segment's fields after its duration. No two tokens of a phone are the same."""
    segments = np.array([segment for phone in phones for segment in PHONES[phone]])
    accent = np.array([voice.accent[phone] for phone in phones for _ in PHONES[phone]])
    segments *= rng.lognormal(0, [0.18, 0.04, 0.04, 0.03, 0.2, 0.2, 0.05, 0.1], segments.shape)
    segments[:, 1:4] *= accent
    segments[:, [1, 2, 3, 6]] *= voice.tract
    frames = np.ceil(segments[:, 0] * voice.pace * SAMPLE_RATE / HOP / 1000).astype(int)
    steps = np.repeat(segments[:, 1:], frames, axis=0)
    return np.hstack([_smooth(steps[:, :3], 15), _smooth(steps[:, 3:], 5)]).astype(np.float32)


def _smooth(values, size):
    window = np.hanning(size + 2)[1:-1]
    padded = np.pad(values, [(size // 2, size // 2), (0, 0)], mode="edge")
    return sliding_window_view(padded, size, axis=0) @ (window / window.sum())


def _pulses(length, pitch, rng):
    """A pulse train of unit power whose pitch wanders and falls."""
    knots = rng.normal(0, 0.08, 8) + np.linspace(0.1, -0.1, 8)
    contour = pitch * np.exp(np.interp(np.linspace(0, 7, length), np.arange(8), knots))
    pulses = np.diff(np.floor(np.cumsum(contour) / SAMPLE_RATE), prepend=0)
    return pulses / pulses.std()


def _spectra(samples):
    return np.fft.rfft((sliding_window_view(samples, WINDOW)[::HOP] * np.hanning(WINDOW)).astype(np.float32))


def _overlap_add(spectra):
    frames = (np.fft.irfft(spectra) * np.hanning(WINDOW)).reshape(len(spectra), -1, HOP)
    overlap = frames.shape[1]
    samples = np.zeros((len(frames) + overlap - 1, HOP))
    for part in range(overlap):
        samples[part : part + len(frames)] += frames[:, part]
    return samples.ravel()

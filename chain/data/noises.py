"""Synthetic noises, new at each call: steady, surging, knocking, humming and musical, at any level."""

import numpy as np

from chain.data.rooms import random_gains

_SECONDS = 4  # about; a longer noise repeats
_PERIOD = 2048  # samples in the table of a tone's waveform


def synthetic_noise(rate: float, rng: np.random.Generator) -> np.ndarray:
    """A few seconds of one kind, with a random spectrum."""
    length = 1 << round(np.log2(_SECONDS * rate))
    kinds = (_steady, _surging, _knocks, _hum, _music, _music)
    noise = kinds[rng.integers(len(kinds))](length, rate, rng)
    hertz = np.fft.rfftfreq(length, 1 / rate).astype(np.float32)
    slope = (1 + hertz / 200) ** -rng.uniform(0, 1) * (hertz > 20)
    return np.fft.irfft(np.fft.rfft(noise, norm="ortho") * (slope * random_gains(hertz, 6.0, rng)))


def _steady(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    return rng.random(length, np.float32) - 0.5


def _surging(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Wind, traffic or water."""
    return _steady(length, rate, rng) * np.exp(_wander(length, rate, rng) * rng.uniform(0.3, 1.2))


def _knocks(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Steps, keys or dishes, over a faint floor."""
    starts = np.unique(rng.integers(length, size=rng.integers(3, 40)))
    envelope, _ = _strikes(starts - starts[0], length, rate * rng.uniform(0.005, 0.15), rng)
    return _steady(length, rate, rng) * (envelope + 0.03)


def _hum(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """A motor, a siren or a bird, whose pitch is steady or wanders."""
    pitch, depth = 50 * 60 ** rng.random(), 0.3 * rng.random() ** 3
    tone = _tone(pitch * np.exp(depth * _wander(length, rate, rng)), rate, rng)
    return tone + _steady(length, rate, rng) * rng.random()


def _music(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Voices that play notes of one scale to one beat, and perhaps drums."""
    beats = np.arange(0, length, int(rate * rng.uniform(0.1, 0.3)))
    scale = 55 * 2 ** (rng.random() + np.array([0, 2, 4, 5, 7, 9, 11]) / 12)

    def strikes(decay: float) -> tuple[np.ndarray, np.ndarray]:
        is_played = (rng.random(len(beats)) < rng.uniform(0.1, 0.9)) | (beats == 0)
        return _strikes(beats[is_played], length, decay * rate, rng)

    music = _steady(length, rate, rng) * strikes(rng.uniform(0.02, 0.15))[0] * max(rng.uniform(-2, 4), 0.05)
    for _ in range(rng.integers(2, 6)):
        envelope, durations = strikes(0.08 * 30 ** rng.random())
        pitches = rng.choice(scale, len(durations)) * 2 ** rng.integers(4)
        music += envelope * _tone(np.repeat(pitches, durations), rate, rng)
    return music


def _wander(length: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Straight lines between standard normal values, from 0.5 to 10 of them a second."""
    count = 1 << max(1, round(np.log2(length / rate * 0.5 * 20 ** rng.random())))
    values = rng.standard_normal((count, 1), np.float32)
    ramp = np.linspace(0, 1, length // count, dtype=np.float32)
    return (values + (np.roll(values, -1) - values) * ramp).ravel()


def _strikes(
    starts: np.ndarray, length: int, decay: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """An envelope that jumps at each start, the first being 0, and then decays; and the strikes' lengths."""
    durations = np.diff(starts, append=length)
    age = np.arange(length, dtype=np.float32) - np.repeat(np.float32(starts), durations)
    levels = np.repeat(np.float32(rng.uniform(0.3, 1, len(starts))), durations)
    return levels * np.exp(np.maximum(age * np.float32(-1 / decay), -20)), durations


def _tone(pitch: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """A random timbre at a pitch in Hz for each sample."""
    orders = np.arange(1, np.clip(int(rate / 2 / pitch.max()), 1, 60) + 1)
    harmonics = rng.normal(size=(len(orders), 2)) @ [1, 1j] * orders ** -rng.uniform(0, 1.5)
    waveform = np.fft.irfft(np.append(0, harmonics), _PERIOD).astype(np.float32)
    phase = np.cumsum(pitch * (_PERIOD / rate), dtype=np.float64).astype(np.int64)
    return (waveform / waveform.std())[phase & (_PERIOD - 1)]

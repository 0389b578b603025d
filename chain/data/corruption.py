"""Speech as it sounds in a room, in noise or over a telephone. Its length, timing and level stay."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from chain.data.noises import synthetic_noise
from chain.data.rooms import LEAD, apply_filter, random_room
from chain.errors import ChainError, DataError
from chain.feat.audio import read_audio, resample
from chain.io.workers import Workers

logger = logging.getLogger(__name__)

NOISE_SNR, BABBLE_SNR = (0.0, 20.0), (8.0, 20.0)  # dB
_ROOM_ONLY, _NOISE_ONLY = 0.1, 0.25  # shares of the copies; the rest get both
_BABBLE_SHARE = 0.25
_NOISE_SECONDS, _MAX_NOISE_FILES = 1800, 400  # kept of a noise folder
_TELEPHONE_RATE, _MU = 8000, 255


@dataclass(frozen=True)
class Sounds:
    """Recorded sound at the features' sample rate: utterances to make babble of, and the user's noises."""

    voices: tuple[np.ndarray, ...] = ()
    noises: tuple[np.ndarray, ...] = ()


def compact(samples: np.ndarray) -> np.ndarray:
    """A sound whose level does not matter as int16, since each process holds all of them."""
    return np.rint(samples * (32767 / (np.abs(samples).max(initial=0) or 1))).astype(np.int16)


def read_noises(
    folder: Path, rate: float, rng: np.random.Generator, workers: Workers
) -> tuple[np.ndarray, ...]:
    """An equal, random stretch of each recording under a folder. Licences and lists may lie among them."""
    if not folder.is_dir():
        raise DataError(f"--noise-dir={folder}: is not a folder")
    paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    paths = [paths[number] for number in rng.permutation(len(paths))[:_MAX_NOISE_FILES]]
    read = partial(_stretch, _NOISE_SECONDS / max(len(paths), 1), rate)
    stretches = workers.map(read, zip(paths, rng.random(len(paths)), strict=True), len(paths))
    if not (noises := tuple(samples for samples in stretches if samples.any())):
        raise DataError(f"--noise-dir={folder}: none of its {len(paths)} files is a recording with sound")
    logger.info(
        "%s: using %.1f minutes of %d recordings; %d other files are silent or not audio",
        *(folder, sum(map(len, noises)) / rate / 60, len(noises), len(paths) - len(noises)),
    )
    return noises


def corrupt(speech: np.ndarray, rate: float, sounds: Sounds, rng: np.random.Generator) -> np.ndarray:
    """In a random room, with random noise, or both."""
    if not (level := _level(speech)):
        return speech
    draw = rng.random()
    if draw < 1 - _NOISE_ONLY:
        speech = _at_level(apply_filter(speech, random_room(rate, rng)), level)
    if draw >= _ROOM_ONLY:
        noise, snr = _noise(len(speech), rate, sounds, rng)
        speech = speech + _at_level(noise, level * 10 ** (-rng.uniform(*snr) / 20))
    return speech


def telephone(speech: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Through a band of at least 300 to 3,400 Hz, and 8-bit mu-law samples at 8 kHz."""
    if not (level := _level(speech)):
        return speech
    hertz = np.fft.rfftfreq(8 * LEAD, 1 / _TELEPHONE_RATE)
    low, high = rng.uniform(50, 300), rng.uniform(3400, 3900)
    band = np.interp(hertz, [low / 2, low, high, high + 200], [0, 1, 1, 0])
    response = np.roll(np.fft.irfft(band), LEAD)[: 2 * LEAD] * np.hanning(2 * LEAD + 1)[:-1]
    line = apply_filter(resample(speech, rate, _TELEPHONE_RATE), response.astype(np.float32))
    step, unit = float(np.log1p(_MU)) / 127, 16 * level / _MU  # full scale is 24 dB above the speech
    codes = np.minimum(np.rint(np.log1p(np.abs(line) / unit) / step), 127)
    heard = resample(np.copysign(np.expm1(codes * step) * unit, line), _TELEPHONE_RATE, rate)[: len(speech)]
    return np.pad(heard, (0, len(speech) - len(heard)))


def _stretch(seconds: float, rate: float, place: tuple[Path, float]) -> np.ndarray:
    try:
        audio = read_audio(place[0], end=_NOISE_SECONDS)
    except ChainError:
        return np.zeros(0, np.int16)
    start = place[1] * max(0, audio.seconds - seconds)
    return compact(resample(audio.segment(start, start + seconds), audio.rate, rate))


def _noise(
    length: int, rate: float, sounds: Sounds, rng: np.random.Generator
) -> tuple[np.ndarray, tuple[float, float]]:
    """A noise, and the range of signal-to-noise ratios that suits it."""

    def looped(clip: np.ndarray) -> np.ndarray:
        start = rng.integers(max(len(clip), 1))
        return np.resize(np.append(clip[start:][:length], clip[:start][:length]), length).astype(np.float32)

    if sounds.noises and rng.random() < 0.5:
        return looped(sounds.noises[rng.integers(len(sounds.noises))]), NOISE_SNR
    if sounds.voices and rng.random() < _BABBLE_SHARE:
        voices = rng.integers(len(sounds.voices), size=rng.integers(3, 9))
        return np.sum([_at_level(looped(sounds.voices[n]), 1) for n in voices], axis=0), BABBLE_SNR
    return looped(synthetic_noise(rate, rng)), NOISE_SNR


def _level(samples: np.ndarray) -> float:
    return float(np.sqrt(np.square(samples).mean())) if len(samples) else 0.0


def _at_level(samples: np.ndarray, level: float) -> np.ndarray:
    return samples * np.float32(level / (_level(samples) or 1))

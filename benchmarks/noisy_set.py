"""A test set in rooms and noise that training never saw, to measure what augmentation is worth.

    python -m benchmarks.noisy_set data/tune noises/ rooms/ data/tune_noisy [--snr 5 20]

Each utterance is convolved with one impulse response of rooms/, and a stretch of one recording of noises/ is
added. None of training's generators is used, so do not train with these folders.
"""

import argparse
import dataclasses
import wave
from pathlib import Path

import numpy as np

from chain.data.augment import keyed_generator
from chain.data.data_dir import DataDir
from chain.feat.audio import read_audio, resample

RATE = 16000


def read(name: str | Path, start: float = 0.0, end: float | None = None) -> np.ndarray:
    audio = read_audio(name)
    return resample(audio.segment(start, end), audio.rate, RATE).astype(np.float64)


def mix(speech: np.ndarray, room: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """int16, at the level of `speech` unless that would clip."""
    size = 1 << (len(speech) + len(room)).bit_length()
    heard = np.fft.irfft(np.fft.rfft(speech, size) * np.fft.rfft(room, size))
    heard = heard[np.abs(room).argmax() :][: len(speech)]
    mixed = speech.std() * (heard / heard.std() + noise / noise.std() * 10 ** (-snr / 20))
    return np.rint(mixed * min(1, 32767 / np.abs(mixed).max())).astype("<i2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data_dir", "noises", "rooms", "out_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--snr", type=float, nargs=2, default=(5, 20), help="lowest and highest, in dB")
    args = parser.parse_args()
    data, utterances = DataDir.read(args.data_dir), []
    noises, rooms = ([read(path) for path in sorted(top.iterdir())] for top in (args.noises, args.rooms))
    (args.out_dir / "wav").mkdir(parents=True)
    for u in data.utterances:
        rng, speech = keyed_generator(0, "noisy set", u.key), read(f"{u.audio}", u.start, u.end)
        noise, room = noises[rng.integers(len(noises))], rooms[rng.integers(len(rooms))]
        noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(speech))
        path = f"{args.out_dir.resolve()}/wav/{u.key}.wav"
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(mix(speech, room, noise, rng.uniform(*args.snr)).tobytes())
        utterances.append(dataclasses.replace(u, audio=path, recording=u.key, start=0.0, end=None))
    dataclasses.replace(data, utterances=tuple(utterances)).write(args.out_dir)


if __name__ == "__main__":
    main()

"""Copy a data folder of audio files through a simulated channel: white noise and the telephone band."""

import argparse
import zlib
from pathlib import Path

import numpy as np
import soundfile

BAND_HZ = (300, 3400)
SNR_DB = 20  # within the band, over the whole utterance


def band_limited(samples, rate):
    frequencies = np.fft.rfftfreq(len(samples), 1 / rate)
    is_passed = (frequencies >= BAND_HZ[0]) & (frequencies <= BAND_HZ[1])
    return np.fft.irfft(np.fft.rfft(samples) * is_passed, len(samples))


def degraded(samples, rate, rng):
    speech, noise = band_limited(samples, rate), band_limited(rng.normal(size=len(samples)), rate)
    return np.clip(speech + noise * speech.std() / noise.std() * 10 ** (-SNR_DB / 20), -1, 1)


def read_keyed(path):
    return dict(line.split(maxsplit=1) for line in path.read_text(encoding="utf-8").splitlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="take only every second speaker, from this one"
    )
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    files = {name: read_keyed(args.data_dir / name) for name in ("wav.scp", "text", "utt2spk")}
    speakers = sorted(set(files["utt2spk"].values()))
    speakers = speakers if args.half is None else speakers[args.half :: 2]
    keys = [key for key, speaker in files["utt2spk"].items() if speaker in speakers]
    audio_dir, seconds = args.out_dir.resolve() / "wav", 0.0
    audio_dir.mkdir(parents=True, exist_ok=True)
    for key in keys:
        samples, rate = soundfile.read(files["wav.scp"][key])
        files["wav.scp"][key] = audio_dir / f"{key}.wav"
        rng = np.random.default_rng(zlib.crc32(key.encode()))
        soundfile.write(files["wav.scp"][key], degraded(samples, rate, rng), rate, "PCM_16")
        seconds += len(samples) / rate
    for name, values in files.items():
        (args.out_dir / name).write_text("".join(f"{key} {values[key]}\n" for key in keys), encoding="utf-8")
    print(f"{args.out_dir}: {len(keys)} utterances, {len(speakers)} speakers, {seconds / 60:.1f} minutes")


if __name__ == "__main__":
    main()

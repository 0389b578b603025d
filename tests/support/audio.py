"""Small data folders of generated sound."""

import av
import numpy as np
import soundfile

from chain.data.check import CheckOptions, check_data
from chain.data.features import RawFeatures
from chain.io.holders import MATRIX
from chain.io.table import TableWriter


def sound(seconds=0.5, rate=16000, seed=0):
    """int16: a tone with a wandering pitch, in noise."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * rng.uniform(200, 900) * (time + 0.02 * np.sin(9 * time)))
    return (4000 * tone + rng.normal(0, 300, len(time))).astype(np.int16)


def encode(path, samples, rate, codec, **options):
    """Save int16 samples, (samples,) or (samples, channels), in the container that the suffix names."""
    samples = np.ascontiguousarray(samples).reshape(len(samples), -1)
    layout = {1: "mono", 2: "stereo"}[samples.shape[1]]
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout=layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout, bit_rate=64000 * samples.shape[1])
        if codec == "aac":  # FFmpeg's default coder differs between its versions
            stream.codec_context.options = {"aac_coder": "twoloop"}
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def write_files(folder, files):
    """`files` maps each name to its lines."""
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


def write_matrices(folder, name, matrices):
    with TableWriter(f"ark,scp:{folder}/{name}.ark,{folder}/{name}.scp", MATRIX) as writer:
        for key, matrix in matrices.items():
            writer.write(key, matrix)


def audio_folder(folder, count=4, seconds=0.5, rate=16000, words="a b"):
    """Utterances u00, u01, ... of two speakers."""
    folder.mkdir(parents=True, exist_ok=True)
    keys = [f"u{number:02d}" for number in range(count)]
    for number, key in enumerate(keys):
        soundfile.write(folder / f"{key}.wav", sound(seconds, rate, number), rate)
    files = {
        "wav.scp": [f"{key} {folder / key}.wav" for key in keys],
        "text": [f"{key} {words}" for key in keys],
        "utt2spk": [f"{key} s{number % 2}" for number, key in enumerate(keys)],
    }
    return write_files(folder, files)


def golden_folder(golden, folder):
    """The 8 utterances of the golden data, with their audio and settings but no features."""
    entries = [line.split() for line in (golden / "feats/wav_ids.txt").read_text().splitlines()]
    files = {name: (golden / "feats" / name).read_text().splitlines() for name in ("text", "utt2spk")}
    files["wav.scp"] = [
        f"{key} {(golden.parent / 'an4' / path).with_suffix('.flac')}" for key, path in entries
    ]
    files["mfcc.conf"] = [*(golden / "feats/mfcc.conf").read_text().splitlines(), "--dither=0"]
    return write_files(folder, files)


def checked_features(data, front_end, opts=None, **keywords):
    """The result of the check, and the raw features that it gave."""
    raw = RawFeatures()
    return check_data(data, front_end, opts or CheckOptions(), keep=raw.add, **keywords), raw


def network_inputs(data, front_end, **keywords):
    """What a network with this front end sees of each usable utterance."""
    checked, raw = checked_features(data, front_end, **keywords)
    return list(raw.network_inputs(raw.with_global_stats(checked.front_end)))

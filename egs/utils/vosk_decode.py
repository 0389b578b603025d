"""Stream the audio files of a data folder through Vosk, write the words, and print the word error rate."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
import vosk

BLOCK = 4000  # samples


def read_keyed(path):
    rows = (line.split(maxsplit=1) for line in path.read_text(encoding="utf-8-sig").splitlines())
    return {key: "".join(rest).strip() for key, *rest in filter(None, rows)}


def recognize(model, path):
    """The words of a file's first channel, from a new recogniser."""
    recognizer, results = vosk.KaldiRecognizer(model, soundfile.info(path).samplerate), []
    for block in soundfile.blocks(path, BLOCK, dtype="int16", always_2d=True):
        if recognizer.AcceptWaveform(block[:, 0].tobytes()):
            results.append(recognizer.Result())
    results.append(recognizer.FinalResult())
    return [word for result in results for word in json.loads(result)["text"].split()]


def count_errors(reference, hypothesis):
    row = list(range(len(hypothesis) + 1))
    for said in reference:
        above, row = row, [row[0] + 1]
        for n, found in enumerate(hypothesis):
            row.append(min(above[n] + (said != found), above[n + 1] + 1, row[n] + 1))
    return row[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", help="a folder that chain-export wrote")
    parser.add_argument("data_dir", type=Path, help="text, and wav.scp with a file for each utterance")
    parser.add_argument("out_text", type=Path)
    args = parser.parse_args()
    vosk.SetLogLevel(-1)
    model, references = vosk.Model(args.model_dir), read_keyed(args.data_dir / "text")
    paths = read_keyed(args.data_dir / "wav.scp")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(paths, pool.map(lambda path: recognize(model, path), paths.values()), strict=True))
    args.out_text.write_text("".join(" ".join([key, *found[key]]) + "\n" for key in found), encoding="utf-8")
    pairs = [(text.split(), found.get(key, [])) for key, text in references.items()]
    errors = sum(count_errors(*pair) for pair in pairs)
    total = sum(len(reference) for reference, _ in pairs)
    print(f"%WER {100 * errors / total:.2f} [ {errors} / {total} ]")


if __name__ == "__main__":
    main()

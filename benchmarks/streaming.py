"""`Recognizer.stream` against Vosk, on one model and the audio files of a data folder.

Both get pieces of 4,000 samples. The AUC is how often a right word has a higher confidence than a wrong one.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import vosk

from chain.data.data_dir import DataDir, Utterance
from chain.decode.recognizer import Recognizer
from chain.decode.transcripts import Word
from chain.feat.audio import read_audio
from chain.text.scoring import aligned_places, count_errors

PIECE = 4000

Recognise = Callable[[list[np.ndarray], int], list[Word]]


def ours(folder: Path) -> Recognise:
    recognizer = Recognizer(folder, use_gpu="no")

    def recognise(pieces: list[np.ndarray], rate: int) -> list[Word]:
        stream = recognizer.stream(rate)
        return [word for piece in pieces for word in stream.accept(piece)] + stream.finish()

    return recognise


def vosks(folder: Path) -> Recognise:
    vosk.SetLogLevel(-1)
    model = vosk.Model(str(folder))

    def recognise(pieces: list[np.ndarray], rate: int) -> list[Word]:
        stream = vosk.KaldiRecognizer(model, rate)
        stream.SetWords(True)
        results = [stream.Result() for piece in pieces if stream.AcceptWaveform(piece.tobytes())]
        words = (
            w for result in [*results, stream.FinalResult()] for w in json.loads(result).get("result", [])
        )
        return [Word(w["word"], w["start"], w["end"], w["conf"]) for w in words]

    return recognise


def read_pieces(utterance: Utterance) -> tuple[list[np.ndarray], int]:
    audio = read_audio(utterance.audio or "")
    samples = audio.samples.round().clip(-32768, 32767).astype(np.int16)
    return np.split(samples, range(PIECE, len(samples), PIECE)), audio.rate


def alike(first: list[str], second: list[Word]) -> list[tuple[int, int]]:
    pairs = aligned_places(first, [word.text for word in second])
    return [(i, j) for i, j in pairs if min(i, j) >= 0 and first[i] == second[j].text]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", type=Path, help="a folder that Vosk loads")
    parser.add_argument("data_dir", type=Path, help="text, and wav.scp with a file for each utterance")
    parser.add_argument("--every", type=int, default=1, help="take every Nth utterance")
    args = parser.parse_args()
    utterances = DataDir.read(args.data_dir).utterances[:: args.every]
    inputs, found = list(map(read_pieces, utterances)), []
    references = [list(utterance.words or ()) for utterance in utterances]
    for name, recognise in (("Vosk", vosks(args.model_dir)), ("Recognizer", ours(args.model_dir))):
        recognise(*inputs[0])
        began = time.process_time()
        found.append([recognise(*entry) for entry in inputs])
        seconds, errors, right, wrong = time.process_time() - began, 0, [], []
        for reference, words in zip(references, found[-1], strict=True):
            errors += count_errors(reference, [word.text for word in words])
            places = {j for _, j in alike(reference, words)}
            right += [word.confidence for j, word in enumerate(words) if j in places]
            wrong += [word.confidence for j, word in enumerate(words) if j not in places]
        auc = (1 + np.sign(np.subtract.outer(right, wrong)).mean()) / 2 if wrong else np.nan
        print(
            f"{name}: WER {100 * errors / sum(map(len, references)):.2f}, {seconds:.0f} CPU s, AUC {auc:.3f}"
        )
    gaps = [
        abs(a[i].start - b[j].start)
        for a, b in zip(*found, strict=True)
        for i, j in alike([w.text for w in a], b)
    ]
    print(f"{np.mean(np.round(gaps, 3) <= 0.06):.1%} of the words that both found start within 60 ms")


if __name__ == "__main__":
    main()

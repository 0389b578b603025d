"""Vosk, in a process of its own: it hangs in one that has imported kaldifst."""

import json
import subprocess
import sys

_SCRIPT = """
import json, sys, soundfile, vosk
model, results = vosk.Model(sys.argv[1]), {}
for key, path in json.load(sys.stdin).items():
    samples, rate = soundfile.read(path, dtype="int16")
    recognizer, pieces = vosk.KaldiRecognizer(model, rate), []
    for start in range(0, len(samples), 4000):
        if recognizer.AcceptWaveform(samples[start : start + 4000].tobytes()):
            pieces.append(recognizer.Result())
    pieces.append(recognizer.FinalResult())
    results[key] = [word for piece in pieces for word in json.loads(piece)["text"].split()]
json.dump(results, sys.stdout)
"""


def vosk_words(model_dir, data):
    """The words of each utterance of a DataDir, streamed through a new recogniser."""
    audio = json.dumps({utterance.key: utterance.audio for utterance in data.utterances})
    result = subprocess.run(
        [sys.executable, "-I", "-c", _SCRIPT, model_dir],
        input=audio,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return {key: tuple(words) for key, words in json.loads(result.stdout).items()}

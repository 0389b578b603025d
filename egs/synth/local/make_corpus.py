"""Write synthetic data folders, train/ and test/, with different voices, and lm.arpa, a uniform unigram."""

import argparse
import math
from pathlib import Path

import numpy as np
import soundfile
from synthesis import SAMPLE_RATE, Voice, speak

SETS = {"train": (24, 12), "test": (8, 14)}  # voices, and utterances of each
PAUSE_PROBABILITY = 0.2


def read_lexicon(path):
    lexicon = {}
    for word, *phones in map(str.split, path.read_text().splitlines()):
        lexicon.setdefault(word, []).append(phones)
    return lexicon


def random_sentence(lexicon, rng):
    """Two to seven words, mostly run together, and their phones."""
    words = rng.choice(list(lexicon), rng.integers(2, 8)).tolist()
    phones = ["SIL"]
    for word in words:
        phones += lexicon[word][rng.integers(len(lexicon[word]))]
        phones += ["SIL"] * (rng.random() < PAUSE_PROBABILITY)
    return words, [*phones, "SIL"]


def write_set(folder, num_voices, num_utterances, lexicon, rng):
    (folder / "wav").mkdir(parents=True, exist_ok=True)
    files = {"wav.scp": "", "text": "", "utt2spk": ""}
    seconds = 0.0
    for number in range(num_voices):
        speaker, voice = f"{folder.name}{number:02}", Voice.random(rng)
        for index in range(num_utterances):
            key = f"{speaker}-{index:02}"
            words, phones = random_sentence(lexicon, rng)
            samples, path = speak(phones, voice, rng), folder / "wav" / f"{key}.wav"
            soundfile.write(path, samples, SAMPLE_RATE, "PCM_16")
            seconds += len(samples) / SAMPLE_RATE
            for name, value in zip(files, (path, " ".join(words), speaker), strict=True):
                files[name] += f"{key} {value}\n"
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    print(
        f"{folder}: {num_voices * num_utterances} utterances, {num_voices} voices, {seconds / 60:.1f} minutes"
    )


def write_unigram(path, words):
    lines = [f"{-math.log10(len(words) + 1):.4f} {word}" for word in [*words, "</s>"]] + ["-99 <s>"]
    path.write_text(
        "\n".join(["\\data\\", f"ngram 1={len(lines)}", "", "\\1-grams:", *lines, "", "\\end\\", ""])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("data_dir", type=Path)
    args = parser.parse_args()
    lexicon = read_lexicon(args.lexicon)
    for seed, (name, size) in enumerate(SETS.items()):
        write_set(args.data_dir.resolve() / name, *size, lexicon, np.random.default_rng(seed))
    write_unigram(args.data_dir / "lm.arpa", lexicon)


if __name__ == "__main__":
    main()

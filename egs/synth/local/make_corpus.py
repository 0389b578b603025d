"""Write synthetic recordings with their transcripts, in train/, test/ and dev/, each with its own voices."""

import argparse
from pathlib import Path

import numpy as np
import soundfile
from synthesis import SAMPLE_RATE, Voice, speak

SETS = {"train": (24, 12), "test": (8, 14), "dev": (4, 8)}  # voices, and utterances of each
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
    seconds = 0.0
    for number in range(num_voices):
        speaker, voice = f"{folder.name}{number:02}", Voice.random(rng)
        (folder / speaker).mkdir(parents=True, exist_ok=True)
        for index in range(num_utterances):
            words, phones = random_sentence(lexicon, rng)
            samples, path = speak(phones, voice, rng), folder / speaker / f"{speaker}-{index:02}.wav"
            soundfile.write(path, samples, SAMPLE_RATE, "PCM_16")
            path.with_suffix(".txt").write_text(" ".join(words).capitalize() + ".\n", encoding="utf-8")
            seconds += len(samples) / SAMPLE_RATE
    print(
        f"{folder}: {num_voices * num_utterances} utterances, {num_voices} voices, {seconds / 60:.1f} minutes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    lexicon = read_lexicon(args.lexicon)
    for seed, (name, size) in enumerate(SETS.items()):
        write_set(args.out_dir / name, *size, lexicon, np.random.default_rng(seed))


if __name__ == "__main__":
    main()

"""Write the data folders train/, tune/ and test/ from a corpus in LibriSpeech's layout.

Without a tune/ in the corpus, that set is drawn from the speakers of dev-clean who are not in dev-clean-2.
"""

import argparse
import sys
from pathlib import Path

TUNE_UTTERANCES = 32  # of each speaker, evenly spaced


def read_part(folder):
    """By speaker: the key, audio file and words of each utterance in SPEAKER/CHAPTER/."""
    speakers = {}
    for transcripts in sorted(folder.glob("*/*/*.trans.txt")):
        files = {path.stem: path.absolute() for path in transcripts.parent.iterdir() if path.suffix != ".txt"}
        for key, *words in filter(None, map(str.split, transcripts.read_text("utf-8-sig").splitlines())):
            if key not in files:
                sys.exit(f"{transcripts}: {key} has no audio file; copy the corpus again")
            speakers.setdefault(key.split("-")[0], []).append((key, files[key], " ".join(words)))
    if not speakers:
        sys.exit(f"{folder}: has no SPEAKER/CHAPTER/*.trans.txt; name the folder that holds train-clean-5")
    return speakers


def tuning_part(corpus, test):
    if (corpus / "tune").exists():
        return read_part(corpus / "tune")
    return {
        speaker: {rows[len(rows) * n // TUNE_UTTERANCES] for n in range(TUNE_UTTERANCES)}
        for speaker, rows in read_part(corpus / "dev-clean").items()
        if speaker not in test
    }


def write_folder(folder, speakers):
    rows = sorted((*row, speaker) for speaker, rows in speakers.items() for row in rows)
    folder.mkdir(parents=True, exist_ok=True)
    for column, name in enumerate(("wav.scp", "text", "utt2spk"), start=1):
        (folder / name).write_text("".join(f"{row[0]} {row[column]}\n" for row in rows), encoding="utf-8")
    print(f"{folder}: {len(rows)} utterances, {len(speakers)} speakers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    train, test = read_part(args.corpus / "train-clean-5"), read_part(args.corpus / "dev-clean-2")
    for name, part in {"train": train, "tune": tuning_part(args.corpus, test), "test": test}.items():
        write_folder(args.out / name, part)


if __name__ == "__main__":
    main()

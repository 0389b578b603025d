"""Write AN4's data folders, train/, dev/ and test/, and copy its language model to lm.arpa."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import NamedTuple


class Utterance(NamedTuple):
    key: str
    audio: Path
    text: str
    speaker: str


def read_fields(path):
    return [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def read_part(corpus, part):
    """A transcript is `<s> WORDS </s> (an251-fash-b)`, and a file id `an4_clstk/fash/an251-fash-b`."""
    transcripts = {
        name.strip("()"): " ".join(word for word in words if word not in ("<s>", "</s>"))
        for *words, name in read_fields(corpus / f"etc/an4_{part}.transcription")
    }
    for file_id, *_ in read_fields(corpus / f"etc/an4_{part}.fileids"):
        stem = corpus / "wav" / file_id
        audio = next(filter(Path.exists, map(stem.with_suffix, (".wav", ".flac"))), None)
        if audio is None or stem.name not in transcripts:
            sys.exit(f"{stem}: has no .wav or .flac file, or no transcript; copy the corpus again")
        yield Utterance(f"{stem.parent.name}-{stem.name}", audio, transcripts[stem.name], stem.parent.name)


def write_folder(folder, utterances):
    folder.mkdir(parents=True, exist_ok=True)
    for name, field in (("wav.scp", "audio"), ("text", "text"), ("utt2spk", "speaker")):
        lines = (f"{utterance.key} {getattr(utterance, field)}\n" for utterance in sorted(utterances))
        (folder / name).write_text("".join(lines), encoding="utf-8")
    print(f"{folder}: {len(utterances)} utterances, {len({u.speaker for u in utterances})} speakers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("dev_speakers", type=Path, help="the training speakers to hold out, one a line")
    parser.add_argument("data_dir", type=Path)
    args = parser.parse_args()
    held_out = {fields[0] for fields in read_fields(args.dev_speakers)}
    train, test = (list(read_part(args.corpus.resolve(), part)) for part in ("train", "test"))
    write_folder(args.data_dir / "train", [u for u in train if u.speaker not in held_out])
    write_folder(args.data_dir / "dev", [u for u in train if u.speaker in held_out])
    write_folder(args.data_dir / "test", test)
    shutil.copyfile(args.corpus / "etc/an4.lm", args.data_dir / "lm.arpa")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}; the corpus folder must hold AN4's etc/ and wav/")

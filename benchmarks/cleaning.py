"""`chain-clean` on damaged copies of a LibriSpeech data folder, whose true words are known.

Its chapters are joined into long recordings, with 5% of the words replaced, dropped or added, and one
utterance left out of each transcript. Its utterances are also given as they are, with a tenth swapped.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from chain.cleanup.clean import CleanOptions, clean
from chain.data.data_dir import DataDir, Utterance
from chain.decode.align import Aligner
from chain.decode.model import Model, ModelOptions
from chain.feat.audio import read_audio
from chain.lang.lang import Lang
from chain.supervision.compiler import SupervisionCompiler
from chain.text.scoring import count_errors

RATE, FRAME_SECONDS = 16000, 0.03

Timed = list[tuple[str, float, float]]


def true_times(exp_dir: Path, lang: Lang, data: DataDir, scratch: Path) -> dict[str, list[tuple[int, int]]]:
    """The frames of each word, by aligning the right transcripts."""
    model = Model(exp_dir, ModelOptions())
    aligner = Aligner(model.outputs, SupervisionCompiler(lang, model.experiment.tree, model.transition_model))
    ids = {utterance.key: lang.word_ids(utterance.words or ()) for utterance in data.utterances}
    aligned = aligner.align((item, ids[item.utterance.key]) for item in model.inputs(data, scratch)[1])
    return {
        item.utterance.key: found.word_spans(ids[item.utterance.key], lang)
        for item, found in aligned
        if found
    }


def joined(
    chapter: list[Utterance], times: dict[str, list[tuple[int, int]]], tokens: list[str], rng: random.Random
) -> tuple[np.ndarray, list[str], Timed]:
    """A chapter's samples, its damaged transcript and its true words."""
    parts: list[np.ndarray] = []
    words: list[str] = []
    truth, missing = Timed(), rng.randrange(1, len(chapter) - 1)
    for number, utterance in enumerate(chapter):
        at, said = sum(map(len, parts)) / RATE, utterance.words or ()
        parts.append(read_audio(utterance.audio or "").samples / 32768)
        for word, (start, end) in zip(said, times[utterance.key], strict=True):
            truth.append((word, at + FRAME_SECONDS * start, at + FRAME_SECONDS * end))
        for word in said if number != missing else ():
            is_right = rng.random() > 0.05
            words += (
                [word]
                if is_right
                else rng.choice([[rng.choice(tokens)]] * 2 + [[], [word, rng.choice(tokens)]])
            )
    return np.concatenate(parts), words, truth


def report_long(kept: tuple[Utterance, ...], truths: dict[str, Timed]) -> None:
    seconds, errors, count = 0.0, 0, 0
    for segment in kept:
        if (truth := truths.get(segment.recording or "")) is not None:
            inside = [word for word in truth if segment.start < (word[1] + word[2]) / 2 < (segment.end or 0)]
            seconds += sum(end - start for _, start, end in inside)
            errors += count_errors([word for word, _, _ in inside], segment.words or ())
            count += len(segment.words or ())
    total = sum(end - start for truth in truths.values() for _, start, end in truth)
    print(
        f"{len(truths)} chapters: {seconds / total:.1%} of the speech kept, {errors} of {count} words wrong"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("exp_dir", "graph_dir", "lang_dir", "data_dir", "out_dir"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    (folder := args.out_dir.absolute() / "damaged").mkdir(parents=True)
    data, rng, chapters = DataDir.read(args.data_dir), random.Random(0), defaultdict(list)
    times = true_times(args.exp_dir, Lang.read(args.lang_dir), data, folder)
    tokens = [word for utterance in data.utterances for word in utterance.words or ()]
    for utterance in data.utterances:
        chapters["-".join(utterance.key.split("-")[-3:-1])].append(utterance)
    sources = {utterance.key: (utterance.audio, utterance.words) for utterance in data.utterances}
    truths = {}
    for key, chapter in chapters.items():
        if len(chapter) >= 8:
            samples, words, truths[key] = joined(chapter, times, tokens, rng)
            soundfile.write(folder / f"{key}.wav", samples, RATE)
            sources[key] = f"{folder / key}.wav", tuple(words)
    swapped = rng.sample(data.utterances, len(data) // 10)
    sources |= {u.key: (u.audio, swapped[number - 1].words) for number, u in enumerate(swapped)}
    damaged = (Utterance(key, key, words, audio, recording=key) for key, (audio, words) in sources.items())
    DataDir(folder, tuple(damaged), True, False, True).write(folder)
    clean(args.exp_dir, folder, args.out_dir / "clean", CleanOptions(graph=args.graph_dir))
    kept = DataDir.read(args.out_dir / "clean").utterances
    report_long(kept, truths)
    lost, wrong = {u.key for u in data.utterances} - {u.key for u in kept}, {u.key for u in swapped}
    print(f"Set aside {len(lost & wrong)} of {len(wrong)} swapped utterances, and {len(lost - wrong)} others")


if __name__ == "__main__":
    main()

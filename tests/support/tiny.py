"""A tiny synthetic corpus, in which each phone is a pair of tones, and a model trained on it once."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support.audio import write_files

RATE = 8000
TONES = {"a": (300, 1100), "e": (500, 2300), "i": (700, 2900), "k": (1400, 3300), "m": (900, 1800)}
LEXICON = {"am": "a m", "kim": "k i m", "make": "m a k e", "ike": "i k e"}
OPTIONS = {
    "use_gpu": "no",
    "dim": 32,
    "bottleneck_dim": 16,
    "layers": 2,
    "leaves": 20,
    "epochs": 6,
    "minibatch_size": 8,
    "initial_learning_rate": 0.02,
    "held_out": 2,
    "noisy_copies": 0,
}


@dataclass(frozen=True)
class TinyCorpus:
    """`test` has other utterances than `data`, and `arpa` is a uniform unigram model."""

    data: Path
    test: Path
    lexicon: Path
    lang: Path
    arpa: Path


def speak(words, rng):
    """int16 samples, with silence at both ends and now and then between words."""
    pitch, pieces = rng.uniform(0.95, 1.05), [np.zeros(round(RATE * rng.uniform(0.1, 0.2)))]
    for word in words:
        for phone in LEXICON[word].split():
            time = np.arange(round(RATE * rng.uniform(0.07, 0.13))) / RATE
            pieces.append(sum(np.sin(2 * np.pi * pitch * tone * time) for tone in TONES[phone]))
        pieces.append(np.zeros(rng.choice([0, RATE // 10])))
    signal = np.concatenate([*pieces, pieces[0]])
    return (3000 * signal + rng.normal(0, 100, len(signal))).astype(np.int16)


def spoken_folder(folder, count, seed):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    text = {f"u{number:02d}": rng.choice(list(LEXICON), rng.integers(1, 4)) for number in range(count)}
    for key, words in text.items():
        soundfile.write(folder / f"{key}.wav", speak(words, rng), RATE)
    files = {
        "wav.scp": [f"{key} {folder / key}.wav" for key in text],
        "text": [f"{key} {' '.join(words)}" for key, words in text.items()],
        "utt2spk": [f"{key} s{number % 3}" for number, key in enumerate(text)],
    }
    return write_files(folder, files)


def make_tiny_corpus(root):
    from chain.lang.prepare_lang import prepare_lang

    unigrams = [f"-0.7 {word}" for word in ["</s>", *LEXICON]]
    arpa = ["\\data\\", f"ngram 1={len(unigrams) + 1}", "", "\\1-grams:", "-99 <s>", *unigrams, "", "\\end\\"]
    write_files(
        root, {"lexicon.txt": [f"{word} {phones}" for word, phones in LEXICON.items()], "lm.arpa": arpa}
    )
    prepare_lang(root / "lexicon.txt", root / "lang")
    data, test = spoken_folder(root / "train", 24, seed=0), spoken_folder(root / "test", 8, seed=1)
    return TinyCorpus(data, test, root / "lexicon.txt", root / "lang", root / "lm.arpa")


def train_tiny(corpus, exp_dir, **changes):
    """Train in this process, with `OPTIONS` and then `changes`; None leaves an option at its default."""
    from chain import train

    train(corpus.data, corpus.lang, exp_dir, **OPTIONS | changes)
    return exp_dir


def flags(**changes):
    """`OPTIONS` and then `changes`, as typed."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | changes).items()]


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    return make_tiny_corpus(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_experiment(tiny_corpus, tmp_path_factory):
    """The folder of a finished run on `tiny_corpus`. Do not write to it."""
    return train_tiny(tiny_corpus, tmp_path_factory.mktemp("tiny_experiment"))

"""A synthetic language whose phones are tones, and a linear model of it that needs no training run."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from chain.data.data_dir import DataDir
from chain.feat.front_end import FrontEnd
from chain.graph.hclg import GraphOptions, make_graph
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.stream import write_object
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology
from chain.nnet.config import nnet_from_config
from chain.nnet.model import AcousticModel, write_model
from support.audio import checked_features, write_files

RATE = 16000
HERTZ = {"SIL": 0, "A": 400, "B": 800, "C": 1400, "D": 2200, "E": 3300}
LEXICON = {"one": "A B", "two": "C D E", "три": "B E", "four": "D A C", "five": "E C B"}


@dataclass(frozen=True)
class System:
    exp: Path
    lang: Path
    graph: Path


def tone_folder(folder, count, seed):
    """Write a data folder. Returns, by utterance, its (phone, word or None, start, end), in seconds."""
    rng, truth = np.random.default_rng(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    files = {"wav.scp": [], "text": [], "utt2spk": []}
    for number in range(count):
        key, words = f"u{number:03d}", rng.choice(list(LEXICON), rng.integers(2, 7)).tolist()
        phones = [("SIL", None)]
        for word in words:
            phones += [(phone, None if place else word) for place, phone in enumerate(LEXICON[word].split())]
            phones += [("SIL", None)]
        bounds = np.append(0, np.cumsum(rng.integers(10, 20, len(phones)))) / 100
        truth[key] = [
            (*phone, start, end) for phone, start, end in zip(phones, bounds, bounds[1:], strict=False)
        ]
        hertz = np.repeat([HERTZ[phone] for phone, _ in phones], np.round(np.diff(bounds) * RATE).astype(int))
        tones = 0.1 * (hertz > 0) * np.sin(2 * np.pi * np.cumsum(hertz * rng.uniform(0.95, 1.05)) / RATE)
        soundfile.write(folder / f"{key}.wav", tones + rng.normal(0, 0.01, len(tones)), RATE)
        files["wav.scp"].append(f"{key} {folder / key}.wav")
        files["text"].append(" ".join([key, *words]))
        files["utt2spk"].append(f"{key} s{number % 3}")
    write_files(folder, files)
    return truth


def tone_system(folder, front_end=None):
    """An experiment, a lang and a graph folder."""
    system, cost = System(folder / "exp", folder / "lang", folder / "graph"), -math.log10(len(LEXICON) + 1)
    unigrams = ["-99 <s>", *(f"{cost} {word}" for word in ["</s>", *LEXICON])]
    arpa = ["\\data\\", f"ngram 1={len(unigrams)}", "", "\\1-grams:", *unigrams, "", "\\end\\"]
    write_files(folder, {"lexicon.txt": [" ".join(entry) for entry in LEXICON.items()], "lm.arpa": arpa})
    prepare_lang(folder / "lexicon.txt", system.lang)
    lang = Lang.read(system.lang)
    tree = monophone_tree(lang.phone_sets)
    model = TransitionModel.from_tree(tree, chain_topology(lang.real_phones))
    make_graph(lang, folder / "lm.arpa", tree, model, system.graph, GraphOptions(remove_oov=True))

    truth = tone_folder(folder / "train", 12, seed=100)
    checked, raw = checked_features(DataDir.read(folder / "train"), front_end or FrontEnd())
    front_end = raw.with_global_stats(checked.front_end)
    sounds = np.zeros(model.num_pdfs, int)
    names = [lang.phones.symbol(phone).split("_")[0] for phone in model.phone[1:]]
    sounds[model.pdf[1:]] = [list(HERTZ).index(name) if name in HERTZ else 0 for name in names]
    system.exp.mkdir()
    nnet = _regression(list(raw.network_inputs(front_end)), truth, sounds, front_end.ivector_dim)
    write_model(system.exp / "final.mdl", AcousticModel(model, nnet))
    write_object(system.exp / "tree", tree.write)
    lang.phones.write(system.exp / "phones.txt")
    front_end.write(system.exp)
    return system


def _regression(inputs, truth, sounds, ivector_dim):
    """A network that is fitted, by least squares, to give 8 for the pdfs of the present tone and else 0."""
    rows, labels = [], []
    for item in inputs:
        frames, phones = np.arange(len(item.features)), truth[item.utterance.key]
        columns = [item.features.take(frames + offset, axis=0, mode="clip") for offset in (-1, 0, 2)]
        columns += [item.ivectors[frames // item.ivector_period]] if ivector_dim else []
        rows.append(np.column_stack([*columns, np.ones(len(frames))]))
        present = np.searchsorted([end for *_, end in phones], frames / 100 + 0.015)
        labels.append(np.array([list(HERTZ).index(phone) for phone, *_ in phones])[present])
    weights = np.linalg.lstsq(np.concatenate(rows), 8.0 * (np.concatenate(labels)[:, None] == sounds))[0]
    spliced = "Offset(input, -1), input, Offset(input, 2)"
    spliced += ", ReplaceIndex(ivector, t, 0)" if ivector_dim else ""
    nnet = nnet_from_config(
        (f"input-node name=ivector dim={ivector_dim}\n" if ivector_dim else "")
        + "input-node name=input dim=40\n"
        f"component name=a type=AffineComponent input-dim={len(weights) - 1} output-dim={len(sounds)}\n"
        f"component-node name=a component=a input=Append({spliced})\n"
        "output-node name=output input=a\n"
    )
    nnet.components["a"].linear_params[:], nnet.components["a"].bias_params[:] = weights[:-1].T, weights[-1]
    return nnet

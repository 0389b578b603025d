import shutil

import numpy as np
import pytest
import soundfile

from chain.cli.chain_align import main as chain_align
from chain.io.holders import INT_VECTOR
from chain.io.table import read_table
from chain.lang.prepare_lang import prepare_lang
from support.audio import write_files
from support.tones import LEXICON, RATE


def align(exp, lang, data, out):
    return chain_align(["--use-gpu=no", *map(str, (exp, lang, data, out))])


def read_ctm(path):
    rows = [line.split() for line in path.read_text().splitlines()]
    return [
        (name, token, float(start), float(start) + float(length)) for name, _, start, length, token in rows
    ]


def near(name, token, start, end):
    return name, token, pytest.approx(start, abs=0.045), pytest.approx(end, abs=0.045)  # 1.5 output frames


def test_ctm_has_the_true_times_within_a_recording(run, tones, tone_data, tmp_path):
    source, truth = tone_data
    samples = [soundfile.read(source / f"{key}.wav")[0] for key in truth]
    bounds = np.append(0, np.cumsum([len(part) for part in samples])) / RATE
    soundfile.write(tmp_path / "all.flac", np.concatenate(samples), RATE)
    segments = [
        f"{key} talk {start} {end}" for key, start, end in zip(truth, bounds, bounds[1:], strict=False)
    ]
    shutil.copyfile(source / "text", tmp_path / "text")
    write_files(tmp_path, {"wav.scp": [f"talk {tmp_path}/all.flac"], "segments": segments})
    run("chain-align", "--use-gpu=no", tones.exp, tones.lang, tmp_path, tmp_path / "ali")
    phones, words = [], []
    for offset, spans in zip(bounds, truth.values(), strict=False):
        for index, (phone, word, start, end) in enumerate(spans):
            phones.append(near("talk", phone, offset + start, offset + end))
            if word:
                words.append(
                    near("talk", word, offset + start, offset + spans[index + LEXICON[word].count(" ")][3])
                )
    found = read_ctm(tmp_path / "ali/phones.ctm")
    assert [(name, phone.split("_")[0], *times) for name, phone, *times in found] == phones
    assert read_ctm(tmp_path / "ali/words.ctm") == words


def test_matches_kaldis_alignments(golden, kaldi, kaldi_system, tmp_path):
    system, lang = kaldi_system("lattice"), tmp_path / "lang"
    prepare_lang(golden / "lang/lexicon.txt", lang)
    assert align(system.exp, lang, tmp_path / "data", tmp_path / "ali") == 0
    numbers = dict(line.split() for line in (lang / "words.txt").read_text().splitlines())
    rows = [line.split() for line in (golden / "feats/text").read_text().splitlines()]
    write_files(tmp_path, {"text.int": [" ".join([key, *map(numbers.get, words)]) for key, *words in rows]})
    kaldi(
        "compile-train-graphs ali/tree ali/final.mdl lang/L.fst ark:text.int ark:- | nnet3-align-compiled "
        "--use-gpu=no --beam=1000 --acoustic-scale=1 --transition-scale=1 --self-loop-scale=1 "
        f"--frame-subsampling-factor=3 ali/final.mdl ark:- ark:{golden}/feats/feats_cmvn.ark ark:kaldi.ark",
        cwd=tmp_path,
    )
    ours, theirs = (
        {key: ids.tolist() for key, ids in read_table(name, INT_VECTOR)}
        for name in (f"ark:gunzip -c {tmp_path}/ali/ali.1.gz |", f"ark:{tmp_path}/kaldi.ark")
    )
    assert ours == theirs and len(ours) == 8


def test_an_utterance_too_short_for_its_words_is_listed(tones, tone_data, tmp_path):
    shutil.copytree(tone_data[0], tmp_path / "data")
    text = tmp_path / "data/text"
    text.write_text(text.read_text().replace("u002", "u002" + " two" * 100))
    assert align(tones.exp, tones.lang, tmp_path / "data", tmp_path / "ali") == 0
    assert (tmp_path / "ali/skipped.txt").read_text().startswith("u002 utterances too short")
    assert len({name for name, *_ in read_ctm(tmp_path / "ali/words.ctm")}) == 9
    assert align(tones.exp, tones.lang, tmp_path / "data", tones.exp) == 255

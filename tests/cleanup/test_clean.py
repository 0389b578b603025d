"""Cleaning synthetic tones, whose true words and times are known."""

import csv
import shutil

import numpy as np
import pytest
import soundfile

from chain.cli.chain_align import main as chain_align
from chain.cli.chain_clean import main as chain_clean
from chain.data.data_dir import DataDir
from chain.io.text import read_keyed
from support.audio import write_files
from support.tones import LEXICON, RATE, tone_folder, tone_system


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    system = tone_system(tmp_path_factory.mktemp("tones"))
    shutil.copytree(system.graph, system.exp / "graph")
    return system


def clean(tones, data, out, *options):
    return chain_clean(["--use-gpu=no", *options, *map(str, (tones.exp, data, out))])


def rows(folder):
    return list(csv.DictReader((folder / "to_check.tsv").read_text().splitlines(), dialect="excel-tab"))


def test_swapped_transcripts_are_set_aside_with_the_score_of_chain_align(tones, tmp_path):
    tone_folder(data := tmp_path / "data", 12, seed=1)
    text = read_keyed(data / "text")
    text |= {"u002": text["u007"], "u007": text["u002"], "u009": "two " * 50, "u010": ""}
    write_files(data, {"text": [" ".join(entry) for entry in text.items()]})
    before = {path: path.read_bytes() for path in data.iterdir()}
    assert clean(tones, data, tmp_path / "out") == 0
    wrong = ["u002", "u007", "u009", "u010"]
    assert [row["utterance"] for row in rows(tmp_path / "out")] == wrong
    assert (
        DataDir.read(tmp_path / "out").utterances == DataDir.read(data).subset(text.keys() - wrong).utterances
    )
    assert before == {path: path.read_bytes() for path in data.iterdir()}
    words = ["--use-gpu=no", "--max-skipped=1", tones.exp, tones.lang, data, tmp_path / "ali"]
    assert chain_align([*map(str, words)]) == 0
    ours, aligned = (read_keyed(tmp_path / name / "utt2mismatch") for name in ("out", "ali"))
    assert ours.pop("u009") == "inf" and {key: aligned[key] for key in ours} == ours


@pytest.mark.parametrize("give_lang", [False, True])
def test_a_long_recording_is_cut_around_the_errors_of_its_transcript(tones, tmp_path, give_lang):
    parts, spoken = [np.zeros(RATE)], []
    for key, phones in tone_folder(tmp_path / "parts", 40, seed=2).items():
        offset = sum(map(len, parts)) / RATE
        spoken += [(word, offset + start + 0.1) for _, word, start, _ in phones if word]
        parts.append(soundfile.read(tmp_path / f"parts/{key}.wav")[0])
    soundfile.write(tmp_path / "long.wav", np.concatenate(parts), RATE)
    written = [f"{word.capitalize()}," for word, _ in spoken]
    written[10] = next(word for word in LEXICON if word != spoken[10][0])
    written[40:41], written[70:85], written[120:120] = ["[noise]"], [], ["two"]
    files = {"wav.scp": [f"talk {tmp_path}/long.wav"], "segments": ["all talk 1 -1"]}
    data = write_files(tmp_path / "data", files | {"text": [" ".join(["all", *written])]})
    assert clean(tones, data, tmp_path / "out", *[f"--lang={tones.lang}"] * give_lang) == 0
    segments = DataDir.read(tmp_path / "out").utterances
    for segment in segments:
        inside = [f"{word.capitalize()}," for word, time in spoken if segment.start < time < segment.end]
        assert list(segment.words) == inside and 1 <= segment.end - segment.start <= 15.5
    assert sum(len(segment.words) for segment in segments) >= len(spoken) - 17 - 6
    first = rows(tmp_path / "out")[0]
    assert (first["transcript"], first["heard"]) == (written[10], spoken[10][0])
    assert float(first["start"]) < spoken[10][1] < float(first["end"])


def test_nothing_is_written_if_nothing_matches(tones, tmp_path, caplog):
    tone_folder(data := tmp_path / "data", 2, seed=1)
    write_files(data, {"text": [f"{key} {'two ' * 50}" for key in read_keyed(data / "text")]})
    assert clean(tones, data, tmp_path / "out") == 255 and "no transcript matches" in caplog.text
    assert clean(tones, data, data) == 255 and not (tmp_path / "out").exists()

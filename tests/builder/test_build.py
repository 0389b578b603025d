import logging
import shutil

import numpy as np
import pytest
import soundfile

from chain import ChainError, Recognizer, build
from chain.builder.cleaning import worth_training
from chain.builder.steps import Steps
from chain.data.data_dir import DataDir, Utterance
from chain.io.text import read_keyed
from chain.lang.lexicon import read_lexicon
from support import tiny
from support.audio import write_files

ADAPTING = {"use_gpu": "no", "epochs": 1, "held_out": 0}


def say(folder, count, seed, words=("am", "kim", "make", "ike"), length=(3, 7)):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        sentence = rng.choice(words, rng.integers(*length))
        soundfile.write(folder / f"{seed}-{number}.flac", tiny.speak(sentence, rng), tiny.RATE)
        (folder / f"{seed}-{number}.txt").write_text(", ".join(sentence).capitalize() + "!")
    return folder


def heard(model, words):
    return Recognizer(model, use_gpu="no").recognize(tiny.speak(words, np.random.default_rng(0)))


def steps(caplog):
    lines = [r.getMessage() for r in caplog.records if r.name.endswith("builder.steps")]
    caplog.clear()
    return [line.rpartition("/")[2] for line in lines if line.startswith(("Making", "Training"))]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Letters are the phones, and the output lies among the recordings."""
    source = say(tmp_path_factory.mktemp("recordings"), 40, seed=0)
    return source, build(source, source / "out", **tiny.OPTIONS)


def test_recordings_become_a_model_that_never_saw_its_test_set(first, run):
    source, built = first
    assert built.wer.startswith("%WER 0.00") and "%" in built.report.read_text()
    assert heard(built.model, ["kim", "make", "am"]) == ["kim", "make", "am"]
    assert (built.model / "graph/HCLr.fst").exists() and not (source / "out/exp/cleaned").exists()
    train, test = (set(read_keyed(source / f"out/data/{name}/text").values()) for name in ("train", "test"))
    assert test and not train & test
    done = run("chain-build", *tiny.flags(), source, source / "out")
    assert done.stdout.startswith(built.wer) and f"chain-transcribe {built.model} " in done.stdout
    assert "Making" not in done.stderr and "Training" not in done.stderr


def test_more_text_and_an_edited_lexicon_need_no_training(first, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    source, out = first[0], shutil.copytree(first[0] / "out", tmp_path / "out")
    text = write_files(tmp_path / "texts", {"a.txt": ["Kim, make Mike.", "Am Mike."] * 5})
    model = build(source, out, text=text, **tiny.OPTIONS).model
    assert steps(caplog) == ["lexicon.txt", "lang", "lm.arpa", "graph", "decode_test", "model", "report.html"]
    assert "mike" in read_keyed(model / "graph/words.txt")
    edited = (out / "data/lexicon.txt").read_text().replace("mike m i k e", "mike k a k")
    (out / "data/lexicon.txt").write_text(edited)
    write_files(text, {"b.txt": ["Make Ike."]})
    build(source, out, text=text, **tiny.OPTIONS)
    assert (out / "data/lexicon.txt").read_text() == edited and "chain" not in steps(caplog)
    assert "k_B a_I k_E" in (out / "exp/chain/graph/phones/align_lexicon.txt").read_text()


def test_adapting_cuts_a_long_recording_and_keeps_the_models_words(first, tmp_path):
    source = say(tmp_path / "long", 1, seed=1, words=("am", "make", "ike"), length=(1000, 1001))
    with pytest.raises(ChainError, match="give one with --init"):
        build(source, tmp_path / "refused", **tiny.OPTIONS)
    built = build(source, tmp_path / "out", init=first[1].model, **ADAPTING)
    cut = DataDir.read(tmp_path / "out/data/cleaned/train").utterances
    assert sum(len(u.words) for u in cut) > 700 and max(u.end - u.start for u in cut) < 20
    assert heard(built.model, ["make", "kim", "am"]) == ["make", "kim", "am"]
    own = read_lexicon(tmp_path / "out/data/lang_init/lexicon.txt")
    assert any(entry.pauses for entry in own) and read_lexicon(tmp_path / "out/data/lexicon.txt") == own


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cmvn": "speaker"}, "Vosk"),
        ({"prepare_only": True}, "chain-train only"),
        ({"text": "gone"}, "no such"),
        ({"epoch": 1}, "not an option"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(ChainError, match=message):
        build(tmp_path, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["report.html", "model/conf/model.conf"])
def test_a_file_in_the_way_of_the_last_step_stops_the_first(tmp_path, name):
    (tmp_path / "source").mkdir()
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(ChainError, match=f"{name}: would be lost"):
        build(tmp_path / "source", tmp_path / "out")
    assert mine.read_text() == "mine"


def test_a_run_of_other_data_is_set_aside_and_a_stopped_one_goes_on(tmp_path):
    lang, exp, calls = write_files(tmp_path / "lang", {"phones.txt": ["a 1"]}), tmp_path / "exp", []

    def train(data, *names):
        Steps(tmp_path).train(
            exp, [data], lang, lambda: calls.append(write_files(exp, dict.fromkeys(names, (data,))))
        )

    train("one", "experiment.json")
    train("one", "final.mdl")
    train("one", "final.mdl")
    assert len(calls) == 2 and not (tmp_path / "exp_old1").exists()
    train("two", "experiment.json", "final.mdl")
    assert [(tmp_path / name / "final.mdl").read_text() for name in ("exp_old1", "exp")] == ["one\n", "two\n"]


@pytest.mark.parametrize(
    "wrong, gained, expected", [(1, 0, 0), (10, 0, 90), (60, 0, 0), (1, 9, 109), (60, 9, 109), (0, 2, 0)]
)
def test_a_second_model_is_trained_only_where_cleaning_changes_enough(tmp_path, wrong, gained, expected):
    def folder(keys):
        return DataDir(tmp_path, tuple(Utterance(key, key, ("word",)) for key in keys), True, False, True)

    keys = [f"u{number}" for number in range(100)]
    write_files(tmp_path, {"utt2mismatch": [f"{key} 1" for key in keys]})
    cleaned = folder([*keys[wrong:], *(f"long-{number}" for number in range(gained))])
    assert len(worth_training(folder([*keys, "long"]), folder(keys).utterances, cleaned)) == expected

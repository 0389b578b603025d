import os
import shutil

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from chain.data.compute_feats import ComputeFeatsOptions, compute_feats
from chain.data.data_dir import DataDir
from chain.errors import DataError
from chain.feat.front_end import FrontEnd
from chain.feat.mfcc import MfccOptions
from support.audio import audio_folder, checked_features, sound, write_files, write_matrices

MODEL = FrontEnd(MfccOptions.high_resolution(16000))


def read(folder, front_end=MODEL, **keywords):
    checked, raw = checked_features(DataDir.read(folder), front_end, **keywords)
    return checked, np.vstack([raw[key] for key in checked.num_frames])


@pytest.fixture
def stored(tmp_path):
    folder = audio_folder(tmp_path / "data")
    lines = (folder / "wav.scp").read_text().splitlines()
    write_files(folder, {"wav.scp": [*lines[:3], f"u03 cat '{folder}/u03.wav' |"]})
    compute_feats(folder, tmp_path / "stored", ComputeFeatsOptions())
    return tmp_path / "stored"


@pytest.mark.parametrize("change", ["file", "older file", "piped file", "entry", "segment", "new line"])
def test_features_follow_their_audio(stored, change):
    assert read(stored)[0].data.has_features
    scp, audio = stored / "wav.scp", stored.parent / "data"
    if "file" in change:
        soundfile.write(path := audio / ("u03.wav" if "piped" in change else "u01.wav"), sound(seed=9), 16000)
        os.utime(path, (1e9, 1e9) if "older" in change else (3e9, 3e9))
    elif change == "segment":
        write_files(stored, {"segments": [f"u0{n} u0{n} 0 0.4" for n in range(4)]})
    else:
        old = scp.read_text()
        scp.write_text(
            old.replace("u01.wav", "u00.wav") if change == "entry" else f"{old}u04 {audio}/u00.wav"
        )
    checked, features = read(stored)
    (stored / "feats.scp").unlink()
    assert not checked.data.has_features and not checked.skipped
    assert_array_equal(features, read(stored)[1])


def test_features_travel_without_their_audio_and_their_first_folder(stored, tmp_path):
    expected = read(stored)[1]
    shutil.copytree(stored, tmp_path / "copy")
    shutil.copytree(stored, tmp_path / "lists", ignore=shutil.ignore_patterns("*.ark"))
    compute_feats(tmp_path / "data", stored, ComputeFeatsOptions(srand=1))
    shutil.rmtree(tmp_path / "data")
    assert_array_equal(read(tmp_path / "copy", perturb=lambda data: None)[1], expected)
    with pytest.raises(DataError, match="now holds other features"):
        read(tmp_path / "lists")


def test_kaldis_features_are_stale_when_older_than_the_audio(tmp_path):
    write_matrices(audio_folder(tmp_path, count=1), "feats", {"u00": np.ones((48, 40))})
    assert read(tmp_path)[0].data.has_features
    os.utime(tmp_path / "feats.ark", (1e9, 1e9))
    assert not read(tmp_path)[0].data.has_features
    with pytest.raises(DataError, match=r"feats\.scp: is older than the audio of u00"):
        read(tmp_path, FrontEnd())


def test_a_skipped_utterance_keeps_its_transcript_and_comes_back_with_its_audio(tmp_path):
    (audio_folder(tmp_path / "data") / "u01.wav").rename(tmp_path / "aside.wav")
    compute_feats(tmp_path / "data", tmp_path / "stored", ComputeFeatsOptions())
    assert list(read(tmp_path / "stored")[0].skipped) == ["u01"]
    assert "u01 a b" in (tmp_path / "stored/text").read_text()
    (tmp_path / "aside.wav").rename(tmp_path / "data/u01.wav")
    assert not read(tmp_path / "stored")[0].skipped


@pytest.mark.parametrize("dim, conf", [(13, ["--use-energy=false"]), (13, None), (16, [])])
def test_a_gmms_features_are_not_taken_for_a_new_model(tmp_path, caplog, dim, conf):
    write_matrices(audio_folder(tmp_path, count=1), "feats", {"u00": np.ones((48, dim))})
    write_files(tmp_path, {} if conf is None else {"conf/mfcc.conf": conf})
    assert read(tmp_path, FrontEnd())[0].front_end.mfcc == MODEL.mfcc
    assert read(tmp_path, FrontEnd(), feature_dim=dim)[0].data.has_features
    (tmp_path / "u00.wav").unlink()
    assert read(tmp_path, FrontEnd())[0].feature_dim == dim and "MFCCs of a GMM" in caplog.text


def test_pitch_is_kept_and_not_taken_for_mfccs(stored):
    write_matrices(stored, "feats", {f"u0{n}": np.ones((48, 43)) for n in range(4)})
    (stored / "feats.origin").unlink()
    checked, _ = read(stored, FrontEnd(), perturb=lambda data: None)
    assert (checked.feature_dim, checked.front_end.mfcc) == (43, None)


def test_features_of_other_settings_are_set_aside_or_refused(stored):
    model = FrontEnd(MfccOptions(num_mel_bins=40, num_ceps=40))
    assert not read(stored, model)[0].data.has_features
    (stored / "wav.scp").unlink()
    with pytest.raises(DataError, match=r"mfcc\.conf: differs from the model's"):
        read(stored, model)


def test_output_never_replaces_a_users_file_or_has_an_unwritable_name(tmp_path):
    data, mine = audio_folder(tmp_path / "data"), write_files(tmp_path / "mine", {"text": ["by hand"]})
    with pytest.raises(DataError, match="would be lost"):
        compute_feats(data, mine, ComputeFeatsOptions())
    assert [path.read_text() for path in mine.iterdir()] == ["by hand\n"]
    with pytest.raises(DataError, match="UTF-8"):
        compute_feats(data, tmp_path / os.fsdecode(b"caf\xe9"), ComputeFeatsOptions())

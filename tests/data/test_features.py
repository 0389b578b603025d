import dataclasses
from functools import partial

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from chain.data import reading
from chain.data.augment import AugmentOptions, perturb
from chain.data.data_dir import DataDir
from chain.data.reading import compute_features
from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvnOptions, apply_online_cmvn, cmvn_stats
from chain.feat.front_end import Cmvn, FrontEnd
from chain.feat.mfcc import MfccOptions
from chain.io.holders import MATRIX
from chain.io.table import read_table
from support.audio import audio_folder, checked_features, golden_folder, network_inputs, sound, write_files

NO_DITHER = FrontEnd(dataclasses.replace(MfccOptions.high_resolution(16000), dither=0))
NOISY = partial(perturb, augment=AugmentOptions(noisy_copies=1))


def features_of(data, front_end=NO_DITHER, **keywords):
    return dict(sorted((x.utterance.key, x.features) for x in network_inputs(data, front_end, **keywords)))


def test_golden_features_with_speaker_means_removed(golden, tmp_path):
    data = DataDir.read(golden_folder(golden, tmp_path))
    actual = features_of(data, FrontEnd(MfccOptions.read(tmp_path / "mfcc.conf"), Cmvn("speaker")))
    expected = dict(read_table(f"ark:{golden}/feats/feats_cmvn.ark", MATRIX))
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_allclose(actual[key], expected[key], atol=2e-3)  # float32 on both sides


def test_messy_files_read_as_clean_ones(tmp_path):
    folder = audio_folder(tmp_path / "my data", words="да 是\u00a0的")
    clean = DataDir.read(folder)
    for name in ("wav.scp", "text", "utt2spk"):
        lines = [line.replace(" ", " \t", 1) for line in (folder / name).read_text().splitlines()]
        (folder / name).write_text("\ufeff" + " \r\n\r\n".join(reversed(lines)))
    assert DataDir.read(folder) == clean
    assert clean.utterances[0].words == ("да", "是\u00a0的")
    assert len(features_of(clean)) == 4


def test_segments_equal_separate_files_and_each_recording_is_read_once(tmp_path):
    folder = audio_folder(tmp_path / "parts")
    for number in range(2):
        soundfile.write(
            tmp_path / f"r{number}.flac", np.append(sound(seed=number), sound(seed=number + 2)), 16000
        )
    segments = ["u00 r0 0 0.5", "u01 r1 0 0.5", "u02 r0 0.5 -1", "u03 r1 0.5 1.2"]
    commands = [f"r{n} echo >> {tmp_path}/reads; cat {tmp_path}/r{n}.flac |" for n in range(2)]
    data = DataDir.read(write_files(tmp_path, {"wav.scp": commands, "segments": segments}))
    found = features_of(data, FrontEnd(), perturb=NOISY)
    expected = features_of(DataDir.read(folder), FrontEnd(), perturb=NOISY)
    assert_array_equal([found[f"u0{n}"] for n in range(4)], [expected[f"u0{n}"] for n in range(4)])
    assert len(found) == 16 and (tmp_path / "reads").read_text() == "\n\n"


def test_dither_depends_on_seed_and_key_only(tmp_path):
    data = DataDir.read(audio_folder(tmp_path))
    alone = features_of(data.subset(["u02"]), FrontEnd())["u02"]
    assert_array_equal(features_of(data, FrontEnd())["u02"], alone)
    assert_array_equal(compute_features(data.utterances[2], MfccOptions.high_resolution(16000), 0), alone)
    assert (features_of(data, FrontEnd(), seed=1)["u02"] != alone).any()


def test_processes_give_the_same_features(tmp_path, monkeypatch):
    (audio_folder(tmp_path) / "u01.wav").unlink()
    alone = features_of(data := DataDir.read(tmp_path), FrontEnd(), perturb=NOISY)
    monkeypatch.setattr(reading, "num_threads", lambda: 2)
    monkeypatch.setattr(reading, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(reading, "compute_mfcc", None)  # so that this process cannot do the work
    shared = features_of(data, FrontEnd(), perturb=NOISY)
    assert len(shared) == 12
    assert_array_equal(np.vstack(list(shared.values())), np.vstack(list(alone.values())))


def test_an_utterance_that_has_no_frame_when_sped_up_is_skipped(tmp_path):
    soundfile.write(audio_folder(tmp_path) / "u00.wav", sound(0.025), 16000)
    checked, raw = checked_features(DataDir.read(tmp_path), NO_DITHER, perturb=perturb)
    assert list(checked.skipped) == ["u00"] and set(checked.copies.utterances) == set(raw.utterances)


def test_perturbation_changes_length_pitch_and_level(tmp_path):
    def tone(name, hertz, seconds):
        time = np.arange(seconds * 16000) / 16000
        noise = np.random.default_rng(0).normal(0, 1e-3, len(time))
        soundfile.write(tmp_path / name, 0.1 * np.sin(2 * np.pi * hertz * time) + noise, 16000)
        return DataDir.read(write_files(tmp_path, {"wav.scp": [f"a {tmp_path / name}"]}))

    slow, data = features_of(tone("slow.wav", 900, 1 / 0.9))["a"], tone("a.wav", 1000, 1)
    original, copies = features_of(data)["a"], features_of(data, perturb=partial(perturb, volume=False))
    assert {key: len(value) for key, value in copies.items()} == {"a": 98, "sp0.9-a": 109, "sp1.1-a": 89}
    distance = [np.linalg.norm(copies["sp0.9-a"].mean(0) - other.mean(0)) for other in (slow, original)]
    assert distance[0] < distance[1] / 2
    louder = perturb(data, speeds=[1.0], seed=3)
    change = features_of(data, perturb=lambda _: louder)["a"][:, 0] - original[:, 0]
    assert change.mean() == pytest.approx(
        np.sqrt(40) * 2 * np.log(louder.utterances[0].perturbation.volume), abs=0.05
    )
    with pytest.raises(DataError, match="perturbed already"):
        perturb(perturb(data))


@pytest.mark.parametrize("mode", ["none", "speaker", "utterance", "online"])
def test_front_end_survives_its_folder(tmp_path, mode):
    data = DataDir.read(audio_folder(tmp_path / "data"))
    opts = OnlineCmvnOptions(norm_vars=mode != "none")
    front_end = checked_features(data, NO_DITHER)[1].with_global_stats(
        dataclasses.replace(NO_DITHER, cmvn=Cmvn(mode, opts))
    )
    front_end.write(tmp_path)
    found = features_of(data, FrontEnd.read(tmp_path))
    assert_array_equal(list(found.values()), list(features_of(data, front_end).values()))
    if group := {"speaker": ["u00", "u02"], "utterance": ["u00"]}.get(mode):
        frames = np.concatenate([found[key] for key in group])
        assert_allclose([frames.mean(0), frames.std(0) - 1], 0, atol=1e-4)


def test_online_cmvn_matches_kaldi(kaldi, golden, tmp_path):
    feats, settings = (
        f"ark:{golden}/feats/feats.ark",
        "--cmn-window=150 --speaker-frames=150 --global-frames=40",
    )
    kaldi(f"compute-cmvn-stats {feats} stats", cwd=tmp_path)
    kaldi(f"apply-cmvn-online --norm-vars=true {settings} stats {feats} ark:out", cwd=tmp_path)
    raw = dict(read_table(feats, MATRIX))
    stats, opts = sum(map(cmvn_stats, raw.values())), OnlineCmvnOptions(True, True, 150, 40)
    for key, expected in read_table(f"ark:{tmp_path}/out", MATRIX):
        assert_allclose(apply_online_cmvn(raw[key], stats, opts), expected, atol=1e-4)


def test_command_writes_a_data_folder(run, tmp_path):
    source, out = audio_folder(tmp_path / "data", count=5, rate=8000), tmp_path / "with feats"
    (source / "u04.wav").unlink()
    run("chain-compute-feats", source, out)
    data = DataDir.read(out)
    assert data.has_features and data.mfcc == MfccOptions.high_resolution(8000)
    assert [u.words for u in data.utterances] == [("a", "b")] * 5
    expected = features_of(DataDir.read(source), FrontEnd())
    assert_array_equal(list(features_of(data, FrontEnd()).values()), list(expected.values()))
    assert (out / "skipped.txt").read_text().startswith("u04 unreadable")
    for target, message in ((out, "is a data folder already"), (source, "would be lost")):
        assert message in run("chain-compute-feats", out, target, check=False).stderr

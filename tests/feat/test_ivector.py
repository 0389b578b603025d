import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.data.data_dir import DataDir
from chain.errors import ChainError, DataError
from chain.feat.front_end import FrontEnd
from chain.feat.ivector import MAX_REMEMBERED_FRAMES, IvectorExtractor
from chain.feat.ivector_training import train_ivector_extractor
from chain.io.holders import MATRIX
from chain.io.table import TableWriter, read_table
from support.audio import checked_features
from support.ivectors import train_kaldi_extractor, write_random_extractor
from support.tones import tone_folder, tone_system
from support.vosk import assert_vosk_is_within_a_point

KALDI_OPTIONS = (
    "--splice-config=splice.conf --cmvn-config=online_cmvn.conf --lda-matrix=final.mat --diag-ubm=final.dubm "
    "--global-cmvn-stats=global_cmvn.stats --ivector-extractor=final.ie --max-count=100"
)


@pytest.fixture(scope="module")
def kaldi_extractor(kaldi, golden, tmp_path_factory):
    return train_kaldi_extractor(kaldi, golden, tmp_path_factory.mktemp("extractor"))


@pytest.mark.parametrize("normalised", [False, True])
def test_matches_ivector_extract_online2(kaldi, golden, kaldi_extractor, tmp_path, normalised):
    folder = tmp_path / "ivector"
    IvectorExtractor(kaldi_extractor).write(folder)
    if normalised:
        (folder / "online_cmvn_iextractor").touch()
    features = dict(read_table(f"ark:{golden}/feats/feats.ark", MATRIX))
    features["long"] = np.concatenate(list(features.values()))  # past the CMVN window and the largest count
    features["short"] = features["long"][:1]
    with TableWriter(f"ark:{folder}/feats.ark", MATRIX) as writer:
        for key, matrix in features.items():
            writer.write(key, matrix)
    (folder / "spk2utt").write_text("".join(f"{key} {key}\n" for key in features))
    options = f"{KALDI_OPTIONS} --online-cmvn-iextractor={str(normalised).lower()}"
    kaldi(f"ivector-extract-online2 {options} ark:spk2utt ark:feats.ark ark:out.ark", cwd=folder)
    expected, extractor = dict(read_table(f"ark:{folder}/out.ark", MATRIX)), IvectorExtractor(folder)
    assert expected.keys() == features.keys() and np.abs(expected["long"]).max() > 1
    for key in features:  # Kaldi's posteriors are float32
        assert_allclose(extractor.extract(features[key]), expected[key], atol=1e-4)


def test_ours_works_in_kaldi_which_carries_a_speaker_over_as_we_do(kaldi, golden, tmp_path):
    features = dict(read_table(f"ark:{golden}/feats/feats.ark", MATRIX))
    train_ivector_extractor(list(features.values()) * 10, dim=8).write(tmp_path)
    (tmp_path / "spk2utt").write_text(f"speaker {' '.join(features)}\n")
    tables = f"ark:spk2utt ark:{golden}/feats/feats.ark ark:out.ark"
    kaldi(f"ivector-extract-online2 {KALDI_OPTIONS} --ivector-period=30 {tables}", cwd=tmp_path)
    extractor, adaptation = IvectorExtractor(tmp_path), None
    assert sum(map(len, features.values())) > MAX_REMEMBERED_FRAMES
    for key, expected in read_table(f"ark:{tmp_path}/out.ark", MATRIX):
        stream = extractor.stream(adaptation, period=30)
        assert_allclose(stream.accept(features[key], last=True), expected, atol=1e-3)  # Kaldi's is iterative
        adaptation = stream.adaptation
    assert np.abs(extractor.extract(features[key], 30) - expected).max() > 0.1


def test_ours_works_in_vosk(tmp_path):
    tone_folder(tmp_path / "data", 10, seed=0)
    checked, raw = checked_features(DataDir.read(tmp_path / "data"), FrontEnd())
    features = [item.features for item in raw.network_inputs(checked.front_end)]
    train_ivector_extractor(features * 10).write(tmp_path / "ivector")
    system = tone_system(tmp_path, FrontEnd(ivectors=IvectorExtractor(tmp_path / "ivector")))
    assert_vosk_is_within_a_point(system.exp, system.graph, tmp_path / "data", tmp_path)


@given(cuts=st.lists(st.integers(0, 700), max_size=6).map(sorted), period=st.integers(1, 12))
@settings(deadline=None, max_examples=30)
def test_chunks_give_the_whole(trained, cuts, period):
    features = np.random.default_rng(0).normal(size=(700, 6)).astype(np.float32)
    stream = trained.stream(period=period)
    rows = [stream.accept(chunk) for chunk in np.split(features, cuts)]
    rows.append(stream.accept(features[:0], last=True))
    assert_allclose(np.concatenate(rows), trained.extract(features, period), atol=1e-4)  # float32 products


def speakers(count, seed):
    """Synthetic utterances of four sounds, which two numbers of the speaker move, and those numbers."""
    sounds, effects = np.split(np.random.default_rng(0).normal(size=(4, 3, 6)), [1], axis=1)
    rng = np.random.default_rng(seed)
    traits, spoken = rng.normal(size=(count, 2)), rng.integers(4, size=(count, 15)).repeat(20, axis=1)
    clean = 5 * sounds[spoken, 0] + np.einsum("uk,utkd->utd", traits, effects[spoken])
    return (clean + rng.normal(size=clean.shape)).astype(np.float32), traits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_ivector_extractor(speakers(100, seed=1)[0]).write(folder)
    return IvectorExtractor(folder)


def test_training_finds_what_tells_speakers_apart(trained):
    utterances, traits = speakers(60, seed=2)
    ivectors = np.array([trained.extract(features)[-1] for features in utterances])
    assert (np.linalg.lstsq(ivectors, traits)[1] / len(traits) < 0.1).all()  # of a variance of 1
    assert np.abs(ivectors.mean(axis=0)).max() < 0.5 and 0.5 < ivectors.std(axis=0).max() < 1.5


def test_training_is_the_same_with_any_number_of_threads(trained, tmp_path, monkeypatch):
    def backwards(count, function):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(function, reversed(range(count))))

    monkeypatch.setattr("chain.feat.ivector_training.for_each", backwards)
    train_ivector_extractor(speakers(100, seed=1)[0]).write(tmp_path)
    for path in trained.folder.iterdir():
        assert path.read_bytes() == (tmp_path / path.name).read_bytes()


@pytest.mark.parametrize("lengths", [[1], [0, 3], [50, 50]])
@pytest.mark.parametrize("scale", [0, 10])
def test_training_survives_scraps_and_digital_silence(tmp_path, lengths, scale):
    rng = np.random.default_rng(0)
    train_ivector_extractor([rng.normal(3, scale, (n, 13)).astype(np.float32) for n in lengths]).write(
        tmp_path
    )
    assert np.isfinite(IvectorExtractor(tmp_path).extract(np.ones((20, 13), np.float32))).all()


def test_text_files_give_the_same(kaldi, kaldi_extractor, tmp_path):
    shutil.copytree(kaldi_extractor, tmp_path, dirs_exist_ok=True)
    kaldi(f"ivector-extractor-copy --binary=false {kaldi_extractor}/final.ie final.ie", cwd=tmp_path)
    kaldi(f"gmm-global-copy --binary=false {kaldi_extractor}/final.dubm final.dubm", cwd=tmp_path)
    features = np.random.default_rng(0).normal(0, 10, (50, 40)).astype(np.float32)
    assert_allclose(
        *(IvectorExtractor(path).extract(features) for path in (tmp_path, kaldi_extractor)), atol=1e-3
    )


def test_estimates_approach_the_speaker_and_use_no_future(tmp_path):
    projection = write_random_extractor(tmp_path, feature_dim=6, dim=3)
    rng, speaker = np.random.default_rng(0), np.array([0.5, -1.0, 2.0])
    features = (projection @ (speaker + np.array([10, 0, 0])) + rng.normal(size=(2000, 6))).astype(np.float32)
    extractor = IvectorExtractor(tmp_path)
    ivectors = extractor.extract(features)
    assert_allclose(ivectors[-1], speaker, atol=0.05)
    assert np.linalg.norm(ivectors[0] - speaker) > 0.5
    assert_array_equal(extractor.extract(features[:701]), ivectors[:71])


def test_missing_and_damaged_files_are_named(tmp_path):
    write_random_extractor(tmp_path, feature_dim=6, dim=3)
    for name in ("final.ie", "final.dubm", "final.mat", "global_cmvn.stats"):
        content = (tmp_path / name).read_bytes()
        for size in range(0, len(content) - 2, 17):
            (tmp_path / name).write_bytes(content[:size])
            with pytest.raises(ChainError, match=name):
                IvectorExtractor(tmp_path)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "splice.conf").write_text("--left-context=1 --right-context=0")
    with pytest.raises(DataError, match="do not agree"):
        IvectorExtractor(tmp_path)
    (tmp_path / "final.mat").unlink()
    (tmp_path / "splice.conf").unlink()
    with pytest.raises(DataError, match=r"lacks final\.mat, splice\.conf"):
        IvectorExtractor(tmp_path)

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import ChainError, DataError
from chain.feat.ivector import IvectorExtractor
from chain.io.holders import MATRIX
from chain.io.table import TableWriter, read_table
from support.ivectors import train_kaldi_extractor, write_random_extractor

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

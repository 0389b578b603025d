import shutil

import pytest

from support.audio import golden_folder
from support.tones import System, tone_folder, tone_system


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    return tone_system(tmp_path_factory.mktemp("tones"))


@pytest.fixture(scope="session")
def tone_data(tmp_path_factory):
    """A data folder, and the true times of its phones."""
    folder = tmp_path_factory.mktemp("tone data")
    return folder, tone_folder(folder, 10, seed=0)


@pytest.fixture
def kaldi_system(golden, tmp_path):
    """Make the folders that Kaldi would have for a golden system; the data is in tmp_path/data."""

    def make(name):
        system = System(tmp_path / "exp", golden / "lang", tmp_path / "graph")
        data = golden_folder(golden, tmp_path / "data")
        for folder, files in (
            (
                system.exp,
                [
                    golden / name / "final.mdl",
                    golden / name / "tree",
                    data / "mfcc.conf",
                    golden / "lang/phones.txt",
                ],
            ),
            (system.graph, [golden / name / "HCLG.fst", golden / "lang/words.txt"]),
        ):
            folder.mkdir()
            for file in files:
                shutil.copyfile(file, folder / file.name)
        (system.exp / "cmvn_opts").write_text("--norm-means=true --norm-vars=false\n")
        return system

    return make

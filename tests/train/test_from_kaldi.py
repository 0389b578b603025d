"""chain-train from Kaldi's trees, lattices, examples and models."""

import gzip
import shutil

import numpy as np
import pytest

from chain import train
from chain.data.example import read_chain_examples
from chain.data.example_minibatch import to_minibatch
from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.experiment.metrics import ProgressRecord, StageRecord, read_metrics
from chain.graph.prepare_lang import LangOptions, prepare_lang
from chain.nnet.model import read_nnet
from chain.objective.den_graph import DenominatorGraph
from chain.objective.objective import compute_chain_objf_and_deriv
from chain.objective.options import ChainTrainingOptions
from chain.train.memory import halves
from support.audio import golden_folder, write_files
from support.ivectors import write_random_extractor
from support.tiny import train_tiny

SMALL = {"use_gpu": "no", "dim": 32, "bottleneck_dim": 16, "minibatch_size": 8, "initial_learning_rate": 0.01}


def copied(golden, folder, files):
    """`files` maps each new name to a golden file, which is compressed if the name ends in .gz."""
    for name, source in files.items():
        content = (golden / source).read_bytes()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def stages(exp_dir):
    return [record.stage for record in read_metrics(exp_dir) if isinstance(record, StageRecord)]


def objectives(exp_dir):
    return [record.train_objective for record in read_metrics(exp_dir) if isinstance(record, ProgressRecord)]


@pytest.fixture(scope="module")
def lang(golden, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lang")
    prepare_lang(
        golden / "lang/lexicon.txt", folder, LangOptions(phone_symbol_table=golden / "lang/phones.txt")
    )
    return folder


@pytest.fixture
def data(golden, tmp_path):
    return golden_folder(golden, tmp_path / "data")


@pytest.fixture
def kaldi_folders(golden, tmp_path):
    tree = {"tree": "lattice/tree", "final.mdl": "lattice/0.trans_mdl", "ali.1.gz": "lattice/chain_ali.ark"}
    lattices = {"final.mdl": "lattice/gmm.trans_mdl", "lat.1.gz": "lattice/gmm_lat.ark"}
    return {
        "tree_dir": copied(golden, tmp_path / "a tree", tree),
        "lat_dir": copied(golden, tmp_path / "lats", lattices),
    }


@pytest.fixture
def egs_dir(golden, tmp_path):
    files = {name: f"lattice/{name}" for name in ("tree", "den.fst", "0.trans_mdl")}
    files |= {f"egs/{name}": "lattice/cegs.ark" for name in ("cegs.1.ark", "valid_diagnostic.cegs")}
    folder = copied(golden, tmp_path / "kaldi", files) / "egs"
    return write_files(
        folder, {"info/num_archives": ["1"], "cmvn_opts": ["--norm-means=true --norm-vars=false"]}
    )


def test_kaldis_tree_and_lattices(golden, data, lang, kaldi_folders, tmp_path):
    train(data, lang, tmp_path / "exp", **SMALL, **kaldi_folders, layers=2, epochs=7)
    assert stages(tmp_path / "exp") == ["data", "features", "graphs", "chunk graphs", "training"]
    assert (tmp_path / "exp/tree").read_bytes() == (golden / "lattice/tree").read_bytes()
    assert objectives(tmp_path / "exp")[0] < objectives(tmp_path / "exp")[-1] < 0


def test_lattices_of_other_data_are_refused(data, lang, kaldi_folders, tmp_path):
    for name in ("wav.scp", "text", "utt2spk"):
        write_files(data, {name: [f"x{line}" for line in (data / name).read_text().splitlines()]})
    with pytest.raises(DataError, match="8 of 8 utterances have no lattice"):
        train(data, lang, tmp_path / "exp", **SMALL, **kaldi_folders)


def test_a_given_tree_with_our_alignments(tiny_corpus, tiny_experiment, tmp_path):
    options = {"leaves": None, "epochs": 1, "flat_start_epochs": 1, "speed_perturb": False}
    train_tiny(tiny_corpus, tmp_path, tree_dir=tiny_experiment, **options)
    assert "alignment" in stages(tmp_path) and "tree" not in stages(tmp_path)
    assert (tmp_path / "tree").read_bytes() == (tiny_experiment / "tree").read_bytes()


def test_kaldis_examples_get_a_network_that_fits_their_context(data, lang, egs_dir, tmp_path):
    train(data, lang, tmp_path / "exp", **SMALL, egs_dir=egs_dir, epochs=4)
    experiment = Experiment.open(tmp_path / "exp", ["model", "tree", "phones", "den_fst"])
    assert 9 <= max(experiment.model.nnet.context()) <= 12
    assert experiment.front_end.cmvn.mode == "speaker"
    assert objectives(tmp_path / "exp")[0] < objectives(tmp_path / "exp")[-1] < 0
    with pytest.raises(DataError, match=r"needs \d+ and \d+ frames of context, but the examples have 13"):
        train(data, lang, tmp_path / "deep", **SMALL, egs_dir=egs_dir, layers=10)


def test_fine_tuning_kaldis_model(golden, data, lang, tmp_path):
    files = {"final.mdl": "lattice/final.mdl", "tree": "lattice/tree", "phones.txt": "lang/phones.txt"}
    model = copied(golden, tmp_path / "model", files | {"conf/mfcc.conf": "feats/mfcc.conf"})
    train(
        data, lang, tmp_path / "exp", use_gpu="no", init=model, cmvn="speaker", epochs=3, speed_perturb=False
    )
    assert -0.2 < objectives(tmp_path / "exp")[0] < 0  # an untrained model is near -0.9
    read_nnet(tmp_path / "exp/final.mdl").check_same_structure(read_nnet(model / "final.mdl"))


def test_a_model_with_ivectors_is_trained_and_fine_tuned(tiny_corpus, tmp_path):
    write_random_extractor(extractor := tmp_path / "extractor", 40, 6)
    options = {"epochs": 1, "flat_start_epochs": 1, "speed_perturb": False}
    first = train_tiny(tiny_corpus, tmp_path / "first", ivector_extractor=extractor, **options)
    shutil.rmtree(extractor)
    train(tiny_corpus.test, tiny_corpus.lang, tmp_path / "second", use_gpu="no", init=first, epochs=1)
    tuned = Experiment.open(tmp_path / "second", ["model", "ivector"])
    assert tuned.model.nnet.input_dims()["ivector"] == tuned.front_end.ivector_dim == 6


@pytest.mark.parametrize("name", ["merged.cegs", "merged_unconstrained.cegs"])
def test_the_halves_of_a_minibatch_add_up_to_it(golden, name):
    ((_, example),) = read_chain_examples(f"ark:{golden}/lattice/{name}")
    whole, graph = to_minibatch(example), DenominatorGraph.read(golden / "lattice/den.fst", 176)
    output = (
        np.random.default_rng(0).normal(size=(whole.supervision.frames_per_sequence, 4, 176)).astype("f4")
    )

    def objective(minibatch, rows):
        scores = output[:, rows].reshape(-1, 176)
        return float(
            compute_chain_objf_and_deriv(ChainTrainingOptions(), graph, minibatch.supervision, scores).objf
        )

    first, second = halves(whole)
    total = objective(first, slice(2)) + objective(second, slice(2, 4))
    assert total == pytest.approx(objective(whole, slice(4)), rel=1e-5)  # float32 sums
    np.testing.assert_array_equal(second.inputs["input"].values, whole.inputs["input"].values[:, 2:])

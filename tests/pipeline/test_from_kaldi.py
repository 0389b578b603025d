"""chain-train from Kaldi's trees, lattices, examples and models."""

import gzip
import shutil

import numpy as np
import pytest
import soundfile
import soxr

from chain import train
from chain.cli.chain_decode import main as chain_decode
from chain.egs.example import read_chain_examples
from chain.egs.minibatch import to_minibatch
from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.experiment.metrics import ProgressRecord, StageRecord, read_metrics
from chain.io.text import read_keyed
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.nnet.model import read_nnet
from chain.objective.den_graph import DenominatorGraph
from chain.objective.eager import compute_chain_objf_and_deriv
from chain.objective.options import ChainTrainingOptions
from chain.trainer.memory import halves
from support.audio import golden_folder, write_files
from support.ivectors import train_kaldi_extractor, write_random_extractor
from support.tiny import train_tiny
from support.vosk import both_decoders, read_words, wer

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
    tree["phones.txt"] = lattices["phones.txt"] = "lang/phones.txt"
    return {
        "tree_dir": copied(golden, tmp_path / "a tree", tree),
        "lat_dir": copied(golden, tmp_path / "lats", lattices),
    }


@pytest.fixture
def egs_dir(golden, tmp_path):
    files = {name: f"lattice/{name}" for name in ("tree", "den.fst", "0.trans_mdl")}
    files |= {f"egs/{name}": "lattice/cegs.ark" for name in ("cegs.1.ark", "valid_diagnostic.cegs")}
    files["phones.txt"] = "lang/phones.txt"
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
    options = {"leaves": None, "epochs": 1, "speed_perturb": False}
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


def assert_fine_tunes_for_vosk(model, data, lang, folder):
    """On 8 utterances in a telephone's band, new to the model. Both decoders must then do better on them."""
    for key, path in read_keyed(data / "wav.scp").items():
        samples, rate = soundfile.read(path)
        soundfile.write(
            data / f"{key}.wav", soxr.resample(soxr.resample(samples, rate, 8000), 8000, rate), rate
        )
    write_files(data, {"wav.scp": [f"{key} {data / key}.wav" for key in read_keyed(data / "text")]})
    graph = model / "graph"
    words = ["--use-gpu=no", "--write-lattices=false", model, graph, data, folder / "before"]
    assert chain_decode([*map(str, words)]) == 0
    options = {"cmvn": "online", "epochs": 10, "speed_perturb": False, "volume_perturb": False, "dropout": 0}
    options |= {"learning_rate_factors": "tdnn1.*=6,*=0"}
    train(data, lang, folder / "exp", use_gpu="no", init=model, **options)
    before = wer(data, read_words(folder / "before/text"))
    for words in both_decoders(folder / "exp", graph, data, folder):
        assert wer(data, words) < 0.75 * before
    read_nnet(folder / "vosk/am/final.mdl").check_same_structure(Experiment.open(model).model.nnet)


@pytest.fixture
def kaldi_model(golden, tmp_path):
    files = {"final.mdl": "lattice/final.mdl", "tree": "lattice/tree", "conf/mfcc.conf": "feats/mfcc.conf"}
    files |= {"graph/HCLG.fst": "lattice/HCLG.fst", "graph/words.txt": "lang/words.txt"}
    folder = copied(golden, tmp_path / "model", files | {"graph/phones.txt": "lang/phones.txt"})
    return write_files(folder, {"cmvn_opts": ["--norm-means=true --norm-vars=false"]})


def test_fine_tuning_kaldis_model_for_vosk(kaldi_model, data, lang, tmp_path):
    assert_fine_tunes_for_vosk(kaldi_model, data, lang, tmp_path)


def test_fine_tuning_kaldis_ivector_model_without_its_tree(kaldi, golden, kaldi_model, data, lang, tmp_path):
    """Kaldi trains an extractor, and adds a projection of its i-vectors to the model's first layer."""
    extractor = train_kaldi_extractor(kaldi, golden, kaldi_model / "ivector")
    config = [
        "input-node name=ivector dim=10",
        "component name=speaker type=NaturalGradientAffineComponent input-dim=10 output-dim=128 "
        "param-stddev=0.003 bias-stddev=0 max-change=0.75",
        "component-node name=speaker component=speaker input=ReplaceIndex(ivector, t, 0)",
        "component-node name=tdnn1.relu component=tdnn1.relu input=Sum(tdnn1.affine, speaker)",
    ]
    write_files(kaldi_model, {"config": config})
    kaldi("nnet3-am-copy --nnet-config=config final.mdl final.mdl && rm tree", cwd=kaldi_model)
    assert_fine_tunes_for_vosk(kaldi_model, data, lang, tmp_path)
    assert (tmp_path / "vosk/ivector/final.ie").read_bytes() == (extractor / "final.ie").read_bytes()


def test_a_model_with_ivectors_is_trained_and_fine_tuned(tiny_corpus, tmp_path):
    write_random_extractor(extractor := tmp_path / "extractor", 40, 6)
    options = {"epochs": 1, "speed_perturb": False}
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

"""chain-train's stages, on a tiny synthetic corpus."""

import gc
import logging
import shutil

import numpy as np
import pytest

from chain.errors import ChainError, DataError, OptionError
from chain.experiment.folder import Experiment
from chain.experiment.metrics import ProgressRecord, SkippedRecord, StageRecord, read_metrics
from chain.experiment.record import Record
from chain.io.workers import Workers
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.nnet.model import read_nnet
from chain.trainer.step import Trainer
from support.audio import write_files
from support.tiny import TinyCorpus, spoken_folder, train_tiny

QUICK = {"epochs": 1, "speed_perturb": False}
FLAT = {"flat_start_only": True, "leaves": None, "speed_perturb": False}
TUNE = dict.fromkeys(["dim", "bottleneck_dim", "layers", "leaves"]) | {"epochs": 1, "speed_perturb": False}
XCONFIG = [
    "input name=input dim=$feat_dim",
    "batchnorm-component name=norm",
    "relu-batchnorm-layer name=hidden dim=24 input=Append(-1,0,1)",
    "output-layer name=output dim=$num_targets include-log-softmax=false",
]


def records(exp_dir, kind, stage=None):
    return [r for r in read_metrics(exp_dir) if isinstance(r, kind) and stage in (None, r.stage)]


def with_data(corpus, data, lang=None):
    return TinyCorpus(data, corpus.test, corpus.lexicon, lang or corpus.lang, corpus.arpa)


def test_the_default_pipeline_learns_and_describes_itself(tiny_experiment):
    stages = [record.stage for record in records(tiny_experiment, StageRecord)]
    assert stages == [
        *("data", "features", "alignment", "pronunciations", "tree", "graphs", "chunk graphs", "training"),
    ]
    assert records(tiny_experiment, StageRecord, "features")[0].details["utterances"] == 3 * 24
    first, *_, last = records(tiny_experiment, ProgressRecord, "training")
    assert first.train_objective < last.train_objective < 0
    assert first.valid_objective < last.valid_objective < 0
    assert last.learning_rate == pytest.approx(0.002)
    assert min(last.parameter_change.values()) > 0
    experiment = Experiment.open(
        tiny_experiment, ["model", "tree", "phones", "den_fst", "normalization", "features"]
    )
    assert (experiment.tree.context_width, experiment.front_end.cmvn.mode) == (2, "online")
    assert not (tiny_experiment / "work").exists()


def test_worker_processes_give_the_same_model(tiny_corpus, tiny_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr("chain.pipeline.pipeline._workers", lambda hours: Workers(2))
    monkeypatch.setattr("chain.pipeline.pipeline._MANY_WORDS", 0)
    train_tiny(tiny_corpus, tmp_path)
    assert (tmp_path / "final.mdl").read_bytes() == (tiny_experiment / "final.mdl").read_bytes()
    assert Record.read(tmp_path).settings == Record.read(tiny_experiment).settings


@pytest.mark.parametrize("many_words", [0, 1000])
def test_a_pronunciation_that_the_transducer_lacks_is_refused_though_no_one_says_it(
    tiny_corpus, tmp_path, monkeypatch, many_words
):
    monkeypatch.setattr("chain.pipeline.pipeline._MANY_WORDS", many_words)
    lang = Lang.read(shutil.copytree(tiny_corpus.lang, tmp_path / "lang"))
    with (lang.directory / "phones/align_lexicon.int").open("a") as file:
        print(lang.oov, lang.oov, *lang.real_phones[-2:], file=file)
    with pytest.raises(ChainError, match=f"L.fst lacks a pronunciation of word {lang.oov} "):
        train_tiny(with_data(tiny_corpus, tiny_corpus.data, lang.directory), tmp_path / "exp")
    assert Record.read(tmp_path / "exp") is None


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_kernels_begin_to_compile_before_training(
    gpu, tiny_corpus, tmp_path, monkeypatch, is_short_of_memory
):
    """Faults there are dropped, so nothing else would show that it no longer works."""
    loaded, load_kernels = [], Trainer.load_kernels

    def load(*given):
        loaded.append(load_kernels(*given))
        if is_short_of_memory:
            raise MemoryError

    monkeypatch.setattr(Trainer, "load_kernels", load)

    def stop(task, *_):
        assert loaded == [None] and task.graph._layouts
        raise KeyboardInterrupt

    monkeypatch.setattr("chain.pipeline.task.Task.run", stop)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tiny_corpus, tmp_path, use_gpu="yes", **QUICK)


def test_the_model_recognises_other_utterances(tiny_corpus, tmp_path):
    from chain.cli import chain_decode, chain_make_graph

    # Enough speech to learn each pair of words, or the result would turn on the processor's rounding.
    corpus = with_data(tiny_corpus, spoken_folder(tmp_path / "train", 96, seed=0))
    exp_dir = train_tiny(corpus, tmp_path / "exp", epochs=5, dropout=0, spec_augment=False)
    graph, out = tmp_path / "graph", tmp_path / "out"
    assert chain_make_graph.main([*map(str, [tiny_corpus.lang, tiny_corpus.arpa, exp_dir, graph])]) == 0
    words = ["--use-gpu=no", "--write-lattices=false", exp_dir, graph, tiny_corpus.test, out]
    assert chain_decode.main([*map(str, words)]) == 0
    assert (out / "text").read_text() == (tiny_corpus.test / "text").read_text()


def test_a_finished_stage_gives_its_memory_back(tiny_corpus, tmp_path):
    def trainers():
        return {id(item) for item in gc.get_objects() if type(item) is Trainer}

    gc.collect()
    before = trainers()
    gc.disable()
    try:
        train_tiny(tiny_corpus, tmp_path / "exp", **QUICK)
        assert trainers() <= before
    finally:
        gc.enable()


def test_kaldi_reads_the_model(tiny_experiment, kaldi):
    parameters = read_nnet(tiny_experiment / "final.mdl").num_parameters()
    assert f"num-parameters: {parameters}\n" in kaldi(f"nnet3-am-info {tiny_experiment}/final.mdl").stdout


def test_messy_files_give_the_same_model(tiny_corpus, tiny_experiment, tmp_path):
    def messy(lines):
        return "\ufeff" + "".join(line.replace(" ", "\t", 1) + "  \r\n\r\n" for line in reversed(lines))

    data = shutil.copytree(tiny_corpus.data, tmp_path / "my data")
    for name in ("wav.scp", "text", "utt2spk"):
        lines = (data / name).read_text().replace(str(tiny_corpus.data), str(data)).splitlines()
        (data / name).write_bytes(messy(lines).encode())
    (tmp_path / "lexicon").write_bytes(messy(tiny_corpus.lexicon.read_text().splitlines()).encode())
    prepare_lang(tmp_path / "lexicon", tmp_path / "my lang")
    exp_dir = train_tiny(with_data(tiny_corpus, data, tmp_path / "my lang"), tmp_path / "my exp")
    assert (exp_dir / "final.mdl").read_bytes() == (tiny_experiment / "final.mdl").read_bytes()


def test_prepare_only_stops_before_training_and_can_go_on(tiny_corpus, tmp_path):
    train_tiny(tiny_corpus, tmp_path, **FLAT, prepare_only=True)
    assert Experiment.open(tmp_path, ["tree", "den_fst", "normalization"]).find("model") is None
    train_tiny(tiny_corpus, tmp_path, **FLAT)
    stages = [record.stage for record in records(tmp_path, StageRecord)]
    assert stages == ["data", "features", "flat-start graphs", "transcript graphs", "training"]
    assert Experiment.open(tmp_path).tree.context_width == 2


def test_noisy_copies_share_the_graphs_of_their_clean_ones(tiny_corpus, tmp_path):
    train_tiny(tiny_corpus, tmp_path, **QUICK, noisy_copies=2, telephone=True, chunk_width=900)
    assert records(tmp_path, StageRecord, "chunk graphs")[0].details["chunks"] == 4 * 24


@pytest.mark.parametrize("ivector_dim", [0, 3])
def test_kaldi_runs_the_convolutional_network(tiny_corpus, tmp_path, ivector_dim, kaldi):
    train_tiny(tiny_corpus, tmp_path, **QUICK, convolution=True, ivector_dim=ivector_dim)
    info = kaldi(f"nnet3-am-info {tmp_path}/final.mdl").stdout
    assert info.count("type=TimeHeightConvolutionComponent") == 6
    assert f"ivector-dim: {ivector_dim or -1}\n" in info
    assert Experiment.open(tmp_path).front_end.ivector_dim == ivector_dim


def test_an_xconfig_with_i_vectors_gets_an_extractor(tiny_corpus, tmp_path):
    lines = ["input dim=4 name=ivector", *XCONFIG]
    lines[3] = lines[3].replace("-1,0,1", "-1,0,1,ReplaceIndex(ivector,t,0)")
    xconfig = write_files(tmp_path, {"xconfig": lines}) / "xconfig"
    exp_dir = train_tiny(tiny_corpus, tmp_path / "exp", **TUNE, xconfig=xconfig, xent_regularize=0)
    assert Experiment.open(exp_dir).front_end.ivector_dim == 4


def test_an_xconfig_and_constrained_chunks(tiny_corpus, tmp_path):
    xconfig = write_files(tmp_path, {"xconfig": XCONFIG}) / "xconfig"
    options = (
        TUNE | QUICK | {"xconfig": xconfig, "xent_regularize": 0, "constrained": True, "chunk_width": 45}
    )
    exp_dir = train_tiny(tiny_corpus, tmp_path / "exp", **options)
    assert read_nnet(exp_dir / "final.mdl").dim("hidden.affine") == 24
    assert records(exp_dir, StageRecord, "chunk graphs")[0].details["chunks"] > 48


@pytest.mark.parametrize(
    "lines, message",
    [
        (XCONFIG, "has no output-xent"),
        ([*XCONFIG[:3], "output-layer name=output dim=20"], r"write dim=\$num_targets"),
        (["", "", "lstm-layer name=x"], "xconfig:3: lstm-layer"),
        (
            ["input name=input dim=13", *XCONFIG[1:]],
            "inputs are {'input': 13}, but the data gives {'input': 40}",
        ),
    ],
)
def test_a_bad_network_is_refused_before_any_work(tiny_corpus, tmp_path, lines, message):
    with pytest.raises(ChainError, match=message):
        train_tiny(
            tiny_corpus,
            tmp_path / "exp",
            **TUNE,
            xconfig=write_files(tmp_path, {"xconfig": lines}) / "xconfig",
        )
    assert not (tmp_path / "exp/work").exists()
    assert not (tmp_path / "exp/experiment.json").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"epoch": 1}, "epoch is not an option"),
        ({"epochs": 0}, "--epochs=0"),
        ({"init": "x"}, "--dim does not apply together with --init"),
        ({"lat_dir": "x"}, "--lat-dir needs --tree-dir"),
        ({"learning_rate_factors": "tdnn1.*"}, "expected PATTERN=FACTOR"),
        ({"learning_rate_factors": "lstm*=0"}, r"lstm\* matches no component.*tdnn1.affine"),
        ({"held_out": 24}, "lower --held-out"),
    ],
)
def test_bad_options_are_named(tiny_corpus, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        train_tiny(tiny_corpus, tmp_path, **options)


def test_inputs_are_not_taken_for_the_experiment_folder(tiny_corpus):
    for folder in (tiny_corpus.data, tiny_corpus.lang):
        before = sorted(folder.iterdir())
        with pytest.raises(ChainError, match="is a folder of another kind"):
            train_tiny(tiny_corpus, folder)
        assert sorted(folder.iterdir()) == before


def test_bad_utterances_are_skipped_and_counted(tiny_corpus, tmp_path, caplog):
    data = shutil.copytree(tiny_corpus.data, tmp_path / "data")
    lines = (data / "text").read_text().splitlines()
    write_files(data, {"text": [lines[0] + " make" * 40, *lines[1:]]})
    with caplog.at_level(logging.INFO, "chain"):
        exp_dir = train_tiny(with_data(tiny_corpus, data), tmp_path / "exp", **FLAT, epochs=1)
    assert (exp_dir / "skipped.txt").read_text().startswith("u00 utterances too short")
    assert [(r.stage, r.count, r.total) for r in records(exp_dir, SkippedRecord)] == [("data", 1, 24)]
    assert "frames/s" in caplog.text and "--minibatch-size=8" in caplog.text


def test_fine_tuning_keeps_the_tree_and_the_frozen_layers(tiny_corpus, tiny_experiment, tmp_path):
    options = TUNE | {"init": tiny_experiment, "learning_rate_factors": "tdnn1.*=0,tdnnf2.*=0,*=0.5"}
    train_tiny(with_data(tiny_corpus, tiny_corpus.test), tmp_path, **options)
    assert (tmp_path / "tree").read_bytes() == (tiny_experiment / "tree").read_bytes()
    old, new = (
        read_nnet(folder / "final.mdl").updatable_components() for folder in (tiny_experiment, tmp_path)
    )
    same = [name for name in old if np.array_equal(old[name].linear_params, new[name].linear_params)]
    assert same == ["tdnn1.affine", "tdnnf2.linear", "tdnnf2.affine"]
    assert all(old[name].learning_rate_factor == new[name].learning_rate_factor for name in old)


def test_fine_tuning_lists_all_that_the_folder_lacks(tiny_corpus, tiny_experiment, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(tiny_experiment / "final.mdl", tmp_path / "model")
    with pytest.raises(DataError, match=r"lacks tree .*mfcc.conf"):
        train_tiny(tiny_corpus, tmp_path / "exp", **TUNE, init=tmp_path / "model")

import os
import shutil
from pathlib import Path

import pytest

from chain import Recognizer
from chain.cli.chain_decode import main as chain_decode
from chain.cli.chain_export import main as chain_export
from chain.cli.chain_make_graph import main as chain_make_graph
from chain.cli.chain_prepare_lang import main as chain_prepare_lang
from chain.data.data_dir import DataDir
from chain.decode.graph_dir import GraphDir
from chain.experiment.folder import Experiment
from chain.feat.front_end import Cmvn, FrontEnd
from chain.feat.ivector import IvectorExtractor
from chain.io.fst import read_fst
from chain.io.text import SymbolTable, read_lines
from chain.options import read_config
from chain.search.weights import Weights
from support.audio import write_files
from support.ivectors import train_kaldi_extractor
from support.tiny import spoken_folder
from support.tones import LEXICON, tone_system
from support.vosk import assert_vosk_is_within_a_point, both_decoders, read_words, vosk_words, wer

DEMO = Path(__file__).parents[2] / "egs/synth/work"
SCRIPTS = ["猫", "قطة", "बिल्ली", "l'été", 'a"b\\$(c)']


def export(system, out, *options):
    return chain_export([*options, *map(str, (system.exp, system.graph, out))])


def test_vosk_with_the_demo_model(tmp_path):
    exp_dir = DEMO / "exp/chain"
    if not (exp_dir / "graph/HCLG.fst").exists():
        stop = pytest.fail if os.environ.get("CHAIN_REQUIRE_KALDI") else pytest.skip
        stop("needs the demo's model: run make demo")
    assert_vosk_is_within_a_point(exp_dir, exp_dir / "graph", DEMO / "data/test", tmp_path)


def test_vosk_with_a_model_of_the_default_recipe(tiny_corpus, tiny_experiment, tmp_path):
    graph, data = tmp_path / "graph", spoken_folder(tmp_path / "test", 60, seed=2)
    assert chain_make_graph([*map(str, (tiny_corpus.lang, tiny_corpus.arpa, tiny_experiment, graph))]) == 0
    assert_vosk_is_within_a_point(tiny_experiment, graph, data, tmp_path)


def test_vosk_with_online_normalisation(tone_data, tmp_path):
    system = tone_system(tmp_path, FrontEnd(cmvn=Cmvn("online")))
    assert_vosk_is_within_a_point(system.exp, system.graph, tone_data[0], tmp_path)


def test_vosk_with_kaldis_ivector_extractor(kaldi, golden, tone_data, tmp_path):
    extractor = IvectorExtractor(train_kaldi_extractor(kaldi, golden, tmp_path / "extractor"))
    system = tone_system(tmp_path, FrontEnd(ivectors=extractor))
    assert_vosk_is_within_a_point(system.exp, system.graph, tone_data[0], tmp_path)
    assert (tmp_path / "vosk/ivector/final.ie").read_bytes() == (extractor.folder / "final.ie").read_bytes()


def test_words_in_any_script_and_paths_with_spaces_reach_vosk(tones, tone_data, tmp_path):
    root, names = tmp_path / "мои файлы (2)", dict(zip(LEXICON, SCRIPTS, strict=True))
    sources = {name: tones.lang.parent / name for name in ("lexicon.txt", "lm.arpa")}
    for name, path in (sources | {f"data/{n}": tone_data[0] / n for n in ("text", "wav.scp")}).items():
        rows = (fields for _, fields in read_lines(path, maxsplit=int(name == "data/wav.scp")))
        write_files(root, {name: [" ".join(names.get(field, field) for field in row) for row in rows]})
    lang, graph = root / "lang", root / "graph"
    assert chain_prepare_lang([str(root / "lexicon.txt"), str(lang)]) == 0
    assert chain_make_graph([*map(str, (lang, root / "lm.arpa", tones.exp, graph))]) == 0
    assert_vosk_is_within_a_point(tones.exp, graph, root / "data", root)
    assert {word for words in read_words(root / "vosk_text").values() for word in words} == {*names.values()}


@pytest.mark.parametrize("option", ["--lm-weight=40", "--word-ins-penalty=100"])
def test_weights_carry_over(tones, tone_data, tmp_path, caplog, option):
    """Weights that are extreme enough to lose most words lose them in Vosk too."""
    ours, vosk = both_decoders(
        tones.exp,
        tones.graph,
        tone_data[0],
        tmp_path,
        option,
        "--beam=1e4",
        "--lattice-beam=1e4",
        vosk_beam=0.1,
    )
    assert wer(tone_data[0], ours) > 50 and wer(tone_data[0], vosk) > 50
    assert ("Kaldi's LMWT of that size is 4 here" in caplog.text) == ("weight" in option)


def test_an_export_is_a_model_folder_and_can_be_replaced(run, tones, tone_data, tmp_path):
    run("chain-export", tones.exp, tones.graph, tmp_path / "vosk")
    assert export(tones, tmp_path / "vosk") == 0
    recognizer, utterance = (
        Recognizer(tmp_path / "vosk", tmp_path / "vosk/graph", use_gpu="no"),
        DataDir.read(tone_data[0]).utterances[0],
    )
    assert tuple(recognizer.recognize(utterance.audio)) == utterance.words
    (tmp_path / "vosk/notes.txt").touch()
    assert export(tones, tmp_path / "vosk") == 0 and (tmp_path / "vosk/notes.txt").exists()
    (tmp_path / "vosk/conf/model.conf").write_text("--beam=9\n")
    assert export(tones, tmp_path / "vosk") == 255
    assert (tmp_path / "vosk/conf/model.conf").read_text() == "--beam=9\n"


def test_model_conf_has_the_weight_and_the_silence_phones(tones, tmp_path):
    assert export(tones, tmp_path, "--lm-weight=0.6", "--max-active=5000") == 0
    phones = SymbolTable.read(tones.lang / "phones.txt")
    silence = [str(id) for name, id in phones.items() if name.startswith(("SIL", "SPN"))]
    assert read_config(tmp_path / "conf/model.conf") == {
        "beam": "13.0",
        "max-active": "5000",
        "min-active": "200",
        "lattice-beam": "6.0",
        "acoustic-scale": "1.5",  # Vosk scales graph costs by 0.9, and 0.9 / 1.5 is the LM weight
        "frame-subsampling-factor": "3",
        "endpoint.silence-phones": ":".join(silence),
    }


def test_a_models_own_weights_are_exported_and_count_once(tones, tmp_path):
    system = type(tones)(shutil.copytree(tones.exp, tmp_path / "exp"), tones.lang, tones.graph)
    Weights(0.75, 0.5).write(system.exp)
    first, second = tmp_path / "first", tmp_path / "second"
    assert export(system, first) == 0
    assert chain_export([*map(str, (first, first / "graph", second))]) == 0
    arcs = read_fst(tones.graph / "HCLG.fst").arcs
    for folder in (first, second):
        added = read_fst(folder / "graph/HCLG.fst").arcs["weight"] - arcs["weight"]
        assert added == pytest.approx(0.5 * (arcs["olabel"] != 0), abs=1e-6)
        assert read_config(folder / "conf/model.conf")["acoustic-scale"] == "1.2"
        experiment = Experiment.open(folder)
        assert GraphDir.read(folder / "graph", experiment).remaining(experiment.weights) == Weights(0.75, 0)


def test_an_export_of_a_vosk_model_keeps_all_that_it_had(tones, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    assert export(tones, source) == 0
    names = [
        "README",
        "conf/noisy.conf",
        "graph/LICENSE",
        "rescore/G.carpa",
        "rescore/G.fst",
        "rnnlm/final.raw",
    ]
    conf = [
        "--beam=10",
        "--acoustic-scale=1.0",
        "--frame-subsampling-factor=3",
        "--endpoint.silence-phones=1:2",
    ]
    conf += ["--endpoint.rule2.min-trailing-silence=0.4"]
    write_files(source, {name: [name] for name in names} | {"conf/model.conf": conf})
    assert chain_export([*map(str, (source, source / "graph", out))]) == 0
    assert set(conf) <= set((out / "conf/model.conf").read_text().split())
    for path in source.rglob("[!.]*"):
        if path.is_file() and path.name != "model.conf":
            assert (out / path.relative_to(source)).read_bytes() == path.read_bytes()


def test_a_model_with_another_models_phones_still_runs(tones, tone_data, tmp_path):
    assert export(tones, tmp_path) == 0
    write_files(tmp_path, {"graph/phones.txt": ["<eps> 0", "sp 1"]})
    words = Recognizer(tmp_path, use_gpu="no").recognize(tone_data[0] / "u000.wav")
    assert tuple(words) == read_words(tone_data[0] / "text")["u000"]


def test_the_flat_layout_without_a_tree_is_exported_whole(tone_data, tmp_path):
    nested, out = tmp_path / "nested", tmp_path / "out"
    assert export(tone_system(tmp_path, FrontEnd(cmvn=Cmvn("online"))), nested) == 0
    names = ["am/final.mdl", "am/global_cmvn.stats", "conf/mfcc.conf", "graph/phones/word_boundary.int"]
    names += ["graph/HCLG.fst", "graph/words.txt", "graph/phones.txt"]
    (flat := tmp_path / "flat").mkdir()
    for name in names:
        shutil.copy(nested / name, flat)
    assert chain_export([str(flat), str(flat), str(out)]) == 0
    assert all((out / name).read_bytes() == (nested / name).read_bytes() for name in names)
    assert Experiment.open(out).has_tree_file
    assert read_config(out / "conf/model.conf")["endpoint.rule3.min-trailing-silence"] == "1.0"


@pytest.mark.parametrize(
    "files, reason",
    [
        ({"cmvn_opts": "--norm-means=true"}, "subtracts each speaker's mean"),
        ({"cmvn_opts": "", "utterance_cmvn": ""}, "subtracts each utterance's mean"),
        (
            {"cmvn_opts": "--cmn-window=300", "online_cmvn": "", "global_cmvn.stats": "[ 1 1\n 1 0 ]"},
            "default settings",
        ),
    ],
)
def test_normalisation_that_vosk_lacks_is_refused(tones, tmp_path, caplog, files, reason):
    shutil.copytree(tones.exp, tmp_path / "exp")
    for name, text in files.items():
        (tmp_path / "exp" / name).write_text(text)
    assert chain_export([str(tmp_path / "exp"), str(tones.graph), str(tmp_path / "vosk")]) == 255
    assert reason in caplog.text and not (tmp_path / "vosk").exists()


@pytest.mark.parametrize("lookahead", ["false", "true"])
def test_vosk_and_we_rescore_with_an_export(tones, tone_data, tmp_path, lookahead):
    """The graph has a word that sounds like "one" and is less likely, until it is rescored."""
    lexicon = [" ".join(entry) for entry in (LEXICON | {"won": LEXICON["one"]}).items()]
    files = {"lexicon": lexicon}
    for name, unlikely in {"small": "won", "large": "one"}.items():
        unigrams = [
            f"{-2 if word == unlikely else -0.8} {word} 0" for word in ["<s>", "</s>", "won", *LEXICON]
        ]
        header = ["\\data\\", f"ngram 1={len(unigrams)}", "ngram 2=1", "\\1-grams:"]
        files[name] = [*header, *unigrams, "\\2-grams:", "-0.5 <s> two", "\\end\\"]
    lang, graph, vosk = (write_files(tmp_path, files) / name for name in ("lang", "graph", "vosk"))
    assert (
        chain_prepare_lang([f"--phone-symbol-table={tones.exp}/phones.txt", f"{tmp_path}/lexicon", str(lang)])
        == 0
    )
    inputs = map(str, (lang, tmp_path / "small", tones.exp, graph))
    assert chain_make_graph([f"--lookahead={lookahead}", *inputs]) == 0
    rescore, data = f"--rescore={tmp_path}/large", tone_data[0]
    assert chain_export([rescore, "--word-ins-penalty=0.5", *map(str, (tones.exp, graph, vosk))]) == 0

    def decoded(*arguments):
        assert chain_decode(["--use-gpu=no", *map(str, (*arguments, data, tmp_path / "out"))]) == 0
        return read_words(tmp_path / "out/text")

    said = read_words(data / "text")
    rescored = {key: tuple("won" if word == "one" else word for word in words) for key, words in said.items()}
    assert decoded(tones.exp, graph) == said != rescored
    assert decoded(rescore, tones.exp, graph) == decoded(vosk, vosk / "graph") == rescored
    assert vosk_words(vosk, data, tmp_path / "vosk_text") == rescored
    recognizer = Recognizer(vosk, use_gpu="no")
    assert {key: tuple(recognizer.recognize(data / f"{key}.wav")) for key in said} == rescored

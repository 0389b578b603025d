import json
import os
import re
import shutil

import numpy as np
import pytest

from chain.cli import chain_align, chain_compute_feats, chain_make_graph, chain_prepare_lang
from chain.cli.chain_decode import main as chain_decode
from chain.data.data_dir import DataDir
from chain.decode.model import Model, ModelOptions
from chain.feat.front_end import FrontEnd
from chain.feat.ivector import IvectorExtractor
from chain.graph.hclg import GraphOptions, make_graph
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.holders import INT_VECTOR, MATRIX
from chain.io.lattice import COMPACT_LATTICE
from chain.io.table import TableWriter, read_table
from chain.io.text import read_keyed
from chain.lang.lang import Lang
from chain.lang.topology import chain_topology
from chain.nnet.model import read_model
from chain.search.weights import Weights
from support.audio import network_inputs, write_files
from support.ivectors import write_random_extractor
from support.lattices import lattice_paths
from support.tones import tone_system


def decode(system, data, out, *options):
    return chain_decode(["--use-gpu=no", *options, *map(str, (system.exp, system.graph, data, out))])


def lines(path):
    return [line.split() for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def tone_scores(tones, tone_data):
    model = Model(tones.exp, ModelOptions(use_gpu="no"))
    inputs = network_inputs(DataDir.read(tone_data[0]), model.front_end)
    return {item.utterance.key: scores for item, scores in model.outputs.compute(inputs)}


def scores_option(path, scores):
    with TableWriter(f"ark:{path}", MATRIX) as writer:
        for key, matrix in scores.items():
            writer.write(key, matrix)
    return f"--scores=ark:{path}"


@pytest.mark.parametrize("name, errors", [("lattice", 6), ("e2e", 11)])
def test_words_and_alignments_of_the_golden_decodes(golden, kaldi_system, tmp_path, capsys, name, errors):
    assert decode(kaldi_system(name), tmp_path / "data", tmp_path / "out") == 0
    assert lines(tmp_path / "out/text") == lines(golden / name / "decode_text.txt")
    assert capsys.readouterr().out.startswith(f"%WER {100 * errors / 62:.2f} [ {errors} / 62, ")
    expected = dict(read_table(f"ark:{golden / name}/decode_ali.txt", INT_VECTOR))
    key, lattice = next(read_table(f"ark:gunzip -c {tmp_path}/out/lat.1.gz |", COMPACT_LATTICE))
    assert min(lattice_paths(lattice), key=lambda path: path[1] + path[2])[3] == tuple(expected[key])


def test_kaldi_finds_in_our_lattices_what_it_finds_in_its_own(golden, kaldi, kaldi_system, tmp_path):
    options = "--lm-weight=0.7", "--word-ins-penalty=1"
    assert decode(kaldi_system("lattice"), tmp_path / "data", tmp_path / "out", *options) == 0
    ours, theirs = "'ark:gunzip -c out/lat.1.gz |'", f"ark:{golden}/lattice/decode_lat.ark"

    pdfs = read_model(golden / "lattice/final.mdl").transition_model.pdf  # <UNK> and silence tie in them

    def good_paths(lattices):
        """Each utterance's paths that are clearly within both the lattice beam and its best 60."""
        kaldi(f"lattice-to-nbest --n=60 {lattices} ark:nbest.ark", cwd=tmp_path)
        ranked, paths = {}, {}
        for name, one in read_table(f"ark:{tmp_path}/nbest.ark", COMPACT_LATTICE):
            ranked.setdefault(name.rpartition("-")[0], []).extend(lattice_paths(one))
        for key, every in ranked.items():
            costs = [graph + acoustic for _, graph, acoustic, _ in every]
            limit = min(costs[0] + 7, costs[-1] - 0.1 if len(costs) == 60 else np.inf)
            for words, graph, acoustic, ids in every:
                if graph + acoustic < limit:
                    assert (key, words) not in paths
                    paths[key, words] = graph, acoustic, pdfs[list(ids)].tolist()
        return paths

    found, expected = good_paths(ours), good_paths(theirs)
    assert found.keys() == expected.keys() and len(found) > 50
    for key, (graph, acoustic, ids) in expected.items():  # features differ by 1e-3
        assert found[key] == (pytest.approx(graph, abs=0.01), pytest.approx(acoustic, abs=0.01), ids)
    rescore = "lattice-add-penalty --word-ins-penalty=1 ark:- ark:- | "
    rescore += "lattice-best-path --lm-scale=0.7 ark:- ark,t:-"
    best = kaldi(f"lattice-copy {ours} ark:- | {rescore}", cwd=tmp_path).stdout.splitlines()
    numbers = dict(lines(golden / "lang/words.txt"))
    for (key, *words), (same_key, *ids) in zip(
        lines(tmp_path / "out/text"), map(str.split, best), strict=True
    ):
        rescored = [found[key, (0, *map(int, path))][:2] for path in (map(numbers.get, words), ids)]
        assert key == same_key and rescored[0] == pytest.approx(rescored[1])  # O and OH tie
    assert lines(tmp_path / "out/text") != lines(golden / "lattice/decode_text.txt")


def test_command_recognises_tones_and_repeats_itself(run, tones, tone_data, tmp_path):
    result = run("chain-decode", "--use-gpu=no", tones.exp, tones.graph, tone_data[0], tmp_path / "a b")
    assert result.stdout.startswith("%WER 0.00 [ 0 / ")
    assert lines(tmp_path / "a b/text") == lines(tone_data[0] / "text")
    assert decode(tones, tone_data[0], tmp_path / "again") == 0
    assert (tmp_path / "again/lat.1.gz").read_bytes() == (tmp_path / "a b/lat.1.gz").read_bytes()


def test_weights_are_chosen_on_one_set_and_reused(tones, tone_data, tone_scores, tmp_path):
    rng, data = np.random.default_rng(0), tone_data[0]
    weak = {key: 0.04 * (scores + rng.normal(0, 3, scores.shape)) for key, scores in tone_scores.items()}
    runs = {"plain": [], "tuned": ["--tune"], "reused": [f"--weights={tmp_path}/tuned"]}
    for name, options in runs.items():
        options += ["--write-lattices=false"]
        assert decode(tones, data, tmp_path / name, scores_option(tmp_path / "weak.ark", weak), *options) == 0
    plain, tuned, reused = (json.loads((tmp_path / name / "wer.json").read_text()) for name in runs)
    assert (plain["lm_weight"], plain["word_ins_penalty"], plain["weights_from"]) == (1, 0, None)
    assert tuned["wer"] < plain["wer"]
    assert reused | {"weights_from": str(data)} == tuned


def test_dev_set_decides_the_weights(kaldi_system, tmp_path):
    system, data = kaldi_system("e2e"), tmp_path / "data"
    shutil.copytree(data, tmp_path / "test", ignore=shutil.ignore_patterns("text"))
    assert decode(system, data, tmp_path / "tuned", "--tune") == 0
    tuned = {name: lines(tmp_path / "tuned" / name) for name in ("weights.conf", "text")}
    assert (
        decode(system, tmp_path / "test", tmp_path / "tuned", f"--dev={data}", "--write-lattices=false") == 0
    )
    assert tuned == {name: lines(tmp_path / "tuned" / name) for name in tuned}
    assert tuned["weights.conf"] != [["--lm-weight=1.0"], ["--word-ins-penalty=0.0"]]
    assert {path.name for path in (tmp_path / "tuned").iterdir()} == {
        *tuned,
        "skipped.txt",
        ".written-decoding",
    }


def test_a_skipped_utterance_counts_as_errors(tones, tone_data, tmp_path, capsys):
    shutil.copytree(tone_data[0], tmp_path / "data")
    script = tmp_path / "data/wav.scp"
    script.write_text(script.read_text().replace("u003.wav", "gone.wav"))
    assert decode(tones, tmp_path / "data", tmp_path / "out") == 0
    assert (
        f"0 ins, {len(lines(tone_data[0] / 'text')[3]) - 1} del, 0 sub ] [PARTIAL]" in capsys.readouterr().out
    )
    assert lines(tmp_path / "out/skipped.txt")[0][0] == "u003"


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda key, scores: (key, scores[:, :5]), "u000 has 5 columns"),
        (lambda key, scores: (key, scores * np.nan), "u000 has scores that are NaN"),
        (lambda key, scores: (f"other-{key}", scores), "no scores for any utterance"),
    ],
)
def test_bad_scores_leave_no_output(tones, tone_data, tone_scores, tmp_path, caplog, change, message):
    option = scores_option(tmp_path / "scores.ark", dict(change(*entry) for entry in tone_scores.items()))
    assert decode(tones, tone_data[0], tmp_path / "out", option) == 255
    assert message in caplog.text and not (tmp_path / "out").exists()


def test_inputs_that_do_not_belong_together(tones, tone_data, tmp_path, caplog):
    system, data = type(tones)(tmp_path / "exp", tones.lang, tmp_path / "graph"), tone_data[0]
    shutil.copytree(tones.exp, system.exp)
    shutil.copytree(tones.graph, system.graph)

    def refusal(*options, out=tmp_path / "out"):
        assert decode(system, data, out, *options) == 255
        return caplog.records[-1].getMessage()

    assert "whose text would be overwritten" in refusal(out=data)
    assert "has final.mdl, so it is a folder of another kind" in refusal(out=system.exp)
    assert "use one of them" in refusal("--tune", "--lm-weight=2")
    (system.exp / "conf/mfcc.conf").write_text("--num-ceps=13")
    assert "takes 40 features a frame, not 13" in refusal()
    (system.graph / "words.txt").write_text("<eps> 0\n")
    assert "words.txt: lacks word" in refusal()
    (system.graph / "num_pdfs").write_text("999\n")
    assert "was made for another model: its num_pdfs is 999" in refusal()
    (system.exp / "conf/mfcc.conf").unlink()
    assert "lacks conf/mfcc.conf" in refusal()


def test_the_graph_of_another_tree_of_the_same_size_is_refused(tones, tone_data, tmp_path, caplog):
    lang, system = Lang.read(tones.lang), type(tones)(tones.exp, tones.lang, tmp_path / "graph")
    tree = monophone_tree(lang.phone_sets[::-1])
    model = TransitionModel.from_tree(tree, chain_topology(lang.real_phones))
    make_graph(lang, tones.lang.parent / "lm.arpa", tree, model, system.graph, GraphOptions())
    assert decode(system, tone_data[0], tmp_path / "out") == 255
    assert "was made for another model: its transitions_checksum" in caplog.text


def test_a_graph_without_records_is_known_by_its_paths_or_its_phones(golden, kaldi_system, tmp_path, caplog):
    system = kaldi_system("lattice")
    shutil.copyfile(golden / "e2e/HCLG.fst", system.graph / "HCLG.fst")
    assert decode(system, tmp_path / "data", tmp_path / "out") == 255
    assert "was made for another model: its paths do not follow" in caplog.text
    shutil.copyfile(golden / "lattice/HCLG.fst", system.graph / "HCLG.fst")
    phones = (golden / "lang/phones.txt").read_text()
    (system.graph / "phones.txt").write_text(phones.replace("AH_B", "UH_X"))
    assert decode(system, tmp_path / "data", tmp_path / "out") == 255
    assert "is UH_X, unlike in" in caplog.text


def test_a_models_own_weights_are_the_default(tones, tone_data, tmp_path):
    system = type(tones)(shutil.copytree(tones.exp, tmp_path / "exp"), tones.lang, tones.graph)
    Weights(0.85, 0.5).write(system.exp)
    for options, expected in [([], (0.85, 0.5)), (["--lm-weight=1"], (1, 0.5)), (["--tune"], (0.85, 0.5))]:
        assert decode(system, tone_data[0], tmp_path / "out", "--write-lattices=false", *options) == 0
        assert Weights.read(tmp_path / "out") == Weights(*expected)


def test_what_qualifies_a_wer_stands_beside_it(tones, tone_data, tmp_path, capsys):
    system = type(tones)(tones.exp, tones.lang, shutil.copytree(tones.graph, tmp_path / "graph"))
    copy, tuned = shutil.copytree(tone_data[0], tmp_path / "copy"), " [WEIGHTS TUNED ON THIS SET]"

    def remark(out, *options):
        assert decode(system, tone_data[0], tmp_path / out, "--write-lattices=false", *options) == 0
        printed = capsys.readouterr().out
        assert printed == (tmp_path / out / "wer").read_text()
        return printed.splitlines()[0].partition(" sub ]")[2]

    assert remark("plain") == remark("out", f"--weights={tmp_path}/plain") == ""
    assert remark("tuned", "--tune") == remark("out", f"--weights={tmp_path}/tuned") == tuned
    assert remark("out", f"--dev={copy}") == tuned
    (tmp_path / "rnnlm").mkdir()
    assert remark("out") == " [WITHOUT rnnlm/]"


def test_references_in_the_output_folder_survive(tones, tone_data, tmp_path, caplog):
    write_files(tmp_path, {"text": ["u000 corrected by hand"]})
    assert decode(tones, tone_data[0], tmp_path) == 255 and "text: would be lost" in caplog.text
    assert [path.read_text() for path in tmp_path.iterdir()] == ["u000 corrected by hand\n"]


def test_a_data_folder_whose_name_is_not_utf8(tones, tone_data, tmp_path):
    data = shutil.copytree(tone_data[0], tmp_path / os.fsdecode(b"caf\xe9"))
    assert decode(tones, data, tmp_path / "out", "--print-args=false") == 0
    assert json.loads((tmp_path / "out/wer.json").read_bytes())["data"].endswith("caf\\xe9")


def test_transcripts_are_scored_as_they_are_said(tones, tone_data, tmp_path, caplog, capsys):
    data = shutil.copytree(tone_data[0], tmp_path / "data")
    written = [
        f'{key} "{text.upper().replace("FOUR", "4")}."' for key, text in read_keyed(data / "text").items()
    ]
    write_files(data, {"text": [written[0] + " Six!", *written[1:]]})
    assert decode(tones, data, tmp_path / "out", "--write-lattices=false", "--language=en") == 0
    assert "0 ins, 1 del, 0 sub" in capsys.readouterr().out
    assert re.search(r"1 of \d+ words are not in the graph.*six", caplog.text)


def test_no_command_writes_over_a_folder_of_another_kind(tones, tone_data, tmp_path, caplog):
    model, lang = (
        shutil.copytree(tones.exp, tmp_path / "model"),
        shutil.copytree(tones.lang, tmp_path / "lang"),
    )
    source, written = tones.lang.parent, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for main, *arguments in (
        (chain_align.main, tones.exp, tones.lang, tone_data[0], model),
        (chain_compute_feats.main, tone_data[0], model),
        (chain_prepare_lang.main, source / "lexicon.txt", model),
        (chain_make_graph.main, tones.lang, source / "lm.arpa", tones.exp, lang),
    ):
        assert main([*map(str, arguments)]) == 255
        assert re.search("a folder of another kind|would be lost", caplog.records[-1].getMessage())
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_ivectors_come_from_the_extractor_or_an_archive(tone_data, tmp_path, caplog):
    write_random_extractor(tmp_path / "extractor", feature_dim=40, dim=3)
    system, data = (
        tone_system(tmp_path, FrontEnd(ivectors=IvectorExtractor(tmp_path / "extractor"))),
        tone_data[0],
    )
    with TableWriter(f"ark:{tmp_path}/ivectors.ark", MATRIX) as writer:
        for item in network_inputs(DataDir.read(data), FrontEnd.read(system.exp)):
            writer.write(item.utterance.key, item.ivectors)
    assert decode(system, data, tmp_path / "own") == 0
    shutil.rmtree(system.exp / "ivector")
    assert decode(system, data, tmp_path / "none") == 255 and "pass --ivector-extractor" in caplog.text
    for option in (
        f"--ivector-extractor={tmp_path}/extractor",
        f"--online-ivectors=ark:{tmp_path}/ivectors.ark",
    ):
        assert decode(system, data, tmp_path / "given", option) == 0
        assert (tmp_path / "given/lat.1.gz").read_bytes() == (tmp_path / "own/lat.1.gz").read_bytes()

"""The experiment folder, its lock and its metrics."""

import json
import shutil

import pytest

from chain.errors import ChainError, DataError, FormatError
from chain.experiment.folder import Experiment
from chain.experiment.lock import locked
from chain.experiment.metrics import MetricsLog, ProgressRecord, SkippedRecord, StageRecord, read_metrics
from chain.experiment.record import Record, read_settings
from chain.hmm.flat_tree import monophone_tree
from chain.io.stream import write_object
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from support.audio import write_files


def progress(stage, step, objective=-0.5):
    return ProgressRecord(
        stage, step, 30, 1.0, 2.0, 1e-3, 0.0, 1e4, objective, -1.0, None, None, 0, 0, {"a": 0.1}
    )


def test_a_kaldi_folder_opens(golden):
    experiment = Experiment.open(golden / "lattice", ["model", "tree", "den_fst", "ivector"])
    assert (experiment.tree.num_pdfs, experiment.frame_subsampling_factor) == (176, 3)


@pytest.mark.parametrize("named", ["", "am/final.mdl"])
def test_a_vosk_folder_opens(tiny_experiment, tmp_path, named):
    write_files(
        tmp_path,
        {"conf/model.conf": ["--beam=10", "--frame-subsampling-factor=2"], "am/x": [], "graph/x": []},
    )
    for name in ("am/final.mdl", "am/tree", "graph/phones.txt"):
        shutil.copy(tiny_experiment / name.partition("/")[2], tmp_path / name)
    shutil.copy(tiny_experiment / "conf/mfcc.conf", tmp_path / "conf")
    experiment = Experiment.open(tmp_path / named, ["model", "tree", "phones", "features"])
    assert experiment.frame_subsampling_factor == 2
    assert experiment.front_end.mfcc.sample_frequency == 8000
    assert experiment.tree.num_pdfs == experiment.model.nnet.dim("output")


def test_one_message_lists_all_that_is_missing(golden):
    with pytest.raises(DataError, match=r"lacks tree \(.*phones.txt \(.*mfcc.conf \(.*ivector \(.*extractor"):
        Experiment.open(
            golden / "arch/tdnnf_ivector/model.mdl", ["model", "tree", "phones", "features", "ivector"]
        )


def test_a_tree_of_another_model_is_refused(tiny_experiment, tmp_path):
    shutil.copy(tiny_experiment / "final.mdl", tmp_path)
    write_object(tmp_path / "tree", monophone_tree([(1,), (2,)]).write)
    with pytest.raises(DataError, match=r"tree: has \d+ pdfs, but .*final.mdl has \d+"):
        _ = Experiment.open(tmp_path).tree


@pytest.mark.parametrize(
    "entries, message", [(["am a m"], r"is phone \d+, but \d+"), (["zoo z"], "no phone z")]
)
def test_other_phone_ids_are_refused(tiny_corpus, tiny_experiment, tmp_path, entries, message):
    prepare_lang(write_files(tmp_path, {"lexicon": entries}) / "lexicon", tmp_path / "lang")
    Experiment.open(tiny_experiment).check_phones(Lang.read(tiny_corpus.lang))
    with pytest.raises(DataError, match=f"{message}.*--phone-symbol-table"):
        Experiment.open(tiny_experiment).check_phones(Lang.read(tmp_path / "lang"))


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"format_version": 99}', "has format 99"),
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 1}', "damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(tmp_path, text, message):
    Record({"--srand": "0"}).write(tmp_path)
    assert read_settings(tmp_path) == {"--srand": "0"}
    (tmp_path / "experiment.json").write_text(text)
    with pytest.raises(FormatError, match=message):
        Experiment.open(tmp_path, needs=())


def test_the_lock_names_its_holder_and_is_released(tmp_path):
    for _ in range(2):
        with locked(tmp_path), pytest.raises(ChainError, match=r"in use by process \d+ on"), locked(tmp_path):
            pass


def test_metrics_come_back_and_are_strict_json(tmp_path):
    log, records = (
        MetricsLog(tmp_path),
        [StageRecord("tree", 1.5, {"leaves": 9}), SkippedRecord("data", "x", 1, 9, "chunks")],
    )
    for record in [*records, progress("training", 10, float("nan"))]:
        log.write(record)
    assert read_metrics(tmp_path) == [*records, progress("training", 10, None)]
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["kind"] == "progress"


def test_a_resumed_run_forgets_what_it_will_repeat(tmp_path):
    records = [progress("flat start", 30), progress("training", 10), progress("training", 20)]
    for record in records:
        MetricsLog(tmp_path).write(record)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "prog')
    assert read_metrics(tmp_path) == records
    MetricsLog(tmp_path).rewind("training", 15)
    assert read_metrics(tmp_path) == records[:2]


def test_phones_that_cannot_be_checked_are_refused(tiny_corpus, tiny_experiment, tmp_path):
    shutil.copy(tiny_experiment / "final.mdl", tmp_path)
    lang = Lang.read(shutil.copytree(tiny_corpus.lang, tmp_path / "lang"))
    with pytest.raises(DataError, match=r"lacks phones.txt"):
        Experiment.open(tmp_path).check_phones(lang)
    write_files(
        lang.directory, {"transitions_checksum": [Experiment.open(tmp_path).transition_model.checksum]}
    )
    Experiment.open(tmp_path).check_phones(lang)
    fewer = prepare_lang(write_files(tmp_path, {"lexicon": ["am a m"]}) / "lexicon", tmp_path / "fewer")
    fewer.phones.write(tmp_path / "phones.txt")
    with pytest.raises(DataError, match=r"phones.txt: is of another model"):
        Experiment.open(tmp_path).check_phones(fewer)

"""The programs' behaviour on a synthetic task: what they learn, log and refuse."""

import re
import resource
import shlex

import numpy as np
import pytest

from chain.io.fst import Fst, write_fst
from chain.io.holders import MATRIX
from chain.io.table import TableWriter, read_table
from chain.nnet.model import read_nnet, write_model
from support.kaldi_programs import (
    NUM_PDFS,
    XCONFIG,
    call,
    device_options,
    overall,
    toy_example,
    toy_network,
    write_minibatches,
    write_task,
)
from support.networks import parameter_vector

CPU = "--use-gpu=no"


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path)


@pytest.fixture
def train(task, tmp_path, capsys):
    def run_job(
        *options, nnet=task.nnet, den_fst=task.den_fst, egs=f"ark:{task.egs}", out=tmp_path / "1.raw"
    ):
        status = call("train", CPU, *options, nnet, den_fst, egs, out)
        return status, capsys.readouterr().err

    return run_job


def test_training_learns_and_repeats(train, task, tmp_path, capsys, device):
    options = [*device_options(device), "--xent-regularize=0.1"]
    assert train(*options)[0] == train(*options, out=tmp_path / "again.raw")[0] == 0
    assert (tmp_path / "1.raw").read_bytes() == (tmp_path / "again.raw").read_bytes()
    objectives = []
    for nnet in (task.nnet, tmp_path / "1.raw"):
        assert call("compute-prob", *options, nnet, task.den_fst, f"ark:{task.egs}") == 0
        objectives.append(overall(capsys.readouterr().err)["output"][0])
    assert objectives[0] == pytest.approx(-np.log(NUM_PDFS), abs=1e-4)  # all outputs start at 0
    assert -0.2 < objectives[1] < 0


def test_what_kaldis_scripts_pass_and_parse(train, task, tmp_path, capsys):
    status, log = train(
        *(
            "--apply-deriv-weights=False",
            "--l2-regularize=5e-05",
            "--xent-regularize=0.1",
            "--print-interval=5",
        ),
        *(f"--read-cache={tmp_path}/none", f"--write-cache={tmp_path}/cache", "--max-param-change=0.1"),
        *("--optimization.memory-compression-level=2", "--cuda-use-tf32-compute=true", "--binary=false"),
        nnet=f"cat {shlex.quote(str(task.nnet))} |",
        egs=f"ark,bg:cat {shlex.quote(str(task.egs))} |",
    )
    assert status == 0 and (tmp_path / "1.raw").read_text().startswith("<Nnet3>")
    assert re.search(
        r"LOG .* Overall average objective function for 'output' is [0-9e.+= -]+ over 288 frames", log
    )
    assert re.findall(r"function for 'output' for minibatches (\S+) is .* over 120 frames", log) == [
        "0-4",
        "5-9",
    ]
    assert "The global max-change was enforced 100 % of the time." in log
    assert call("compute-prob", tmp_path / "1.raw", task.den_fst, f"ark:{task.egs}") == 0
    origin = r"LOG .nnet3.*compute-prob.*:PrintTotalStats..:nnet.*diagnostics.cc:\d+. "
    assert re.search(
        origin + r"Overall log-probability for 'output' is \S+ per frame", capsys.readouterr().err
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def with_nan(task):
    rng = np.random.default_rng(0)
    examples = [toy_example(rng) for _ in range(3)]
    examples[2].inputs[0].features[4, 1] = np.nan
    write_minibatches(task.egs, [examples])


def with_nan_parameter(task):
    nnet = toy_network()
    nnet.components["output.affine"].bias_params[0] = np.nan
    write_model(task.nnet, nnet)


def without_paths(task, count):
    rng = np.random.default_rng(0)
    write_minibatches(task.egs, [[toy_example(rng, 3 if n < count else 6) for n in range(8)]])


FAULTS = {
    "cut-off examples": (lambda task: cut(task.egs), r"train.cegs.*merged-11.*ends early"),
    "cut-off model": (lambda task: cut(task.nnet), r"0.raw: component output-xent.log-softmax.*ends early"),
    "cut-off graph": (lambda task: cut(task.den_fst), r"den.fst.*ends early"),
    "more pdfs": (lambda task: write_model(task.nnet, toy_network(pdfs=5)), r"4 pdfs.*den.fst.* 5"),
    "fewer pdfs": (lambda task: write_model(task.nnet, toy_network(pdfs=3)), r"den.fst.* 4 pdfs.* 3"),
    "feature size": (lambda task: write_model(task.nnet, toy_network(dim=7)), r"merged-0.*(4.*7|7.*4)"),
    "context": (
        lambda task: write_model(task.nnet, toy_network(xconfig=XCONFIG.replace("-1,0", "-3,0"))),
        r"merged-0.*-3",
    ),
    "no xent": (
        lambda task: write_model(task.nnet, toy_network(xconfig=XCONFIG.replace("output-xent", "other"))),
        "no output named output-xent",
    ),
    "NaN feature": (with_nan, r"merged-0.*sequence 2.*NaN"),
    "NaN parameter": (with_nan_parameter, "48 of 48 sequences were dropped"),
    "many without a path": (lambda task: without_paths(task, 4), "4 of 8 sequences were dropped"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_writes_no_model(train, task, tmp_path, fault):
    damage, message = FAULTS[fault]
    damage(task)
    before = set(tmp_path.iterdir())
    status, log = train("--xent-regularize=0.1")
    assert status == 255 and re.search(f"^ERROR .*{message}", log, re.MULTILINE), log
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("program", ["compute-prob", "combine"])
@pytest.mark.parametrize("fault", list(FAULTS)[:7])
def test_a_fault_stops_diagnostics_and_combination_too(task, tmp_path, capsys, program, fault):
    damage, message = FAULTS[fault]
    damage(task)
    before, egs = set(tmp_path.iterdir()), f"ark:{task.egs}"
    if program == "combine":
        status = call(program, CPU, task.den_fst, task.nnet, egs, tmp_path / "final.raw")
    else:
        status = call(program, task.nnet, task.den_fst, egs)
    log = capsys.readouterr().err
    assert status == 255 and re.search(f"^ERROR .*{message}", log, re.MULTILINE), log
    assert "Overall" not in log and set(tmp_path.iterdir()) == before


def test_one_sequence_without_a_path_is_counted(train, task):
    without_paths(task, 1)
    status, log = train()
    assert status == 0 and "1 of 8 sequences were dropped" in log and overall(log)["output"][-1] == 42


def test_no_examples(train, task, tmp_path):
    task.egs.write_bytes(b"")
    status, log = train()
    assert status == 1 and "no examples" in log and not (tmp_path / "1.raw").exists()


def test_an_early_stage_of_the_pipe_fails(train, task, tmp_path):
    status, log = train(egs=f"ark,bg:(cat {shlex.quote(str(task.egs))}; exit 3) | cat |")
    assert status == 255 and re.search("^ERROR .* 3", log, re.MULTILINE) and not (tmp_path / "1.raw").exists()


def test_unwritable_outputs(train, tmp_path):
    status, log = train(out=tmp_path / "missing" / "1.raw")
    assert status == 255 and "missing" in log and "Training on" not in log
    status, log = train(out="/dev/full")
    assert status == 255 and "No space left" in log
    assert train(out="| cat > /dev/full")[0] == 255


def test_a_write_that_fails_halfway_leaves_the_earlier_model(train, tmp_path):
    assert train()[0] == 0
    before, limits = (
        {path: path.read_bytes() for path in tmp_path.iterdir()},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[tmp_path / "1.raw"]) // 2, limits[1]))
    try:
        status, log = train("--momentum=0.5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 255 and re.search("^ERROR .*1.raw: cannot write", log, re.MULTILINE)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "option", ["--optimization.min-deriv-time=-8", "--lwf-scale=0.5", "--store-component-stats=false"]
)
def test_an_option_that_cannot_be_honoured_is_named(train, option):
    status, log = train(option)
    assert status == 255 and re.search(f"^ERROR .*{option.partition('=')[0]}", log, re.MULTILINE)


def test_a_wrong_graph_is_refused(train, task):
    write_fst(task.den_fst, Fst.from_arcs([0, 0], [0, 0], [1, 2], [1, 2], [3.0, 3.0], [0.0]))
    status, log = train()
    assert status == 255 and "den.fst has no path for 16 of the first 16 examples" in log


def test_combination_takes_the_best_mean(train, task, tmp_path, capsys):
    train()
    names = [tmp_path / f"{name}.raw" for name in "abc"]
    for name, shift in zip(names, (3, -3, 20), strict=True):
        nnet = read_nnet(tmp_path / "1.raw")
        nnet.components["output.affine"].bias_params[0] += shift
        write_model(name, nnet)
    assert call("combine", CPU, task.den_fst, *names, f"ark:{task.egs}", tmp_path / "final.raw") == 0
    assert "Combining 2 nnets, objective function changed from" in capsys.readouterr().err
    final = read_nnet(tmp_path / "final.raw")
    np.testing.assert_allclose(
        parameter_vector(final), parameter_vector(read_nnet(tmp_path / "1.raw")), atol=1e-6
    )
    assert final.components["tdnn1.batchnorm"].count == 288


def test_combination_refuses_different_networks(task, tmp_path, capsys):
    write_model(tmp_path / "other.raw", toy_network(pdfs=5))
    nnets = task.nnet, tmp_path / "other.raw"
    assert call("combine", CPU, task.den_fst, *nnets, f"ark:{task.egs}", tmp_path / "final.raw") == 255
    assert "other.raw: the networks differ" in capsys.readouterr().err
    assert call("combine", CPU, task.den_fst, task.nnet, f"ark:{task.egs}") == 1


def test_posteriors_find_the_pdfs(train, task, tmp_path, capsys):
    train()
    pdfs = np.array([0, 3, 3, 1, 2])
    with TableWriter(f"ark:{tmp_path}/feats", MATRIX) as writer:
        writer.write("empty", np.zeros((0, 0)))
        writer.write("speech", np.eye(NUM_PDFS)[pdfs.repeat(3)][1:])
    arguments = tmp_path / "1.raw", task.den_fst, f"ark:{tmp_path}/feats", f"ark:{tmp_path}/post"
    assert call("compute-post", CPU, "--frame-subsampling-factor=3", *arguments) == 0
    assert "Done 1 utterances, failed for 1" in capsys.readouterr().err
    posteriors = dict(read_table(f"ark:{tmp_path}/post", MATRIX))["speech"]
    np.testing.assert_allclose(posteriors.sum(axis=1), 1, atol=1e-5)
    assert posteriors.argmax(axis=1).tolist() == pdfs.tolist()


def test_lda_needs_alignments(task, tmp_path, capsys):
    write_minibatches(task.egs, [[toy_example(np.random.default_rng(0))]])
    assert call("acc-lda-stats", task.nnet, f"ark:{task.egs}", tmp_path / "stats") == 255
    assert "merged-0 has no usable alignment" in capsys.readouterr().err

"""The training programs against Kaldi's golden files and live Kaldi, in float32."""

import re

import numpy as np
import pytest

from chain.egs.denominator import check_denominator
from chain.egs.example import read_chain_examples
from chain.egs.minibatch import to_minibatch
from chain.errors import DataError
from chain.io.holders import MATRIX
from chain.io.stream import read_object, write_object
from chain.io.table import read_table
from chain.nnet.components.dropout import (
    DropoutComponent,
    GeneralDropoutComponent,
    SpecAugmentTimeMaskComponent,
)
from chain.nnet.components.nonlinear import BatchNormComponent, RectifiedLinearComponent
from chain.nnet.config import nnet_from_config
from chain.nnet.model import read_nnet, write_model
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.objective.den_graph import DenominatorGraph
from chain.trainer.lda import estimate_lda
from support.kaldi_programs import call, device_options, overall
from support.networks import EVERY_COMPONENT, every_component, parameter_vector

OBJECTIVE = ["--l2-regularize=0.00005", "--leaky-hmm-coefficient=0.1", "--xent-regularize=0.1"]
WITH_IVECTORS = "lattice/den.fst", "arch/merged_ivector.cegs"
SYSTEMS = {
    "lattice": ("lattice/final.mdl", "lattice/den.fst", "lattice/merged.cegs"),
    "e2e": ("e2e/final.mdl", "e2e/den.fst", "e2e/merged.cegs"),
    "arch/tdnnf_ivector": ("arch/tdnnf_ivector/model.mdl", *WITH_IVECTORS),
    "arch/cnn_tdnnf": ("arch/cnn_tdnnf/model.mdl", *WITH_IVECTORS),
}
FOR_GOLDEN_EXAMPLES = (
    EVERY_COMPONENT.replace("input dim=12", "input dim=40")
    .replace("ivector dim=4", "ivector dim=10")
    .replace("input-dim=28", "input-dim=90 param-stddev=0.02")
    .replace("output-dim=10", "output-dim=12")
    .replace("dim=10 block-dim=5 add-log-stddev=true", "dim=12 block-dim=6 target-rms=0.5")
    .replace("dim=7", "dim=176")
)
# A frame of 5 x 4 x 2 in which y = 1 repeats y = 0 and y = 3 repeats y = 2, so most maxima are tied.
TIED_POOLING = """\
input-node name=input dim=40
component name=first type=AffineComponent input-dim=40 output-dim=20 param-stddev=0.01
component-node name=first component=first input=input
component name=pairs type=PermuteComponent column-map={column_map}
component-node name=pairs component=pairs input=Append(first, first)
component name=pool type=MaxpoolingComponent input-x-dim=5 input-y-dim=4 input-z-dim=2 pool-x-size=3 \
pool-y-size=2 pool-z-size=1 pool-x-step=2 pool-y-step=1 pool-z-step=1
component-node name=pool component=pool input=pairs
component name=last type=AffineComponent input-dim=12 output-dim=176
component-node name=last component=last input=pool
output-node name=output input=last
""".format(column_map=",".join(map(str, np.arange(40).reshape(2, 10, 2).transpose(1, 0, 2).ravel())))


@pytest.fixture(autouse=True)
def in_golden(golden, monkeypatch):
    monkeypatch.chdir(golden)


def assert_same_objectives(log, expected_log):
    actual, expected = overall(log), overall(expected_log)
    assert actual.keys() == expected.keys()
    for name, numbers in expected.items():
        np.testing.assert_allclose(actual[name], numbers, rtol=1e-4, atol=1e-5)


def assert_same_batchnorm(actual, expected):
    for name, wanted in expected.components.items():
        if isinstance(wanted, BatchNormComponent):
            found = actual.components[name]
            assert found.count == pytest.approx(wanted.count, rel=1e-5), name
            np.testing.assert_allclose(
                found.stats_mean, wanted.stats_mean, rtol=1e-4, atol=1e-4, err_msg=name
            )
            np.testing.assert_allclose(found.stats_var, wanted.stats_var, rtol=1e-4, atol=1e-4, err_msg=name)


def without_randomness(nnet):
    """Kaldi draws masks, self-repair and semi-orthogonal updates from a generator that we do not share."""
    for component in nnet.updatable_components().values():
        component.orthonormal_constraint = 0.0
    for component in nnet.components.values():
        if isinstance(component, RectifiedLinearComponent):
            component.self_repair_scale = 0.0
        elif isinstance(component, GeneralDropoutComponent):
            component.dropout_proportion = component.specaugment_max_proportion = 0.0
        elif isinstance(component, DropoutComponent):
            component.dropout_proportion = 0.0
        elif isinstance(component, SpecAugmentTimeMaskComponent):
            component.zeroed_proportion = 0.0
    return nnet


@pytest.mark.parametrize("system", SYSTEMS)
def test_compute_prob(golden, capsys, device, system):
    nnet, den_fst, egs = SYSTEMS[system]
    assert call("compute-prob", *OBJECTIVE, *device_options(device), nnet, den_fst, f"ark:{egs}") == 0
    assert_same_objectives(capsys.readouterr().err, (golden / system / "prob_merged.txt").read_text())


@pytest.mark.parametrize(
    "expected, nnet, egs, test_mode",
    [
        ("lattice/prob_merged_trainmode.txt", "lattice/final.mdl", "lattice/merged.cegs", False),
        ("lattice/prob_merged_0.txt", "lattice/0.raw", "lattice/merged.cegs", False),
        ("lattice/prob_merged_0.txt", "lattice/0.raw", "lattice/merged.cegs", True),
        ("lattice/prob_unconstrained.txt", "lattice/final.mdl", "lattice/merged_unconstrained.cegs", True),
        ("lattice/prob_cegs.txt", "lattice/final.mdl", "lattice/cegs.ark", True),
        ("e2e/prob_cegs.txt", "e2e/final.mdl", "e2e/cegs.ark", True),
    ],
)
def test_compute_prob_variants(golden, capsys, expected, nnet, egs, test_mode):
    den_fst = (golden / nnet).with_name("den.fst")
    assert (
        call("compute-prob", *OBJECTIVE, f"--batchnorm-test-mode={test_mode}", nnet, den_fst, f"ark:{egs}")
        == 0
    )
    assert_same_objectives(capsys.readouterr().err, (golden / expected).read_text())


def test_every_component_in_test_mode_matches_live_kaldi(kaldi, tmp_path, capsys, device):
    write_model(tmp_path / "0.raw", every_component(config=FOR_GOLDEN_EXAMPLES))
    den_fst, egs = WITH_IVECTORS
    arguments = [*OBJECTIVE, f"{tmp_path}/0.raw", den_fst, f"ark:{egs}"]
    assert call("compute-prob", *device_options(device), *arguments) == 0
    assert_same_objectives(
        capsys.readouterr().err, kaldi(f"nnet3-chain-compute-prob {' '.join(arguments)}").stderr
    )


@pytest.mark.parametrize("system", ["lattice", "e2e"])
def test_golden_step(golden, tmp_path, capsys, device, system):
    name, den_fst, egs = SYSTEMS[system]
    nnet = read_nnet(name)
    nnet.set_learning_rate(0.001)
    write_model(tmp_path / "0.raw", nnet)
    options = ["--apply-deriv-weights=false", "--orthonormal-period=0", "--self-repair=false"]
    arguments = [tmp_path / "0.raw", den_fst, f"ark:{egs}", tmp_path / "1.raw"]
    assert call("train", *OBJECTIVE, *device_options(device), *options, *arguments) == 0
    assert_same_objectives(
        capsys.readouterr().err, (golden / system / "prob_merged_trainmode.txt").read_text()
    )
    ours, theirs = read_nnet(tmp_path / "1.raw"), read_nnet(f"{system}/step.raw")
    np.testing.assert_allclose(parameter_vector(ours), parameter_vector(theirs), rtol=0, atol=1e-4)
    assert_same_batchnorm(ours, theirs)


@pytest.mark.parametrize(
    "system, steps, options",
    [
        ("lattice", 3, "--momentum=0.5 --l2-regularize-factor=0.5"),
        # Not 0.3: there, a relative change of 3e-7 in the weights moves Kaldi's own result by 7e-4.
        ("lattice", 3, "--backstitch-training-scale=0.25 --max-param-change=0.2"),
        ("e2e", 3, "--zero-component-stats=false --batchnorm-stats-scale=0.5"),
        ("arch/tdnnf_ivector", 2, ""),
        # One step: after two, a relative change of 1e-6 in the weights can move Kaldi's own result by 1e-3.
        ("arch/cnn_tdnnf", 1, ""),
        ("every component", 1, ""),
    ],
)
def test_steps_match_live_kaldi(golden, kaldi, tmp_path, capsys, device, system, steps, options):
    name, den_fst, egs = SYSTEMS.get(system, (None, *WITH_IVECTORS))
    nnet = without_randomness(read_nnet(name) if name else every_component(config=FOR_GOLDEN_EXAMPLES))
    nnet.set_learning_rate(0.001)
    write_model(tmp_path / "0.raw", nnet)
    (tmp_path / "egs").write_bytes(steps * (golden / egs).read_bytes())
    arguments = [*OBJECTIVE, *options.split(), f"{tmp_path}/0.raw", den_fst, f"ark:{tmp_path}/egs"]
    log = kaldi(f"nnet3-chain-train --use-gpu=no {' '.join(arguments)} {tmp_path}/theirs").stderr
    assert call("train", *device_options(device), *arguments, tmp_path / "ours") == 0
    assert_same_objectives(capsys.readouterr().err, log)
    ours, theirs = read_nnet(tmp_path / "ours"), read_nnet(tmp_path / "theirs")
    assert np.abs(parameter_vector(theirs) - parameter_vector(nnet)).max() > 2e-3
    np.testing.assert_allclose(parameter_vector(ours), parameter_vector(theirs), rtol=0, atol=1e-4)
    assert_same_batchnorm(ours, theirs)


def test_pooling_with_tied_maxima_matches_live_kaldi(kaldi, tmp_path, capsys, device):
    """Each tied element gets the whole derivative. Sharing it would halve the step of the first layer."""
    nnet = nnet_from_config(TIED_POOLING, 0)
    nnet.set_learning_rate(0.001)
    write_model(tmp_path / "0.raw", nnet)
    arguments = [*OBJECTIVE[:2], "--max-param-change=0", f"{tmp_path}/0.raw"]
    arguments += ["lattice/den.fst", "ark:lattice/merged.cegs"]
    log = kaldi(f"nnet3-chain-train --use-gpu=no {' '.join(arguments)} {tmp_path}/theirs").stderr
    assert call("train", *device_options(device), *arguments, tmp_path / "ours") == 0
    assert_same_objectives(capsys.readouterr().err, log)
    ours, theirs = read_nnet(tmp_path / "ours"), read_nnet(tmp_path / "theirs")
    step = theirs.components["first"].linear_params - nnet.components["first"].linear_params
    assert np.abs(step).max() > 0.1
    np.testing.assert_allclose(parameter_vector(ours), parameter_vector(theirs), rtol=0, atol=1e-4)


def test_kaldi_computes_our_objective_from_a_model_that_we_trained(kaldi, tmp_path, capsys):
    name, (den_fst, egs) = SYSTEMS["arch/cnn_tdnnf"][0], WITH_IVECTORS
    assert call("train", *OBJECTIVE, "--use-gpu=no", name, den_fst, f"ark:{egs}", tmp_path / "1.raw") == 0
    capsys.readouterr()
    arguments = [*OBJECTIVE, f"{tmp_path}/1.raw", den_fst, f"ark:{egs}"]
    assert call("compute-prob", *arguments) == 0
    log = kaldi(f"nnet3-chain-compute-prob {' '.join(arguments)}").stderr
    assert_same_objectives(capsys.readouterr().err, log)


@pytest.mark.parametrize("options", ["", "--max-objective-evaluations=2 --xent-regularize=0.1"])
def test_combine_matches_live_kaldi(kaldi, tmp_path, capsys, device, options):
    rng, names = np.random.default_rng(0), [f"{tmp_path}/{index}.raw" for index in range(4)]
    for name, noise in zip(names, (0.01, 0.01, 0.01, 0.2), strict=True):
        nnet = read_nnet("lattice/final.mdl")
        for component in nnet.updatable_components().values():
            component.linear_params += rng.normal(0, noise, component.linear_params.shape)
        write_model(name, nnet)
    egs = "ark:cat lattice/merged.cegs lattice/merged_unconstrained.cegs |"
    arguments = [*OBJECTIVE[:2], *options.split(), "lattice/den.fst", *names]
    log = kaldi(f"nnet3-chain-combine --use-gpu=no {' '.join(arguments)} '{egs}' {tmp_path}/theirs").stderr
    assert call("combine", *device_options(device), *arguments, egs, tmp_path / "ours") == 0
    pattern = r"Combining (?:last )?(\d+) \w+, objective function (?:is|changed from \S+ to) (\S+)"
    found, wanted = (np.array(re.findall(pattern, text), float) for text in (capsys.readouterr().err, log))
    assert wanted[-1, 0] == 3
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    ours, theirs = read_nnet(tmp_path / "ours"), read_nnet(tmp_path / "theirs")
    np.testing.assert_allclose(parameter_vector(ours), parameter_vector(theirs), atol=1e-6)
    assert_same_batchnorm(ours, theirs)


@pytest.mark.parametrize(
    "nnet, options",
    [
        ("lattice/final.mdl", "--acoustic-scale=0.5 --transform-mat={folder}/transform"),
        ("arch/cnn_tdnnf/model.mdl", "--ivectors=ark:arch/ivectors.ark"),
        (
            "arch/tdnnf_ivector/model.mdl",
            "--online-ivectors=ark:arch/ivectors_online.ark --online-ivector-period=10",
        ),
    ],
)
def test_compute_post_matches_live_kaldi(kaldi, tmp_path, device, nnet, options):
    write_object(tmp_path / "transform", lambda writer: writer.matrix(np.eye(8).repeat(22, axis=1)))
    kaldi(f"subset-feats --n=3 ark:feats/feats_cmvn.ark ark:{tmp_path}/feats")
    arguments = [*options.format(folder=tmp_path).split(), "--frame-subsampling-factor=3"]
    arguments += [nnet, "lattice/den.fst", f"ark:{tmp_path}/feats"]
    kaldi(f"nnet3-chain-compute-post --use-gpu=no {' '.join(arguments)} ark:{tmp_path}/theirs")
    assert call("compute-post", *device_options(device), *arguments, f"ark:{tmp_path}/ours") == 0
    ours, theirs = (dict(read_table(f"ark:{tmp_path}/{name}", MATRIX)) for name in ("ours", "theirs"))
    assert list(ours) == list(theirs)
    for key, posteriors in theirs.items():
        np.testing.assert_allclose(ours[key], posteriors, atol=1e-4)


def read_lda_stats(kaldi, path):
    """The counts, the sums and the scatter, as Kaldi reads them."""
    kaldi(f"sum-lda-accs --binary=false {path}.txt {path}")
    fields = re.findall(r"\[(.*?)\]", path.with_suffix(".txt").read_text(), re.DOTALL)
    return [np.array(field.split(), float) for field in fields]


@pytest.mark.parametrize("constrained", [True, False])
def test_lda_stats_match_live_kaldi(kaldi, tmp_path, constrained):
    egs = "ark:lattice/cegs.ark" if constrained else f"ark:{tmp_path}/egs"
    if not constrained:
        kaldi(
            "chain-get-supervision --lattice-input=true --frame-subsampling-factor=3 --convert-to-pdfs=false "
            "lattice/tree lattice/0.trans_mdl ark:lattice/phone_lat.ark ark:- | nnet3-chain-get-egs "
            "--left-context=2 --right-context=2 --frame-subsampling-factor=3 --num-frames=90,60 "
            f"--transition-model=lattice/0.trans_mdl lattice/normalization.fst "
            f"ark:feats/feats_cmvn.ark ark:- {egs}"
        )
    kaldi(f"nnet3-chain-acc-lda-stats lattice/init.raw {egs} {tmp_path}/theirs")
    assert call("acc-lda-stats", f"--binary={constrained}", "lattice/init.raw", egs, tmp_path / "ours") == 0
    ours, theirs = (read_lda_stats(kaldi, tmp_path / name) for name in ("ours", "theirs"))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max())


def test_the_lda_transform_is_that_of_kaldis_scripts(kaldi, golden, tmp_path, monkeypatch):
    kaldi(
        f"nnet3-chain-acc-lda-stats lattice/init.raw ark:lattice/cegs.ark {tmp_path}/stats && "
        f"nnet-get-feature-transform {tmp_path}/lda.mat {tmp_path}/stats"
    )
    theirs = read_object(tmp_path / "lda.mat", MATRIX.read).astype(float)
    text = re.sub(r"file=\S+", "file=absent/lda.mat", (golden / "lattice/network.xconfig").read_text())
    nnet = nnet_from_xconfig(text, defer_lda=True)
    monkeypatch.setattr("chain.trainer.lda.randomly_pruned", lambda weights, *_: weights)
    examples = list(read_chain_examples(f"ark:{golden}/lattice/cegs.ark"))
    estimate_lda(nnet, lambda: (to_minibatch(example, key) for key, example in examples))
    ours = np.column_stack([nnet.components["lda"].linear_params, nnet.components["lda"].bias_params])
    wanted = theirs.T @ theirs  # which the signs of rows, and rotations of rows that tie, do not change
    np.testing.assert_allclose(ours.T @ ours, wanted, rtol=1e-3, atol=1e-5)  # Kaldi's statistics are float32
    np.testing.assert_allclose(np.abs(ours[:5]), np.abs(theirs[:5]), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "egs", ["lattice/merged.cegs", "lattice/merged_unconstrained.cegs", "e2e/merged.cegs"]
)
def test_only_the_examples_denominator_passes(golden, egs):
    folder = (golden / egs).parent
    supervisions = [
        to_minibatch(example, key).supervision for key, example in read_chain_examples(f"ark:{egs}")
    ]
    num_pdfs = supervisions[0].label_dim
    graph = DenominatorGraph.read(folder / "den.fst", num_pdfs)
    check_denominator(graph, supervisions)
    graph.fst.arcs["ilabel"] = graph.fst.arcs["ilabel"] % num_pdfs + 1  # as of another tree
    with pytest.raises(DataError, match=r"den\.fst has no path"):
        check_denominator(graph, supervisions)
    for name in ("phone_lm.fst", "normalization.fst"):
        with pytest.raises(DataError, match=f"{name} (has no path|is a normalization FST)"):
            check_denominator(DenominatorGraph.read(folder / name, num_pdfs), supervisions)


def test_lda_pruning_keeps_the_expected_count(kaldi, tmp_path):
    assert (
        call("acc-lda-stats", "--rand-prune=4", "lattice/init.raw", "ark:lattice/cegs.ark", tmp_path / "s")
        == 0
    )
    counts = read_lda_stats(kaldi, tmp_path / "s")[0]
    assert not (counts % 4).any()
    assert counts.sum() == pytest.approx(910, abs=3 * np.sqrt(4 * 910))  # three standard deviations

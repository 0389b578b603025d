"""Outputs, gradients and whole steps against files that Kaldi wrote."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from chain import ChainTrainingOptions, DenominatorGraph, read_chain_examples
from chain.egs.minibatch import to_minibatch
from chain.io.holders import MATRIX, VECTOR
from chain.io.table import read_table
from chain.nnet.forward import Forward
from chain.nnet.inputs import NnetInput
from chain.nnet.model import read_nnet
from chain.trainer.step import StepOptions, Trainer
from support.steps import plain_gradient, trained_vector

CHAIN = ChainTrainingOptions(
    l2_regularize=5e-5, leaky_hmm_coefficient=0.1, xent_regularize=0.1, out_of_range_regularize=0
)
DETERMINISTIC = StepOptions(
    orthonormal_period=0, self_repair=False, apply_deriv_weights=False, precision="fp32"
)
MODELS = ["lattice/final.mdl", "e2e/final.mdl", "arch/tdnnf_ivector/model.mdl", "arch/cnn_tdnnf/model.mdl"]


def system(golden, model):
    """The network, its denominator graph and its minibatch."""
    nnet, folder = read_nnet(golden / model), golden / model.replace("arch", "lattice").split("/")[0]
    examples = golden / "arch/merged_ivector.cegs" if "arch" in model else folder / "merged.cegs"
    ((_, example),) = read_chain_examples(f"ark:{examples}")
    return nnet, DenominatorGraph.read(folder / "den.fst", nnet.dim("output")), to_minibatch(example)


@pytest.mark.parametrize("model", MODELS)
def test_outputs(golden, device, model):
    nnet = read_nnet(golden / model)
    forward, (left, right) = Forward(nnet, device, "fp32"), nnet.context()
    features = dict(read_table(f"ark:{golden}/feats/feats_cmvn.ark", MATRIX))
    ivectors = dict(read_table(f"ark:{golden}/arch/ivectors.ark", VECTOR))
    for key, expected in read_table(f"ark:{(golden / model).parent}/output.ark", MATRIX):
        times = np.arange(-left, len(features[key]) + right)
        inputs = {
            "input": NnetInput(times, features[key].take(times, axis=0, mode="clip")[:, None]),
            "ivector": NnetInput(np.array([0]), ivectors[key][None, None]),
        }
        assert_allclose(forward(inputs, 3 * np.arange(len(expected)))[:, 0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "log", "test_mode"),
    [(model, "prob_merged.txt", True) for model in MODELS]
    + [(model, "prob_merged_trainmode.txt", False) for model in MODELS[:2]],
)
def test_objectives(golden, device, model, log, test_mode):
    nnet, graph, minibatch = system(golden, model)
    trainer = Trainer(nnet, graph, CHAIN, DETERMINISTIC, device)
    trainer.evaluate(trainer.prepare(minibatch), test_mode)
    totals, text = trainer.take_totals(), (golden / model).with_name(log).read_text()
    expected = [
        *re.search(r"'output' is (\S+) \+ (\S+)", text).groups(),
        re.search(r"xent' is (\S+)", text)[1],
    ]
    actual = np.array([totals.objf, totals.l2_term, totals.xent_objf]) / totals.weight
    assert_allclose(actual, np.array(expected, float), rtol=1e-4)


def test_gradient(golden, device):
    nnet, graph, minibatch = system(golden, "lattice/final.mdl")
    actual = plain_gradient(nnet, graph, CHAIN, minibatch, device)
    expected = trained_vector(read_nnet(golden / "lattice/grad.raw"))
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("model", MODELS[:2])
def test_step(golden, device, model):
    nnet, graph, minibatch = system(golden, model)
    trainer = Trainer(nnet, graph, CHAIN, DETERMINISTIC, device)
    trainer.step(trainer.prepare(minibatch), 0.001)
    actual, expected = trainer.nnet(), read_nnet((golden / model).with_name("step.raw"))
    assert_allclose(trained_vector(actual), trained_vector(expected), rtol=0, atol=1e-4)
    for name in ("tdnn1.batchnorm", "tdnnf3.batchnorm", "prefinal-xent.batchnorm2"):
        ours, theirs = actual.components[name], expected.components[name]
        assert ours.count == pytest.approx(theirs.count)
        assert_allclose(
            [ours.stats_mean, ours.stats_var], [theirs.stats_mean, theirs.stats_var], rtol=1e-3, atol=1e-4
        )

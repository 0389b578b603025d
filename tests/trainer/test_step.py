from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainError, ChainTrainingOptions
from chain.nnet.forward import Forward
from chain.nnet.inputs import NnetInput
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.trainer.step import StepOptions, Trainer
from cudamatrix.device import CPU
from support.steps import free_graph, random_minibatch, trained_vector

CHAIN = ChainTrainingOptions(leaky_hmm_coefficient=0.1, xent_regularize=0.1, l2_regularize=5e-5)
XCONFIG = """
input dim=8 name=input
relu-batchnorm-layer name=first input=Append(-1,0,1) dim=24 l2-regularize=0.01
tdnnf-layer name=middle dim=24 bottleneck-dim=8 time-stride=3 dropout-proportion=0.0 l2-regularize=0.01
output-layer name=output include-log-softmax=false dim=5
output-layer name=output-xent input=middle dim=5 learning-rate-factor=5
"""


@pytest.fixture
def nnet():
    return nnet_from_xconfig(XCONFIG, 0)


def make_trainer(nnet, device, **opts):
    trainer = Trainer(nnet, free_graph(5), CHAIN, StepOptions(**opts), device)
    trainer.set_dropout(0.1)
    return trainer


def train(trainer, nnet, steps):
    for step in steps:
        minibatch = random_minibatch(nnet, np.random.default_rng(step), frames=4 + 2 * (step % 2))
        trainer.step(trainer.prepare(minibatch), 0.004)
    return trainer.take_totals()


def assert_same_state(actual, expected, ignoring=()):
    for name in expected.keys() - set(ignoring):
        assert_array_equal(actual[name], expected[name], name)


def test_training_raises_both_objectives(nnet, device):
    trainer = make_trainer(nnet, device)
    first, _, last = (train(trainer, nnet, steps) for steps in (range(2), range(2, 20), range(20, 24)))
    assert last.objf / last.weight > first.objf / first.weight + 0.3
    assert last.xent_objf / last.weight > first.xent_objf / first.weight + 0.3
    assert (last.steps, last.weight, last.skipped_steps) == (4, 8 * 20, 0)


@pytest.mark.parametrize("opts", [{"momentum": 0.5}, {"backstitch_training_scale": 0.3}])
def test_a_restored_trainer_continues_bit_for_bit(nnet, device, opts):
    straight, resumed = make_trainer(nnet, device, **opts), make_trainer(nnet, device, **opts)
    train(straight, nnet, range(3))
    resumed.restore(straight.state())
    straight.evaluate(straight.prepare(random_minibatch(nnet, np.random.default_rng(9))), test_mode=False)
    straight.take_totals()
    assert train(straight, nnet, range(3, 6)) == train(resumed, nnet, range(3, 6))
    assert_same_state(resumed.state(), straight.state())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("opts", [{}, {"momentum": 0.5}])
def test_a_step_that_is_not_finite_changes_nothing(nnet, device, opts):
    trainer = make_trainer(nnet, device, orthonormal_period=0, **opts)
    train(trainer, nnet, range(2))
    before, poisoned = trainer.state(), trainer.prepare(random_minibatch(nnet, np.random.default_rng(9)))
    poisoned.inputs["input"][5, 2] = np.nan
    trainer.step(poisoned, 0.004)
    after = trainer.state()
    assert trainer.take_totals().skipped_steps == 1
    assert_array_equal(after["weights"], before["weights"])
    assert_array_equal(after["statistics"], before["statistics"])
    assert all(np.isfinite(array).all() for array in after.values())
    assert train(trainer, nnet, range(2, 4)).skipped_steps == 0


def test_layers_with_a_factor_of_zero_stay_as_they_are(nnet, device):
    frozen = ["first.affine", "middle.linear"]
    for name in frozen:
        nnet.components[name].learning_rate_factor = 0
    trainer = make_trainer(nnet, device)
    train(trainer, nnet, range(5))
    for name, component in trainer.nnet().updatable_components().items():
        assert np.array_equal(component.linear_params, nnet.components[name].linear_params) == (
            name in frozen
        )


def test_self_repair_pushes_dead_and_saturated_units(nnet, device):
    first, nnet.components["middle.relu"].self_repair_scale = nnet.components["first.affine"], 0
    first.bias_params[:3], first.use_natural_gradient = [-100, 100, 0], False
    minibatch, biases = random_minibatch(nnet, np.random.default_rng(0)), []
    for self_repair in (True, False):
        trainer = make_trainer(
            nnet,
            device,
            self_repair=self_repair,
            precision="fp32",
            l2_regularize_factor=0,
            max_param_change=0,
        )
        trainer.step(trainer.prepare(minibatch), 100)
        biases.append(trainer.nnet().components["first.affine"].bias_params[:3])
    rows = 8 * 8  # the six output frames read it from t = -3 to 18
    assert_allclose(biases[0] - biases[1], 100 * 1e-5 * rows * np.array([1, -1, 0]), atol=1e-4)


def test_recomputed_statistics_normalise_their_data(nnet, device):
    trainer, rng = make_trainer(nnet, device, precision="fp32"), np.random.default_rng(0)
    minibatch = random_minibatch(nnet, rng)
    train(trainer, nnet, range(2))
    weights = trained_vector(trainer.nnet())
    trainer.recompute_statistics([trainer.prepare(minibatch)] * 2)
    result, times = trainer.nnet(), 3 * np.arange(6)
    values = Forward(result, device, "fp32", "middle.batchnorm")(minibatch.inputs, times)
    assert_allclose(values.mean(axis=(0, 1)), 0, atol=1e-4)
    assert result.components["middle.batchnorm"].count == 2 * 6 * 8
    assert_array_equal(trained_vector(result), weights)


def test_running_out_of_memory_leaves_the_trainer_usable(nnet, device, monkeypatch):
    trainer, untouched = make_trainer(nnet, device), make_trainer(nnet, device)
    prepared = trainer.prepare(random_minibatch(nnet, np.random.default_rng(9), frames=9))
    with monkeypatch.context() as patch:
        patch.setattr("chain.nnet.buffers.Arena.CHUNK_BYTES", 1 << 50)
        with pytest.raises(device.out_of_memory):
            trainer.step(prepared, 0.004)
    assert train(trainer, nnet, range(2)) == train(untouched, nnet, range(2))
    assert_same_state(trainer.state(), untouched.state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: NnetInput(x.times, x.values[:, :, :5]), "dimension 5, but the model expects 8"),
        (lambda x: NnetInput(x.times[10:], x.values[10:]), "frames -2 to 29, but the model needs -4 to 19"),
        (
            lambda x: NnetInput(x.times, np.where(np.arange(8)[:, None] == 3, np.inf, x.values)),
            "utt3: .* infinity",
        ),
    ],
)
def test_inputs_that_do_not_fit_are_refused(nnet, change, message):
    minibatch = random_minibatch(nnet, np.random.default_rng(0))
    with pytest.raises(ChainError, match=message):
        make_trainer(nnet, CPU).prepare(
            replace(minibatch, inputs={"input": change(minibatch.inputs["input"])})
        )


@pytest.mark.parametrize(
    ("xconfig", "opts", "message"),
    [
        (XCONFIG.replace("dim=5", "dim=6"), {}, "6 pdfs, but the denominator graph has 5"),
        (XCONFIG.rpartition("output-layer")[0], {}, "no output named output-xent"),
        (
            XCONFIG.replace("learning-rate-factor=5", "include-log-softmax=false"),
            {},
            "does not end in a log-softmax",
        ),
        (XCONFIG, {"precision": "bf16"}, "needs an Ampere or newer GPU"),
        (XCONFIG, {"momentum": 0.5, "backstitch_training_scale": 0.3}, "exclude each other"),
    ],
)
def test_settings_that_do_not_fit_are_refused(xconfig, opts, message):
    with pytest.raises(ChainError, match=message):
        make_trainer(nnet_from_xconfig(xconfig, 0), CPU, **opts)

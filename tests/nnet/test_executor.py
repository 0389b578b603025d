"""Compiled plans against a float64 forward pass, and their gradients against its finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from chain.errors import DataError
from chain.nnet.backprop import compile_backward
from chain.nnet.compiler import Mode, compile_forward
from chain.nnet.components.nonlinear import BatchNormComponent, RectifiedLinearComponent
from chain.nnet.config import nnet_from_config
from chain.nnet.controls import Rule
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.forward import Forward
from chain.nnet.inputs import NnetInput
from chain.nnet.ops.activation import Activation
from chain.nnet.ops.combine import Combine
from chain.nnet.ops.masks import proportion_of
from chain.nnet.updater import Updater
from chain.nnet.xconfig.network import nnet_from_xconfig
from cudamatrix.device import CPU
from cudamatrix.matrix import CuMatrix
from support.networks import EVERY_COMPONENT
from support.reference_nnet import reference_forward

TRAINING = Mode(batch_statistics=True, masks=True, training=True)
RUNNABLE = (
    EVERY_COMPONENT.replace("add-log-stddev=true", "")
    .replace("input=renorm", "input=Append(renorm, extra)")
    .replace("backprop-scale=0.5", "")
    .replace("input=runs", "input=Sum(runs, scale)")  # masked zeros would tie in the pooling
) + "dim-range-node name=extra input-node=batchnorm dim-offset=3 dim=2\n"
FORKED = """
input-node name=input dim=8
component name=a type=NaturalGradientAffineComponent input-dim=8 output-dim=16
component-node name=a component=a input=input
component name=relu type=RectifiedLinearComponent dim=16
component-node name=relu component=relu input=a
component name=b type=NaturalGradientAffineComponent input-dim=16 output-dim=8
component-node name=b component=b input=relu
component name=c type=NaturalGradientAffineComponent input-dim=16 output-dim=8
component-node name=c component=c input=relu
output-node name=output input=Sum(b, Scale(-2, c))
"""
AWKWARD_TIMES = """
input-node name=input dim=5
component name=a type=NaturalGradientAffineComponent input-dim=5 output-dim=9
component-node name=a component=a input=input
component name=norm type=BatchNormComponent dim=9
component-node name=norm component=norm input=a
component name=b type=TdnnComponent input-dim=9 output-dim=4 time-offsets=-1,0,4 use-bias=false
component-node name=b component=b input=norm
output-node name=output input=Append(b, Round(norm, 6), ReplaceIndex(a, t, 0))
"""


def tdnnf(dim, bottleneck, strides, dropout=0.0, bypass=0.75):
    layers = [
        f"tdnnf-layer name=f{i} dim={dim} bottleneck-dim={bottleneck} time-stride={stride} "
        f"bypass-scale={bypass} dropout-proportion={dropout}"
        for i, stride in enumerate(strides)
    ]
    head = ["input dim=6 name=input", f"relu-batchnorm-layer name=first input=Append(-1,0,1) dim={dim}"]
    tail = "output-layer name=output include-log-softmax=false dim=11 param-stddev=0.3"
    return nnet_from_xconfig("\n".join([*head, *layers, tail]), 0)


def random_inputs(nnet, times, sequences, rng):
    required = nnet.required_times({"output": times})
    return {
        name: NnetInput(required[name], rng.normal(size=(len(required[name]), sequences, dim)).astype("f4"))
        for name, dim in nnet.input_dims().items()
    }


def both_passes(nnet, device, inputs, times, deriv, precision="fp32"):
    """The output, the gradient of sum(output * deriv) by component, and the masks that were drawn.

    In bf16, the masks include each ReLU's active units.
    """
    network = DeviceNnet(nnet, device, precision, training=True)
    updater = Updater(network, max_change=0, has_momentum=False, batchnorm_decay=1)
    proportions = [proportion_of(mask) for mask in network.masks.values()]
    updater.controls.send(
        Rule(0, 0, 0, 1, False), 7, [0] * len(network.parameters.trainable), frozenset(), proportions
    )
    plan = compile_forward(network, {"output": times}, deriv.shape[1], TRAINING, updater.controls)
    backward = compile_backward(network, plan, updater.natural_gradient.sides)
    executor = network.executor()

    def to_host(view):
        matrix = CuMatrix.zeros(device, view.rows, view.cols)
        matrix.copy_from(executor.matrix(view))
        return device.to_host(matrix.array).reshape(-1, deriv.shape[1], view.cols)

    for name, view in plan.inputs.items():
        device.upload(executor.array(view), inputs[name].values)
    executor.bind([*backward.clearing, *plan.ops])()
    output, masks = to_host(plan.outputs["output"]), {}
    required = nnet.required_times({"output": times})
    for op in plan.ops:
        if isinstance(op, Activation) and op.mask:
            drawing = next(drawing for drawing in plan.ops[0].drawings if drawing.values == op.mask.values)
            name = list(network.masks)[drawing.identity]
            masks[name] = dict(
                zip(required[name].tolist(), to_host(op.mask.values)[op.mask.frames], strict=True)
            )
    relus = [name for name in required if isinstance(nnet.components.get(name), RectifiedLinearComponent)]
    rectifying = [op for op in plan.ops if isinstance(op, Activation) and op.relu]
    for name, op in zip(relus, rectifying, strict=True) if precision == "bf16" else ():
        masks[name] = dict(zip(required[name].tolist(), to_host(op.source) > 0, strict=True))
    executor.matrix(backward.derivs["output"]).copy_from(
        CuMatrix(device.array(deriv.reshape(-1, deriv.shape[2])))
    )
    executor.bind(backward.ops)()
    executor.bind(backward.gradients)()
    layers = network.parameters.trainable
    return output, {name: device.to_host(x.gradient)[:, : x.shape.cols] for name, x in layers.items()}, masks


def slope(function, nnet, name, direction):
    """Of a function of the network, as one component's parameters move along `direction`."""
    values = []
    for size in (1e-7, -1e-7):
        moved = nnet.copy()
        component = moved.components[name]
        component.linear_params = (
            component.linear_params + size * direction[:, : component.linear_params.shape[1]]
        )
        if component.bias_params is not None:
            component.bias_params = component.bias_params + size * direction[:, -1]
        values.append(function(moved))
    return (values[0] - values[1]) / 2e-7


def check_against_reference(nnet, device, frames, sequences, step=3):
    rng, times = np.random.default_rng(0), step * np.arange(frames)
    inputs = random_inputs(nnet, times, sequences, rng)
    deriv = rng.normal(size=(frames, sequences, nnet.dim("output"))).astype("f4")
    output, gradients, masks = both_passes(nnet, device, inputs, times, deriv)

    def reference(network):
        return reference_forward(network, inputs, {"output": times}, batch_statistics=True, masks=masks)[
            "output"
        ]

    assert_allclose(
        output, reference(nnet), rtol=1e-3, atol=1e-3
    )  # float32, amplified by batchnorm of few rows
    for name, gradient in gradients.items():
        direction = rng.normal(size=gradient.shape)
        expected = slope(lambda moved: np.vdot(reference(moved), deriv), nnet, name, direction)
        assert abs(np.vdot(gradient, direction) - expected) < 1e-3 * np.linalg.norm(gradient) + 1e-4, name


@settings(max_examples=12)
@given(
    dim=st.sampled_from([7, 16, 136]),
    bottleneck=st.sampled_from([3, 8, 24]),
    strides=st.lists(st.sampled_from([0, 1, 3]), min_size=1, max_size=3),
    dropout=st.sampled_from([0.0, 0.3]),
    frames=st.integers(2, 5),
    sequences=st.sampled_from([5, 16, 33]),
)
def test_factored_networks(device, dim, bottleneck, strides, dropout, frames, sequences):
    check_against_reference(tdnnf(dim, bottleneck, strides, dropout), device, frames, sequences)


def test_more_sequences_than_a_block_takes(device):
    check_against_reference(tdnnf(8, 4, [1], 0.2), device, 2, 150)


@pytest.mark.parametrize("config", [RUNNABLE, FORKED, AWKWARD_TIMES], ids=["every", "forked", "times"])
@pytest.mark.parametrize("step", [1, 3])
def test_general_networks(device, config, step):
    check_against_reference(nnet_from_config(config), device, 5, 7, step)


def test_batchnorm_in_test_mode_trains_with_its_stored_statistics(device):
    nnet = tdnnf(16, 8, [1, 3])
    for component in nnet.components.values():
        if isinstance(component, BatchNormComponent):
            component.test_mode, component.count = True, 10.0
            component.stats_mean, component.stats_var = np.full((2, 16), [[0.5], [2.0]], "f4")
    check_against_reference(nnet, device, 3, 4)


def test_backprop_scale_multiplies_the_gradient_alone(device):
    config = FORKED.replace("RectifiedLinearComponent dim=16", "NoOpComponent dim=16 backprop-scale={}")
    rng, times = np.random.default_rng(0), np.arange(3)
    nnets = [nnet_from_config(config.format(scale)) for scale in (1, 0.25)]
    inputs, deriv = random_inputs(nnets[0], times, 2, rng), rng.normal(size=(3, 2, 8)).astype("f4")
    (output, plain, _), (same_output, scaled, _) = (
        both_passes(nnet, device, inputs, times, deriv) for nnet in nnets
    )
    assert_allclose(same_output, output, atol=1e-6)
    assert_allclose(scaled["a"], plain["a"] / 4, atol=1e-6)


CONVOLUTIONAL = """
input dim=6 name=input
conv-relu-batchnorm-layer name=a time-offsets=-1,0,1 height-offsets=-1,0,1 height-in=6 height-out=6 \
num-filters-out=16
conv-relu-batchnorm-layer name=b time-offsets=-1,0,1 height-offsets=-1,0,1 height-in=6 height-out=3 \
num-filters-out=24 height-subsample-out=2
output-layer name=output include-log-softmax=false dim=11 param-stddev=0.3
"""


@pytest.mark.parametrize(
    "nnet",
    [tdnnf(136, 24, [1, 0, 3], 0.2), nnet_from_xconfig(CONVOLUTIONAL)],
    ids=["factored", "convolutional"],
)
def test_bfloat16_follows_float64(gpu, nnet):
    """A ReLU that rounding flips is no small error in the gradient, so there the reference follows ours."""
    rng, times = np.random.default_rng(0), 3 * np.arange(4)
    inputs, deriv = random_inputs(nnet, times, 24, rng), rng.normal(size=(4, 24, 11)).astype("f4")
    output, gradients, masks = both_passes(nnet, gpu, inputs, times, deriv, "bf16")
    tolerance = 0.02  # some forty independent roundings of 2**-9 each

    def reference(network, masks):
        return reference_forward(network, inputs, {"output": times}, batch_statistics=True, masks=masks)[
            "output"
        ]

    expected = reference(nnet, {name: mask for name, mask in masks.items() if not name.endswith("relu")})
    assert np.linalg.norm(output - expected) < tolerance * np.linalg.norm(expected)
    for name, gradient in gradients.items():
        norm = np.linalg.norm(gradient := gradient.astype(float))
        # Along a Gaussian direction, the slope's error is on average as large as the gradient's.
        errors = [
            slope(lambda moved: np.vdot(reference(moved, masks), deriv), nnet, name, way)
            - np.vdot(gradient, way)
            for way in (gradient / norm, *rng.normal(size=(4, *gradient.shape)))
        ]
        assert max(abs(errors[0]), np.sqrt(np.mean(np.square(errors[1:])))) < tolerance * norm, name


def test_a_relu_with_two_readers_takes_the_fused_gradient():
    network = DeviceNnet(nnet_from_config(FORKED), CPU, "fp32", training=True)
    sides = Updater(network, max_change=0, has_momentum=False, batchnorm_decay=1).natural_gradient.sides
    backward = compile_backward(
        network, compile_forward(network, {"output": np.arange(2)}, 3, TRAINING), sides
    )
    kinds = [type(op).__name__ for op in backward.ops]
    assert (kinds.count("ForkedReluBackward"), kinds.count("ActivationBackward")) == (1, 0)


@pytest.mark.parametrize("output", ["output", "output-xent", "conv"])
def test_forward_in_test_mode(device, output):
    nnet, rng, times = nnet_from_config(RUNNABLE), np.random.default_rng(1), np.array([0, 3, 4, 9])
    norm = nnet.components["batchnorm"]
    norm.count, norm.stats_mean, norm.stats_var = 5.0, *rng.uniform(0.5, 2, (2, 4)).astype("f4")
    inputs = random_inputs(nnet, times, 3, rng)
    expected = reference_forward(nnet, inputs, {output: times}, batch_statistics=False)[output]
    assert_allclose(Forward(nnet, device, "fp32", output)(inputs, times), expected, rtol=1e-4, atol=1e-5)


def test_a_factored_layer_is_one_activation_and_copies_only_its_bottleneck():
    network = DeviceNnet(tdnnf(64, 8, [1, 1, 0, 3, 3]), CPU, "fp32", training=True)
    plan = compile_forward(network, {"output": 3 * np.arange(10)}, 4, TRAINING)
    assert sum(isinstance(op, Activation) for op in plan.ops) == 6
    wide_copies = [op for op in plan.ops if isinstance(op, Combine) and op.target.cols >= 64]
    assert len(wide_copies) == 1  # the output layer's input, which takes a column of ones


def test_unsupported_settings_are_refused_by_name():
    nnet = nnet_from_config(EVERY_COMPONENT)
    inputs = random_inputs(nnet, np.arange(2), 1, np.random.default_rng(0))
    with pytest.raises(DataError, match=r"node renorm: .* add-log-stddev"):
        Forward(nnet, CPU)(inputs, np.arange(2))

"""Small networks for tests."""

import dataclasses

import numpy as np

from chain.nnet.components.linear import LinearMap
from chain.nnet.components.nonlinear import BatchNormComponent, NonlinearComponent
from chain.nnet.config import nnet_from_config

EVERY_COMPONENT = """\
input-node name=input dim=12
input-node name=ivector dim=4
component name=fixed type=FixedAffineComponent input-dim=28 output-dim=12
component-node name=fixed component=fixed input=Append(Offset(input, -1), input, ReplaceIndex(ivector, t, 0))
component name=scale type=FixedScaleComponent dim=12 scale=0.25
component-node name=scale component=scale input=Sum(fixed, Const(0.5, 12))
component name=bands type=GeneralDropoutComponent dim=12 specaugment-max-proportion=0.5 \
specaugment-max-regions=2
component-node name=bands component=bands input=scale
component name=runs type=SpecAugmentTimeMaskComponent dim=12
component-node name=runs component=runs input=bands
component name=permute type=PermuteComponent column-map=1,2,0,3,4,5,11,10,9,8,7,6
component-node name=permute component=permute input=runs
component name=conv type=TimeHeightConvolutionComponent num-filters-in=2 num-filters-out=4 height-in=6 \
height-out=6 offsets=-1,0;0,-1;0,1;2,0 bias-stddev=0.1
component-node name=conv component=conv input=permute
component name=relu type=RectifiedLinearComponent dim=24 block-dim=4 self-repair-upper-threshold=0.9
component-node name=relu component=relu input=conv
component name=pool type=MaxpoolingComponent input-x-dim=6 input-y-dim=1 input-z-dim=4 pool-x-size=2 \
pool-y-size=1 pool-z-size=1 pool-x-step=2 pool-y-step=1 pool-z-step=1
component-node name=pool component=pool input=relu
component name=batchnorm type=BatchNormComponent dim=12 block-dim=4 target-rms=0.5
component-node name=batchnorm component=batchnorm input=pool
component name=tdnn type=TdnnComponent input-dim=12 output-dim=10 time-offsets=-3,0 use-bias=false \
orthonormal-constraint=-1
component-node name=tdnn component=tdnn input=batchnorm
component name=renorm type=NormalizeComponent dim=10 block-dim=5 add-log-stddev=true
component-node name=renorm component=renorm input=tdnn
component name=dropout type=DropoutComponent dim=12 dropout-proportion=0.25 dropout-per-frame=true
component-node name=dropout component=dropout input=renorm
component name=plain type=AffineComponent input-dim=12 output-dim=12 learning-rate-factor=0.5
component-node name=plain component=plain input=dropout
component name=noop type=NoOpComponent dim=12 backprop-scale=0.5
component-node name=noop component=noop input=Sum(Scale(0.75, batchnorm), plain)
dim-range-node name=range input-node=noop dim-offset=2 dim=8
component name=linear type=LinearComponent input-dim=8 output-dim=6 max-change=0.75 l2-regularize=0.01
component-node name=linear component=linear input=range
component name=affine type=NaturalGradientAffineComponent input-dim=6 output-dim=7
component-node name=affine component=affine input=linear
component name=softmax type=LogSoftmaxComponent dim=7
component-node name=softmax component=softmax input=affine
output-node name=output input=affine
output-node name=output-xent input=softmax
"""


def every_component(seed=0, config=EVERY_COMPONENT):
    """A network with every component type that needs no file, and statistics as if it had been trained."""
    nnet = nnet_from_config(config, seed)
    rng = np.random.default_rng(seed)
    for component in nnet.components.values():
        if isinstance(component, BatchNormComponent):
            component.stats_mean, component.stats_var = rng.uniform(0.5, 2, (2, component.block_dim)).astype(
                "f"
            )
            component.count = float(rng.integers(10, 1000))
        elif isinstance(component, NonlinearComponent):
            statistics = rng.uniform(0.1, 0.9, (3, component.dim)).astype("f")
            component.value_avg, component.deriv_avg, component.oderiv_rms = statistics
            component.count, component.oderiv_count = map(float, rng.integers(10, 1000, 2))
    return nnet


def assert_networks_close(actual, expected, *, rtol=1e-5, atol=1e-6):
    """The same nodes, and components equal in every attribute."""
    assert actual.nodes == expected.nodes
    assert list(actual.components) == list(expected.components)
    for name, component in actual.components.items():
        assert type(component) is type(expected.components[name])
        for field in dataclasses.fields(component):
            value, wanted = getattr(component, field.name), getattr(expected.components[name], field.name)
            if isinstance(wanted, np.ndarray | float):
                np.testing.assert_allclose(value, wanted, rtol, atol, err_msg=f"{name}.{field.name}")
            else:
                assert value == wanted, f"{name}.{field.name}"


def parameter_vector(nnet):
    components = [component for component in nnet.components.values() if isinstance(component, LinearMap)]
    return np.concatenate([array.ravel() for component in components for array in component.parameters])

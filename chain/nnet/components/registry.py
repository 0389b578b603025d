"""Component types by their Kaldi names."""

from chain.errors import ChainError
from chain.nnet.components import convolution, dropout, linear, nonlinear, simple
from chain.nnet.components.base import Component

COMPONENT_TYPES: tuple[type[Component], ...] = (
    linear.AffineComponent,
    linear.NaturalGradientAffineComponent,
    linear.FixedAffineComponent,
    linear.LinearComponent,
    linear.TdnnComponent,
    convolution.TimeHeightConvolutionComponent,
    convolution.MaxpoolingComponent,
    nonlinear.RectifiedLinearComponent,
    nonlinear.LogSoftmaxComponent,
    nonlinear.BatchNormComponent,
    nonlinear.NormalizeComponent,
    dropout.DropoutComponent,
    dropout.GeneralDropoutComponent,
    dropout.SpecAugmentTimeMaskComponent,
    simple.NoOpComponent,
    simple.PermuteComponent,
    simple.FixedScaleComponent,
    simple.FixedBiasComponent,
)
_BY_NAME = {component_type.__name__: component_type for component_type in COMPONENT_TYPES}
_FAMILIES = {
    "LstmNonlinearityComponent": "recurrent",
    "GruNonlinearityComponent": "recurrent",
    "OutputGruNonlinearityComponent": "recurrent",
    "BackpropTruncationComponent": "recurrent",
    "ClipGradientComponent": "recurrent",
    "RestrictedAttentionComponent": "attention",
}


def component_type(name: str) -> type[Component]:
    if name in _BY_NAME:
        return _BY_NAME[name]
    reason = f", like all {_FAMILIES[name]} components" if name in _FAMILIES else ""
    raise ChainError(f"{name[:60]} is not supported{reason}; use a TDNN, TDNN-F or CNN-TDNN network")

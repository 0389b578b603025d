"""The network that training starts from: the default one, a user's xconfig, or a trained model."""

import fnmatch
import math
from dataclasses import dataclass

from chain.errors import DataError, OptionError
from chain.feat.mfcc import MfccOptions
from chain.io.text import read_lines
from chain.nnet.nnet import Nnet
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import FULL_RATE_LAYERS, Recipe

# Each convolution layer: the width of the hidden layers over its filters, and whether it halves the bands.
_CONVOLUTIONS = ((16, False), (16, False), (12, True), (12, False), (12, True), (6, True))
_IVECTOR_DIM, _IVECTOR_MAPS = 100, 5


@dataclass(frozen=True)
class Interface:
    """What a network must take and give. `mfcc` is None for features of an unknown kind."""

    feature_dim: int
    ivector_dim: int
    num_pdfs: int
    mfcc: MfccOptions | None

    def check(self, nnet: Nnet, source: object) -> None:
        inputs = {"input": self.feature_dim} | ({"ivector": self.ivector_dim} if self.ivector_dim else {})
        if nnet.input_dims() != inputs:
            raise DataError(
                f"{source}: the network's inputs are {nnet.input_dims()}, but the data gives {inputs}"
            )
        if "output" not in nnet.nodes:
            raise DataError(f"{source}: the network needs an output-layer named output")
        for name in ("output", "output-xent"):
            if name in nnet.nodes and nnet.dim(name) != self.num_pdfs:
                raise DataError(
                    f"{source}: {name} has dimension {nnet.dim(name)}, which must be the number of pdfs; "
                    "write dim=$num_targets"
                )


def has_bands(mfcc: MfccOptions | None) -> bool:
    """Whether the features can be turned back into mel bands."""
    return mfcc is not None and not (mfcc.use_energy or mfcc.htk_compat)


def xconfig_ivector_dim(opts: TrainOptions) -> int:
    """The size of the i-vectors that the user's network takes, or 0."""
    for _, fields in read_lines(opts.xconfig) if opts.xconfig else ():
        if fields[0] == "input" and "name=ivector" in fields:
            size = next((field[4:] for field in fields if field.startswith("dim=")), "")
            return int(size) if size.isdecimal() else _IVECTOR_DIM
    return 0


def network_xconfig(interface: Interface, recipe: Recipe, opts: TrainOptions) -> str:
    if opts.xconfig:
        return _numbered_text(opts)
    if recipe.convolution and not has_bands(interface.mfcc):
        raise OptionError("--convolution needs mel bands, so MFCCs with known settings; leave it out")
    body = _convolutional_body if recipe.convolution else _plain_body
    inputs = _input_layers(interface, recipe, opts)
    return "\n".join([*inputs, *body(interface, recipe), *_outputs(recipe, opts)])


def new_network(xconfig: str, interface: Interface, opts: TrainOptions) -> Nnet:
    variables = {
        "feat_dim": interface.feature_dim,
        "ivector_dim": interface.ivector_dim,
        "num_targets": interface.num_pdfs,
    }
    source = str(opts.xconfig or "the default network")
    nnet = nnet_from_xconfig(xconfig, opts.srand, variables=variables, source=source, defer_lda=True)
    interface.check(nnet, source)
    if opts.objective.xent_regularize and "output-xent" not in nnet.nodes:
        raise DataError(f"{source}: has no output-xent; add that output-layer, or pass --xent-regularize=0")
    return nnet


def with_learning_rate_factors(nnet: Nnet, rules: str) -> Nnet:
    """A copy in which each rule, PATTERN=FACTOR, scales the components that it is the first to match."""
    nnet = nnet.copy()
    left = nnet.updatable_components()
    for rule in filter(None, rules.split(",")):
        pattern, factor = _parse_rule(rule)
        if not (names := fnmatch.filter(left, pattern)):
            known = ", ".join(left) or "none"
            raise OptionError(
                f"--learning-rate-factors: {pattern} matches no component; those left are {known}"
            )
        for name in names:
            component = left.pop(name)
            component.learning_rate_factor *= factor
            component.learning_rate *= factor
    return nnet


def _parse_rule(rule: str) -> tuple[str, float]:
    pattern, _, text = rule.partition("=")
    try:
        if 0 <= (factor := float(text)) < math.inf:
            return pattern.strip(), factor
    except ValueError:
        pass
    raise OptionError(f"--learning-rate-factors: expected PATTERN=FACTOR, such as tdnn1.*=0, found {rule}")


def _numbered_text(opts: TrainOptions) -> str:
    """The user's file, with each line at its own number."""
    assert opts.xconfig is not None
    lines = {number: " ".join(fields) for number, fields in read_lines(opts.xconfig)}
    return "\n".join(lines.get(number, "") for number in range(1, max(lines, default=0) + 1))


def _input_layers(interface: Interface, recipe: Recipe, opts: TrainOptions) -> list[str]:
    mfcc = interface.mfcc
    lines = ["input name=ivector dim=$ivector_dim"] if interface.ivector_dim else []
    lines.append("input name=input dim=$feat_dim")
    if mfcc is not None and has_bands(mfcc):
        lines.append(
            f"idct-layer name=idct dim=$feat_dim cepstral-lifter={mfcc.cepstral_lifter:g} "
            "affine-transform-file=idct.mat"
        )
    lines.append("batchnorm-component name=batchnorm0")
    if has_bands(mfcc) and opts.spec_augment:
        lines.append(
            f"spec-augment-layer name=spec-augment freq-max-proportion={recipe.freq_mask:g} "
            f"time-zeroed-proportion={recipe.time_mask:g} time-mask-max-frames=20"
        )
    return lines


def _plain_body(interface: Interface, recipe: Recipe) -> list[str]:
    """A few layers look one frame to each side, one looks nowhere, and the rest run at the output rate."""
    lines = ["delta-layer name=delta"]
    if interface.ivector_dim:
        lines.append(
            "no-op-component name=input2 input=Append(delta, Scale(0.4, ReplaceIndex(ivector, t, 0)))"
        )
    lines.append(f"relu-batchnorm-dropout-layer name=tdnn1 {_hidden(recipe)} dropout-per-dim-continuous=true")
    full_rate = min(FULL_RATE_LAYERS, recipe.layers // 3)
    return lines + _tdnnf_layers(recipe, 2, [1] * full_rate + [0] + [3] * (recipe.layers - full_rate - 1))


def _convolutional_body(interface: Interface, recipe: Recipe) -> list[str]:
    """Convolution over time and bands, then layers at the output rate. An i-vector gives further maps."""
    height, l2 = interface.feature_dim, f"l2-regularize={recipe.parameter_l2:g}"
    lines = []
    if interface.ivector_dim:
        lines += [
            "no-op-component name=bands",
            f"linear-component name=ivector-linear {l2} dim={_IVECTOR_MAPS * height} "
            "input=ReplaceIndex(ivector, t, 0)",
            "batchnorm-component name=ivector-batchnorm target-rms=0.025",
            "combine-feature-maps-layer name=combine-inputs input=Append(bands, ivector-batchnorm) "
            f"num-filters1=1 num-filters2={_IVECTOR_MAPS} height={height}",
        ]
    for number, (ratio, halves) in enumerate(_CONVOLUTIONS, start=1):
        after = -(-height // 2) if halves else height
        lines.append(
            f"conv-relu-batchnorm-layer name=cnn{number} {l2} time-offsets=-1,0,1 height-offsets=-1,0,1 "
            f"height-in={height} height-out={after} height-subsample-out={1 + halves} "
            f"num-filters-out={16 * max(round(recipe.dim / ratio / 16), 1)}"
            + " learning-rate-factor=0.333 max-change=0.25"
            * (number == 1)
        )
        height = after
    first = len(_CONVOLUTIONS) + 1
    lines.append(
        f"tdnnf-layer name=tdnnf{first} {_hidden(recipe)} bottleneck-dim={2 * recipe.bottleneck_dim} "
        "bypass-scale=0.0 time-stride=0"
    )
    return lines + _tdnnf_layers(recipe, first + 1, [3] * (recipe.layers - 1))


def _tdnnf_layers(recipe: Recipe, first: int, strides: list[int]) -> list[str]:
    return [
        f"tdnnf-layer name=tdnnf{number} {_hidden(recipe)} bottleneck-dim={recipe.bottleneck_dim} "
        f"bypass-scale=0.66 time-stride={stride}"
        for number, stride in enumerate(strides, start=first)
    ]


def _hidden(recipe: Recipe) -> str:
    return f"dim={recipe.dim} l2-regularize={recipe.parameter_l2:g} dropout-proportion=0.0"


def _outputs(recipe: Recipe, opts: TrainOptions) -> list[str]:
    small = min(2 * recipe.bottleneck_dim, 256, recipe.dim)
    l2, output_l2 = (f"l2-regularize={value:g}" for value in (recipe.parameter_l2, recipe.parameter_l2 / 2))
    prefinal = f"input=prefinal-l {l2} big-dim={recipe.dim} small-dim={small}"
    lines = [
        f"linear-component name=prefinal-l dim={small} {l2} orthonormal-constraint=-1.0",
        f"prefinal-layer name=prefinal-chain {prefinal}",
        f"output-layer name=output dim=$num_targets {output_l2} include-log-softmax=false",
    ]
    if xent := opts.objective.xent_regularize:
        lines += [
            f"prefinal-layer name=prefinal-xent {prefinal}",
            f"output-layer name=output-xent dim=$num_targets {output_l2} learning-rate-factor={0.5 / xent:g}",
        ]
    return lines

"""Layers with parameters. Node names and defaults are Kaldi's, so that recipes and edits carry over."""

from chain.nnet.components.base import check
from chain.nnet.config_line import boolean, integer, positive, real
from chain.nnet.descriptor import Descriptor
from chain.nnet.xconfig.layer import Layer

_AFFINE = "NaturalGradientAffine"


def basic_layer(layer: Layer) -> None:
    """An affine map, then the operations that the type lists, as in `relu-batchnorm-dropout-layer`."""
    line = layer.line
    operations = line.kind.split("-")[:-1]
    check(not line.get("add-log-stddev", boolean, False), "add-log-stddev=true is not supported")
    dim = line.require("dim", positive)
    rates = layer.options("learning_rate_factor", max_change=0.75)
    linear_options, affine_options = (
        line.get(f"ng-{part}-options", str, "") for part in ("linear", "affine")
    )
    if (bottleneck := line.get("bottleneck-dim", integer, -1)) > 0:
        shape = {"input_dim": layer.dim, "output_dim": bottleneck}
        layer.add(".linear", "Linear", linear_options, **shape, orthonormal_constraint=1, **rates)
    rates |= layer.options("bias_stddev", "l2_regularize")
    layer.add(".affine", _AFFINE, affine_options, input_dim=layer.dim, output_dim=dim, **rates)

    continuous = line.get("dropout-per-dim-continuous", boolean, False)
    per_dim = line.get("dropout-per-dim", boolean, False) or continuous
    dropout, rms = layer.options(dropout_proportion=0.5), layer.options("target_rms")
    components = {
        "relu": ("RectifiedLinear", layer.options(self_repair_scale=1e-5)),
        "renorm": ("Normalize", rms),
        "batchnorm": ("BatchNorm", rms),
        "dropout": ("GeneralDropout", dropout | {"continuous": continuous})
        if per_dim
        else ("Dropout", dropout),
    }
    for operation in operations:
        kind, options = components[operation]
        layer.add(f".{operation}", kind, "", dim=dim, **options)


def conv_layer(layer: Layer) -> None:
    """The operations that the layer's type lists, in order, as in `conv-relu-batchnorm-layer`."""
    height = layer.line.require("height-in", positive)
    check(layer.dim % height == 0, f"height-in={height} does not divide the input's dimension {layer.dim}")
    filters = layer.dim // height
    filters_out = layer.line.require("num-filters-out", positive)
    convolution = layer.options(
        *("height_out", "height_subsample_out", "height_offsets", "time_offsets", "required_time_offsets"),
        *("param_stddev", "bias_stddev", "learning_rate_factor", "l2_regularize", "use_natural_gradient"),
        *("rank_in", "rank_out", "alpha_in", "alpha_out", "num_minibatches_history"),
        max_change=0.75,
    )
    rms = layer.options("target_rms")
    components = {
        "relu": ("RectifiedLinear", layer.options(self_repair_scale=2e-5, self_repair_lower_threshold=0.05)),
        "batchnorm": ("BatchNorm", rms),
        "renorm": ("Normalize", rms),
        "dropout": ("Dropout", layer.options(dropout_proportion=0.5)),
    }
    for operation in layer.line.kind.split("-")[:-1]:
        if operation == "conv":
            shape = {"height_in": height, "num_filters_in": filters, "num_filters_out": filters_out}
            layer.add(".conv", "TimeHeightConvolution", "", **shape, **convolution)
            filters = filters_out
        else:
            kind, options = components[operation]
            per_filter = {"block_dim": filters} if operation in ("relu", "batchnorm") else {}
            layer.add(f".{operation}", kind, "", dim=layer.dim, **per_filter, **options)


def tdnnf_layer(layer: Layer) -> None:
    """A semi-orthogonal bottleneck, an affine map, ReLU, batchnorm and dropout, plus the scaled input."""
    line = layer.line
    dim, bottleneck = line.require("dim", positive), line.require("bottleneck-dim", positive)
    bypass = line.get("bypass-scale", real, 0.66)
    check(not bypass or dim == layer.dim, f"dim={dim} is not the input's {layer.dim}; set bypass-scale=0")
    first, second = _tdnnf_offsets(line.get("time-stride", integer, 1), line.get("context", str, "default"))
    rates = layer.options("l2_regularize", max_change=0.75)
    factor = {"time_offsets": first, "use_bias": False, "orthonormal_constraint": -1}
    layer.add(".linear", "Tdnn", "", input_dim=layer.dim, output_dim=bottleneck, **factor, **rates)
    layer.add(".affine", "Tdnn", "", input_dim=bottleneck, output_dim=dim, time_offsets=second, **rates)
    layer.add(".relu", "RectifiedLinear", "", dim=dim, **layer.options(self_repair_scale=1e-5))
    layer.add(".batchnorm", "BatchNorm", dim=dim)
    if (dropout := line.get("dropout-proportion", real, -1.0)) != -1:
        layer.add(".dropout", "GeneralDropout", dim=dim, dropout_proportion=dropout, continuous=True)
    if bypass:
        layer.output = Descriptor.parse(f"Sum(Scale({bypass}, {layer.input}), {layer.output})")
        layer.add(".noop", "NoOp", dim=dim)


def _tdnnf_offsets(stride: int, context: str) -> tuple[str, str]:
    second = {"default": f"0,{stride}", "shift-left": f"{-stride},0", "left-only": "0", "none": "0"}
    check(context in second, f"context={context} should be one of {', '.join(second)}")
    return ("0", "0") if stride == 0 or context == "none" else (f"{-stride},0", second[context])


def prefinal_layer(layer: Layer) -> None:
    big, small = layer.line.require("big-dim", positive), layer.line.require("small-dim", positive)
    rates = layer.options("l2_regularize", max_change=0.75)
    layer.add(".affine", _AFFINE, "", input_dim=layer.dim, output_dim=big, **rates)
    layer.add(".relu", "RectifiedLinear", "", dim=big, **layer.options(self_repair_scale=1e-5))
    layer.add(".batchnorm1", "BatchNorm", dim=big)
    layer.add(".linear", "Linear", "", input_dim=big, output_dim=small, orthonormal_constraint=-1, **rates)
    layer.add(".batchnorm2", "BatchNorm", dim=small)


def linear_component(layer: Layer) -> None:
    keys = "orthonormal_constraint", "l2_regularize", "param_stddev", "learning_rate_factor"
    dim = layer.line.require("dim", positive)
    layer.add("", "Linear", "", input_dim=layer.dim, output_dim=dim, **layer.options(*keys, max_change=0.75))


def affine_component(layer: Layer) -> None:
    """Also `affine-layer`."""
    keys = "orthonormal_constraint", "l2_regularize", "param_stddev", "learning_rate_factor"
    options = layer.options(*keys, "bias_stddev", "bias_mean", max_change=0.75)
    extra, dim = layer.line.get("ng-affine-options", str, ""), layer.line.require("dim", positive)
    layer.add("", _AFFINE, extra, input_dim=layer.dim, output_dim=dim, **options)


def output_layer(layer: Layer) -> None:
    """An affine map that starts at zero, usually a log-softmax, and an output node."""
    line = layer.line
    rates = layer.options("learning_rate_factor", "l2_regularize", max_change=1.5)
    linear_options, affine_options = (
        line.get(f"ng-{part}-options", str, "") for part in ("linear", "affine")
    )
    scale = line.get("orthonormal-constraint", real, 1.0)
    check(scale > 0, "the orthonormal-constraint of an output layer must be positive")
    if (bottleneck := line.get("bottleneck-dim", integer, -1)) > 0:
        factor = rates | {
            "orthonormal_constraint": scale,
            "param_stddev": scale / layer.dim**0.5,
            "max_change": 0.75,
        }
        layer.add(".linear", "Linear", linear_options, input_dim=layer.dim, output_dim=bottleneck, **factor)
    dim, start = line.require("dim", positive), layer.options(param_stddev=0, bias_stddev=0)
    layer.add(".affine", _AFFINE, affine_options, input_dim=layer.dim, output_dim=dim, **rates, **start)
    if line.get("include-log-softmax", boolean, True):
        layer.add(".log-softmax", "LogSoftmax", dim=dim)
    output(layer)


def output(layer: Layer) -> None:
    delay, objective = (
        layer.line.get("output-delay", integer, 0),
        layer.line.get("objective-type", str, "linear"),
    )
    layer.builder.add(
        f"output-node name={layer.name} input=Offset({layer.output}, {delay}) objective={objective}"
    )

"""Networks from xconfig text.

Each line is `type name=NAME key=value ...`. Its `input` is a descriptor over the names of earlier layers, by
default the previous one. There `[-2]` is the layer before last, a bare integer is the previous layer at that
offset, as in `Append(-1,0,1)`, and `name@3` is `Offset(name, 3)`.
"""

import difflib
import re
import string
from collections.abc import Callable, Mapping

from chain.errors import ChainError
from chain.nnet.components.base import check
from chain.nnet.config import NnetBuilder
from chain.nnet.config_line import ConfigLine, config_lines, identifier, located, positive
from chain.nnet.descriptor import Descriptor
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import ComponentNode
from chain.nnet.xconfig import fixed, trainable
from chain.nnet.xconfig.layer import Layer

_BASIC = ("relu", "batchnorm", "relu-renorm", "relu-batchnorm", "relu-dropout", "relu-batchnorm-dropout")
_CONVOLUTIONS = (
    *("conv", "conv-relu", "conv-renorm", "conv-relu-renorm", "conv-relu-batchnorm", "conv-relu-dropout"),
    *("conv-relu-batchnorm-dropout", "relu-conv", "relu-conv-renorm", "relu-batchnorm-conv"),
    *("batchnorm-conv", "batchnorm-conv-relu"),
)
LAYER_TYPES: dict[str, Callable[[Layer], None]] = {
    **{f"{operations}-layer": trainable.basic_layer for operations in _BASIC},
    **{f"{operations}-layer": trainable.conv_layer for operations in _CONVOLUTIONS},
    "tdnnf-layer": trainable.tdnnf_layer,
    "prefinal-layer": trainable.prefinal_layer,
    "linear-component": trainable.linear_component,
    "affine-component": trainable.affine_component,
    "affine-layer": trainable.affine_component,
    "output-layer": trainable.output_layer,
    "output": trainable.output,
    "fixed-affine-layer": fixed.fixed_affine_layer,
    "idct-layer": fixed.idct_layer,
    "spec-augment-layer": fixed.spec_augment_layer,
    "delta-layer": fixed.delta_layer,
    "combine-feature-maps-layer": fixed.combine_feature_maps_layer,
    "batchnorm-component": fixed.batchnorm_component,
    "renorm-component": fixed.renorm_component,
    "no-op-component": fixed.no_op_component,
    "dim-range-component": fixed.dim_range_component,
}


def nnet_from_xconfig(
    text: str,
    seed: int = 0,
    *,
    variables: Mapping[str, object] | None = None,
    source: str = "xconfig",
    defer_lda: bool = False,
) -> Nnet:
    """A new network with parameters drawn from `seed`.

    `$name` and `${name}` in the text take their values from `variables`. Errors name `source` and the line.
    With `defer_lda`, an lda.mat that does not exist is left at zero, for `chain.trainer.lda.estimate_lda`.
    """
    network = _Network(seed, defer_lda)
    for number, content in config_lines(text):
        with located(f"{source}:{number}"):
            network.add(ConfigLine(_substitute(content, variables or {}), last_wins=True))
    with located(source):
        network.builder.nnet.check()
    return network.builder.nnet


def _substitute(text: str, variables: Mapping[str, object]) -> str:
    template = string.Template(text)
    check(template.is_valid(), "a $ that starts no variable name; write the value out")
    known = ", ".join(f"${name}" for name in variables) or "none"
    for name in template.get_identifiers():
        check(name in variables, f"${name} has no value (defined: {known}); write the value out")
    return template.substitute(variables)


class _Network:
    def __init__(self, seed: int, defer_lda: bool) -> None:
        self.builder, self._defer_lda = NnetBuilder(seed), defer_lda
        self._names: list[str] = []
        self._outputs: dict[str, Descriptor] = {}

    def add(self, line: ConfigLine) -> None:
        if line.kind != "input" and line.kind not in LAYER_TYPES:
            raise _unsupported(line.kind)
        name = line.require("name", identifier)
        check(name not in self._outputs, f"there is already a layer named {name}; rename one")
        if line.kind == "input":
            self.builder.add(f"input-node name={name} dim={line.require('dim', positive)}")
            self._outputs[name] = Descriptor.of(name)
        else:
            source = Descriptor.parse(line.get("input", str, "0"), self._resolve)
            layer = Layer(self.builder, line, name, source, self._defer_lda)
            LAYER_TYPES[line.kind](layer)
            self._outputs[name] = layer.output
        line.finish()
        self._names.append(name)

    def _resolve(self, word: str) -> Descriptor:
        if re.fullmatch(r"[-+]?\d+", word):
            word = f"[-1]@{word}"
        name, _, offset = word.partition("@")
        if back := re.fullmatch(r"\[-([1-9]\d{0,5})\]", name):
            check(int(back[1]) <= len(self._names), "the input is a layer before the first; declare an input")
            name = self._names[-int(back[1])]
        if name in self._outputs:
            node = str(self._outputs[name])
        else:
            node = name  # a node inside a layer, such as output-xent.affine
            check(
                isinstance(self.builder.nnet.nodes.get(name), ComponentNode),
                f"no earlier layer is named {name}",
            )
        return Descriptor.parse(f"Offset({node}, {offset or 0})")


def _unsupported(kind: str) -> ChainError:
    if re.search("lstm|gru|attention", kind):
        return ChainError(f"{kind[:40]}: recurrent and attention layers are not supported; use tdnnf-layer")
    close = difflib.get_close_matches(kind[:40], [*LAYER_TYPES, "input"], n=1, cutoff=0)
    return ChainError(f"{kind[:40]} is not a supported layer type; the closest is {close[0]}")

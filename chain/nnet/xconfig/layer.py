"""A layer under construction."""

from collections.abc import Mapping

import numpy as np

from chain.nnet.config import NnetBuilder
from chain.nnet.config_line import ConfigLine
from chain.nnet.descriptor import Descriptor


class Layer:
    """Grows a chain of nodes: `output` starts as the layer's input, and each `add` moves it on."""

    def __init__(
        self, builder: NnetBuilder, line: ConfigLine, name: str, input: Descriptor, defer_lda: bool
    ) -> None:
        self.builder, self.line, self.name, self.defer_lda = builder, line, name, defer_lda
        self.input = self.output = input

    @property
    def dim(self) -> int:
        """Columns of `output`."""
        return self.output.dim(self.builder.nnet.dim)

    def options(self, *keys: str, **defaults: object) -> dict[str, object]:
        """Options to hand on to a component as typed: `keys` if given, and `defaults` unless overridden."""
        taken = self.line.given(**dict.fromkeys([*keys, *defaults], str))
        return defaults | {key: value for key, value in taken.items() if value}

    def add(self, suffix: str, kind: str, extra: str = "", **options: object) -> None:
        """Add a component and a node, both named <layer>`suffix`, that read `output`."""
        self.add_named(self.name + suffix, kind, f"{extra} {_format(options)}")

    def add_named(
        self, name: str, kind: str, options: str, matrices: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.builder.add(f"component name={name} type={kind}Component {options}", matrices)
        self.builder.add(f"component-node name={name} component={name} input={self.output}")
        self.output = Descriptor.of(name)


def _format(options: Mapping[str, object]) -> str:
    return " ".join(f"{key.replace('_', '-')}={value}" for key, value in options.items())

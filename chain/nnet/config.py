"""Networks from nnet3 config text, as `nnet3-init` reads it: node lines, and component lines such as

component name=tdnn1.affine type=NaturalGradientAffineComponent input-dim=120 output-dim=512 max-change=0.75
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from chain.io.stream import read_object
from chain.nnet.components.base import MATRIX, VECTOR, Initializer, check
from chain.nnet.components.registry import component_type
from chain.nnet.config_line import ConfigLine, config_lines, identifier, located
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import parse_node


def nnet_from_config(text: str, seed: int = 0, *, source: str = "config") -> Nnet:
    """A new network with parameters drawn from `seed`. Errors name `source` and the line."""
    builder = NnetBuilder(seed)
    for number, line in config_lines(text):
        with located(f"{source}:{number}"):
            builder.add(line)
    with located(source):
        builder.nnet.check()
    return builder.nnet


class NnetBuilder:
    """Adds config lines to `nnet`, one at a time."""

    def __init__(self, seed: int) -> None:
        self.nnet = Nnet()
        self._rng = np.random.default_rng(seed % 2**32)

    def add(self, text: str, matrices: Mapping[str, np.ndarray] | None = None) -> None:
        """`matrices` stand in for the files of the same names in `matrix=FILE`."""
        line = ConfigLine(text)
        if line.kind != "component":
            name, node = parse_node(line)
            check(self.nnet.nodes.setdefault(name, node) is node, f"node {name} is defined twice")
            return

        def read_matrix(file: str) -> np.ndarray:
            return matrices[file] if matrices and file in matrices else read_object(Path(file), MATRIX.read)

        name = line.require("name", identifier)
        check(name not in self.nnet.components, f"component {name} is defined twice")
        initializer = Initializer(self._rng, read_matrix, lambda file: read_object(Path(file), VECTOR.read))
        self.nnet.components[name] = component_type(line.require("type", str)).from_config(line, initializer)
        line.finish()

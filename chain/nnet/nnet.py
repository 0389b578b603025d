"""The nnet3 graph: named nodes, and the components that they apply.

Its file, in binary as in text, starts with the nodes' config lines:

    <Nnet3>
    input-node name=input dim=40
    ...
    (an empty line)
    <NumComponents> n   then n times   <ComponentName> name <Type> ... </Type>   and   </Nnet3>
"""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from chain.errors import ChainError
from chain.io.stream import Reader, Writer
from chain.nnet.components.base import Component, check
from chain.nnet.components.linear import LinearMap
from chain.nnet.components.registry import component_type
from chain.nnet.config_line import ConfigLine, located
from chain.nnet.descriptor import MAX_TIME
from chain.nnet.nodes import (
    ComponentNode,
    DimRangeNode,
    InputNode,
    Node,
    OutputNode,
    format_node,
    parse_node,
    sources,
)


@dataclass(eq=False)
class Nnet:
    """Both mappings are in file order, which need not be the order of computation."""

    nodes: dict[str, Node] = field(default_factory=dict)
    components: dict[str, Component] = field(default_factory=dict)

    def dim(self, name: str) -> int:
        """Columns of the node's value."""
        node = self.nodes[name]
        if isinstance(node, ComponentNode):
            return self.components[node.component].output_dim
        if isinstance(node, OutputNode):
            return node.input.dim(self.dim)
        return node.dim

    def input_dims(self) -> dict[str, int]:
        return {name: node.dim for name, node in self.nodes.items() if isinstance(node, InputNode)}

    def updatable_components(self) -> dict[str, LinearMap]:
        return {name: c for name, c in self.components.items() if isinstance(c, LinearMap) and c.updatable}

    def num_parameters(self) -> int:
        return sum(array.size for c in self.updatable_components().values() for array in c.parameters)

    def set_learning_rate(self, rate: float) -> None:
        for component in self.updatable_components().values():
            component.learning_rate = rate * component.learning_rate_factor

    def order(self, outputs: Iterable[str]) -> list[str]:
        """The nodes that `outputs` depend on, themselves included, each after those that it reads."""
        graph: dict[str, list[str]] = {}
        pending = list(outputs)
        while pending:
            if (name := pending.pop()) not in graph:
                check(name in self.nodes, f"the network has no node named {name}")
                graph[name] = sources(self.nodes[name])
                pending += graph[name]
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(error.args[1][:8])
            raise ChainError(
                f"recurrent networks are not supported, and this has the cycle {cycle}"
            ) from None

    def required_times(self, output_times: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each node in `order(output_times)`, the ascending frames of it that those outputs need."""
        order = self.order(output_times)
        requests = {name: [output_times[name]] if name in output_times else [] for name in order}
        times = {}
        for name in reversed(order):
            node = self.nodes[name]
            t = times[name] = np.unique(np.concatenate(requests[name]))
            if isinstance(node, DimRangeNode):
                requests[node.input_node].append(t)
            elif not isinstance(node, InputNode):
                if isinstance(node, ComponentNode):
                    t = np.add.outer(t, self.components[node.component].input_offsets).ravel()
                for term in node.input.terms():
                    requests[term.node].append(term.times(t))
        return {name: times[name] for name in order}

    def context(self, output: str = "output") -> tuple[int, int]:
        """How many frames of `input` a frame of `output` needs to its left and to its right."""
        left = right = 0
        for t in range(self._modulus()):
            needed = self.required_times({output: np.array([t])}).get("input", [t])
            left, right = max(left, t - int(needed[0])), max(right, int(needed[-1]) - t)
        return left, right

    def _modulus(self) -> int:
        """The shift in time that leaves the network's structure unchanged: 1 unless it uses Round."""
        descriptors = [
            node.input for node in self.nodes.values() if isinstance(node, ComponentNode | OutputNode)
        ]
        maps = [
            time_map for descriptor in descriptors for term in descriptor.terms() for time_map in term.maps
        ]
        modulus = math.lcm(*(time_map.value for time_map in maps if time_map.kind == "Round"))
        check(modulus <= MAX_TIME, f"the Round() descriptors repeat only after more than {MAX_TIME} frames")
        return modulus

    def check(self) -> None:
        """Raise ChainError unless all names are defined, the dimensions agree and there is no cycle."""
        for name, node in self.nodes.items():
            with located(f"node {name}"):
                self._check_names(node)
        for name in self.order(self.nodes):
            with located(f"node {name}"):
                self._check_dims(self.nodes[name])

    def _check_names(self, node: Node) -> None:
        for source in sources(node):
            check(source in self.nodes, f"it reads {source}, which is not defined")
            check(not isinstance(self.nodes[source], OutputNode), f"it reads the output node {source}")
        if isinstance(node, ComponentNode):
            check(node.component in self.components, f"its component {node.component} is not defined")

    def _check_dims(self, node: Node) -> None:
        if isinstance(node, ComponentNode):
            found, wanted = node.input.dim(self.dim), self.components[node.component].input_dim
            check(found == wanted, f"its input has dimension {found}, but {node.component} takes {wanted}")
        elif isinstance(node, DimRangeNode):
            end, dim = node.dim_offset + node.dim, self.dim(node.input_node)
            check(
                node.dim_offset >= 0 and end <= dim, f"columns {node.dim_offset}:{end} are not within {dim}"
            )
        elif isinstance(node, OutputNode):
            node.input.dim(self.dim)

    def copy(self) -> Nnet:
        return Nnet(dict(self.nodes), {name: component.copy() for name, component in self.components.items()})

    def check_same_structure(self, other: Nnet) -> None:
        check(self.nodes == other.nodes, "the networks have different nodes")
        check(self.components.keys() == other.components.keys(), "the networks have different components")
        for name, component in self.components.items():
            same = _signature(component) == _signature(other.components[name])
            check(same, f"the networks differ in the type or size of component {name}")

    @staticmethod
    def average(nnets: Sequence[Nnet], weights: Sequence[float] | None = None) -> Nnet:
        """The mean of the parameters, with pooled statistics and the settings of the first network."""
        average, shares = nnets[0].copy(), np.array(weights or [1] * len(nnets), np.float64)
        for nnet in nnets[1:]:
            average.check_same_structure(nnet)
        for name, component in average.components.items():
            component.set_to_average([nnet.components[name] for nnet in nnets], shares / shares.sum())
        return average

    @classmethod
    def read(cls, reader: Reader) -> Nnet:
        reader.expect("<Nnet3>")
        reader.line()
        lines = list(iter(lambda: reader.line().strip(), ""))
        nnet = cls()
        reader.expect("<NumComponents>")
        # Components come first, so that an LSTM is refused as such rather than for its descriptors.
        for _ in range(reader.count("components")):
            reader.expect("<ComponentName>")
            name = reader.token()
            if name in nnet.components:
                raise reader.error(f"component {name} is defined twice")
            with reader.inside(f"component {name}"):
                nnet.components[name] = _read_component(reader)
        reader.expect("</Nnet3>")
        try:
            for line in lines:
                name, node = parse_node(ConfigLine(line))
                check(nnet.nodes.setdefault(name, node) is node, f"node {name} is defined twice")
            nnet.check()
        except ChainError as error:
            raise reader.error(str(error)) from None
        return nnet

    def write(self, writer: Writer) -> None:
        writer.token("<Nnet3>")
        lines = "".join(f"{format_node(name, node)}\n" for name, node in self.nodes.items())
        writer.text(f"\n{lines}\n")
        writer.token("<NumComponents>")
        writer.int32(len(self.components))
        writer.newline()
        for name, component in self.components.items():
            writer.token("<ComponentName>")
            writer.token(name)
            component.write(writer)
            writer.newline()
        writer.token("</Nnet3>")


def _signature(component: Component) -> tuple[object, ...]:
    shapes = [array.shape for array in component.parameters] if isinstance(component, LinearMap) else []
    return type(component), component.input_dim, component.output_dim, component.input_offsets, shapes


def _read_component(reader: Reader) -> Component:
    token = reader.token()
    try:
        kind = component_type(token.removeprefix("<").removesuffix(">"))
    except ChainError as error:
        raise reader.error(str(error)) from None
    return kind.read(reader)

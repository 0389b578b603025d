"""The nodes of a network, and the config lines that declare them."""

from dataclasses import dataclass

from chain.errors import ChainError
from chain.nnet.config_line import ConfigLine, identifier, integer, positive
from chain.nnet.descriptor import Descriptor


@dataclass(frozen=True)
class InputNode:
    dim: int


@dataclass(frozen=True)
class ComponentNode:
    """The output of `component` applied to `input`. Several nodes may share one component."""

    component: str
    input: Descriptor


@dataclass(frozen=True)
class DimRangeNode:
    """Columns [dim_offset, dim_offset + dim) of `input_node`."""

    input_node: str
    dim_offset: int
    dim: int


@dataclass(frozen=True)
class OutputNode:
    input: Descriptor
    objective: str = "linear"


Node = InputNode | ComponentNode | DimRangeNode | OutputNode


def sources(node: Node) -> list[str]:
    """The names of the nodes that `node` reads."""
    if isinstance(node, InputNode):
        return []
    if isinstance(node, DimRangeNode):
        return [node.input_node]
    return [term.node for term in node.input.terms()]


def parse_node(line: ConfigLine) -> tuple[str, Node]:
    name = line.require("name", identifier)
    node: Node
    if line.kind == "input-node":
        node = InputNode(line.require("dim", positive))
    elif line.kind == "component-node":
        node = ComponentNode(
            line.require("component", identifier), Descriptor.parse(line.require("input", str))
        )
    elif line.kind == "dim-range-node":
        source = line.require("input-node", identifier)
        node = DimRangeNode(source, line.require("dim-offset", integer), line.require("dim", positive))
    elif line.kind == "output-node":
        node = OutputNode(
            Descriptor.parse(line.require("input", str)), line.get("objective", _objective, "linear")
        )
    else:
        raise ChainError(f"'{line.kind[:40]}' is not a kind of node")
    line.finish()
    return name, node


def format_node(name: str, node: Node) -> str:
    if isinstance(node, InputNode):
        return f"input-node name={name} dim={node.dim}"
    if isinstance(node, ComponentNode):
        return f"component-node name={name} component={node.component} input={node.input}"
    if isinstance(node, DimRangeNode):
        columns = f"dim-offset={node.dim_offset} dim={node.dim}"
        return f"dim-range-node name={name} input-node={node.input_node} {columns}"
    return f"output-node name={name} input={node.input} objective={node.objective}"


def _objective(text: str) -> str:
    """linear or quadratic"""
    if text not in ("linear", "quadratic"):
        raise ValueError(text)
    return text

"""Checks the invariants of the IR."""

from collections.abc import Collection

from opgraph.errors import ModelError
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.text import format_node


class InvalidGraph(Exception):
    """A graph breaks an invariant: a bug in whatever made it."""


def verify(graph: Graph, trusted: Collection[Node] = ()) -> None:
    """Names are unique, values are defined before use, and types follow the type rules.

    The types of `trusted` nodes have been checked before, and nodes cannot change.
    """
    defined: dict[str, Value] = {}
    node_names: set[str] = set()

    def define(value: Value) -> None:
        if value.name in defined:
            raise InvalidGraph(f"%{value.name} is defined twice")
        defined[value.name] = value

    def use(value: Value, user: str) -> None:
        if defined.get(value.name) != value:
            raise InvalidGraph(f"{user} uses %{value.name}: {value.type}, which is not defined")

    for value in graph.arguments:
        define(value)
    for node in graph.nodes:
        if node.name in node_names:
            raise InvalidGraph(f"two nodes are named '{node.name}'")
        node_names.add(node.name)
        for value in node.inputs:
            use(value, f"node '{node.name}'")
        if node not in trusted:
            _verify_types(node)
        for value in node.outputs:
            define(value)
    for value in graph.results:
        use(value, "a result")
    for name, value in graph.updates.items():
        if name not in graph.weights or graph.weights[name].value.type != value.type:
            raise InvalidGraph(f"%{value.name}: {value.type} cannot update weight '{name}'")


def _verify_types(node: Node) -> None:
    try:
        types = node.op.output_types(node.inputs, node.attrs)
    except ModelError as error:
        raise InvalidGraph(f"{error}\n  {format_node(node)}") from error
    if types != tuple(value.type for value in node.outputs):
        expected = ", ".join(map(str, types))
        raise InvalidGraph(f"the type rule gives {expected}\n  {format_node(node)}")
    for inner in node.attrs.values():
        if isinstance(inner, Graph):
            verify(inner)

"""Which values of a program a pass may work on once, when the program is bound."""

from opgraph.ir.graph import Graph


def constant_names(graph: Graph) -> set[str]:
    """The values that no step changes or computes."""
    names = {name for name in graph.weights if name not in graph.updates}
    for node in graph.nodes:
        shows_constant = node.op.view and node.inputs and node.inputs[0].name in names
        if node.origin.once or shows_constant:
            names.update(value.name for value in node.outputs)
    return names

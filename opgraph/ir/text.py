"""Prints a graph as stable text."""

from collections.abc import Iterator

from opgraph.ir.graph import Graph, Node, Section, Value

_LONGEST_ATTRIBUTE = 120


def _declare(value: Value) -> str:
    return f"%{value.name}: {value.type}"


def format_node(node: Node) -> str:
    def shorten(value: object) -> str:
        text = str(value)
        return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."

    arguments = [f"%{value.name}" for value in node.inputs]
    plain = ((name, value) for name, value in node.attrs.items() if not isinstance(value, Graph))
    arguments += [f"{name}={shorten(value)}" for name, value in plain]
    tag = f"  # from {node.origin.composite}" if node.origin.composite else ""
    return f"{', '.join(map(_declare, node.outputs))} = {node.op.name}({', '.join(arguments)}){tag}"


def _lines(graph: Graph, headings: bool = True) -> Iterator[str]:
    yield from (f"input {_declare(value)}" for value in graph.inputs)
    yield from (f"weight {_declare(weight.value)}" for weight in graph.weights.values())
    place = Section.WHOLE, 0
    is_chunked = any(node.origin.chunk for node in graph.nodes)
    for node in graph.nodes:
        if headings and place != (place := (node.origin.section, node.origin.chunk)):
            yield f"section {place[0]}" + (f" of chunk {place[1]}" if is_chunked else "")
        yield format_node(node)
        for inner in node.attrs.values():
            if isinstance(inner, Graph):
                yield from (f"    {line}" for line in _lines(inner, headings=False))
    groups = {"output": graph.outputs, "update": graph.updates, "gradient": graph.gradients}
    for kind, values in groups.items():
        yield from (f"{kind} {name} = %{value.name}" for name, value in values.items())


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph))

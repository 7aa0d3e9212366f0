"""Makes a pass from a user's rule, which sees one node at a time."""

from __future__ import annotations

from collections.abc import Callable

from opgraph.build.rewrite import Replacement, Rewriter, as_tuple, rewrite, without_dead_code
from opgraph.errors import ModelError
from opgraph.ir.graph import Graph, Node
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import COMMUNICATION
from opgraph.ops.user import blaming


class NodeView:
    """What a rule may know of a node. docs/reference/plugins.md promises these members."""

    def __init__(self, builder: Rewriter, node: Node) -> None:
        self._builder = builder
        self.name, self.op, self.attrs = node.name, node.op.name, dict(node.attrs)
        self.inputs = tuple(builder.tensors(node.inputs))

    def producer(self, tensor: Tensor, op: str) -> NodeView | None:
        """The node that makes `tensor`, if its operator is `op`."""
        node = self._builder.producer(tensor.value, op)
        return NodeView(self._builder, node) if node else None


UserRule = Callable[[NodeView], Replacement]

ADDED_PASSES: dict[str, UserRule] = {}


def user_pass(name: str, graph: Graph) -> Graph:
    def offer(builder: Rewriter, node: Node) -> Replacement:
        if node.op in COMMUNICATION:
            return None
        with blaming(f"at node '{node.name}', the pass {name}"):
            result = ADDED_PASSES[name](NodeView(builder, node))
        if result is not None:
            _check(name, node, result)
        return result

    rewritten = rewrite(graph, offer)
    return graph if rewritten is graph else without_dead_code(rewritten)


def _check(name: str, node: Node, result: Replacement) -> None:
    given = [x.value.type if isinstance(x, Tensor) else type(x).__name__ for x in as_tuple(result)]
    wanted = [value.type for value in node.outputs]
    if given != wanted:
        raise ModelError(
            f"the pass {name} replaces node '{node.name}', which gives "
            f"{', '.join(map(str, wanted))}, with {', '.join(map(str, given))}."
        )

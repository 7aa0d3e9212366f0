"""Replaces composites with the tagged primitives of their expansions.

A composite keeps the axis that it normalises whole. Its parts need not, at the price of reducing a
maximum and a sum. After lowering, each run of parts without a collective becomes one kernel again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from opgraph.build.composites import expand, has_body
from opgraph.build.rewrite import Replacement, Rewriter, rewrite, without_dead_code
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ops.losses import CROSS_ENTROPY, CROSS_ENTROPY_GRAD
from passes.graph.clean_up import clean_up


def expand_composites(graph: Graph, chosen: Callable[[Node], bool]) -> Graph:
    """Expand the chosen nodes, in topological order, until none is left that will expand."""

    def rule(b: Rewriter, node: Node) -> Replacement:
        if not chosen(node):
            return None
        origin = node.origin
        if not origin.composite:
            origin = replace(origin, composite=node.op.name, instance=node.name)
        with b.naming(node.name, origin):
            return expand(node, b.tensors(node.inputs))

    expanded = rewrite(graph, rule)
    return graph if expanded is graph else expand_composites(without_dead_code(expanded), chosen)


def expand_for_sharding(
    graph: Graph, ops: Collection[str] | None = None, keep: Collection[str] = ()
) -> Graph:
    """The `expand` pass: open the composites named in `ops`, or all, so that each primitive gets
    a strategy of its own. A node stays if it is fused, basic or named in `keep`, or if its
    expander declines."""

    def chosen(node: Node) -> bool:
        listed = ops is None or node.op.name in ops
        return listed and not (node.origin.basic or node.op.stays_whole or node.name in keep)

    return expand_composites(graph, chosen)


def expand_updates(graph: Graph) -> Graph:
    """Open the optimizer's composites. PyTorch runs them an operator at a time, so that is how
    their time and their temporaries must be predicted."""
    return expand_composites(graph, lambda n: n.origin.phase == Phase.UPDATE and has_body(n))


def split_cross_entropy(graph: Graph) -> Graph:
    """Open each cross-entropy and its gradient into operators that can split the classes, and that
    share each row's statistics. No plan gains from the composites, so this is not optional."""

    def rule(b: Rewriter, node: Node) -> Replacement:
        chosen = node.op in (CROSS_ENTROPY, CROSS_ENTROPY_GRAD) and not node.origin.basic
        return expand(node, b.tensors(node.inputs)) if chosen else None

    opened = rewrite(graph, rule)
    return graph if opened is graph else clean_up(opened)

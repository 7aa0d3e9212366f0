"""The order in which the nodes of a folded job would run in the whole model's job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from opgraph.ir.graph import Node, Phase


def unfolded(nodes: Sequence[Node]) -> Sequence[Node]:
    """The nodes of one section, each as often as it has copies.

    A layer's nodes may stand among those of its neighbours: a gather starts during the layer
    before, and a reduction ends during the next. Its copies do the same among each other, as in a
    software pipeline. For that, a node's place is measured in the products that come before it.
    """
    passes: dict[Hashable, list[tuple[int, int, Node]]] = defaultdict(list)
    products = 0
    for position, node in enumerate(nodes):
        if node.origin.copies > 1:
            key = node.origin.layers, node.origin.phase == Phase.FORWARD
            passes[key].append((position, products, node))
        if node.op.product:
            products += 1
    if not passes:
        return nodes
    before: dict[int, list[Node]] = {}
    for members in passes.values():
        own = [(position, place) for position, place, node in members if node.op.product]
        start, period = (own[0][1], len(own)) if own else (0, products + 1)
        orders = {node: _order(node, place - start, period) for _, place, node in members}
        one_copy = sorted(orders, key=orders.__getitem__)
        before[(own or members)[0][0]] = one_copy * (one_copy[0].origin.copies - 1)
    return [each for at, node in enumerate(nodes) for each in (*before.get(at, ()), node)]


def _order(node: Node, place: int, period: int) -> tuple[int, bool, int]:
    """After each product comes what is left of earlier copies, then what later ones begin."""
    follows = not node.op.product
    turn, product = divmod(place - follows, period)
    return product, follows, -turn

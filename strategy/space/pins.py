"""Strategies that the user fixes."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from opgraph.errors import StrategyError
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.names import matching, some_of
from strategy.layouts.sharding import format_strategy
from strategy.layouts.splits import Strategy
from strategy.space.space import Space


def parse_strategy(written: Any) -> Strategy:
    """A strategy from nested sequences, or from text like `((2,1),(1,4))`."""
    try:
        parsed = ast.literal_eval(written.strip()) if isinstance(written, str) else written
        # Python reads `((2,1))` as `(2,1)` and `(4)` as `4`; people mean tuples by both.
        if parsed and all(isinstance(item, int) for item in parsed):
            parsed = [parsed]
        strategy = tuple((item,) if isinstance(item, int) else tuple(item) for item in parsed)
        if all(type(count) is int for counts in strategy for count in counts):
            return strategy
    except (ValueError, SyntaxError, TypeError):
        pass
    raise StrategyError(
        f"{written!r} is not a strategy. Give a tuple of split counts for each operand, "
        "as in ((2,1),(1,4))."
    )


def _is_incidental(node: Node) -> bool:
    """Constants, and the casts that mixed precision adds, are not what a pattern means."""
    converts = any(value.dtype == BFLOAT16 for value in node.inputs + node.outputs)
    return node.op.name == "Constant" or (node.op.name == "Cast" and converts)


def resolve_pins(graph: Graph, pins: Mapping[str, Strategy]) -> dict[str, Strategy]:
    """The strategy of each pinned node. Of two pins on a node, the later one holds.

    A pattern that matches operators and their constants or gradients alike means the operators.
    """
    names = [node.name for node in graph.nodes if not _is_incidental(node)]
    forward = {node.name for node in graph.nodes if node.origin.phase == Phase.FORWARD}
    pinned: dict[str, Strategy] = {}
    for pattern, strategy in pins.items():
        if not (found := matching(names, pattern)):
            heavy = [n.name for n in graph.nodes if n.op.product] or names
            raise StrategyError(f"--pin '{pattern}' matches no node. Some are {some_of(heavy)}.")
        pinned |= dict.fromkeys([name for name in found if name in forward] or found, strategy)
    return pinned


def conflicting_patterns(graph: Graph, pins: Mapping[str, Strategy]) -> list[str]:
    """The patterns whose order matters, in that order: they pin a node in different ways."""
    names = [node.name for node in graph.nodes]
    found = {pattern: set(matching(names, pattern)) for pattern in pins}
    return [a for a in pins if any(pins[a] != pins[b] and found[a] & found[b] for b in pins)]


def pinned_choices(space: Space, pinned: Mapping[str, Strategy]) -> dict[int, list[int]]:
    """The choices that each pinned node has left; none if its strategy does not fit the mesh."""
    return {
        variable: [
            n for n, c in enumerate(space.choices[variable]) if c.strategy == pinned[node.name]
        ]
        for variable, node in enumerate(space.graph.nodes)
        if node.name in pinned
    }


def impossible_pins(spaces: Sequence[Space], pinned: Mapping[str, Strategy]) -> StrategyError:
    """Why no mesh can hold the pins."""
    for variable, node in enumerate(spaces[0].graph.nodes):
        if node.name in pinned:
            valid = sorted({c.strategy for space in spaces for c in space.choices[variable]})
            if pinned[node.name] not in valid:
                return StrategyError(
                    f"cannot pin {node.op.name} '{node.name}' to "
                    f"{format_strategy(pinned[node.name])}.\n"
                    f"Its strategies are {' '.join(map(format_strategy, valid))}"
                )
    return StrategyError("each pin is valid, but no one mesh of the devices can hold them all.")

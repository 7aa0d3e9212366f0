"""What devices run: one graph for all ranks, on local shards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from opgraph.ir.box import Box
from opgraph.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class Program:
    """A lowered graph, with the part of each argument and result that a rank holds."""

    mesh: tuple[int, ...]
    graph: Graph
    """Its sizes are symbolic in the dynamic sizes and in the rank's mesh coordinates."""
    arguments: Mapping[str, Box]
    """The part of each input and weight that a rank holds. An update has its weight's box."""
    outputs: Mapping[str, Box]
    gradients: Mapping[str, Box]

    @property
    def devices(self) -> int:
        return prod(self.mesh)

    def with_graph(self, graph: Graph) -> Program:
        """The program of a graph whose arguments and results are among this one's."""
        return Program(
            self.mesh,
            graph,
            {value.name: self.arguments[value.name] for value in graph.arguments},
            {name: self.outputs[name] for name in graph.outputs},
            {name: self.gradients[name] for name in graph.gradients},
        )

"""Runs passes in order, and checks the IR after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opgraph.ir.graph import Graph
from opgraph.ir.verify import InvalidGraph, verify

Pass = Callable[[Graph], Graph]
"""Returns the very graph that it was given if it changes nothing."""


@dataclass(frozen=True)
class PassResult:
    """A graph as a pass left it."""

    name: str
    graph: Graph
    changed: bool


def checked(name: str, graph: Graph, before: Graph | None = None) -> Graph:
    try:
        verify(graph, set(before.nodes) if before else ())
    except InvalidGraph as error:
        raise InvalidGraph(f"pass '{name}' left an invalid graph: {error}") from error
    return graph


def run_passes(graph: Graph, passes: Iterable[tuple[str, Pass]]) -> list[PassResult]:
    stages = []
    for name, function in passes:
        result = function(graph)
        stages.append(
            PassResult(
                name,
                result if result is graph else checked(name, result, graph),
                result is not graph,
            )
        )
        graph = result
    return stages

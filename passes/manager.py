"""The record that defines a pass, and the loop that runs passes and checks the IR after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Graph
from opgraph.ir.verify import InvalidGraph, verify


@dataclass(frozen=True)
class Pass:
    """A named function from graph to graph, and what it is given. Its list says when it runs."""

    name: str
    function: Callable[..., Graph]
    """Takes a graph, then its `parameters`. It returns that very graph if it changes nothing."""
    parameters: tuple[str, ...] = ()
    """Names of the facts that `variants.py` offers before the solver, or `compile.py` after it."""
    optional: bool = False
    """An optional pass runs only if the plan switches it on. The search tries both ways."""
    backend: str | None = None
    """If it exists for the sake of one backend's kernels, that backend. Others go without it."""

    def arguments(self, context: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(context[name] for name in self.parameters)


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


def run_passes(
    graph: Graph, passes: Iterable[Pass], context: Mapping[str, Any] | None = None
) -> list[PassResult]:
    results = []
    for each in passes:
        check_deadline()
        result = each.function(graph, *each.arguments(context or {}))
        changed = result is not graph
        graph = checked(each.name, result, graph) if changed else graph
        results.append(PassResult(each.name, graph, changed))
    return results
